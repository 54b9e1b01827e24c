"""The steps, questions, sleeps and calls of one item, gathered from its events."""

from typing import Any, Literal

import msgspec

from ...eventlog import events as ev
from ...eventlog.errors import Removal
from ..content.failures import Failure
from ..content.timeline import GraphEvent
from ..state.nodes import Journal


class Step(msgspec.Struct):
    """`value` is a step's result or a question's answer, and `by` the person who gave it.

    `position` and `time` are those of its latest event. `kept` is false once a retry or a redo has
    dropped it, so that it happens again.
    """

    name: str
    kind: Literal["step"] | ev.WaitKind
    outcome: Literal["open", "done", "failed", "timed_out"] = "open"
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


class Steps:
    def __init__(self) -> None:
        self._all: list[Step] = []
        self._latest: dict[str, Step] = {}

    def add(self, event: ev.Event, shown: GraphEvent, journal: Journal) -> None:
        """`shown` is the event with its content, and `journal` the item's once it was applied."""
        facts = shown.value
        match event:
            case ev.StepBegun():
                step = self._start(event.name, "step")
            case ev.StepEnded() | ev.StepResolved():
                step = self._open(event.name) or self._start(event.name, "step")
                step.outcome, step.value = "failed" if event.failed else "done", facts.get("result")
                step.error = facts.get("error") and str(Failure(**facts["error"]))
                step.spent = facts.get("spent", {})
            case ev.WaitOpened():
                is_answered = event.kind == "answer" and event.name not in journal.open_waits
                step = (
                    self._latest[event.name] if is_answered else self._start(event.name, event.kind)
                )
                step.ask, step.deadline, step.children = (
                    facts["ask"],
                    event.deadline,
                    event.children,
                )
                if is_answered:
                    return
            case ev.Answered():
                is_early = event.name in journal.early_answers
                step = self._start(event.name, "answer") if is_early else self._latest[event.name]
                step.outcome, step.value = "done", facts["answer"]
            case ev.BecameDue(name=str(name)):
                step = self._latest[name]
                step.outcome = journal.entries[name].outcome
            case ev.AttemptBegun():
                self._end_calls(journal)
                return
            case _:
                return
        step.position, step.time, step.erased = (
            shown.position,
            shown.time,
            shown.erased or step.erased,
        )
        step.by, step.reason = facts.get("by"), facts.get("reason", "")

    def finish(self, journal: Journal) -> list[Step]:
        """All of them in the order that they began, given the item's journal at the end."""
        self._end_calls(journal)
        tables = journal.entries, journal.open_waits, journal.early_answers, journal.open_steps
        for name, step in self._latest.items():
            step.kept = any(name in table for table in tables)
        return self._all

    def _start(self, name: str, kind: Literal["step"] | ev.WaitKind) -> Step:
        step = self._latest[name] = Step(name, kind)
        self._all.append(step)
        return step

    def _open(self, name: str) -> Step | None:
        step = self._latest.get(name)
        return step if step and step.kind == "step" and step.outcome == "open" else None

    def _end_calls(self, journal: Journal) -> None:
        """A call ends with its last child, and has no event for that."""
        for name in journal.calls:
            entry = journal.entries.get(name)
            self._latest[name].outcome = "open" if entry is None else entry.outcome
