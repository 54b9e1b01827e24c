"""The route view: operators, the edges between them, and each record seen across an edge."""

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter

import msgspec

from ..eventlog import ids
from ..eventlog.errors import GraphError
from ..eventlog.events import IntentClaimed, OperatorProvisioned, RuntimeEvent
from ..eventlog.frames import Frame
from .records import Record
from .topology import Edge, validate_trace_topology

# That many take about 2 GB.
MAX_ROUTES = 10_000_000
# More are not kept between snapshots, since they would hold over 150 MB for good.
_MAX_KEPT_ROUTES = 1_000_000
_route_id = attrgetter("route_id")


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
    listed = list(records)
    owners, record_ids = [r.operator_id for r in listed], [r.record_id for r in listed]
    routes = _merged((), _routes(graph_id, edges, owners, record_ids))
    return Trace(graph_id, tuple(operators), tuple(edges), routes)


class RouteFold:
    """Keeps edges and record ids. Routes are their product, so only a snapshot spells them out.

    It hashes only those that the last snapshot lacked.
    """

    def __init__(self, graph_id: str) -> None:
        self._graph_id = graph_id
        self._operators: list[Operator] = []
        self._edges: list[Edge] = []
        self._record_ids: list[str] = []
        self._record_owners: list[str] = []
        self._running_on: dict[str, str] = {}
        self._routes: tuple[Route, ...] = ()
        # How many edges and records those cover.
        self._covered = 0, 0

    def apply(self, frames: Iterable[Frame]) -> None:
        running_on = self._running_on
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
                    self._record_ids.append(event.record_id)
                    self._record_owners.append(running_on[event.work_id])
                    if event.facet != "emitted":
                        del running_on[event.work_id]

    def snapshot(self, routes: bool = True) -> Trace:
        if not routes:
            return Trace(self._graph_id, tuple(self._operators), tuple(self._edges), ())
        if len(self._record_ids) * len(self._edges) > MAX_ROUTES:
            self._check_size()
        graph_id, (old_edges, old_records) = self._graph_id, self._covered
        owners, record_ids = self._record_owners, self._record_ids
        new = _routes(graph_id, self._edges, owners[old_records:], record_ids[old_records:])
        new += _routes(graph_id, self._edges[old_edges:], owners[:old_records], record_ids)
        listed = _merged(self._routes, new)
        if len(listed) <= _MAX_KEPT_ROUTES:
            self._routes, self._covered = listed, (len(self._edges), len(record_ids))
        return Trace(graph_id, tuple(self._operators), tuple(self._edges), listed)

    def _check_size(self) -> None:
        records = Counter(self._record_owners)
        count = sum(records[edge.from_operator_id] for edge in self._edges)
        if count > MAX_ROUTES:
            raise GraphError(
                "view_too_large",
                f"the view of graph {self._graph_id!r} would have {count:,} routes, over the limit "
                f"of {MAX_ROUTES:,}. Pass routes=False, or use summary() and list_work().",
            )


def _routes(
    graph_id: str, edges: Sequence[Edge], owners: Sequence[str], record_ids: Sequence[str]
) -> list[Route]:
    """One for each owner's record and each of that owner's outgoing edges."""
    if not (edges and owners):
        return []
    # Most operators have one record, and a list for each would keep the garbage collector busy.
    last_of = dict(zip(owners, record_ids, strict=False))
    all_of = defaultdict[str, list[str]](list)
    if len(last_of) < len(owners):
        for owner, record_id in zip(owners, record_ids, strict=False):
            all_of[owner].append(record_id)
    routes: list[Route] = []
    route_id = ids.route_id
    for edge in edges:
        edge_id, source, target = edge.edge_id, edge.from_operator_id, edge.to_operator_id
        if source not in last_of:
            continue
        for record_id in all_of[source] if all_of else (last_of[source],):
            name = route_id(graph_id, edge_id, source, target, record_id)
            routes.append(Route(name, edge_id, source, target, record_id))
    return routes


def _merged(listed: tuple[Route, ...], new: list[Route]) -> tuple[Route, ...]:
    if len(new) > len(listed) // 16:
        return tuple(sorted([*listed, *new], key=_route_id))
    merged = list(listed)
    for route in new:
        insort(merged, route, key=_route_id)
    return tuple(merged)
