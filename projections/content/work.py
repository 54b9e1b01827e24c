"""One work item in full, its output, and a graph's questions and spending.

Looking it up takes a moment of the fold's thread. Its content is read afterwards, by the caller.
"""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.events import Join, ReplayPolicy, RetryPolicy
from ...eventlog.limits import Duration
from ...eventlog.payloads import decode_value
from ..state import streams
from ..state.apply_runs import open_steps
from ..state.deferrals import Deferred, describe
from ..state.graph import GraphState, find_work
from ..state.inputs import results_of_group
from ..state.links import parts_of
from ..state.nodes import Journal, Node, Ref, Wait
from ..state.phases import (
    ASKING,
    BEGINNABLE,
    COMPLETED,
    DROPPED,
    FAILED,
    RUNNING,
    SKIPPED,
    STARTABLE,
    UNCLAIMED,
    WAITING,
    State,
)
from .failures import REDO_HINT, Failure, ReadPayload
from .values import Outputs, instruction_and_args, read_failure, value_of

DEFAULT_MAX_DELAY = 60.0


class Retry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Up to `attempts` in a row. The nth retry waits `delay * factor ** (n - 1)` seconds.

    No wait is longer than `max_delay`, which by default is a minute, or `delay` if that is longer.
    """

    attempts: int
    delay: Duration = 1.0
    factor: float = 2.0
    max_delay: Duration | None = None


class WorkState(msgspec.Struct, frozen=True):
    """`error` is that of the latest failed attempt or dispatch, until the work completes.

    `steps` are the finished ones in commit order, and `interrupted_steps` those with
    replay="confirm" that began and did not end. `erased` says that a forget took its instruction
    and args, which are then empty. Erased notes are left out.

    `unanswered` names its open questions, and `unfinished_parts` its items or children that have
    neither completed nor been skipped. Both stay once it is stopped.
    """

    work_id: str
    state: State
    agent: str
    instruction: str
    args: Any
    run_id: str | None
    attempts: int
    error: Failure | None
    deferred: Deferred | None
    retry_at: float | None
    notes: list[Any]
    after: tuple[str, ...] = ()
    operator: str | None = None
    input_ids: tuple[str, ...] = ()
    replaces: str | None = None
    join: Join = "all_completed"
    each: str | None = None
    retry: Retry | None = None
    timeout: float | None = None
    approval: bool = False
    replay: ReplayPolicy = "safe"
    not_before: float | None = None
    priority: int = 0
    flatten: bool = False
    steps: list[str] = []
    interrupted_steps: list[str] = []
    erased: bool = False
    replaced_by: str | None = None
    unanswered: list[str] = []
    unfinished_parts: list[str] = []


class Question(msgspec.Struct, frozen=True):
    """An open `run.wait`. Times are seconds since 1970.

    `schema` is the JSON Schema of its `type=`, and `rejected` says why its last answer did not fit.
    """

    work_id: str
    name: str
    ask: Any
    since: float
    deadline: float | None
    schema: dict[str, Any] | None = None
    rejected: str | None = None


def look_up_work(state: GraphState, work_id: str, read: ReadPayload) -> Callable[[], WorkState]:
    node = find_work(state, work_id)
    row = describe(state, node)
    notes = [note for note in state.notes.get(work_id, ()) if note[0] not in state.erased]
    erased, replaced_by = is_erased(state, node), state.replaced_by.get(work_id)
    error = look_up_error(state, node, read)
    journal = state.journals.get(work_id) or Journal()
    steps = [name for name, e in journal.entries.items() if (e.kind, e.outcome) == ("step", "done")]
    unanswered = [wait.name for wait in journal.questions()]
    parts = [
        name
        for name in parts_of(state, work_id)
        if state.latest(name).phase not in (COMPLETED, SKIPPED, DROPPED)
    ]
    interrupted = [] if node.phase == RUNNING else list(open_steps(state, work_id))
    node, spec, is_item = msgspec.structs.replace(node), node.spec, node.item is not None
    return lambda: WorkState(
        work_id,
        row.state,
        spec.agent,
        *(("", None) if erased else instruction_and_args(node, read)),
        row.run_id,
        row.attempts,
        error(),
        row.deferred,
        row.retry_at,
        [decode_value(read(*note)) for note in notes],
        spec.after,
        spec.operator,
        spec.input_ids,
        None if is_item else spec.replaces,
        spec.join,
        None if is_item else spec.each,
        spec.retry and _as_given(spec.retry),
        spec.timeout,
        spec.approval,
        spec.replay,
        spec.not_before,
        spec.priority,
        spec.flatten and not is_item,
        steps,
        interrupted,
        erased,
        replaced_by,
        unanswered,
        parts,
    )


def is_erased(state: GraphState, node: Node) -> bool:
    """Whether a forget took the work's instruction and args."""
    shared = filter(None, (node.spec.shared_instruction, node.spec.shared_args))
    return not state.erased.isdisjoint([node.spec_position, *(each.position for each in shared)])


def look_up_questions(state: GraphState, read: ReadPayload) -> Callable[[], list[Question]]:
    """The open waits, oldest first."""
    nodes = map(state.nodes.__getitem__, state.journals)
    waits = [wait for node in nodes for wait in open_questions(state, node)]
    waits.sort(key=lambda wait: wait.position)
    return lambda: [question_of(wait, read) for wait in waits]


def question_of(wait: Wait, read: ReadPayload) -> Question:
    return Question(
        wait.work_id,
        wait.name,
        decode_value(read(wait.position, wait.digest)),
        wait.since,
        wait.deadline,
        wait.schema and decode_value(read(wait.schema.position, wait.schema.digest)),
        wait.rejected and decode_value(read(*wait.rejected)),
    )


def open_questions(state: GraphState, node: Node) -> list[Wait]:
    """Those of the work that people can answer now."""
    journal = state.journals.get(node.work_id)
    if journal is None or node.phase not in (ASKING, RUNNING, *BEGINNABLE):
        return []
    awaited = set(journal.awaited) if node.phase == ASKING else journal.open_waits
    return [wait for wait in journal.questions() if wait.name in awaited]


def look_up_streamed(state: GraphState, work_id: str, read: ReadPayload) -> Callable[[], list[Any]]:
    partials = streams.counted(state, find_work(state, work_id).work_id)
    return lambda: [decode_value(read(each.position, each.digest)) for each in partials]


def usage_of(state: GraphState, work_id: str | None = None) -> dict[str, float]:
    """What the graph has spent, or one work with its items and children."""
    if work_id is None:
        return as_numbers(state.usage)
    return as_numbers(state.usage_of_work.get(find_work(state, work_id).work_id, {}))


def as_numbers(totals: dict[str, Decimal]) -> dict[str, float]:
    return {name: int(n) if n == int(n) else float(n) for name, n in totals.items()}


def _as_given(policy: RetryPolicy) -> Retry:
    is_default = policy.max_delay == max(policy.delay, DEFAULT_MAX_DELAY)
    max_delay = None if is_default else policy.max_delay
    return Retry(policy.attempts, policy.delay, policy.factor, max_delay)


def look_up_error(state: GraphState, node: Node, read: ReadPayload) -> Callable[[], Failure | None]:
    if node.is_group and node.phase == FAILED:
        items = state.items_in_order(node.work_id)
        failed = [item.work_id for item in items if state.latest(item.work_id).phase == FAILED]
        message = f"{len(failed)} of {len(items)} items failed, first {failed[0]!r}"
        return lambda: Failure("ItemsFailed", message)
    claim = node.claim
    place = state.dispatch_errors.get(node.work_id)
    if place is None and claim is not None:
        if claim.terminal is not None:
            if claim.terminal.event.facet == "failed":
                place = (claim.terminal.position, claim.terminal.event.payload)
        elif claim.last_rearm is not None and claim.last_rearm.event.payload is not None:
            place = (claim.last_rearm.position, claim.last_rearm.event.payload)
    return lambda: None if place is None else read_failure(read, *place)


def look_up_output(state: GraphState, work_id: str, read: ReadPayload) -> Callable[[], Any]:
    node = find_work(state, work_id)
    result = _result(node)
    if result is not None:
        return lambda: value_of(result, read)
    if node.is_group and node.phase == COMPLETED:
        outputs = Outputs(results_of_group(state, work_id), read)
        return lambda: dict(outputs)
    replacement = state.latest(work_id)
    load_state = look_up_work(state, work_id, read)
    hint = None
    if replacement is not node:
        hint = f"See its replacement, {replacement.work_id!r}."
    elif node.phase == SKIPPED:
        hint = "A skip gives no output."
    elif node.phase == DROPPED:
        gone = "source no longer gives its key" if node.item else "parent no longer calls it"
        hint = f"Its {gone}."
    elif state.closed and node.phase in UNCLAIMED:
        hint = "The graph was finished before it ran. Put it in a new graph."
    elif state.paused and node.phase in (*STARTABLE, WAITING):
        hint = "The graph is paused. Call graph.wake()."

    entries = state.journals[work_id].entries.values() if work_id in state.journals else ()
    keeps_answers = node.phase == FAILED and any(entry.kind == "answer" for entry in entries)

    def explain() -> Any:
        why = _why(load_state(), hint)
        if keeps_answers:
            why += " That keeps its answers and timeouts: to ask again, redo it from that name."
        raise GraphError("no_output", f"work {work_id!r} has no output: {why}")

    return explain


def _result(node: Node) -> Ref | None:
    terminal = node.terminal
    is_current = node.staleness is None
    return terminal if is_current and terminal and terminal.event.facet == "completed" else None


def _why(work: WorkState, hint: str | None) -> str:
    if hint is not None:
        return f"it is {work.state}. {hint}"
    if work.error is not None and work.error.endswith(REDO_HINT):
        return f"it failed with {work.error}"
    if work.state == "failed":
        return f"it failed with {work.error}. Run it again with graph.retry({work.work_id!r})."
    if work.deferred is not None and work.deferred.reason == "path_changed":
        return (
            f"its agent no longer reaches {work.deferred.waiting_for[0]!r} (path_changed). "
            "Restore the code, or call graph.confirm_replay or graph.redo."
        )
    if work.state == "stopped":
        return "it was stopped. Redo it, or add work that replaces it."
    if work.deferred is not None:
        waiting_for = ", ".join(map(repr, work.deferred.waiting_for[:5]))
        return (
            f"it is pending ({work.deferred.reason}{waiting_for and ': ' + waiting_for}). "
            "Clear that, then call graph.reconcile_and_wait()."
        )
    if work.error is not None:
        return f"it is {work.state}, after {work.error}. Call graph.reconcile_and_wait()."
    return f"it is {work.state}. Call graph.reconcile_and_wait() first."
