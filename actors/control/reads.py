"""The control store's reads: each row by key, and lists by graph, oldest first."""

from ...projections.schedule import ScheduleUpdate, update_row
from ...projections.state.graph import GraphState
from ..protocol.rows import ClaimRow, ProvisionRow, WakeRow, claim_row, provision_row, wake_row
from ..store.control import find_intent


def update(state: GraphState, update_id: str) -> ScheduleUpdate | None:
    stored = state.updates.get(update_id)
    return stored and update_row(state.graph_id, stored.event, stored.added, stored.stops)


def updates(state: GraphState) -> list[ScheduleUpdate]:
    return [row for update_id in state.updates if (row := update(state, update_id))]


def provision(state: GraphState, work_id: str) -> ProvisionRow | None:
    node = state.nodes.get(work_id)
    event = node and state.operators.get(node.operator_owner)
    return event and provision_row(state.graph_id, event)


def provisions(state: GraphState) -> list[ProvisionRow]:
    return [provision_row(state.graph_id, event) for event in state.operators.values()]


def claim(state: GraphState, intent_id: str) -> ClaimRow | None:
    found = find_intent(state, intent_id)
    return found and claim_row(state, found)


def claims(state: GraphState) -> list[ClaimRow]:
    return [claim_row(state, found) for found in state.claims]


def wake(state: GraphState, wake_id: str) -> WakeRow | None:
    found = state.wakes.by_id.get(wake_id)
    return found and wake_row(state.graph_id, found)


def wakes(state: GraphState) -> list[WakeRow]:
    return [wake_row(state.graph_id, found) for found in state.wakes.by_id.values()]


def open_wakes(state: GraphState) -> list[WakeRow]:
    return [wake_row(state.graph_id, found) for found in state.wakes.open.values()]


def wake_errors(state: GraphState, wake_id: str) -> dict[str, tuple[int, bytes]]:
    return dict(state.wakes.by_id[wake_id].errors)
