"""Checking that operators and edges form a directed acyclic graph."""

import heapq
from collections.abc import Callable, Iterable, Sequence

import msgspec

from ..eventlog.errors import GraphError
from ..eventlog.identity import identity_key


class Edge(msgspec.Struct, frozen=True, gc=False):
    edge_id: str
    from_operator_id: str
    to_operator_id: str


def validate_trace_topology(operator_ids: Sequence[str], edges: Sequence[Edge]) -> list[str]:
    """The operators in Kahn order, ties by identity. Raises if they form no such order."""
    targets: dict[str, set[str]] = {}
    for operator_id in operator_ids:
        if operator_id in targets:
            raise GraphError("duplicate_operator", f"{operator_id!r} is listed twice. Drop one.")
        targets[operator_id] = set()
    incoming = dict.fromkeys(operator_ids, 0)
    edge_ids: set[str] = set()
    for edge in edges:
        source, target, name = edge.from_operator_id, edge.to_operator_id, f"edge {edge.edge_id!r}"
        if edge.edge_id in edge_ids or target in targets.get(source, ()):
            raise GraphError("duplicate_endpoint", f"{name} repeats an id or a pair. Drop it.")
        for end in (source, target):
            if end not in targets:
                raise GraphError("unknown_operator", f"{name} names {end!r}. List that operator.")
        if source == target:
            raise GraphError("self_loop", f"{name} joins {source!r} to itself. Drop it.")
        edge_ids.add(edge.edge_id)
        targets[source].add(target)
        incoming[target] += 1
    free = sorted((identity_key(name), name) for name, count in incoming.items() if not count)
    order: list[str] = []
    while free:
        order.append(heapq.heappop(free)[1])
        for target in targets[order[-1]]:
            incoming[target] -= 1
            if not incoming[target]:
                heapq.heappush(free, (identity_key(target), target))
    if len(order) < len(targets):
        refuse_cycles(operator_ids, lambda name: sorted(targets[name]), "Drop one of its edges.")
    return order


def refuse_cycles(
    starts: Iterable[str], successors: Callable[[str], Iterable[str]], remedy: str
) -> None:
    """Raise for the first cycle that can be reached from `starts`, naming its members."""
    cleared: set[str] = set()
    for start in starts:
        if start in cleared:
            continue
        # An explicit stack, since a chain can be far deeper than Python's.
        path = {start: iter(successors(start))}
        while path:
            current = next(reversed(path))
            following = next(path[current], None)
            if following is None:
                cleared.add(path.popitem()[0])
            elif following in path:
                members = list(path)
                cycle = [repr(name) for name in (*members[members.index(following) :], following)]
                shown = cycle if len(cycle) <= 50 else [*cycle[:48], "…", cycle[-1]]
                raise GraphError("cycle", f"{' → '.join(shown)} is a cycle. {remedy}")
            elif following not in cleared:
                path[following] = iter(successors(following))
