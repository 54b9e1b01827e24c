"""Where each graph stands, and why each of its items waits."""

from collections import Counter

import msgspec

from ...eventlog import events as ev
from ...eventlog.identity import identity_key
from ...eventlog.storage import index
from ...eventlog.storage.reader import EventLog
from ..content.failures import ReadPayload, decode_failure
from ..content.work import look_up_error
from ..state.apply import Progress
from ..state.explain import Deferred, WorkProgress, describe
from ..state.nodes import Node
from ..state.phases import STOPPING, State
from .graphs import load_progress
from .history import SETBACKS, Entry, describe_decision, describe_finish
from .requests import request_of
from .wording import utc

_NAMES_LISTED = 3
_UNSETTLED = (
    index.UNFINISHED
    | index.OPEN_WAKE
    | sum(bit for reason, bit in index.WAITING.items() if reason != "graph_closed")
)
_STATE_ORDER = ("failed", "running", "pending", "stopped", "superseded", "completed")

_DEFERRALS = {
    "input_not_committed": "waits for {names}",
    "upstream_failed": "{names} failed or was stopped; retry or replace that",
    "activation_limit": "the last drive reached max_new_activations; waits for the next wake-up",
    "graph_closed": "the graph was finished first, so this will not run",
    "operator_provision_unavailable": "the host had no operator for agent {agent}",
    "approval_required": "waits for graph.approve or graph.reject",
    "replay_confirm_required": (
        "attempt {attempt} has an unknown outcome; waits for graph.confirm_replay or graph.resolve"
    ),
}
_NOT_STARTED = (
    "waits for a host to drive the graph and start it; "
    "the log does not know a host's limits on concurrency and rate"
)
# `each` work is in one of these states only because some of its items are.
STATES_FROM_ITEMS = ("failed", "running")


class WorkStatus(msgspec.Struct, frozen=True):
    """`detail` says in words why the work waits, or how it ended."""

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


class GraphStatus(msgspec.Struct, frozen=True):
    """`counts` covers all work. `omitted` counts, by state, what `work` leaves out.

    `group_counts` is the part of `counts` that is `each` work whose state repeats an item's.
    `decision` is the finish or the pause that the graph is under.
    """

    graph_id: str
    position: int
    time: float
    revision: int
    closed: bool
    paused: bool
    supervisor: str | None
    counts: dict[State, int]
    work: list[WorkStatus]
    omitted: dict[State, int]
    group_counts: dict[State, int]
    decision: Entry | None


def graphs_by_urgency(log: EventLog) -> list[tuple[str, bool]]:
    """Each id and whether the graph is unsettled, those first. Reads the index alone."""
    rows = [
        (not summary & _UNSETTLED, bool(summary & index.CLOSED), identity_key(graph_id), graph_id)
        for graph_id, summary in log.summaries()
    ]
    return [(graph_id, not settled) for settled, _, _, graph_id in sorted(rows)]


def graph_status(
    log: EventLog, graph_id: str, limit: int | None = None, at: int | None = None
) -> GraphStatus:
    """Lists up to `limit` items, those that most need a look first."""
    progress = load_progress(log, graph_id, at)
    rows = [describe(progress, node) for node in progress.nodes.values()]
    rows.sort(key=_urgency)
    listed = rows[:limit]
    return GraphStatus(
        graph_id,
        progress.position,
        progress.time,
        progress.revision,
        progress.closed,
        progress.paused,
        supervisor_status(progress, log.payload),
        _count(rows),
        [work_status(progress, row, log.payload) for row in listed],
        _count(rows[len(listed) :]),
        _count([row for row in rows if repeats_items(progress.nodes[row.work_id], row.state)]),
        _decision_in_force(log, progress),
    )


def work_status(progress: Progress, row: WorkProgress, read: ReadPayload) -> WorkStatus:
    node = progress.nodes[row.work_id]
    failure = look_up_error(progress, node, read)()
    error = None if failure is None else str(failure)  # A subclass of str cannot be encoded.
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
        _detail(progress, node, row, error),
    )


def repeats_items(node: Node, state: State) -> bool:
    return state in STATES_FROM_ITEMS and node.is_group


def graph_label(closed: bool, paused: bool) -> str:
    return ("finished" if closed else "open") + (", paused" if paused else "")


def _decision_in_force(log: EventLog, progress: Progress) -> Entry | None:
    """Searches backwards, since little follows a finish or a pause."""
    last = progress.position if progress.closed or progress.paused else 0
    while last:
        frame = log.frame_at(last)
        for position in range(last, frame.position - 1, -1):
            event = frame.events[position - frame.position]
            if isinstance(event, ev.ScheduleUpdated) and event.finish is not None:
                request = request_of(progress, event, position, frame.time)
                return describe_finish(request, event.finish)
            if isinstance(event, ev.GraphPaused) and not progress.closed:
                return describe_decision(event, position, frame.time)
        last = frame.prior
    return None


def _count(rows: list[WorkProgress]) -> dict[State, int]:
    return dict(Counter[State](row.state for row in rows))


def _urgency(row: WorkProgress) -> tuple[int, int]:
    """Among pending work, causes come before what merely waits behind them."""
    reason = row.deferred.reason if row.deferred else None
    rank = {None: 1, "activation_limit": 1, "upstream_failed": 2, "input_not_committed": 3}
    return _STATE_ORDER.index(row.state), rank.get(reason, 0)


def _detail(progress: Progress, node: Node, row: WorkProgress, error: str | None) -> str:
    claim = node.claim
    if row.deferred is not None:
        words = _DEFERRALS[row.deferred.reason].format(
            names=_names(row.deferred.waiting_for), agent=node.spec.agent, attempt=row.attempts
        )
        return f"{row.deferred.reason}: {words}"
    if row.state == "pending":
        return _why_not_begun(progress, node, row, error)
    if row.state == "failed":
        return error or ""
    if row.state == "completed":
        return f"after {row.attempts} attempts" if row.attempts > 1 else ""
    if row.state == "running":
        if claim is None:
            return "some of its items are running"
        return (
            f"attempt {claim.attempt} open since {utc(claim.begun_time)}: "
            "still running, or cut short if its host is gone"
        )
    replacement = progress.replaced_by.get(node.work_id)
    ended = "was stopped" if replacement is None else f"replaced by {replacement}"
    if node.phase == STOPPING and claim is not None and claim.open:
        return f"{ended}; attempt {claim.attempt} is still open"
    return ended


def _why_not_begun(progress: Progress, node: Node, row: WorkProgress, error: str | None) -> str:
    """Work that nothing defers."""
    operator = progress.operators.get(node.operator_owner)
    occupant = progress.busy.get(operator.operator_id) if operator else None
    waits: list[str] = []
    if row.retry_at is not None:
        waits.append(f"retry due at {utc(row.retry_at)}")
    if progress.paused:
        waits.append("the graph is paused; waits for graph.wake")
    elif occupant is not None:
        waits.append(f"waits for its operator, which is running {occupant}")
    if node.work_id in progress.dispatch_errors:
        waits.append(f"could not be dispatched, and waits for the next wake-up ({error})")
    elif not waits:
        waits.append(_NOT_STARTED)
    if node.claim is not None and node.claim.setback is not None:
        setback = f"attempt {row.attempts} {SETBACKS[node.claim.setback.event.cause]}"
        waits.append(f"{setback} ({error})" if error else setback)
    return "runnable: " + "; ".join(waits)


def _names(work_ids: tuple[str, ...]) -> str:
    listed, more = ", ".join(work_ids[:_NAMES_LISTED]), len(work_ids) - _NAMES_LISTED
    return f"{listed} and {more:,} more" if more > 0 else listed or "an input"


def supervisor_status(progress: Progress, read: ReadPayload) -> str | None:
    wakes = progress.wakes
    payload = read(*wakes.last_error) if wakes.last_error else None
    error = "" if payload is None else f" ({decode_failure(payload)})"
    if wakes.exhausted and not progress.closed:
        return f"exhausted; waits for graph.wake{error}"
    wake = next(iter(wakes.open.values()), None)
    return (
        None if wake is None else f"woken ({wake.claimed.reason}); its turn is {wake.status}{error}"
    )
