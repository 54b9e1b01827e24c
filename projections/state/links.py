"""What depends on what. Cascades, cycle checks, failures' causes and the audit all ask here."""

from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec

from ...eventlog.events import Source, WorkAdded
from .graph import GraphState
from .nodes import Node
from .phases import BAD, DOOMED

Relation = Literal[
    "item", "source", "member", "read", "after", "operator", "replaces", "parent", "child"
]


def named_inputs(spec: WorkAdded) -> Sequence[str]:
    """The work that must exist before this can: its inputs, its source and its operator's owner."""
    if spec.each is None and spec.operator is None:
        return spec.after
    return [name for name in (*spec.after, spec.each, spec.operator) if name is not None]


def record_owners(state: GraphState, spec: WorkAdded) -> list[str]:
    """The work behind the spec's `input_ids`."""
    records = state.records
    return [records[name].event.work_id for name in spec.input_ids if name in records]


def inputs_of(state: GraphState, node: Node) -> Sequence[str]:
    """The work whose end it waits for, by the names that it was given."""
    if not node.is_group:
        return node.spec.after
    items = state.groups[node.work_id].values()
    # An item is still owed when a replay stops between its cause and its own event.
    return [node.spec.each or "", *(item.work_id for item in items if item.work_id in state.nodes)]


def dependents_of(state: GraphState, node: Node) -> Iterator[str]:
    """The work that names this, by its id or by a record of it. An item's group is among it."""
    yield from state.readers.get(node.work_id, ())
    yield from node.dependents


def children_of(state: GraphState, work_id: str) -> list[str]:
    journal = state.journals.get(work_id)
    return [child for call in journal.calls.values() for child in call.children] if journal else []


def parts_of(state: GraphState, work_id: str) -> list[str]:
    """What exists only for this work's sake, and so stops with it: its items or its children."""
    if work_id not in state.groups:
        return children_of(state, work_id)
    items = (*state.groups[work_id].values(), *state.dropped_items.get(work_id, {}).values())
    return [item.work_id for item in items]


def whole_of(node: Node) -> str | None:
    """The group of an item, or the parent of a child."""
    return node.spec.parent if node.item is None else node.spec.work_id


def causes_of(state: GraphState, node: Node) -> Iterator[tuple[str, Relation]]:
    """The work that directly led to this. For claimed work, that is what it really read."""
    spec = node.spec
    if node.item is not None:
        yield node.item.source.event.work_id, "item"
    elif spec.each is not None:
        yield state.latest(spec.each).work_id, "source"
        for item in state.items_in_order(node.work_id):
            if item.work_id in state.nodes:
                yield state.latest(item.work_id).work_id, "member"
    if node.claim is not None:
        for entry in node.claim.event.inputs:
            yield (
                state.records[entry.record_id].event.work_id if entry.record_id else entry.name,
                "read",
            )
    else:
        for name in spec.after:
            yield state.latest(name).work_id, "after"
        for owner in record_owners(state, spec):
            yield owner, "after"
    if spec.operator is not None:
        yield spec.operator, "operator"
    if node.item is None and spec.replaces is not None:
        yield spec.replaces, "replaces"
    if node.item is None and spec.parent is not None:
        yield spec.parent, "parent"
    for child in children_of(state, node.work_id):
        yield child, "child"


def first_cause(state: GraphState, node: Node) -> Node:
    """The failed or stopped work behind work that is doomed or has ended badly."""
    while node.outcome == DOOMED or (node.is_group and node.status == "requested"):
        inputs = map(state.latest, inputs_of(state, node))
        cause = next((each for each in inputs if each.outcome in (BAD, DOOMED)), None)
        if cause is None:
            break
        node = cause
    return node


class CallingRun(msgspec.Struct, frozen=True, array_like=True, tag="run"):
    """The run that made an update."""

    graph_id: str
    work_id: str
    run_id: str

    def as_turn_id(self) -> str:
        """A source's turn id is no part of its identity, so a repeat is still a duplicate."""
        return msgspec.json.encode(self).decode()


def calling_run(source: Source) -> CallingRun | None:
    if source.session_id != "host":
        return None
    try:
        # A trace's id may follow the list.
        return msgspec.json.decode(source.turn_id.rpartition("]")[0] + "]", type=CallingRun)
    except msgspec.DecodeError:
        return None
