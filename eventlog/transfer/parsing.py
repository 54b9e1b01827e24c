"""Turning an export's lines back into frames, or saying which of them is wrong."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any, BinaryIO, TypeVar, get_args

import msgspec
from msgspec import inspect

from ..errors import GraphError
from ..events import Event, Stored, payload_digest
from ..frames import GENESIS, HASH_BYTES, MAX_FRAME_EVENTS, Frame, pack_frame
from ..limits import MAX_LINE_BYTES, MAX_SAFE_INTEGER
from ..payloads import digest_of
from ..storage.connection import FORMATS
from ..storage.erasure import erasure_mark
from ..values.parts import brief
from .export import END, FRAME, HEADER, LONG_LINE, line_check

T = TypeVar("T")
# Gets an event's position, the event, and its row in the table of payloads.
OnEvent = Callable[[int, Event, bytes | None], None]

_EVENT_TYPES: dict[object, type[Stored]] = {
    kind.__struct_config__.tag: kind for kind in get_args(Event)
}
_decode_line = msgspec.json.Decoder(dict[str, Any]).decode
_LONG_LINE = re.compile(rb'\{"type": ?"%b", ?"bytes": ?(\d{1,15})\}' % LONG_LINE.encode())
_PIECE_BYTES = 1 << 20


class BadExport(GraphError):
    def __init__(self, line: int, problem: str, remedy: str = "Export the log again.") -> None:
        problem = brief(problem)
        super().__init__(
            "export_invalid", f"line {line}: {problem}. Nothing was imported. {remedy}"
        )
        self.line = line
        self.problem = problem


class _ExportLine(msgspec.Struct, forbid_unknown_fields=True, tag_field="type"):
    pass


class _Header(_ExportLine, tag=HEADER):
    format: int
    # It holds some graphs, and not a whole log.
    partial: bool = False
    # A prune wrote it, so it may be their only copy.
    archive: bool = False


class _FrameLine(_ExportLine, tag=FRAME):
    position: int
    graph_id: str
    prior: int
    time: float
    events: int
    hash: str
    previous_hash: str = ""


class _End(_ExportLine, tag=END):
    position: int
    head: str


class ExportReader:
    """Checks each line against its hash or digest. How the frames link is for its user to check."""

    def __init__(self, lines: Iterable[bytes]) -> None:
        self.line = 0
        self._objects = self._parse(lines)
        self._position, self._head = 0, GENESIS
        self.header = self._read_header()

    def frames(self, on_event: OnEvent) -> Iterator[tuple[Frame, bytes]]:
        """Each frame with its stored bytes, after `on_event` has had its events."""
        while (fields := self._next("its closing line")).get("type") != END:
            yield self._read_frame(fields, on_event)
        end = self._convert(fields, _End)
        if (end.position, end.head) != (self._position, self._head.hex()):
            raise self._refusal(
                f"the closing line does not match the frames, which end at position "
                f"{self._position} with head {self._head.hex()}"
            )
        if next(self._objects, None) is not None:
            raise self._refusal("the file goes on after its closing line")

    def _read_header(self) -> _Header:
        fields = self._next("its header")
        if fields.get("type") != HEADER:
            raise self._refusal("this is not the header of a graphfold export")
        if (found := fields.get("format")) not in FORMATS:
            problem = (
                f"the export has format {found!r}, "
                f"and this graphfold reads {FORMATS[0]} to {FORMATS[-1]}"
            )
            raise BadExport(self.line, problem, "Use the graphfold that wrote it.")
        return self._convert(fields, _Header)

    def _read_frame(self, fields: dict[str, Any], on_event: OnEvent) -> tuple[Frame, bytes]:
        number, position = self.line, self._position + 1
        follows_a_gap = "previous_hash" in fields
        if fields.get("type") != FRAME or not (follows_a_gap or fields.get("position") == position):
            raise self._refusal(f"the frame at position {position} should begin here")
        line = self._convert(fields, _FrameLine)
        if not (1 if self.header.partial else position) <= line.position <= MAX_SAFE_INTEGER:
            raise self._refusal(f"a frame cannot be at position {line.position}")
        if not 0 < line.events <= MAX_FRAME_EVENTS:
            raise self._refusal(f"a frame cannot hold {line.events} events")
        self._position = line.position - 1
        events = tuple(self._read_event(on_event) for _ in range(line.events))
        try:
            previous = bytes.fromhex(line.previous_hash) if follows_a_gap else self._head
            frame = Frame(previous, line.position, line.graph_id, line.prior, line.time, events)
            stored = pack_frame(frame)
        except (ValueError, OverflowError) as error:
            raise BadExport(number, f"the frame cannot be stored ({error})") from None
        self._head = stored[:HASH_BYTES]
        if self._head.hex() != line.hash:
            raise BadExport(number, "the frame does not match its hash, so it was edited")
        return frame, stored

    def _read_event(self, on_event: OnEvent) -> Event:
        position = self._position = self._position + 1
        fields = self._next(f"the event at position {position}")
        kind = _EVENT_TYPES.get(str(fields.pop("type", None)))
        if kind is None or fields.pop("position", None) != position:
            raise self._refusal(f"the event at position {position} should be here")
        check, content = fields.pop("check", None), fields.pop("content", msgspec.UNSET)
        erased = fields.pop("erased", None)
        try:
            event: Event = _builder(kind)(fields)
            is_intact = line_check(event) == check
        except (ValueError, TypeError, OverflowError) as error:
            raise self._refusal(f"the event is malformed ({error})") from None
        if not is_intact:
            raise self._refusal("the event does not match its check, so it was edited")
        payload = None if content is msgspec.UNSET else msgspec.json.encode(content)
        if erased is not None:
            is_later = type(erased) is int and position < erased <= MAX_SAFE_INTEGER
            if not is_later or payload is not None or payload_digest(event) is None:
                raise self._refusal("the event's content cannot have been erased as it says")
            payload = erasure_mark(erased)
        elif digest_of(payload) != payload_digest(event):
            raise self._refusal("the content does not match its digest, so it was edited")
        on_event(position, event, payload)
        return event

    def _parse(self, lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
        for self.line, line in enumerate(lines, 1):
            line = line.removeprefix(codecs.BOM_UTF8).strip()
            if line and not _LONG_LINE.fullmatch(line):
                try:
                    yield _decode_line(line)
                except (ValueError, RecursionError) as error:
                    raise self._refusal(
                        f"this is not one whole JSON object in UTF-8 ({error})"
                    ) from None

    def _next(self, wanted: str) -> dict[str, Any]:
        fields = next(self._objects, None)
        if fields is None:
            raise BadExport(self.line + 1, f"the file is cut off before {wanted}")
        return fields

    def _convert(self, fields: dict[str, Any], kind: type[T]) -> T:
        try:
            return msgspec.convert(fields, kind)
        except msgspec.ValidationError as error:
            raise self._refusal(f"the line is malformed ({error})") from None

    def _refusal(self, problem: str) -> BadExport:
        return BadExport(self.line, problem)


def read_lines(file: BinaryIO) -> Iterator[bytes]:
    """Refuses a line that is too long before it has all been read, unless it was announced."""
    number, announced = 0, 0
    while line := file.readline(_PIECE_BYTES):
        number += 1
        pieces, size = [line], len(line)
        while not line.endswith(b"\n") and (line := file.readline(_PIECE_BYTES)):
            pieces.append(line)
            size += len(line)
            if size > max(MAX_LINE_BYTES, announced) + len(b"\r"):
                raise BadExport(number, f"it is over the limit of {MAX_LINE_BYTES >> 20} MiB")
        line = b"".join(pieces)
        del pieces
        announced = int(found[1]) if (found := _LONG_LINE.match(line)) else 0
        yield line


def content_of_line(line: bytes) -> bytes:
    """The payload of an event's line that was read before."""
    return msgspec.json.encode(_decode_line(line)["content"])


@cache
def _builder(kind: type[Stored]) -> Callable[[Any], Any]:
    return _builder_of(inspect.type_info(kind))


def _builder_of(info: inspect.Type) -> Callable[[Any], Any]:
    """From JSON to stored values, by the schema. Other types are checked when a frame is packed."""
    if isinstance(info, inspect.StructType):
        builders = {field.name: _builder_of(field.type) for field in info.fields}
        return partial(_build_struct, info.cls, builders)
    if isinstance(info, inspect.UnionType):  # Always a type or None.
        present = _builder_of(next(t for t in info.types if not isinstance(t, inspect.NoneType)))
        return lambda value: None if value is None else present(value)
    if isinstance(info, inspect.VarTupleType):
        item = _builder_of(info.item_type)
        return lambda values: tuple(map(item, values))
    if isinstance(info, inspect.BytesType):
        return bytes.fromhex
    return float if isinstance(info, inspect.FloatType) else lambda value: value


def _build_struct(kind: type, builders: dict[str, Callable[[Any], Any]], fields: Any) -> Any:
    try:
        return kind(**{name: builders[name](value) for name, value in dict(fields).items()})
    except KeyError as error:
        raise ValueError(f"unknown field {error}") from None
