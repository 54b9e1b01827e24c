"""When an attempt's steps and waits go on, and when the attempt must end instead.

Outcomes are handed back one at a time, in the order of the history, and the agent's tasks and
threads run on in between. That is the same in the first attempt and in every later one.
"""

import asyncio
import contextlib
import math
import threading
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from ...eventlog import events as ev
from ...eventlog.errors import GraphError
from ...eventlog.payloads import digest_of
from ...projections.content.journal import Recorded
from ..protocol import run_messages as requests
from ..protocol.commands import Append
from ..runtime.mailbox import Loan
from ..runtime.replies import Reply
from . import activity
from .channel import Channel, reply_to
from .history import Change, Lane, Past, RunTurn
from .patience import Clock, Patience
from .progress import Progress
from .turns import Scope, Turns


class Pacer:
    """Its methods may be called from any thread."""

    def __init__(self, progress: Progress, past: Past, channel: Channel, clock: Clock) -> None:
        self.progress, self.channel = progress, channel
        self.top = Scope(past, (), progress.lane, 0, may_wait=True)
        # No step is called before this, or a kill could bring back what it stands in for.
        self.give_up_stored: Reply | None = None
        # Requests that are kept until the history is retraced.
        self.deferred: list[requests.Request] = []
        self.lock = threading.RLock()
        self.turns = Turns(self.top)
        self.patience = Patience(progress, self.turns, clock, self.lock, self._look)
        # Those that have queued turns.
        self._scopes: dict[Scope, None] = {}
        # Tasks that were cancelled, and have yet to see that.
        self._late_cancels: set[Lane] = set()
        # After a failure: from when a cancellation may be a timer's doing instead.
        self._timer = math.inf
        # What to call once no turn is left within that step, or with None at all.
        self._when_idle: list[tuple[str | None, Callable[[], object]]] = []

    def ask(self, scope: Scope, name: str, lane: Lane) -> RunTurn:
        """A turn with no `move` yet must `wait`. Each one must `finish`."""
        with self.lock:
            history, turns, thread = scope.history, self.turns, threading.get_ident()
            job = lane if lane == scope.lane else self.patience.add_lane(lane, scope.lane)
            task, is_own = None if isinstance(lane, int) else lane, job == scope.lane
            place = history.seen, turns.cancelled.get(history.seen), scope.asks
            turn = RunTurn(name, scope.within, lane, task, thread, job, is_own, *place)
            is_late = self.progress.is_over or scope.has_ended
            if is_late and (refusal := self._refusal(scope, turn)) is not None:
                raise refusal
            scope.asks += 1
            if scope.choices.open:
                scope.choices.on_ask(turn)
            if is_own:
                scope.own_turn = turn
            # An outcome may be about to cancel a sibling, which must then not begin something.
            is_sibling = task is not None and turns.last is not None and turns.last.job != job
            is_held = is_sibling or lane in self._late_cancels
            # Among the loop's callbacks may be a cancellation, which must be logged first.
            if task is not None and not is_held and len(turns) > len(scope.within):
                is_held = self.patience.has_callbacks(task.get_loop())
            entries = scope.past.journal.entries
            move = history.ask(turn, not is_held, name in entries and self._is_alone(turn))
            if move == "run":
                self._start(scope, turn)
                if name in scope.past.journal.open_waits:
                    turns.reopened.append(turn)
            elif move == "take":
                self._hand_back(scope, turn)
            else:
                self._queue(scope, turn)
            return turn

    def takes_at_once(self, name: str, order: int, lane: Lane) -> bool:
        """`ask` and `finish` in one, for a result that comes next while nothing else goes on.

        Most of a long history is so, and this halves the time to retrace it.
        """
        top, task = self.top, None if isinstance(lane, int) else lane
        if lane != top.lane or self.turns or top.choices.open or self.progress.is_over:
            return False
        thread, history = threading.get_ident(), top.history
        turn = RunTurn(name, (), lane, task, thread, lane, True, history.seen, None, top.asks)
        if not (self._is_alone(turn) and history.take_if_next(name, order)):
            return False
        turn.handed_at = top.asks = top.asks + 1
        turn.move, turn.has_resumed = "take", True
        self.turns.last, self.turns.last_scope, top.own_turn = turn, top, turn
        return True

    def wait(self, turn: RunTurn, scope: Scope | None = None) -> Generator[Reply, Any, None]:
        """With the `scope`, a cancellation may leave a recorded outcome to come first."""
        while True:
            with self.lock:
                if turn.lane in self._late_cancels and not (
                    scope and scope.history.was_taken(turn)
                ):
                    self._late_cancels.remove(turn.lane)
                    if turn.task is not None and turn.task.cancelling():
                        raise asyncio.CancelledError
                if turn.move is not None:
                    break
                gate = self.turns.gate_of(turn)
            try:
                yield gate
            except asyncio.CancelledError:
                if not (turn.is_cancellation or (scope and self._defers_cancel(scope, turn))):
                    raise
        turn.has_resumed = True
        if isinstance(turn.move, BaseException) and not turn.is_cancellation:
            raise turn.move

    def outcome(
        self, scope: Scope, turn: RunTurn, *asked: requests.Request, may_suspend: bool = True
    ) -> Generator[Reply, Any, Recorded | None]:
        """Send the requests. The last gives the turn's outcome, or None if it is to run on."""
        with Loan(until=lambda: turn.move or turn.task), self.lock:
            self.turns.running[turn] = scope
            turn.move = turn.outcome = turn.origin = None
            if scope.choices.unlogged or self.deferred:
                self.log_choices(scope)
            for request in asked:
                parks = None if request is asked[-1] else may_suspend
                self.channel.ask(request, partial(self._hear, scope, turn, parks))
            if turn.move is None and isinstance(asked[0], requests.Watch):
                self.park(turn, may_suspend)
        yield from self.wait(turn)
        return turn.outcome

    def park(self, turn: RunTurn, may_suspend: bool = True) -> None:
        """It waits for something outside the attempt, or else for the attempt to end."""
        with self.lock:
            if (scope := self.turns.running.pop(turn, None)) is not None:
                turn.move, self.turns.parked[turn] = None, scope if may_suspend else None
                if (refusal := self._refusal(scope, turn)) is not None:
                    self.turns.resolve(turn, refusal)
                self._advance()

    def fail(self, scope: Scope, turn: RunTurn, error: Exception, stands: bool) -> None:
        """The turn is about to raise its failure to the agent."""
        with self.lock:
            turn.error, journal = error, scope.past.journal
            stands = stands or turn.name in journal.standing
            scope.choices.add_failure(turn, stands, scope.own_turn in self.turns)
            if turn.entry is not None and turn.name in journal.retriable:
                scope.choices.stand(turn)
            if turn.task is not None and not turn.is_own:
                self.patience.look_again(0.0)

    def give_up(
        self, scope: Scope, turn: RunTurn, goes_on: bool = False
    ) -> Generator[Reply, Any, None]:
        """Its task was cancelled, and may see that once this is awaited. A thread `goes_on`."""
        with self.lock:
            task, last = turn.task, self.turns.last
            late = turn.cancellation(self.patience.origin(scope, turn))
            turn.task, turn.has_resumed = None, True
            if not goes_on:
                self.turns.remove(turn)
            if self.progress.is_over or scope.has_ended or task is None or not task.cancelling():
                late.move = "take"
                return self.wait(late)
            self._late_cancels.discard(task)
            if last is not None and last.is_cancellation and turn.name in last.within:
                last = last.outer_cause  # The cancellation came to its inner step first.
            if last is not None and last.within != turn.within:
                late.outer_cause = last
            elif last and last.job != turn.job and (turn.asked_at < last.handed_at or last.failure):
                late.cause = last
            if scope.own_turn is turn:
                scope.own_turn = late
            scope.history.add_cancellation(late)
            self._queue(scope, late)
            return self.wait(late)

    def finish(self, turn: RunTurn) -> None:
        turn.has_resumed = True
        with self.lock:
            if turn.move == "take" and not (self._when_idle or self.turns.parked):
                return
            self.turns.remove(turn)
            self._advance()
            rows, self._when_idle = self._when_idle, []
        for name, then in rows:
            self.when_idle(name, then)

    def when_idle(self, name: str | None, then: Callable[[], object]) -> None:
        with self.lock:
            turns = *self.turns.running, *self.turns.parked
            if self.turns if name is None else any(name in turn.within for turn in turns):
                self._when_idle.append((name, then))
                return
        then()

    def log_choices(self, scope: Scope) -> None:
        """Not on a path that may yet turn out to have changed."""
        if scope.history.head is None:
            for choice in scope.choices.take_events(*self.progress.whose):
                self.turns.unreceived.pop(choice.name, None)
                self._give_up_receives(choice.name, scope.history.seen)
                if isinstance(choice, ev.GaveUp):
                    with contextlib.suppress(GraphError):  # The system has ended.
                        self.give_up_stored = reply_to(self.channel, Append(choice))
                else:
                    self.channel.send(Append(choice))
            if scope is self.top:
                self.send_deferred()

    def close(self, scope: Scope, error: BaseException | None) -> str | None:
        """The agent or the step's function has ended. Names the standing failure that it raised."""
        with self.lock:
            if self.progress.is_stopped or (self.progress.ending is not None and scope.may_wait):
                return None
            standing = None
            if self.turns.last_scope is scope:
                self.turns.last = None
            if error is not None:
                standing = scope.choices.on_error(error, scope.asks)
            elif scope.may_wait and (unreached := self.patience.unreached(scope)) is not None:
                self.change_path(Change("returned", unreached))
                return None
            else:
                scope.choices.stand_before(math.inf)
            self.log_choices(scope)
            if error is None:
                self._give_up_receives(
                    scope.within[-1] if scope.within else None, scope.history.seen
                )
            if scope is not self.top:
                self.end_scope(scope)
            return standing and standing.name

    def end_scope(self, scope: Scope) -> None:
        with self.lock:
            scope.has_ended = True
            self._refuse_waiting()

    def end(self, then: Callable[[], object]) -> None:
        """The agent has returned. `then` is called once nothing is in flight."""
        with self.lock:
            self.patience.force_end = self.turns.last = None
            if self.progress.ending is None and not self.progress.is_stopped:
                self.send_deferred()
            self._refuse_waiting()
        self.when_idle(None, then)
        if self.progress.is_stopped:
            self.stop()

    def stop(self) -> None:
        with self.lock:
            for turn, scope in self.turns.running.items():
                if turn.origin is not None:
                    scope.choices.stand_before(turn.asked_at + 1)
                    self.log_choices(scope)
                    begun = ev.StepBegun3(*self.progress.whose, turn.name, turn.origin, False)
                    self.channel.send(Append(begun))
            self._refuse_waiting()
            # Until the agent has returned, it is up to the agent to pass a cancellation on.
            if self.progress.has_ended:
                activity.cancel(turn.task for turn in self.turns.running if turn.task is not None)

    def change_path(self, change: Change, ask: bytes | None = None) -> BaseException:
        return self.unwind(ev.PathChanged(*self.progress.whose, *change, digest_of(ask)), ask)

    def unwind(
        self, event: ev.AttemptSuspended | ev.PathChanged, ask: bytes | None = None
    ) -> BaseException:
        """End the attempt with that event. Gives what to raise to the agent."""
        with self.lock:
            if self.progress.ending is None:
                self.progress.ending, self.progress.is_over = requests.Unwound(event, ask), True
                self.patience.await_return()
                for turn in (*self.turns.queued, *self.turns.parked):
                    self.turns.resolve(turn, self._refusal(self.top, turn))
        return self.progress.refusal("a wait")

    def _give_up_receives(self, step: str | None, seen: int) -> None:
        """That step, or the agent, is over for good. The store puts their messages back."""
        for name, origin in list(self.turns.unreceived.items()):
            if step is None or step in origin.within:
                del self.turns.unreceived[name]
                self.channel.send(Append(ev.GaveUp(*self.progress.whose, name, origin, seen)))

    def _refusal(self, scope: Scope, turn: RunTurn) -> BaseException | None:
        if self.progress.is_stopped or (scope.may_wait and self.progress.is_over):
            if turn.task is not None:
                activity.forgive(turn.task)
            return self.progress.refusal(repr(turn.name))
        if scope.has_ended:
            return GraphError(
                "run_ended",
                f"{turn.name!r} came after step {scope.within[-1]!r} had ended. "
                "Have the step wait for its threads and tasks before it returns.",
            )
        return None

    def _refuse_waiting(self) -> None:
        turns, progress = self.turns, self.progress
        for turn, scope in (*turns.parked.items(), *turns.queued.items()):
            refusal = (
                self._refusal(scope or self.top, turn) if scope or progress.is_stopped else None
            )
            if refusal is not None:
                turns.resolve(turn, "take" if turn.outcome and not progress.ending else refusal)

    def send_deferred(self) -> None:
        deferred, self.deferred = self.deferred, []
        for request in deferred:
            self.channel.send(request)

    def _defers_cancel(self, scope: Scope, turn: RunTurn) -> bool:
        """An outcome that waits for its place can meet a timeout that it beat the first time."""
        with self.lock:
            last, task = self.turns.last, turn.task
            is_by_failure = last and last.failure and turn.asked_at < last.handed_at
            is_by_failure = is_by_failure and not (task and task.get_loop().time() >= self._timer)
            if is_by_failure or self.progress.is_over or not scope.history.was_taken(turn):
                return False
            self._late_cancels.add(turn.lane)
            return True

    def _hear(self, scope: Scope, turn: RunTurn, parks: bool | None, outcome: Any) -> None:
        """`parks` is for a reply that only opens its wait, and says if that may suspend."""
        with self.lock:
            turns, progress = self.turns, self.progress
            if turn not in turns.running and turn not in turns.parked:
                return
            if isinstance(outcome, GraphError):
                turns.resolve(turn, self._refusal(scope, turn) or outcome)
            elif parks is not None:
                if outcome is None:
                    self.park(turn, parks)
            elif outcome is None:
                self._start(scope, turn)
            else:
                turn.outcome, turn.entry = outcome, None
                turns.running.pop(turn, None)
                turns.parked.pop(turn, None)
                if progress.is_stopped or (scope.may_wait and self.progress.is_over):
                    turns.resolve(turn, self._refusal(scope, turn) if progress.ending else "take")
                elif scope.history.add_outcome(turn, outcome.order, self._is_alone(turn)):
                    self._hand_back(scope, turn)
                else:
                    self._queue(scope, turn)

    def _is_alone(self, turn: RunTurn) -> bool:
        """An agent that does one thing at a time has nothing else to wait for."""
        turns, last = self.turns, self.turns.last
        if turns.queued or (turns.reopened and turns.is_reopening()):
            return False
        if turn.lane in self._late_cancels or (last is not None and last.job != turn.job):
            return False
        return turn.task is None or not self.patience.has_callbacks(turn.task.get_loop())

    def _start(self, scope: Scope, turn: RunTurn) -> None:
        if scope.choices.unlogged or self.deferred:
            self.log_choices(scope)
        self.turns.resolve(turn, "run")
        self.turns.running[turn] = scope

    def _queue(self, scope: Scope, turn: RunTurn) -> None:
        self.turns.queued[turn], self._scopes[scope] = scope, None
        self._advance()

    def _hand_back(self, scope: Scope, turn: RunTurn) -> None:
        self.turns.last, self.turns.last_scope, turn.handed_at = turn, scope, scope.asks
        has_failed = turn.failure or (turn.entry and turn.entry.outcome != "done")
        self._timer = self.patience.next_timer() if has_failed and self.turns.queued else math.inf
        if turn.is_cancellation:
            self.turns.cancelled[scope.history.seen] = turn.name
        if turn.is_cancellation and turn.name not in scope.past.given_up:
            if scope.choices.add_give_up(turn, scope.history.seen, scope.asks):
                self.log_choices(scope)
        elif turn.outcome is not None and scope.choices.unlogged:
            self.log_choices(scope)
        self.turns.resolve(turn, "take")
        if len(self.turns) > len(scope.within):  # Other than the steps around it.
            self.patience.restart()
            self.patience.look_again(0.0)

    def _advance(self) -> None:
        turns, last = self.turns, self.turns.last
        if (turn := turns.first_waiting()) is None:
            return
        self.patience.restart()
        if len(turns.queued) + len(turns.parked) == 1 and (last is None or last.job == turn.job):
            # The agent's own thread waits, so there may be no need to look at any other.
            while turn.is_own and turn.task is None and self._move(may_look=False):
                if turn.move is not None:
                    return
        self.patience.look_again(0.0)

    def _look(self) -> bool:
        if self.progress.is_stopped:
            self._refuse_waiting()
        return self._move(may_look=True)

    def _move(self, may_look: bool) -> bool:
        """Let one thing happen, if any may. With `may_look`, see what else the agent is doing."""
        top, turns, patience = self.top, self.turns, self.patience
        if turns.is_reopening():
            return False
        for scope in list(self._scopes):
            found = scope.history.next_outcome()
            if found is None and scope.history.has_held and patience.awaits_give_up(scope):
                continue
            if found is None and (released := scope.history.release()):
                for turn in released:
                    del turns.queued[turn]
                    self._start(scope, turn)
                return True
            if found is None and not scope.history.has_turns:
                del self._scopes[scope]
            elif found is None and patience.has_stalled(scope, may_look):
                found = scope.history.on_stall(may_look and patience.is_crowded)
            if isinstance(found, RunTurn):
                self._hand_back(scope, found)
            elif isinstance(found, Change):
                self.change_path(found)
            if found:
                return True
        if self.progress.is_over or not (turns.only_wait() and patience.has_stalled(top, may_look)):
            return False
        for scope in dict.fromkeys([top, *turns.running.values(), *turns.parked.values()]):
            if scope is not None:
                scope.choices.keep_give_ups()
                self.log_choices(scope)
        self.send_deferred()
        turns.running.clear()  # The steps around the waits unwind with the agent.
        self.unwind(ev.AttemptSuspended(*self.progress.whose, (*(t.name for t in turns.parked),)))
        return True
