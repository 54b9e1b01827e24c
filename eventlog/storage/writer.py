"""Appending to a log. Whoever opened it for writing calls this, from one thread at a time."""

import threading
import time
from collections.abc import Callable, Container, Iterable, Sequence
from concurrent.futures import Future
from operator import add
from typing import Protocol

import msgspec

from ..errors import GraphError
from ..events import Event
from ..frames import HASH_BYTES, Frame, pack_frame
from ..lookups import Counts, add_counts
from .batch import HISTORY, Batch, BulkWriter
from .connection import (
    CLEAN_KEY,
    FORMAT_KEY,
    FORMATS,
    HOLDS,
    INDEX,
    INDEX_KEY,
    LOOKUPS,
    LOOKUPS_KEY,
    META,
    PAYLOADS,
    RECEIPTS,
    Txn,
    noted,
    write_failed,
)
from .environment import Environment
from .erasure import tombstone_of
from .index import INDEX_VERSION, frame_rows, position_key
from .owed import oldest_owed_removal
from .pages import Row
from .pruning import Prune, PruneOutcome, PruneResult, remove_rows, tombstones
from .reader import EventLog

_GRAPHS_COUNTED_AT_ONCE = 2_000
_RECEIPT_SECONDS = 24 * 3600
# Beyond as many as it adds, so that no commit is long and none is kept for ever.
_RECEIPTS_DROPPED_AT_ONCE = 64
# While nothing is owed, `meta` says so this often. An opening looks through the events since.
_EVENTS_PER_CLEAN_NOTE = 1_000


class Segment(msgspec.Struct, gc=False):
    """A frame to be, with all that is written beside it."""

    graph_id: str
    position: int
    prior: int
    time: float
    events: list[Event]
    payloads: list[tuple[int, bytes]]
    holds: list[bytes]
    summary: int = 0
    # To add to the lookups table.
    counts: Counts | None = None


class Replicator(Protocol):
    # Gets its result when another writer is found to have taken over.
    fenced: "Future[GraphError]"

    def commit(self, frames: Sequence[Frame], batch: Batch, write: Callable[[], None]) -> None:
        """Call `write` once the replica has the batch."""
        ...

    def take_snapshot(self, *, whole: bool) -> None: ...


class LogWriter:
    def __init__(self, log: EventLog, replica: Replicator | None = None) -> None:
        self.log = log
        self.replica = replica
        self.position, self.head = log.tip()
        # A compaction holds this to keep commits out.
        self.lock = threading.RLock()
        # While one runs: the removals of new commits, and their rows outside the history.
        self.recent: Batch | None = None
        # The time of the oldest removal whose bytes may still be in the file.
        self.owed_since = owed.time if (owed := oldest_owed_removal(log)) else None
        self._clean_until = log.noted_position(CLEAN_KEY)
        self._format = log.format

    def append(self, segments: Sequence[Segment], receipts: Sequence[Row] = ()) -> list[Frame]:
        """Chain the segments and commit them, with payloads and indexes, in one transaction.

        Receipts are keys and values that commit with them, outside the chain. A key begins with
        the seconds since 1970, in 8 big-endian bytes.
        """
        with self.lock:
            batch, frames, head = Batch(), list[Frame](), self.head
            for each in segments:
                events = tuple(each.events)
                frame = Frame(head, each.position, each.graph_id, each.prior, each.time, events)
                try:
                    stored = pack_frame(frame)
                except (ValueError, TypeError, OverflowError) as error:
                    raise write_failed(self.log.path, error) from error
                head = stored[:HASH_BYTES]
                frames.append(frame)
                batch.add_frame(frame, stored)
                for at, data in each.payloads:
                    batch.rows[PAYLOADS].append((position_key(at), data))
                if not (batch.removals and tombstone_of(frame)):
                    _index(each, batch)
            if changes := [each.counts for each in segments if each.counts]:
                self._add_counts(batch, changes)
            if receipts:
                batch.add(RECEIPTS, receipts)
            if (frames or receipts) and self.replica is not None:
                self.replica.commit(frames, batch, lambda: self._commit(batch))
            elif frames or receipts:
                self._commit(batch)
            if frames:
                self.position, self.head = frames[-1].last_position, head
            return frames

    def note_compacted(self, clean_until: int, owed_since: float | None) -> None:
        self._clean_until, self.owed_since = clean_until, owed_since

    def prune(self, command: Prune, now: float, busy: Container[str] = ()) -> PruneResult:
        """One commit of a prune. Graphs in `busy` are left alone."""
        if not command.plans:
            return PruneResult([], remove_rows(self.log, command.leftovers))
        segments = [
            Segment(
                plan.graph_id,
                position,
                plan.position,
                max(now, plan.time),
                [event],
                [],
                [],
                0,
                plan.refund,
            )
            for position, (plan, event) in enumerate(
                tombstones(self.log, command, busy), self.position + 1
            )
        ]
        pruned = tuple(segment.graph_id for segment in segments)
        return PruneResult(self.append(segments), PruneOutcome(pruned, pruned))

    def rebuild_index(self, segments: Iterable[Segment]) -> None:
        """Replace the indexes. Their version goes in last, so a cut-off rebuild starts over."""
        environment = self.log.environment

        def clear(txn: Txn) -> None:
            txn.delete(INDEX_KEY, db=environment.meta)
            txn.drop(environment.index, delete=False)
            txn.drop(environment.holds, delete=False)
            txn.drop(environment.writable_table(txn, LOOKUPS), delete=False)

        environment.write(clear)
        rows = BulkWriter(environment)
        counts: list[Counts] = []
        for segment in segments:
            if segment.counts is None:
                _index(segment, rows)
            else:
                counts.append(segment.counts)
            if len(counts) == _GRAPHS_COUNTED_AT_ONCE:
                self._add_counts(rows, counts)
                rows.flush()
                counts.clear()
        self._add_counts(rows, counts)
        rows.add(META, noted(LOOKUPS_KEY, self.position) + noted(INDEX_KEY, INDEX_VERSION))
        rows.flush()

    def _add_counts(self, batch: Batch, changes: list[Counts]) -> None:
        """As whole rows, which a compaction under way can copy in any order."""
        environment, total = self.log.environment, Counts()
        for each in changes:
            add_counts(total, each.items())

        def read(txn: Txn) -> list[int]:
            table = environment.table(txn, LOOKUPS)
            return [int(txn.get(key, b"0", table)) if table else 0 for key in total]

        if total:
            sums = map(add, total.values(), environment.read(read))
            batch.add(LOOKUPS, zip(total, [b"%d" % n if n else b"" for n in sums], strict=True))

    def _commit(self, batch: Batch) -> None:
        environment, clean_until = self.log.environment, self._clean_until
        if self._format != FORMATS[-1]:
            batch.add(META, noted(FORMAT_KEY, FORMATS[-1]))
        if self.owed_since is None and self.position - clean_until >= _EVENTS_PER_CLEAN_NOTE:
            batch.add(META, noted(CLEAN_KEY, clean_until := self.position))

        def write(txn: Txn) -> None:
            if added := len(batch.rows.get(RECEIPTS, ())):
                _drop_old_receipts(environment, txn, added + _RECEIPTS_DROPPED_AT_ONCE)
            batch.write(environment, txn)

        environment.write(write)
        self._format, self._clean_until = FORMATS[-1], clean_until
        if batch.removals and self.owed_since is None:
            self.owed_since = batch.removals[0].time
        if self.recent is not None:
            self.recent.removals += batch.removals
            for table in batch.rows.keys() - HISTORY:
                self.recent.add(table, batch.rows[table])


def _drop_old_receipts(environment: Environment, txn: Txn, most: int) -> None:
    cursor = txn.cursor(environment.writable_table(txn, RECEIPTS))
    oldest = position_key(max(0, int(time.time()) - _RECEIPT_SECONDS))
    for _ in range(most):
        if not cursor.first() or cursor.key() >= oldest:
            break
        cursor.delete()


def _index(segment: Segment, batch: Batch) -> None:
    batch.add(INDEX, frame_rows(segment.graph_id, segment.position, segment.prior, segment.summary))
    if segment.holds:
        batch.add(HOLDS, [(hold, b"") for hold in segment.holds])
