"""What the coordinator remembers beyond the log. All of it may be lost in a crash."""

import itertools
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Literal

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.events import WorkAdded
from ...eventlog.lookups import add_counts
from ...projections.content.failures import ReadPayload
from ...projections.content.reports import Report
from ...projections.content.values import Heads
from ...projections.state.checks.claims import run_ended
from ...projections.state.graph import GraphState
from ...projections.state.inputs import ResolvedInput
from ...projections.state.nodes import Claim, Node, Ref
from ..protocol.commands import Command
from ..protocol.limits import Limit, shares_of, value_of
from ..protocol.messages import Effect, Respond, WakeUp
from ..protocol.run_messages import AskPermit
from .frontier import Frontier
from .slots import SLOT, Shares, Slots
from .timers import Timers

# This many plans in a row lost to conflicts make a drive stale.
MAX_LOST_PLANS = 8

Stage = Literal["planned", "inspecting", "running", "ended"]
StopCause = Literal["stop", "timeout", "pause", "close"]
# Whose turn a graph takes: the digests of one of its labels, or of all.
Tenant = bytes


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """`agents` is None when only the executor knows them.

    With `prepares_inline`, provisioning and rendering run no host code, so the step does them.
    """

    new_id: Callable[[], str]
    clock: Callable[[], float]
    agents: Collection[str] | None = None
    # Then delays and rates run on that clock too. Timeouts never do.
    is_clock_fake: bool = False
    limits: Mapping[str, tuple[Limit, ...]] = {}
    # See `Slots`.
    starts: Mapping[bytes, tuple[float, float]] = {}
    keep_start: Callable[[bytes, float], object] = lambda key, interval: None
    # By name, work with the options that `@agent` gave.
    options: Mapping[str, WorkAdded] = {}
    has_shared_budgets: Callable[[], bool] = bool
    on_shared_budget: Callable[[], object] = bool
    prepares_inline: bool = True
    max_concurrency: int = 32
    max_new_activations: int | None = None
    has_supervisor: bool = False
    max_supervisor_turns: int = 100
    stop_grace: float = 2.0
    version: str | None = None


class Drive:
    """One graph. It is `active` from a wake-up until it is idle."""

    def __init__(self, state: GraphState) -> None:
        self.state = state
        self.graph_id = state.graph_id
        # Work to look at again. The fold adds to it too.
        self.to_review: dict[str, None] = dict.fromkeys(state.incomplete)
        state.changed = self.to_review
        self.frontier = Frontier()
        self.heads: Heads = {}
        self.attempts: dict[str, ActiveAttempt] = {}
        # Those of them that have watched a wait.
        self.watching: dict[ActiveAttempt, None] = {}
        # Work id → its timer, or 0 once the retry is due.
        self.backoffs: dict[str, int] = {}
        self.timed_backoffs = 0
        # Work that is not tried again before the next wake-up.
        self.set_aside: set[str] = set()
        # The limits of its budget that the host was told nothing feeds.
        self.unfed_limits: set[str] = set()
        self.winding_up: set[str] = set()
        self.open_proposals = 0
        # After a failed write, nothing starts until what it held is written. That waits here.
        self.write_failed = False
        self.unwritten: list[Proposal] | None = None
        self.is_passing_deadlines = False
        self.active = False
        self.in_store = True
        self.waiters: dict[object, WakeUp] = {}
        self.new_claims = 0
        self.lost_plans = 0
        # The wake and attempt ids of the supervisor turn that runs.
        self.turn: tuple[str, str] | None = None
        self.turn_backoff: Literal["waiting", "over"] | None = None

    @property
    def borrows(self) -> bool:
        return any(wait.lender is not None for wait in self.waiters.values())

    @property
    def is_stale(self) -> bool:
        return self.lost_plans >= MAX_LOST_PLANS


class ActiveAttempt(msgspec.Struct, eq=False):
    """One attempt, from the moment it is selected until its end is committed."""

    ticket: int
    drive: Drive
    node: Node
    stage: Stage
    shares: Shares
    claim: Claim | None = None
    attempt: int = 0
    inputs: list[ResolvedInput] = []
    revision: int = 0
    spec_position: int = 0
    holds_slot: bool = True
    stop_cause: StopCause | None = None
    # The executor says that its outcome is on the way.
    finished: bool = False
    timer: int = 0
    # The names of the waits that it watches, each with its receipt.
    watches: dict[str, object] = {}
    # What it emitted after it was told to stop. That counts only if a step then ends, or the run
    # turns out to have ended in time, since no later attempt would emit it again.
    late_reports: list[Report] = []
    # By number, the permits that its steps hold, and those that they wait for.
    permits: dict[int, "Permit"] = {}
    asks: dict[int, "Permit"] = {}


class Permit(msgspec.Struct, eq=False):
    """For one call of a step that has limits."""

    active: ActiveAttempt
    request: AskPermit
    shares: Shares
    receipt: object


class Proposal(msgspec.Struct):
    """A command for the store. `on_reply` gets its result or its refusal."""

    drive: Drive
    command: Command[object]
    on_reply: Callable[[object], None] | None
    is_start: bool = False
    # The attempt that it comes from.
    origin: ActiveAttempt | None = None
    ends_attempt: bool = False
    # The completed terminal that it carries, with its payload.
    result: tuple[Ref, bytes | None] | None = None


class Context:
    """What all drives share."""

    def __init__(self, settings: Settings, read: ReadPayload) -> None:
        self.settings = settings
        self.read = read
        self.now = 0.0
        self.closing = False
        self.timers = Timers()
        # On the clock of `steady`.
        self.delays = Timers()
        self.slots = Slots(settings.max_concurrency, settings.starts, settings.keep_start)
        # Attempts that wait for a permit, and how many of those each tenant has.
        self.waiting: dict[ActiveAttempt, Tenant] = {}
        self.waiting_tenants: dict[Tenant, int] = {}
        # Attempts of an earlier host that may have yet to say which permits they hold.
        self.adoptions = 0
        by = [limit.by for limits in settings.limits.values() for limit in limits if limit.by]
        self._tenant_labels = dict.fromkeys(["tenant", *by])
        self.attempts: dict[int, ActiveAttempt] = {}
        self.outbox: list[Proposal] = []
        self.effects: list[Effect] = []
        # Attempts that may be owed an outcome, with the steps whose ends were just committed.
        self.hearing: dict[ActiveAttempt, list[tuple[str, object]]] = {}
        # Drives in which something happened since the last plan.
        self.touched: dict[Drive, None] = {}
        self._tickets = itertools.count(1)

    def propose(
        self,
        drive: Drive,
        command: Command[object],
        on_reply: Callable[[object], None] | None = None,
        origin: ActiveAttempt | None = None,
    ) -> Proposal:
        proposal = Proposal(drive, command, on_reply, False, origin)
        drive.open_proposals += 1
        self.outbox.append(proposal)
        return proposal

    @property
    def steady(self) -> float:
        return self.settings.clock() if self.settings.is_clock_fake else self.now

    def tenant(self, drive: Drive) -> Tenant:
        if labels := drive.state.labels:
            for name in self._tenant_labels:
                if value := value_of(name, labels):
                    return value
        return b"".join(labels)

    def shares(self, drive: Drive | None, agent: str) -> Shares:
        """Empty for work that lacks a label, which `begin_starts` refuses."""
        if (limits := self.settings.limits.get(agent)) is None:
            return ()
        try:
            return shares_of(limits, drive.state.labels if drive else ())
        except GraphError:
            return ()

    def await_permit(self, permit: Permit) -> Tenant:
        active = permit.active
        active.asks[permit.request.number] = permit
        if active not in self.waiting:
            tenant = self.waiting[active] = self.tenant(active.drive)
            add_counts(self.waiting_tenants, [(tenant, 1)])
            self.slots.release(())
        return self.waiting[active]

    def stop_awaiting(self, permit: Permit) -> None:
        active = permit.active
        del active.asks[permit.request.number]
        if not active.asks:
            add_counts(self.waiting_tenants, [(self.waiting.pop(active), -1)])
            self.slots.take(())
            self.slots.freed[SLOT] = None

    def drop_permit(self, permit: Permit) -> None:
        if permit.active.permits.pop(permit.request.number, None):
            self.slots.release(permit.shares, slots=0)
        else:
            self.stop_awaiting(permit)
        if permit.receipt is not None:
            self.answer(permit.receipt, run_ended(permit.active.node.work_id))

    def lacks_agent(self, node: Node) -> bool:
        agents = self.settings.agents
        return agents is not None and node.spec.agent not in agents

    def answer(self, waiter: object, value: object = None) -> None:
        if waiter is not None:
            self.effects.append(Respond(waiter, value))

    def after(self, seconds: float, drive: Drive, action: Callable[[], None]) -> int:
        return self.timers.add(self.now + seconds, partial(self._act, drive, action))

    def delay(self, seconds: float, drive: Drive, action: Callable[[], None]) -> int:
        """As `after`, for what a fake clock brings about."""
        return self.delays.add(self.steady + seconds, partial(self._act, drive, action))

    def _act(self, drive: Drive, action: Callable[[], None]) -> None:
        self.touched[drive] = None
        action()

    def start_attempt(self, drive: Drive, node: Node, stage: Stage) -> ActiveAttempt:
        active = ActiveAttempt(
            next(self._tickets), drive, node, stage, self.shares(drive, node.spec.agent)
        )
        self.attempts[active.ticket] = drive.attempts[node.work_id] = active
        self.slots.take(active.shares)
        return active

    def set_timer(self, active: ActiveAttempt, seconds: float, action: Callable[[], None]) -> None:
        self.clear_timer(active)
        active.timer = self.after(seconds, active.drive, action)

    def clear_timer(self, active: ActiveAttempt) -> None:
        if active.timer:
            self.timers.cancel(active.timer)
            active.timer = 0

    def release_slot(self, active: ActiveAttempt) -> None:
        if active.holds_slot:
            active.holds_slot = False
            self.slots.release(active.shares)

    def end(self, active: ActiveAttempt) -> None:
        """Free what it held. Whatever starts in its place commits after its end does."""
        active.stage = "ended"
        if active.timer:
            self.clear_timer(active)
        active.drive.watching.pop(active, None)
        while active.watches:
            self.answer(active.watches.popitem()[1], run_ended(active.node.work_id))
        for permit in (*active.permits.values(), *active.asks.values()):
            self.drop_permit(permit)
        self.release_slot(active)
        active.drive.frontier.free_operator(active.node)

    def forget_attempt(self, active: ActiveAttempt) -> None:
        """Forget the attempt, and look at its work afresh."""
        if active.stage != "ended":
            self.end(active)
        del self.attempts[active.ticket], active.drive.attempts[active.node.work_id]
        active.drive.to_review[active.node.work_id] = None
