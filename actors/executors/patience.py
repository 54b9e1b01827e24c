"""How long an attempt waits for its agent's other tasks and threads."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterable
from contextvars import Context
from typing import NamedTuple

from ..runtime.callers import running_run
from ..runtime.timers import call_later
from . import activity
from .activity import BLOCKED, JOINED, WORKING
from .history import History, Lane, Task, Turn
from .progress import AttemptProgress

POLL_SECONDS = 0.05
# How much longer than the first time a branch may take to reach what it recorded.
_TO_RETRACE = {JOINED: 0.0, BLOCKED: 5.0, WORKING: 300.0}
# How long a wait stays in its attempt beside code that asks for nothing.
_TO_SUSPEND = {JOINED: 0.0, BLOCKED: 0.0, WORKING: 2.0}
# How long an agent has to return from its wait.
_TO_UNWIND = {JOINED: 0.25, BLOCKED: 1.0, WORKING: 60.0}
# A thread that was just given work looks idle until it gets to run.
_THREADS_TO_RETRACE, _THREADS_TO_SUSPEND = 0.5, 0.05
# How often to look whether the agent has run on from an outcome, and the pause for threads.
_SETTLING_LOOKS, _BLIND_LOOKS, _THREAD_PAUSE = 100, 24, 0.0002


class Clock(NamedTuple):
    now: Callable[[], float] = time.monotonic
    call_later: Callable[[float, Callable[[], object]], None] = call_later


class Patience:
    """Used under the pacer's lock."""

    def __init__(self, progress: AttemptProgress, clock: Clock, began: float) -> None:
        self._progress = progress
        self._clock = clock
        self._began = began
        self._loops: set[asyncio.AbstractEventLoop] = set()
        self._threads: set[int] = set()
        # Whether any but the agent's own lane has asked for something.
        self._has_lanes = False
        if isinstance(lane := progress.lane, asyncio.Task):
            self._loops.add(lane.get_loop())
        self.restart()

    def offset(self) -> float:
        """The seconds since the attempt began."""
        return self._clock.now() - self._began

    def add_lane(self, lane: Lane) -> None:
        self._has_lanes = True
        if isinstance(lane, int):
            self._threads.add(lane)
        else:
            self._loops.add(lane.get_loop())

    def restart(self) -> None:
        """Something has happened. The clock is read only if there is then a wait."""
        self._since: float | None = None
        self._level, self._level_since, self._looks, self._has_cancelled = -1, 0.0, 0, False

    def next_poll(self) -> float:
        waited = 0.0 if self._since is None else self._clock.now() - self._since
        return min(max(waited / 4, 0.001), POLL_SECONDS)

    def schedule(
        self, seconds: float, loop: asyncio.AbstractEventLoop | None, look: Callable[[], None]
    ) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            if loop is not None:
                is_here = asyncio._get_running_loop() is loop  # pyright: ignore[reportPrivateUsage]
                soon = loop.call_soon if is_here else loop.call_soon_threadsafe
                if seconds:
                    soon(loop.call_later, seconds, look, context=Context())
                else:
                    soon(look, context=Context())
                return
        self._clock.call_later(seconds, look)

    def until_settled(self, last: Turn | None, lanes: Iterable[Lane]) -> float | None:
        """When to look again, unless the agent has run on as far as it can."""
        here = asyncio._get_running_loop()  # pyright: ignore[reportPrivateUsage]
        is_on_a_thread = last is not None and isinstance(last.lane, int)
        pause = _THREAD_PAUSE if here is None or is_on_a_thread else 0.0
        if last and not last.has_resumed and not (last.task and last.task.get_loop().is_closed()):
            return pause
        self._looks += 1
        if self._looks > _SETTLING_LOOKS:
            return None
        for loop in self._loops:
            has_callbacks = activity.has_callbacks(loop, self._belongs)
            if has_callbacks or (has_callbacks is None and self._looks < _BLIND_LOOKS):
                return pause
        if last is None or not is_on_a_thread:
            return None
        threads = {lane for lane in (last.lane, self._progress.lane) if isinstance(lane, int)}
        return pause if activity.of_threads(self._others(threads, lanes)) == WORKING else None

    def is_sure_of_stall(self, history: History, own_waits: bool) -> bool:
        """Whether there is no need to look at the agent's other tasks and threads."""
        head = history.head
        if history.time_to_give_up() is not None:
            return False
        if head is None:
            return own_waits and not (self._has_lanes or self._loops)
        if not head.is_firm and history.has_turns:
            return head.origin.asker != "unknown" or not history.has_held
        return own_waits and head.origin.asker == "agent"

    def has_run_out(self, history: History, lanes: set[Lane]) -> bool:
        head = history.head
        asker, offset = (head.origin.asker, head.origin.offset) if head else ("agent", 0.0)
        on_threads = bool(self._threads) or asker in ("thread", "unknown")
        waited, at_level = self._watch(lanes, on_threads)
        # A timeout that the agent set must run out again. Format 2 does not say where it did.
        timer = history.time_to_give_up()
        if asker == "unknown" and any(turn.task for turn in history.new_turns()):
            timer = offset
        if timer is not None and waited < 1.5 * timer + 1:
            return False
        if head is None:
            limits, least, offset = _TO_SUSPEND, _THREADS_TO_SUSPEND, 0.0
        else:
            limits, least = _TO_RETRACE, _THREADS_TO_RETRACE
        limit = limits[self._level] and limits[self._level] + offset
        return at_level >= max(limit, least * on_threads) or waited >= limits[WORKING] + offset

    def has_others(self) -> bool:
        """Whether the agent leaves a task or a thread at work."""
        own = self._progress.lane
        return self._level_now({own} if own else set(), bool(self._threads)) != JOINED

    def is_stuck(self, cancel: Callable[[Iterable[Task]], None]) -> bool:
        """Whether an agent that was told to wait will not return. Its tasks are cancelled first."""
        waited, at_level = self._watch(set(), on_threads=True)
        if at_level < _TO_UNWIND[self._level] and waited < _TO_UNWIND[WORKING]:
            return False
        if self._has_cancelled or not self._loops:
            return True
        cancel([task for loop in self._loops for task in activity.tasks_of(loop, self._belongs)])
        self.restart()
        self._has_cancelled = True
        return False

    def _watch(self, lanes: set[Lane], on_threads: bool) -> tuple[float, float]:
        """The seconds since something happened, and since the agent's activity last changed."""
        now, level = self._clock.now(), self._level_now(lanes, on_threads)
        if self._since is None:
            self._since = now
        if level != self._level:
            self._level, self._level_since = level, now
        return now - self._since, now - self._level_since

    def _level_now(self, lanes: set[Lane], on_threads: bool) -> int:
        """Leaves out those lanes, which wait for the pacer."""
        progress, awaits_thread = self._progress, JOINED if on_threads else WORKING
        self._loops = {loop for loop in self._loops if not loop.is_closed()}
        levels = [
            activity.of_tasks(loop, self._belongs, lanes, awaits_thread) for loop in self._loops
        ]
        threads = {progress.lane} if isinstance(progress.lane, int) else set[int]()
        if on_threads:
            threads |= self._threads | activity.possible_threads(progress.earlier_threads)
        return max([*levels, activity.of_threads(self._others(threads, lanes))])

    def _others(self, threads: set[int], lanes: Iterable[Lane]) -> set[int]:
        return threads.difference(lanes, [threading.get_ident()])

    def _belongs(self, context: Context) -> bool:
        return id(context.get(running_run)) == self._progress.run_key
