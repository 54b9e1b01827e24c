"""Single events in words."""

from typing import Any, Literal

import msgspec

from ...eventlog import events as ev
from ..content.timeline import by_name, kind_of
from ..state.graph import GraphState
from .answers import Loss
from .path_changes import both_sides
from .requests import Request
from .wording import amounts, joined, plural, some_names, utc

# The list that an auditor looks in for an entry, if it is in one.
Category = Literal["", "decisions", "failures", "turns"]

SETBACKS: dict[ev.RearmCause, str] = {
    "failed": "failed",
    "timeout": "timed out",
    "lost": "was lost with its process",
    "interrupted": "was interrupted",
    "undispatched": "was never dispatched",
    "outcome_unknown": "raised an error, and its outcome is unknown",
    "copied": "was held, since this log is a copy and the original may have gone further",
}
_DECISIONS: dict[type, str] = {
    ev.Approved: "Approved",
    ev.Rejected: "Rejected",
    ev.ReplayConfirmed: "Replay confirmed",
    ev.Retried: "Retried",
    ev.CancelRequested: "Cancellation requested",
    ev.Resolved: "Resolved",
    ev.GraphPaused: "Graph paused",
    ev.GraphWoken: "Graph woken",
}
# By kind: the title and the remark, which may name the event's fields, and the category.
_PLAIN: dict[str, tuple[str, str, Category]] = {
    "intent_claimed": ("Claimed", "run {0.run_id}", ""),
    "claim_cancelled": ("Run cancelled", "{0.reason}", ""),
    "provision_deferred": ("The host had no operator", "", ""),
    "dispatch_failed": ("Could not be dispatched", "", "failures"),
    "approval_requested": ("Approval requested", "", ""),
    "reopened": ("Reopened", "what it read has changed, so it runs again", ""),
    "gave_up": ("Gave up {0.name}", "", ""),
    "failure_stands": ("The failure of {0.name} stands", "", ""),
    "cancel_raised": ("{0.name} raised Cancelled", "the steps after it clean up", ""),
    "patched": ("Patch {0.name}", "", ""),
    "answer_set_aside": ("Answer to {0.name} set aside", "", "failures"),
    "path_changed": ("Path changed in attempt {0.attempt}", "", "failures"),
    "run_continued": ("Started afresh", "the run goes on in graph {0.next_graph}", ""),
    "inherited": ("Copied {0.name}", "from the run that this is a fork of", ""),
    "received": ("Received a message", "for {0.name}", ""),
    "budget_released": ("No longer held by a shared budget", "", ""),
    "wake_exhausted": ("Supervisor gave up", "{0.reason}", "failures"),
    "wake_superseded": ("Supervisor's wake-up dropped", "{0.reason}", "turns"),
}
_WAITS: dict[ev.WaitKind, str] = {
    "answer": "Question",
    "sleep": "Sleep",
    "call": "Call",
    "message": "Receive",
}
_MEANINGS = {
    "gave_up": "the agent cancelled it, so it never runs again, and no result of it is used",
    "failure_stands": "the agent went on from it, so no retry runs it again",
    "answer_set_aside": "it does not fit, so a person is asked again",
    "retracted": "these partial emits no longer count",
}
_TURN_ENDS: dict[ev.WakeOutcome, str] = {
    "delivered": "ended",
    "retryable_failed": "failed",
    "superseded": "was superseded",
    "waiting_permission": "waits for permission",
}


class HistoryEntry(msgspec.Struct, frozen=True):
    """One thing that happened, to a work item or, with no `work_id`, to the graph."""

    position: int
    time: float
    kind: str
    work_id: str | None
    title: str
    by: str | None = None
    remark: str = ""
    category: Category = ""

    @property
    def note(self) -> str:
        """All that follows the title."""
        return joined(self.by and f"by {self.by}", self.remark)


def attempt_outcome(event: ev.Event) -> str | None:
    """How the event ends an attempt at its work, if it does."""
    if isinstance(event, ev.AttemptRearmed):
        return event.cause
    if isinstance(event, ev.AttemptSuspended):
        return "waiting"
    if isinstance(event, ev.PathChanged):
        return "path_changed"
    is_terminal = isinstance(event, ev.RuntimeEvent) and event.facet in ev.TERMINALS
    return kind_of(event) if is_terminal else None


def describe_finish(request: Request, finish: ev.Finished) -> HistoryEntry:
    results = bool(finish.result_ids) and plural(len(finish.result_ids), "result")
    remark = joined(finish.reason or request.reason, results)
    position, time, by = request.position, request.time, request.asker
    return HistoryEntry(position, time, "finished", None, "Graph finished", by, remark, "decisions")


def describe_decision(event: ev.Event, position: int, time: float) -> HistoryEntry | None:
    """None unless the event is something that a person did."""
    remark = ""
    match event:
        case ev.Decision() | ev.GraphPaused() | ev.GraphWoken():
            title = _DECISIONS[type(event)]
        case ev.Answered() if type(event) is ev.Answered:
            title = f"Answered {event.name}"
        case ev.StepResolved():
            title = f"Resolved step {event.name}" + " as failed" * event.failed
        case ev.BudgetSet():
            title, remark = "Budget set", amounts(by_name(event.limits)) or "no limits"
        case ev.RunStarted(forked_from=str(original)):
            title, remark = "Forked", f"from {original}"
        case ev.Posted(by=str()):
            title, remark = "Message posted", joined(event.topic and f"on topic {event.topic}")
        case ev.SharedBudgetSet():
            title = "Shared budget set" + f" per {event.per}" * bool(event.per)
            remark = amounts(by_name(event.limits)) or "no limits"
        case ev.ContentErased():
            title = "Content erased" if event.work_id else "Graph's content erased"
            remark = f"of {plural(len(event.positions), 'event')}"
        case _:
            return None
    kind, work_id = kind_of(event), getattr(event, "work_id", None)
    remark = joined(remark, event.reason)
    return HistoryEntry(position, time, kind, work_id, title, event.by, remark, "decisions")


def describe_loss(state: GraphState, loss: Loss) -> HistoryEntry:
    names = some_names([answer.name for answer in loss.answers])
    senders = some_names(list(dict.fromkeys(answer.by for answer in loss.answers if answer.by)))
    title = f"{'Answer' if len(loss.answers) == 1 else 'Answers'} to {names}"
    if loss.fate == "dropped":
        title, why = f"{title} dropped", "the work runs again, and asks anew for what it needs"
    else:
        title, why = f"{title} never taken", "the work ended first"
    kind, remark = f"answer_{loss.fate}", joined(senders and f"sent by {senders}", why)
    return HistoryEntry(
        state.position, state.time, kind, loss.work_id, title, None, remark, "decisions"
    )


def meaning_of(kind: str, facts: dict[str, Any]) -> str:
    """What an event of a run's history means, where its kind and its facts do not say so."""
    match kind, facts:
        case "path_changed", _:
            return both_sides(facts["change"], facts["recorded"], facts["wanted"])
        case "step_begun", {"confirm": False}:
            return "it was cut short"
        case "step_ended", {"next_try": float(time)}:
            return f"it is tried again at {utc(time)}"
        case "step_ended", {"stands": True}:
            return "it returned what cannot be stored, so no retry runs it again"
        case "step_ended", {"outcome_unknown": True}:
            return "its outcome is unknown, since the error may have followed its effect"
        case "patched", _:
            return f"run.patched is true from its call {facts['from_call']} on"
        case _:
            return _MEANINGS.get(kind, "")


def describe_event(
    state: GraphState, event: ev.Event, turns: dict[str, int]
) -> HistoryEntry | None:
    """None for an event that tells a reader nothing of its own."""

    def entry(title: str, remark: str = "", category: Category = "") -> HistoryEntry:
        work_id: str | None = getattr(event, "work_id", None)
        kind = kind_of(event)
        return HistoryEntry(
            state.position, state.time, kind, work_id, title, None, remark, category
        )

    def meaning() -> str:
        return meaning_of(kind_of(event), msgspec.structs.asdict(event))

    if (plain := _PLAIN.get(kind_of(event))) is not None:
        return entry(plain[0].format(event), plain[1].format(event) or meaning(), plain[2])
    match event:
        case ev.RunStarted(forked_from=None):
            return entry(f"Run {event.run} started", f"turn {event.turns + 1}" * bool(event.turns))
        case ev.Posted() if event.by is None:
            title = "Message put back" if event.returned_from else "Message posted"
            return entry(title, joined(event.topic and f"on topic {event.topic}"))
        case ev.BudgetHeld():
            until = event.until is not None and f"until {utc(event.until)}"
            return entry("Held by a shared budget", joined(until), "decisions")
        case ev.TickSkipped():
            return entry(
                f"Tick of {utc(event.tick)} skipped",
                "the last run was unfinished, or the schedule is new",
            )
        case ev.AttemptBegun():
            version = joined(event.version and f"host version {event.version}")
            return entry(f"Attempt {event.attempt} began", version)
        case ev.AttemptRearmed():
            delay = joined(event.delay > 0 and f"retry after {event.delay:.3g} s")
            return entry(f"Attempt {event.attempt} {SETBACKS[event.cause]}", delay, "failures")
        case ev.RuntimeEvent(facet="failed"):
            return entry("Failed", f"in attempt {event.attempt}", "failures")
        case ev.RuntimeEvent():
            return entry(event.facet.capitalize(), joined(event.key and f"key {event.key}"))
        case ev.AttemptSuspended():
            return entry(f"Attempt {event.attempt} ended to wait", f"for {some_names(event.names)}")
        case ev.Copied():
            which = some_names(event.work_ids) or "unfinished work"
            remark = f"{which} may have gone further in the original"
            return entry("The log is a copy", remark, "decisions")
        case ev.StepHeld():
            return entry(f"Step {event.name} was held", "the original log may have run it")
        case ev.StepBegun():
            return entry(f"Step {event.name} began", meaning())
        case ev.StepEnded():
            is_late = event.name in state.journals[event.work_id].given_up
            remark = joined(
                bool(event.spent) and f"spent {amounts(by_name(event.spent))}",
                is_late and "it came after it was given up: kept, but not used",
                meaning(),
            )
            if event.failed:
                return entry(f"Step {event.name} failed", remark, "failures")
            return entry(f"Step {event.name}", remark)
        case ev.Retracted():
            return entry(f"Retracted {plural(len(event.positions), 'partial emit')}", meaning())
        case ev.ReplayConfirmed() if _has_accepted_path(state, event.work_id):
            confirmed = describe_decision(event, state.position, state.time)
            return confirmed and msgspec.structs.replace(confirmed, title="New path accepted")
        case ev.Spent():
            return entry("Spent", amounts(by_name(event.amounts)))
        case ev.WaitOpened():
            until = event.deadline is not None and f"until {utc(event.deadline)}"
            return entry(f"{_WAITS[event.kind]} {event.name}", joined(until))
        case ev.BecameDue(name=None):
            return entry("Became due")
        case ev.BecameDue(name=str(name)):
            journal = state.journals[event.work_id]
            if name in journal.begun:
                return entry(f"Step {name} is due for try {journal.begun[name].tries + 1}")
            if journal.entries[name].outcome == "timed_out":
                if journal.entries[name].kind == "message":
                    return entry(f"No message came for {name}")
                return entry(f"Question {name} timed out", "nobody answered", "failures")
            return entry(f"Sleep {name} ended")
        case ev.WakeAttemptBegun():
            reason = state.wakes.by_id[event.wake_id].claimed.reason
            title = f"Supervisor's turn {turns[event.attempt_id]} began"
            return entry(title, f"woken: {reason}", "turns")
        case ev.WakeAttemptCompleted():
            title = f"Supervisor's turn {turns[event.attempt_id]} {_TURN_ENDS[event.outcome]}"
            return entry(title, "", "failures" if event.outcome == "retryable_failed" else "turns")
        case _:
            return describe_decision(event, state.position, state.time)


def _has_accepted_path(state: GraphState, work_id: str) -> bool:
    """In a copy of a log, work may also be confirmed between attempts, or before any."""
    claim, journal = state.nodes[work_id].claim, state.journals.get(work_id)
    return bool(claim and claim.stage == "rearmed" and journal and journal.path_change)
