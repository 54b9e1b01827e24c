"""The readiness view: which work is runnable, and why the rest waits."""

import msgspec

from .state.apply import Progress
from .state.explain import WorkProgress, describe


class Readiness(msgspec.Struct, frozen=True, gc=False):
    """Runnable work lacks only a slot, its operator's turn, its retry's due time, or a wake-up."""

    position: int
    paused: bool
    runnable: tuple[str, ...]
    work: tuple[WorkProgress, ...]


class ReadinessFold(Progress):
    def snapshot(self) -> Readiness:
        work = [describe(self, node) for node in self.nodes.values()]
        runnable = [row.work_id for row in work if row.state == "pending" and not row.deferred]
        return Readiness(self.position, self.paused, tuple(runnable), tuple(work))
