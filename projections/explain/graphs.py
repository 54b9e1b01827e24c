"""Finding a graph that an auditor names, and work in it."""

from contextlib import suppress
from itertools import islice

from ...eventlog.errors import GraphError
from ...eventlog.storage.reader import EventLog
from ..search import latest_of
from ..state.graph import GraphState
from ..state.nodes import Node

_IDS_SUGGESTED = 5


def require_graph(log: EventLog, graph_id: str) -> None:
    """To the folds, a mistyped id is a graph with no events. An auditor must be told."""
    if next(log.frame_pages(graph_id), None) is None:
        known = [known_id for known_id, _ in islice(log.summaries(), _IDS_SUGGESTED + 1)]
        hint = f"It has {some_of(sorted(known))}." if known else "It has no graphs yet."
        raise GraphError(
            "graph_not_found", f"the log at {log.path} has no graph {graph_id!r}. {hint}"
        )


def latest_graph(log: EventLog, graph_id: str) -> str:
    """A run's id stands for its latest graph."""
    with suppress(GraphError):
        graph_id = latest_of(log, graph_id).graph_id
    require_graph(log, graph_id)
    return graph_id


def own_work(state: GraphState) -> str:
    """A run that `start` began has only one item of its own."""
    if state.run is None:
        raise GraphError("invalid_argument", f"graph {state.graph_id!r} is no run. Name its WORK.")
    return state.run.work_id


def require_work(state: GraphState, work_id: str) -> Node:
    node = state.nodes.get(work_id)
    if node is None:
        known = f"It has {some_of(list(state.nodes))}." if state.nodes else "It has none."
        raise GraphError(
            "work_not_found", f"graph {state.graph_id!r} has no work {work_id!r}. {known}"
        )
    return node


def some_of(ids: list[str]) -> str:
    listed = ", ".join(map(repr, ids[:_IDS_SUGGESTED]))
    return f"{listed} and more" if len(ids) > _IDS_SUGGESTED else listed
