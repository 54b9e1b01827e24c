"""What the coordinator remembers beyond the log. All of it may be lost in a crash."""

import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Literal

import msgspec

from ...eventlog.events import WorkAdded
from ...projections.content.failures import ReadPayload
from ...projections.content.reports import Report
from ...projections.content.values import Heads
from ...projections.state.checks.claims import run_ended
from ...projections.state.graph import GraphState
from ...projections.state.inputs import ResolvedInput
from ...projections.state.nodes import Claim, Node, Ref
from ..protocol.commands import Command
from ..protocol.messages import Effect, Respond, WakeUp
from .frontier import Frontier
from .slots import AgentLimits, Slots
from .timers import Timers

# This many plans in a row lost to conflicts make a drive stale.
MAX_LOST_PLANS = 8

Stage = Literal["planned", "inspecting", "running", "ended"]
StopCause = Literal["stop", "timeout", "pause", "close"]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """`agents` is None when only the executor knows them.

    With `prepares_inline`, provisioning and rendering run no host code, so the step does them.
    """

    new_id: Callable[[], str]
    clock: Callable[[], float]
    agents: Collection[str] | None = None
    limits: Mapping[str, AgentLimits] = {}
    # By name, work with the options that `@agent` gave.
    options: Mapping[str, WorkAdded] = {}
    has_shared_budgets: Callable[[], bool] = bool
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
    # What it emitted after it was told to stop. That counts only if a step then ends, since no
    # later attempt would emit it again.
    late_reports: list[Report] = []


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
        self.slots = Slots(settings.max_concurrency, settings.limits)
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

    def lacks_agent(self, node: Node) -> bool:
        agents = self.settings.agents
        return agents is not None and node.spec.agent not in agents

    def answer(self, waiter: object, value: object = None) -> None:
        if waiter is not None:
            self.effects.append(Respond(waiter, value))

    def after(self, seconds: float, drive: Drive, action: Callable[[], None]) -> int:
        def act() -> None:
            self.touched[drive] = None
            action()

        return self.timers.add(self.now + seconds, act)

    def start_attempt(self, drive: Drive, node: Node, stage: Stage) -> ActiveAttempt:
        active = ActiveAttempt(next(self._tickets), drive, node, stage)
        self.attempts[active.ticket] = drive.attempts[node.work_id] = active
        self.slots.take(node.spec.agent)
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
            self.slots.release(active.node.spec.agent)

    def end(self, active: ActiveAttempt) -> None:
        """Free what it held. Whatever starts in its place commits after its end does."""
        active.stage = "ended"
        if active.timer:
            self.clear_timer(active)
        active.drive.watching.pop(active, None)
        while active.watches:
            self.answer(active.watches.popitem()[1], run_ended(active.node.work_id))
        self.release_slot(active)
        active.drive.frontier.free_operator(active.node)

    def forget_attempt(self, active: ActiveAttempt) -> None:
        """Forget the attempt, and look at its work afresh."""
        if active.stage != "ended":
            self.end(active)
        del self.attempts[active.ticket], active.drive.attempts[active.node.work_id]
        active.drive.to_review[active.node.work_id] = None
