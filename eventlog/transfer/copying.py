"""Reading whole frames out of one log, and building a new log from them."""

import os
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from ..errors import Erased, GraphError, corrupt
from ..events import payload_digest
from ..frames import GENESIS, Frame, unpack_frame
from ..storage.connection import FORMAT_KEY, FORMATS, Txn, make_directory, sync_directory
from ..storage.erasure import carry_out, erasure_mark, removes_something
from ..storage.gaps import Gaps, Links
from ..storage.index import position_key
from ..storage.locks import DATA_FILE
from ..storage.opening import log_directory
from ..storage.pruning import remove_rows
from ..storage.reader import EventLog
from ..storage.tables import scanning
from ..storage.writer import LogWriter, Segment, format_needed

# Told how much is done, and of what total.
OnProgress = Callable[[int, int], None]
# The indexes follow from the folds, which lie a layer above.
IndexSegments = Callable[[EventLog], Iterable[Segment]]

_COMMIT_BYTES = 8 << 20


class Tip(msgspec.Struct, frozen=True):
    position: int
    head: str


def no_progress(done: int, total: int) -> None:
    pass


class Chain:
    """The log's frames up to its end as it is now, and their content. A broken chain raises.

    Use it inside `scanning`.
    """

    def __init__(self, log: EventLog, on_progress: OnProgress) -> None:
        self._log = log
        self._on_progress = on_progress
        self._end = log.position
        self._gaps = Gaps(frame for frame in log.tombstones() if frame.position <= self._end)
        self._links = Links(self._gaps)

    @property
    def tip(self) -> Tip:
        """Of the frames so far."""
        return Tip(self._links.position, (self._links.head or GENESIS).hex())

    def frames(self) -> Iterator[tuple[Frame, bytes]]:
        links, gaps = self._links, self._gaps
        while (reached := links.position) < self._end:
            for page in self._log.stored_pages(reached):
                for start, stored in page:
                    if reached < start <= self._end and not (gaps and gaps.at(start)):
                        frame = unpack_frame(start, stored)
                        links.follow(frame, stored)
                        yield frame, stored
                self._on_progress(links.position, self._end)
            if links.position == reached:
                raise corrupt(reached + 1, "its frame is missing")

    def content(self, position: int, expected: bytes | None) -> bytes | Erased | None:
        content = content_at(self._log, position, expected)
        if isinstance(content, Erased) and content.removal.position > self._end:
            # Erased just now. A copy must hold the erasure too, and the whole of its commit.
            self._end = self._log.position
        return content


def content_at(log: EventLog, position: int, expected: bytes | None) -> bytes | Erased | None:
    try:
        return log.payload(position, expected)
    except Erased as erased:
        return erased


class Loader:
    """Appends frames and payloads that are already encoded, a few megabytes a commit."""

    def __init__(self, log: EventLog) -> None:
        self.log = log
        self._frames: list[tuple[bytes, bytes]] = []
        self._payloads: list[tuple[bytes, bytes]] = []
        self._removals: list[Frame] = []
        self._size = 0
        self.format = FORMATS[0]

    def add_frame(self, frame: Frame, stored: bytes) -> None:
        self.format = max(self.format, format_needed([frame]))
        if removes_something(frame):
            self._removals.append(frame)
        self._add(self._frames, frame.position, stored)

    def add_payload(self, position: int, payload: bytes) -> None:
        self._add(self._payloads, position, payload)

    def flush(self) -> None:
        environment = self.log.environment

        def write(txn: Txn) -> None:
            for table, rows in (
                (environment.frames, self._frames),
                (environment.payloads, self._payloads),
            ):
                if txn.cursor(table).putmulti(rows, append=True)[1] != len(rows):
                    raise ValueError("rows must be added in the order of their positions")
            for frame in self._removals:
                carry_out(environment, txn, frame)
            txn.put(FORMAT_KEY, b"%d" % self.format, db=environment.meta)

        environment.write(write)
        self._frames, self._payloads, self._removals, self._size = [], [], [], 0

    def _add(self, rows: list[tuple[bytes, bytes]], position: int, data: bytes) -> None:
        rows.append((position_key(position), data))
        self._size += len(data)
        if self._size > _COMMIT_BYTES:
            self.flush()


def index_copy(log: EventLog, index_segments: IndexSegments) -> None:
    LogWriter(log).rebuild_index(index_segments(log))
    # Graphs that were pruned while they were copied.
    leftovers = [graph_id for graph_id, _ in log.summaries(pruned=True)]
    while leftovers:
        leftovers = list(remove_rows(log, leftovers).leftovers)


@contextmanager
def new_log(destination: Path, index_segments: IndexSegments) -> Generator[Loader]:
    """The log is built aside, and appears at `destination` only once it is whole."""
    destination = Path(os.path.abspath(log_directory(destination)))
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise _taken(destination)
    # On the destination's file system, so that the last step is a rename.
    nearest = next(path for path in (destination, *destination.parents) if path.exists())
    with tempfile.TemporaryDirectory(prefix="graphfold-partial-", dir=nearest) as aside:
        with EventLog.open(aside) as log:
            loader = Loader(log)
            yield loader
            loader.flush()
            index_copy(log, index_segments)
        make_directory(destination)
        if (destination / DATA_FILE).exists():
            raise _taken(destination)
        Path(aside, DATA_FILE).rename(destination / DATA_FILE)
    sync_directory(destination)


def back_up(
    log: EventLog,
    destination: Path,
    index_segments: IndexSegments,
    on_progress: OnProgress = no_progress,
) -> Tip:
    """Copy the log as it is now.

    LMDB's own copy holds one read transaction throughout, which makes a live log swell.
    """
    with new_log(destination, index_segments) as loader:
        return copy_history(log, loader, on_progress)


def copy_history(log: EventLog, loader: Loader, on_progress: OnProgress) -> Tip:
    with scanning(log):
        chain = Chain(log, on_progress)
        for frame, stored in chain.frames():
            for position, event in enumerate(frame.events, frame.position):
                content = chain.content(position, payload_digest(event))
                if isinstance(content, Erased):
                    content = erasure_mark(content.removal.position)
                if content is not None:
                    loader.add_payload(position, content)
            loader.add_frame(frame, stored)
    return chain.tip


def _taken(destination: Path) -> GraphError:
    return GraphError(
        "destination_exists", f"{destination} already exists. Give a new or empty directory."
    )
