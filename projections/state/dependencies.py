"""How one item's phase follows from its claim and its inputs, and how a change spreads."""

from collections import deque

from ...eventlog.events import ApprovalRequested, ItemAdded
from .nodes import Item, Node, Ref
from .phases import (
    APPROVAL,
    BAD,
    BLOCKED,
    CLAIMED,
    CLAIMED_UNAVAILABLE,
    COMPLETED,
    CONFIRM,
    CUT_SHORT,
    FAILED,
    GOOD,
    OPEN,
    OUTCOMES,
    PHASES,
    READY,
    RUNNING,
    STOPPED,
    STOPPING,
    SUPERSEDED,
    UNAVAILABLE,
    WAITING,
)

_TERMINAL_PHASES = {"completed": COMPLETED, "failed": FAILED, "cancelled": STOPPED}
# Old outcome → new outcome → how a dependent's counts of missing and bad inputs change.
_SHIFTS = [
    [((new == OPEN) - (old == OPEN), (new == BAD) - (old == BAD)) for new in (OPEN, GOOD, BAD)]
    for old in (OPEN, GOOD, BAD)
]


class Dependencies:
    """A change costs as much as the items that it reaches, whatever the size of the graph."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        # Kept apart, so that a drive's result costs nothing for finished work.
        self.incomplete: dict[str, Node] = {}
        self.counts = [0] * len(PHASES)
        self.closed = False
        self.replaced_by: dict[str, str] = {}
        self.unavailable: set[str] = set()
        # Work id → whether its request for approval was granted.
        self.approvals: dict[str, bool] = {}
        # Group id → key → item.
        self.groups: dict[str, dict[str, Item]] = {}
        # Events that must come next, in the same transaction as their cause.
        self.owed: deque[ItemAdded | ApprovalRequested] = deque()
        # When set, collects the ids of the work that each event touched.
        self.changed: dict[str, None] | None = None
        self._offers: dict[str, dict[str, tuple[Ref, int]]] = {}
        self._streams: dict[str, list[str]] = {}

    def latest(self, work_id: str) -> Node:
        """The work, or the last of its replacements."""
        while work_id in self.replaced_by:
            work_id = self.replaced_by[work_id]
        return self.nodes[work_id]

    def items_in_order(self, group_id: str) -> list[Item]:
        return sorted(self.groups[group_id].values(), key=lambda item: item.order)

    def _link(self, node: Node, input_ids: tuple[str, ...]) -> None:
        # Most work has one dependent, so the inputs of a join can all share this.
        alone = (node.work_id,)
        for input_id in input_ids:
            source = self.nodes[input_id]
            if source.dependents is None:
                source.dependents = alone
            elif isinstance(source.dependents, list):
                source.dependents.append(node.work_id)
            else:
                source.dependents = [*source.dependents, node.work_id]
            if source.outcome == OPEN:
                node.missing += 1
            elif source.outcome == BAD:
                node.bad += 1

    def _replace(self, target: Node, replacement: Node) -> None:
        self.replaced_by[target.work_id] = replacement.work_id
        if target.status == "requested":
            target.status = "superseded"
        if followers := self._streams.pop(target.work_id, None):
            # The same update may already have replaced the replacement.
            heir_id = self.latest(replacement.work_id).work_id
            self._streams.setdefault(heir_id, []).extend(followers)

    def _follow(self, group: Node, source_id: str) -> None:
        self._link(group, (source_id,))
        source_id = self.latest(source_id).work_id
        self._streams.setdefault(source_id, []).append(group.work_id)
        for key, (ref, order) in self._offers.get(source_id, {}).items():
            self._owe_item(group, key, ref, order)

    def _offer(self, source_id: str, key: str, ref: Ref, order: int) -> None:
        """Give a keyed value to all `each` work on a source. The first value of a key wins."""
        offers = self._offers.setdefault(source_id, {})
        if key not in offers:
            offers[key] = (ref, order)
            for group_id in self._streams.get(source_id, ()):
                self._owe_item(self.nodes[group_id], key, ref, order)

    def _owe_item(self, group: Node, key: str, ref: Ref, order: int) -> None:
        items = self.groups[group.work_id]
        if key not in items and group.status == "requested" and ref.event.record_id:
            item = items[key] = Item(f"{group.work_id}/{key}", key, ref, order)
            group.missing += 1
            self.owed.append(ItemAdded(item.work_id, group.work_id, key, ref.event.record_id))

    def _refresh(self, node: Node) -> None:
        """Put a node in its phase, and then every node that this reaches."""
        counts, changed = self.counts, self.changed
        # A loop, since a chain of groups or replacements can be deeper than Python's stack.
        reached = [node]
        for node in reached:
            if node.claim is None and node.status == "requested":
                phase = self._unclaimed_phase(node)
            else:
                phase = self._phase_of(node)
            if phase == COMPLETED:
                if self.incomplete.pop(node.work_id, None) and not self.incomplete:
                    self.incomplete.clear()  # Gives the table's memory back.
            elif node.phase == COMPLETED:
                self.incomplete[node.work_id] = node
            counts[node.phase] -= 1
            counts[phase] += 1
            node.phase = phase
            if changed is not None:
                changed[node.work_id] = None
            if phase == APPROVAL and node.work_id not in self.approvals and not self.closed:
                self.approvals[node.work_id] = False
                self.owed.append(ApprovalRequested(node.work_id))
            if node.status != "requested" and node.work_id in self.replaced_by:
                outcome = self.nodes[self.replaced_by[node.work_id]].outcome
            else:
                outcome = OUTCOMES[phase]
            if outcome != node.outcome:
                self._spread(node, outcome, reached)

    def _spread(self, node: Node, outcome: int, reached: list[Node]) -> None:
        missing, bad = _SHIFTS[node.outcome][outcome]
        node.outcome = outcome
        if node.item is not None:
            if outcome == GOOD:
                claim = self.latest(node.work_id).claim
                if claim is not None and claim.terminal is not None:
                    self._offer(node.spec.work_id, node.item.key, claim.terminal, node.item.order)
        elif node.spec.replaces is not None:
            reached.append(self.nodes[node.spec.replaces])
        for dependent_id in node.dependents or ():
            dependent = self.nodes[dependent_id]
            dependent.missing += missing
            if dependent.spec.approval:
                self.approvals.pop(dependent_id, None)  # It was given for other inputs.
            if bad:
                dependent.bad += bad
                reached.append(dependent)
            elif dependent.missing <= 1:
                reached.append(dependent)

    def _phase_of(self, node: Node) -> int:
        """Of work that is claimed or withdrawn."""
        claim = node.claim
        requested = node.status == "requested"
        if claim is None:
            # A stop cannot undo `each` work that is complete, for as long as its items stand.
            is_whole = node.phase == COMPLETED and not node.missing
            if is_whole and node.work_id not in self.replaced_by:
                # A stopped source goes bad without reopening first.
                phase = self._ended_group_phase(node, node.spec.each or "")
                if phase == COMPLETED:
                    return phase
        elif claim.terminal is not None:
            phase = _TERMINAL_PHASES[claim.terminal.event.facet]
            # A stop cannot undo a result, though a replacement outdates it.
            if requested or (phase == COMPLETED and node.work_id not in self.replaced_by):
                return phase
        elif claim.state == "cancelled":
            if claim.attempt:
                return STOPPING
        elif not requested:
            return STOPPING
        elif claim.open:
            return RUNNING
        elif claim.needs_confirm:
            return CONFIRM
        else:
            return CLAIMED_UNAVAILABLE if node.work_id in self.unavailable else CLAIMED
        return SUPERSEDED if node.status == "superseded" else STOPPED

    def _unclaimed_phase(self, node: Node) -> int:
        spec = node.spec
        if spec.each is not None and node.item is None:
            return WAITING if node.missing else self._ended_group_phase(node, spec.each)
        if node.bad and spec.join == "all_completed":
            return BLOCKED
        if node.missing:
            return WAITING
        if spec.approval and not self.approvals.get(node.work_id):
            return APPROVAL
        return UNAVAILABLE if node.work_id in self.unavailable else READY

    def _ended_group_phase(self, group: Node, source_id: str) -> int:
        source_is_bad = self.nodes[source_id].outcome == BAD
        if group.bad > source_is_bad:
            items = self.groups[group.work_id].values()
            failed = any(self.latest(item.work_id).phase == FAILED for item in items)
            return FAILED if failed else CUT_SHORT
        return CUT_SHORT if source_is_bad and group.spec.join == "all_completed" else COMPLETED
