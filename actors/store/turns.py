"""A supervisor's turn, as the coordinator commits it."""

from collections.abc import Collection, Sequence

from ...eventlog.errors import GraphError
from ...eventlog.events import WakeAttemptBegun, WakeAttemptCompleted, WakeClaimed
from ...projections.state.checks.draft import Draft
from ...projections.state.checks.updates import (
    Planner,
    UpdatePlan,
    append_update,
    commit_update,
    plan_updates,
)
from ...projections.state.ledger import Ledger
from .requests import UpdateRequest


class TurnBuffer:
    """A turn's updates so far. Each is judged at once, on top of those before it."""

    def __init__(self, agents: Collection[str] | None) -> None:
        self.requests: list[UpdateRequest] = []
        self._agents = agents
        self._planned_on: tuple[Ledger, int, Planner] | None = None

    def add(self, ledger: Ledger, request: UpdateRequest) -> UpdatePlan:
        kept, self._planned_on = self._planned_on, None
        if kept is not None and kept[0] is ledger and kept[1] == ledger.revision:
            planner = kept[2]
        else:
            planner = Planner(ledger, self._agents)
            for earlier in self.requests:
                planner.plan(earlier)
        plan = planner.plan(request)
        self.requests.append(request)
        self._planned_on = ledger, ledger.revision, planner
        return plan


def open_turn(draft: Draft, claimed: WakeClaimed | None, begun: WakeAttemptBegun) -> None:
    ledger = draft.ledger
    if ledger.paused or ledger.closed:
        raise GraphError("wake_conflict", f"graph {ledger.graph_id!r} is paused or finished.")
    if claimed is not None:
        draft.append(claimed)
    draft.append(begun)


def deliver_turn(
    draft: Draft,
    delivered: WakeAttemptCompleted,
    requests: Sequence[UpdateRequest],
    agents: Collection[str] | None,
) -> None:
    """The delivery and all of the turn's updates, or nothing."""
    plans = plan_updates(draft.ledger, requests, agents)
    draft.append(delivered)
    for plan in plans[:1]:
        append_update(draft, plan)
    # Planned again, since an earlier update may have made items that must stop with their group.
    for request in requests[1:]:
        commit_update(draft, request, agents)
