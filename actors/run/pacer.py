"""What an attempt's steps and waits call, from asking for a turn to taking its outcome."""

import asyncio
import math
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from functools import partial
from typing import Any

from ...eventlog import events as ev
from ...eventlog.errors import GraphError
from ...projections.content.journal import Recorded
from ...projections.state.nodes import Entry
from ..protocol import run_messages as requests
from ..protocol.commands import Record
from ..runtime.callers import running_run
from ..runtime.replies import Reply
from . import activity
from .history import Change, Lane, Turn
from .sequencer import Sequencer
from .turns import Scope


class Pacer(Sequencer):
    """Its methods may be called from any thread."""

    def ask(self, scope: Scope, name: str, lane: Lane) -> Turn:
        """A turn with no `move` yet must `wait`. Each one must `finish`."""
        with self.lock:
            history, last = scope.history, self._last
            job = lane if lane == scope.lane else self._patience.add_lane(lane, scope.lane)
            task, is_own = None if isinstance(lane, int) else lane, job == scope.lane
            turn = Turn(
                name, lane, task, threading.get_ident(), job, is_own, history.seen, scope.asks
            )
            if (refusal := self._refusal(scope, turn)) is not None:
                raise refusal
            if name in self.names:
                raise GraphError(
                    "duplicate_step",
                    f"{self.whose[0]!r} has already used the name {name!r} in this attempt. "
                    "Put the turn or the call's id in the name.",
                )
            self.names[name] = scope.within
            scope.asks += 1
            scope.choices.on_ask(turn)
            if is_own:
                scope.own_turn = turn
            # An outcome may be about to cancel a sibling, which must then not begin something.
            is_sibling = last is not None and task is not None and last.job != job
            is_held = is_sibling or lane in self._late_cancels
            # Among the loop's callbacks may be a cancellation, which must be logged first.
            if task is not None and not is_held and len(self._turns) > len(scope.within):
                is_held = self._patience.has_callbacks(task.get_loop())
            move = history.ask(turn, not is_held, self._is_alone(turn))
            if move == "run":
                self._start(scope, turn)
                if name in self.past.journal.open_waits:
                    self._reopened.append(turn)
            elif move == "take":
                self._hand_back(scope, turn)
            else:
                self._queue(scope, turn)
            return turn

    def takes_at_once(self, name: str, entry: Entry, lane: Lane) -> bool:
        """`ask` and `finish` in one, for a result that comes next while nothing else goes on.

        Most of a long history is so, and this halves the time to retrace it.
        """
        with self.lock:
            top, task = self.top, None if isinstance(lane, int) else lane
            if lane != top.lane or self._turns or top.choices.has_open or self._is_over:
                return False
            thread, history = threading.get_ident(), top.history
            turn = Turn(name, lane, task, thread, lane, True, history.seen, top.asks)
            if not (self._is_alone(turn) and history.take_if_next(name, entry.order)):
                return False
            self.names[name] = ()
            turn.handed_at = top.asks = top.asks + 1
            turn.move, turn.has_resumed = "take", True
            self._last, self._last_scope, top.own_turn = turn, top, turn
            return True

    def wait(self, turn: Turn, scope: Scope | None = None) -> Generator[Reply, Any, None]:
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
                gate = self._turns.gate_of(turn)
            try:
                yield gate
            except asyncio.CancelledError:
                if not (turn.is_cancellation or (scope and self._defers_cancel(scope, turn))):
                    raise
        turn.has_resumed = True
        if isinstance(turn.move, BaseException) and not turn.is_cancellation:
            raise turn.move

    def origin(self, scope: Scope, turn: Turn) -> ev.Origin:
        asker: ev.Asker = "agent" if turn.is_own else "task" if turn.task else "thread"
        if scope.within and scope.within[0] in self._maybe_inner:
            asker = "maybe_inner"
        elif not turn.is_own and running_run.get() is None:
            with self.lock:
                # With no context, only the steps of its own pool are sure not to have started it.
                threads = [each.thread for each in self._turns.running if each.origin is not None]
                if not activity.are_in_this_pool(threads):
                    self._maybe_inner.add(turn.name)
                    asker = "maybe_inner"
        return ev.Origin(scope.within, asker, round(self._patience.offset(), 3), turn.seen)

    def calling(self, turn: Turn, origin: ev.Origin) -> float:
        """Its function is about to be called. Should a stop cut it short, the log learns of it."""
        turn.origin = origin
        return self._patience.offset()

    def since(self, offset: float) -> float:
        return round(self._patience.offset() - offset, 6)

    def store(self, scope: Scope, end: Record) -> Reply:
        """For a try whose outcome the agent does not get."""
        with self.lock:
            self.log_choices(scope)
            return self.channel.ask(end)

    def outcome(
        self, turn: Turn, *asked: requests.Request, may_suspend: bool = True
    ) -> Generator[Reply, Any, Recorded]:
        """Send the requests, the last of which gives the turn's outcome or ends its delay."""
        with self.lock:
            scope = self._turns.running.setdefault(turn, self.top)
            turn.move = turn.outcome = turn.origin = None
            self.log_choices(scope)
            for request in asked:
                reply = self.channel.ask(request)
                reply.add_done_callback(partial(self._on_reply, scope, turn, request, may_suspend))
            if turn.move is None and isinstance(asked[0], requests.Watch):
                self.park(turn, may_suspend)
        yield from self.wait(turn)
        return turn.outcome or Recorded("sleep", "done")

    def park(self, turn: Turn, may_suspend: bool = True) -> None:
        """It waits for something outside the attempt, or else for the attempt to end."""
        with self.lock:
            if (scope := self._turns.running.pop(turn, None)) is not None:
                turn.move, self._turns.parked[turn] = None, may_suspend
                if (refusal := self._refusal(scope, turn)) is not None:
                    self._turns.resolve(turn, refusal)
                self._advance()

    def fail(
        self, scope: Scope, turn: Turn, error: Exception, stands: bool, is_unknown: bool
    ) -> None:
        """The turn is about to raise its failure to the agent."""
        with self.lock:
            turn.error, turn.is_unknown = error, is_unknown
            scope.choices.add_failure(turn, stands, scope.own_turn in self._turns)
            if turn.entry is not None and turn.name in scope.past.journal.retriable:
                scope.choices.stand(turn)
            if turn.task is not None and not turn.is_own:
                self._look_again(0.0)

    def give_up(
        self, scope: Scope, turn: Turn, goes_on: bool = False
    ) -> Generator[Reply, Any, None]:
        """Its task was cancelled, and may see that once this is awaited. A thread `goes_on`."""
        with self.lock:
            task, last = turn.task, self._last
            late = turn.cancellation(self.origin(scope, turn))
            turn.task, turn.has_resumed = None, True
            if not goes_on:
                self._turns.remove(turn)
            if self._is_over or scope.has_ended or task is None or not task.cancelling():
                late.move = "take"
                return self.wait(late)
            self._late_cancels.discard(task)
            if (
                last is not None
                and last.job != turn.job
                and self._last_scope is scope
                and turn.asked_at < last.handed_at
            ):
                late.cause = last
            if scope.own_turn is turn:
                scope.own_turn = late
            scope.history.add_cancellation(late)
            self._queue(scope, late)
            return self.wait(late)

    def finish(self, scope: Scope, turn: Turn) -> None:
        turn.has_resumed = True
        with self.lock:
            if turn.move == "take" and not (self._endings or self._turns.parked or self._draining):
                return
            self._turns.remove(turn)
            for name in [name for name in self._draining if not self._has_turns_within(name)]:
                self._draining.pop(name).set_result(None)
            self._advance()
            endings = [] if self._turns else self._endings
            self._endings = [] if endings else self._endings
        for ending in endings:
            ending()

    def drain(self, name: str) -> Generator[Reply, Any, None]:
        """Wait for the steps that a try has left running, and free their names for the next."""
        reply: Reply = Future()
        reply.set_running_or_notify_cancel()
        with self.lock:
            if is_busy := self._has_turns_within(name):
                self._draining[name] = reply
        if is_busy:
            yield reply
        with self.lock:
            self.names = {each: within for each, within in self.names.items() if name not in within}

    def defers(self, request: requests.Request) -> bool:
        """Keep the request until the history is retraced, if it is not yet."""
        with self.lock:
            if self.top.history.head is None:
                self._send_deferred()
                return False
            self._after_retracing.append(request)
            return True

    def has_passed(self, lane: Lane) -> bool:
        """Whether an earlier attempt is sure to have been where the agent is now."""
        with self.lock:
            is_alone = lane == self.top.lane and not self._turns.queued
            return is_alone and self.top.history.has_more_to_retrace()

    def close(self, scope: Scope, error: BaseException | None) -> Turn | None:
        """The agent or the step's function has ended. Gives the standing failure that it raised."""
        with self.lock:
            if self.progress.is_stopped or (self.ending is not None and scope is self.top):
                return None
            standing = None
            if self._last_scope is scope:
                self._last = None
            if error is not None:
                standing = scope.choices.on_error(error, scope.asks)
            elif scope is self.top and (unreached := self._unreached()) is not None:
                self.change_path(Change("returned", unreached))
                return None
            else:
                scope.choices.stand_before(math.inf)
            self.log_choices(scope)
            if scope is not self.top:
                scope.has_ended = True
                self._refuse_waiting()
            return standing

    def end(self, then: Callable[[], object]) -> None:
        """The agent has returned. `then` is called once nothing is in flight."""
        with self.lock:
            self.force_end = self._last = None
            if self.ending is None and not self.progress.is_stopped:
                self._send_deferred()
            self._refuse_waiting()
            if not (is_idle := not self._turns):
                self._endings.append(then)
        if is_idle:
            then()
        elif self.progress.is_stopped:
            self.stop()

    def stop(self) -> None:
        with self.lock:
            for turn, scope in self._turns.running.items():
                if turn.origin is not None:
                    scope.choices.stand_before(turn.asked_at + 1)
                    self.log_choices(scope)
                    begun = ev.StepBegun3(*self.whose, turn.name, turn.origin, confirm=False)
                    self.channel.send(Record(begun))
            self._refuse_waiting()
            # Until the agent has returned, it is up to the agent to pass a cancellation on.
            if self.progress.has_ended:
                activity.cancel(turn.task for turn in self._turns.running if turn.task is not None)

    def _has_turns_within(self, name: str) -> bool:
        turns = *self._turns.running, *self._turns.parked
        return any(name in self.names.get(turn.name, ()) for turn in turns)

    def _unreached(self) -> str | None:
        """Another task than the agent's own may still have been on its way there."""
        if (mark := self.top.history.last_unreached()) is None:
            return None
        is_cut_off = self._turns.queued or self.top.choices.unlogged or self._patience.has_others()
        return mark.name if mark.origin.asker == "agent" or not is_cut_off else None

    def _defers_cancel(self, scope: Scope, turn: Turn) -> bool:
        """An outcome that waits for its place can meet a timeout that it beat the first time."""
        with self.lock:
            is_by_failure = self._last is not None and self._last.failure is not None
            if is_by_failure or self._is_over or not scope.history.was_taken(turn):
                return False
            self._late_cancels.add(turn.lane)
            return True

    def _on_reply(
        self, scope: Scope, turn: Turn, request: requests.Request, may_suspend: bool, reply: Reply
    ) -> None:
        with self.lock:
            turns = self._turns
            if turn not in turns.running and turn not in turns.parked:
                return
            try:
                outcome = reply.result()
            except GraphError as error:
                turns.resolve(turn, self._refusal(scope, turn) or error)
                return
            ends_step = isinstance(request, Record) and isinstance(request.event, ev.StepEnded)
            if not (ends_step or isinstance(request, requests.Watch)):
                if outcome is None:
                    self.park(turn, may_suspend)
            elif outcome is None:  # Its delay is over.
                self._start(scope, turn)
            else:
                turn.outcome, turn.entry = outcome, None
                turns.running.pop(turn, None)
                turns.parked.pop(turn, None)
                if self._is_over and (scope is self.top or self.progress.is_stopped):
                    turns.resolve(turn, self.suspended() if self.ending else "take")
                elif scope.history.add_outcome(turn, outcome.order, self._is_alone(turn)):
                    self._hand_back(scope, turn)
                else:
                    self._queue(scope, turn)
