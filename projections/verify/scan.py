"""Checking what a log holds, or one share of it.

The first pass reads the frames in order and checks their bytes. The second judges the history one
graph at a time, so that only one is in memory however the graphs' frames interleave.
"""

import sys
import zlib
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice

import msgspec

from ...eventlog.errors import CorruptLog, GraphError, corrupt
from ...eventlog.events import ContentErased, GraphPruned, payload_digest
from ...eventlog.frames import GENESIS, Frame, unpack_frame
from ...eventlog.limits import check_id
from ...eventlog.lookups import checksum
from ...eventlog.storage.erasure import erased_at, tombstone_of
from ...eventlog.storage.gaps import Gaps, Links
from ...eventlog.storage.index import EXTENDED, GRAPH_KEY_BYTES, frame_rows, graph_key, position_key
from ...eventlog.storage.pruning import possible_holds
from ...eventlog.storage.reader import EventLog
from ...eventlog.storage.tables import Census, Table, indexed_frames, stored_rows, stored_value
from ...eventlog.transfer.copying import OnProgress, no_progress
from ..listing import counts_of
from ..state.deferrals import summarize
from .judge import Judge, as_damage
from .payloads import payload_problem

NOWHERE = sys.maxsize
_INDEX_REMEDY = "If no frames were removed, `graphfold backup` makes a copy with a new index."


class ScanShare(msgspec.Struct, frozen=True):
    """Of `count` scans that each follow the whole chain, and judge their own graphs."""

    census: Census
    with_index: bool
    number: int = 0
    count: int = 1


class Findings(msgspec.Struct, frozen=True):
    """`holds` has the position of each claim that took one."""

    damage: CorruptLog | None
    holds: dict[bytes, int]
    # The checksum of what its graphs add to the lookups table.
    lookups: int = 0


class _Trail(msgspec.Struct, gc=False):
    """Where a graph's frames start, and the last position and time among them."""

    starts: "array[int]"
    is_judged: bool
    position: int = 0
    time: float = 0.0
    erases: bool = False


def scan_share(path: str, share: ScanShare) -> Findings:
    """For another process, while the one that took the census keeps rows from being deleted."""
    with EventLog.open(path, readonly=True) as log:
        scan = Scan(log, share, None, no_progress)
        scan.run()
    return Findings(scan.damage, scan.holds, scan.lookups)


class Scan:
    def __init__(
        self, log: EventLog, share: ScanShare, noted_head: bytes | None, on_progress: OnProgress
    ) -> None:
        self.census = share.census
        self.with_index = share.with_index and "index" in self.census.rows
        self.position, self.head = 0, GENESIS
        self.graphs: dict[str, _Trail] = {}
        self.gaps = Gaps(())
        self.pruned_graphs = self.erased_payloads = 0
        # Pruned graphs whose rows are not all deleted yet → the frames that they have left.
        self.leftovers: dict[str, array[int]] = {}
        self.holds: dict[bytes, int] = {}
        self.lookups = 0
        self.noted_head_at: int | None = None
        self.damage: CorruptLog | None = None
        self._log = log
        self._share = share
        self._noted_head = noted_head
        # The first position known to be wrong. Only what lies before it is still of interest.
        self._limit = NOWHERE
        self._leftover_holds: set[bytes] = set()
        self._on_progress = on_progress
        self._frames_done = 0

    def run(self) -> None:
        try:
            self._check_bytes()
        except GraphError as error:
            self._keep_if_first(as_damage(self.position + 1, error))
        # Past damage in the bytes, the rest of each graph is unknown.
        is_whole = self.damage is None
        for graph_id, trail in self.graphs.items():
            if trail.is_judged:
                self._check_history(graph_id, trail, is_whole)

    def add(self, findings: Findings) -> None:
        """Take in those of another share."""
        self.lookups += findings.lookups
        if findings.damage is not None:
            self._keep_if_first(findings.damage)
        for hold, position in findings.holds.items():
            earlier, later = sorted((self.holds.get(hold, NOWHERE), position))
            self.holds[hold] = earlier
            if later != NOWHERE:
                problem = f"the claim reuses a turn or run id of the claim at position {earlier}"
                self._keep_if_first(corrupt(later, problem))

    def check_for_stray_index_rows(self) -> None:
        """Each row that is due has been looked up, so a stray shows in the count."""
        if not self.with_index or self.damage is not None:
            return
        rows = self.census.rows
        names = len(self.graphs) + len(self.leftovers)
        if rows["index"] != rows["frames"] - self.pruned_graphs + names:
            starts_of = {graph_key(name): trail.starts for name, trail in self.graphs.items()}
            starts_of |= {graph_key(name): starts for name, starts in self.leftovers.items()}
            # The bound ends the walk even if damage has put the keys out of order.
            for key, _ in islice(stored_rows(self._log, "index"), 2 * rows["index"]):
                position = int.from_bytes(key[GRAPH_KEY_BYTES:])
                starts = starts_of.get(key[:GRAPH_KEY_BYTES], ())
                at = bisect_left(starts, position)
                if 0 < position <= self.position and position not in starts[at : at + 1]:
                    self._index_fault(position, "lists a frame that the log does not have")
            self._index_fault(self.position + 1, "lists frames that the log does not have")
        elif rows["holds"] != len(self.holds) + len(self._leftover_holds - self.holds.keys()):
            self._index_fault(self.position + 1, "holds a turn or run id that no claim took")
        elif self.census.lookups not in (None, self.lookups) and not self._has_erased_since():
            self._index_fault(self.position + 1, "has a lookups table that its events do not give")

    def _has_erased_since(self) -> bool:
        """The type of an error that has gone meanwhile can no longer be read."""
        later = self._log.frames(after=self.position)
        return any(ContentErased in map(type, frame.events) for frame in later)

    def _check_bytes(self) -> None:
        last = int.from_bytes(self.census.last_frame_key or b"")
        self.gaps = Gaps(frame for frame in self._log.tombstones() if frame.position <= last)
        links, payloads, key = Links(self.gaps), self._rows("payloads"), None
        for key, stored in self._rows("frames"):
            self._check_frame(key, stored, links, payloads)
            if self.head == self._noted_head:
                self.noted_head_at = self.position
            self._count_frame()
        if key != self.census.last_frame_key:
            raise corrupt(self.position + 1, "the table of frames is out of order")
        if self._frames_done != self.census.rows["frames"]:
            raise corrupt(self.position + 1, "the table of frames has lost rows")
        if (stray := next(payloads, None)) is not None:
            raise self._stray_payload(stray[0])
        if not self.position and self._noted_head == GENESIS:
            self.noted_head_at = 0

    def _check_frame(
        self, key: bytes, stored: bytes, links: Links, payloads: Iterator[tuple[bytes, bytes]]
    ) -> None:
        start = int.from_bytes(key)
        if self.gaps:
            links.cross_gaps()
            if gap := self.gaps.at(start):
                frame = unpack_frame(start, stored)
                self._check_leftover(frame, gap.pruned_at)
                return self._check_payloads(frame, None, payloads)
            self.position = links.position
        if key != position_key(self.position + 1):
            raise corrupt(self.position + 1, f"its frame is missing, and the next is at {start}")
        frame = unpack_frame(start, stored)
        links.follow(frame, stored)
        if pruned := tombstone_of(frame):
            self._check_tombstone(frame)
            if not self._share.number:
                self.lookups += checksum((each.key, int(each.count)) for each in pruned.kept)
        else:
            self._check_payloads(frame, self._extend_trail(frame), payloads)
        self.position, self.head = links.position, links.head or GENESIS
        return None

    def _extend_trail(self, frame: Frame) -> _Trail:
        graph_id, trail = frame.graph_id, self.graphs.get(frame.graph_id)
        if trail is None:
            check_id(graph_id, "the graph id")
            if self.gaps and 0 < self._log.pruned_at(graph_id) < frame.position:
                raise corrupt(frame.position, f"graph {graph_id!r} goes on after it was pruned")
            number = zlib.crc32(graph_id.encode()) % self._share.count
            trail = _Trail(array("q"), number == self._share.number)
        if frame.prior != trail.position:
            problem = f"the frame's graph was at position {trail.position}, not {frame.prior}"
            raise corrupt(frame.position, problem)
        if not frame.time >= trail.time:
            raise corrupt(frame.position, f"time goes backwards in graph {graph_id!r}")
        self.graphs[graph_id] = trail
        trail.starts.append(frame.position)
        trail.position, trail.time = frame.last_position, frame.time
        return trail

    def _check_payloads(
        self, frame: Frame, trail: _Trail | None, payloads: Iterator[tuple[bytes, bytes]]
    ) -> None:
        is_judged = trail is not None and trail.is_judged
        for position, event in enumerate(frame.events, frame.position):
            payload = None
            if payload_digest(event) is not None:
                key, payload = next(payloads, (None, b""))
                if key is None or key > position_key(position):
                    raise corrupt(position, "its payload is missing")
                if key != position_key(position):
                    raise self._stray_payload(key, position)
                if trail is not None and erased_at(payload) is not None:
                    self._log.erasure_of(position, payload)
                    self.erased_payloads += 1
                    continue
            elif type(event) is ContentErased and trail is not None:
                trail.erases = True
            elif isinstance(event, GraphPruned):
                raise corrupt(position, "a prune shares its frame with other events")
            if is_judged and (problem := payload_problem(event, payload)) is not None:
                raise corrupt(position, problem)

    def _stray_payload(self, key: bytes, latest: int = 0) -> CorruptLog:
        position = min(max(1, int.from_bytes(key)), latest or self.position + 1)
        return corrupt(position, "a payload belongs to no event, as if frames were removed")

    def _check_tombstone(self, frame: Frame) -> None:
        if self._log.pruned_at(frame.graph_id) != frame.position:
            raise corrupt(frame.position, "the table of pruned graphs lacks this prune")
        if frame.graph_id in self.graphs:
            raise corrupt(frame.position, "the prune leaves out frames of its graph")
        self.pruned_graphs += 1

    def _check_leftover(self, frame: Frame, pruned_at: int) -> None:
        if self._log.pruned_at(frame.graph_id) != pruned_at:
            problem = f"the prune at position {pruned_at} claims a frame of another graph"
            raise corrupt(frame.position, problem)
        self.leftovers.setdefault(frame.graph_id, array("q")).append(frame.position)
        if self.with_index:
            self._leftover_holds.update(filter(self._log.is_held, possible_holds(frame)))

    def _check_history(self, graph_id: str, trail: _Trail, is_whole: bool) -> None:
        log = self._log

        def marked(position: int) -> int | None:
            return erased_at(stored_value(log, "payloads", position_key(position)) or b"")

        judge = Judge(graph_id, log.payload, marked if trail.erases else None)
        try:
            for key, stored, row in indexed_frames(log, graph_id, trail.starts):
                if (start := int.from_bytes(key)) >= self._limit:
                    break
                frame = unpack_frame(start, stored)
                judge.add(frame, self._limit)
                if self.with_index and frame.last_position < self._limit:
                    self._check_index_rows(frame, summarize(judge.state), row)
                self._count_frame(self._share.count)
            if is_whole and trail.position < self._limit:
                judge.finish()
                self.lookups += checksum(counts_of(judge.state, log.payload).items())
        except CorruptLog as damage:
            self._keep_if_first(damage)
        self.add(Findings(None, judge.holds))
        for hold, position in judge.holds.items() if self.with_index else ():
            if stored_value(log, "holds", hold) != b"":
                self._index_fault(position, "lacks the claim's turn or run id")

    def _check_index_rows(self, frame: Frame, summary: int, stored: bytes | None) -> None:
        *names, (_, value) = frame_rows(frame.graph_id, frame.position, frame.prior, summary)
        is_named = not names or stored_value(self._log, "index", names[0][0]) == names[0][1]
        # Release 1's rows have only the bits below EXTENDED, and stay valid.
        if not is_named or (stored != value and stored != (summary % EXTENDED).to_bytes(2)):
            self._index_fault(frame.position, "lacks the frame, or is wrong about its graph")

    def _rows(self, table: Table) -> Iterator[tuple[bytes, bytes]]:
        return islice(stored_rows(self._log, table), self.census.rows[table])

    def _count_frame(self, weight: int = 1) -> None:
        self._frames_done += weight
        self._on_progress(self._frames_done, 2 * self.census.rows["frames"])

    def _index_fault(self, position: int, problem: str) -> None:
        self._keep_if_first(CorruptLog(position, f"the index {problem}", _INDEX_REMEDY))

    def _keep_if_first(self, damage: CorruptLog) -> None:
        if damage.position < self._limit:
            self._limit, self.damage = damage.position, damage
