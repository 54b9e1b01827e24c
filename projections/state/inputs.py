"""Which records a work item reads, and the edges that follow from them."""

from collections.abc import Mapping
from operator import itemgetter

from ...eventlog import ids
from ...eventlog.events import Input, InputEdge, InputRole
from .apply import Progress
from .nodes import Node, Ref
from .phases import BAD, GOOD

# An input with its record. Stopped work and the marker of a join have none.
ResolvedInput = tuple[Input, Ref | None]

_NO_RESULTS: Mapping[str, Ref] = {}
_entry = itemgetter(0)


def resolve_inputs(
    progress: Progress, node: Node, results: Mapping[str, Ref] = _NO_RESULTS
) -> list[ResolvedInput]:
    """The inputs that a claim would fix now, given `results` that are about to commit."""
    found: list[ResolvedInput] = []
    spec = node.spec
    if node.item is not None:
        found.append(_input(spec.each or "", node.item.source, "item", node.item.key))
    for name in spec.after:
        source = progress.nodes[name]
        if source.status != "requested":
            source = progress.latest(name)
        if source.spec.each is not None and source.is_group:
            _join(progress, name, source, found)
        elif source.outcome == BAD:
            found.append(_input(name, _terminal(source), "failure"))
        else:
            ref = (source.claim and source.claim.terminal) or results.get(source.work_id)
            found.append((Input(name, ref and ref.event.record_id), ref))
    for name in spec.input_ids:
        found.append(_input(name, progress.records[name], "record"))
    return found


def entries_of(inputs: list[ResolvedInput]) -> tuple[Input, ...]:
    return tuple(map(_entry, inputs))


def claimed_inputs(progress: Progress, inputs: tuple[Input, ...]) -> list[ResolvedInput]:
    records = progress.records
    return [(entry, records[entry.record_id] if entry.record_id else None) for entry in inputs]


def input_edges(
    graph_id: str, work_id: str, operator_id: str, inputs: list[ResolvedInput]
) -> tuple[InputEdge, ...]:
    """One edge from each operator that owns an input.

    The emit behind an item adds none: every record crosses every edge of its operator, so n items
    would make n² routes.
    """
    edges: dict[str, InputEdge] = {}
    for entry, ref in inputs:
        if ref is not None and not (entry.role == "item" and ref.event.facet == "emitted"):
            owner = ref.claimed.operator_id
            edges[owner] = InputEdge(ids.edge_id(graph_id, work_id, owner, operator_id), owner)
    return tuple(edges.values())


def _join(progress: Progress, name: str, group: Node, found: list[ResolvedInput]) -> None:
    found.append(_input(name, None, "join"))
    for item in progress.items_in_order(group.work_id):
        member = progress.latest(item.work_id)
        if member.outcome == GOOD:
            found.append(_input(name, _terminal(member), "member", item.key))
        else:
            found.append(_input(item.work_id, _terminal(member), "failure"))
    # Items that never came to be are missing too, and the reason lies further up.
    while group.outcome == BAD and group.spec.each is not None:
        if group.status == "stopped":
            found.append(_input(group.work_id, None, "failure"))
        source_name, group = group.spec.each, progress.latest(group.spec.each)
        if not group.is_group:
            if group.outcome == BAD:
                found.append(_input(source_name, _terminal(group), "failure"))
            return
        for item in progress.items_in_order(group.work_id):
            member = progress.latest(item.work_id)
            if member.outcome == BAD:
                found.append(_input(item.work_id, _terminal(member), "failure"))


def _terminal(node: Node) -> Ref | None:
    return node.claim.terminal if node.claim else None


def _input(name: str, ref: Ref | None, role: InputRole, key: str | None = None) -> ResolvedInput:
    return Input(name, ref.event.record_id if ref else None, role, key), ref
