"""Which records a work item reads, and the edges that follow from them."""

from collections.abc import Mapping
from operator import itemgetter

from ...eventlog import ids
from ...eventlog.events import Input, InputEdge, InputRole
from .graph import GraphState
from .links import first_cause
from .nodes import Node, Ref
from .phases import BAD, DOOMED, GOOD, SKIP

# An input with its record. Stopped work and the marker of a join have none.
ResolvedInput = tuple[Input, Ref | None]

# An item of `each` work lists a join's members only up to this many, or n items would list n².
MAX_LISTED_MEMBERS = 64

_NO_RESULTS: Mapping[str, Ref] = {}
_entry = itemgetter(0)


class GroupInput(Input, frozen=True):
    """An input with the role "group", and the members that its claim does not list."""

    members: Mapping[str, Ref] = {}


def resolve_inputs(
    state: GraphState, node: Node, results: Mapping[str, Ref] = _NO_RESULTS
) -> list[ResolvedInput]:
    """The inputs that a claim would fix now, given `results` that are about to commit."""
    found: list[ResolvedInput] = []
    spec = node.spec
    if node.item is not None:
        found.append(_input(spec.each or "", node.item.source, "item", node.item.key))
    for name in spec.after:
        source = state.nodes[name]
        if source.status != "requested":
            source = state.latest(name)
        if source.outcome == SKIP:
            continue
        if source.spec.each is not None and source.is_group:
            _join(state, node, name, source, found)
        elif source.outcome in (BAD, DOOMED):
            found.append(_failure(state, node, name, source))
        else:
            ref = (source.claim and source.claim.terminal) or results.get(source.work_id)
            found.append((Input(name, ref and ref.event.record_id), ref))
    for name in spec.input_ids:
        found.append(_input(name, state.records[name], "record"))
    return found


def entries_of(inputs: list[ResolvedInput]) -> tuple[Input, ...]:
    """The inputs as a claim stores them."""
    if not inputs or inputs[0][0].role != "item":
        return tuple(map(_entry, inputs))
    return tuple(
        [
            entry if type(entry) is Input else Input(entry.name, None, "group", entry.key)
            for entry in map(_entry, inputs)
        ]
    )


def claimed_inputs(state: GraphState, inputs: tuple[Input, ...]) -> list[ResolvedInput]:
    records = state.records
    return [
        (entry, records[entry.record_id]) if entry.record_id else (_unlisted(state, entry), None)
        for entry in inputs
    ]


def stop_reasons(state: GraphState, inputs: list[ResolvedInput]) -> dict[str, str]:
    """Why each input that was stopped, or lies behind a stop, was."""
    return {
        entry.name: state.withdrawn.get(state.latest(entry.key or entry.name).work_id, "")
        for entry, _ in inputs
        if entry.role == "failure"
    }


def results_of_group(state: GraphState, group_id: str) -> dict[str, Ref]:
    """The terminals of its completed items, by key."""
    members = ((item.key, state.latest(item.work_id)) for item in state.items_in_order(group_id))
    return {
        key: terminal
        for key, member in members
        if member.outcome == GOOD and (terminal := member.terminal)
    }


def have_same_content(old: list[ResolvedInput], new: list[ResolvedInput]) -> bool:
    return list(map(_content, old)) == list(map(_content, new))


def content_of(ref: Ref | None) -> object:
    """Equal for records that say the same."""
    return ref and (ref.event.facet, ref.event.payload)


def input_edges(
    graph_id: str, work_id: str, operator_id: str, inputs: list[ResolvedInput]
) -> tuple[InputEdge, ...]:
    """One edge from each operator that owns a listed input.

    The emit behind an item adds none: every record crosses every edge of its operator, so n items
    would make n² routes.
    """
    edges: dict[str, InputEdge] = {}
    for entry, ref in inputs:
        if ref is not None and not (entry.role == "item" and ref.event.facet == "emitted"):
            owner = ref.claimed.operator_id
            edges[owner] = InputEdge(ids.edge_id(graph_id, work_id, owner, operator_id), owner)
    return tuple(edges.values())


def _join(
    state: GraphState, node: Node, name: str, group: Node, found: list[ResolvedInput]
) -> None:
    if (
        node.item is not None
        and node.spec.has_format_2_fields
        and group.outcome == GOOD
        and len(state.groups[group.work_id]) > MAX_LISTED_MEMBERS
    ):
        entry = Input(name, None, "group", str(state.completed_at[group.work_id]))
        found.append((_unlisted(state, entry), None))
        return
    found.append(_input(name, None, "join"))
    for item in state.items_in_order(group.work_id):
        member = state.latest(item.work_id)
        if member.outcome == GOOD:
            found.append(_input(name, member.terminal, "member", item.key))
        elif member.outcome != SKIP:
            found.append(_failure(state, node, item.work_id, member))
    # Items that never came to be are missing too, and the reason lies further up.
    while _is_failure(node, group) and group.spec.each is not None:
        if group.status == "stopped":
            found.append(_input(group.work_id, None, "failure"))
        source_name, group = group.spec.each, state.latest(group.spec.each)
        if not group.is_group:
            if _is_failure(node, group):
                found.append(_failure(state, node, source_name, group))
            return
        for item in state.items_in_order(group.work_id):
            member = state.latest(item.work_id)
            if _is_failure(node, member):
                found.append(_failure(state, node, item.work_id, member))


def _is_failure(reader: Node, source: Node) -> bool:
    return source.outcome == BAD or (source.outcome == DOOMED and reader.spec.settles_doomed)


def _failure(state: GraphState, reader: Node, name: str, source: Node) -> ResolvedInput:
    is_own = source.outcome != DOOMED or not reader.spec.settles_doomed
    cause = source if is_own else first_cause(state, source)
    # Work that was stopped while a redo had it in doubt has only an outdated result.
    terminal = None if cause.staleness else cause.terminal
    return _input(name, terminal, "failure", None if is_own else cause.work_id)


def _unlisted(state: GraphState, entry: Input) -> Input:
    """The fold asks at each claim, so a join's members are kept as they were then."""
    if entry.role != "group":
        return entry
    key = entry.name, int(entry.key or 0)
    if key not in state.members:
        state.members[key] = results_of_group(state, state.latest(entry.name).work_id)
    return GroupInput(entry.name, None, "group", entry.key, state.members[key])


def _content(resolved: ResolvedInput) -> object:
    entry, ref = resolved
    if isinstance(entry, GroupInput):
        return entry.name, [(key, content_of(member)) for key, member in entry.members.items()]
    return entry.name, entry.role, entry.key, content_of(ref)


def _input(name: str, ref: Ref | None, role: InputRole, key: str | None = None) -> ResolvedInput:
    return Input(name, ref.event.record_id if ref else None, role, key), ref
