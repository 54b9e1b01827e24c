"""Whose content a forget erases, and when content may be erased or a graph pruned."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

from ....eventlog import events as ev
from ....eventlog.errors import GraphError
from ..graph import GraphState, find_work
from ..inputs import GroupInput, ResolvedInput, claimed_inputs, resolve_inputs
from ..links import children_of, parts_of, whole_of
from ..nodes import Node, Wait
from ..phases import BAD, CALLING, DOOMED, MEANINGS, OPEN, UNCLAIMED
from .refusals import inconsistent


def is_unfinished(state: GraphState, node: Node) -> bool:
    """Whether it may yet run with no retry or redo. Work behind a failure or a finish will not."""
    if node.phase in UNCLAIMED and (state.closed or node.outcome in (BAD, DOOMED)):
        return False
    if node.phase == CALLING and state.closed:
        journal = state.journals[node.work_id]
        return any(_may_end(state, journal.open_waits[name]) for name in journal.awaited)
    return MEANINGS[node.phase].moved_by != "nothing"


def unfinished_work(state: GraphState) -> Iterator[Node]:
    return (node for node in state.incomplete.values() if is_unfinished(state, node))


def may_be_pruned(state: GraphState) -> bool:
    """A supervisor's open turn may yet add work. A topic's messages wait for their receiver."""
    waiting = state.mail.waiting.values() if state.mail else ()
    if state.shared_budget or any(event.topic is not None for event, _ in waiting):
        return False
    return not state.wakes.open and next(unfinished_work(state), None) is None


def scope_of(state: GraphState, work_id: str) -> set[str]:
    """The work with its `each` items and the children that it called, to any depth."""
    scope = {work_id}
    is_group = find_work(state, work_id).is_group
    if is_group or work_id in state.journals or state.generation(work_id):
        # Parts come after their whole. A redo's journal no longer lists its earlier children.
        for node in state.nodes.values():
            if whole_of(node) in scope:
                scope.add(node.work_id)
    return scope


def check_erasable(state: GraphState, work_id: str | None) -> None:
    scope = None if work_id is None else scope_of(state, work_id)
    for node, needed in _needs(state):
        if scope is None or not scope.isdisjoint(needed):
            what = f"graph {state.graph_id!r}" if work_id is None else f"work {work_id!r}"
            raise GraphError(
                "content_needed",
                f"the content of {what} is needed by work {node.work_id!r}, which is unfinished. "
                "Let that work end, or stop it, and then forget again.",
            )


def check_erased(state: GraphState, event: ev.ContentErased) -> None:
    bounds = (0, *event.positions, state.position + 1)
    if any(earlier >= later for earlier, later in pairwise(bounds)):
        raise inconsistent("an erasure's positions are not earlier ones, in order")
    if not state.erased.isdisjoint(event.positions):
        raise inconsistent("an erasure lists content that was already erased")
    messages = state.mail.passed_on.union(state.mail.waiting) if state.mail else set[int]()
    if not (event.positions and messages.issuperset(event.positions)):
        check_erasable(state, event.work_id)


class ContentOwners:
    """Which of a graph's payloads belong to which work. It is given each event, once applied."""

    def __init__(self, state: GraphState) -> None:
        self._state = state
        self._all: list[int] = []
        # A stored prompt is also listed under the work that it quotes.
        self._of_work: dict[str, list[int]] = {}
        # The position of shared content → the work that shares it and is not forgotten.
        self._sharers: dict[int, set[str]] = {}
        self._shared_by_work: dict[str, list[int]] = {}

    def add(self, event: ev.Event, position: int) -> None:
        if ev.payload_digest(event) is not None:
            self._all.append(position)
            owners: set[str] = {getattr(event, "work_id", "")}
            if type(event) is ev.IntentClaimed:
                owners.update(_owners(claimed_inputs(self._state, event.inputs)))
            for owner in owners:
                self._of_work.setdefault(owner, []).append(position)
        if isinstance(event, ev.WorkAdded):
            for shared in filter(None, (event.shared_instruction, event.shared_args)):
                self._sharers.setdefault(shared.position, set()).add(event.work_id)
                self._shared_by_work.setdefault(event.work_id, []).append(shared.position)
        elif type(event) is ev.ContentErased and event.work_id is not None:
            scope = scope_of(self._state, event.work_id)
            for at in self._shared_by(scope):
                self._sharers[at] -= scope
        elif type(event) in (ev.Retried, ev.Redone, ev.Reopened):
            # It runs again, so what it shares is its content again.
            owner = self._state.nodes[getattr(event, "work_id", "")].spec.work_id
            for at in self._shared_by([owner]):
                self._sharers[at].add(owner)

    def to_erase(self, work_id: str | None) -> list[int]:
        """What a forget would erase now. Shared content goes with the last work that has it."""
        if work_id is None:
            found = set(self._all)
        else:
            scope = scope_of(self._state, work_id)
            found = {at for owner in scope for at in self._of_work.get(owner, ())}
            found.update(at for at in self._shared_by(scope) if self._sharers[at] <= scope)
        return sorted(found - self._state.erased)

    def shares_content(self, work_id: str) -> bool:
        """Whether it is among those for whom shared content is kept."""
        scope = scope_of(self._state, work_id)
        kept = self._shared_by(scope) - self._state.erased
        return any(not self._sharers[at].isdisjoint(scope) for at in kept)

    def _shared_by(self, scope: Iterable[str]) -> set[int]:
        return {at for owner in scope for at in self._shared_by_work.get(owner, ())}


def _may_end(state: GraphState, wait: Wait) -> bool:
    children = map(state.latest, wait.children)
    return all(child.outcome != OPEN or is_unfinished(state, child) for child in children)


def _needs(state: GraphState) -> Iterator[tuple[Node, Iterable[str]]]:
    """Unfinished work, with the ids of work whose content it may read."""
    resolved: set[int] = set()
    for node in unfinished_work(state):
        yield node, (node.work_id, node.spec.work_id)
        if node.item is not None:
            yield node, (node.item.source.event.work_id,)
        if node.claim is not None:
            yield node, _owners(claimed_inputs(state, node.claim.event.inputs))
        if id(node.spec) not in resolved:  # The items of `each` work have the same other inputs.
            resolved.add(id(node.spec))
            yield node, _owners(resolve_inputs(state, node))
        for child_id in children_of(state, node.work_id):
            results = parts_of(state, child_id) if child_id in state.groups else ()
            yield node, [state.latest(each).work_id for each in (child_id, *results)]


def _owners(inputs: list[ResolvedInput]) -> Iterator[str]:
    for entry, ref in inputs:
        if ref is not None:
            yield ref.event.work_id
        elif isinstance(entry, GroupInput):
            yield from (member.event.work_id for member in entry.members.values())
