"""The readiness view: which work is runnable, and why the rest waits."""

from collections.abc import Iterable

import msgspec

from ..eventlog.frames import Frame
from .state.apply import apply_frames
from .state.explain import WorkProgress, describe
from .state.graph import GraphState


class Readiness(msgspec.Struct, frozen=True, gc=False):
    """Runnable work lacks only a slot, its operator's turn, its retry's due time, or a wake-up."""

    position: int
    paused: bool
    runnable: tuple[str, ...]
    work: tuple[WorkProgress, ...]


class ReadinessFold:
    def __init__(self, graph_id: str) -> None:
        self.state = GraphState(graph_id)

    def apply(self, frames: Iterable[Frame]) -> None:
        apply_frames(self.state, frames)

    def snapshot(self) -> Readiness:
        return readiness_of(self.state)


def readiness_of(state: GraphState) -> Readiness:
    work = [describe(state, node) for node in state.nodes.values()]
    runnable = [row.work_id for row in work if row.state == "pending" and not row.deferred]
    return Readiness(state.position, state.paused, tuple(runnable), tuple(work))
