"""Which of a work item's partial events count: those of finished steps and of the current try."""

from collections.abc import Container, Iterable

from ...eventlog.events import RuntimeEvent
from .graph import GraphState
from .nodes import Partial, Stream


def add(state: GraphState, event: RuntimeEvent, position: int, intent_id: str) -> None:
    stream = state.streams.get(event.work_id) or state.streams.setdefault(event.work_id, Stream())
    partial = Partial(position, event.payload, event.key, intent_id, event.event_id)
    stream.provisional.setdefault(event.key, []).append(partial)


def keep(state: GraphState, work_id: str, step: str | None) -> None:
    """No later attempt emits again what that step did or, with None, what lay outside steps."""
    if (stream := state.streams.get(work_id)) is not None:
        stream.kept += stream.provisional.pop(step, ())


def retract(state: GraphState, work_id: str, step: str | None = None) -> None:
    """The try of that step is over or, with None, the attempt."""
    if (stream := state.streams.get(work_id)) is not None:
        for name in list(stream.provisional) if step is None else [step]:
            _retract(state, work_id, stream.provisional.pop(name, ()))


def truncate(state: GraphState, work_id: str, steps: Container[str], position: int) -> None:
    """A redo keeps only those steps, and what lay outside steps up to that position."""
    retract(state, work_id)
    if (stream := state.streams.get(work_id)) is not None:
        earlier, stream.kept = stream.kept, []
        for each in earlier:
            if each.position <= position if each.step is None else each.step in steps:
                stream.kept.append(each)
            else:
                _retract(state, work_id, [each])


def counted(state: GraphState, work_id: str) -> list[Partial]:
    stream = state.streams.get(work_id) or Stream()
    found = [each for part in (stream.kept, *stream.provisional.values()) for each in part]
    return sorted(found, key=lambda each: each.position)


def _retract(state: GraphState, work_id: str, partials: Iterable[Partial]) -> None:
    for each in partials:
        state.retractions.setdefault(work_id, []).append(each.position)
        state.event_ids[each.intent_id].discard(each.event_id)  # It may be emitted again.
