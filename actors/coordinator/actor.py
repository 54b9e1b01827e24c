"""The coordinator actor: a mailbox and a timer around the pure step."""

import time
from collections.abc import Callable

from ...projections.content.failures import ReadPayload
from ..protocol import messages as m
from ..runtime.actor import Address, BaseActor, send
from ..runtime.event_logging import log_events
from ..runtime.replies import Replies
from ..runtime.timers import Alarm
from .core import Coordinator


class _Tick:
    pass


class CoordinatorActor(BaseActor):
    """`perform` must return at once: host code runs on other threads."""

    def __init__(
        self,
        replies: Replies,
        core: Coordinator,
        store: Address,
        read: ReadPayload,
        perform: Callable[[m.Effect], None],
    ) -> None:
        super().__init__(replies)
        self._core = core
        self._store = store
        self._read = read
        self._perform = perform
        self._alarm = Alarm(lambda: send(self.actor_ref, _Tick()))

    def receive(self, message: m.Message | _Tick) -> None:
        if isinstance(message, _Tick):
            return
        self._core.handle(message, time.monotonic())
        if isinstance(message, m.Committed):
            log_events(message.frames, self._read)

    def flush(self) -> None:
        for effect in self._core.plan(time.monotonic()):
            if isinstance(effect, (m.Commit, m.Pin)):
                send(self._store, effect)
            else:
                self._perform(effect)
        if (due := self._core.next_due()) is not None:
            self._alarm.ring_by(due)

    def on_stop(self) -> None:
        super().on_stop()
        self._alarm.close()
        del self._core  # A host may keep its closed system, but not at the price of its graphs.
