"""One work item's story: who asked for it, what it read, its prompt, its attempts, its end."""

from collections.abc import Iterator
from typing import Any

import msgspec

from ...eventlog import events as ev
from ...eventlog.errors import GraphError
from ...eventlog.frames import Frame
from ...eventlog.storage.reader import EventLog
from ..content.failures import decode_failure
from ..content.handoff import HOST_PROMPT
from ..content.timeline import GraphEvent, graph_events, named_fields
from ..content.values import Outputs, instruction_and_args, prompt_of
from ..content.work import look_up_output
from ..replay import impossible_history
from ..state.apply import Progress
from ..state.explain import describe
from ..state.inputs import claimed_inputs
from ..state.nodes import Claim, Node
from ..state.phases import State
from .graphs import some_of
from .status import WorkStatus, work_status


class Request(msgspec.Struct, frozen=True):
    """A schedule update. `origin` says in words where it came from, and `by` whom it names."""

    revision: int
    position: int
    time: float
    origin: str
    by: str | None
    reason: str
    source: dict[str, str]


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


class Story(msgspec.Struct, frozen=True):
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


def explain_work(log: EventLog, graph_id: str, work_id: str) -> Story:
    trace = _Trace(log, graph_id, work_id)
    progress, read = trace.progress, log.payload
    node = progress.nodes.get(work_id)
    if node is None:
        known = f"It has {some_of(list(progress.nodes))}." if progress.nodes else "It has none."
        raise GraphError("work_not_found", f"graph {graph_id!r} has no work {work_id!r}. {known}")
    status = work_status(progress, describe(progress, node), read)
    claims = [*progress.past_claims.get(work_id, ()), *filter(None, [node.claim])]
    terminal = node.claim.terminal if node.claim else None
    has_output = status.state == "completed" or (terminal and terminal.event.facet == "completed")
    output = look_up_output(progress, work_id, read)() if has_output else None
    return Story(
        graph_id,
        work_id,
        status,
        trace.request_of(node),
        *instruction_and_args(node, read),
        trace.causes_of(node),
        [trace.run_of(node, claim) for claim in claims],
        dict(output) if isinstance(output, Outputs) else output,
        trace.events,
    )


class _Trace:
    """One pass over the graph, which keeps every update and the events about one item."""

    def __init__(self, log: EventLog, graph_id: str, work_id: str) -> None:
        self.progress = Progress(graph_id)
        self.events: list[GraphEvent] = []
        self._read = log.payload
        self._work_id = work_id
        self._updates: list[tuple[int, float, ev.ScheduleUpdated]] = []
        # Work id → the index of its update.
        self._added_by: dict[str, int] = {}
        # The position of a claim → its attempts.
        self._attempts: dict[int, list[Attempt]] = {}
        self._update_concerns_it = False
        for page in log.frame_pages(graph_id):
            try:
                self.progress.apply(page)
            except LookupError as error:
                raise impossible_history(page, error) from None
            for frame in page:
                for position, event in enumerate(frame.events, frame.position):
                    self._observe(frame, position, event)

    def request_of(self, node: Node) -> Request:
        """An item of `each` work was asked for with its group."""
        position, time, update = self._updates[self._added_by[node.spec.work_id]]
        source = update.source
        if (wake := self.progress.wakes.by_id.get(source.run_id)) is not None:
            origin = f"the supervisor (woken: {wake.claimed.reason})"
        elif source.session_id != "host":
            origin = (
                f"session {source.session_id}, run {source.run_id}, tool call {source.tool_call_id}"
            )
        else:
            origin = (
                f"the host (key {source.tool_call_id})" if source.run_id == "key" else "the host"
            )
        return Request(
            update.revision, position, time, origin, update.by, update.reason, named_fields(source)
        )

    def causes_of(self, node: Node) -> list[Cause]:
        """All that lies upstream, each once, nearest first."""
        causes: list[Cause] = []
        reached, seen = [(node, 1)], {node.work_id}
        for effect, depth in reached:
            for work_id, relation in self._direct_causes(effect):
                if work_id not in seen:
                    seen.add(work_id)
                    cause = self.progress.nodes[work_id]
                    state, request = describe(self.progress, cause).state, self.request_of(cause)
                    causes.append(Cause(work_id, relation, effect.work_id, depth, state, request))
                    reached.append((cause, depth + 1))
        return causes

    def run_of(self, node: Node, claim: Claim) -> Run:
        inputs = claimed_inputs(self.progress, claim.event.inputs)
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
        return Run(
            claim.event.run_id,
            claim.position,
            readings,
            prompt_of(node, claim, inputs, self._read),
            claim.event.prompt_version == HOST_PROMPT,
            self._attempts[claim.position],
        )

    def _direct_causes(self, node: Node) -> Iterator[tuple[str, str]]:
        progress, spec = self.progress, node.spec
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

    def _observe(self, frame: Frame, position: int, event: ev.Event) -> None:
        if type(event) is ev.WorkAdded:
            self._added_by[event.work_id] = len(self._updates)
        if type(event) is ev.ScheduleUpdated:
            self._updates.append((position, frame.time, event))
            concerns_it, self._update_concerns_it = self._update_concerns_it, False
        else:
            concerns_it = any(
                getattr(event, field, None) == self._work_id
                for field in ("work_id", "replaces", "group_id")
            )
            if concerns_it and isinstance(event, ev.WorkAdded | ev.WorkStopped):
                self._update_concerns_it = True
        if concerns_it:
            alone = msgspec.structs.replace(frame, position=position, events=(event,))
            self.events += graph_events(alone, self._read)
            self._track_attempt(event, position, frame.time)

    def _track_attempt(self, event: ev.Event, position: int, time: float) -> None:
        attempts = next(reversed(self._attempts.values()), list[Attempt]())
        if type(event) is ev.IntentClaimed:
            self._attempts[position] = []
        elif type(event) is ev.AttemptBegun:
            attempts.append(Attempt(event.attempt, position, time, event.version))
        elif isinstance(event, ev.AttemptRearmed | ev.RuntimeEvent):
            outcome = event.cause if isinstance(event, ev.AttemptRearmed) else event.facet
            if isinstance(event, ev.RuntimeEvent) and outcome not in ev.TERMINALS:
                return
            attempt = attempts[-1]
            if attempt.ended is not None:  # A person or a stop gave the terminal afterwards.
                attempt.outcome = f"{attempt.outcome}, then {outcome}"
            else:
                attempt.outcome, attempt.ended = outcome, time
            if outcome != "completed" and event.payload is not None:
                failure = decode_failure(self._read(position, event.payload))
                attempt.error, attempt.traceback = str(failure), failure.traceback
