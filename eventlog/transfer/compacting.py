"""Rewriting a log's data file, so that what was erased or pruned is no longer in it."""

import shutil
import time
from itertools import islice

import msgspec

from ..errors import corrupt
from ..storage.connection import HOLDS, INDEX, NO_RESULT, RECEIPTS, Txn, sync_directory
from ..storage.environment import SECONDS_TO_NOTICE
from ..storage.locks import DATA_FILE, copy_access, replace_reader_table
from ..storage.opening import log_directory, require_log
from ..storage.reader import EventLog
from .copying import IndexSegments, Loader, OnProgress, Tip, copy_history, index_copy, no_progress

# Inside the log's directory, so that the last step is a rename and the next run clears up.
_DRAFT_DIRECTORY = "compacting"
_ROWS_AT_ONCE = 20_000


class Compacted(msgspec.Struct, frozen=True):
    position: int
    head: str
    bytes_before: int
    bytes_after: int


def compact(
    path: object, index_segments: IndexSegments, on_progress: OnProgress = no_progress
) -> Compacted:
    """Copy the rows into a new file, as the log's writer, and put that in place of the old one.

    LMDB's own compaction copies whole pages, whose unused parts can hold deleted values.
    """
    directory = log_directory(path)
    require_log(directory)
    data_file, draft = directory / DATA_FILE, directory / _DRAFT_DIRECTORY
    with EventLog.open(directory) as log:
        bytes_before = data_file.stat().st_size
        if draft.exists():
            shutil.rmtree(draft)
        try:
            with EventLog.open(draft) as copy:
                tip = _write_copy(log, copy, index_segments, on_progress)
            copy_access(data_file, draft / DATA_FILE)
            (draft / DATA_FILE).replace(data_file)
            # Readers that are still attached keep the old table describing the old file.
            replace_reader_table(directory)
            time.sleep(SECONDS_TO_NOTICE)  # So that no reader misses the next writer's commits.
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            sync_directory(directory)
        return Compacted(tip.position, tip.head, bytes_before, data_file.stat().st_size)


def _write_copy(
    log: EventLog, copy: EventLog, index_segments: IndexSegments, on_progress: OnProgress
) -> Tip:
    loader = Loader(copy)
    tip = copy_history(log, loader, on_progress)
    loader.flush()
    _copy_table(log, copy, RECEIPTS, value=NO_RESULT)  # A result may quote a pruned graph.
    # A rebuild holds each graph in memory, so it is kept for an index that would not fit the copy.
    if log.index_is_current() and next(log.summaries(pruned=True), None) is None:
        _copy_table(log, copy, INDEX)
        _copy_table(log, copy, HOLDS)
    else:
        index_copy(copy, index_segments)
    # A reader that meets the old lock.mdb may be shown the commit before the last, so both agree.
    loader.flush()
    return tip


def _copy_table(log: EventLog, copy: EventLog, name: bytes, value: bytes | None = None) -> None:
    start = b""

    def read_page(txn: Txn) -> list[tuple[bytes, bytes]]:
        table = log.environment.table(txn, name)
        if table is None or not (cursor := txn.cursor(table)).set_range(start):
            return []
        return [(key, value or stored) for key, stored in islice(cursor, _ROWS_AT_ONCE)]

    def write_page(txn: Txn) -> None:
        cursor = txn.cursor(copy.environment.writable_table(txn, name))
        if cursor.putmulti(page, append=True)[1] != len(page):
            raise corrupt(log.position, f"the table {name.decode()} is out of order")

    while page := log.environment.read(read_page):
        copy.environment.write(write_page)
        start = page[-1][0] + b"\0"
