"""The four projection actors. Each keeps one pure fold of the graphs whose view was read."""

from collections.abc import Callable, Sequence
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
        fold.apply(message.frames)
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


class ScheduleActor(ViewActor):
    new_fold = ScheduleFold


class RecordActor(ViewActor):
    new_fold = RecordFold


class RouteActor(ViewActor):
    new_fold = RouteFold


class ReadinessActor(ViewActor):
    new_fold = ReadinessFold


VIEW_ACTORS = (ScheduleActor, RecordActor, RouteActor, ReadinessActor)
