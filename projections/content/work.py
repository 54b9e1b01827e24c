"""One work item in full, and its output.

Looking it up takes a moment of the fold's thread. Its content is read afterwards, by the caller.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.payloads import decode_value
from ..state.apply import Progress
from ..state.explain import Deferred, describe
from ..state.nodes import Node, Ref
from ..state.phases import COMPLETED, FAILED, STARTABLE, UNCLAIMED, WAITING, State
from .failures import Failure, ReadPayload, decode_failure
from .values import Outputs, instruction_and_args, value_of


class WorkState(msgspec.Struct, frozen=True):
    """`error` is that of the latest failed attempt or dispatch, until the work completes."""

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


def find_work(progress: Progress, work_id: str) -> Node:
    node = progress.nodes.get(work_id)
    if node is None:
        raise GraphError(
            "work_not_found",
            f"graph {progress.graph_id!r} has no work {work_id!r}. "
            "Check the id, or add the work first.",
        )
    return node


def look_up_work(progress: Progress, work_id: str, read: ReadPayload) -> Callable[[], WorkState]:
    node = find_work(progress, work_id)
    row = describe(progress, node)
    notes = list(progress.notes.get(work_id, ()))
    error = look_up_error(progress, node, read)
    return lambda: WorkState(
        work_id,
        row.state,
        node.spec.agent,
        *instruction_and_args(node, read),
        row.run_id,
        row.attempts,
        error(),
        row.deferred,
        row.retry_at,
        [decode_value(read(*note)) for note in notes],
    )


def look_up_error(
    progress: Progress, node: Node, read: ReadPayload
) -> Callable[[], Failure | None]:
    if node.is_group and node.phase == FAILED:
        items = progress.items_in_order(node.work_id)
        failed = [item.work_id for item in items if progress.latest(item.work_id).phase == FAILED]
        message = f"{len(failed)} of {len(items)} items failed, first {failed[0]!r}"
        return lambda: Failure("ItemsFailed", message)
    claim = node.claim
    place = progress.dispatch_errors.get(node.work_id)
    if place is None and claim is not None:
        if claim.terminal is not None:
            if claim.terminal.event.facet == "failed":
                place = (claim.terminal.position, claim.terminal.event.payload)
        elif claim.setback is not None and claim.setback.event.payload is not None:
            place = (claim.setback.position, claim.setback.event.payload)
    return lambda: None if place is None else decode_failure(read(*place))


def look_up_output(progress: Progress, work_id: str, read: ReadPayload) -> Callable[[], Any]:
    node = find_work(progress, work_id)
    result = _result(node)
    if result is not None:
        return lambda: value_of(result, read)
    if node.is_group and node.phase == COMPLETED:
        items = progress.items_in_order(work_id)
        members = ((item.key, _result(progress.latest(item.work_id))) for item in items)
        outputs = Outputs({key: ref for key, ref in members if ref is not None}, read)
        return lambda: dict(outputs)
    replacement = progress.latest(work_id)
    load_state = look_up_work(progress, work_id, read)
    hint = None
    if replacement is not node:
        hint = f"See its replacement, {replacement.work_id!r}."
    elif progress.closed and node.phase in UNCLAIMED:
        hint = "The graph was finished before it ran. Put it in a new graph."
    elif progress.paused and node.phase in (*STARTABLE, WAITING):
        hint = "The graph is paused. Call graph.wake()."

    def explain() -> Any:
        raise GraphError("no_output", f"work {work_id!r} has no output: {_why(load_state(), hint)}")

    return explain


def _result(node: Node) -> Ref | None:
    terminal = node.claim.terminal if node.claim else None
    return terminal if terminal and terminal.event.facet == "completed" else None


def _why(work: WorkState, hint: str | None) -> str:
    if hint is not None:
        return f"it is {work.state}. {hint}"
    if work.state == "failed":
        return f"it failed with {work.error}. Run it again with graph.retry({work.work_id!r})."
    if work.state == "stopped":
        return "it was stopped. Add work that replaces it."
    if work.deferred is not None:
        waiting_for = ", ".join(map(repr, work.deferred.waiting_for[:5]))
        return (
            f"it is pending ({work.deferred.reason}{waiting_for and ': ' + waiting_for}). "
            "Clear that, then call graph.reconcile_and_wait()."
        )
    if work.error is not None:
        return f"it is {work.state}, after {work.error}. Call graph.reconcile_and_wait()."
    return f"it is {work.state}. Call graph.reconcile_and_wait() first."
