"""Whether an event may come next. The store asks before it commits, and `verify` asks again."""

from collections.abc import Callable
from typing import Any, get_args

from ....eventlog import events as ev
from .. import messages
from ..graph import Derived, GraphState
from . import claims, decisions, erasure, functions, journal, pending_schedule, runtime, wakes
from .refusals import inconsistent

_UPDATE_PARTS = (ev.WorkAdded, ev.WorkAdded2, ev.WorkStopped, ev.ScheduleUpdated)


def check(
    state: GraphState, event: ev.Event, time: float, is_held: Callable[[bytes], bool]
) -> None:
    """Raise a GraphError unless the event is admissible. `is_held` asks the log-wide holds."""
    if state.derived:
        if event != state.derived[0]:
            check_complete(state)
    elif (state.staged_work or state.staged_stops) and type(event) not in _UPDATE_PARTS:
        check_complete(state)
    elif type(event) is ev.IntentClaimed:
        claims.check_claim(state, event, is_held)
    elif type(event) is ev.BecameDue:
        journal.check_due(state, event, time)
    elif (rule := _RULES[type(event)]) is not None:
        rule(state, event)


def check_complete(state: GraphState) -> None:
    """Raise if the history stops in the middle of what is always committed together."""
    if state.derived:
        owed = state.derived[0]
        raise inconsistent(f"the {ev.tag_of(owed)} event of {owed.work_id!r} is missing")
    if state.mail and state.mail.to_return:
        raise inconsistent("a message that was given up is not put back")
    if state.staged_work or state.staged_stops:
        raise inconsistent("an update lacks its closing schedule_updated event")


def _not_derived(state: GraphState, event: Derived) -> None:
    raise inconsistent(f"nothing calls for the {ev.tag_of(event)} event of {event.work_id!r}")


_RULES: dict[type, Callable[[GraphState, Any], None] | None] = {
    # These three are judged with the event that closes their update.
    ev.WorkAdded: None,
    ev.WorkAdded2: None,
    ev.WorkStopped: None,
    ev.ScheduleUpdated: pending_schedule.check_update,
    ev.ContentAdded: None,
    ev.ContentErased: erasure.check_erased,
    ev.Copied: claims.check_copied,
    ev.Reopened: _not_derived,
    ev.ItemAdded: _not_derived,
    ev.ApprovalRequested: _not_derived,
    ev.OperatorProvisioned: claims.check_provision,
    ev.AttemptBegun: claims.check_begin,
    ev.AttemptRearmed: claims.check_rearm,
    ev.ClaimCancelled: claims.check_cancel,
    ev.ProvisionDeferred: claims.check_set_aside,
    ev.DispatchFailed: claims.check_set_aside,
    ev.RuntimeEvent: runtime.check_runtime_event,
    ev.Spent: runtime.check_spent,
    ev.StepBegun: journal.check_step_begun,
    ev.StepBegun3: journal.check_step_begun,
    ev.StepHeld: journal.check_step_begun,
    ev.StepEnded: journal.check_step_ended,
    ev.StepEnded3: journal.check_step_ended,
    ev.WaitOpened: journal.check_wait_opened,
    ev.WaitOpened3: journal.check_wait_opened,
    **dict.fromkeys(get_args(ev.Choice), journal.check_choice),
    ev.CancelRequested: journal.check_cancel_request,
    ev.CancelRaised: journal.check_cancel_raised,
    ev.SchemaAdded: journal.check_schema,
    ev.PathChanged: journal.check_path_change,
    ev.Retracted: journal.check_retraction,
    ev.AttemptSuspended: journal.check_suspension,
    ev.Answered: journal.check_answer,
    ev.Posted: messages.check_posted,
    ev.Taken: messages.check_taken,
    ev.Received: messages.check_received,
    ev.RunStarted: functions.check_started,
    ev.RunContinued: functions.check_continued,
    ev.Configured: functions.check_configured,
    ev.Inherited: functions.check_inherited,
    ev.Labelled: functions.check_labelled,
    ev.BudgetReleased: functions.check_released,
    ev.SharedBudgetSet: None,
    ev.BudgetHeld: None,
    ev.TickSkipped: None,
    ev.StepResolved: decisions.check_step_resolution,
    ev.Redone: decisions.check_redo,
    ev.BudgetSet: None,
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
