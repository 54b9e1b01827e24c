"""Rewriting a log's data file, so that what was erased or pruned is no longer in it.

The rows are copied, since LMDB's own compaction copies whole pages, whose unused parts can hold
deleted values. The log's writer goes on meanwhile, and waits only while its last commits are added
and the copy takes the file's place.
"""

import shutil
import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import cast

import msgspec

from ..errors import GraphError
from ..frames import Frame
from ..storage.connection import CLEAN_KEY, NO_RESULT, RECEIPTS, Txn, sync_directory
from ..storage.erasure import removes_something
from ..storage.index import frame_rows
from ..storage.locks import DATA_FILE
from ..storage.pruning import possible_holds
from ..storage.reader import EventLog
from ..storage.tables import scanning
from ..storage.writer import LogWriter
from .copying import Chain, Loader, OnProgress, Rows, copy_frames, no_progress

# Inside the log's directory, so that the last step is a rename and the next run clears up.
_DRAFT_DIRECTORY = "compacting"
_ROWS_AT_ONCE = 2_000
# The copy catches up until a round adds no more events than this, or for this many rounds.
_FEW_EVENTS, _ROUNDS = 100, 20
# Else each turn of a host's actors would wait 5 ms for the interpreter.
_SECONDS_PER_YIELD = 0.0005


class Compacted(msgspec.Struct, frozen=True):
    position: int
    head: str
    bytes_before: int
    bytes_after: int


def compact(writer: LogWriter, on_progress: OnProgress = no_progress) -> Compacted:
    """One at a time, from any thread. What is removed meanwhile stays owed.

    The log's index must be current.
    """
    log = writer.log
    log.environment.check_in_place()
    draft = log.path / _DRAFT_DIRECTORY
    try:
        if draft.exists():
            shutil.rmtree(draft)
        _check_room(log)
        # This also keeps the old file open, so that the writer does not wait while it is freed.
        with scanning(log), EventLog.open(draft) as copy:
            return _replace_with_copy(writer, copy, on_progress)
    except OSError as error:
        raise GraphError(
            "log_write_failed",
            f"the log at {log.path} could not be compacted: {error.strerror or error}. "
            "Check its folder's permissions, and for a full or failing disk.",
        ) from None
    finally:
        writer.new_receipts = None
        shutil.rmtree(draft, ignore_errors=True)


def has_draft(directory: Path) -> bool:
    """For a new writer: whether a compaction was killed."""
    return (directory / _DRAFT_DIRECTORY).exists()


def is_under_way(directory: Path, within_seconds: float) -> bool:
    """For another process: whether a compaction has written to its draft that recently."""
    try:
        written = (directory / _DRAFT_DIRECTORY / DATA_FILE).stat().st_mtime
    except OSError:
        return False
    return abs(time.time() - written) < within_seconds


def _check_room(log: EventLog) -> None:
    """A copy that filled the disk would make the writer's own commits fail."""
    environment = log.environment

    def used_bytes(txn: Txn) -> int:
        tables = environment.frames, environment.payloads, environment.index
        kinds = "branch_pages", "leaf_pages", "overflow_pages"
        return sum(each[kind] * each["psize"] for each in map(txn.stat, tables) for kind in kinds)

    if (needed := environment.read(used_bytes)) > (free := shutil.disk_usage(log.path).free):
        raise OSError(f"its copy needs about {needed:,} bytes, and {free:,} are free")


def _replace_with_copy(writer: LogWriter, copy: EventLog, on_progress: OnProgress) -> Compacted:
    log, data_file = writer.log, writer.log.path / DATA_FILE
    with writer.lock:
        start, receipts = writer.position, Rows()
        writer.new_receipts = receipts
    chain, loader = Chain(log, on_progress, start), _IndexedLoader(copy, log, start)
    _copy_receipts(log, copy)
    for _ in range(_ROUNDS):
        reached = chain.tip.position
        copy_frames(chain, loader)
        loader.flush()
        if chain.tip.position - reached <= _FEW_EVENTS:
            break
        chain.extend()
    with writer.lock:
        chain.extend()
        copy_frames(chain, loader)
        loader.flush()
        # A reader that meets the old lock.mdb may be shown the commit before the last, which
        # therefore has all of the history too.
        _finish(log, copy, start, receipts)
        copy.close()
        bytes_before = data_file.stat().st_size
        log.environment.replace_data_file(copy.path / DATA_FILE)
        writer.note_compacted(start, loader.owed_since)
        done = Compacted(writer.position, chain.tip.head, bytes_before, data_file.stat().st_size)
    shutil.rmtree(copy.path)
    sync_directory(log.path)
    return done


class _IndexedLoader(Loader):
    """Brings each frame's index rows along, since a rebuild would hold each graph in memory."""

    def __init__(self, copy: EventLog, source: EventLog, start: int) -> None:
        super().__init__(copy)
        # The time of the first removal after `start`.
        self.owed_since: float | None = None
        self._source = source
        self._start = start
        self._yield_at = 0.0
        self._index_keys: list[bytes] = []
        self._holds: list[bytes] = []

    def add_frame(self, frame: Frame, stored: bytes) -> None:
        if self.owed_since is None and frame.position > self._start and removes_something(frame):
            self.owed_since = frame.time
        rows = frame_rows(frame.graph_id, frame.position, frame.prior, summary=0)
        self._index_keys += (key for key, _ in rows)
        self._holds += possible_holds(frame)
        super().add_frame(frame, stored)
        if time.monotonic() >= self._yield_at:
            time.sleep(0)
            self._yield_at = time.monotonic() + _SECONDS_PER_YIELD

    def write_more(self, txn: Txn) -> None:
        environment = self.log.environment
        txn.cursor(environment.index).putmulti(self._rows("index", self._index_keys))
        txn.cursor(environment.holds).putmulti(self._rows("holds", self._holds))

    def flush(self) -> None:
        super().flush()
        self._index_keys, self._holds = [], []

    def _rows(self, table: str, keys: list[bytes]) -> Rows:
        """Those that the source has, in short reads. A tombstone has none."""
        source, found, rest = self._source.environment, Rows(), iter(sorted(keys))
        while page := list(islice(rest, _ROWS_AT_ONCE)):
            found += source.read(lambda txn: txn.cursor(getattr(source, table)).getmulti(page))
        return found


def _copy_receipts(log: EventLog, copy: EventLog) -> None:
    start = b""

    def read_page(txn: Txn) -> Rows:
        table = log.environment.table(txn, RECEIPTS)
        if table is None or not (cursor := txn.cursor(table)).set_range(start):
            return []
        return list(islice(cursor, _ROWS_AT_ONCE))

    while page := log.environment.read(read_page):
        rows = [(key, NO_RESULT if _may_quote(result) else result) for key, result in page]
        copy.environment.write(lambda txn, rows=rows: _put_receipts(copy, txn, rows))
        start = page[-1][0] + b"\0"


def _may_quote(result: bytes) -> bool:
    """Whether it has any text, which may be of a pruned graph. Most have only numbers."""
    try:
        values: list[object] = [msgspec.msgpack.decode(result)]
    except msgspec.DecodeError:
        return True
    for value in values:
        if isinstance(value, dict):  # Its keys are the names of fields.
            values += cast("dict[str, object]", value).values()
        elif isinstance(value, list):
            values += cast("list[object]", value)
        elif isinstance(value, str | bytes):
            return True
    return False


def _put_receipts(copy: EventLog, txn: Txn, rows: Iterable[tuple[bytes, bytes]]) -> None:
    txn.cursor(copy.environment.writable_table(txn, RECEIPTS)).putmulti(rows)


def _finish(log: EventLog, copy: EventLog, start: int, receipts: Rows) -> None:
    source, environment = log.environment, copy.environment
    meta = dict(source.read(lambda txn: list(txn.cursor(source.meta))))
    meta[CLEAN_KEY] = b"%d" % start

    def write(txn: Txn) -> None:
        txn.cursor(environment.meta).putmulti(meta.items())
        if receipts:
            _put_receipts(copy, txn, receipts)

    environment.write(write)
