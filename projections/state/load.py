"""Reading a graph's history, up to a position, into its state or any other fold."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Protocol

import msgspec

from ...eventlog.errors import corrupt
from ...eventlog.events import Event
from ...eventlog.frames import Frame
from ...eventlog.limits import check_count
from .apply import apply_event, apply_frames
from .graph import GraphState


class FrameSource(Protocol):
    """An EventLog is one."""

    def frame_pages(self, graph_id: str, after: int = 0, /) -> Iterator[list[Frame]]: ...


def load_graph(
    log: FrameSource,
    graph_id: str,
    at: int | None = None,
    on_page: Callable[[list[Frame]], object] | None = None,
) -> GraphState:
    """The state after the event at position `at`, or now. `on_page` gets the frames too."""
    state = GraphState(graph_id)
    catch_up(log, graph_id, [partial(apply_frames, state), *filter(None, [on_page])], 0, at)
    return state


def catch_up(
    log: FrameSource,
    graph_id: str,
    folds: Sequence[Callable[[list[Frame]], object]],
    after: int,
    at: int | None = None,
) -> None:
    """Give each fold the graph's frames past `after`, up to the event at `at` or to the end."""
    for page in pages_until(log, graph_id, at, after):
        with folding(page[0].position):
            for fold in folds:
                fold(page)


def replay_events(
    log: FrameSource, state: GraphState, at: int | None = None
) -> Iterator[tuple[int, float, Event]]:
    """Apply the graph's events to a new state one by one, giving each with its place and time."""
    for page in pages_until(log, state.graph_id, at):
        for frame in page:
            for position, event in enumerate(frame.events, frame.position):
                with folding(position):
                    apply_event(state, event, position, frame.time)
                yield position, frame.time, event


def pages_until(
    log: FrameSource, graph_id: str, at: int | None, after: int = 0
) -> Iterator[list[Frame]]:
    if at is not None:
        check_count(at, "the position", least=0)
    for page in log.frame_pages(graph_id, after) if after else log.frame_pages(graph_id):
        if at is not None and page[-1].last_position >= at:
            if page[0].position <= at:
                yield [
                    msgspec.structs.replace(frame, events=frame.events[: at - frame.position + 1])
                    for frame in page
                    if frame.position <= at
                ]
            return
        yield page


@contextmanager
def folding(position: int) -> Generator[None]:
    """A fold fails a look-up only at an event that the checks would have refused."""
    try:
        yield
    except LookupError as error:
        problem = f"an event from here on does not follow from those before it ({error})"
        raise corrupt(position, problem) from None
