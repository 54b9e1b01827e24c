"""The four views of a graph at one position, live or replayed."""

from collections.abc import Iterable
from typing import Any, cast

import msgspec

from ..eventlog.limits import invalid
from ..eventlog.storage.reader import EventLog
from .policies import Policy, PolicyReadiness, SettledInput, build_readiness_snapshot
from .readiness import Readiness, ReadinessFold, readiness_of
from .records import Record, RecordFold, RecordProjection
from .routes import Operator, Route, RouteFold, Trace
from .schedule import Schedule, ScheduleFold
from .state.load import catch_up
from .topology import Edge

FOLDS = (ScheduleFold, RecordFold, RouteFold, ReadinessFold)


class GraphView(msgspec.Struct, frozen=True, gc=False):
    """`position` is that of the graph's last event."""

    graph_id: str
    position: int
    schedule: Schedule
    records: tuple[Record, ...]
    routes: tuple[Route, ...]
    readiness: Readiness
    operators: tuple[Operator, ...]
    edges: tuple[Edge, ...]
    omitted_partials: int


def assemble_view(
    schedule: Schedule, records: RecordProjection, trace: Trace, readiness: Readiness
) -> GraphView:
    return GraphView(
        trace.graph_id,
        readiness.position,
        schedule,
        records.records,
        trace.routes,
        readiness,
        trace.operators,
        trace.edges,
        records.omitted_partials,
    )


def replay(
    log: EventLog, graph_id: str, at: int | None = None, *, routes: bool = True
) -> GraphView:
    """The graph as it stood once the event at position `at` was applied, or as it stands now."""
    folds = [new_fold(graph_id) for new_fold in FOLDS]
    catch_up(check_log(log), graph_id, [fold.apply for fold in folds], 0, at)
    schedule, records, trace, readiness = cast("list[Any]", folds)
    return assemble_view(
        schedule.snapshot(),
        records.snapshot(),
        trace.snapshot(routes),
        readiness_of(readiness.state),
    )


def check_log(log: EventLog) -> EventLog:
    if not hasattr(log, "frame_pages"):  # Most often the log's path.
        raise invalid("log", log, "EventLog.open(path, readonly=True)")
    return log


def judge_policies(view: GraphView, policies: Iterable[Policy]) -> tuple[PolicyReadiness, ...]:
    operator_of = {operator.work_id: operator.operator_id for operator in view.operators}
    begun = [
        SettledInput(operator_of[work.operator or work.work_id], row.run_id)
        for work, row in zip(view.schedule.work, view.readiness.work, strict=True)
        if row.attempts and row.run_id
    ]
    trace = Trace(view.graph_id, view.operators, view.edges, view.routes)
    return build_readiness_snapshot(trace, view.records, policies, begun)
