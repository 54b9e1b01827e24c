"""The coordinator actor: a mailbox and a timer around the pure step."""

import threading
import time
from collections import deque
from collections.abc import Callable

from ...projections.content.failures import ReadPayload
from ..protocol import messages as m
from ..protocol.run_messages import AskPermit, ReturnPermit
from ..runtime.actor import Address, BaseActor, send
from ..runtime.event_logging import log_events
from ..runtime.replies import Replies
from ..runtime.timers import Alarm
from .core import Coordinator


class _Tick:
    pass


class SharedCore:
    """A run's own thread takes and returns permits here, which saves changes of thread."""

    def __init__(self, core: Coordinator) -> None:
        self.core, self.lock = core, threading.Lock()

    def settles_at_once(self, ticket: int, request: AskPermit | ReturnPermit) -> bool:
        if not self.lock.acquire(blocking=False):
            return False
        try:
            return self.core.settles_at_once(ticket, request, time.monotonic())
        finally:
            self.lock.release()

    def close(self) -> None:
        self.lock.acquire()
        del self.core  # A host may keep its closed system, but not at the price of its graphs.


class CoordinatorActor(BaseActor):
    """`perform` must return at once: host code runs on other threads."""

    def __init__(
        self,
        replies: Replies,
        shared: SharedCore,
        store: Address,
        read: ReadPayload,
        perform: Callable[[m.Effect], None],
        commit_times: list[deque[float]],
    ) -> None:
        super().__init__(replies)
        self._shared = shared
        self._store = store
        self._read = read
        self._perform = perform
        self._commit_times, self._sent_at = commit_times, 0.0
        self._alarm = Alarm(lambda: send(self.actor_ref, _Tick()))

    def receive(self, message: m.Message | _Tick) -> None:
        if isinstance(message, _Tick):
            return
        with self._shared.lock:
            self._shared.core.handle(message, time.monotonic())
        if isinstance(message, m.Committed):
            log_events(message.frames, self._read)
            if self._commit_times and message.results and message.frames:
                self._commit_times[0].append(time.monotonic() - self._sent_at)

    def flush(self) -> None:
        with self._shared.lock:
            effects, due = self._shared.core.plan(time.monotonic()), self._shared.core.next_due()
        for effect in effects:
            if isinstance(effect, (m.Commit, m.Pin)):
                self._sent_at = time.monotonic() if type(effect) is m.Commit else self._sent_at
                send(self._store, effect)
            else:
                self._perform(effect)
        if due is not None:
            self._alarm.ring_by(due)

    def on_stop(self) -> None:
        super().on_stop()
        self._alarm.close()
        self._shared.close()
