"""What the coordinator remembers beyond the log. All of it may be lost in a crash."""

import itertools
import time
from collections.abc import Callable, Collection, Mapping
from typing import Literal

import msgspec

from ...projections.content.failures import ReadPayload
from ...projections.state.apply import Progress
from ...projections.state.inputs import ResolvedInput
from ...projections.state.nodes import Claim, Node, Ref
from ..store.transaction import Command
from .frontier import Frontier
from .messages import Answer, Effect, WakeUp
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
    clock: Callable[[], float] = time.time
    agents: Collection[str] | None = None
    limits: Mapping[str, AgentLimits] = {}
    prepares_inline: bool = True
    max_concurrency: int = 32
    max_new_activations: int | None = None
    has_supervisor: bool = False
    max_supervisor_turns: int = 100
    stop_grace: float = 2.0
    version: str | None = None


class Drive:
    """One graph. It is `active` from a wake-up until it is idle."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.graph_id = progress.graph_id
        # Work to look at again. The fold adds to it too.
        self.to_review: dict[str, None] = dict.fromkeys(progress.incomplete)
        progress.changed = self.to_review
        self.frontier = Frontier()
        self.flights: dict[str, Flight] = {}
        # Work id → its timer, or 0 once the retry is due.
        self.backoffs: dict[str, int] = {}
        self.timed_backoffs = 0
        # Work that is not tried again before the next wake-up.
        self.set_aside: set[str] = set()
        self.winding_up: set[str] = set()
        self.open_proposals = 0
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


class Flight(msgspec.Struct):
    """One attempt, from the moment it is selected until its end is committed."""

    ticket: int
    drive: Drive
    node: Node
    stage: Stage
    claim: Claim | None = None
    attempt: int = 0
    inputs: list[ResolvedInput] = []
    revision: int = 0
    holds_slot: bool = True
    stop_cause: StopCause | None = None
    # The executor says that its outcome is on the way.
    finished: bool = False
    timer: int = 0


class Proposal(msgspec.Struct):
    """A command for the store. `on_reply` gets its result or its refusal."""

    drive: Drive
    command: Command
    on_reply: Callable[[object], None] | None
    is_start: bool = False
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
        self.flights: dict[int, Flight] = {}
        self.outbox: list[Proposal] = []
        self.effects: list[Effect] = []
        # Drives in which something happened since the last plan.
        self.touched: dict[Drive, None] = {}
        self._tickets = itertools.count(1)

    def propose(
        self, drive: Drive, command: Command, on_reply: Callable[[object], None] | None = None
    ) -> Proposal:
        proposal = Proposal(drive, command, on_reply)
        drive.open_proposals += 1
        self.outbox.append(proposal)
        return proposal

    def lacks_agent(self, node: Node) -> bool:
        agents = self.settings.agents
        return agents is not None and node.spec.agent not in agents

    def answer(self, waiter: object, value: object = None) -> None:
        if waiter is not None:
            self.effects.append(Answer(waiter, value))

    def after(self, seconds: float, drive: Drive, action: Callable[[], None]) -> int:
        def act() -> None:
            self.touched[drive] = None
            action()

        return self.timers.add(self.now + seconds, act)

    def take_off(self, drive: Drive, node: Node, stage: Stage) -> Flight:
        flight = Flight(next(self._tickets), drive, node, stage)
        self.flights[flight.ticket] = drive.flights[node.work_id] = flight
        self.slots.take(node.spec.agent)
        return flight

    def set_timer(self, flight: Flight, seconds: float, action: Callable[[], None]) -> None:
        self.clear_timer(flight)
        flight.timer = self.after(seconds, flight.drive, action)

    def clear_timer(self, flight: Flight) -> None:
        if flight.timer:
            self.timers.cancel(flight.timer)
            flight.timer = 0

    def release_slot(self, flight: Flight) -> None:
        if flight.holds_slot:
            flight.holds_slot = False
            self.slots.release(flight.node.spec.agent)

    def end(self, flight: Flight) -> None:
        """Free what it held. Whatever starts in its place commits after its end does."""
        flight.stage = "ended"
        if flight.timer:
            self.clear_timer(flight)
        self.release_slot(flight)
        flight.drive.frontier.free_operator(flight.node)

    def land(self, flight: Flight) -> None:
        """Forget it, and look at its work afresh."""
        if flight.stage != "ended":
            self.end(flight)
        del self.flights[flight.ticket], flight.drive.flights[flight.node.work_id]
        flight.drive.to_review[flight.node.work_id] = None
