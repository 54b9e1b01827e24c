"""The turns that an attempt has in hand, and the gates at which their threads and tasks wait."""

import asyncio
import contextlib
from contextvars import Context
from typing import Any, cast

from ..runtime.loop import this_loop
from ..runtime.replies import Reply
from .activity import ThreadGate
from .choices import Choices
from .history import History, Lane, Past, Turn


class Scope:
    """The steps and waits that an agent, or one try of a step, asks for."""

    def __init__(
        self, past: Past, within: tuple[str, ...], lane: Lane | None, seen: int = 0
    ) -> None:
        self.past = past
        self.within = within
        self.lane = lane
        self.history = History(past, within, seen)
        self.choices = Choices()
        self.asks = 0
        # Whether its step's function has ended. A task that it started may outlive that.
        self.has_ended = False
        # The latest turn of the agent itself, or of the step's function.
        self.own_turn: Turn | None = None
        # How often each name of `run.patched` was passed.
        self.patches: dict[str, int] = {}


class Turns:
    """Used under the pacer's lock."""

    def __init__(self) -> None:
        # Turns that wait for their place in the history; that are in flight; and that wait for the
        # world. Of the last, those with False hold the attempt open.
        self.queued: dict[Turn, Scope] = {}
        self.running: dict[Turn, Scope] = {}
        self.parked: dict[Turn, bool] = {}
        self._gates: dict[Turn, ThreadGate | asyncio.Future[None]] = {}

    def __len__(self) -> int:
        return len(self.queued) + len(self.running) + len(self.parked)

    def __contains__(self, turn: Turn | None) -> bool:
        return turn in self.running or self.is_waiting(turn)

    def is_waiting(self, turn: Turn | None) -> bool:
        return turn in self.queued or turn in self.parked

    def first_waiting(self) -> Turn | None:
        return next(iter(self.queued or self.parked), None)

    def waiting_lanes(self) -> set[Lane]:
        return {turn.lane for turn in (*self.queued, *self.parked)}

    def remove(self, turn: Turn) -> None:
        if (scope := self.queued.pop(turn, None)) is not None:
            scope.history.withdraw(turn)
        self.running.pop(turn, None)
        self.parked.pop(turn, None)
        self._gates.pop(turn, None)

    def gate_of(self, turn: Turn) -> Reply:
        """For a turn that has no move yet. It opens when the turn gets one."""
        gate = ThreadGate() if turn.task is None else turn.task.get_loop().create_future()
        self._gates[turn] = gate
        return cast("Reply", gate)

    def resolve(self, turn: Turn, move: Any) -> None:
        gate = self._gates.get(turn)
        self.remove(turn)
        turn.move, turn.has_resumed = move, False
        if isinstance(gate, ThreadGate):
            gate.open()
        elif gate is not None and gate.get_loop() is this_loop():
            _open(gate)
        elif gate is not None:
            with contextlib.suppress(RuntimeError):  # Its loop is closed.
                gate.get_loop().call_soon_threadsafe(_open, gate, context=Context())


def _open(gate: "asyncio.Future[None]") -> None:
    if not gate.done():
        gate.set_result(None)
