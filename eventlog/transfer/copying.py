"""Reading whole frames out of one log, and building a new log from them."""

import os
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from ..errors import GraphError, corrupt
from ..events import payload_digest
from ..frames import GENESIS, HASH_BYTES, Frame, unpack_frame
from ..storage.connection import FORMAT_KEY, FORMATS, Txn, make_directory, sync_directory
from ..storage.index import position_key
from ..storage.locks import DATA_FILE
from ..storage.reader import EventLog, log_directory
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


def chained_frames(log: EventLog, on_progress: OnProgress) -> Iterator[tuple[Frame, bytes]]:
    """Each frame and its stored bytes, up to the end as it is now. A broken chain raises."""
    end = log.position
    position, head = 0, GENESIS
    for page in log.stored_pages():
        for start, stored in page:
            if position == end:
                return
            frame = unpack_frame(start, stored)
            check_link(frame, position, head)
            position, head = frame.last_position, stored[:HASH_BYTES]
            yield frame, stored
        on_progress(position, end)
    if position != end:
        raise corrupt(position + 1, "its frame is missing")


def check_link(frame: Frame, position: int, head: bytes) -> None:
    """Raise unless the frame continues a log that ends at `position` with `head`."""
    if frame.position != position + 1:
        raise corrupt(position + 1, f"its frame is missing, and the next is at {frame.position}")
    if frame.previous_hash != head:
        raise corrupt(
            frame.position,
            "the frame does not link to the one before it, so one of the two was rewritten",
        )


class Loader:
    """Appends frames and payloads that are already encoded, a few megabytes a commit."""

    def __init__(self, log: EventLog) -> None:
        self.log = log
        self._frames: list[tuple[bytes, bytes]] = []
        self._payloads: list[tuple[bytes, bytes]] = []
        self._size = 0
        self.format = FORMATS[0]

    def add_frame(self, frame: Frame, stored: bytes) -> None:
        self.format = max(self.format, format_needed([frame]))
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
            txn.put(FORMAT_KEY, b"%d" % self.format, db=environment.meta)

        environment.write(write)
        self._frames, self._payloads, self._size = [], [], 0

    def _add(self, rows: list[tuple[bytes, bytes]], position: int, data: bytes) -> None:
        rows.append((position_key(position), data))
        self._size += len(data)
        if self._size > _COMMIT_BYTES:
            self.flush()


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
            LogWriter(log).rebuild_index(index_segments(log))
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
    position, head = 0, GENESIS
    with new_log(destination, index_segments) as loader:
        for frame, stored in chained_frames(log, on_progress):
            loader.add_frame(frame, stored)
            for position, event in enumerate(frame.events, frame.position):
                if (payload := log.payload(position, payload_digest(event))) is not None:
                    loader.add_payload(position, payload)
            head = stored[:HASH_BYTES]
    return Tip(position, head.hex())


def _taken(destination: Path) -> GraphError:
    return GraphError(
        "destination_exists", f"{destination} already exists. Give a new or empty directory."
    )
