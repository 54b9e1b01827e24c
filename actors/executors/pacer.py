"""When each step and wait of an attempt goes on, and when the attempt must end instead.

Outcomes are handed back one at a time, in the order of the history, and the agent's tasks and
threads run on in between. That is the same in the first attempt and in every later one.
"""

import asyncio
import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from contextvars import Context
from functools import partial
from typing import Any

from ...eventlog import events as ev
from ...eventlog.errors import GraphError
from ...eventlog.payloads import digest_of
from ...projections.content.journal import Recorded
from ..coordinator import run_requests as requests
from ..runtime.callers import running_run
from ..runtime.replies import Reply
from .channel import Channel
from .choices import Choices
from .errors import Suspended
from .history import Change, History, Lane, Past, Turn
from .patience import POLL_SECONDS, Patience
from .progress import AttemptProgress


class Scope:
    """The steps and waits that an agent, or one try of a step, asks for."""

    def __init__(self, past: Past, within: tuple[str, ...], lane: Lane | None) -> None:
        self.within = within
        self.lane = lane
        self.history = History(past, within)
        self.choices = Choices()
        self.asks = 0
        self.own_turn: Turn | None = None
        # How often each name of `run.patched` was passed.
        self.patches: dict[str, int] = {}


class Pacer:
    """Its methods may be called from any thread."""

    def __init__(
        self,
        progress: AttemptProgress,
        past: Past,
        channel: Channel,
        patience: Patience,
        attempt: int,
        event_prefix: str,
    ) -> None:
        self.progress = progress
        self.past = past
        self.channel = channel
        self.whose = progress.work_id, attempt
        self.event_ids = map(f"{event_prefix}{attempt}.{{}}".format, itertools.count(1))
        self.names: set[str] = set()
        self.top = Scope(past, (), progress.lane)
        # How the attempt ends, whatever its agent returns. Nothing more is logged once it is set.
        self.ending: requests.Suspended | requests.ChangedPath | None = None
        # Ends an attempt whose agent does not return from its wait.
        self.force_end: Callable[[], None] | None = None
        self.lock = threading.RLock()
        self._patience = patience
        # Turns that wait for their place in the history; that are in flight; and that wait for the
        # world. Of the last, those with False hold the attempt open.
        self._queued: dict[Turn, Scope] = {}
        self._running: dict[Turn, tuple[Scope, ev.Origin | None]] = {}
        self._parked: dict[Turn, bool] = {}
        self._scopes: dict[Scope, None] = {}
        # The turn that was handed back last, until the agent has run on from it.
        self._last: Turn | None = None
        self._deferred_cancels: set[Lane] = set()
        self._after_retracing: list[requests.Request] = []
        self._endings: list[Callable[[], object]] = []
        self._look = 0
        self._looks_soon_on: object = False

    def ask(self, scope: Scope, name: str, lane: Lane) -> Turn:
        """A turn with no `move` yet must `wait`. Each one must `finish`."""
        with self.lock:
            history, last = scope.history, self._last
            turn = Turn(name, lane, lane == scope.lane, history.seen, scope.asks)
            if lane != self.top.lane:
                self._patience.add_lane(lane)
            if (refusal := self._refusal(scope, turn)) is not None:
                raise refusal
            if name in self.names:
                raise GraphError(
                    "duplicate_step",
                    f"{self.whose[0]!r} has already used the name {name!r} in this attempt. "
                    "Put the turn or the call's id in the name.",
                )
            self.names.add(name)
            scope.asks += 1
            scope.choices.on_ask(turn)
            if turn.is_own:
                scope.own_turn = turn
            # A failure that is about to end the agent must not let a sibling begin something.
            may_start = last is None or last.error is None or last.lane == lane or not turn.task
            if history.ask(turn, may_start):
                self._start(scope, turn)
            else:
                self._queue(scope, turn)
            return turn

    def wait(self, turn: Turn) -> Generator[Reply, Any, None]:
        while turn.move is None:
            try:
                yield self._gate_of(turn)
            except asyncio.CancelledError:
                if not self._defers_cancel(turn):
                    raise
        turn.has_resumed = True
        if isinstance(turn.move, BaseException):
            raise turn.move

    def origin(self, scope: Scope, turn: Turn) -> ev.Origin:
        asker: ev.Asker = "agent" if turn.is_own else "task" if turn.task else "thread"
        if asker == "thread" and running_run.get() is None:
            with self.lock:
                # With no context, only steps that threads like it run are sure not to hold it.
                if any(each.is_own or each.task for each in self._running):
                    asker = "maybe_inner"
        return ev.Origin(scope.within, asker, round(self._patience.offset(), 3), turn.seen)

    def calling(self, turn: Turn, origin: ev.Origin) -> float:
        """Its function is about to be called. Should a stop cut it short, the log learns of it."""
        with self.lock:
            self._running[turn] = self._running[turn][0], origin
        return self._patience.offset()

    def since(self, offset: float) -> float:
        return round(self._patience.offset() - offset, 6)

    def store(self, scope: Scope, end: requests.EndStep) -> Reply:
        """For a try whose outcome the agent does not get."""
        with self.lock:
            self.log_choices(scope)
            return self.channel.ask(end)

    def outcome(
        self, turn: Turn, *asked: requests.Request, may_suspend: bool = True
    ) -> Generator[Reply, Any, Recorded]:
        """Send the requests, the last of which gives the turn's outcome or ends its delay."""
        with self.lock:
            scope = self._running[turn][0] if turn in self._running else self.top
            self._running[turn], turn.move, turn.outcome = (scope, None), None, None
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
            if turn in self._running and turn.move != "take":
                scope = self._running.pop(turn)[0]
                turn.move, self._parked[turn] = None, may_suspend
                if (refusal := self._refusal(scope, turn)) is not None:
                    self._resolve(turn, refusal)
                self._advance()

    def fail(
        self, scope: Scope, turn: Turn, error: Exception, stands: bool, is_unknown: bool
    ) -> None:
        """The turn is about to raise its failure to the agent."""
        with self.lock:
            turn.error, turn.is_unknown = error, is_unknown
            scope.choices.add_failure(turn, stands, scope.own_turn is not None)
            if turn.entry is not None and turn.name in self.past.journal.retriable:
                scope.choices.stand(turn)
            if turn.task is not None and not turn.is_own:
                self._look_again(0.0)

    def give_up(self, scope: Scope, turn: Turn) -> None:
        """Its task was cancelled."""
        with self.lock:
            is_known = turn.name in self.past.journal.given_up
            if not (is_known or self._is_over) and turn.task and turn.task.cancelling():
                turn.handed_at = scope.asks
                scope.choices.add_give_up(turn, self.since(0.0), self._last)
            turn.task = None
            if scope.own_turn is turn:
                scope.own_turn = None

    def finish(self, scope: Scope, turn: Turn) -> None:
        with self.lock:
            turn.has_resumed = True
            if scope.own_turn is turn:
                scope.own_turn = None
            if turn.move == "take" and not (self._endings or self._parked):
                return
            self._remove(turn)
            self._advance()
            endings = [] if self._running or self._queued or self._parked else self._endings
            self._endings = [] if endings else self._endings
        for ending in endings:
            ending()

    def log_choices(self, scope: Scope) -> None:
        """Not on a path that may yet turn out to have changed."""
        if (scope.choices.unlogged or self._after_retracing) and scope.history.head is None:
            unlogged, scope.choices.unlogged = scope.choices.unlogged, []
            for turn, offset in unlogged:
                named = *self.whose, turn.name
                choice = ev.FailureStands(*named) if offset is None else ev.GaveUp(*named, offset)
                self.channel.send(requests.Choose(choice))
            if scope is self.top:
                self._send_deferred()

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
            is_alone = lane == self.top.lane and not self._queued
            return is_alone and self.top.history.has_more_to_retrace()

    def close(self, scope: Scope, error: BaseException | None) -> Turn | None:
        """The agent or the step's function has ended. Gives the standing failure that it raised."""
        with self.lock:
            if self.progress.is_stopped or (self.ending is not None and scope is self.top):
                return None
            standing = None
            if error is not None:
                standing = scope.choices.on_error(error, scope.asks)
            elif scope is self.top and (unreached := self._unreached()) is not None:
                self.change_path(Change("returned", unreached))
                return None
            else:
                scope.choices.stand_before(math.inf)
            self.log_choices(scope)
            return standing

    def change_path(self, change: Change, ask: bytes | None = None) -> Suspended:
        with self.lock:
            self._after_retracing.clear()
            event = ev.PathChanged(*self.whose, *change, digest_of(ask))
            self._unwind(requests.ChangedPath(event, ask))
        return self.suspended()

    def suspended(self) -> Suspended:
        return Suspended(f"the run of {self.whose[0]!r} waits, and is called again later")

    def end(self, then: Callable[[], object]) -> None:
        """The agent has returned. `then` is called once nothing is in flight."""
        with self.lock:
            self.force_end = self._last = None
            if self.ending is None and not self.progress.is_stopped:
                self._send_deferred()
            self._refuse_waiting()
            is_idle = not (self._running or self._queued or self._parked)
            if not is_idle:
                self._endings.append(then)
        if is_idle:
            then()
        elif self.progress.is_stopped:
            self.stop()

    def stop(self) -> None:
        with self.lock:
            for turn, (scope, origin) in self._running.items():
                if origin is not None:
                    scope.choices.stand_before(turn.asked_at + 1)
                    self.log_choices(scope)
                    self.channel.send(requests.CutShort(turn.name, origin))
            self._refuse_waiting()
            # Until the agent has returned, it is up to the agent to pass a cancellation on.
            if self.progress.has_ended:
                _cancel(turn.task for turn in self._running if turn.task is not None)

    @property
    def _is_over(self) -> bool:
        return self.progress.is_stopped or self.progress.has_ended or self.ending is not None

    def _refusal(self, scope: Scope, turn: Turn) -> BaseException | None:
        progress, task = self.progress, turn.task
        if progress.is_stopped:
            return progress.stopped_error(repr(turn.name))
        if scope is self.top and self._is_over:
            if task is not None:  # Nobody may be left to await it, and that is no fault.
                task.add_done_callback(lambda done: done.cancelled() or done.exception())
            is_ended = self.ending is None
            return progress.ended_error(repr(turn.name)) if is_ended else self.suspended()
        return None

    def _refuse_waiting(self) -> None:
        rows = [(turn, self.top) for turn, may_suspend in self._parked.items() if may_suspend]
        if self.progress.is_stopped:
            rows = [(turn, self.top) for turn in self._parked]
        for turn, scope in (*rows, *self._queued.items()):
            if (refusal := self._refusal(scope, turn)) is not None:
                self._resolve(turn, "take" if turn.outcome and not self.ending else refusal)

    def _unwind(self, ending: requests.Suspended | requests.ChangedPath) -> None:
        if self.ending is None:
            self.ending = ending
            for turn in (*self._queued, *self._parked):
                self._resolve(turn, self._refusal(self.top, turn) or self.suspended())
            self._patience.restart()
            self._look_again(POLL_SECONDS, on_loop=False)

    def _unreached(self) -> str | None:
        """Another task than the agent's own may still have been on its way there."""
        if (mark := self.top.history.last_unreached()) is None:
            return None
        is_cut_off = self._queued or self.top.choices.unlogged or self._patience.has_others()
        return mark.name if mark.origin.asker == "agent" or not is_cut_off else None

    def _defers_cancel(self, turn: Turn) -> bool:
        """An outcome that waits for its place can meet a timeout that it beat the first time."""
        with self.lock:
            entry = turn.entry
            if entry is None or turn.move is not None or self._last is not None or self._is_over:
                return False
            if entry.origin.asker == "unknown" or entry.order > self.past.acted_until:
                return False
            self._deferred_cancels.add(turn.lane)
            return True

    def _gate_of(self, turn: Turn) -> Reply:
        with self.lock:
            gate: Reply = Future()
            gate.set_running_or_notify_cancel()
            if turn.move is None:
                turn.gate = gate
            else:
                gate.set_result(None)
            return gate

    def _send_deferred(self) -> None:
        deferred, self._after_retracing = self._after_retracing, []
        for request in deferred:
            self.channel.send(request)

    def _on_reply(
        self, scope: Scope, turn: Turn, request: requests.Request, may_suspend: bool, reply: Reply
    ) -> None:
        with self.lock:
            if turn.move is not None or not (turn in self._running or turn in self._parked):
                return
            if isinstance(error := reply.exception(), GraphError):
                self._resolve(turn, self._refusal(scope, turn) or error)
            elif not isinstance(request, requests.EndStep | requests.Watch):
                if reply.result() is None:
                    self.park(turn, may_suspend)
            elif (outcome := reply.result()) is None:  # Its delay is over.
                self._remove(turn)
                self._start(scope, turn)
            else:
                self._remove(turn)
                turn.outcome, turn.entry = outcome, None
                if self._is_over and (scope is self.top or self.progress.is_stopped):
                    self._resolve(turn, self.suspended() if self.ending else "take")
                else:
                    scope.history.add_outcome(turn, outcome.order)
                    self._queue(scope, turn)

    def _start(self, scope: Scope, turn: Turn) -> None:
        self.log_choices(scope)
        self._running[turn] = scope, None
        self._open_gate(turn, "run")

    def _queue(self, scope: Scope, turn: Turn) -> None:
        self._queued[turn], self._scopes[scope] = scope, None
        if turn.lane in self._deferred_cancels and turn.entry is None and turn.outcome is None:
            self._deferred_cancels.remove(turn.lane)
            if turn.task is not None and turn.task.cancelling():
                self._resolve(turn, asyncio.CancelledError())
        self._advance()

    def _remove(self, turn: Turn) -> None:
        if (scope := self._queued.pop(turn, None)) is not None:
            scope.history.withdraw(turn)
        self._running.pop(turn, None)
        self._parked.pop(turn, None)

    def _resolve(self, turn: Turn, move: Any) -> None:
        self._remove(turn)
        self._open_gate(turn, move)

    def _open_gate(self, turn: Turn, move: Any) -> None:
        turn.move, gate, turn.gate, turn.has_resumed = move, turn.gate, None, False
        if gate is not None:
            gate.set_result(None)

    def _hand_back(self, scope: Scope, turn: Turn) -> None:
        if scope.choices.unlogged and turn.outcome is not None:
            self.log_choices(scope)
        del self._queued[turn]
        self._last, turn.handed_at = turn, scope.asks
        self._open_gate(turn, "take")

    def _advance(self) -> None:
        """An agent that does one thing at a time has nothing else to wait for."""
        if not (self._queued or self._parked):
            return
        self._patience.restart()
        if len(self._queued) + len(self._parked) == 1:
            turn, last = next(iter(self._queued or self._parked)), self._last
            if last is None or last.lane == turn.lane:
                while self._move(may_stall=turn.is_own and turn.task is None, may_look=False):
                    if turn.move is not None:
                        return
        self._look_again(0.0)

    def _move(self, may_stall: bool, may_look: bool) -> bool:
        """Let one thing happen, if any may. With `may_look`, see what else the agent is doing."""
        top = self.top
        for scope in list(self._scopes):
            if (turn := scope.history.next_outcome()) is not None:
                self._hand_back(scope, turn)
                return True
            if released := scope.history.release():
                for turn in released:
                    del self._queued[turn]
                    self._start(scope, turn)
                return True
            if not scope.history.has_turns:
                del self._scopes[scope]
            elif may_stall and self._has_stalled(scope, may_look):
                found = scope.history.on_stall()
                if isinstance(found, Turn):
                    self._hand_back(scope, found)
                elif isinstance(found, Change):
                    self.change_path(found)
                return bool(found)
        if may_stall and self._may_suspend and self._has_stalled(top, may_look):
            top.choices.keep_give_ups()
            self.log_choices(top)
            self._send_deferred()
            self._unwind(requests.Suspended(tuple(turn.name for turn in self._parked)))
            return True
        return False

    @property
    def _may_suspend(self) -> bool:
        is_idle = not (self._running or self._queued or self._is_over)
        return is_idle and bool(self._parked) and all(self._parked.values())

    def _has_stalled(self, scope: Scope, may_look: bool) -> bool:
        own = scope.own_turn
        own_waits = own is not None and (own in self._queued or own in self._parked)
        if (is_sure := self._patience.is_sure_of_stall(scope.history, own_waits)) or not may_look:
            return is_sure
        lanes = {turn.lane for turn in (*self._queued, *self._parked, *self._running)}
        return self._patience.has_run_out(scope.history, lanes)

    def _look_again(self, seconds: float, on_loop: bool = True) -> None:
        """On the loop of a waiting task, if there is one, so as to see it between its callbacks."""
        turn = next(iter(self._queued or self._parked), self._last) if on_loop else None
        loop = None if turn is None or turn.task is None else turn.task.get_loop()
        if not seconds and self._looks_soon_on is loop:
            return
        self._look, self._looks_soon_on = self._look + 1, False if seconds else loop
        self._patience.schedule(seconds, loop, partial(self._on_look, self._look))

    def _on_look(self, look: int) -> None:
        force_end = None
        with self.lock:
            if look != self._look:
                return
            self._looks_soon_on, last = False, self._last
            if self.progress.is_stopped:
                self._refuse_waiting()
            lanes = (turn.lane for turn in (*self._queued, *self._parked, *self._running))
            if (pause := self._patience.until_settled(last, lanes)) is not None:
                self._look_again(pause)
                return
            self._last = None
            if self._move(may_stall=True, may_look=True):
                self._patience.restart()
                self._look_again(0.0)
            elif self._queued or self._may_suspend or False in self._parked.values():
                self._look_again(self._patience.next_poll())
            elif self.ending is not None and self.force_end is not None:
                if not self._running and self._patience.is_stuck(_cancel):
                    force_end = self.force_end
                else:
                    self._look_again(POLL_SECONDS, on_loop=False)
        if force_end is not None:
            force_end()


def _cancel(tasks: Iterable["asyncio.Task[Any]"]) -> None:
    for task in tasks:
        with contextlib.suppress(RuntimeError):  # Its loop is closed.
            task.get_loop().call_soon_threadsafe(task.cancel, context=Context())
