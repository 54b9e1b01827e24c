"""A changed path in words: both of its sides, and the ways out."""

from collections.abc import Iterator
from typing import Any

import msgspec

from ...eventlog import events as ev
from ...eventlog.errors import Removal
from ...eventlog.payloads import decode_value
from ..content.erased import unless_erased
from ..content.failures import ReadPayload
from ..state.graph import GraphState
from ..state.nodes import Journal, Node, Place
from ..state.phases import PATH_CHANGED
from .commands import Advice

START_OVER = "Or start over, and run every step again"
# How the two sides differ, and what it means to accept the new one.
_WORDS: dict[ev.PathChange, tuple[str, str]] = {
    "new_step": (
        "the code now wants {wanted}, where the run recorded {recorded}",
        "{wanted} runs, and finished steps are kept",
    ),
    "returned": (
        "the code now returns without reaching {recorded}, which the run recorded",
        "the work ends with what the code now returns",
    ),
    "not_given_up": (
        "the code now keeps waiting for {recorded}, which the run gave up",
        "{recorded} is no longer given up, and any late result of it is used",
    ),
    "other_question": (
        "under {recorded} the code now asks something other than what was answered",
        "the answer counts for the new question",
    ),
}


class PathDifference(msgspec.Struct, frozen=True):
    """For `other_question`, `asked` is what the person saw, and `asks` what the code now asks."""

    change: ev.PathChange
    recorded: str
    wanted: str | None
    position: int
    asked: Any
    asks: Any
    erased: Removal | None


def both_sides(change: ev.PathChange, recorded: str, wanted: str | None) -> str:
    return _WORDS[change][0].format(recorded=recorded, wanted=wanted)


def if_accepted(change: ev.PathChanged | PathDifference) -> str:
    return _WORDS[change.change][1].format(recorded=change.recorded, wanted=change.wanted)


def last_change(state: GraphState, node: Node) -> tuple[ev.PathChanged, int] | None:
    """The event that defers the work, if one does, and its position."""
    return state.journals[node.work_id].path_change if node.phase == PATH_CHANGED else None


def changed_path(state: GraphState, node: Node, read: ReadPayload) -> PathDifference | None:
    if (found := last_change(state, node)) is None:
        return None
    (event, position), places = found, places_of_asks(state.journals[node.work_id])
    asks, erased = unless_erased(lambda: [decode_value(read(*place)) for place in places])
    old, new = asks or (None, None)
    return PathDifference(event.change, event.recorded, event.wanted, position, old, new, erased)


def places_of_asks(journal: Journal) -> list[Place]:
    """Where the old and the new `ask` are, if the last change of path was another question."""
    if journal.path_change is None or journal.path_change[0].change != "other_question":
        return []
    event, position = journal.path_change
    entry = journal.entries.get(event.recorded)
    wait = entry and entry.wait
    return [(wait.position, wait.digest), (position, event.payload)] if wait else []


def ways_out(change: PathDifference, work_id: str) -> Iterator[Advice]:
    yield Advice("wake", when="Roll the code back. The work goes on at the next recover(), or with")
    yield Advice("confirm", (work_id,), when=f"Or accept the new path ({if_accepted(change)})")
    if change.change == "other_question":
        when = "Or ask the new question, and keep the steps before it"
        yield Advice("redo", (work_id,), {"--from-step": change.recorded}, when)
    yield Advice("redo", (work_id,), when=START_OVER)
