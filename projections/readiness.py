"""The readiness view: which work is runnable, and why the rest waits."""

from collections.abc import Iterable
from itertools import islice

import msgspec

from ..eventlog.frames import Frame
from .state.apply import apply_frames
from .state.deferrals import WorkProgress, describe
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
        # The last snapshot's rows. Those of completed work hold until an event touches it.
        self._rows: dict[str, WorkProgress] = {}

    def apply(self, frames: Iterable[Frame]) -> None:
        apply_frames(self.state, frames)

    def snapshot(self) -> Readiness:
        state, rows = self.state, self._rows
        added = islice(reversed(state.nodes), len(state.nodes) - len(rows))
        for work_id in dict.fromkeys(
            [*reversed([*added]), *(state.changed or ()), *state.incomplete]
        ):
            rows[work_id] = describe(state, state.nodes[work_id])
        state.changed = {}
        return _readiness(state, tuple(rows.values()))


def readiness_of(state: GraphState) -> Readiness:
    return _readiness(state, tuple([describe(state, node) for node in state.nodes.values()]))


def _readiness(state: GraphState, work: tuple[WorkProgress, ...]) -> Readiness:
    rows = work if state.incomplete else ()
    runnable = [row.work_id for row in rows if row.state == "pending" and not row.deferred]
    return Readiness(state.position, state.paused, tuple(runnable), work)
