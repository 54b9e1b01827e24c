"""What the indexes must hold, derived from the frames alone."""

from array import array
from collections.abc import Iterator

from ...eventlog.storage.reader import EventLog
from ...eventlog.storage.writer import Segment
from ..state.apply import apply_event
from ..state.checks.claims import holds_of
from ..state.explain import summarize
from ..state.graph import GraphState
from ..state.load import folding


def index_segments(log: EventLog) -> Iterator[Segment]:
    """Goes graph by graph, so that one ledger is in memory at a time."""
    positions: dict[str, array[int]] = {}
    for frame in log.frames():
        positions.setdefault(frame.graph_id, array("q")).append(frame.position)
    for graph_id, starts in positions.items():
        ledger = GraphState(graph_id)
        for start in starts:
            frame = log.frame_at(start)
            holds: list[bytes] = []
            with folding(start):
                for position, event in enumerate(frame.events, start):
                    holds += holds_of(ledger, event)
                    apply_event(ledger, event, position, frame.time)
            yield Segment(
                graph_id, start, frame.prior, frame.time, [], [], holds, summarize(ledger)
            )
