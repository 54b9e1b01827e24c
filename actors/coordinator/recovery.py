"""What a restart owes each graph, from the index alone."""

from collections.abc import Iterable

from ...eventlog.storage import index
from ..protocol.messages import WakeAt, WakeUp


def recovery(
    summaries: Iterable[tuple[str, int]], has_supervisor: bool
) -> tuple[list[str], list[WakeUp | WakeAt]]:
    """The graphs with something unfinished, and the messages that set them going.

    A graph that waits only for people or for a time is not loaded.
    """
    turn = index.WAKE_DUE if has_supervisor else 0
    graph_ids: list[str] = []
    messages: list[WakeUp | WakeAt] = []
    for graph_id, summary in summaries:
        if summary & (index.UNFINISHED | turn):
            graph_ids.append(graph_id)
            if summary & (index.NEEDS_DRIVE | turn) or not summary & index.EXTENDED:
                messages.append(WakeUp(graph_id))
            elif (due := index.due_of(summary)) is not None:
                messages.append(WakeAt(graph_id, due))
    return graph_ids, messages
