"""All about one work item: who asked for it, what it read, its prompt, its attempts, its end."""

from collections.abc import Iterator
from typing import Any, cast

import msgspec

from ...eventlog import events as ev
from ...eventlog.storage.reader import EventLog
from ..content.failures import ReadPayload, decode_failure
from ..content.handoff import HOST_PROMPT
from ..content.timeline import GraphEvent, graph_event, holds_error
from ..content.values import Outputs, instruction_and_args, prompt_of
from ..content.work import look_up_output
from ..state.apply import Progress
from ..state.explain import describe
from ..state.inputs import claimed_inputs
from ..state.nodes import Claim, Node, Ref
from ..state.phases import State
from .graphs import require_work
from .history import Entry, GraphHistory, attempt_outcome
from .requests import Request
from .status import WorkStatus, work_status


class Cause(msgspec.Struct, frozen=True):
    """Work that led to `leads_to`, `depth` steps back from the item that was asked about."""

    work_id: str
    relation: str
    leads_to: str
    depth: int
    state: State
    request: Request


class Reading(msgspec.Struct, frozen=True):
    """An input as the claim fixed it. Stopped work and the marker of a join have no record."""

    name: str
    role: ev.InputRole
    key: str | None
    record_id: str | None
    work_id: str | None
    position: int | None


class Attempt(msgspec.Struct):
    """`outcome` is a terminal, the cause of a setback, or "open"."""

    attempt: int
    position: int
    began: float
    version: str | None
    outcome: str = "open"
    ended: float | None = None
    error: str | None = None
    traceback: str | None = None


class Run(msgspec.Struct, frozen=True):
    """One claim. `graph.retry` adds another."""

    run_id: str
    position: int
    inputs: list[Reading]
    prompt: str
    prompt_is_hosts: bool
    attempts: list[Attempt]


class Explanation(msgspec.Struct, frozen=True):
    """`decisions` are those about the item, and the approvals of it that were voided."""

    graph_id: str
    work_id: str
    status: WorkStatus
    request: Request
    instruction: str
    args: Any
    causes: list[Cause]
    runs: list[Run]
    output: Any
    events: list[GraphEvent]
    decisions: list[Entry]


def explain_work(log: EventLog, graph_id: str, work_id: str) -> Explanation:
    history, read = GraphHistory(graph_id), log.payload
    collected = _Collector(history, work_id, read)
    for event in history.replay(log):
        collected.add(event)
    state = history.state
    node = require_work(state, work_id)
    status = work_status(state, describe(state, node), read)
    has_output = status.state == "completed" or result_of(node) is not None
    output = look_up_output(state, work_id, read)() if has_output else None
    return Explanation(
        graph_id,
        work_id,
        status,
        history.request_for(node),
        *instruction_and_args(node, read),
        _causes(history, node),
        collected.runs,
        dict(output) if isinstance(output, Outputs) else output,
        collected.events,
        collected.decisions,
    )


def result_of(node: Node) -> Ref | None:
    """The output of its run, also if the work was replaced since."""
    terminal = node.claim.terminal if node.claim else None
    return terminal if terminal and terminal.event.facet == "completed" else None


def input_name(name: str, key: str | None) -> str:
    return name if key is None else f"{name}[{key}]"


def _causes(history: GraphHistory, node: Node) -> list[Cause]:
    """All that lies upstream, each once, nearest first."""
    state = history.state
    causes: list[Cause] = []
    reached, seen = [(node, 1)], {node.work_id}
    for effect, depth in reached:
        for work_id, relation in _direct_causes(state, effect):
            if work_id not in seen:
                seen.add(work_id)
                cause = state.nodes[work_id]
                now, request = describe(state, cause).state, history.request_for(cause)
                causes.append(Cause(work_id, relation, effect.work_id, depth, now, request))
                reached.append((cause, depth + 1))
    return causes


def _direct_causes(progress: Progress, node: Node) -> Iterator[tuple[str, str]]:
    spec = node.spec
    if node.item is not None:
        yield node.item.source.event.work_id, "gave the item"
    elif spec.each is not None:
        yield progress.latest(spec.each).work_id, "gives the items of"
        for item in progress.items_in_order(node.work_id):
            yield progress.latest(item.work_id).work_id, "is an item of"
    if node.claim is not None:  # What it really read, whatever was replaced since.
        for entry, ref in claimed_inputs(progress, node.claim.event.inputs):
            yield ref.event.work_id if ref else entry.name, "was read by"
    else:
        for name in spec.after:
            yield progress.latest(name).work_id, "comes before"
        for record_id in spec.input_ids:
            yield progress.records[record_id].event.work_id, "comes before"
    if spec.operator is not None:
        yield spec.operator, "lends its operator to"
    if spec.replaces is not None and node.item is None:
        yield spec.replaces, "was replaced by"


class _Collector:
    """Keeps the events, runs and decisions of one item while its graph is replayed."""

    def __init__(self, history: GraphHistory, work_id: str, read: ReadPayload) -> None:
        self.events: list[GraphEvent] = []
        self.runs: list[Run] = []
        self.decisions: list[Entry] = []
        self._history = history
        self._work_id = work_id
        self._read = read
        self._update_concerns_it = False

    def add(self, event: ev.Event) -> None:
        if isinstance(event, ev.ScheduleUpdated):
            concerns_it, self._update_concerns_it = self._update_concerns_it, False
        else:
            concerns_it = any(
                getattr(event, field, None) == self._work_id
                for field in ("work_id", "replaces", "group_id")
            )
            if concerns_it and isinstance(event, ev.WorkAdded | ev.WorkStopped):
                self._update_concerns_it = True
        if concerns_it or self._work_id in self._history.touched:
            self.decisions += (
                entry
                for entry in self._history.entries(event)
                if entry.work_id == self._work_id
                and (entry.category == "decisions" or entry.by is not None)
            )
        if concerns_it:
            state = self._history.state
            shown = graph_event(state.graph_id, state.position, state.time, event, self._read)
            self.events.append(shown)
            self._add_to_runs(state, event)

    def _add_to_runs(self, state: Progress, event: ev.Event) -> None:
        if isinstance(event, ev.IntentClaimed):
            self.runs.append(self._run(state, state.nodes[event.work_id]))
        elif isinstance(event, ev.AttemptBegun):
            attempt = Attempt(event.attempt, state.position, state.time, event.version)
            self.runs[-1].attempts.append(attempt)
        elif (outcome := attempt_outcome(event)) is not None:
            attempt = self.runs[-1].attempts[-1]
            if attempt.ended is not None:  # A person or a stop gave the terminal afterwards.
                attempt.outcome = f"{attempt.outcome}, then {outcome}"
            else:
                attempt.outcome, attempt.ended = outcome, state.time
            payload = ev.payload_digest(event)
            if payload is not None and holds_error(event):
                failure = decode_failure(self._read(state.position, payload))
                attempt.error, attempt.traceback = str(failure), failure.traceback

    def _run(self, state: Progress, node: Node) -> Run:
        claim = cast("Claim", node.claim)
        inputs = claimed_inputs(state, claim.event.inputs)
        readings = [
            Reading(
                entry.name,
                entry.role,
                entry.key,
                entry.record_id,
                ref.event.work_id if ref else None,
                ref.position if ref else None,
            )
            for entry, ref in inputs
        ]
        prompt = prompt_of(node, claim, inputs, self._read)
        is_hosts = claim.event.prompt_version == HOST_PROMPT
        return Run(claim.event.run_id, claim.position, readings, prompt, is_hosts, [])
