"""The steps, questions, sleeps, calls and patches of one item, gathered from its events."""

from typing import Any, Literal

import msgspec

from ...eventlog import events as ev
from ...eventlog.errors import Removal
from ..content.failures import Failure
from ..content.timeline import GraphEvent
from ..state.nodes import Journal
from .answers import Answers

Kind = Literal["step", "patch"] | ev.WaitKind


class Step(msgspec.Struct):
    """`value` is a step's result or a question's answer, and `by` the person who gave it.

    `position` and `time` are those of its latest event. `kept` is false once a retry or a redo has
    dropped it, so that it happens again. `took` and `spent` add up a step's `tries`, and `error` is
    the last one's. Format 2 has no `started` or `took` for a step.
    """

    name: str
    kind: Kind
    outcome: Literal["open", "done", "failed", "timed_out", "set_aside"] = "open"
    position: int = 0
    time: float = 0.0
    value: Any = None
    error: str | None = None
    ask: Any = None
    deadline: float | None = None
    children: tuple[str, ...] = ()
    spent: dict[str, float] = {}
    by: str | None = None
    reason: str = ""
    kept: bool = False
    erased: Removal | None = None
    started: float | None = None
    took: float | None = None
    # Those that have ended, and the time of the next one while its delay lasts.
    tries: int = 0
    next_try: float | None = None
    stands: bool = False
    # Any outcome that it has is only for the audit.
    given_up: bool = False
    outcome_unknown: bool = False
    schema: Any = None
    # Why the answer does not fit.
    rejected: str | None = None
    # Of an answer that no run has gone on from: whether one still may.
    untaken: Literal["yet", "ever"] | None = None
    # Of a patch: the first call of `run.patched` that is true.
    from_call: int | None = None


class StepCollector:
    def __init__(self) -> None:
        self._all: list[Step] = []
        # By name, until a redo drops it. A patch may have the name of a step.
        self._latest: dict[str, Step] = {}
        self._patches: dict[str, Step] = {}
        self._attempt_began = 0.0

    def add(self, event: ev.Event, shown: GraphEvent, journal: Journal) -> None:
        """`shown` is the event with its content, and `journal` the item's once it was applied."""
        match event:
            case ev.StepBegun() | ev.StepEnded() | ev.StepResolved():
                self._add_to_step(event, shown)
            case ev.WaitOpened():
                self._open_wait(event, shown, journal)
            case ev.Inherited():
                self._inherit(event, shown)
            case ev.Received():
                step = self._latest[event.name]
                step.outcome, step.value = "done", shown.value["message"]
                _end_wait(step, shown)
            case ev.Answered():
                is_early = event.name in journal.early_answers
                step = self._start(event.name, "answer") if is_early else self._latest[event.name]
                step.outcome, step.value = "done", shown.value["answer"]
                _end_wait(step, shown)
            case ev.BecameDue(name=str(name)) if name in journal.begun:
                self._latest[name].next_try = None
            case ev.BecameDue(name=str(name)):
                self._latest[name].outcome = journal.entries[name].outcome
                _end_wait(self._latest[name], shown)
            case ev.AnswerSetAside():
                self._set_aside(self._latest[event.name], shown)
            case ev.GaveUp():
                step = self._latest.get(event.name)
                if step is None or event.name in journal.retriable:
                    step = _stamp(self._start(event.name, "step"), shown)
                step.given_up, step.next_try = True, None
            case ev.CancelRaised():
                step = self._latest.get(event.name) or self._start(event.name, event.kind)
                _stamp(step, shown).outcome, step.error, step.next_try = "failed", "Cancelled", None
            case ev.FailureStands():
                self._latest[event.name].stands = True
            case ev.Patched():
                step = Step(event.name, "patch", "done", from_call=event.from_call)
                self._patches[event.name] = _stamp(step, shown)
                self._all.append(step)
            case ev.AttemptBegun():
                self._attempt_began = shown.time
                self._end_calls(journal)
            case ev.ReplayConfirmed() if journal.path_change:
                name = journal.path_change[0].recorded
                if name in self._latest:
                    self._latest[name].given_up = name in journal.given_up
            case ev.ClaimCancelled():
                for name in journal.begun:
                    self._latest[name].next_try = None
            case ev.Redone() | ev.Reopened() | ev.IntentClaimed():
                self._drop_forgotten(journal)
            case _:
                pass

    def finish(self, journal: Journal, answers: Answers) -> list[Step]:
        """All of them, in the order of their first events, given the journal at the end."""
        self._end_calls(journal)
        self._drop_forgotten(journal)
        for name, step in self._latest.items():
            step.kept = name not in journal.retriable or name in journal.open_steps or step.given_up
        for step in self._patches.values():
            step.kept = True
        for step in self._all:
            if step.outcome == "done" and step.position in answers.untaken:
                step.untaken = "ever" if step.position in answers.never_taken else "yet"
        return self._all

    def _add_to_step(
        self, event: ev.StepBegun | ev.StepEnded | ev.StepResolved, shown: GraphEvent
    ) -> None:
        step, facts = self._latest.get(event.name), shown.value
        if step is None or (step.kind, step.outcome) != ("step", "open"):
            step = self._start(event.name, "step")
        _stamp(step, shown).next_try = None
        if isinstance(event, ev.StepBegun):
            # One without `confirm` is logged only when it is cut short.
            late = None if event.confirm else event.origin
            began = shown.time if late is None else self._attempt_began + late.offset
            step.started = step.started or began
            return
        step.outcome, step.value = "failed" if event.failed else "done", facts.get("result")
        step.error = facts.get("error") and str(Failure(**facts["error"]))
        if isinstance(event, ev.StepEnded):
            spent: dict[str, float] = facts["spent"]
            step.spent = step.spent | {n: step.spent.get(n, 0) + more for n, more in spent.items()}
            step.tries, step.next_try = event.tries, event.next_try
            step.stands, step.outcome_unknown = event.stands, event.outcome_unknown
            if event.took is not None:
                step.started = step.started or facts["started"]
                step.took = round((step.took or 0) + event.took, 6)
            if event.next_try is not None:
                step.outcome = "open"

    def _open_wait(self, event: ev.WaitOpened, shown: GraphEvent, journal: Journal) -> None:
        if event.kind == "answer" and event.name not in journal.open_waits:  # Answered early.
            step = self._latest[event.name]
            step.erased = shown.erased or step.erased
        else:
            step = _stamp(self._start(event.name, event.kind), shown)
        step.ask, step.schema = shown.value["ask"], shown.value.get("schema")
        step.started, step.deadline, step.children = shown.time, event.deadline, event.children

    def _inherit(self, event: ev.Inherited, shown: GraphEvent) -> None:
        step = _stamp(
            self._start(event.name, "step" if event.kind == "given_up" else event.kind), shown
        )
        step.outcome, step.value = event.outcome, shown.value.get("result")
        step.error = shown.value.get("error") and str(Failure(**shown.value["error"]))
        step.given_up, step.reason = event.kind == "given_up", "copied by the fork"
        if event.kind == "patch":
            step.from_call, self._patches[event.name] = event.number, self._latest.pop(event.name)

    def _set_aside(self, answer: Step, shown: GraphEvent) -> None:
        answer.outcome, answer.rejected = "set_aside", shown.value["why"]
        again = _stamp(self._start(answer.name, answer.kind), shown)
        again.ask, again.schema, again.deadline = answer.ask, answer.schema, answer.deadline
        again.started = shown.time

    def _start(self, name: str, kind: Kind) -> Step:
        step = self._latest[name] = Step(name, kind)
        self._all.append(step)
        return step

    def _drop_forgotten(self, journal: Journal) -> None:
        for name in [name for name in self._latest if not is_remembered(journal, name)]:
            self._latest.pop(name).next_try = None
        self._patches = {n: step for n, step in self._patches.items() if n in journal.patches}

    def _end_calls(self, journal: Journal) -> None:
        """A call ends with its last child, and has no event for that."""
        for name in journal.calls:
            entry = journal.entries.get(name)
            self._latest[name].outcome = "open" if entry is None else entry.outcome


def is_remembered(journal: Journal, name: str) -> bool:
    """False once a redo has dropped that step or wait."""
    tables = journal.entries, journal.open_waits, journal.early_answers, journal.open_steps
    tables += journal.begun, journal.retriable, journal.given_up
    return any(name in table for table in tables)


def _stamp(step: Step, shown: GraphEvent) -> Step:
    step.position, step.time, step.erased = shown.position, shown.time, shown.erased or step.erased
    step.by, step.reason = shown.value.get("by"), shown.value.get("reason", "")
    return step


def _end_wait(step: Step, shown: GraphEvent) -> None:
    _stamp(step, shown)
    if step.started is not None:
        step.took = round(shown.time - step.started, 6)
