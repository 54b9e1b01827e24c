"""Whether an event may come next. The store asks before it commits, and `verify` asks again."""

from collections.abc import Callable
from typing import Any, get_args

from ....eventlog import events as ev
from ..ledger import Ledger
from . import claims, decisions, runtime, updates, wakes
from .draft import inconsistent

_UPDATE_PARTS = (ev.WorkAdded, ev.WorkStopped, ev.ScheduleUpdated)


def check(ledger: Ledger, event: ev.Event, is_held: Callable[[bytes], bool]) -> None:
    """Raise a GraphError unless the event is admissible. `is_held` asks the log-wide holds."""
    if ledger.owed:
        if event != ledger.owed[0]:
            check_complete(ledger)
    elif (ledger.staged_work or ledger.staged_stops) and type(event) not in _UPDATE_PARTS:
        check_complete(ledger)
    elif type(event) is ev.IntentClaimed:
        claims.check_claim(ledger, event, is_held)
    elif (rule := _RULES[type(event)]) is not None:
        rule(ledger, event)


def check_complete(ledger: Ledger) -> None:
    """Raise if the history stops in the middle of what is always committed together."""
    if ledger.owed:
        owed = ledger.owed[0]
        raise inconsistent(f"the {ev.tag_of(owed)} event of {owed.work_id!r} is missing")
    if ledger.staged_work or ledger.staged_stops:
        raise inconsistent("an update lacks its closing schedule_updated event")


def _not_owed(ledger: Ledger, event: ev.ItemAdded | ev.ApprovalRequested) -> None:
    raise inconsistent(f"nothing calls for the {ev.tag_of(event)} event of {event.work_id!r}")


_RULES: dict[type, Callable[[Ledger, Any], None] | None] = {
    # These two are judged with the event that closes their update.
    ev.WorkAdded: None,
    ev.WorkStopped: None,
    ev.ScheduleUpdated: updates.check_update,
    ev.ItemAdded: _not_owed,
    ev.ApprovalRequested: _not_owed,
    ev.OperatorProvisioned: claims.check_provision,
    ev.AttemptBegun: claims.check_begin,
    ev.AttemptRearmed: claims.check_rearm,
    ev.ClaimCancelled: claims.check_cancel,
    ev.ProvisionDeferred: claims.check_set_aside,
    ev.DispatchFailed: claims.check_set_aside,
    ev.RuntimeEvent: runtime.check_runtime_event,
    ev.Approved: decisions.check_approval,
    ev.Rejected: decisions.check_approval,
    ev.ReplayConfirmed: decisions.check_confirmation,
    ev.Resolved: decisions.check_resolution,
    ev.Retried: decisions.check_retry,
    ev.GraphPaused: decisions.check_pause,
    ev.GraphWoken: None,
    ev.LimitReached: None,
    **dict.fromkeys(get_args(ev.WakeEvent), wakes.check_wake_event),
}
