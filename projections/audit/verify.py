"""Proving a log.

The first pass reads the frames in order and checks their bytes. The second judges the history one
graph at a time, so that only one ledger is in memory however the graphs' frames interleave.
"""

import re
import sys
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice

import msgspec

from ...eventlog.errors import CorruptLog, GraphError, corrupt
from ...eventlog.events import Event, IntentClaimed, payload_digest, tag_of
from ...eventlog.frames import GENESIS, HASH_BYTES, Frame, unpack_frame
from ...eventlog.limits import check_id, invalid
from ...eventlog.storage.index import EXTENDED, GRAPH_KEY_BYTES, frame_rows, graph_key, position_key
from ...eventlog.storage.reader import EventLog
from ...eventlog.storage.tables import Table, stored_rows, stored_value, take_census
from ...eventlog.transfer.copying import OnProgress, check_link, no_progress
from ..content.values import prompt_of
from ..state.apply import apply_event
from ..state.checks import rules
from ..state.checks.claims import holds_of
from ..state.explain import summarize
from ..state.graph import GraphState
from ..state.inputs import claimed_inputs
from .payloads import payload_problem

_NOWHERE = sys.maxsize
_NAME_ROW = position_key(0)
_INDEX_REMEDY = "If no frames were removed, `graphfold backup` makes a copy with a new index."


class Verified(msgspec.Struct, frozen=True):
    """`noted_head_at` is the position at which the log had the head that was asked about."""

    position: int
    head: str
    graphs: int
    frames: int
    payloads: int
    noted_head_at: int | None


def verify(
    log: EventLog, head: str | None = None, on_progress: OnProgress = no_progress
) -> Verified:
    """Check the log up to its end at the call, or raise for the first position that is wrong."""
    if head is not None and not re.fullmatch("[0-9a-fA-F]{64}", head):
        raise invalid("the head", head, "the 64 hex digits that verify printed")
    audit = _Audit(log, on_progress, with_index=True)
    audit.run(None if head is None else bytes.fromhex(head))
    if audit.damage is not None:
        raise audit.damage
    if head is not None and audit.noted_head_at is None:
        raise GraphError(
            "head_not_found",
            f"no frame has the head {head}; the log ends at position {audit.position} with "
            f"{audit.head.hex()}. It was cut off or rewritten, or that is another log's head.",
        )
    if not audit.with_index:
        raise GraphError(
            "index_outdated",
            f"the history is sound up to position {audit.position}, but its index is missing or "
            "outdated. `graphfold backup` makes a copy with a new one.",
        )
    rows = audit.census.rows
    return Verified(
        audit.position,
        audit.head.hex(),
        len(audit.graphs),
        rows["frames"],
        rows["payloads"],
        audit.noted_head_at,
    )


def find_fault(log: EventLog, on_progress: OnProgress = no_progress) -> CorruptLog | None:
    """For a log that has no index yet: the first thing that is wrong with it."""
    audit = _Audit(log, on_progress, with_index=False)
    audit.run(None)
    return audit.damage


def _is_release_1_row(stored: bytes | None, summary: int) -> bool:
    """Those rows have only the bits below EXTENDED, and stay valid."""
    return stored == (summary & EXTENDED - 1).to_bytes(2)


class _Trail(msgspec.Struct, gc=False):
    """Where a graph's frames start, and the last position and time among them."""

    starts: "array[int]"
    position: int = 0
    time: float = 0.0


class _Audit:
    def __init__(self, log: EventLog, on_progress: OnProgress, *, with_index: bool) -> None:
        self.census = take_census(log)
        self.with_index = with_index and "index" in self.census.rows
        self.position, self.head = 0, GENESIS
        self.graphs: dict[str, _Trail] = {}
        self.noted_head_at: int | None = None
        self.damage: CorruptLog | None = None
        self._log = log
        # The first position known to be wrong. Only what lies before it is still of interest.
        self._limit = _NOWHERE
        # Hold → the position of the earliest claim that is known to take it.
        self._holds: dict[bytes, int] = {}
        self._on_progress = on_progress
        self._frames_done = 0

    def run(self, noted_head: bytes | None) -> None:
        self._check_bytes(noted_head)
        # Past damage in the bytes, the rest of each graph is unknown.
        is_whole = self.damage is None
        for graph_id, trail in self.graphs.items():
            self._check_history(graph_id, trail, is_whole)
        if self.with_index:
            self._check_for_stray_index_rows()

    def _check_bytes(self, noted_head: bytes | None) -> None:
        payloads = self._rows("payloads")
        key = None
        try:
            for key, stored in self._rows("frames"):
                self._check_frame(key, stored, payloads)
                if self.damage is not None:
                    return
                if self.head == noted_head:
                    self.noted_head_at = self.position
                self._count_frame()
            if key != self.census.last_frame_key:
                self._fault(self.position + 1, "the table of frames is out of order")
            elif self._frames_done != self.census.rows["frames"]:
                self._fault(self.position + 1, "the table of frames has lost rows")
            elif (stray := next(payloads, None)) is not None:
                self._stray_payload(stray[0])
            elif not self.position and noted_head == GENESIS:
                self.noted_head_at = 0
        except GraphError as error:
            self._failed(self.position + 1, error)

    def _check_frame(
        self, key: bytes, stored: bytes, payloads: Iterator[tuple[bytes, bytes]]
    ) -> None:
        start = self.position + 1
        if key != position_key(start):
            raise corrupt(start, f"its frame is missing, and the next is at {int.from_bytes(key)}")
        frame = unpack_frame(start, stored)
        check_link(frame, self.position, self.head)
        trail = self.graphs.get(frame.graph_id) or _Trail(array("q"))
        if frame.prior != trail.position:
            problem = f"the frame's graph was at position {trail.position}, not {frame.prior}"
            return self._fault(start, problem)
        if not frame.time >= trail.time:
            return self._fault(start, f"time goes backwards in graph {frame.graph_id!r}")
        if not trail.starts:
            self.graphs[check_id(frame.graph_id, "the graph id")] = trail
        trail.starts.append(start)
        trail.position, trail.time = frame.last_position, frame.time
        for position, event in enumerate(frame.events, start):
            payload = None
            if payload_digest(event) is not None:
                payload_key, payload = next(payloads, (None, None))
                if payload_key is None or payload_key > position_key(position):
                    return self._fault(position, "its payload is missing")
                if payload_key != position_key(position):
                    return self._stray_payload(payload_key)
            if (problem := payload_problem(event, payload)) is not None:
                return self._fault(position, problem)
            self.position = position
        self.head = stored[:HASH_BYTES]
        return None

    def _stray_payload(self, key: bytes) -> None:
        position = min(max(1, int.from_bytes(key)), self.position + 1)
        self._fault(position, "a payload belongs to no event, as if frames were removed")

    def _check_history(self, graph_id: str, trail: _Trail, is_whole: bool) -> None:
        ledger = GraphState(graph_id)
        for start in trail.starts:
            if start >= self._limit:
                return
            frame = self._log.frame_at(start)
            for position, event in enumerate(frame.events, start):
                if position >= self._limit:
                    return
                try:
                    self._admit(ledger, event, position, frame.time)
                except (GraphError, LookupError) as error:
                    what = (
                        f"the {tag_of(event)} event of graph {graph_id!r} could not have happened"
                    )
                    self._failed(position, error, what)
                    return
            if self.with_index:
                self._check_index_rows(frame, summarize(ledger))
            self._count_frame()
        if is_whole:
            try:
                rules.check_complete(ledger)
            except GraphError as error:
                self._failed(ledger.position, error, f"graph {graph_id!r} ends too early")

    def _admit(self, ledger: GraphState, event: Event, position: int, time: float) -> None:
        rules.check(ledger, event, time, lambda hold: self._holds.get(hold, _NOWHERE) < position)
        if type(event) is not IntentClaimed:
            return apply_event(ledger, event, position, time)
        for hold in holds_of(ledger, event):
            if hold in self._holds:  # By a later claim, in a graph that was judged earlier.
                problem = f"the claim reuses a turn or run id of the claim at position {position}"
                self._fault(self._holds[hold], problem)
            self._holds[hold] = position
            if self.with_index and stored_value(self._log, "holds", hold) != b"":
                self._index_fault(position, "lacks the claim's turn or run id")
        apply_event(ledger, event, position, time)
        node = ledger.nodes[event.work_id]
        assert node.claim is not None
        prompt_of(node, node.claim, claimed_inputs(ledger, event.inputs), self._log.payload)
        return None

    def _check_index_rows(self, frame: Frame, summary: int) -> None:
        for key, value in frame_rows(frame.graph_id, frame.position, frame.prior, summary):
            stored = stored_value(self._log, "index", key)
            if stored != value and not (
                key[-8:] != _NAME_ROW and _is_release_1_row(stored, summary)
            ):
                self._index_fault(frame.position, "lacks the frame, or is wrong about its graph")

    def _check_for_stray_index_rows(self) -> None:
        """Each row that is due has been looked up, so a stray shows in the count."""
        rows = self.census.rows
        if rows["index"] != rows["frames"] + len(self.graphs):
            starts_of = {graph_key(name): trail.starts for name, trail in self.graphs.items()}
            # The bound ends the walk even if damage has put the keys out of order.
            for key, _ in islice(stored_rows(self._log, "index"), 2 * rows["index"]):
                position = int.from_bytes(key[GRAPH_KEY_BYTES:])
                starts = starts_of.get(key[:GRAPH_KEY_BYTES], ())
                at = bisect_left(starts, position)
                if 0 < position <= self.position and position not in starts[at : at + 1]:
                    self._index_fault(position, "lists a frame that the log does not have")
            self._index_fault(self.position + 1, "lists frames that the log does not have")
        elif rows["holds"] != len(self._holds):
            self._index_fault(self.position + 1, "holds a turn or run id that no claim took")

    def _rows(self, table: Table) -> Iterator[tuple[bytes, bytes]]:
        return islice(stored_rows(self._log, table), self.census.rows[table])

    def _count_frame(self) -> None:
        self._frames_done += 1
        self._on_progress(self._frames_done, 2 * self.census.rows["frames"])

    def _index_fault(self, position: int, problem: str) -> None:
        self._keep_if_first(CorruptLog(position, f"the index {problem}", _INDEX_REMEDY))

    def _fault(self, position: int, problem: str) -> None:
        self._keep_if_first(corrupt(position, problem))

    def _failed(self, position: int, error: Exception, what: str = "its frame is invalid") -> None:
        reason = error.reason if isinstance(error, GraphError) else "unknown_id"
        if reason == "log_busy":
            raise error
        if isinstance(error, CorruptLog):
            self._keep_if_first(error)
            return
        if reason == "log_unreadable":
            what = "LMDB cannot read on from there"
        # The last sentence is advice for a live caller.
        cause = str(error).rsplit(". ", 1)[0].rstrip(".")
        self._fault(position, f"{what} ({reason}: {cause})")

    def _keep_if_first(self, damage: CorruptLog) -> None:
        if damage.position < self._limit:
            self._limit, self.damage = damage.position, damage
