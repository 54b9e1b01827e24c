"""All about one work item: who asked for it, what it read, its prompt, its attempts, its end."""

from collections.abc import Iterator
from typing import Any

import msgspec

from ...eventlog import events as ev
from ...eventlog.errors import Removal
from ...eventlog.events import HOST_PROMPT
from ...eventlog.storage.reader import EventLog
from ..content.erased import unless_erased
from ..content.failures import ReadPayload
from ..content.timeline import GraphEvent, graph_event, holds_error
from ..content.values import args_of, instruction_of, prompt_of, read_failure
from ..content.work import look_up_output
from ..state.deferrals import describe
from ..state.graph import GraphState
from ..state.inputs import GroupInput, ResolvedInput, claimed_inputs
from ..state.links import Relation, causes_of
from ..state.nodes import Journal, Node, Ref
from ..state.phases import State
from .entries import HistoryEntry, attempt_outcome
from .graphs import require_work
from .history import GraphHistory
from .redos import RedoSummary
from .requests import Request
from .steps import Step, StepCollector
from .wording import joined, utc
from .work_status import WorkStatus, work_status

_RELATIONS: dict[Relation, str] = {
    "item": "gave the item",
    "source": "gives the items of",
    "member": "is an item of",
    "read": "was read by",
    "after": "comes before",
    "operator": "lends its operator to",
    "replaces": "was replaced by",
    "parent": "called",
    "child": "is a child of",
}
_ADDED = "added"
_FROM_OUTSIDE = ("redone", "content_erased")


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


class AttemptSummary(msgspec.Struct):
    """`outcome` is a terminal, the cause of a setback, "waiting", "path_changed" or "open"."""

    attempt: int
    position: int
    began: float
    version: str | None
    outcome: str = "open"
    ended: float | None = None
    error: str | None = None
    traceback: str | None = None


class RunSummary(msgspec.Struct, frozen=True):
    """One claim. A retry or a redo adds another. With `erased`, the prompt cannot be had."""

    run_id: str
    position: int
    inputs: list[Reading]
    prompt: str
    prompt_is_hosts: bool
    attempts: list[AttemptSummary]
    erased: Removal | None


class Explanation(msgspec.Struct, frozen=True):
    """`decisions` are those about the item, with voided approvals and lost answers.

    `erased` names those of `instruction`, `args` and `output` that are empty for that reason.
    """

    graph_id: str
    work_id: str
    status: WorkStatus
    request: Request
    instruction: str
    args: Any
    causes: list[Cause]
    runs: list[RunSummary]
    output: Any
    events: list[GraphEvent]
    decisions: list[HistoryEntry]
    terms: str
    steps: list[Step]
    redos: list[RedoSummary]
    erased: dict[str, Removal]


def explain_work(log: EventLog, graph_id: str, work_id: str) -> Explanation:
    history, read = GraphHistory(log, graph_id), log.payload
    collected = _Collector(history, work_id, read)
    for event in history.replay():
        collected.add(event)
    state = history.state
    node = require_work(state, work_id)
    status = work_status(state, describe(state, node), read, str(log.path))
    # Each by itself, since a long one stays for as long as other work shares it.
    instruction, instruction_erased = unless_erased(lambda: instruction_of(node, read))
    args, args_erased = unless_erased(lambda: args_of(node, read))
    output, output_erased = None, None
    if status.state == "completed" or result_of(node) is not None:
        output, output_erased = unless_erased(look_up_output(state, work_id, read))
    erased = {"instruction": instruction_erased, "args": args_erased, "output": output_erased}
    return Explanation(
        graph_id,
        work_id,
        status,
        history.request_for(node),
        instruction or "",
        args,
        _causes(history, node),
        collected.runs,
        output,
        collected.events,
        collected.decisions,
        terms_of(node.spec),
        collected.steps.finish(state.journals.get(work_id) or Journal(), history.answers),
        collected.redos,
        {name: removal for name, removal in erased.items() if removal is not None},
    )


def result_of(node: Node) -> Ref | None:
    """The output of its run, also if the work was replaced since, but not while it is in doubt."""
    terminal = node.terminal if node.staleness is None else None
    return terminal if terminal and terminal.event.facet == "completed" else None


def terms_of(spec: ev.WorkAdded) -> str:
    """The options that the work was given."""
    return joined(
        spec.replaces and f"replaces {spec.replaces}",
        spec.operator and f"follow-up on the operator of {spec.operator}",
        spec.join == "all_settled" and "runs even if inputs fail",
        spec.approval and "needs approval",
        spec.retry and f"up to {spec.retry.attempts} attempts",
        spec.timeout is not None and f"timeout {spec.timeout:g} s",
        spec.replay == "confirm" and "a replay must be confirmed",
        spec.not_before is not None and f"not before {utc(spec.not_before)}",
        spec.priority != 0 and f"priority {spec.priority}",
        spec.flatten and "made from the emits of its source's items",
    )


def with_members(inputs: list[ResolvedInput]) -> Iterator[ResolvedInput]:
    """The inputs, with the members of each join that the claim did not list."""
    for entry, ref in inputs:
        yield entry, ref
        if isinstance(entry, GroupInput):
            for key, member in entry.members.items():
                yield ev.Input(entry.name, member.event.record_id, "member", key), member


def input_name(name: str, key: str | None) -> str:
    return name if key is None else f"{name}[{key}]"


def _causes(history: GraphHistory, node: Node) -> list[Cause]:
    """All that lies upstream, each once, nearest first."""
    state = history.state
    causes: list[Cause] = []
    reached, seen = [(node, 1, False)], {node.work_id}
    for effect, depth, is_caller in reached:
        direct = [
            (work_id, _RELATIONS[relation])
            for work_id, relation in causes_of(state, effect)
            # The other children of a parent are no cause of this one.
            if not (is_caller and relation == "child")
        ]
        if effect.item is None and (adder := history.adder_of(effect)) is not None:
            direct.append((adder, _ADDED))
        for work_id, relation in direct:
            if work_id not in seen:
                seen.add(work_id)
                cause = state.nodes[work_id]
                now, request = describe(state, cause).state, history.request_for(cause)
                causes.append(Cause(work_id, relation, effect.work_id, depth, now, request))
                reached.append((cause, depth + 1, relation in (_RELATIONS["parent"], _ADDED)))
    return causes


class _Collector:
    """Keeps the events, runs and decisions of one item while its graph is replayed."""

    def __init__(self, history: GraphHistory, work_id: str, read: ReadPayload) -> None:
        self.events: list[GraphEvent] = []
        self.runs: list[RunSummary] = []
        self.decisions: list[HistoryEntry] = []
        self.steps = StepCollector()
        self.redos: list[RedoSummary] = []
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
            concerns_it |= self._is_from_outside(event)
        if concerns_it or self._work_id in self._history.touched:
            self.decisions += (
                entry
                for entry in self._history.entries(event)
                if (entry.work_id == self._work_id or (concerns_it and entry.kind in _FROM_OUTSIDE))
                and (entry.category == "decisions" or entry.by is not None)
            )
        if concerns_it:
            state = self._history.state
            shown = graph_event(state.graph_id, state.position, state.time, event, self._read)
            self.events.append(shown)
            self._add_to_runs(state, event)
            self.steps.add(event, shown, state.journals.get(self._work_id) or Journal())
            if isinstance(event, ev.Redone):
                self.redos.append(self._history.redos[state.position])

    def _is_from_outside(self, event: ev.Event) -> bool:
        """Whether it is a redo of the item's group, or an erasure of more than the item."""
        if not isinstance(event, ev.Redone | ev.ContentErased):
            return False
        node = self._history.state.nodes.get(self._work_id)
        if node is None or isinstance(event, ev.Redone):
            return node is not None and node.spec.work_id == event.work_id
        return not {each.position for each in self.events}.isdisjoint(event.positions)

    def _add_to_runs(self, state: GraphState, event: ev.Event) -> None:
        if isinstance(event, ev.IntentClaimed):
            self.runs.append(self._run(state, event.work_id))
        elif isinstance(event, ev.AttemptBegun):
            attempt = AttemptSummary(event.attempt, state.position, state.time, event.version)
            self.runs[-1].attempts.append(attempt)
        elif (outcome := attempt_outcome(event)) is not None:
            attempt = self.runs[-1].attempts[-1]
            if attempt.ended is not None:  # A person or a stop gave the terminal afterwards.
                attempt.outcome = f"{attempt.outcome}, then {outcome}"
            else:
                attempt.outcome, attempt.ended = outcome, state.time
            payload = ev.payload_digest(event)
            if payload is not None and holds_error(event):
                failure = read_failure(self._read, state.position, payload)
                attempt.error, attempt.traceback = str(failure), failure.traceback

    def _run(self, state: GraphState, work_id: str) -> RunSummary:
        node, claim = state.claimed(work_id)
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
            for entry, ref in with_members(inputs)
        ]
        prompt, erased = unless_erased(lambda: prompt_of(node, claim, inputs, self._read))
        is_hosts = claim.event.prompt_version == HOST_PROMPT
        return RunSummary(
            claim.event.run_id, claim.position, readings, prompt or "", is_hosts, [], erased
        )
