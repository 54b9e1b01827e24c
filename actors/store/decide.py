"""The one table that says how each command becomes events, or a refusal."""

from collections.abc import Callable
from typing import Any

from ..protocol import commands as c
from . import control, decisions, erasure, runs, turns, updates, wakes, winding_up
from .transaction import Transaction

DECIDE: dict[type, Callable[[Transaction, Any], object]] = {
    c.Update: updates.update,
    c.CommitUpdate: updates.update_for_any_agent,
    c.Approve: decisions.approve,
    c.Reject: decisions.reject,
    c.ConfirmReplay: decisions.confirm_replay,
    c.Resolve: decisions.resolve,
    c.RetryWork: decisions.retry,
    c.Redo: decisions.redo,
    c.Send: decisions.send,
    c.SetBudget: decisions.set_budget,
    c.Pause: decisions.pause,
    c.Unpause: decisions.unpause,
    c.Forget: erasure.forget,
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
    c.Append: runs.append,
    c.Start: runs.start,
    c.RecordOnce: runs.record_once,
    c.EndAttempt: runs.end_attempt,
    c.WindUp: winding_up.wind_up,
    c.BeginStep: runs.begin_step,
    c.OpenWait: runs.open_wait,
    c.OpenCall: runs.open_call,
    c.Barrier: lambda tx, command: None,
    c.PassDeadlines: runs.pass_deadlines,
    c.OpenTurn: turns.open_turn,
    c.DeliverTurn: turns.deliver_turn,
}
