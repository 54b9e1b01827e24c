"""Watching an agent's other tasks and threads: when to look at them, and how long to wait."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable, Container
from contextvars import Context
from functools import partial
from typing import NamedTuple

from ...eventlog.events import Asker, Origin
from ..runtime.callers import running_run
from ..runtime.loop import this_loop
from ..runtime.timers import call_later
from . import activity
from .activity import BLOCKED, CROWDED, JOINED, WAKING, WORKING, Loop
from .history import History, Lane, RunTurn, Task
from .progress import Progress
from .turns import Scope, Turns

_POLL_SECONDS = 0.05
# By the agent's activity: how much longer than the first time a branch may take to reach what it
# recorded; how long a wait, or a mark that may be absent, is kept beside code that asks for
# nothing; and how long an agent has to return from its wait.
_TO_RETRACE = {JOINED: 0.0, CROWDED: 0.0, BLOCKED: 5.0, WORKING: 300.0}
_TO_GO_ON = {JOINED: 0.0, CROWDED: 0.0, BLOCKED: 0.0, WORKING: 2.0}
_TO_UNWIND = {JOINED: 0.25, CROWDED: 1.0, BLOCKED: 1.0, WORKING: 60.0}
# How long new steps wait for one that was cancelled.
_TO_CANCEL = 5.0
# Threads are seen one at a time, so they must be idle this long.
_THREADS_TO_RETRACE, _THREADS_TO_GO_ON = 0.5, 0.01
# How often to look whether the agent has run on from an outcome, and the pause for threads.
_SETTLING_LOOKS, _BLIND_LOOKS, _THREAD_PAUSE = 100, 24, 0.0002


class Clock(NamedTuple):
    """One attempt's."""

    began: float
    now: Callable[[], float] = time.monotonic
    call_later: Callable[[float, Callable[[], object]], None] = call_later


def _loop_of(lane: Lane | None) -> Loop | None:
    return lane.get_loop() if isinstance(lane, asyncio.Task) else None


class Patience:
    """Used under the pacer's lock. `move` lets one thing happen, and says whether any could."""

    def __init__(
        self,
        progress: Progress,
        turns: Turns,
        clock: Clock,
        lock: contextlib.AbstractContextManager[object],
        move: Callable[[], bool],
    ) -> None:
        self._progress, self._turns, self.clock = progress, turns, clock
        self._lock, self._move = lock, move
        # Ends an attempt whose agent does not return from its wait.
        self.force_end: Callable[[], None] | None = None
        # Steps of threads that another step may have started.
        self._maybe_inner: set[str] = set()
        self._own_loop = _loop_of(progress.lane)
        # The loops and the other threads that have asked for something. A loop that has no context
        # of the run's counts whole.
        self._loops: dict[Loop, activity.Belongs] = {}
        self._threads: dict[int, threading.Thread] = {}
        if self._own_loop is not None:
            self._loops[self._own_loop] = self._belongs
        # Whether threads that have asked for nothing have kept it waiting in vain.
        self._ignores_strangers = False
        self._cancelling_since: float | None = None
        # The number of the look that counts, and where it runs if that is at once.
        self._look = 0
        self._looks_soon_on: object = False
        self.restart()

    @property
    def is_crowded(self) -> bool:
        return self._level == CROWDED

    def origin(self, scope: Scope, turn: RunTurn) -> Origin:
        task, own = turn.task, scope.lane
        is_near = task and (own == turn.thread or task.get_loop() is _loop_of(own))
        asker: Asker = "agent" if turn.is_own else "task" if is_near else "thread"
        if scope.within and scope.within[0] in self._maybe_inner:
            asker = "maybe_inner"
        elif not (turn.is_own or scope.within) and running_run.get() is None:
            with self._lock:
                # With no context, only the steps of its own pool are sure not to have started it.
                threads = [each.thread for each in self._turns.running if each.origin is not None]
                if not activity.are_in_this_pool(threads):
                    self._maybe_inner.add(turn.name)
                    asker = "maybe_inner"
        offset = round(self.clock.now() - self.clock.began, 3)
        return Origin(scope.within, asker, offset, turn.seen, turn.after)

    def add_lane(self, lane: Lane, own: Lane | None) -> object:
        """Called in a lane other than its scope's own. Gives its job."""
        thread = threading.get_ident()
        if isinstance(lane, int):
            self._threads[thread] = threading.current_thread()
            return activity.current_job()
        if (loop := lane.get_loop()) not in self._loops:
            self._loops[loop] = self._belongs if running_run.get() else lambda _: True
            if thread != own:
                self._threads[thread] = threading.current_thread()
        return own if thread == own and activity.is_main_task(lane) else lane

    def has_callbacks(self, loop: Loop) -> bool:
        return bool(activity.has_callbacks(loop, self._loops.get(loop, self._belongs)))

    def next_timer(self) -> float:
        return min((activity.next_timer(*row) for row in self._loops.items()), default=math.inf)

    def time_left(self, task: Task, ours: Container[object]) -> float | None:
        return activity.time_left(task, self._loops.get(task.get_loop(), self._belongs), ours)

    def restart(self) -> None:
        """Something has happened. The clock is read only if there is then a wait."""
        self._since: float | None = None
        self._was_quiet = False
        self._level, self._level_since, self._looks, self._has_cancelled = -1, 0.0, 0, False

    def look_again(self, seconds: float, on_loop: bool = True) -> None:
        """On the agent's loop, if that is sure to last, so as to see it between its callbacks."""
        loop, waiting = self._own_loop, self._turns.first_waiting()
        if loop is None and waiting and waiting.task and not self._threads:
            loop = waiting.task.get_loop()
        loop = loop if on_loop else None
        if not seconds and self._looks_soon_on is loop:
            return
        self._look, self._looks_soon_on = self._look + 1, False if seconds else loop
        look = partial(self._on_look, self._look)
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            if loop is not None:
                soon = loop.call_soon if this_loop() is loop else loop.call_soon_threadsafe
                if seconds:
                    soon(loop.call_later, seconds, look, context=Context())
                else:
                    soon(look, context=Context())
                return
        self.clock.call_later(seconds, look)

    def await_return(self) -> None:
        """The attempt ends, and the agent is about to be told."""
        for loop, belongs in self._loops.items():
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(activity.forgive_all, loop, belongs, context=Context())
        self.restart()
        self.look_again(_POLL_SECONDS, on_loop=False)

    def _on_look(self, look: int) -> None:
        force_end, turns = None, self._turns
        with self._lock:
            if look != self._look:  # A later one has replaced it.
                return
            self._looks_soon_on = False
            if (pause := self._until_settled(turns.last)) is not None:
                self.look_again(pause)
                return
            turns.last = None
            if self._move():
                self.restart()
                self.look_again(0.0)
            elif turns.queued or turns.only_wait() or None in turns.parked.values():
                waited = 0.0 if self._since is None else self.clock.now() - self._since
                self.look_again(min(max(waited / 4, 0.001), _POLL_SECONDS))
            elif self._progress.ending is not None and self.force_end is not None:
                if not turns.running and self._is_stuck():
                    force_end = self.force_end
                else:
                    self.look_again(_POLL_SECONDS, on_loop=False)
        if force_end is not None:
            force_end()

    def _until_settled(self, last: RunTurn | None) -> float | None:
        """When to look again, unless the agent has run on from that turn as far as it can."""
        here = this_loop()
        is_here = here is not None and (last is None or last.thread == threading.get_ident())
        pause = 0.0 if is_here else _THREAD_PAUSE
        if last and not last.has_resumed and not (last.task and last.task.get_loop().is_closed()):
            return pause
        self._looks += 1
        if self._looks <= _SETTLING_LOOKS and self._has_any_callbacks(here):
            self._was_quiet = False
            return pause
        if last is None or is_here:
            return None
        if self._has_busy_thread(last, self._turns.last_scope, self._turns):
            self._was_quiet = False
            return pause
        # What a thread leaves for a loop has no context, and shows only at the next look.
        was_quiet, self._was_quiet = self._was_quiet, True
        return None if was_quiet or not self._loops else 0.0

    def awaits_give_up(self, scope: Scope) -> bool:
        """A step that was cancelled may take a moment to end, and only then is it given up.

        Not for ever, since a function may swallow its cancellation and go on.
        """
        tasks = (turn.task for turn, each in self._turns.running.items() if each is scope)
        if scope.history.head is not None or not any(t and t.cancelling() for t in tasks):
            self._cancelling_since = None
            return False
        if self._cancelling_since is None:
            self._cancelling_since = self.clock.now()
        return self.clock.now() - self._cancelling_since < _TO_CANCEL

    def has_stalled(self, scope: Scope, may_look: bool) -> bool:
        if self._is_sure_of_stall(scope.history, self._turns.is_waiting(scope.own_turn)):
            return True
        return may_look and self._has_run_out(scope, self._turns.waiting_lanes())

    def _is_sure_of_stall(self, history: History, own_waits: bool) -> bool:
        """Whether there is no need to look at the agent's other tasks and threads."""
        head = history.head
        if history.time_to_give_up() is not None:
            return False
        if head is None:
            return own_waits and not (self._threads or self._loops)
        if head.origin.asker == "unknown" and not head.is_firm:
            return history.has_turns and not history.has_held
        return own_waits and head.origin.asker == "agent" and not self._may_time_out(history)

    def _has_run_out(self, scope: Scope, waiting: set[Lane]) -> bool:
        history, head = scope.history, scope.history.head
        asker, offset = (head.origin.asker, head.origin.offset) if head else ("agent", 0.0)
        on_threads = bool(self._threads) or asker in ("thread", "maybe_inner", "unknown")
        is_brief = head is None or (history.may_be_absent(head) and asker != "unknown")
        level = self._level_now(waiting, scope.lane, on_threads)
        # Others' threads look like the agent's, and on a busy host some are always at work.
        is_brief |= level == CROWDED
        if on_threads and not (is_brief and self._ignores_strangers):
            level = max(level, self._level_of_strangers(waiting))
        waited, at_level = self._watch(level)
        # A timeout that the agent set must run out again. Format 2 does not say where it did.
        timer = history.time_to_give_up()
        if (asker == "unknown" and any(turn.task for turn in history.new_turns())) or (
            timer is None and asker in ("agent", "task") and head and self._may_time_out(history)
        ):
            timer = offset
        if timer is not None and waited < 1.5 * timer + 1:
            return False
        if is_brief:
            limits, least, offset = _TO_GO_ON, _THREADS_TO_GO_ON, 0.0
        else:
            limits, least = _TO_RETRACE, _THREADS_TO_RETRACE
        if waited >= limits[WORKING] + offset:
            self._ignores_strangers |= is_brief
            self._level = self._level_now(waiting, scope.lane, on_threads)
            return True
        limit = limits[self._level] and limits[self._level] + offset
        return at_level >= max(limit, least * on_threads)

    def unreached(self, scope: Scope) -> str | None:
        """What a scope that returns has left out, unless another task was on its way there."""
        if (mark := scope.history.last_unreached()) is None or mark.origin.asker == "agent":
            return mark and mark.name
        lanes = {self._progress.lane, scope.lane}
        waiting, on_threads = {lane for lane in lanes if lane}, bool(self._threads)
        strangers = self._level_of_strangers(waiting) if on_threads else JOINED
        is_busy = max(self._level_now(waiting, None, on_threads), strangers) != JOINED
        return None if is_busy or self._turns.queued or scope.choices.unlogged else mark.name

    def _is_stuck(self) -> bool:
        """Whether an agent that was told to wait will not return. Its tasks are cancelled first."""
        level = max(self._level_now(set(), None, True), self._level_of_strangers(set()))
        waited, at_level = self._watch(level)
        if at_level < _TO_UNWIND[self._level] and waited < _TO_UNWIND[WORKING]:
            return False
        if self._has_cancelled or not self._loops:
            return True
        for loop in self._loops:
            activity.cancel(activity.tasks_of(loop, self._belongs))
        self.restart()
        self._has_cancelled = True
        return False

    def _may_time_out(self, history: History) -> bool:
        """A timeout that first ran out between two steps finds a faster attempt at the second."""
        loops = {turn.task.get_loop() for turn in history.new_turns() if turn.task}
        return any(
            activity.has_timers(each, self._loops.get(each, self._belongs)) for each in loops
        )

    def _has_any_callbacks(self, here: Loop | None) -> bool:
        for loop, belongs in self._loops.items():
            found = activity.has_callbacks(loop, belongs if loop is here else lambda _: True)
            if found or (found is None and self._looks < _BLIND_LOOKS):
                return True
        return False

    def _has_busy_thread(self, last: RunTurn, scope: Scope, turns: Turns) -> bool:
        """The one that got the outcome may go on to slow work, so it is not awaited for long."""
        own = scope.own_turn.thread if scope.own_turn is not None else scope.lane
        near = {last.thread, own, scope.lane}
        in_turns = {turn.lane for turn, each in turns.running.items() if each is scope}
        in_turns |= turns.waiting_lanes()
        # A job that ends wakes whichever thread waits for it, and that may have asked for nothing.
        has_job_ended = last.thread != own and last.lane not in in_turns
        others = activity.possible_threads(()) if has_job_ended else set[int]()
        levels = activity.of_threads((near | others) - in_turns)
        nearest = max((levels.get(each, JOINED) for each in near), default=JOINED)
        if self._looks > _SETTLING_LOOKS:
            is_delayed = nearest == WAKING or any(map(activity.is_delayed, near - in_turns))
            return is_delayed and self._looks <= 20 * _SETTLING_LOOKS
        return nearest == WORKING or WAKING in levels.values()

    def _watch(self, level: int) -> tuple[float, float]:
        """The seconds since something happened, and since the agent's activity last changed."""
        now = self.clock.now()
        if self._since is None:
            self._since = now
        if level != self._level:
            self._level, self._level_since = level, now
        return now - self._since, now - self._level_since

    def _level_now(self, waiting: set[Lane], own: Lane | None, on_threads: bool) -> int:
        """Leaves out the lanes that wait for the pacer."""
        self._loops = {loop: each for loop, each in self._loops.items() if not loop.is_closed()}
        known = self._live_threads()
        threads = {self._progress.lane, own, *activity.with_their_pools(known)} - waiting
        levels = [*activity.of_threads(threads).values(), activity.of_pools(known, waiting)]
        for loop, belongs in self._loops.items():
            levels.append(activity.of_tasks(loop, belongs, waiting, on_threads))
        return min(max(levels), WORKING)

    def _level_of_strangers(self, waiting: set[Lane]) -> int:
        """Those are threads that may be the agent's, though they have asked for nothing."""
        threads = activity.possible_threads(self._progress.earlier_threads) - waiting
        return min(max(activity.of_threads(threads).values(), default=JOINED), WORKING)

    def _live_threads(self) -> set[int]:
        """A new thread may get the id of one that has ended."""
        return {ident for ident, thread in self._threads.items() if activity.is_alive(thread)}

    def _belongs(self, context: Context) -> bool:
        return id(context.get(running_run)) == self._progress.run_key
