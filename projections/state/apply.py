"""What each event does to a graph's state. Applying never refuses: the checks did that."""

from collections.abc import Callable, Iterable
from typing import Any

from ...eventlog import events as ev
from ...eventlog.frames import Frame
from . import apply_functions as functions
from . import apply_history as history
from . import apply_runs as runs
from . import apply_schedule as schedule
from . import copies, messages
from .dependencies import refresh
from .graph import GraphState


def apply_frames(state: GraphState, frames: Iterable[Frame]) -> None:
    for frame in frames:
        state.time = frame.time
        position = frame.position
        for event in frame.events:
            _APPLY[type(event)](state, event, position)
            state.position = position
            position += 1


def apply_event(state: GraphState, event: ev.Event, position: int, time: float) -> None:
    state.time = time
    _APPLY[type(event)](state, event, position)
    state.position = position


def _provision_deferred(state: GraphState, event: ev.ProvisionDeferred, position: int) -> None:
    state.unavailable.add(event.work_id)
    state.dispatch_errors.pop(event.work_id, None)
    refresh(state, [state.nodes[event.work_id]])


def _dispatch_failed(state: GraphState, event: ev.DispatchFailed, position: int) -> None:
    state.unavailable.discard(event.work_id)
    state.dispatch_errors[event.work_id] = (position, event.payload)
    refresh(state, [state.nodes[event.work_id]])


def _limit_reached(state: GraphState, event: ev.LimitReached, position: int) -> None:
    state.limited = True


def _approval_requested(state: GraphState, event: ev.ApprovalRequested, position: int) -> None:
    state.derived.popleft()


def _approved(state: GraphState, event: ev.Approved, position: int) -> None:
    state.approvals[event.work_id] = True
    refresh(state, [state.nodes[event.work_id]])


def _rejected(state: GraphState, event: ev.Rejected, position: int) -> None:
    del state.approvals[event.work_id]


def _graph_paused(state: GraphState, event: ev.GraphPaused, position: int) -> None:
    state.paused = True


def _graph_woken(state: GraphState, event: ev.GraphWoken, position: int) -> None:
    state.paused = state.wakes.exhausted = False
    state.wakes.turns = 0


def _running_anew(state: GraphState, event: ev.Retried | ev.Redone, position: int) -> None:
    if isinstance(event, ev.Retried):
        schedule.retried(state, event, position)
    else:
        schedule.redone(state, event, position)
    runs.judge_budget(state)  # Its cancellation counts again, or is gone.


def _content_erased(state: GraphState, event: ev.ContentErased, position: int) -> None:
    state.erased.update(event.positions)
    if state.labels_at[0] in state.erased:
        state.labels = ()
    if state.mail is not None:
        messages.drop_erased(state, state.mail)
    state.wakes.pass_over(position, state.position)


def _wake_event(state: GraphState, event: ev.WakeEvent, position: int) -> None:
    state.wakes.apply(event, position, state.position)


_APPLY: dict[type, Callable[[GraphState, Any, int], None]] = {
    ev.WorkAdded: schedule.work_added,
    ev.WorkAdded2: schedule.work_added,
    ev.WorkStopped: schedule.work_stopped,
    ev.ContentAdded: schedule.content_added,
    ev.ScheduleUpdated: schedule.schedule_updated,
    ev.ItemAdded: schedule.item_added,
    ev.Retried: _running_anew,
    ev.Redone: _running_anew,
    ev.Reopened: schedule.reopened,
    ev.OperatorProvisioned: runs.operator_provisioned,
    ev.IntentClaimed: runs.intent_claimed,
    ev.AttemptBegun: runs.attempt_begun,
    ev.AttemptRearmed: runs.attempt_rearmed,
    ev.AttemptSuspended: runs.attempt_suspended,
    ev.RuntimeEvent: runs.runtime_event,
    ev.ClaimCancelled: runs.claim_cancelled,
    ev.ReplayConfirmed: runs.replay_confirmed,
    ev.Resolved: runs.resolved,
    ev.PathChanged: runs.path_changed,
    ev.Retracted: runs.retracted,
    ev.StepBegun: history.step_begun,
    ev.StepBegun3: history.step_begun,
    ev.StepHeld: history.step_begun,
    ev.StepEnded: history.step_ended,
    ev.StepEnded3: history.step_ended,
    ev.StepResolved: history.step_resolved,
    ev.WaitOpened: history.wait_opened,
    ev.WaitOpened3: history.wait_opened,
    ev.SchemaAdded: history.schema_added,
    ev.Answered: history.answered,
    ev.Received: history.received,
    ev.Posted: messages.posted,
    ev.Taken: messages.taken,
    ev.RunStarted: functions.run_started,
    ev.RunContinued: functions.run_continued,
    ev.Configured: functions.configured,
    ev.Inherited: functions.inherited,
    ev.Labelled: functions.labelled,
    ev.SharedBudgetSet: functions.shared_budget_set,
    ev.BudgetHeld: functions.budget_held,
    ev.BudgetReleased: functions.budget_released,
    ev.TickSkipped: functions.tick_skipped,
    ev.BecameDue: history.became_due,
    ev.CancelRequested: history.cancel_requested,
    ev.CancelRaised: history.cancel_raised,
    ev.GaveUp: history.gave_up,
    ev.FailureStands: history.failure_stands,
    ev.Patched: history.patched,
    ev.AnswerSetAside: history.answer_set_aside,
    ev.Spent: runs.spent,
    ev.BudgetSet: runs.budget_set,
    ev.ProvisionDeferred: _provision_deferred,
    ev.DispatchFailed: _dispatch_failed,
    ev.LimitReached: _limit_reached,
    ev.ApprovalRequested: _approval_requested,
    ev.Approved: _approved,
    ev.Rejected: _rejected,
    ev.GraphPaused: _graph_paused,
    ev.GraphWoken: _graph_woken,
    ev.ContentErased: _content_erased,
    ev.Copied: copies.copied,
    ev.WakeClaimed: _wake_event,
    ev.WakeAttemptBegun: _wake_event,
    ev.WakeAttemptCompleted: _wake_event,
    ev.WakeExhausted: _wake_event,
    ev.WakeSuperseded: _wake_event,
}
