"""Users' content: strict JSON that lies beside the frames, bound to its event by a digest.

Typed values are stored as JSON too, and the reader names the type to get back. One rule keeps them
whole: a value is written, read back and compared before it is stored. If its usual form does not
come back equal, its exact form is tried, and if that does not either, it is refused.
"""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import msgspec

from .errors import GraphError
from .limits import MAX_VALUE_BYTES, MAX_VALUE_DEPTH
from .values.comparing import Comparison
from .values.notes import STORED_NOTES_KEY, hide_notes, show_notes
from .values.parts import Changed, Fault, Misfit, NotJson, brief, class_of, is_model, name_of
from .values.reading import Reader, reader_for
from .values.writing import TooDeep, TooLarge, ValueWriter

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
# Searching for one byte is several times faster than searching for the key.
_DOLLAR = ord("$")
_USE_JSON = (
    "Use None, booleans, finite numbers, strings, lists, and dicts with string keys, "
    "or dataclasses, structs and models of those. Bytes, sets and other keys need a step's type=."
)


class Typed(NamedTuple):
    """A value that brings the type to store it as."""

    value: object
    type: Any


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def digest_of(payload: bytes | None) -> bytes | None:
    return None if payload is None else hashlib.sha256(payload).digest()


def check_type(type: Any, what: str) -> None:
    """Refuses a `type=` that nothing could be read as."""
    if type is not None:
        _reader(type, what)


def json_schema(type: Any) -> dict[str, Any] | None:
    schema = None if type is None else reader_for(type).schema
    return None if schema is None else _decode(schema)


def encode_value(value: object, what: str, type: Any = None) -> bytes | None:
    """The stored form of a value. None has none, which keeps empty results cheap."""
    if value.__class__ is Typed:
        value, type = cast("Typed", value)
    try:
        if type is not None and type is not Any and type is not object:
            plain = _typed(value, _reader(type, what))
        elif value is None:
            return None
        else:
            plain = _UntypedWriter().plain(value, 0)
        data = _encode(plain)
        # The limit is on the text, so a string's quotes and escapes are free.
        if len(data) > MAX_VALUE_BYTES and not (
            isinstance(plain, str) and len(plain.encode()) <= MAX_VALUE_BYTES
        ):
            raise TooLarge
    except UnicodeEncodeError:
        problem = "it holds a lone surrogate. Use valid Unicode."
        raise GraphError("not_json", f"{what} is not JSON: {problem}") from None
    except NotJson as fault:
        problem = f"it holds {fault}. {fault.remedy or _USE_JSON}"
        raise GraphError("not_json", f"{what} is not JSON: {problem}") from None
    except Changed as fault:
        problem = f"{fault}. {fault.remedy}"
        raise GraphError("value_changed", f"{what} cannot be stored whole: {problem}") from None
    except Misfit as fault:
        wanted = "its own class" if type is None else f"type={name_of(type)}"
        raise GraphError(
            "wrong_type",
            f"{what} does not fit {wanted}: {fault}. Correct the value or the annotation.",
        ) from fault.__cause__
    except RecursionError:
        problem = "is nested too deep to be read back as its type. Flatten it."
        raise GraphError("value_too_deep", f"{what} {problem}") from None
    except TooDeep:
        raise GraphError(
            "value_too_deep",
            f"{what} is nested more than {MAX_VALUE_DEPTH} deep, or holds itself. Flatten it.",
        ) from None
    except TooLarge:
        raise GraphError(
            "value_too_large",
            f"{what} is over the limit of 16 MiB. Store it elsewhere and pass a reference.",
        ) from None
    return None if plain is None else data


def decode_value(payload: bytes | None, type: Any = None, what: str = "the value") -> Any:
    """A stored value as plain JSON data, or as `type`. One that does not fit gives `wrong_type`."""
    if type is None:
        if payload is None:
            return None
        if _DOLLAR in payload and STORED_NOTES_KEY in payload:
            return hide_notes(_decode(payload))
        return _decode(payload)
    try:
        return _reader(type, what).read(payload or b"null")
    except Misfit as misfit:
        raise GraphError(
            "wrong_type",
            f"{what} does not fit type={name_of(type)}: {misfit}. "
            "It is still stored. Read it with another type, or with none.",
        ) from misfit.__cause__
    except RecursionError:
        raise GraphError(
            "value_too_deep",
            f"{what} is nested too deep to be read as type={name_of(type)}. Read it with none.",
        ) from None


def check_steady(read: Callable[[Any, str], object], type: Any, what: str) -> None:
    """Refuses data whose gaps that type fills anew at each read, as with a fresh id."""
    if type is not None and _reader(type, what).has_records:
        try:
            Comparison().check(read(type, what), read(type, what), may_convert=False)
        except Changed as fault:
            problem = f"would differ in each attempt: {fault}. Send that field too."
            raise GraphError("wrong_type", f"{what} {problem}") from None


def convert_value(value: object, type: Any = None, what: str = "the value") -> Any:
    """As `decode_value`, for a value that was already read as plain JSON data."""
    if type is None:
        return value
    data = show_notes(value) if _reader(type, what).has_records else value
    return decode_value(msgspec.json.encode(data, enc_hook=dict), type, what)


def without_notes(payload: bytes) -> bytes:
    """The JSON of what a plain read gives, for text that is shown and for comparing values."""
    return _encode(decode_value(payload)) if STORED_NOTES_KEY in payload else payload


def in_key_order(payload: bytes | None) -> bytes:
    """The same for two values that differ only in the order of their keys."""
    return msgspec.json.encode(decode_value(payload), order="sorted")


def _reader(kind: Any, what: str) -> Reader:
    reader = reader_for(kind)
    if reader.problem is not None:
        raise GraphError(
            "invalid_argument",
            f"{what} cannot be read as type={name_of(kind)}: {brief(reader.problem)}.",
        )
    return reader


class _UntypedWriter(ValueWriter):
    """Whoever reads a record later will name its class, so that is what it is checked against."""

    def record(self, value: Any, depth: int) -> Any:
        kind = class_of(value)
        reader = reader_for(getattr(value, "__orig_class__", kind))
        if reader.problem is None:
            try:
                return _whole(value, reader, self, depth)[0]
            except Misfit:
                # Only a model promises to fit its annotations. The others are not changed in
                # silence either: they read as plain data, and as their class give `wrong_type`.
                if is_model(kind):
                    raise
        return super().record(value, depth)


def _typed(value: object, reader: Reader) -> Any:
    writer = ValueWriter()
    writer.is_typed = True
    plain, made = _whole(value, reader, writer, 0)
    if made is None:
        return plain
    try:
        Comparison().check(made, reader.read(_encode(plain)), may_convert=False)
    except Changed:
        # A default such as a fresh id would differ in each replay, so what was made is stored.
        writer.room = MAX_VALUE_BYTES
        return _whole(made, reader, writer, 0)[0]
    return plain


def _whole(value: Any, reader: Reader, outer: ValueWriter, depth: int) -> tuple[Any, Any]:
    """The first form that comes back equal, and what came back if it has records made of dicts."""
    faults: list[Fault] = []
    for is_exact in (False, True):
        writer = ValueWriter()
        writer.room, writer.is_typed, writer.is_exact = outer.room, outer.is_typed, is_exact
        comparison = Comparison(has_open_types=not outer.is_typed and _is_generic(value))
        try:
            plain = writer.plain(value, depth)
            back = reader.read(_encode(plain))
            comparison.check(value, back, may_convert=True)
            for part, part_back in comparison.open_parts:
                # Each is checked against its own class, and its usual form may need notes.
                own = _UntypedWriter().plain(part, depth + 1)
                if not is_exact and _encode(own) != _encode(part_back):
                    raise Misfit("a part needs its exact form")
        except Fault as fault:
            faults.append(fault)
        else:
            outer.room = writer.room
            return plain, back if comparison.has_made_records else None
    # What even the exact form changes is the cause, and a change says more than a misfit.
    raise next((fault for fault in reversed(faults) if isinstance(fault, Changed)), faults[0])


def _is_generic(record: object) -> bool:
    kind = class_of(record)
    if is_model(kind):
        return bool(kind.__pydantic_generic_metadata__["parameters"])
    return bool(getattr(kind, "__parameters__", ())) and not hasattr(record, "__orig_class__")
