"""Rewriting a log's data file, so that what was erased or pruned is no longer in it."""

import shutil
from collections.abc import Iterator
from itertools import islice

import msgspec

from ..storage.connection import RECEIPTS, Txn, sync_directory
from ..storage.locks import DATA_FILE, copy_access, replace_reader_table
from ..storage.opening import log_directory, require_log
from ..storage.reader import EventLog
from ..storage.writer import LogWriter
from .copying import IndexSegments, OnProgress, copy_history, loading, no_progress

# Inside the log's directory, so that the last step is a rename and the next run clears up.
_DRAFT_DIRECTORY = "compacting"
_RECEIPTS_AT_ONCE = 10_000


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
            with loading(draft, index_segments) as loader:
                tip = copy_history(log, loader, on_progress)
                for receipts in _receipt_pages(log):
                    LogWriter(loader.log).append([], receipts)
            copy_access(data_file, draft / DATA_FILE)
            (draft / DATA_FILE).replace(data_file)
            # Readers that are still attached keep the old table describing the old file.
            replace_reader_table(directory)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            sync_directory(directory)
        return Compacted(tip.position, tip.head, bytes_before, data_file.stat().st_size)


def _receipt_pages(log: EventLog) -> Iterator[list[tuple[bytes, bytes]]]:
    environment, start = log.environment, b""

    def read_page(txn: Txn) -> list[tuple[bytes, bytes]]:
        table = environment.table(txn, RECEIPTS)
        if table is None or not (cursor := txn.cursor(table)).set_range(start):
            return []
        return list(islice(cursor, _RECEIPTS_AT_ONCE))

    while page := environment.read(read_page):
        yield page
        start = page[-1][0] + b"\0"
