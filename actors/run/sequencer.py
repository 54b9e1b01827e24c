"""Which of an attempt's waiting turns goes on next, and when the attempt must end instead.

Outcomes are handed back one at a time, in the order of the history, and the agent's tasks and
threads run on in between. That is the same in the first attempt and in every later one.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable

from ...eventlog import events as ev
from ...eventlog.errors import GraphError
from ...eventlog.payloads import digest_of
from ..protocol import run_messages as requests
from ..protocol.commands import Record
from ..runtime.replies import Reply
from .channel import Channel
from .errors import Suspended
from .history import Change, Lane, Past, Turn
from .patience import POLL_SECONDS, Patience
from .progress import AttemptProgress
from .turns import Scope, Turns


class Sequencer:
    """The half of the pacer that moves turns on. The other half takes them from the agent."""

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
        # Those that were asked for, each with the steps that it lies within.
        self.names: dict[str, tuple[str, ...]] = {}
        self.top = Scope(past, (), progress.lane)
        # How the attempt ends, whatever its agent returns. Nothing more is logged once it is set.
        self.ending: requests.Unwound | None = None
        # Ends an attempt whose agent does not return from its wait.
        self.force_end: Callable[[], None] | None = None
        # No step is called before this, or a kill could bring back what it stands in for.
        self.give_up_stored: Reply | None = None
        self.lock = threading.RLock()
        self._patience = patience
        self._turns = Turns()
        # Those that have queued turns.
        self._scopes: dict[Scope, None] = {}
        # The turn that was handed back last, until the agent has run on from it.
        self._last: Turn | None = None
        self._last_scope = self.top
        # Tasks that were cancelled, and have yet to see that.
        self._late_cancels: set[Lane] = set()
        # Waits of an earlier attempt. One may have ended before an outcome that is heard of first.
        self._reopened: list[Turn] = []
        self._maybe_inner: set[str] = set()
        self._after_retracing: list[requests.Request] = []
        self._endings: list[Callable[[], object]] = []
        # Failed tries, by name, that wait for their inner steps to end.
        self._draining: dict[str, Reply] = {}

    def log_choices(self, scope: Scope) -> None:
        """Not on a path that may yet turn out to have changed."""
        if (scope.choices.unlogged or self._after_retracing) and scope.history.head is None:
            for choice in scope.choices.take_events(*self.whose):
                if isinstance(choice, ev.GaveUp):
                    with contextlib.suppress(GraphError):  # The system has ended.
                        self.give_up_stored = self.channel.ask(Record(choice))
                else:
                    self.channel.send(Record(choice))
            if scope is self.top:
                self._send_deferred()

    def change_path(self, change: Change, ask: bytes | None = None) -> Suspended:
        with self.lock:
            self._after_retracing.clear()
            event = ev.PathChanged(*self.whose, *change, digest_of(ask))
            self._unwind(event, ask)
        return self.suspended()

    def interrupt(self) -> Suspended:
        """For an attempt that has left a confirm step open, which the store then sees."""
        with self.lock:
            self._unwind(ev.AttemptSuspended(*self.whose, ()))
        return self.suspended()

    def suspended(self) -> Suspended:
        return Suspended(f"the run of {self.whose[0]!r} waits, and is called again later")

    @property
    def _is_over(self) -> bool:
        return self.progress.is_stopped or self.progress.has_ended or self.ending is not None

    def _refusal(self, scope: Scope, turn: Turn) -> BaseException | None:
        progress, task = self.progress, turn.task
        if progress.is_stopped or (scope is self.top and self._is_over):
            if task is not None:  # Nobody may be left to await it, and that is no fault.
                task.add_done_callback(lambda done: done.cancelled() or done.exception())
            if progress.is_stopped:
                return progress.stopped_error(repr(turn.name))
            is_ended = self.ending is None
            return progress.ended_error(repr(turn.name)) if is_ended else self.suspended()
        if scope.has_ended:
            return GraphError(
                "run_ended",
                f"{turn.name!r} came after step {scope.within[-1]!r} had ended. "
                "Have the step wait for its threads and tasks before it returns.",
            )
        return None

    def _refuse_waiting(self) -> None:
        turns, is_stopped = self._turns, self.progress.is_stopped
        rows = [(turn, self.top) for turn, may_end in turns.parked.items() if may_end or is_stopped]
        for turn, scope in (*rows, *turns.queued.items()):
            if (refusal := self._refusal(scope, turn)) is not None:
                turns.resolve(turn, "take" if turn.outcome and not self.ending else refusal)

    def _unwind(
        self, event: ev.AttemptSuspended | ev.PathChanged, ask: bytes | None = None
    ) -> None:
        if self.ending is None:
            self.ending = requests.Unwound(event, ask)
            for turn in (*self._turns.queued, *self._turns.parked):
                self._turns.resolve(turn, self._refusal(self.top, turn) or self.suspended())
            self._patience.restart()
            self._patience.look_again(POLL_SECONDS, self._on_look, None, on_loop=False)

    def _send_deferred(self) -> None:
        deferred, self._after_retracing = self._after_retracing, []
        for request in deferred:
            self.channel.send(request)

    def _is_alone(self, turn: Turn) -> bool:
        """An agent that does one thing at a time has nothing else to wait for."""
        last = self._last
        if self._reopened and self._is_reopening():
            return False
        if (
            self._turns.queued
            or turn.lane in self._late_cancels
            or (last is not None and last.job != turn.job)
        ):
            return False
        return turn.task is None or not self._patience.has_callbacks(turn.task.get_loop())

    def _is_reopening(self) -> bool:
        while self._reopened and self._reopened[-1] not in self._turns.running:
            self._reopened.pop()
        return bool(self._reopened)

    def _start(self, scope: Scope, turn: Turn) -> None:
        self.log_choices(scope)
        self._turns.resolve(turn, "run")
        self._turns.running[turn] = scope

    def _queue(self, scope: Scope, turn: Turn) -> None:
        self._turns.queued[turn], self._scopes[scope] = scope, None
        self._advance()

    def _hand_back(self, scope: Scope, turn: Turn) -> None:
        self._last, self._last_scope, turn.handed_at = turn, scope, scope.asks
        if turn.is_cancellation and turn.name not in scope.past.given_up:
            if scope.choices.add_give_up(turn, scope.history.seen, scope.asks):
                self.log_choices(scope)
        elif turn.outcome is not None and scope.choices.unlogged:
            self.log_choices(scope)
        self._turns.resolve(turn, "take")
        if len(self._turns) > len(scope.within):  # Other than the steps around it.
            self._patience.restart()
            self._look_again(0.0)

    def _advance(self) -> None:
        turns, last = self._turns, self._last
        if (turn := turns.first_waiting()) is None:
            return
        self._patience.restart()
        if len(turns.queued) + len(turns.parked) == 1 and (last is None or last.job == turn.job):
            # The agent's own thread waits, so there may be no need to look at any other.
            while turn.is_own and turn.task is None and self._move(may_look=False):
                if turn.move is not None:
                    return
        self._look_again(0.0)

    def _move(self, may_look: bool) -> bool:
        """Let one thing happen, if any may. With `may_look`, see what else the agent is doing."""
        top = self.top
        if self._is_reopening():
            return False
        for scope in list(self._scopes):
            found = scope.history.next_outcome()
            if found is None and scope.history.has_held and self._awaits_give_up(scope):
                continue
            if found is None and (released := scope.history.release()):
                for turn in released:
                    del self._turns.queued[turn]
                    self._start(scope, turn)
                return True
            if found is None and not scope.history.has_turns:
                del self._scopes[scope]
            elif found is None and self._has_stalled(scope, may_look):
                found = scope.history.on_stall(may_look and self._patience.is_crowded)
            if isinstance(found, Turn):
                self._hand_back(scope, found)
            elif isinstance(found, Change):
                self.change_path(found)
            if found:
                return True
        if self._may_suspend and self._has_stalled(top, may_look):
            top.choices.keep_give_ups()
            self.log_choices(top)
            self._send_deferred()
            names = tuple(turn.name for turn in self._turns.parked)
            self._unwind(ev.AttemptSuspended(*self.whose, names))
            return True
        return False

    def _awaits_give_up(self, scope: Scope) -> bool:
        """A step that was cancelled may take a moment to end, and only then is it given up."""
        tasks = (turn.task for turn, each in self._turns.running.items() if each is scope)
        is_ending = scope.history.head is None and any(t and t.cancelling() for t in tasks)
        return self._patience.may_wait_for_cancel(is_ending)

    @property
    def _may_suspend(self) -> bool:
        turns = self._turns
        is_idle = not (turns.running or turns.queued or self._is_over)
        return is_idle and bool(turns.parked) and all(turns.parked.values())

    def _has_stalled(self, scope: Scope, may_look: bool) -> bool:
        patience, own_waits = self._patience, self._turns.is_waiting(scope.own_turn)
        if patience.is_sure_of_stall(scope.history, own_waits):
            return True
        return may_look and patience.has_run_out(scope, self._turns.waiting_lanes())

    def _look_again(self, seconds: float) -> None:
        self._patience.look_again(seconds, self._on_look, self._turns.first_waiting())

    def _on_look(self, look: int) -> None:
        force_end, patience, turns = None, self._patience, self._turns
        with self.lock:
            if not patience.is_due(look):
                return
            if self.progress.is_stopped:
                self._refuse_waiting()
            if (pause := patience.until_settled(self._last, self._last_scope, turns)) is not None:
                self._look_again(pause)
                return
            self._last = None
            if self._move(may_look=True):
                patience.restart()
                self._look_again(0.0)
            elif turns.queued or self._may_suspend or False in turns.parked.values():
                self._look_again(patience.next_poll())
            elif self.ending is not None and self.force_end is not None:
                if not turns.running and patience.is_stuck():
                    force_end = self.force_end
                else:
                    patience.look_again(POLL_SECONDS, self._on_look, None, on_loop=False)
        if force_end is not None:
            force_end()
