"""Making a new log that is a copy of another, and knows it."""

import os
import tempfile
from collections.abc import Callable, Generator, Iterable
from contextlib import contextmanager
from pathlib import Path

from ..errors import GraphError
from ..storage.batch import BulkWriter
from ..storage.connection import (
    CLEAN_KEY,
    COPIED_KEY,
    FORMAT_KEY,
    META,
    make_directory,
    noted,
    sync_directory,
)
from ..storage.locks import DATA_FILE
from ..storage.opening import log_directory
from ..storage.reader import EventLog
from ..storage.tables import despite_compactions, scanning
from ..storage.writer import LogWriter, Segment
from .compacting import compact
from .copying import Chain, OnProgress, Tip, no_progress

# The indexes follow from the folds, which lie a layer above.
IndexSegments = Callable[[EventLog], Iterable[Segment]]


@contextmanager
def new_log(
    destination: Path, index_segments: IndexSegments
) -> Generator[tuple[EventLog, BulkWriter]]:
    """The log is built aside, and appears at `destination` only once it is whole."""
    destination = Path(os.path.abspath(log_directory(destination)))
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise _taken(destination)
    # On the destination's file system, so that the last step is a rename.
    nearest = next(path for path in (destination, *destination.parents) if path.exists())
    with tempfile.TemporaryDirectory(prefix="graphfold-partial-", dir=nearest) as aside:
        with EventLog.open(aside) as log:
            rows = BulkWriter(log.environment)
            yield log, rows
            _finish(log, rows, index_segments)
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

    def copy() -> Tip:
        with new_log(destination, index_segments) as (_, rows), scanning(log):
            chain = Chain(log, on_progress)
            chain.copy_into(rows)
            rows.add(META, noted(FORMAT_KEY, log.format))
        return chain.tip

    return despite_compactions(copy)


def _finish(log: EventLog, rows: BulkWriter, index_segments: IndexSegments) -> None:
    rows.flush()
    rows.add(META, noted(COPIED_KEY, log.position) + noted(CLEAN_KEY, log.position))
    rows.flush()
    writer = LogWriter(log)
    writer.rebuild_index(index_segments(log))
    if rows.has_removed:  # In the original, while it was being read.
        compact(writer)


def _taken(destination: Path) -> GraphError:
    return GraphError(
        "destination_exists", f"{destination} already exists. Give a new or empty directory."
    )
