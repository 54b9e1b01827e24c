"""Rewriting a log's data file, so that what was erased or pruned is no longer in it.

The rows are copied, since LMDB's own compaction copies whole pages, whose unused parts can hold
deleted values. The log's writer goes on meanwhile, and waits only while its last commits are added
and the copy takes the file's place.
"""

import shutil
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import msgspec

from ..errors import GraphError
from ..frames import Frame
from ..storage.batch import Batch, BulkWriter
from ..storage.connection import (
    CLEAN_KEY,
    HOLDS,
    INDEX,
    LOOKUPS,
    META,
    NO_RESULT,
    RECEIPTS,
    Txn,
    noted,
    sync_directory,
)
from ..storage.index import GRAPH_KEY_BYTES, graph_key
from ..storage.locks import DATA_FILE
from ..storage.pages import Row, table_pages
from ..storage.pruning import possible_holds
from ..storage.reader import EventLog
from ..storage.tables import scanning
from ..storage.writer import LogWriter
from .copying import Chain, OnProgress, no_progress

# Inside the log's directory, so that the last step is a rename and the next run clears up.
_DRAFT_DIRECTORY = "compacting"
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
    try:
        # This also keeps the old file open, so that the writer does not wait while it is freed.
        with scanning(log), draft_of(log) as copy:
            return _replace_with_copy(writer, copy, on_progress)
    finally:
        writer.recent = None


@contextmanager
def draft_of(log: EventLog) -> Generator[EventLog]:
    """An empty log, whose file may take the place of this one's."""
    draft = log.path / _DRAFT_DIRECTORY
    try:
        if draft.exists():
            shutil.rmtree(draft)
        _check_room(log)
        with EventLog.open(draft) as copy:
            yield copy
        shutil.rmtree(draft)
        sync_directory(log.path)
    except OSError as error:
        raise GraphError(
            "log_write_failed",
            f"the log at {log.path} could not be rewritten: {error.strerror or error}. "
            "Check its folder's permissions, and for a full or failing disk.",
        ) from None
    finally:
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
        start, writer.recent = writer.position, Batch()
    if writer.replica is not None:  # First, so that an erasure is owed until it has reached both.
        writer.replica.take_snapshot(whole=True)
    chain, rows, removals = (
        Chain(log, on_progress, start),
        BulkWriter(copy.environment),
        list[Frame](),
    )
    give_way = _giving_way()

    def catch_up() -> int:
        """Returns how many events that took."""
        with writer.lock:
            reached, recent, writer.recent = chain.tip.position, writer.recent or Batch(), Batch()
            chain.extend()
        chain.copy_into(rows, give_way)
        for table, added in recent.rows.items():
            rows.add(table, added)
        removals.extend(recent.removals)
        rows.flush()
        return chain.tip.position - reached

    chain.copy_into(rows, give_way)
    for table, page in _other_rows(log, start):
        rows.add(table, page)
        give_way(page)
    for _ in range(_ROUNDS):
        if catch_up() <= _FEW_EVENTS:
            break
    with writer.lock:
        catch_up()
        # A reader that meets the old lock.mdb may be shown the commit before the last, which
        # therefore has all of the history too.
        rows.add(META, noted(CLEAN_KEY, start))
        rows.flush()
        copy.close()
        bytes_before = data_file.stat().st_size
        log.environment.replace_data_file(copy.path / DATA_FILE)
        writer.note_compacted(start, removals[0].time if removals else None)
        return Compacted(writer.position, chain.tip.head, bytes_before, data_file.stat().st_size)


def _giving_way() -> Callable[[object], None]:
    due = 0.0

    def give_way(_: object) -> None:
        nonlocal due
        if time.monotonic() >= due:
            time.sleep(0)
            due = time.monotonic() + _SECONDS_PER_YIELD

    return give_way


def _other_rows(log: EventLog, start: int) -> Iterator[tuple[bytes, list[Row]]]:
    """The tables beside the history, without what graphs that were pruned by `start` have left.

    The indexes are copied, since a rebuild would hold each graph in memory.
    """
    leftovers = (graph_id for graph_id, _ in log.summaries(pruned=True))
    gone = {graph_key(graph_id) for graph_id in leftovers if log.pruned_at(graph_id) <= start}
    released = set[bytes]()
    for page in table_pages(log.environment, INDEX):
        yield INDEX, [row for row in page if row[0][:GRAPH_KEY_BYTES] not in gone]
        for key, _ in page if gone else ():
            if key[:GRAPH_KEY_BYTES] in gone and (at := int.from_bytes(key[GRAPH_KEY_BYTES:])):
                released.update(possible_holds(log.frame_at(at)))
    for page in table_pages(log.environment, HOLDS):
        yield HOLDS, [row for row in page if row[0] not in released]
    for page in table_pages(log.environment, RECEIPTS):
        yield RECEIPTS, without_text(page)
    for name in (LOOKUPS, META):
        yield from ((name, page) for page in table_pages(log.environment, name))


def without_text(receipts: list[Row]) -> list[Row]:
    return [(key, NO_RESULT if _may_quote(result) else result) for key, result in receipts]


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
