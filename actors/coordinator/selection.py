"""Choosing what starts next. Slots go to the highest priority, and round the graphs in turn."""

import itertools
from functools import partial

from ...projections.state.nodes import Node, Ref
from ...projections.state.phases import WAITING
from .queues import PriorityQueue
from .review import forget_backoff
from .state import MAX_LOST_PLANS, ActiveAttempt, Context, Drive


class Selection:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._serials = itertools.count()
        self._rotation = PriorityQueue[Drive](self._serials)
        # A limited agent → the drives that wait for their turn at it.
        self._agent_queues: dict[str, PriorityQueue[Drive]] = {}
        self._rate_timers: set[str] = set()

    @property
    def has_entrants(self) -> bool:
        return bool(self._rotation.entries or self._agent_queues)

    def enter(self, drive: Drive) -> None:
        if drive.frontier.lanes and self.has_work(drive):
            priority, known = drive.frontier.top_priority(), self._rotation.entries.get(drive)
            if known is None or -known[0] < priority:
                self._rotation.put(drive, priority)

    def leave(self, drive: Drive) -> None:
        for queue in (self._rotation, *self._agent_queues.values()):
            queue.discard(drive)

    def has_work(self, drive: Drive) -> bool:
        if not (drive.frontier.lanes and self._may_start(drive)):
            return False
        return self._allows_new(drive) or bool(drive.frontier.agents(allow_new=False))

    def is_limited(self, drive: Drive) -> bool:
        """Whether only `max_new_activations` keeps some work from starting."""
        is_open = self._may_start(drive) and not drive.state.closed
        return is_open and not self._allows_new(drive) and bool(drive.frontier.agents(True))

    def select(self) -> dict[Drive, list[ActiveAttempt]]:
        context, rotation = self._context, self._rotation
        slots, now = context.slots, context.now
        selected: dict[Drive, list[ActiveAttempt]] = {}

        offered: list[str] = []

        def admits(agent: str, priority: int) -> bool:
            if agent not in slots.limits:
                return True
            queue = self._agent_queues.setdefault(agent, PriorityQueue(self._serials))
            if drive not in queue.entries or -queue.entries[drive][0] < priority:
                queue.put(drive, priority)
            if slots.admits(agent, now):
                is_its_turn = queue.first()[2] is drive
            else:
                is_its_turn = drive.borrows and slots.admits(agent, now, borrows=True)
            if is_its_turn:
                offered.append(agent)
            return is_its_turn

        while slots.free > 0:
            if self._agent_queues:
                self._call_up()
            if not rotation.entries:
                break
            rank, _, drive = rotation.first()
            rotation.discard(drive)
            if not (drive.frontier.lanes and self._may_start(drive)):
                continue
            offered.clear()
            node = drive.frontier.best(self._allows_new(drive), admits if slots.limits else None)
            if node is not None and node.spec.priority < -rank:
                rotation.put(drive, node.spec.priority)  # Its most urgent work cannot start.
                continue
            for agent in offered:  # It has had its turn, whichever work it took.
                self._agent_queues[agent].discard(drive)
            if node is None:
                continue
            planned = selected.setdefault(drive, [])
            planned.append(self._plan(drive, node))
            # With no rival and no limits, it needs no turns.
            while (
                slots.free > 0 and drive.frontier.lanes and not (rotation.entries or slots.limits)
            ):
                if (node := drive.frontier.best(self._allows_new(drive), None)) is None:
                    break
                planned.append(self._plan(drive, node))
            if drive.frontier.lanes:
                rotation.put(drive, drive.frontier.top_priority())
        return selected

    def _plan(self, drive: Drive, node: Node) -> ActiveAttempt:
        context = self._context
        drive.frontier.take(node)
        drive.new_claims += node.claim is None
        if drive.backoffs:
            forget_backoff(context, drive, node.work_id)
        if context.slots.limits:
            context.slots.plan_start(node.spec.agent)
        return context.start_attempt(drive, node, "planned")

    def _call_up(self) -> None:
        """For each limited agent that has room, put the drive whose turn it is in the rotation."""
        context, slots = self._context, self._context.slots
        for agent, queue in list(self._agent_queues.items()):
            while queue.entries and not self._wants(queue.first()[2], agent):
                queue.discard(queue.first()[2])
            called: Drive | None = None
            if not queue.entries:
                del self._agent_queues[agent]
            elif slots.admits(agent, context.now):
                called = queue.first()[2]
            elif slots.admits(agent, context.now, borrows=True):
                borrowers = (each for each in queue.entries if each.borrows)
                called = next((each for each in borrowers if self._wants(each, agent)), None)
            elif slots.next_start[agent] > context.now and agent not in self._rate_timers:
                self._rate_timers.add(agent)
                context.timers.add(
                    slots.next_start[agent], partial(self._rate_timers.remove, agent)
                )
            if called is not None and called not in self._rotation.entries:
                self._rotation.put(called, called.frontier.top_priority())

    def _wants(self, drive: Drive, agent: str) -> bool:
        return self._may_start(drive) and agent in drive.frontier.agents(self._allows_new(drive))

    def _may_start(self, drive: Drive) -> bool:
        state = drive.state
        return drive.active and not (
            state.paused
            or state.over_budget
            or drive.write_failed
            or drive.lost_plans >= MAX_LOST_PLANS
            or self._context.closing
        )

    def _allows_new(self, drive: Drive) -> bool:
        limit = self._context.settings.max_new_activations
        return not drive.state.closed and (limit is None or drive.new_claims < limit)


def unlocked_by(drive: Drive, results: dict[str, Ref]) -> list[Node]:
    """Work whose last missing inputs are among `results`, so that it can share their commit.

    Only a shortcut: what it leaves out starts one commit later, and the store checks the rest.
    """
    nodes = drive.state.nodes
    ticks: dict[str, int] = {}
    unlocked: list[Node] = []
    for result_id in results:
        for work_id in nodes[result_id].dependents:
            count = ticks[work_id] = ticks.get(work_id, 0) + 1
            node = nodes[work_id]
            if (
                node.missing == count
                and node.phase == WAITING
                and not (node.spec.approval or node.spec.not_before or node.claim or node.is_group)
            ):
                unlocked.append(node)
    return unlocked
