"""Choosing what starts next. Slots go to the highest priority, and round the tenants in turn.

What needs the same shares for the same tenant stands in one line. A line that must wait is set
aside whole, so the length of a backlog costs nothing.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Literal, NamedTuple

from ...eventlog.errors import GraphError
from ...eventlog.limits import MAX_SAFE_INTEGER
from ...projections.state.nodes import Node, Ref
from ...projections.state.phases import WAITING
from ..protocol.run_messages import AskPermit, ReturnPermit
from . import permits
from .queues import PriorityQueue
from .review import forget_backoff
from .slots import SLOT, Shares
from .state import MAX_LOST_PLANS, ActiveAttempt, Context, Drive, Permit, Tenant

# Each attempt that waits for a permit may hold a thread.
MAX_WAITING_ATTEMPTS = 1000
_FEWER_WAITING = b"waiting"
_BEFORE_ALL_WORK = 2 * MAX_SAFE_INTEGER + 1


class _Line(NamedTuple):
    shares: Shares
    tenant: Tenant
    # Work borrows if an agent waits for its graph.
    kind: Literal["work", "borrowing", "steps"]


class Selection:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._serials = itertools.count()
        self._lines: dict[_Line, PriorityQueue[Drive | Permit]] = {}
        # Each line is in the rotation, or else waits for the share with that key.
        self._rotation = PriorityQueue[_Line](self._serials)
        self._blocked: dict[bytes, PriorityQueue[_Line]] = {}
        self._key_of: dict[_Line, bytes] = {}
        self._rate_timers: set[tuple[bytes, float]] = set()

    @property
    def has_entrants(self) -> bool:
        return bool(self._rotation.entries or (self._blocked and self._context.slots.freed))

    def enter(self, drive: Drive) -> None:
        if drive.frontier.lanes and self._may_start(drive):
            allows_new = self._allows_new(drive)
            for (agent, is_new), lane in drive.frontier.lanes.items():
                if allows_new or not is_new:
                    self._join(self._line_of(drive, agent), drive, -lane.first()[0])

    def takes_at_once(self, permit: Permit) -> bool:
        """Hold it, unless it must wait or others do."""
        context = self._context
        for share in permit.shares:
            if share.key in self._blocked or not context.slots.admits(share, context.steady):
                return False
        if not context.adoptions:
            permits.hold(context, permit)
        return not context.adoptions

    def returns_at_once(self, permit: Permit | None) -> bool:
        """Drop it, unless that may let another go on."""
        if permit is None or permit.request.is_remote:
            return False
        blocked = self._blocked
        if blocked and (SLOT in blocked or any(share.key in blocked for share in permit.shares)):
            return False
        self._context.drop_permit(permit)
        return True

    def on_permit(
        self, active: ActiveAttempt, request: AskPermit | ReturnPermit, receipt: object
    ) -> None:
        context = self._context
        if isinstance(request, ReturnPermit):
            if known := active.permits.get(request.number) or active.asks.get(request.number):
                context.drop_permit(known)
        elif isinstance(permit := permits.permit_for(active, request, receipt), GraphError):
            context.answer(receipt, permit)
        elif request.is_held:
            permits.hold_again(context, permit)
        elif self.takes_at_once(permit):
            permits.reply(context, permit)
        else:
            context.touched[active.drive] = None
            line = _Line(permit.shares, context.await_permit(permit), "steps")
            self._join(line, permit, _BEFORE_ALL_WORK + active.node.spec.priority)

    def has_work(self, drive: Drive) -> bool:
        if not (drive.frontier.lanes and self._may_start(drive)):
            return False
        return self._allows_new(drive) or bool(drive.frontier.agents(allow_new=False))

    def is_limited(self, drive: Drive) -> bool:
        """Whether only `max_new_activations` keeps some work from starting."""
        is_open = self._may_start(drive) and not drive.state.closed
        return is_open and not self._allows_new(drive) and bool(drive.frontier.agents(True))

    def select(self) -> dict[Drive, list[ActiveAttempt]]:
        rotation, slots = self._rotation, self._context.slots
        selected: dict[Drive, list[ActiveAttempt]] = {}
        while slots.free > 0:
            while slots.freed:
                if (key := slots.freed.popitem()[0]) in self._blocked:
                    self._call_up(key)
            if _FEWER_WAITING in self._blocked:
                self._call_up(_FEWER_WAITING)
            if not rotation.entries:
                break
            line = rotation.first()[2]
            if (key := self._obstacle(line)) is not None:
                self._key_of[line] = key
                rotation.move(line, self._blocked.setdefault(key, PriorityQueue(self._serials)))
            elif planned := self._serve(line):
                selected.setdefault(planned[0].drive, []).extend(planned)
            for share in line.shares:  # It may have left room for the next.
                slots.freed[share.key] = None
        return selected

    def _line_of(self, drive: Drive, agent: str) -> _Line:
        context = self._context
        kind = "borrowing" if drive.waiters and drive.borrows else "work"
        return _Line(context.shares(drive, agent), context.tenant(drive), kind)

    def _join(self, line: _Line, member: Drive | Permit, priority: int) -> None:
        if (members := self._lines.get(line)) is None:
            members = self._lines[line] = PriorityQueue(self._serials)
        if members.promote(member, priority):
            key = self._key_of.get(line)
            queue = self._rotation if key is None else self._blocked[key]
            if queue.promote(line, priority) and key is not None:
                self._context.slots.freed[key] = None

    def _serve(self, line: _Line) -> list[ActiveAttempt]:
        """Its first member has a turn. Those that want none any more leave only here."""
        members, planned = self._lines[line], list[ActiveAttempt]()
        rank, _, first = members.first()
        has_had_turn = False
        # The line had its place from a member that has gone.
        if rank == self._rotation.entries[line][0]:
            members.discard(first)
            if isinstance(first, Permit):
                if has_had_turn := first.active.asks.get(first.request.number) is first:
                    self._grant(first)
            elif first.frontier.lanes and self._may_start(first):
                node = first.frontier.best(
                    self._allows_new(first), partial(self._is_in, line, first)
                )
                if node is not None and node.spec.priority >= -rank:
                    planned, has_had_turn = [self._plan(first, node)], True
                    if not (members.entries or line.shares):
                        planned += self._plan_unrivalled(first)
                self.enter(first)
        if has_had_turn or not members.entries:
            self._rotation.discard(line)
        if members.entries:
            self._rotation.put(line, -members.first()[0])
        else:
            del self._lines[line]
        return planned

    def _plan_unrivalled(self, drive: Drive) -> Iterator[ActiveAttempt]:
        """With nobody to take turns with, a graph fills the slots without queueing for each."""
        context, frontier = self._context, drive.frontier
        if len(self._lines) == 1 and not context.waiting:
            while context.slots.free > 0 and len(frontier.lanes) == 1:
                if (node := frontier.best(self._allows_new(drive), self._is_unlimited)) is None:
                    return
                yield self._plan(drive, node)

    def _is_unlimited(self, agent: str) -> bool:
        return agent not in self._context.settings.limits

    def _grant(self, permit: Permit) -> None:
        """If its labels have changed while it waited, it asks again under the new ones."""
        asked = permit.active, permit.request, permit.receipt
        if isinstance(now := permits.permit_for(*asked), Permit) and now.shares == permit.shares:
            permits.grant(self._context, permit)
        else:
            self._context.stop_awaiting(permit)
            self.on_permit(*asked)

    def _is_in(self, line: _Line, drive: Drive, agent: str) -> bool:
        return self._line_of(drive, agent) == line

    def _plan(self, drive: Drive, node: Node) -> ActiveAttempt:
        context = self._context
        drive.frontier.take(node)
        drive.new_claims += node.claim is None
        if drive.backoffs:
            forget_backoff(context, drive, node.work_id)
        active = context.start_attempt(drive, node, "planned")
        if active.shares:
            context.slots.plan_start(active.shares)
        return active

    def _obstacle(self, line: _Line, only: bytes | None = None) -> bytes | None:
        """The key of what it must wait for."""
        context, slots, borrows = self._context, self._context.slots, line.kind == "borrowing"
        for share in line.shares:
            if only in (None, share.key) and not slots.admits(share, context.steady, borrows):
                timer = share.key, slots.next_start(share)
                if timer[1] > context.steady and timer not in self._rate_timers:
                    self._rate_timers.add(timer)
                    context.delays.add(timer[1], partial(self._on_rate, timer))
                return SLOT if borrows else share.key  # It must not queue behind who cannot borrow.
        if line.kind == "steps":
            return SLOT if context.adoptions else None
        # The slots that waiting attempts have left are for other tenants.
        if slots.free > len(context.waiting):
            return None
        if len(context.waiting) >= MAX_WAITING_ATTEMPTS:
            return _FEWER_WAITING
        return SLOT if line.tenant in context.waiting_tenants else None

    def _on_rate(self, timer: tuple[bytes, float]) -> None:
        self._rate_timers.remove(timer)
        self._context.slots.freed |= {timer[0]: None, SLOT: None}

    def _call_up(self, key: bytes) -> None:
        """The next line that waits for a share with room, or all that wait for a slot."""
        queue = self._blocked[key]
        for line in list(queue.entries) if key == SLOT else [queue.first()[2]]:
            if key == SLOT or self._obstacle(line, key) != key:
                queue.move(line, self._rotation)
                del self._key_of[line]
        if not queue.entries:
            del self._blocked[key]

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
