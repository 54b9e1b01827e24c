"""The route view: operators, the edges between them, and each record seen across an edge."""

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter

import msgspec

from ...eventlog import ids
from ...eventlog.events import IntentClaimed, OperatorProvisioned, RuntimeEvent
from ...eventlog.frames import Frame
from ..topology import Edge, validate_trace_topology
from .records import Record


class Operator(msgspec.Struct, frozen=True, gc=False):
    operator_id: str
    session_id: str
    work_id: str | None = None


class Route(msgspec.Struct, frozen=True, gc=False):
    route_id: str
    edge_id: str
    from_operator_id: str
    to_operator_id: str
    source_record_id: str


class Trace(msgspec.Struct, frozen=True, gc=False):
    graph_id: str
    operators: tuple[Operator, ...]
    edges: tuple[Edge, ...]
    routes: tuple[Route, ...]


def build_trace_snapshot(
    graph_id: str, operators: Sequence[Operator], edges: Sequence[Edge], records: Iterable[Record]
) -> Trace:
    """One route per record and outgoing edge, listed by route id."""
    validate_trace_topology([operator.operator_id for operator in operators], edges)
    record_ids: dict[str, list[str]] = {}
    for record in records:
        record_ids.setdefault(record.operator_id, []).append(record.record_id)
    return _trace(graph_id, operators, edges, record_ids)


class RouteFold:
    """Keeps edges and record ids. Routes are their product, so only a snapshot spells them out."""

    def __init__(self, graph_id: str) -> None:
        self._graph_id = graph_id
        self._operators: list[Operator] = []
        self._edges: list[Edge] = []
        self._record_ids: dict[str, list[str]] = {}
        self._running_on: dict[str, str] = {}

    def apply(self, frames: Iterable[Frame]) -> None:
        running_on, record_ids = self._running_on, self._record_ids
        for frame in frames:
            for event in frame.events:
                if type(event) is OperatorProvisioned:
                    target = event.operator_id
                    self._operators.append(Operator(target, event.session_id, event.work_id))
                    for edge in event.edges:
                        self._edges.append(Edge(edge.edge_id, edge.from_operator_id, target))
                elif type(event) is IntentClaimed:
                    running_on[event.work_id] = event.operator_id
                elif type(event) is RuntimeEvent and event.record_id is not None:
                    operator_id = running_on[event.work_id]
                    if operator_id in record_ids:
                        record_ids[operator_id].append(event.record_id)
                    else:
                        record_ids[operator_id] = [event.record_id]
                    if event.facet != "emitted":
                        del running_on[event.work_id]

    def snapshot(self) -> Trace:
        return _trace(self._graph_id, self._operators, self._edges, self._record_ids)


def _trace(
    graph_id: str,
    operators: Sequence[Operator],
    edges: Sequence[Edge],
    record_ids: Mapping[str, list[str]],
) -> Trace:
    routes: list[Route] = []
    for edge in edges:
        edge_id, source, target = edge.edge_id, edge.from_operator_id, edge.to_operator_id
        for record_id in record_ids.get(source, ()):
            route_id = ids.route_id(graph_id, edge_id, source, target, record_id)
            routes.append(Route(route_id, edge_id, source, target, record_id))
    routes.sort(key=attrgetter("route_id"))
    return Trace(graph_id, tuple(operators), tuple(edges), tuple(routes))
