"""The control store's reads: each row by key, and lists by graph, oldest first."""

from ...projections.schedule import ScheduleUpdate, update_row
from ...projections.state.ledger import Ledger
from .control import find_intent
from .rows import ClaimRow, ProvisionRow, WakeRow, claim_row, provision_row, wake_row


def update(ledger: Ledger, update_id: str) -> ScheduleUpdate | None:
    stored = ledger.updates.get(update_id)
    return stored and update_row(ledger.graph_id, stored.event, stored.added, stored.stops)


def updates(ledger: Ledger) -> list[ScheduleUpdate]:
    return [row for update_id in ledger.updates if (row := update(ledger, update_id))]


def provision(ledger: Ledger, work_id: str) -> ProvisionRow | None:
    node = ledger.nodes.get(work_id)
    event = node and ledger.operators.get(node.operator_owner)
    return event and provision_row(ledger.graph_id, event)


def provisions(ledger: Ledger) -> list[ProvisionRow]:
    return [provision_row(ledger.graph_id, event) for event in ledger.operators.values()]


def claim(ledger: Ledger, intent_id: str) -> ClaimRow | None:
    found = find_intent(ledger, intent_id)
    return found and claim_row(ledger.graph_id, found)


def claims(ledger: Ledger) -> list[ClaimRow]:
    return [row for intent_id in ledger.work_of_intent if (row := claim(ledger, intent_id))]


def wake(ledger: Ledger, wake_id: str) -> WakeRow | None:
    found = ledger.wakes.by_id.get(wake_id)
    return found and wake_row(ledger.graph_id, found)


def wakes(ledger: Ledger) -> list[WakeRow]:
    return [wake_row(ledger.graph_id, found) for found in ledger.wakes.by_id.values()]


def open_wakes(ledger: Ledger) -> list[WakeRow]:
    return [wake_row(ledger.graph_id, found) for found in ledger.wakes.open.values()]
