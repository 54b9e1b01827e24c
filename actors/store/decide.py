"""The one table that says how each command becomes events, or a refusal."""

from collections.abc import Callable
from typing import Any, get_args

import msgspec

from ...eventlog import events as ev
from ..protocol import commands as c
from . import (
    budgets,
    cancelling,
    control,
    decisions,
    erasure,
    functions,
    messages,
    runs,
    turns,
    updates,
    wakes,
    winding_up,
)
from .transaction import Transaction

# By the type of an `Append`'s event. Any other is appended as it is.
_APPEND: dict[type, Callable[[Transaction, Any, bytes | None], None]] = {
    ev.Approved: decisions.approve,
    ev.Rejected: decisions.reject,
    ev.ReplayConfirmed: decisions.confirm_replay,
    ev.Retried: decisions.retry,
    ev.Answered: decisions.send,
    ev.GraphPaused: decisions.pause,
    ev.GraphWoken: decisions.unpause,
    ev.BudgetReleased: budgets.release,
    ev.CancelRequested: cancelling.request,
    ev.CancelRaised: cancelling.raise_in_step,
    ev.RuntimeEvent: runs.report,
    **dict.fromkeys((ev.AttemptRearmed, ev.AttemptSuspended, ev.PathChanged), runs.end_attempt),
    **dict.fromkeys(
        (ev.StepBegun3, ev.StepEnded3, ev.Spent, *get_args(ev.Choice)), runs.record_once
    ),
}


def _append(tx: Transaction, command: c.Append) -> None:
    event = command.event
    if command.delay is not None:
        event = msgspec.structs.replace(event, next_try=tx.time + command.delay)
    _APPEND.get(type(event), Transaction.append)(tx, event, command.payload)


DECIDE: dict[type, Callable[[Transaction, Any], object]] = {
    c.Append: _append,
    c.Update: updates.update,
    c.CommitUpdate: updates.update_for_any_agent,
    c.Resolve: decisions.resolve,
    c.Redo: decisions.redo,
    c.SetBudget: decisions.set_budget,
    c.Forget: erasure.forget,
    c.ForgetTopic: erasure.forget_topic,
    c.Label: functions.label,
    c.SetSharedBudget: budgets.set_shared,
    c.StartRun: functions.start,
    c.StartAgain: cancelling.again,
    c.Fork: functions.fork,
    c.Post: messages.post,
    c.Provision: control.provision,
    c.ClaimIntent: control.claim,
    c.BeginIntent: control.begin,
    c.CancelIntent: control.cancel,
    c.RearmIntent: control.rearm,
    c.CommitReports: control.commit_reports,
    c.ClaimWake: wakes.claim,
    c.BeginWake: wakes.begin,
    c.CompleteWake: wakes.complete,
    c.ExhaustWake: wakes.exhaust,
    c.SupersedeWakes: wakes.supersede,
    c.Start: runs.start,
    c.WindUp: winding_up.wind_up,
    c.BeginStep: runs.begin_step,
    c.OpenWait: runs.open_wait,
    c.Barrier: lambda tx, command: None,
    c.PassDeadlines: runs.pass_deadlines,
    c.OpenTurn: turns.open_turn,
    c.DeliverTurn: turns.deliver_turn,
}


def decide(tx: Transaction, command: c.Command[object]) -> object:
    """The command's result. What follows from its events comes with them."""
    result = DECIDE[type(command)](tx, command)
    if tx.receiving:
        messages.settle(tx)
    return result
