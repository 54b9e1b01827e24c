"""Refusals that several checks and commands share."""

from ....eventlog.errors import GraphError
from ..deferrals import describe
from ..graph import GraphState
from ..nodes import Node


def require_revision(state: GraphState, expected: int) -> None:
    if expected != state.revision:
        raise revision_conflict(state, expected)


def revision_conflict(state: GraphState, expected: int) -> GraphError:
    return GraphError(
        "schedule_revision_conflict",
        f"graph {state.graph_id!r} is at revision {state.revision}, not {expected}. "
        "Read the schedule again, then retry.",
    )


def require_open(state: GraphState) -> None:
    if state.closed:
        raise schedule_closed(state.graph_id)


def schedule_closed(graph_id: str) -> GraphError:
    return GraphError(
        "schedule_closed", f"graph {graph_id!r} is finished. Put new work in a new graph."
    )


def inconsistent(problem: str) -> GraphError:
    """For events that no command builds, so only a forged or faulty history holds them."""
    return GraphError("event_not_admissible", f"{problem}.")


def wrong_state(state: GraphState, node: Node, reason: str, applies_to: str) -> GraphError:
    row = describe(state, node)
    shown = f"{row.state} ({row.deferred.reason})" if row.deferred else row.state
    return GraphError(
        reason,
        f"work {node.work_id!r} is {shown}, and this applies only to {applies_to}. "
        f"Check graph.work({node.work_id!r}).",
    )
