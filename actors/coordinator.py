"""The coordinator actor: a mailbox and a timer around the pure step."""

import logging
import time
from collections.abc import Callable

from ..eventlog.events import (
    AttemptRearmed,
    DispatchFailed,
    ProvisionDeferred,
    RuntimeEvent,
    WakeExhausted,
    tag_of,
)
from ..eventlog.frames import Frame
from ..projections.drive import messages as m
from ..projections.drive.step import Coordinator
from .replies import Replies
from .shell import Address, Shell, logger, send
from .timers import Alarm

_TROUBLE = frozenset({DispatchFailed, ProvisionDeferred, WakeExhausted})


class _Tick:
    pass


class CoordinatorActor(Shell):
    """`perform` must return at once: host code runs on other threads."""

    def __init__(
        self,
        replies: Replies,
        core: Coordinator,
        store: Address,
        perform: Callable[[m.Effect], None],
    ) -> None:
        super().__init__(replies)
        self._core = core
        self._store = store
        self._perform = perform
        self._alarm = Alarm(lambda: send(self.actor_ref, _Tick()))

    def receive(self, message: m.Message | _Tick) -> None:
        if isinstance(message, _Tick):
            return
        self._core.handle(message, time.monotonic())
        if isinstance(message, m.Committed) and logger.isEnabledFor(logging.WARNING):
            _log(message.frames)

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


def _log(frames: list[Frame]) -> None:
    everything = logger.isEnabledFor(logging.DEBUG)
    for frame in frames:
        for event in frame.events:
            if type(event) is RuntimeEvent:
                kind, is_trouble = event.facet, event.facet == "failed"
            elif type(event) is AttemptRearmed:
                kind = f"attempt {event.attempt} ended ({event.cause})"
                is_trouble = event.cause in ("timeout", "lost")
            elif everything or type(event) in _TROUBLE:
                kind, is_trouble = tag_of(event), type(event) in _TROUBLE
            else:
                continue
            if is_trouble or everything:
                level = logging.WARNING if is_trouble else logging.DEBUG
                work_id = getattr(event, "work_id", None)
                logger.log(level, "graph %r, work %r: %s", frame.graph_id, work_id, kind)
