"""The turns that an attempt has in hand, and the gates at which their threads and tasks wait."""

import asyncio
import contextlib
import threading
from collections import Counter
from contextvars import Context
from typing import Any, Literal, cast

import msgspec

from ..runtime.loop import this_loop
from ..runtime.replies import Reply
from .choices import Choices
from .history import History, Lane, Past, RunTurn
from .text import HeldText


class Scope:
    """The steps and waits that an agent, or one try of a step, asks for."""

    def __init__(
        self, past: Past, within: tuple[str, ...], lane: Lane | None, seen: int, may_wait: bool
    ) -> None:
        self.past = past
        self.within = within
        self.lane = lane
        # Such a scope unwinds with its attempt, and is guarded. Any other runs to its end.
        self.may_wait = may_wait
        self.history = History(past, within, seen, may_wait)
        self.choices = Choices()
        self.asks = 0
        # Whether its step's function has ended. A task that it started may outlive that.
        self.has_ended = False
        # The latest turn of the agent itself, or of the step's function.
        self.own_turn: RunTurn | None = None
        # How often each thing that is named by counting was passed.
        self.counts = Counter[tuple[str, str]]()


class Try(msgspec.Struct, eq=False):
    """One call of a step's function."""

    owner: "Turns"
    name: str
    lane: Lane
    seen: int
    outer: "Try | None"
    # What its inner steps retrace.
    past: Past
    may_wait: bool
    # Its thread may go on once it is "abandoned" by its task, or "out_of_time". It is "cut_short"
    # if a step inside it must wait, so that whatever it returns is not its result.
    state: Literal["awaited", "abandoned", "out_of_time", "cut_short"] = "awaited"
    # Made when it first asks for a step of its own.
    scope: Scope | None = None
    # The timer of its own `timeout`.
    limit: asyncio.Timeout | None = None
    spent: dict[str, float] = {}
    keys: dict[str, None] = {}
    text: HeldText | None = None

    @property
    def path(self) -> tuple[str, ...]:
        return (*self.outer.path, self.name) if self.outer else (self.name,)


class ThreadGate:
    """As much of a future as a driver uses, at a tenth of the cost."""

    def __init__(self) -> None:
        self.lock, self.is_open = threading.Lock(), False
        self.lock.acquire()

    def done(self) -> bool:
        return self.is_open

    def result(self) -> None:
        self.lock.acquire()


class Turns:
    """Used under the pacer's lock."""

    def __init__(self, top: Scope) -> None:
        # Turns that wait for their place in the history; that are in flight; and that wait for the
        # world. Of the last, those with no scope hold the attempt open.
        self.queued: dict[RunTurn, Scope] = {}
        self.running: dict[RunTurn, Scope] = {}
        self.parked: dict[RunTurn, Scope | None] = {}
        # The turn that was handed back last, until the agent has run on from it.
        self.last: RunTurn | None = None
        self.last_scope = top
        # By the order of an outcome, the last cancellation that was handed back before the next.
        self.cancelled: dict[int, str] = {}
        # Waits of an earlier attempt. One may have ended before an outcome that is heard of first.
        self.reopened: list[RunTurn] = []
        # Receives whose message, if one comes, the agent has not been handed.
        self.unreceived = top.past.unreceived()
        self._gates: dict[RunTurn, ThreadGate | asyncio.Future[None]] = {}

    def __len__(self) -> int:
        return len(self.queued) + len(self.running) + len(self.parked)

    def __contains__(self, turn: RunTurn | None) -> bool:
        return turn in self.running or self.is_waiting(turn)

    def is_waiting(self, turn: RunTurn | None) -> bool:
        return turn in self.queued or turn in self.parked

    def first_waiting(self) -> RunTurn | None:
        return next(iter(self.queued or self.parked), None)

    def waiting_lanes(self) -> set[Lane]:
        return {turn.lane for turn in (*self.queued, *self.parked, *self._around_waits())}

    def only_wait(self) -> bool:
        """Whether they all wait for what may come in a later attempt, or hold such a wait."""
        if self.queued or not self.parked or not all(self.parked.values()):
            return False
        return len(self._around_waits()) == len(self.running)

    def is_reopening(self) -> bool:
        while self.reopened and self.reopened[-1] not in self.running:
            self.reopened.pop()
        return bool(self.reopened)

    def remove(self, turn: RunTurn) -> ThreadGate | asyncio.Future[None] | None:
        if (scope := self.queued.pop(turn, None)) is not None:
            scope.history.withdraw(turn)
        self.running.pop(turn, None)
        self.parked.pop(turn, None)
        return self._gates.pop(turn, None)

    def gate_of(self, turn: RunTurn) -> Reply:
        """For a turn that has no move yet. It opens when the turn gets one."""
        gate = ThreadGate() if turn.task is None else turn.task.get_loop().create_future()
        self._gates[turn] = gate
        return cast("Reply", gate)

    def resolve(self, turn: RunTurn, move: Any) -> None:
        gate = self.remove(turn)
        turn.move, turn.has_resumed = move, False
        if isinstance(gate, ThreadGate):
            gate.is_open = True
            gate.lock.release()
        elif gate is not None and gate.get_loop() is this_loop():
            _open(gate)
        elif gate is not None:
            with contextlib.suppress(RuntimeError):  # Its loop is closed.
                gate.get_loop().call_soon_threadsafe(_open, gate, context=Context())

    def _around_waits(self) -> list[RunTurn]:
        names = {name for turn, scope in self.parked.items() if scope for name in turn.within}
        return [turn for turn in self.running if turn.name in names] if names else []


def _open(gate: "asyncio.Future[None]") -> None:
    if not gate.done():
        gate.set_result(None)
