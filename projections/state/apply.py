"""What each event does to a graph's progress. Applying never refuses: admission did that."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NoReturn, get_args

from ...eventlog import events as ev
from ...eventlog.frames import Frame
from .dependencies import Dependencies
from .nodes import Claim, Node, Ref, Setback
from .phases import CLAIMED, RUNNING, WAITING
from .wakes import Wakes

# Work that dies with its process this often may be what kills it, so a person has to look.
MAX_LOSSES = 10


class Progress(Dependencies):
    def __init__(self, graph_id: str) -> None:
        super().__init__()
        self._handlers = _handlers_of(type(self))
        self.graph_id = graph_id
        self.position = 0
        self.time = 0.0
        self.revision = 0
        self.finish: ev.Finished | None = None
        self.paused = False
        # A drive left runnable work for the next wake-up.
        self.limited = False
        self.last_failure = -1
        self.wakes = Wakes()
        # The ids of stopped and replaced work.
        self.withdrawn: dict[str, None] = {}
        self.records: dict[str, Ref] = {}
        # Work id of the owner → its operator.
        self.operators: dict[str, ev.OperatorProvisioned] = {}
        # Operator id → the work whose attempt is open on it.
        self.busy: dict[str, str] = {}
        # Work id → the claims of its earlier generations.
        self.past_claims: dict[str, list[Claim]] = {}
        # These two hold positions and payload digests.
        self.notes: dict[str, list[tuple[int, bytes | None]]] = {}
        self.dispatch_errors: dict[str, tuple[int, bytes | None]] = {}
        # The parts of an update, until its closing event.
        self.staged_work: list[Node] = []
        self.staged_stops: list[ev.WorkStopped] = []
        # Work id of an owner → the follow-ups that wait for its operator.
        self.gated: dict[str, list[str]] = {}

    def apply(self, frames: Iterable[Frame]) -> None:
        handlers = self._handlers
        for frame in frames:
            self.time = frame.time
            position = frame.position
            for event in frame.events:
                handlers[type(event)](self, event, position)
                self.position = position
                position += 1

    def apply_event(self, event: ev.Event, position: int, time: float) -> None:
        self.time = time
        self._handlers[type(event)](self, event, position)
        self.position = position

    def generation(self, work_id: str) -> int:
        return len(self.past_claims.get(work_id, ()))

    @property
    def has_uncovered_facts(self) -> bool:
        return self.wakes.last_fact(self.position) > self.wakes.covered

    def _work_added(self, event: ev.WorkAdded, position: int) -> None:
        self.staged_work.append(Node(event.work_id, event, position if event.payload else 0))

    def _work_stopped(self, event: ev.WorkStopped, position: int) -> None:
        self.staged_stops.append(event)

    def _schedule_updated(self, event: ev.ScheduleUpdated, position: int) -> None:
        added, self.staged_work = self.staged_work, []
        stops, self.staged_stops = self.staged_stops, []
        self.revision = event.revision
        self.finish, self.closed = event.finish, event.finish is not None
        nodes = self.nodes
        self.counts[WAITING] += len(added)
        for node in added:
            nodes[node.work_id] = self.incomplete[node.work_id] = node
        withdrawn = [nodes[stop.work_id] for stop in stops]
        for node in withdrawn:
            node.status = "stopped"
        replaced: list[Node] = []
        for node in added:
            if node.spec.replaces is not None:
                replaced.append(nodes[node.spec.replaces])
                self._replace(replaced[-1], node)
        for node in added:
            spec = node.spec
            if spec.after or spec.each or spec.operator:
                self._connect(node)
        # Replaced work first, so that its dependents reopen even if its replacement ends at once.
        for node in replaced + withdrawn:
            self.withdrawn[node.work_id] = None
            self._refresh(node)
            self._open_gate(node.work_id)
        for node in added:
            # Most new work waits for an input, and is already in the right phase.
            if node.bad or not node.missing:
                self._refresh(node)

    def _connect(self, node: Node) -> None:
        spec = node.spec
        if spec.each is not None and node.item is None:
            self.groups[node.work_id] = {}
            self._follow(node, spec.each)
            return
        self._link(node, spec.after)
        owner = spec.operator
        if owner and owner not in self.operators and self.nodes[owner].status == "requested":
            self.gated.setdefault(owner, []).append(node.work_id)
            node.missing += 1

    def _open_gate(self, owner_id: str) -> None:
        for work_id in self.gated.pop(owner_id, ()):
            self.nodes[work_id].missing -= 1
            self._refresh(self.nodes[work_id])

    def _item_added(self, event: ev.ItemAdded, position: int) -> None:
        self.owed.popleft()
        group = self.nodes[event.group_id]
        item = self.groups[event.group_id][event.key]
        node = Node(
            item.work_id, group.spec, group.spec_position, item, dependents=(group.work_id,)
        )
        self.nodes[item.work_id] = self.incomplete[item.work_id] = node
        self.counts[WAITING] += 1
        self._connect(node)
        self._refresh(node)

    def _operator_provisioned(self, event: ev.OperatorProvisioned, position: int) -> None:
        self.operators[event.work_id] = event
        if self.gated:
            self._open_gate(event.work_id)

    def _intent_claimed(self, event: ev.IntentClaimed, position: int) -> None:
        node = self.nodes[event.work_id]
        node.claim = Claim(event, position)
        self.limited = False
        self.counts[node.phase] -= 1
        self.counts[CLAIMED] += 1
        node.phase = CLAIMED
        if self.changed is not None:
            self.changed[node.work_id] = None

    def _attempt_begun(self, event: ev.AttemptBegun, position: int) -> None:
        node = self.nodes[event.work_id]
        claim = node.claim or _no_claim(node)
        claim.state = "executing"
        claim.attempt = event.attempt
        claim.open = True
        claim.begun_position = position
        claim.begun_time = self.time
        self.busy[claim.event.operator_id] = node.work_id
        if self.unavailable or self.dispatch_errors:
            self.unavailable.discard(node.work_id)
            self.dispatch_errors.pop(node.work_id, None)
        self.counts[node.phase] -= 1
        self.counts[RUNNING] += 1
        node.phase = RUNNING
        if self.changed is not None:
            self.changed[node.work_id] = None

    def _attempt_rearmed(self, event: ev.AttemptRearmed, position: int) -> None:
        node, claim = self._claimed(event.work_id)
        failures, losses = (
            (claim.setback.failures, claim.setback.losses) if claim.setback else (0, 0)
        )
        failures += event.cause in ("failed", "timeout")
        losses += event.cause == "lost"
        outcome_unknown = event.cause in ("lost", "interrupted", "timeout")
        keeps_dying = event.cause == "lost" and losses >= MAX_LOSSES
        confirmed_ahead = claim.decided and event.cause == "lost"
        claim.needs_confirm = not confirmed_ahead and (
            keeps_dying or (outcome_unknown and node.spec.replay == "confirm")
        )
        claim.setback = Setback(event, position, failures, losses)
        claim.state = "claimed"
        claim.open = claim.decided = False
        del self.busy[claim.event.operator_id]
        self._refresh(node)

    def _runtime_event(self, event: ev.RuntimeEvent, position: int) -> None:
        if event.record_id is None:
            if event.facet == "noted":
                self.notes.setdefault(event.work_id, []).append((position, event.payload))
            return
        node = self.nodes[event.work_id]
        claim = node.claim or _no_claim(node)
        ref = self.records[event.record_id] = Ref(event, position, claim.event)
        if event.facet == "emitted":
            if event.key is not None:
                self._offer(node.work_id, event.key, ref, position)
            return
        claim.terminal = ref
        if claim.open:
            claim.open, claim.begun_position = False, 0
            del self.busy[claim.event.operator_id]
        if event.facet == "failed":
            self.last_failure = position
        self._refresh(node)

    def _claim_cancelled(self, event: ev.ClaimCancelled, position: int) -> None:
        node, claim = self._claimed(event.work_id)
        claim.state = "cancelled"
        self._refresh(node)

    def _provision_deferred(self, event: ev.ProvisionDeferred, position: int) -> None:
        self.unavailable.add(event.work_id)
        self.dispatch_errors.pop(event.work_id, None)
        self._refresh(self.nodes[event.work_id])

    def _dispatch_failed(self, event: ev.DispatchFailed, position: int) -> None:
        self.unavailable.discard(event.work_id)
        self.dispatch_errors[event.work_id] = (position, event.payload)
        self._refresh(self.nodes[event.work_id])

    def _limit_reached(self, event: ev.LimitReached, position: int) -> None:
        self.limited = True

    def _approval_requested(self, event: ev.ApprovalRequested, position: int) -> None:
        self.owed.popleft()

    def _approved(self, event: ev.Approved, position: int) -> None:
        self.approvals[event.work_id] = True
        self._refresh(self.nodes[event.work_id])

    def _rejected(self, event: ev.Rejected, position: int) -> None:
        del self.approvals[event.work_id]

    def _replay_confirmed(self, event: ev.ReplayConfirmed, position: int) -> None:
        node, claim = self._claimed(event.work_id)
        claim.needs_confirm = False
        claim.decided = claim.open
        self._refresh(node)

    def _resolved(self, event: ev.Resolved, position: int) -> None:
        self._claimed(event.work_id)[1].decided = True

    def _retried(self, event: ev.Retried, position: int) -> None:
        node, claim = self._claimed(event.work_id)
        self.past_claims.setdefault(node.work_id, []).append(claim)
        node.claim = None
        self._refresh(node)

    def _graph_paused(self, event: ev.GraphPaused, position: int) -> None:
        self.paused = True

    def _graph_woken(self, event: ev.GraphWoken, position: int) -> None:
        self.paused = self.wakes.exhausted = False
        self.wakes.turns = 0

    def _wake_event(self, event: ev.WakeEvent, position: int) -> None:
        self.wakes.apply(event, position, self.position)

    def _claimed(self, work_id: str) -> tuple[Node, Claim]:
        node = self.nodes[work_id]
        return node, node.claim or _no_claim(node)


def _no_claim(node: Node) -> NoReturn:
    raise KeyError(f"{node.work_id} has no claim")


@cache
def _handlers_of(fold: type[Progress]) -> dict[type, Callable[[Progress, Any, int], None]]:
    """Each event is applied by the method that is named after its tag."""
    wake_events = get_args(ev.WakeEvent)
    return {
        kind: getattr(
            fold, "_wake_event" if kind in wake_events else f"_{kind.__struct_config__.tag}", None
        )
        for kind in get_args(ev.Event)
    }
