"""What an update with a `Permission` may do to a graph that other agents work in too.

The store judges it with the update itself, so nothing can be added between the check and the write.
"""

from collections.abc import Collection, Iterator

from ...eventlog.errors import GraphError
from ...projections.state.checks.erasure import unfinished_work
from ...projections.state.checks.pending_schedule import PendingSchedule
from ...projections.state.links import named_inputs, whole_of
from ...projections.state.phases import GOOD, SKIP
from ..protocol.work import Stop, UpdateRequest
from .cascade import expand_stops


def check_permission(pending: PendingSchedule, request: UpdateRequest) -> None:
    if request.permission is None:
        return
    rules = _Rules(pending, request, request.permission.agents)
    for stop in expand_stops(pending, request.added, request.stops):
        rules.check_stop(stop.work_id)
    for work in request.added:
        # Work that is in the graph is a repeat, and replaces nothing more.
        if work.replaces is not None and pending.spec(work.work_id) is None:
            rules.check_replacement(work.replaces)
    if request.finish is not None:
        state = pending.state
        nodes = unfinished_work(state) if request.permission.shares_graph else state.nodes.values()
        for work_id in (*(node.work_id for node in nodes), *pending.added):
            if not rules.is_own(work_id):
                raise _refusal(f"the graph cannot be finished, since it holds {_others(work_id)}")


class _Rules:
    def __init__(
        self, pending: PendingSchedule, request: UpdateRequest, agents: Collection[str]
    ) -> None:
        self._pending = pending
        self._state = pending.state
        self._added = request.added
        self._agents = agents

    def is_own(self, work_id: str | None) -> bool:
        """A child is its parent's too, and a replacement belongs with what it stands in for.

        Unknown work is left for the schedule to refuse.
        """
        while work_id is not None and (spec := self._pending.spec(work_id)) is not None:
            if spec.agent not in self._agents:
                return False
            node = self._state.nodes.get(work_id)
            work_id = (node and whole_of(node)) or spec.replaces
        return True

    def check_stop(self, work_id: str) -> None:
        if not self.is_own(work_id):
            raise _refusal(f"the update would stop {_others(work_id)}")
        # A stop ends the wait of an `all_settled` join further down.
        if (above := self._other_above(work_id)) and (below := self._other_below(work_id)):
            raise _refusal(
                f"{work_id!r} cannot be stopped, since through it {below!r} waits for "
                + _others(above)
            )

    def check_replacement(self, work_id: str) -> None:
        if not self.is_own(work_id):
            raise _refusal(f"the update would replace {_others(work_id)}")
        if above := self._other_above(work_id):
            raise _refusal(f"{work_id!r} cannot be replaced while it waits for {_others(above)}")
        # Otherwise one result could be checked or approved, and another used.
        if self._has_results(work_id) and (below := self._other_below(work_id)):
            raise _refusal(
                f"{work_id!r} cannot be replaced, since its results are for {_others(below)}"
            )

    def _has_results(self, work_id: str) -> bool:
        state = self._state
        node = state.nodes.get(work_id)
        has_ended_well = node is not None and node.outcome in (GOOD, SKIP)
        return has_ended_well or bool(state.keyed_records.get(work_id) or state.groups.get(work_id))

    def _other_above(self, work_id: str) -> str | None:
        """Another agent's work that has not completed, and so holds this back."""
        names, seen = [work_id], {work_id}
        for name in names:
            for source in self._awaited_by(name):
                if not self.is_own(source):
                    return source
                if source not in seen:
                    seen.add(source)
                    names.append(source)
        return None

    def _awaited_by(self, work_id: str) -> Iterator[str]:
        node, spec = self._state.nodes.get(work_id), self._pending.spec(work_id)
        has_started = node is not None and node.claim is not None and node.staleness is None
        for name in () if spec is None or has_started else named_inputs(spec):
            while replacement := self._pending.replacement(name):
                name = replacement
            if name not in self._state.nodes or self._state.nodes[name].outcome != GOOD:
                yield name

    def _other_below(self, work_id: str) -> str | None:
        below = expand_stops(self._pending, self._added, [Stop(work_id, cascade=True)])
        return next((each.work_id for each in below if not self.is_own(each.work_id)), None)


def _others(work_id: str) -> str:
    return f"{work_id!r}, which is another agent's work"


def _refusal(problem: str) -> GraphError:
    return GraphError("not_permitted", f"{problem}. Leave that to the host.")
