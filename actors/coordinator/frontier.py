"""One graph's work that could start now, by priority and then oldest first."""

import itertools
from collections import OrderedDict
from collections.abc import Callable

from ...projections.state.nodes import Node
from .queues import PriorityQueue

# An agent's name, and whether the work still needs a claim.
_Lane = tuple[str, bool]


class Frontier:
    """There is a lane per agent, so that an agent at its limit holds up no other."""

    def __init__(self) -> None:
        self.lanes: dict[_Lane, PriorityQueue[str]] = {}
        self._lane_of: dict[str, tuple[_Lane, Node]] = {}
        self._serials = itertools.count()
        self._busy_operators: set[str] = set()
        # Owner of an operator → the work that waits for its turn on it.
        self._parked: dict[str, OrderedDict[str, Node]] = {}

    def add(self, node: Node) -> None:
        lane = (node.spec.agent, node.claim is None)
        known = self._lane_of.get(node.work_id)
        if (known is not None and known[0] == lane) or (
            self._parked and node.work_id in self._parked.get(node.operator_owner, ())
        ):
            return
        if known is not None:
            self._leave_lane(node.work_id)
        self._lane_of[node.work_id] = lane, node
        if lane not in self.lanes:
            self.lanes[lane] = PriorityQueue(self._serials)
        self.lanes[lane].put(node.work_id, node.spec.priority)

    def discard(self, node: Node) -> None:
        if node.work_id in self._lane_of:
            self._leave_lane(node.work_id)
        if self._parked and (parked := self._parked.get(node.operator_owner)):
            parked.pop(node.work_id, None)
            self._unpark(node.operator_owner)

    def agents(self, allow_new: bool) -> list[str]:
        """The agents that have work here."""
        return [agent for agent, is_new in self.lanes if allow_new or not is_new]

    def best(self, allow_new: bool, admits: Callable[[str], bool]) -> Node | None:
        """The first work that may start. `admits` is asked about an agent."""
        while True:
            first: tuple[int, int, str] | None = None
            for (agent, is_new), lane in self.lanes.items():
                if allow_new or not is_new:
                    head = lane.first()
                    if (first is None or head < first) and admits(agent):
                        first = head
            if first is None:
                return None
            node = self._lane_of[first[2]][1]
            owner = node.spec.operator or node.work_id
            if owner not in self._busy_operators:
                return node
            self._leave_lane(node.work_id)
            parked = self._parked.setdefault(owner, OrderedDict())
            parked[node.work_id] = node
            if node.claim is not None:  # New work may be held back, and must not hold this up.
                parked.move_to_end(node.work_id, last=False)

    def take(self, node: Node) -> None:
        """Its operator is busy until `free_operator`."""
        self._leave_lane(node.work_id)
        self._busy_operators.add(node.spec.operator or node.work_id)

    def occupy_operator(self, node: Node) -> None:
        self._busy_operators.add(node.operator_owner)

    def free_operator(self, node: Node) -> None:
        owner = node.spec.operator or node.work_id
        self._busy_operators.discard(owner)
        if self._parked:
            self._unpark(owner)

    def _unpark(self, owner: str) -> None:
        parked = self._parked.get(owner)
        if parked and owner not in self._busy_operators:
            self.add(parked.popitem(last=False)[1])
        if parked is not None and not parked:
            del self._parked[owner]

    def _leave_lane(self, work_id: str) -> None:
        lane, _ = self._lane_of.pop(work_id)
        if len(self.lanes[lane].entries) > 1:
            self.lanes[lane].discard(work_id)
        else:
            del self.lanes[lane]
            if not self.lanes:
                self._lane_of.clear()  # Gives back the memory of a large fan-out.
