"""Reading a log."""

import os
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import ExitStack
from operator import itemgetter
from typing import Self

from ..errors import Erased, GraphError, Removal, corrupt
from ..events import ContentErased
from ..frames import GENESIS, HASH_BYTES, Frame, unpack_frame
from ..identity import identity_key
from ..limits import check_choice, check_id, invalid
from ..payloads import digest
from .connection import (
    COPIED_KEY,
    FORMAT_KEY,
    FRAMES,
    HOLDS,
    INDEX,
    INDEX_KEY,
    LOOKUPS,
    LOOKUPS_KEY,
    META,
    PAYLOADS,
    PRUNED,
    RECEIPTS,
    Txn,
)
from .environment import Environment, closed
from .erasure import NO_PRUNE_LOGGED, erased_at, pruned_at, pruned_error, removal_of, tombstone_of
from .gaps import Gaps
from .graph_pages import graph_pages
from .index import (
    CLOSED,
    DEFERRED_REASONS,
    GRAPH_KEY_BYTES,
    INDEX_VERSION,
    PAST_THE_END,
    WAITING,
    graph_key,
    position_key,
)
from .opening import log_directory, open_as_writer, require_log
from .pages import Row, pages, row_before, table_pages

_KEPT_ERASURES = 16


class EventLog:
    """A handle on one log directory. Any thread may read through it."""

    def __init__(self, environment: Environment, held: ExitStack) -> None:
        self.path = environment.path
        # What `close` lets go of, the last first.
        self.held = held
        self._environment: Environment | None = environment
        held.callback(setattr, self, "_environment", None)
        self._erasures: dict[int, tuple[ContentErased, Removal]] = {}
        self._keeps_lookups = False

    @classmethod
    def open(cls, path: str | os.PathLike[str], readonly: bool = False) -> Self:
        """Open a log. Unless `readonly`, create it if need be and become its only writer."""
        directory = log_directory(path)
        try:
            if directory.exists() and not directory.is_dir():
                raise GraphError(
                    "not_a_directory",
                    f"{directory} is a file, and a log is a directory. Give a directory's path.",
                )
            with ExitStack() as held:
                if readonly:
                    require_log(directory)
                    environment = Environment.acquire(directory, writable=False)
                else:
                    environment = open_as_writer(directory, held)
                held.callback(environment.release, writable=not readonly)
                return cls(environment, held.pop_all())
        except OSError as error:
            raise GraphError(
                "log_unavailable",
                f"the log at {directory} cannot be opened: {error.strerror}. "
                "Check the path and its permissions.",
            ) from None

    def close(self) -> None:
        self.held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def position(self) -> int:
        """The position of the last event, counting from 1. An empty log is at 0."""
        return self.tip()[0]

    @property
    def head(self) -> str:
        """The hash of the last frame, which covers the whole history."""
        return self.tip()[1].hex()

    def graph_ids(self, closed: bool | None = None, waiting: str | None = None) -> list[str]:
        """Graphs in identity order, from the index alone.

        `closed` keeps those with or without a finish, `waiting` those with work deferred for that
        reason.
        """
        if closed not in (None, True, False):
            raise invalid("closed", closed, "True, False or None, and a reason as waiting=")
        if waiting is not None:
            check_choice(waiting, "waiting", DEFERRED_REASONS)
        found = [
            graph_id
            for graph_id, summary in self.summaries()
            if (closed is None or bool(summary & CLOSED) == closed)
            and (waiting is None or summary & WAITING[waiting])
        ]
        return sorted(found, key=identity_key)

    # The rest serves graphfold's own layers, and is not part of the public interface.

    @property
    def environment(self) -> Environment:
        if self._environment is None:
            raise closed(self.path)
        return self._environment

    @property
    def format(self) -> int:
        """That of the newest release that has written to it."""
        return self.noted_position(FORMAT_KEY)

    @property
    def copied_at(self) -> int:
        """Where the log ended when `backup` or `import` made it, or 0 for an original."""
        return self.noted_position(COPIED_KEY)

    def opening(self) -> object:
        """Another object once the file is replaced. A replica's may lack the last partial emits."""
        self.value(META, FORMAT_KEY)  # A read is what notices.
        return self.environment.opening

    def value(self, name: bytes, key: bytes) -> bytes | None:
        """One row of a table, as it is stored."""
        environment = self.environment

        def read(txn: Txn) -> bytes | None:
            table = environment.table(txn, name)
            return None if table is None else txn.get(key, None, table)

        return environment.read(read)

    def noted_position(self, key: bytes) -> int:
        noted = self.value(META, key) or b"0"
        if not noted.isdigit():
            raise corrupt(1, f"its {key.decode()} is no position")
        return int(noted)

    def tip(self) -> tuple[int, bytes]:
        """The last position and the head, read together."""
        row = self._row_before(None)
        if row is None:
            return 0, GENESIS
        return unpack_frame(*row).last_position, row[1][:HASH_BYTES]

    def frames(self, graph_id: str | None = None, after: int = 0) -> Iterator[Frame]:
        """Checked frames that hold events past `after`, up to the end as it is at the call.

        A pruned graph raises. Among the frames of the whole log it is one tombstone.
        """
        for page in self.frame_pages(graph_id, after):
            yield from page

    def frame_pages(self, graph_id: str | None = None, after: int = 0) -> Iterator[list[Frame]]:
        if graph_id is None:
            pages = self._log_pages(after)
        else:
            check_id(graph_id, "the graph id")
            self._require_index()
            pages = map(itemgetter(0), graph_pages(self.environment, graph_id, after))
        for frames in pages:
            if after and frames and frames[0].last_position <= after:
                del frames[0]
            if frames:
                yield frames

    def stored_frames(self, graph_id: str) -> Iterator[tuple[Frame, bytes]]:
        """A graph's checked frames, each with its stored bytes."""
        self._require_index()
        for frames, rows in graph_pages(self.environment, graph_id, 0):
            yield from zip(frames, map(itemgetter(1), rows), strict=True)

    def last_frame_position(self, graph_id: str) -> int:
        """Where the graph's last frame starts, or 0 if it has none."""
        self._require_index()
        prefix = graph_key(graph_id)
        key, _ = self._last_row(INDEX, prefix + PAST_THE_END)
        return int.from_bytes(key[GRAPH_KEY_BYTES:]) if key.startswith(prefix) else 0

    def hash_before(self, position: int) -> bytes:
        """The hash of the last frame that the log still has before `position`."""
        row = self._row_before(position)
        return GENESIS if row is None else row[1][:HASH_BYTES]

    def frame_at(self, position: int) -> Frame:
        """The frame that holds the event at `position`."""
        row = self._row_before(position + 1)
        if row is None:
            raise corrupt(position, "its frame is missing")
        return unpack_frame(*row)

    def frames_backwards(self) -> Iterator[Frame]:
        row = self._row_before(None)
        while row is not None:
            yield unpack_frame(*row)
            row = self._row_before(row[0])

    def stored_pages(self, after: int = 0) -> Iterator[list[tuple[int, bytes]]]:
        """Frames as they are stored, unchecked, from the one that holds position `after`."""
        last, _ = self._last_row(FRAMES, PAST_THE_END)
        first, _ = self._last_row(FRAMES, position_key(after + 1))
        for page in table_pages(self.environment, FRAMES, first):
            yield [(int.from_bytes(key), stored) for key, stored in page if key <= last]
            if page[-1][0] >= last:
                return

    def payload(self, position: int, expected: bytes | None) -> bytes | None:
        """The content of the event at `position`, checked against the digest in that event."""
        if expected is None:
            return None
        data = self.value(PAYLOADS, position_key(position))
        if data is None:
            if gap := Gaps(self.tombstones()).at(position):
                raise pruned_error(self.frame_at(gap.pruned_at))
            raise corrupt(position, "its payload is missing")
        if digest(data) != expected:
            raise Erased(position, self.erasure_of(position, data))
        return data

    def erasure_of(self, position: int, stored: bytes) -> Removal:
        """The logged erasure that explains what is stored in place of a payload, or else damage."""
        at = erased_at(stored)
        if at is None:
            raise corrupt(position, "its payload does not match its digest")
        found = self._erasures.get(at) or self._load_erasure(at)
        listed = found[0].positions if found and position < at else ()
        index = bisect_left(listed, position)
        if found is None or listed[index : index + 1] != (position,):
            raise corrupt(position, "its payload is gone, and no erasure of it is logged")
        return found[1]

    def pruned_at(self, graph_id: str) -> int:
        """The position of the graph's tombstone, or 0."""
        return int.from_bytes(self.value(PRUNED, graph_key(graph_id)) or b"")

    def pruned_count(self) -> int:
        environment = self.environment

        def read(txn: Txn) -> int:
            table = environment.table(txn, PRUNED)
            return 0 if table is None else txn.stat(table)["entries"]

        return environment.read(read)

    def pruned_graphs(self) -> Iterator[tuple[str, Removal]]:
        """Each pruned graph's id, with who pruned it and when, in no order."""
        return ((frame.graph_id, removal_of(frame)) for frame in self.tombstones())

    def tombstones(self) -> Iterator[Frame]:
        """The one frame that stays of each pruned graph, in no order."""
        for page in table_pages(self.environment, PRUNED):
            for key, at in page:
                position, stored = int.from_bytes(at), self.value(FRAMES, at)
                frame = None if stored is None else unpack_frame(position, stored)
                if frame is None or not tombstone_of(frame) or graph_key(frame.graph_id) != key:
                    raise corrupt(position, NO_PRUNE_LOGGED)
                yield frame

    def count(self, key: bytes) -> int:
        """Of a key of the lookups table."""
        return int(self.value(LOOKUPS, key) or 0)

    def counts(
        self, prefix: bytes, backwards: bool = False, start: bytes | None = None
    ) -> Iterator[tuple[bytes, int]]:
        """Those with that prefix, from `start` on or before it. Most callers take only one."""
        environment, key = self.environment, start or (prefix + b"\xff" if backwards else prefix)

        def read(txn: Txn) -> tuple[bytes, bytes]:
            if (table := environment.table(txn, LOOKUPS)) is None:
                return b"", b""
            if backwards:
                return row_before(environment, LOOKUPS, txn, key)
            return cursor.item() if (cursor := txn.cursor(table)).set_range(key) else (b"", b"")

        while (row := environment.read(read))[0].startswith(prefix):
            yield row[0], int(row[1])
            key = row[0] if backwards else row[0] + b"\0"

    def has_lookups(self) -> bool:
        """An earlier release may have written since the table was built, until this one does."""
        if not self._keeps_lookups:
            built_at = self.value(META, LOOKUPS_KEY)
            self._keeps_lookups = built_at is not None and self.format > 2
            return self._keeps_lookups or (built_at is not None and int(built_at) == self.position)
        return True

    def is_held(self, hold: bytes) -> bool:
        return self.value(HOLDS, hold) is not None

    def receipt(self, key: bytes) -> bytes | None:
        """What was committed under that key, if that was within the last day."""
        return self.value(RECEIPTS, key)

    def summaries(self, *, pruned: bool = False) -> Iterator[tuple[str, int]]:
        """Each graph's id and latest summary, at two seeks a graph.

        With `pruned`, those of the pruned graphs whose rows are yet to be removed.
        """
        self._require_index()
        environment = self.environment

        def rows_from(txn: Txn, start: bytes) -> Iterator[tuple[bytes, bytes, bytes, bool]]:
            cursor = txn.cursor(environment.index)
            more = cursor.set_range(start)
            while more:
                prefix, name = cursor.key()[:GRAPH_KEY_BYTES], cursor.value()
                _ = cursor.prev() if cursor.set_range(prefix + PAST_THE_END) else cursor.last()
                is_pruned = bool(pruned_at(environment, txn, prefix))
                yield prefix + PAST_THE_END, name, cursor.value(), is_pruned
                more = cursor.next()

        for page in pages(environment, rows_from):
            for _, name, summary, is_pruned in page:
                if is_pruned == pruned:
                    yield name.decode(errors="replace"), int.from_bytes(summary)

    def index_is_current(self) -> bool:
        environment = self.environment

        def check(txn: Txn) -> bool:
            if txn.get(INDEX_KEY, db=environment.meta) != b"%d" % INDEX_VERSION:
                return False
            cursor = txn.cursor(environment.frames)
            if not cursor.last():
                return txn.stat(environment.index)["entries"] == 0
            key, stored = cursor.item()
            graph_id = unpack_frame(int.from_bytes(key), stored).graph_id
            prefix, pruned = graph_key(graph_id), environment.table(txn, PRUNED)
            # Every frame but a tombstone has a row, and so does the name of its graph.
            indexed = txn.stat(environment.frames)["entries"]
            indexed -= 0 if pruned is None else txn.stat(pruned)["entries"]
            return (not indexed or txn.stat(environment.index)["entries"] > indexed) and (
                txn.get(prefix + key, db=environment.index) is not None
                or pruned_at(environment, txn, prefix) == int.from_bytes(key)
            )

        return environment.has_index and environment.read(check)

    def _require_index(self) -> None:
        # A writer keeps the index current, so once is enough.
        if not self.environment.index_checked:
            if not self.index_is_current():
                raise GraphError(
                    "index_outdated",
                    f"the index of the log at {self.path} is missing or outdated. "
                    "Open the log with System or ControlStore, which rebuild it.",
                )
            self.environment.index_checked = True

    def _log_pages(self, after: int) -> Iterator[list[Frame]]:
        follows, gaps = None, Gaps(())
        for page in self.stored_pages(after):
            frames = [unpack_frame(position, stored) for position, stored in page]
            for frame in frames:
                if follows is not None and frame.position != follows + 1:
                    if not gaps.cover(follows + 1, frame.position - 1):
                        gaps = Gaps(self.tombstones())
                    if not gaps.cover(follows + 1, frame.position - 1):
                        raise corrupt(frame.position, "the frame before it is missing")
                follows = frame.last_position
            if self.pruned_count():
                frames = [f for f in frames if self.pruned_at(f.graph_id) in (0, f.position)]
            yield frames

    def _load_erasure(self, at: int) -> tuple[ContentErased, Removal] | None:
        if not 0 < at <= self.position:
            return None
        frame = self.frame_at(at)
        if len(self._erasures) >= _KEPT_ERASURES:
            self._erasures = {}
        erasures = self._erasures
        for position, event in enumerate(frame.events, frame.position):
            if type(event) is ContentErased:
                erasures[position] = event, Removal(position, frame.time, event.by, event.reason)
        return erasures.get(at)

    def _row_before(self, position: int | None) -> tuple[int, bytes] | None:
        """The last frame that starts before `position`, or the last of all."""
        end = PAST_THE_END if position is None else position_key(position)
        key, stored = self._last_row(FRAMES, end)
        return (int.from_bytes(key), stored) if key else None

    def _last_row(self, table: bytes, before: bytes) -> Row:
        environment = self.environment
        return environment.read(lambda txn: row_before(environment, table, txn, before))
