"""Where one item stands, in words, and the commands that would move it on."""

from collections.abc import Iterator
from typing import Any

import msgspec

from ...eventlog.errors import Removal
from ..content.erased import erased_note, unless_erased
from ..content.failures import ReadPayload
from ..content.values import value_of
from ..content.work import look_up_error, open_questions, question_of, usage_of
from ..state.apply_runs import open_steps
from ..state.copies import may_have_gone_on
from ..state.deferrals import Deferred, WorkProgress
from ..state.graph import GraphState
from ..state.nodes import Journal, Node, Wait
from ..state.phases import DROPPED, SLEEPING, STOPPING, State
from .commands import Advice, shell_command
from .entries import SETBACKS
from .journal_notes import between_tries, notes_on
from .path_changes import START_OVER, PathDifference, both_sides, changed_path, ways_out
from .wording import some_names, utc

# The deferred reasons that only a person can clear, if only by rolling code back.
NEEDS_A_PERSON = (
    "approval_required",
    "answer_required",
    "replay_confirm_required",
    "budget_exhausted",
    "path_changed",
)

_DEFERRALS = {
    "input_not_committed": "waits for {names}",
    "upstream_failed": "{names} failed or was stopped; retry or replace that",
    "activation_limit": "the last drive reached max_new_activations; waits for the next wake-up",
    "graph_closed": "the graph was finished first, so this will not run",
    "operator_provision_unavailable": "the host had no operator for agent {agent}",
    "approval_required": "waits for graph.approve or graph.reject",
    "replay_confirm_required": (
        "{unknown} has an unknown outcome{after_error}; "
        "waits for graph.confirm_replay or graph.resolve"
    ),
    "answer_required": "waits for graph.send to answer {names}{until}",
    "not_due": "{sleeps}{until}",
    "children_running": "waits for {children}",
    "budget_exhausted": "the graph's limit on {exhausted} is reached; waits for graph.set_budget",
    "message_awaited": "waits for a message{topics}{until}",
}
_NO_JOURNAL = Journal()
_COPIED = (
    "this log is a copy, and the work may have gone further in the original; "
    "confirm only if nothing more happened there"
)
_NOT_STARTED = (
    "waits for a host to drive the graph and start it; "
    "the log does not know a host's limits on concurrency and rate"
)


class OpenQuestion(msgspec.Struct, frozen=True):
    """An open `run.wait`. Only an earlier position can have its `ask` erased.

    `schema` is the JSON Schema of its `type=`, and `rejected` says why its last answer did not fit.
    """

    name: str
    ask: Any
    position: int
    since: float
    deadline: float | None
    erased: Removal | None
    schema: dict[str, Any] | None
    rejected: str | None


class WorkStatus(msgspec.Struct, frozen=True):
    """`detail` says in words why the work waits, or how it ended.

    `commands` are those with which a person can answer it, and `advice` says of some when to choose
    them. `notes` tell what in its history decides later attempts. `usage` covers its items and
    children.
    """

    work_id: str
    agent: str
    state: State
    run_id: str | None
    attempts: int
    deferred: Deferred | None
    retry_at: float | None
    open_since: float | None
    error: str | None
    detail: str
    parent: str | None
    not_before: float | None
    priority: int
    usage: dict[str, float]
    questions: list[OpenQuestion]
    commands: list[str]
    advice: dict[str, str]
    notes: list[str]
    path_change: PathDifference | None


def work_status(state: GraphState, row: WorkProgress, read: ReadPayload, log: str) -> WorkStatus:
    """`log` stands for the log in the commands."""
    node = state.nodes[row.work_id]
    failure = look_up_error(state, node, read)()
    error = None if failure is None else str(failure)  # A subclass of str cannot be encoded.
    questions, change = open_questions(state, node), changed_path(state, node, read)
    sends = [Advice("send", (row.work_id, wait.name, "VALUE")) for wait in questions]
    commands = {
        shell_command(verb, log, state.graph_id, *arguments, options=options): when
        for verb, arguments, options, when in (*sends, *_advice(state, row, change))
    }
    explained = row.deferred.waiting_for if node.phase == SLEEPING and row.deferred else ()
    return WorkStatus(
        row.work_id,
        node.spec.agent,
        row.state,
        row.run_id,
        row.attempts,
        row.deferred,
        row.retry_at,
        node.claim.begun_time if node.claim and node.claim.open else None,
        error,
        _detail(state, node, row, error, read),
        node.spec.parent if node.item is None else None,
        node.spec.not_before,
        node.spec.priority,
        usage_of(state, row.work_id),
        [_question(wait, read) for wait in questions],
        list(commands),
        {command: when for command, when in commands.items() if when},
        list(notes_on(node, _journal(state, row.work_id), explained)),
        change,
    )


def needs_a_person(row: WorkProgress) -> bool:
    return row.deferred is not None and row.deferred.reason in NEEDS_A_PERSON


def exhausted_limits(state: GraphState) -> tuple[str, ...]:
    return tuple(name for name, limit in state.budget.items() if state.usage.get(name, 0) >= limit)


def _waits(state: GraphState, row: WorkProgress) -> list[Wait]:
    """The questions, sleeps or receives that defer the work."""
    reasons = "answer_required", "not_due", "message_awaited"
    if row.deferred is None or row.deferred.reason not in reasons:
        return []
    return [state.journals[row.work_id].open_waits[name] for name in row.deferred.waiting_for]


def _question(wait: Wait, read: ReadPayload) -> OpenQuestion:
    found, erased = unless_erased(lambda: question_of(wait, read))
    ask, schema, rejected = (found.ask, found.schema, found.rejected) if found else [None] * 3
    name, position, since, deadline = wait.name, wait.position, wait.since, wait.deadline
    return OpenQuestion(name, ask, position, since, deadline, erased, schema, rejected)


def _advice(
    state: GraphState, row: WorkProgress, change: PathDifference | None
) -> Iterator[Advice]:
    work_id, reason = row.work_id, row.deferred and row.deferred.reason
    if change is not None:
        yield from ways_out(change, work_id)
    elif reason == "approval_required":
        yield from (Advice("approve", (work_id,)), Advice("reject", (work_id,)))
    elif reason == "replay_confirm_required":
        yield Advice("confirm", (work_id,), when="If it had no effect, or may be repeated")
        for step in [{"--step": name} for name in open_steps(state, work_id)] or [None]:
            when = "Or record its result, or give --error TEXT in place of VALUE"
            yield Advice("resolve", (work_id, "VALUE"), step, when)
    elif reason == "budget_exhausted" and exhausted_limits(state):
        yield Advice("budget", tuple(f"{name}=LIMIT" for name in exhausted_limits(state)))
    elif row.state == "failed" and not state.closed and _journal(state, work_id).standing:
        when = "If its error is not a failure that stands, try again with its steps kept"
        yield Advice("retry", (work_id,), when=when)
        yield Advice("redo", (work_id,), when=START_OVER)


def _journal(state: GraphState, work_id: str) -> Journal:
    return state.journals.get(work_id, _NO_JOURNAL)


def _detail(
    state: GraphState, node: Node, row: WorkProgress, error: str | None, read: ReadPayload
) -> str:
    claim = node.claim
    if row.deferred is not None:
        return f"{row.deferred.reason}: {_why_deferred(state, node, row, row.deferred, error)}"
    if row.state == "pending":
        return _why_not_begun(state, node, row, error)
    if row.state == "failed":
        return error or ""
    if row.state == "skipped":
        return _why_skipped(node, read)
    if row.state == "completed":  # Attempts that only ended to wait are no news.
        return (
            f"after {row.attempts} attempts"
            if row.attempts > 1 and claim and claim.last_rearm
            else ""
        )
    if row.state == "running":
        if claim is None:
            return "some of its items are running"
        journal = state.journals.get(node.work_id)
        last = f", past {next(reversed(journal.entries))}" if journal and journal.entries else ""
        return (
            f"attempt {claim.attempt} open since {utc(claim.begun_time)}{last}: "
            "still running, or cut short if its host is gone"
        )
    if node.phase == DROPPED:
        return (
            "its source no longer gives its key" if node.item else "its parent no longer calls it"
        )
    if node.status == "requested" and _journal(state, node.work_id).cancel:
        return "was cancelled"
    replacement = state.replaced_by.get(node.work_id)
    ended = "was stopped" if replacement is None else f"replaced by {replacement}"
    if node.phase == STOPPING and claim is not None and claim.open:
        return f"{ended}; attempt {claim.attempt} is still open"
    return ended


def _why_deferred(
    state: GraphState, node: Node, row: WorkProgress, deferred: Deferred, error: str | None
) -> str:
    journal, waits = _journal(state, node.work_id), _waits(state, row)
    if deferred.reason == "path_changed" and journal.path_change is not None:
        event = journal.path_change[0]
        return both_sides(event.change, event.recorded, event.wanted)
    if deferred.reason == "budget_exhausted" and state.held and not exhausted_limits(state):
        until = "" if state.held.until is None else f", or until {utc(state.held.until)}"
        return f"a budget on its labels is spent; waits for system.set_budget{until}"
    delays = [between_tries(journal, wait) for wait in waits if wait.name in journal.begun]
    waits = [wait for wait in waits if wait.name not in journal.begun]
    if delays and not waits:
        return "; ".join(delays)
    names = some_names([wait.name for wait in waits] or deferred.waiting_for)
    steps, last_rearm = list(journal.open_steps), node.claim and node.claim.last_rearm
    has_raised = any(name in journal.retriable for name in steps) or (
        last_rearm is not None and last_rearm.event.cause == "outcome_unknown"
    )
    topics = [wait.topic for wait in waits if wait.topic is not None]
    deadlines = [wait.deadline for wait in waits if wait.deadline is not None]
    due = min(deadlines, default=None if node.claim else node.spec.not_before)
    words = _DEFERRALS[deferred.reason].format(
        names=names or "an input",
        children=names or "its children",
        agent=node.spec.agent,
        topics=f" on {some_names(topics)}" if topics else "",
        unknown=f"step {some_names(steps)}" if steps else f"attempt {row.attempts}",
        after_error=f", since its error may have followed its effect ({error})" * has_raised,
        sleeps=f"sleeps in {names}" if names else "may not start",
        until="" if due is None else f" until {utc(due)}",
        exhausted=" and ".join(exhausted_limits(state)),
    )
    if deferred.reason == "replay_confirm_required" and may_have_gone_on(state, node):
        return f"{words}; {_COPIED}"
    if node.staleness == "recheck" and deferred.reason == "input_not_committed":
        return f"{words}; it runs again only if what it read comes out different"
    return "; ".join([words, *delays])


def _why_skipped(node: Node, read: ReadPayload) -> str:
    terminal = node.terminal
    if terminal is None:
        return "its source was skipped" if node.is_group else "all its inputs were skipped"
    reason, erased = unless_erased(lambda: value_of(terminal, read))
    return f"its reason was {erased_note(erased)}" if erased else str(reason or "")


def _why_not_begun(state: GraphState, node: Node, row: WorkProgress, error: str | None) -> str:
    """Work that nothing defers."""
    operator = state.operators.get(node.operator_owner)
    occupant = state.busy.get(operator.operator_id) if operator else None
    waits: list[str] = []
    if row.retry_at is not None:
        waits.append(f"retry due at {utc(row.retry_at)}")
    if state.paused:
        waits.append("the graph is paused; waits for graph.wake")
    elif occupant is not None:
        waits.append(f"waits for its operator, which is running {occupant}")
    if node.work_id in state.dispatch_errors:
        waits.append(f"could not be dispatched, and waits for the next wake-up ({error})")
    elif not waits:
        waits.append(_NOT_STARTED)
    if node.claim is not None and node.claim.last_rearm is not None:
        setback = f"attempt {row.attempts} {SETBACKS[node.claim.last_rearm.event.cause]}"
        waits.append(f"{setback} ({error})" if error else setback)
    if node.spec.priority:
        waits.append(f"priority {node.spec.priority}")
    return "runnable: " + "; ".join(waits)
