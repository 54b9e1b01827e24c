"""Appending to a log. Whoever opened it for writing calls this, from one thread at a time."""

import threading
import time
from collections.abc import Container, Iterable, Sequence

import msgspec

from ..events import Event, format_of
from ..frames import HASH_BYTES, Frame, pack_frame
from .connection import CLEAN_KEY, FORMAT_KEY, FORMATS, INDEX_KEY, RECEIPTS, Txn, write_failed
from .erasure import carry_out, removes_something, tombstone_of
from .index import INDEX_VERSION, frame_rows, position_key
from .owed import oldest_owed_removal
from .pruning import Prune, PruneOutcome, PruneResult, remove_rows, tombstones
from .reader import EventLog

_Rows = list[tuple[bytes, bytes]]
_REINDEX_ROWS = 50_000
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


class LogWriter:
    def __init__(self, log: EventLog) -> None:
        self.log = log
        self.position, self.head = log.tip()
        # A compaction holds this to keep commits out, and collects their receipts while it runs.
        self.lock = threading.RLock()
        self.new_receipts: _Rows | None = None
        # The time of the oldest removal whose bytes may still be in the file.
        self.owed_since = owed.time if (owed := oldest_owed_removal(log)) else None
        self._clean_until = log.noted_position(CLEAN_KEY)
        self._format = log.format

    def append(
        self, segments: Sequence[Segment], receipts: Sequence[tuple[bytes, bytes]] = ()
    ) -> list[Frame]:
        """Chain the segments and commit them, with payloads and indexes, in one transaction.

        Receipts are keys and values that commit with them, outside the chain. A key begins with
        the seconds since 1970, in 8 big-endian bytes.
        """
        with self.lock:
            return self._append(segments, receipts)

    def note_compacted(self, clean_until: int, owed_since: float | None) -> None:
        self._clean_until, self.owed_since = clean_until, owed_since

    def _append(
        self, segments: Sequence[Segment], receipts: Sequence[tuple[bytes, bytes]]
    ) -> list[Frame]:
        environment = self.log.environment
        frames: list[Frame] = []
        removals: list[Frame] = []
        frame_table: _Rows = []
        payload_table: _Rows = []
        index_table: _Rows = []
        hold_table: _Rows = []
        head = self.head
        for segment in segments:
            frame = Frame(
                head,
                segment.position,
                segment.graph_id,
                segment.prior,
                segment.time,
                tuple(segment.events),
            )
            try:
                stored = pack_frame(frame)
            except (ValueError, TypeError, OverflowError) as error:
                raise write_failed(self.log.path, error) from error
            head = stored[:HASH_BYTES]
            frames.append(frame)
            frame_table.append((position_key(frame.position), stored))
            for at, data in segment.payloads:
                payload_table.append((position_key(at), data))
            if removes_something(frame):
                removals.append(frame)
                if tombstone_of(frame):
                    continue
            _index(segment, index_table, hold_table)
        needed = self._format
        if needed < FORMATS[-1]:
            needed = max(needed, format_needed(frames))
        clean_until = self._clean_until
        if self.owed_since is None and self.position - clean_until >= _EVENTS_PER_CLEAN_NOTE:
            clean_until = self.position

        def write(txn: Txn) -> None:
            for table, rows in (
                (environment.frames, frame_table),
                (environment.payloads, payload_table),
            ):
                # A refused append is silent, and would mean that someone else has written.
                if rows and txn.cursor(table).putmulti(rows, append=True)[1] != len(rows):
                    raise write_failed(self.log.path, "another process has appended to it")
            self._put_index(txn, index_table, hold_table)
            for frame in removals:
                carry_out(environment, txn, frame)
            if needed > self._format:
                txn.put(FORMAT_KEY, b"%d" % needed, db=environment.meta)
            if clean_until > self._clean_until:
                txn.put(CLEAN_KEY, b"%d" % clean_until, db=environment.meta)
            if receipts:
                self._put_receipts(txn, receipts)

        if frames or receipts:
            environment.write(write)
            self._format, self._clean_until = needed, clean_until
            if self.new_receipts is not None:
                self.new_receipts += receipts
            if removals and self.owed_since is None:
                self.owed_since = removals[0].time
        if frames:
            self.position, self.head = frames[-1].last_position, head
        return frames

    def prune(self, command: Prune, now: float, busy: Container[str] = ()) -> PruneResult:
        """One commit of a prune. Graphs in `busy` are left alone."""
        if not command.plans:
            return PruneResult([], remove_rows(self.log, command.leftovers))
        segments = [
            Segment(plan.graph_id, position, plan.position, max(now, plan.time), [event], [], [])
            for position, (plan, event) in enumerate(
                tombstones(self.log, command, busy), self.position + 1
            )
        ]
        pruned = tuple(segment.graph_id for segment in segments)
        return PruneResult(self.append(segments), PruneOutcome(pruned, pruned))

    def rebuild_index(self, segments: Iterable[Segment]) -> None:
        """Replace the indexes. Their version goes in last, so a cut-off rebuild starts over."""
        environment = self.log.environment
        index_table: _Rows = []
        hold_table: _Rows = []

        def clear(txn: Txn) -> None:
            txn.delete(INDEX_KEY, db=environment.meta)
            txn.drop(environment.index, delete=False)
            txn.drop(environment.holds, delete=False)

        def finish(txn: Txn) -> None:
            self._put_index(txn, index_table, hold_table)
            txn.put(INDEX_KEY, b"%d" % INDEX_VERSION, db=environment.meta)

        environment.write(clear)
        for segment in segments:
            _index(segment, index_table, hold_table)
            if len(index_table) >= _REINDEX_ROWS:
                environment.write(lambda txn: self._put_index(txn, index_table, hold_table))
                index_table.clear()
                hold_table.clear()
        environment.write(finish)

    def _put_receipts(self, txn: Txn, receipts: Sequence[tuple[bytes, bytes]]) -> None:
        cursor = txn.cursor(self.log.environment.writable_table(txn, RECEIPTS))
        oldest = position_key(max(0, int(time.time()) - _RECEIPT_SECONDS))
        for _ in range(len(receipts) + _RECEIPTS_DROPPED_AT_ONCE):
            if not cursor.first() or cursor.key() >= oldest:
                break
            cursor.delete()
        cursor.putmulti(receipts)

    def _put_index(self, txn: Txn, index_table: _Rows, hold_table: _Rows) -> None:
        environment = self.log.environment
        txn.cursor(environment.index).putmulti(index_table)
        if hold_table:
            txn.cursor(environment.holds).putmulti(hold_table)


def format_needed(frames: Iterable[Frame]) -> int:
    return format_of([event for frame in frames for event in frame.events])


def _index(segment: Segment, index_table: _Rows, hold_table: _Rows) -> None:
    index_table += frame_rows(segment.graph_id, segment.position, segment.prior, segment.summary)
    for hold in segment.holds:
        hold_table.append((hold, b""))
