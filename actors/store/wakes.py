"""The commands that move supervisor wakes."""

from collections.abc import Collection

from ...eventlog.events import WakeAttemptBegun, WakeSuperseded
from ...projections.state.checks.wakes import ALLOWED_FROM, find_wake, wake_conflict
from ..protocol import commands as c
from ..protocol.rows import WakeRow, wake_row
from .transaction import Transaction


def claim(tx: Transaction, command: c.ClaimWake) -> WakeRow:
    stored = tx.state.wakes.by_id.get(command.event.wake_id)
    if stored is not None and stored.claimed != command.event:
        raise wake_conflict(stored, "it was claimed with another root session or reason")
    return _change(tx, command, stored is None)


def begin(tx: Transaction, command: c.BeginWake) -> WakeRow:
    wake = find_wake(tx.state, command.event.wake_id)
    acquires = (
        command.event.attempt_id not in wake.attempts
        and wake.status in ALLOWED_FROM[WakeAttemptBegun]
        and (command.max_attempts is None or len(wake.attempts) < command.max_attempts)
    )
    return _change(tx, command, acquires)


def complete(tx: Transaction, command: c.CompleteWake) -> WakeRow:
    event = command.event
    is_new = find_wake(tx.state, event.wake_id).attempts.get(event.attempt_id) != event.outcome
    return _change(tx, command, is_new, command.error)


def exhaust(tx: Transaction, command: c.ExhaustWake) -> WakeRow:
    return _change(tx, command, find_wake(tx.state, command.event.wake_id).status != "exhausted")


def supersede(tx: Transaction, command: c.SupersedeWakes) -> int:
    return supersede_open_wakes(tx, command.reason, command.root_session_ids)


def supersede_open_wakes(
    tx: Transaction, reason: str, root_session_ids: Collection[str] | None = None
) -> int:
    wake_ids = [
        wake_id
        for wake_id, wake in tx.state.wakes.open.items()
        if root_session_ids is None or wake.claimed.root_session_id in root_session_ids
    ]
    for wake_id in wake_ids:
        tx.append(WakeSuperseded(wake_id, reason))
    return len(wake_ids)


def _change(
    tx: Transaction,
    command: c.ClaimWake | c.BeginWake | c.CompleteWake | c.ExhaustWake,
    is_new: bool,
    payload: bytes | None = None,
) -> WakeRow:
    if is_new:
        tx.append(command.event, payload)
    return wake_row(tx.state.graph_id, find_wake(tx.state, command.event.wake_id), is_new)
