"""The coordinator actor: a mailbox and a timer around the pure step."""

import logging
import time
from collections.abc import Callable

from ..eventlog.events import tag_of
from ..eventlog.frames import Frame
from ..projections.drive import messages as m
from ..projections.drive.step import Coordinator
from .replies import Replies
from .shell import Address, Shell, logger, send
from .timers import Alarm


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
        if isinstance(message, m.Committed) and logger.isEnabledFor(logging.DEBUG):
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


def _log(frames: list[Frame]) -> None:
    for frame in frames:
        for position, event in enumerate(frame.events, frame.position):
            kind = getattr(event, "facet", None) or tag_of(event)
            logger.debug(
                "%d %r %s %r", position, frame.graph_id, kind, getattr(event, "work_id", "")
            )
