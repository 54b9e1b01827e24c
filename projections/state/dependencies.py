"""How one item's phase follows from its claim and its inputs, and how a change spreads.

A change costs as much as the items that it reaches, whatever the size of the graph.
"""

from ...eventlog.events import ApprovalRequested, Reopened
from .deadlines import add_deadlines
from .graph import GraphState
from .inputs import claimed_inputs, have_same_content, resolve_inputs
from .items import count_input, on_item_outcome
from .journal import on_child_outcome, suspended_phase
from .lifecycle import Stage
from .nodes import Claim, Node, StopOutcome
from .phases import (
    APPROVAL,
    BAD,
    BLOCKED,
    CLAIMED,
    CLAIMED_UNAVAILABLE,
    COMPLETED,
    CONFIRM,
    CUT_SHORT,
    DOOMED,
    DROPPED,
    FAILED,
    GOOD,
    NOT_DUE,
    OPEN,
    OUTCOMES,
    PATH_CHANGED,
    READY,
    RUNNING,
    SKIP,
    SKIPPED,
    STOPPED,
    STOPPING,
    SUPERSEDED,
    SUSPENDED,
    UNAVAILABLE,
    WAITING,
)

_TERMINAL_PHASES = {
    "completed": COMPLETED,
    "failed": FAILED,
    "cancelled": STOPPED,
    "skipped": SKIPPED,
}
_STAGE_PHASES: dict[Stage, int] = {
    "claimed": CLAIMED,
    "rearmed": CLAIMED,
    "cut_short": CLAIMED,
    "resolving": CLAIMED,
    "running": RUNNING,
    "confirmed": RUNNING,
    "unconfirmed": CONFIRM,
    "path_changed": PATH_CHANGED,
    "stopping": STOPPING,
    "cancelling": STOPPING,
    "withdrawn": STOPPED,
}
# A doubt about its inputs waits until such a claim has left its stage.
_UNSETTLED_PHASES = (RUNNING, CONFIRM, STOPPING, STOPPED)
_AT_REST = frozenset({COMPLETED, SKIPPED, SUPERSEDED, DROPPED})
_ENTERED_WITH_EFFECT = frozenset({NOT_DUE, SKIPPED, *SUSPENDED})


def link(state: GraphState, node: Node, input_ids: tuple[str, ...]) -> None:
    """Make the node a dependent of each of those."""
    alone = (node.work_id,)
    for input_id in input_ids:
        source = state.nodes[input_id]
        if source.status != "requested":
            source = linked_source(state, input_id)
            if source.work_id != input_id:
                state.readers.setdefault(input_id, []).append(node.work_id)
        if not source.dependents:
            source.dependents = alone
        elif isinstance(source.dependents, list):
            source.dependents.append(node.work_id)
        else:
            source.dependents = [*source.dependents, node.work_id]
        if source.outcome == OPEN:
            node.missing += 1
        else:
            count_input(node, source.outcome)


def replace(state: GraphState, target: Node, replacement: Node) -> None:
    """Let a replacement's outcome reach all that depends on the work that it replaces."""
    target_id, work_id = target.work_id, replacement.work_id
    state.replaced_by[target_id] = state.later_replacement[target_id] = work_id
    if target.status == "requested":
        target.status = "superseded"
    # Work that nothing depends on is passed over, or a line of n drafts would cost n².
    is_passed_over = replacement.spec.follows_replacements and not (
        target.dependents or target.item or target.spec.parent or target.phase == WAITING
    )
    if not is_passed_over:
        state.stands_in_for[work_id] = target_id
    elif target_id in state.stands_in_for:
        state.stands_in_for[work_id] = state.stands_in_for[target_id]
    if followers := state.followers.pop(target_id, None):
        # The same update may already have replaced the replacement.
        state.followers.setdefault(state.latest(work_id).work_id, []).extend(followers)


def open_gate(state: GraphState, owner_id: str) -> list[Node]:
    """The follow-ups that no longer wait for that work's operator."""
    follow_ups = [state.nodes[work_id] for work_id in state.gated.pop(owner_id, ())]
    for node in follow_ups:
        node.missing -= 1
    return follow_ups


def close_gate(state: GraphState, owner: Node) -> list[Node]:
    """The follow-ups that wait for its operator again, since it may now run after all."""
    owner_id = owner.work_id
    names = state.follow_ups.get(owner_id)
    if not names or not owner.may_run or owner_id in state.operators or owner_id in state.gated:
        return []
    state.gated[owner_id] = list(names)
    follow_ups = [state.nodes[work_id] for work_id in names]
    for node in follow_ups:
        node.missing += 1
    return follow_ups


def refresh(state: GraphState, reached: list[Node]) -> None:
    """Put each node in its phase, and then every node that this reaches."""
    counts, changed = state.counts, state.changed
    # A loop, since a chain of groups or replacements can be deeper than Python's stack.
    for node in reached:
        claim, was = node.claim, node.phase
        if node.status != "requested":
            phase = _withdrawn_phase(state, node, claim)
            if node.work_id in state.stops:
                state.stops[node.work_id] = stop_outcome(node)
        elif node.staleness is not None:
            phase = _stale_phase(state, node, claim)
        elif claim is None:
            phase = _unclaimed_phase(state, node)
        elif claim.terminal is not None:
            phase = _TERMINAL_PHASES[claim.terminal.event.facet]
        else:
            phase = _claimed_phase(state, node, claim)
        if phase != was:
            counts[was] -= 1
            counts[phase] += 1
            node.phase = phase
            if phase in _AT_REST:
                if state.incomplete.pop(node.work_id, None) and not state.incomplete:
                    state.incomplete.clear()  # Gives the table's memory back.
            elif was in _AT_REST:
                state.incomplete[node.work_id] = node
                if was == SKIPPED:
                    reached += close_gate(state, node)
            if phase in _ENTERED_WITH_EFFECT:
                if phase == SKIPPED:
                    reached += open_gate(state, node.work_id)
                else:
                    add_deadlines(state, node)
        if changed is not None:
            changed[node.work_id] = None
        if phase == APPROVAL and node.work_id not in state.approvals and not state.closed:
            state.approvals[node.work_id] = False
            state.derived.append(ApprovalRequested(node.work_id))
        if node.status != "requested" and node.work_id in state.replaced_by:
            outcome = state.latest(node.work_id).outcome
        elif node.doomed and phase == WAITING and _is_doomed(node):
            outcome = DOOMED
        else:
            outcome = OUTCOMES[phase]
        if outcome != node.outcome:
            _spread(state, node, outcome, reached)


def linked_source(state: GraphState, work_id: str) -> Node:
    """The node whose outcome counts for work that names this id."""
    heir_id = state.replaced_by.get(work_id)
    if heir_id is None or state.stands_in_for.get(heir_id) == work_id:
        return state.nodes[work_id]
    return state.latest(work_id)


def stop_outcome(node: Node) -> StopOutcome:
    claim = node.claim
    if claim is None or not claim.attempt:
        return "cancelled_before_runtime"
    if claim.terminal is not None and claim.terminal.event.facet != "cancelled":
        return "already_terminal"
    return "stopped"


def _spread(state: GraphState, node: Node, outcome: int, reached: list[Node]) -> None:
    was, node.outcome = node.outcome, outcome
    spec, nodes = node.spec, state.nodes
    if spec.replaces is not None and node.work_id in state.stands_in_for:
        reached.append(nodes[state.stands_in_for[node.work_id]])
    is_plain = was == OPEN and outcome == GOOD
    for dependent_id in node.dependents:
        dependent = nodes[dependent_id]
        if dependent.spec.approval:
            state.approvals.pop(dependent_id, None)  # It was given for other inputs.
        if is_plain:
            dependent.missing -= 1
            if dependent.missing > dependent.doomed + 1:
                continue
        else:
            count_input(dependent, was, -1)
            count_input(dependent, outcome)
            if dependent.claim is not None:
                if state.is_redoing:
                    dependent.staleness = dependent.staleness or "recheck"
                elif outcome == DOOMED and dependent.staleness is None:
                    state.doomed_unread.add((dependent.claim.position, node.work_id))
            elif dependent.phase == STOPPED and _ignores_inputs(state, dependent):
                continue  # A cascade stops dependents first, and would visit each twice.
        reached.append(dependent)
    if spec.each is not None:
        if node.item is None:
            state.completed_at[node.work_id] = state.position
        elif node.item.key in state.groups[spec.work_id]:  # Else its followers have dropped it.
            on_item_outcome(state, node, node.item, reached)
    if spec.parent is not None and OPEN in (was, outcome) and node.work_id in state.call_of:
        on_child_outcome(state, state.call_of[node.work_id], 1 if outcome == OPEN else -1, reached)


def _ignores_inputs(state: GraphState, node: Node) -> bool:
    """Whether work with no claim was stopped, and stands for nothing else."""
    is_alone = node.spec.each is None and node.work_id not in state.replaced_by
    return is_alone and node.status == "stopped"


def _is_doomed(node: Node) -> bool:
    if node.is_group:
        return node.missing == node.doomed
    return node.spec.join != "all_settled" or not node.spec.settles_doomed


def _input_phase(node: Node) -> int | None:
    """None once the inputs allow it to run."""
    spec = node.spec
    if node.bad and spec.join == "all_completed":
        return BLOCKED
    if node.missing and not (
        node.missing == node.doomed and spec.join == "all_settled" and spec.settles_doomed
    ):
        return WAITING
    return None


def _unclaimed_phase(state: GraphState, node: Node) -> int:
    spec = node.spec
    if spec.each is not None and node.item is None:
        return _group_phase(state, node)
    if (node.missing or node.bad) and (phase := _input_phase(node)) is not None:
        return phase
    if node.skipped and node.skipped == len(spec.after) and not (spec.input_ids or node.item):
        return SKIPPED
    if spec.approval and not state.approvals.get(node.work_id):
        return APPROVAL
    if spec.not_before is not None and spec.not_before > state.time:
        return NOT_DUE
    return UNAVAILABLE if node.work_id in state.unavailable else READY


def _group_phase(state: GraphState, group: Node) -> int:
    spec = group.spec
    source = linked_source(state, spec.each or "")
    settles = spec.join == "all_settled"
    if group.missing > (source.outcome == DOOMED and settles and spec.settles_doomed):
        return WAITING
    # A replacement reopens before the work that it stands in for, and takes its items back at once.
    if spec.follows_replacements and state.latest(source.work_id).outcome == OPEN:
        return WAITING
    items = state.groups[group.work_id].values()
    if group.bad > (source.outcome == BAD):
        failed = any(state.latest(item.work_id).phase == FAILED for item in items)
        return FAILED if failed else CUT_SHORT
    if source.outcome == SKIP and not items:
        return SKIPPED
    return CUT_SHORT if source.outcome == BAD and not settles else COMPLETED


def _claimed_phase(state: GraphState, node: Node, claim: Claim) -> int:
    if claim.terminal is not None:
        return _TERMINAL_PHASES[claim.terminal.event.facet]
    if claim.stage == "suspended":
        return suspended_phase(state, node.work_id)
    phase = _STAGE_PHASES[claim.stage]
    is_unavailable = phase in (CLAIMED, PATH_CHANGED) and node.work_id in state.unavailable
    return CLAIMED_UNAVAILABLE if is_unavailable else phase


def _stale_phase(state: GraphState, node: Node, claim: Claim | None) -> int:
    """Doubted work waits for its inputs. It then keeps its claim if they came out the same."""
    phase = DROPPED if claim is None else _claimed_phase(state, node, claim)
    if claim is None or phase in _UNSETTLED_PHASES:
        return phase
    if node.staleness == "dropped":
        return DROPPED
    if node.staleness == "recheck":
        if (held := _input_phase(node)) is not None:
            return held
        journal = state.journals.get(node.work_id)
        read = claimed_inputs(state, claim.event.inputs)
        if have_same_content(read, resolve_inputs(state, node)):
            if journal is None or journal.valid_until is None:
                node.staleness = None
                return phase
        elif journal is not None:
            journal.valid_until = 0
        node.staleness = "outdated"
        state.derived.append(Reopened(node.work_id))
    return WAITING


def _withdrawn_phase(state: GraphState, node: Node, claim: Claim | None) -> int:
    """A stop cannot undo a result, though a replacement or a redo outdates it."""
    if claim is not None and claim.terminal is None and claim.stage != "withdrawn":
        return STOPPING
    if node.work_id not in state.replaced_by and node.staleness is None:
        if claim is not None:
            phase = _claimed_phase(state, node, claim)
            if phase in (COMPLETED, SKIPPED):
                return phase
        # A stopped source goes bad without reopening first.
        elif node.is_group and node.phase == COMPLETED == _group_phase(state, node):
            return COMPLETED
    return SUPERSEDED if node.status == "superseded" else STOPPED
