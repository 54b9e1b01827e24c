"""Budgets that graphs share by their labels. Each is set in a graph of its own."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

from ...eventlog import events as ev
from ...eventlog.lookups import (
    BUDGET,
    PARTS_PER_UNIT,
    label_sets,
    numbers_of,
    period_of,
    prefix,
    usage_key,
)
from ..protocol import commands as c
from .transaction import Transaction


def set_shared(tx: Transaction, command: c.SetSharedBudget) -> None:
    known, change = tx.state.shared_budget, command.change
    current = {each.name: each.value for each in known[0].limits} if known else {}
    limits = {name: n for name, n in (current | change.limits).items() if n is not None}
    if limits != current:
        amounts = tuple(ev.Amount(*limit) for limit in limits.items())
        tx.append(
            ev.SharedBudgetSet(command.digests, command.per, amounts, change.by, change.reason)
        )


def release(tx: Transaction, event: ev.BudgetReleased, _: bytes | None = None) -> None:
    if tx.state.held is not None:
        tx.append(event)


def hold_if_spent(tx: Transaction) -> bool:
    """Before anything starts. True if the graph is held from now on."""
    state = tx.state
    for labels in label_sets(state.labels) if state.labels and state.held is None else ():
        for key in tx.lookups.keys(prefix(BUDGET, labels)):
            budget = tx.event_at(numbers_of(key)[0])
            if isinstance(budget, ev.SharedBudgetSet) and _is_spent(tx, budget):
                tx.append(ev.BudgetHeld(_end_of(budget.per, tx.time)))
                return True
    return False


def _is_spent(tx: Transaction, budget: ev.SharedBudgetSet) -> bool:
    period = period_of(budget.per, tx.time)
    return any(
        tx.lookups.count(usage_key(budget.digests, period, limit.name))
        >= Decimal(repr(limit.value)) * PARTS_PER_UNIT
        for limit in budget.limits
    )


def _end_of(per: ev.Period | None, time: float) -> float | None:
    if per is None:
        return None
    day = datetime.fromtimestamp(time, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    later = (
        day + timedelta(1) if per == "day" else (day.replace(day=28) + timedelta(4)).replace(day=1)
    )
    return later.timestamp()
