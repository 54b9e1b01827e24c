"""What the events that shape the schedule do: updates, items, retries and redos."""

import msgspec

from ...eventlog import events as ev
from . import copies, items, journal, streams
from .dependencies import close_gate, link, open_gate, refresh, replace, stop_outcome
from .graph import GraphState, StoredUpdate, prefixes_of, source_key
from .links import parts_of, record_owners
from .nodes import Node
from .phases import WAITING


def work_added(state: GraphState, event: ev.WorkAdded, position: int) -> None:
    state.staged_work.append(Node(event.work_id, event, position if event.payload else 0))


def work_stopped(state: GraphState, event: ev.WorkStopped, position: int) -> None:
    state.staged_stops.append(event)


def content_added(state: GraphState, event: ev.ContentAdded, position: int) -> None:
    state.contents[event.payload] = position


def schedule_updated(state: GraphState, event: ev.ScheduleUpdated, position: int) -> None:
    added, state.staged_work = state.staged_work, []
    stops, state.staged_stops = state.staged_stops, []
    update = StoredUpdate(event, tuple([node.spec for node in added]), tuple(stops))
    state.updates[event.update_id] = state.update_of_source[source_key(event.source)] = update
    if not state.revision:
        state.created, state.first_position = state.time, position
    state.agents.update([spec.agent for spec in update.added])
    state.revision = event.revision
    state.finish, state.closed = event.finish, event.finish is not None
    nodes = state.nodes
    state.counts[WAITING] += len(added)
    replacements: list[tuple[Node, str]] = []
    for node in added:
        nodes[node.work_id] = state.incomplete[node.work_id] = node
        if node.spec.replaces is not None:
            replacements.append((node, node.spec.replaces))
        if "/" in node.work_id and node.spec.parent is None:
            state.prefixes.update(prefixes_of(node.work_id))
    for stop in stops:
        nodes[stop.work_id].status = "stopped"
    for node, target_id in replacements:
        replace(state, nodes[target_id], node)
    reached: list[Node] = []
    for _, target_id in replacements:
        items.take_back_emits(state, nodes[target_id], state.latest(target_id).work_id, reached)
    for node in added:
        spec = node.spec
        if spec.each or spec.operator or spec.input_ids:
            _register(state, node, reached)
        elif spec.after:
            link(state, node, spec.after)
    # Replaced work first, so that its dependents reopen even if its replacement ends at once.
    for work_id, reason in (
        *[(target_id, "") for _, target_id in replacements],
        *[(stop.work_id, stop.reason) for stop in stops],
    ):
        state.withdrawn[work_id] = state.withdrawn.get(work_id) or reason
        state.stops[work_id] = stop_outcome(nodes[work_id])
        refresh(state, [nodes[work_id]])
        for follow_up in open_gate(state, work_id) if state.gated else ():
            refresh(state, [follow_up])
    refresh(state, reached)
    # Most new work waits for an input, and is already in the right phase.
    moving = (node for node in added if node.bad or node.doomed or not node.missing)
    if state.groups:  # The order in which items are added is stored.
        for node in moving:
            refresh(state, [node])
    else:
        refresh(state, list(moving))


def item_added(state: GraphState, event: ev.ItemAdded, position: int) -> None:
    state.derived.popleft()
    group = state.nodes[event.group_id]
    item = state.groups[event.group_id][event.key]
    node = Node(item.work_id, group.spec, group.spec_position, item, dependents=(group.work_id,))
    state.nodes[item.work_id] = state.incomplete[item.work_id] = node
    state.counts[WAITING] += 1
    if group.staleness == "dropped":  # Since this was owed.
        node.staleness = "dropped"
    link(state, node, group.spec.after)
    refresh(state, [node])


def retried(state: GraphState, event: ev.Retried, position: int) -> None:
    node, _ = state.claimed(event.work_id)
    _retire_claim(state, node)
    streams.retract(state, node.work_id)
    reached = [node]
    if node.work_id in state.journals:
        state.journals[node.work_id].open_steps.clear()
        journal.forget_failures(state, node, reached)
    refresh(state, reached)


def redone(state: GraphState, event: ev.Redone, position: int) -> None:
    node = state.nodes[event.work_id]
    if state.copied_work:
        copies.on_redone(state, node)
    if node.item is None:
        state.first_specs.setdefault(node.work_id, node.spec)
    spec = msgspec.structs.replace(node.spec, retry=event.retry, timeout=event.timeout)
    spec_position = node.spec_position
    if event.payload is not None:
        spec = msgspec.structs.replace(spec, payload=event.payload, sorted_payload=None)
        spec_position = position
        if spec.has_format_2_fields:
            spec = msgspec.structs.replace(spec, shared_instruction=None, shared_args=None)
    parts = map(state.nodes.__getitem__, parts_of(state, node.work_id) if node.is_group else ())
    # Items first, or their group would seem complete for a moment.
    nodes = [*(item for item in parts if item.work_id not in state.replaced_by), node]
    children: list[str] = []
    for each in nodes:
        each.spec, each.spec_position, each.status = spec, spec_position, "requested"
        state.withdrawn.pop(each.work_id, None)
        state.stops.pop(each.work_id, None)
        children += journal.keep_before(state, each, event.from_step)
    if node.item is None:  # A child that its redone parent calls again.
        node.staleness = None
    gated = [follow_up for each in nodes for follow_up in close_gate(state, each)]
    reached: list[Node] = []
    if node.is_group:  # It may have been stopped while its source changed.
        items.catch_up(state, node, reached)
    _run_anew(state, nodes, children, event.downstream, reached)
    refresh(state, gated)


def reopened(state: GraphState, event: ev.Reopened, position: int) -> None:
    state.derived.popleft()
    node = state.nodes[event.work_id]
    _run_anew(state, [node], journal.keep_valid(state, node), downstream=True, others=[])


def _run_anew(
    state: GraphState, nodes: list[Node], children: list[str], downstream: bool, others: list[Node]
) -> None:
    """`each` work follows its source even without `downstream`, or it would mix two runs' keys."""
    for node in nodes:
        _retire_claim(state, node)
        state.approvals.pop(node.work_id, None)
        redos = state.redos.get(node.work_id, (0, 0))[0]
        state.redos[node.work_id] = redos + 1, state.generation(node.work_id)
    state.is_redoing = downstream
    dropped = journal.drop_children(state, children)
    # Before the work gets its phase, since it may be skipped at once and so end its followers.
    reached: list[Node] = []
    for node in nodes:
        if not node.is_group:
            items.forget_emits(state, node, reached)
    refresh(state, [*nodes, *dropped, *others])
    refresh(state, reached)
    state.is_redoing = False


def _retire_claim(state: GraphState, node: Node) -> None:
    if node.claim is not None:
        if node.claim.allows("cancel"):
            node.claim.advance("cancel")
        state.past_claims.setdefault(node.work_id, []).append(node.claim)
    node.claim = None
    if node.staleness != "dropped":
        node.staleness = None


def _register(state: GraphState, node: Node, reached: list[Node]) -> None:
    """Link work that has more than `after`."""
    spec, work_id = node.spec, node.work_id
    for name in (*record_owners(state, spec), *(spec.after if spec.each else ())):
        state.readers.setdefault(name, []).append(work_id)
    if spec.each is not None:
        state.groups[work_id] = {}
        state.has_flatten |= spec.flatten
        link(state, node, (spec.each,))
        state.followers.setdefault(state.latest(spec.each).work_id, []).append(work_id)
        items.catch_up(state, node, reached)
        return
    link(state, node, spec.after)
    if spec.operator is not None:
        state.followed.setdefault(spec.operator)
        state.follow_ups.setdefault(spec.operator, []).append(work_id)
        if spec.operator not in state.operators and state.nodes[spec.operator].may_run:
            state.gated.setdefault(spec.operator, []).append(work_id)
            node.missing += 1
