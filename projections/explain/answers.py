"""The answers that were acknowledged and then lost."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from ...eventlog import events as ev
from ..state.graph import GraphState
from ..state.nodes import Journal, Node
from ..state.phases import FAILED, MEANINGS

# A run that logs one of these has gone on from the answers that it had.
_GOING_ON = (ev.StepBegun, ev.StepEnded, ev.WaitOpened, ev.AttemptSuspended)


class Loss(NamedTuple):
    work_id: str
    fate: Literal["dropped", "never_taken"]
    answers: list[ev.Answered]


def held_answers(state: GraphState, work_id: str) -> dict[int, str]:
    """Position → name, for the answers that the work has."""
    journal = state.journals.get(work_id) or Journal()
    return {
        entry.position: name
        for name, entry in (*journal.entries.items(), *journal.early_answers.items())
        if (entry.kind, entry.outcome) == ("answer", "done")
    }


def takes_no_more_answers(node: Node) -> bool:
    """Failed work may yet take one, after a retry."""
    return MEANINGS[node.phase].moved_by == "nothing" and node.phase != FAILED


class Answers:
    """Follows each answer while a graph is replayed, since no event says that one was lost."""

    def __init__(self, state: GraphState) -> None:
        # The positions of those that no run has gone on from, and of those that none ever will.
        self.untaken: set[int] = set()
        self.never_taken: set[int] = set()
        self._state = state
        # Work id → position → answer: all that it has, and the untaken ones among them.
        self._held: dict[str, dict[int, ev.Answered]] = {}
        self._waiting: dict[str, dict[int, ev.Answered]] = {}

    def add(self, event: ev.Event, touched: Iterable[str]) -> list[Loss]:
        """What the event, once applied, has lost."""
        if type(event) is ev.Answered:
            self.untaken.add(self._state.position)
            for table in (self._held, self._waiting):
                table.setdefault(event.work_id, {})[self._state.position] = event
        elif isinstance(event, ev.AnswerSetAside):
            for table in (self._held, self._waiting):
                table.get(event.work_id, {}).pop(event.answered_at, None)
        elif isinstance(event, _GOING_ON) or (
            isinstance(event, ev.RuntimeEvent) and event.facet in ("completed", "failed", "skipped")
        ):
            self._take(event.work_id)
        having = (work_id for work_id in (touched if self._held else ()) if work_id in self._held)
        return [loss for work_id in having for loss in self._losses(work_id) if loss.answers]

    def _take(self, work_id: str) -> None:
        for position, answer in list(self._waiting.get(work_id, {}).items()):
            if _is_reached(self._state.journals[work_id], answer.name):
                del self._waiting[work_id][position]
                self.untaken.remove(position)

    def _losses(self, work_id: str) -> Iterable[Loss]:
        node, held, waiting = (
            self._state.nodes[work_id],
            self._held[work_id],
            self._waiting[work_id],
        )
        if node.claim is None:  # Only then can its journal have been cut back.
            gone = sorted(held.keys() - held_answers(self._state, work_id).keys())
            for position in gone:
                if waiting.pop(position, None) is not None:
                    self.never_taken.add(position)
            yield Loss(work_id, "dropped", [held.pop(position) for position in gone])
        if takes_no_more_answers(node):
            left = [position for position in waiting if position not in self.never_taken]
            self.never_taken.update(left)
            yield Loss(work_id, "never_taken", [waiting[position] for position in left])
        elif node.claim is None:  # A redo that keeps an answer may yet take it.
            self.never_taken.difference_update(waiting)


def _is_reached(journal: Journal, name: str) -> bool:
    """Whether the run gets that answer. It does not on an accepted path that returns before it."""
    entry, change = journal.entries.get(name), journal.path_change and journal.path_change[0]
    if entry is None or name in journal.given_up:
        return False
    returns_first = change is not None and (change.change, change.recorded) == ("returned", name)
    return not (returns_first and entry.order <= journal.accepted_until)
