"""Choosing what starts next. Free slots go round the graphs in turn."""

from collections import OrderedDict
from functools import partial

from ...projections.state.nodes import Node, Ref
from ...projections.state.phases import WAITING
from .review import forget_backoff
from .state import MAX_LOST_PLANS, Context, Drive, Flight


class Selection:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._rotation: OrderedDict[Drive, None] = OrderedDict()
        # Agent → the drives whose work waits for that agent's limits.
        self._blocked: dict[str, OrderedDict[Drive, None]] = {}
        self._rate_timers: set[str] = set()

    @property
    def has_entrants(self) -> bool:
        return bool(self._rotation or self._blocked)

    def enter(self, drive: Drive) -> None:
        if drive.frontier.lanes and drive not in self._rotation and self.has_work(drive):
            self._rotation[drive] = None

    def leave(self, drive: Drive) -> None:
        self._rotation.pop(drive, None)
        for drives in self._blocked.values():
            drives.pop(drive, None)

    def has_work(self, drive: Drive) -> bool:
        if not (drive.frontier.lanes and self._may_start(drive)):
            return False
        return self._allows_new(drive) or bool(drive.frontier.agents(allow_new=False))

    def is_limited(self, drive: Drive) -> bool:
        """Whether only `max_new_activations` keeps some work from starting."""
        is_open = self._may_start(drive) and not drive.progress.closed
        return is_open and not self._allows_new(drive) and bool(drive.frontier.agents(True))

    def select(self) -> dict[Drive, list[Flight]]:
        context, rotation = self._context, self._rotation
        slots, now = context.slots, context.now
        selected: dict[Drive, list[Flight]] = {}

        def admits(agent: str) -> bool:
            return slots.admits(agent, now) or (
                drive.borrows and slots.admits(agent, now, borrows=True)
            )

        while slots.free > 0:
            if self._blocked:
                self._unblock()
            if not rotation:
                break
            drive = rotation.popitem(last=False)[0]
            if not (drive.frontier.lanes and self._may_start(drive)):
                continue
            node = drive.frontier.pick(self._allows_new(drive), admits)
            if node is None:
                for agent in drive.frontier.agents(self._allows_new(drive)):
                    self._blocked.setdefault(agent, OrderedDict())[drive] = None
                continue
            drive.new_claims += node.claim is None
            if drive.backoffs:
                forget_backoff(context, drive, node.work_id)
            slots.plan_start(node.spec.agent)
            selected.setdefault(drive, []).append(context.take_off(drive, node, "planned"))
            rotation[drive] = None
        return selected

    def _unblock(self) -> None:
        context = self._context
        for agent, drives in list(self._blocked.items()):
            next_start = context.slots.next_start[agent]
            if not drives:
                del self._blocked[agent]
            elif context.slots.admits(agent, context.now):
                self._rotation.setdefault(drives.popitem(last=False)[0])
            elif context.slots.admits(agent, context.now, borrows=True):
                if borrower := next((drive for drive in drives if drive.borrows), None):
                    del drives[borrower]
                    self._rotation.setdefault(borrower)
            elif next_start > context.now and agent not in self._rate_timers:
                self._rate_timers.add(agent)
                context.timers.add(next_start, partial(self._rate_timers.remove, agent))

    def _may_start(self, drive: Drive) -> bool:
        return drive.active and not (
            drive.progress.paused or drive.lost_plans >= MAX_LOST_PLANS or self._context.closing
        )

    def _allows_new(self, drive: Drive) -> bool:
        limit = self._context.settings.max_new_activations
        return not drive.progress.closed and (limit is None or drive.new_claims < limit)


def unlocked_by(drive: Drive, results: dict[str, Ref]) -> list[Node]:
    """Work whose last missing inputs are among `results`, so that it can share their commit.

    Only a shortcut: what it leaves out starts one commit later, and the store checks the rest.
    """
    nodes = drive.progress.nodes
    ticks: dict[str, int] = {}
    unlocked: list[Node] = []
    for result_id in results:
        for work_id in nodes[result_id].dependents or ():
            count = ticks[work_id] = ticks.get(work_id, 0) + 1
            node = nodes[work_id]
            if (
                node.missing == count
                and node.phase == WAITING
                and not (node.spec.approval or node.is_group)
            ):
                unlocked.append(node)
    return unlocked
