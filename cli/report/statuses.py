"""Each item's status after each event, at a cost that does not grow with a join's width."""

from collections import defaultdict

import msgspec

from ...projections.state.deferrals import Deferred, WorkProgress, describe
from ...projections.state.graph import GraphState
from ...projections.state.nodes import Node
from ...projections.state.phases import BLOCKED, CALLING, CUT_SHORT, RUNNING, WAITING

# Naming what a wide join waits for, after each of its inputs, costs their number squared. Once the
# page has looked at this many inputs, a wide join names them only when its state changes.
INPUT_BUDGET = 3_000_000
WIDE = 16


class Statuses:
    def __init__(self, state: GraphState) -> None:
        self._state = state
        self._spare = INPUT_BUDGET
        self._running_items: dict[str, set[str]] = defaultdict(set)
        # Work id → its number of failed inputs, and its status in each case met since that changed.
        self._known: dict[str, tuple[int, dict[object, WorkProgress]]] = {}

    def note(self, node: Node) -> None:
        """Must be called whenever an item of `each` work changes."""
        if node.item is not None:
            running = self._running_items[node.spec.work_id]
            (running.add if node.phase == RUNNING else running.discard)(node.work_id)

    def of(self, node: Node, mode: int, exact: bool) -> WorkProgress:
        state = self._state
        width = len(state.groups[node.work_id] if node.is_group else node.spec.after)
        if node.phase == CALLING:
            width = sum(len(call.children) for call in state.journals[node.work_id].calls.values())
        if width <= WIDE or node.phase not in (WAITING, BLOCKED, CUT_SHORT, CALLING):
            return describe(state, node)
        self._spare -= width
        if exact or self._spare > 0:
            return describe(state, node)
        bad = min(node.bad, WIDE)
        if self._known.get(node.work_id, (None,))[0] != bad:
            self._known[node.work_id] = bad, {}
        known = self._known[node.work_id][1]
        run = node.claim and (node.claim.position, node.claim.attempt)
        case = node.phase, run, mode, bool(self._running_items[node.work_id])
        if case not in known:
            known[case] = describe(state, node)
            return known[case]
        deferred = known[case].deferred
        if deferred is None or (deferred.reason == "upstream_failed" and bad < WIDE):
            return known[case]
        return msgspec.structs.replace(known[case], deferred=Deferred(deferred.reason))
