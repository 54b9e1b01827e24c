"""Times the stages that turn a log into views.

`no_op_items` is the size of each graph in the benchmark's logs, and None for a user's own log.
"""

import time
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec

from graphfold.actors import System
from graphfold.eventlog import EventLog
from graphfold.eventlog.frames import HASH_BYTES, Frame
from graphfold.projections import replay
from graphfold.projections.readiness import ReadinessFold
from graphfold.projections.records import RecordFold
from graphfold.projections.routes import RouteFold
from graphfold.projections.schedule import ScheduleFold

from ..checks import BenchError, expect
from ..engines.graphfold import AGENT, GRAPH_ID

# A no-op item counts as no more than this, so that padding the log could not raise a rate.
EVENTS_PER_ITEM = 5

# Each view's fold, and how to get from its snapshot to what `replay` gives under that name.
FOLDS: dict[str, tuple[Callable[[str], Any], Callable[[Any], object]]] = {
    "schedule": (ScheduleFold, lambda snapshot: snapshot),
    "records": (RecordFold, attrgetter("records")),
    "routes": (RouteFold, attrgetter("routes")),
    "readiness": (ReadinessFold, lambda snapshot: snapshot),
}


def all_views(directory: Path, log: str, no_op_items: int | None) -> dict[str, float]:
    """From stored bytes to four complete views of every graph."""
    seconds, items = 0.0, 0
    with EventLog.open(log, readonly=True) as event_log:
        for graph_id in event_log.graph_ids():
            elapsed, view = _timed(replay, event_log, graph_id)
            _check_complete(view, no_op_items)
            seconds += elapsed
            items += len(view.schedule.work)
        rates = _rates(event_log.position, seconds, no_op_items and items)
    return rates | {"items_per_second": items / seconds}


def one_view(directory: Path, log: str, no_op_items: int | None, view: str) -> dict[str, float]:
    """One fold and its snapshot, on frames that are already decoded."""
    new_fold, part_of = FOLDS[view]

    def fold_frames(graph_id: str, frames: list[Frame]) -> object:
        fold = new_fold(graph_id)
        fold.apply(frames)
        return fold.snapshot()

    seconds, events = 0.0, 0
    with EventLog.open(log, readonly=True) as event_log:
        for graph_id in event_log.graph_ids():
            frames = list(event_log.frames(graph_id))
            elapsed, snapshot = _timed(fold_frames, graph_id, frames)
            replayed = getattr(replay(event_log, graph_id, at=frames[-1].last_position), view)
            expect(f"the {view} view equals replay's", part_of(snapshot) == replayed, True)
            seconds += elapsed
            events += sum(len(frame.events) for frame in frames)
    return _rates(events, seconds, no_op_items)


def decode_floor(directory: Path, log: str, no_op_items: int | None) -> dict[str, float]:
    """LMDB's scan and MessagePack's decoding, with no hash check. No fold can be faster."""
    decode = msgspec.msgpack.Decoder(Frame).decode

    def count_events(event_log: EventLog) -> int:
        pages = event_log.stored_pages()
        return sum(len(decode(stored[HASH_BYTES:]).events) for page in pages for _, stored in page)

    return _time_scan(count_events, log, no_op_items)


def checked_read(directory: Path, log: str, no_op_items: int | None) -> dict[str, float]:
    def count_events(event_log: EventLog) -> int:
        return sum(len(frame.events) for frame in event_log.frames())

    return _time_scan(count_events, log, no_op_items)


def through_live_actors(directory: Path, log: str, no_op_items: int) -> dict[str, float]:
    """The first read of a graph that a newly opened system has yet to load."""
    with System(log, agents={AGENT: lambda run: None}) as system:
        seconds, view = _timed(lambda: system.graph(GRAPH_ID).view())
        _check_complete(view, no_op_items)
        expect("the live view equals replay's", view == replay(system.log, GRAPH_ID), True)
        return _rates(system.log.position, seconds, no_op_items)


def _time_scan(
    count_events: Callable[[EventLog], int], log: str, no_op_items: int | None
) -> dict[str, float]:
    with EventLog.open(log, readonly=True) as event_log:
        position = event_log.position
        seconds, events = _timed(count_events, event_log)
    # A user's log may have a live writer, and so grow during the scan.
    expect(f"at least {position} events read", events >= position, True)
    return _rates(events, seconds, no_op_items)


def _timed(function: Callable[..., Any], *arguments: object) -> tuple[float, Any]:
    started = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - started, result


def _rates(events: int, seconds: float, no_op_items: int | None) -> dict[str, float]:
    if events == 0:
        raise BenchError("the log holds no events, so there is nothing to fold")
    if no_op_items is not None:
        events = min(events, EVENTS_PER_ITEM * no_op_items)
    return {"events": events, "seconds": seconds, "events_per_second": events / seconds}


def _check_complete(view: Any, no_op_items: int | None) -> None:
    # A lazy sequence could put work off until the clock has stopped.
    parts = (view.schedule.work, view.records, view.routes, view.readiness.work)
    expect("the views' containers", {type(part) for part in parts}, {tuple})
    if no_op_items is None:
        return
    completed = sum(work.state == "completed" for work in view.readiness.work)
    expect("scheduled items", len(view.schedule.work), no_op_items)
    expect("completed items", completed, no_op_items)
    expect("record ids", len({record.record_id for record in view.records}), no_op_items)
    # In a chain and in a fan-out with a join, every item but the last feeds one other.
    expect("route ids", len({route.route_id for route in view.routes}), no_op_items - 1)
