"""A supervisor's turn, as the coordinator commits it."""

from collections.abc import Collection

from ...eventlog.errors import GraphError
from ...eventlog.events import Copied
from ...projections.state.graph import GraphState
from ..protocol import commands as c
from ..protocol.work import UpdateRequest
from .transaction import Transaction
from .updates import Planner, UpdatePlan, commit_update


class TurnBuffer:
    """A turn's updates so far. Each is judged at once, on top of those before it."""

    def __init__(self, agents: Collection[str] | None) -> None:
        self.requests: list[UpdateRequest] = []
        self._agents = agents
        self._planned_on: tuple[GraphState, int, Planner] | None = None

    def add(self, state: GraphState, request: UpdateRequest) -> UpdatePlan:
        kept, self._planned_on = self._planned_on, None
        if kept is not None and kept[0] is state and kept[1] == state.revision:
            planner = kept[2]
        else:
            planner = Planner(state, self._agents)
            for earlier in self.requests:
                planner.plan(earlier)
        plan = planner.plan(request)
        self.requests.append(request)
        self._planned_on = state, state.revision, planner
        return plan


def open_turn(tx: Transaction, command: c.OpenTurn) -> None:
    state = tx.state
    if state.paused or state.closed:
        raise GraphError("wake_conflict", f"graph {state.graph_id!r} is paused or finished.")
    if command.claimed is not None:
        tx.append(command.claimed)
    tx.append(command.begun)


def deliver_turn(tx: Transaction, command: c.DeliverTurn) -> None:
    tx.append(command.delivered)
    for request in command.requests:
        plan = commit_update(tx, request, tx.writer.agents)
        if tx.state.is_supervisor_copied and plan.created and plan.update and plan.update.added:
            tx.append(Copied(tuple(work.work_id for work in plan.update.added)))
