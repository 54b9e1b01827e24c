"""The four projection actors. Each keeps one pure fold of the graphs whose view was read."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import msgspec

from ..eventlog.errors import GraphError
from ..eventlog.frames import Frame
from ..projections.readiness import ReadinessFold
from ..projections.records import RecordFold
from ..projections.routes import RouteFold
from ..projections.schedule import ScheduleFold
from .protocol.messages import Unloaded
from .runtime.actor import BaseActor
from .runtime.replies import Replies, Reply

_EVENTS_AT_ONCE = 500


class Query(msgspec.Struct):
    """The store gives all four the same `frames`: those since the graph's view was last read."""

    graph_id: str
    ask: Callable[[Any], object]
    reply: Reply | None
    frames: Sequence[Frame] = ()


class ViewActor(BaseActor):
    """Nobody sees a view except through a read, so a fold catches up only then."""

    new_fold: ClassVar[Callable[[str], Any]]

    def __init__(self, replies: Replies) -> None:
        super().__init__(replies)
        self._folds: dict[str, Any] = {}

    def receive(self, message: Query | Unloaded) -> None:
        graph_id = message.graph_id
        fold = self._folds.pop(graph_id, None)
        if isinstance(message, Unloaded) or message.reply is None:
            return
        fold = self._folds[graph_id] = fold or type(self).new_fold(graph_id)
        for part in _parts(message.frames):
            fold.apply(part)
        # pykka holds on to a message until the next one, and a snapshot can be large.
        reply, message.reply, message.frames = message.reply, None, ()
        try:
            answer = message.ask(fold)
        except GraphError as refusal:
            answer = refusal
        self.replies.settle(reply, answer)

    def on_stop(self) -> None:
        super().on_stop()
        self._folds.clear()


def _parts(frames: Sequence[Frame]) -> Iterator[Sequence[Frame]]:
    start = events = 0
    for end, frame in enumerate(frames, 1):
        if (events := events + len(frame.events)) >= _EVENTS_AT_ONCE:
            yield frames[start:end]
            start, events = end, 0
            time.sleep(0)  # Else each turn of another actor would wait 5 ms for the interpreter.
    yield frames[start:]


class ScheduleActor(ViewActor):
    new_fold = ScheduleFold


class RecordActor(ViewActor):
    new_fold = RecordFold


class RouteActor(ViewActor):
    new_fold = RouteFold


class ReadinessActor(ViewActor):
    new_fold = ReadinessFold


VIEW_ACTORS = (ScheduleActor, RecordActor, RouteActor, ReadinessActor)
