"""The four projection actors. Each wraps one pure fold, for every graph in memory."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Protocol

import msgspec

from ..eventlog.errors import GraphError
from ..eventlog.frames import Frame
from ..projections.readiness import ReadinessFold
from ..projections.records import RecordFold
from ..projections.routes import RouteFold
from ..projections.schedule import ScheduleFold
from .protocol.messages import Loaded, Unloaded
from .runtime.actor import Address, BaseActor, send
from .runtime.replies import Replies, Reply

# Nobody sees a view except through a read, so frames can wait until there are many, or a read.
_BATCH_EVENTS = 512

# A list holds consecutive frames of one graph.
Change = Loaded | Unloaded | list[Frame]


class Fold(Protocol):
    def apply(self, frames: Iterable[Frame]) -> None: ...


class Query(msgspec.Struct, frozen=True):
    graph_id: str
    ask: Callable[[Any], object]
    reply: Reply


class Feed(msgspec.Struct):
    changes: list[Change]
    query: Query | None


class ViewActor(BaseActor):
    new_fold: ClassVar[Callable[[str], Fold]]

    def __init__(self, replies: Replies) -> None:
        super().__init__(replies)
        self._folds: dict[str, Fold] = {}

    def receive(self, message: Feed) -> None:
        folds = self._folds
        for change in message.changes:
            if isinstance(change, list):
                folds[change[0].graph_id].apply(change)
            elif isinstance(change, Loaded):
                folds[change.graph_id] = self._fold_of(change)
            else:
                del folds[change.graph_id]
        query = message.query
        # pykka holds on to a message until the next one, and a snapshot can be large.
        message.changes, message.query = [], None
        if query is not None:
            try:
                answer = query.ask(folds[query.graph_id])
            except GraphError as refusal:
                answer = refusal
            self.replies.settle(query.reply, answer)

    def _fold_of(self, loaded: Loaded) -> Fold:
        new_fold = type(self).new_fold
        if new_fold in loaded.folds:
            return loaded.folds[new_fold]
        fold = new_fold(loaded.graph_id)
        fold.apply(loaded.frames)
        return fold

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


class ViewFeeder:
    """The store's end. Queries travel with the frames, so all four answer at one position."""

    def __init__(self, views: list[Address]) -> None:
        self._views = views
        self._unsent: list[Change] = []
        self._weight = 0

    def announce(self, change: Loaded | Unloaded) -> None:
        self._unsent.append(change)
        self._weight += _BATCH_EVENTS // 16
        if self._weight >= _BATCH_EVENTS:
            self.send()

    def add(self, frames: list[Frame]) -> None:
        for frame in frames:
            last = self._unsent[-1] if self._unsent else None
            if isinstance(last, list) and last[0].graph_id == frame.graph_id:
                last.append(frame)
            else:
                self._unsent.append([frame])
            self._weight += len(frame.events)
            if self._weight >= _BATCH_EVENTS:
                self.send()

    def send(self, queries: list[Query | None] | None = None) -> None:
        changes, self._unsent, self._weight = self._unsent, [], 0
        for view, query in zip(self._views, queries or [None] * len(self._views), strict=True):
            if changes or query is not None:
                send(view, Feed(changes, query))
