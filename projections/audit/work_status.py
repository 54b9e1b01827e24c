"""Where one item stands, in words, and the commands that would move it on."""

from typing import Any

import msgspec

from ...eventlog.errors import Removal
from ...eventlog.payloads import decode_value
from ..content.erased import erased_note, unless_erased
from ..content.failures import ReadPayload
from ..content.values import value_of
from ..content.work import look_up_error, usage_of
from ..state.apply_runs import open_steps
from ..state.explain import Deferred, WorkProgress
from ..state.graph import GraphState
from ..state.nodes import Node, Wait
from ..state.phases import DROPPED, STOPPING, State
from .commands import shell_command
from .entries import SETBACKS
from .wording import some_names, utc

# The deferred reasons that only a person can clear.
NEEDS_A_PERSON = (
    "approval_required",
    "answer_required",
    "replay_confirm_required",
    "budget_exhausted",
)

_DEFERRALS = {
    "input_not_committed": "waits for {names}",
    "upstream_failed": "{names} failed or was stopped; retry or replace that",
    "activation_limit": "the last drive reached max_new_activations; waits for the next wake-up",
    "graph_closed": "the graph was finished first, so this will not run",
    "operator_provision_unavailable": "the host had no operator for agent {agent}",
    "approval_required": "waits for graph.approve or graph.reject",
    "replay_confirm_required": (
        "{unknown} has an unknown outcome; waits for graph.confirm_replay or graph.resolve"
    ),
    "answer_required": "waits for graph.send to answer {names}{until}",
    "not_due": "{sleeps}{until}",
    "path_changed": "its agent no longer reaches {names}",
    "children_running": "waits for {children}",
    "budget_exhausted": "the graph's limit on {exhausted} is reached; waits for graph.set_budget",
}
_NOT_STARTED = (
    "waits for a host to drive the graph and start it; "
    "the log does not know a host's limits on concurrency and rate"
)


class OpenQuestion(msgspec.Struct, frozen=True):
    """A `run.wait` that holds its work up. Only an earlier position can have its `ask` erased."""

    name: str
    ask: Any
    position: int
    since: float
    deadline: float | None
    erased: Removal | None


class WorkStatus(msgspec.Struct, frozen=True):
    """`detail` says in words why the work waits, or how it ended.

    `commands` are those with which a person can answer it. `usage` covers its items and children.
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


def work_status(state: GraphState, row: WorkProgress, read: ReadPayload, log: str) -> WorkStatus:
    """`log` stands for the log in the commands."""
    node = state.nodes[row.work_id]
    failure = look_up_error(state, node, read)()
    error = None if failure is None else str(failure)  # A subclass of str cannot be encoded.
    asks = row.deferred is not None and row.deferred.reason == "answer_required"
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
        [_question(wait, read) for wait in _waits(state, row)] if asks else [],
        _commands(state, row, log),
    )


def needs_a_person(row: WorkProgress) -> bool:
    return row.deferred is not None and row.deferred.reason in NEEDS_A_PERSON


def exhausted_limits(state: GraphState) -> tuple[str, ...]:
    return tuple(name for name, limit in state.budget.items() if state.usage.get(name, 0) >= limit)


def _waits(state: GraphState, row: WorkProgress) -> list[Wait]:
    """The questions or the sleeps that defer the work."""
    if row.deferred is None or row.deferred.reason not in ("answer_required", "not_due"):
        return []
    return [state.journals[row.work_id].open_waits[name] for name in row.deferred.waiting_for]


def _question(wait: Wait, read: ReadPayload) -> OpenQuestion:
    ask, erased = unless_erased(lambda: decode_value(read(wait.position, wait.digest)))
    return OpenQuestion(wait.name, ask, wait.position, wait.since, wait.deadline, erased)


def _commands(state: GraphState, row: WorkProgress, log: str) -> list[str]:
    def command(verb: str, *arguments: str, options: dict[str, str] | None = None) -> str:
        return shell_command(verb, log, state.graph_id, *arguments, options=options)

    work_id = row.work_id
    match row.deferred:
        case Deferred("approval_required"):
            return [command("approve", work_id), command("reject", work_id)]
        case Deferred("answer_required", names):
            return [command("send", work_id, name, "VALUE") for name in names]
        case Deferred("replay_confirm_required"):
            steps = [{"--step": name} for name in open_steps(state, work_id)] or [None]
            resolves = [command("resolve", work_id, "VALUE", options=step) for step in steps]
            return [command("confirm", work_id), *resolves]
        case Deferred("budget_exhausted"):
            return [command("budget", *(f"{name}=LIMIT" for name in exhausted_limits(state)))]
        case _:
            return []


def _detail(
    state: GraphState, node: Node, row: WorkProgress, error: str | None, read: ReadPayload
) -> str:
    claim = node.claim
    if row.deferred is not None:
        return f"{row.deferred.reason}: {_why_deferred(state, node, row, row.deferred)}"
    if row.state == "pending":
        return _why_not_begun(state, node, row, error)
    if row.state == "failed":
        return error or ""
    if row.state == "skipped":
        return _why_skipped(node, read)
    if row.state == "completed":  # Attempts that only ended to wait are no news.
        return (
            f"after {row.attempts} attempts" if row.attempts > 1 and claim and claim.setback else ""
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
        return "its source no longer gives its key"
    replacement = state.replaced_by.get(node.work_id)
    ended = "was stopped" if replacement is None else f"replaced by {replacement}"
    if node.phase == STOPPING and claim is not None and claim.open:
        return f"{ended}; attempt {claim.attempt} is still open"
    return ended


def _why_deferred(state: GraphState, node: Node, row: WorkProgress, deferred: Deferred) -> str:
    names, steps = some_names(deferred.waiting_for), list(open_steps(state, node.work_id))
    deadlines = [wait.deadline for wait in _waits(state, row) if wait.deadline is not None]
    due = min(deadlines, default=None if node.claim else node.spec.not_before)
    words = _DEFERRALS[deferred.reason].format(
        names=names or "an input",
        children=names or "its children",
        agent=node.spec.agent,
        unknown=f"step {some_names(steps)}" if steps else f"attempt {row.attempts}",
        sleeps=f"sleeps in {names}" if names else "may not start",
        until="" if due is None else f" until {utc(due)}",
        exhausted=" and ".join(exhausted_limits(state)),
    )
    if node.staleness == "doubted" and deferred.reason == "input_not_committed":
        return f"{words}; it runs again only if what it read comes out different"
    return words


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
    if node.claim is not None and node.claim.setback is not None:
        setback = f"attempt {row.attempts} {SETBACKS[node.claim.setback.event.cause]}"
        waits.append(f"{setback} ({error})" if error else setback)
    if node.spec.priority:
        waits.append(f"priority {node.spec.priority}")
    return "runnable: " + "; ".join(waits)
