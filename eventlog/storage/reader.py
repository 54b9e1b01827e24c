"""Reading a log."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Self, cast

from ..errors import GraphError, corrupt
from ..frames import GENESIS, HASH_BYTES, Frame, unpack_frame
from ..identity import identity_key
from ..limits import check_choice, check_id, invalid
from ..payloads import digest
from .connection import FORMAT_KEY, INDEX_KEY, RECEIPTS, Txn, create_data_file, make_directory
from .environment import Environment, closed
from .index import (
    CLOSED,
    DEFERRED_REASONS,
    GRAPH_KEY_BYTES,
    INDEX_VERSION,
    WAITING,
    graph_key,
    position_key,
)
from .locks import DATA_FILE, WriterLock

# One read transaction takes at most this much. A small page also stays in the processor's cache
# while all four folds go over it.
_PAGE_ROWS = 256
_PAGE_BYTES = 1 << 17
_LAST_POSITION = b"\xff" * 8


class EventLog:
    """A handle on one log directory. Any thread may read through it."""

    def __init__(self, environment: Environment, lock: WriterLock | None) -> None:
        self.path = environment.path
        self._environment: Environment | None = environment
        self._lock = lock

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
            if readonly:
                require_log(directory)
                return cls(Environment.acquire(directory, writable=False), None)
            return cls(*_open_as_writer(directory))
        except OSError as error:
            raise GraphError(
                "log_unavailable",
                f"the log at {directory} cannot be opened: {error.strerror}. "
                "Check the path and its permissions.",
            ) from None

    def close(self) -> None:
        environment, self._environment = self._environment, None
        if environment is not None:
            environment.release(writable=self._lock is not None)
            if self._lock is not None:
                self._lock.release()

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
        """The lowest format that holds all of the log's events."""
        environment = self.environment
        return int(environment.read(lambda txn: txn.get(FORMAT_KEY, b"0", environment.meta)))

    def tip(self) -> tuple[int, bytes]:
        """The last position and the head, read together."""
        row = self._row_before(None)
        if row is None:
            return 0, GENESIS
        return unpack_frame(*row).last_position, row[1][:HASH_BYTES]

    def frames(self, graph_id: str | None = None, after: int = 0) -> Iterator[Frame]:
        """Checked frames that hold events past `after`, up to the end as it is at the call."""
        for page in self.frame_pages(graph_id, after):
            yield from page

    def frame_pages(self, graph_id: str | None = None, after: int = 0) -> Iterator[list[Frame]]:
        if graph_id is None:
            pages, follows = self.stored_pages(after), None
        else:
            pages = self._graph_pages(check_id(graph_id, "the graph id"), after)
            follows = None if after else 0
        for page in pages:
            frames = [unpack_frame(position, stored) for position, stored in page]
            for frame in frames:
                prior = frame.position - 1 if graph_id is None else frame.prior
                if follows is not None and prior != follows:
                    raise corrupt(frame.position, "the frame before it is missing")
                if graph_id is not None and frame.graph_id != graph_id:
                    raise corrupt(frame.position, "the index lists it under another graph")
                follows = frame.position + len(frame.events) - 1
            if frames and frames[0].last_position <= after:
                del frames[0]
            if frames:
                yield frames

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
        last = self._row_before(None)
        first = self._row_before(after + 1)
        start = 0 if first is None else first[0]

        def read_page(txn: Txn) -> list[tuple[int, bytes]]:
            page: list[tuple[int, bytes]] = []
            size = 0
            cursor = txn.cursor(self.environment.frames)
            if last is not None and cursor.set_range(position_key(start)):
                for key, stored in cursor:
                    position = int.from_bytes(key)
                    if position > last[0] or len(page) == _PAGE_ROWS or size > _PAGE_BYTES:
                        break
                    page.append((position, stored))
                    size += len(stored)
            return page

        while page := self.environment.read(read_page):
            yield page
            start = page[-1][0] + 1

    def payload(self, position: int, expected: bytes | None) -> bytes | None:
        """The content of the event at `position`, checked against the digest in that event."""
        if expected is None:
            return None
        environment, key = self.environment, position_key(position)
        data = environment.read(lambda txn: txn.get(key, None, environment.payloads))
        if data is None:
            raise corrupt(position, "its payload is missing")
        if digest(data) != expected:
            raise corrupt(position, "its payload does not match its digest")
        return data

    def is_held(self, hold: bytes) -> bool:
        environment = self.environment
        return environment.read(lambda txn: txn.get(hold, db=environment.holds)) is not None

    def receipt(self, key: bytes) -> bytes | None:
        """What was committed under that key, if that was within the last day."""
        environment = self.environment

        def read(txn: Txn) -> bytes | None:
            table = environment.table(txn, RECEIPTS)
            return None if table is None else txn.get(key, db=table)

        return environment.read(read)

    def summaries(self) -> Iterator[tuple[str, int]]:
        """Each graph's id and latest summary, at two seeks a graph."""
        self._require_index()
        start = b"\0"

        def read_page(txn: Txn) -> list[tuple[bytes, bytes, bytes]]:
            page: list[tuple[bytes, bytes, bytes]] = []
            cursor = txn.cursor(self.environment.index)
            more = cursor.set_range(start)
            while more and len(page) < _PAGE_ROWS:
                key, name = cursor.item()
                end = key[:GRAPH_KEY_BYTES] + _LAST_POSITION
                _ = cursor.prev() if cursor.set_range(end) else cursor.last()
                page.append((end, name, cursor.value()))
                more = cursor.next()
            return page

        while page := self.environment.read(read_page):
            for _, name, summary in page:
                yield name.decode(errors="replace"), int.from_bytes(summary)
            start = page[-1][0]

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
            return (
                txn.get(graph_key(graph_id) + key, db=environment.index) is not None
                and txn.stat(environment.index)["entries"] > txn.stat(environment.frames)["entries"]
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

    def _row_before(self, position: int | None) -> tuple[int, bytes] | None:
        """The last frame that starts before `position`, or the last of all."""

        def read(txn: Txn) -> tuple[int, bytes] | None:
            cursor = txn.cursor(self.environment.frames)
            inside = position is not None and cursor.set_range(position_key(position))
            if cursor.prev() if inside else cursor.last():
                return int.from_bytes(cursor.key()), cursor.value()
            return None

        return self.environment.read(read)

    def _graph_pages(self, graph_id: str, after: int) -> Iterator[list[tuple[int, bytes]]]:
        self._require_index()
        environment = self.environment
        prefix = graph_key(graph_id)
        first, last = prefix + position_key(1), prefix + _LAST_POSITION

        def read_bounds(txn: Txn) -> tuple[bytes, bytes]:
            cursor = txn.cursor(environment.index)

            def row_before(key: bytes) -> bytes:
                found = cursor.prev() if cursor.set_range(key) else cursor.last()
                return cursor.key() if found else b""

            return max(first, row_before(prefix + position_key(after + 1))), row_before(last)

        start, end = environment.read(read_bounds)

        def read_page(txn: Txn) -> list[tuple[int, bytes]]:
            page: list[tuple[int, bytes]] = []
            size = 0
            cursor = txn.cursor(environment.index)
            frame_at = txn.cursor(environment.frames).get
            if cursor.set_range(start):
                for key in cursor.iternext(values=False):
                    if key > end or len(page) == _PAGE_ROWS or size > _PAGE_BYTES:
                        break
                    position = key[GRAPH_KEY_BYTES:]
                    stored = frame_at(position)
                    if stored is None:
                        raise corrupt(int.from_bytes(position), "its frame is missing")
                    page.append((int.from_bytes(position), stored))
                    size += len(stored)
            return page

        while start <= end and (page := environment.read(read_page)):
            yield page
            start = prefix + position_key(page[-1][0] + 1)


def log_directory(path: object) -> Path:
    """The absolute path that a user means, with `~` expanded."""
    text = os.fspath(cast("os.PathLike[str]", path)) if isinstance(path, os.PathLike) else path
    # An empty path is usually an unset variable, and not a wish for the current directory.
    if not isinstance(text, str) or not text or "\0" in text:
        raise invalid("the log's path", text, "the path of a directory")
    # Release 1 took `~` for a folder's name, and a log that it made there must still be found.
    if not os.path.exists(os.path.join(text, DATA_FILE)):
        text = os.path.expanduser(text)
    return Path(text).absolute()


def require_log(directory: Path) -> None:
    if not (directory / DATA_FILE).exists():
        raise GraphError(
            "log_not_found",
            f"there is no log at {directory}. Give the directory that holds {DATA_FILE}.",
        )


def _open_as_writer(directory: Path) -> tuple[Environment, WriterLock]:
    if not (directory / DATA_FILE).exists():
        make_directory(directory)
    lock = WriterLock.take(directory)
    if lock is None:
        raise GraphError(
            "log_locked",
            f"another writer has the log at {directory}. "
            "Close that one first, or open the log with readonly=True.",
        )
    try:
        if not (directory / DATA_FILE).exists():
            create_data_file(directory)
        return Environment.acquire(directory, writable=True), lock
    except BaseException:
        lock.release()
        raise
