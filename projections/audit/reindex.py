"""What the indexes must hold, derived from the frames alone."""

from array import array
from collections.abc import Iterator

from ...eventlog.storage.reader import EventLog
from ...eventlog.storage.writer import Segment
from ..replay import impossible_history
from ..state.explain import summarize
from ..state.ledger import Ledger


def index_segments(log: EventLog) -> Iterator[Segment]:
    """Goes graph by graph, so that one ledger is in memory at a time."""
    positions: dict[str, array[int]] = {}
    for frame in log.frames():
        positions.setdefault(frame.graph_id, array("q")).append(frame.position)
    for graph_id, starts in positions.items():
        ledger = Ledger(graph_id)
        for start in starts:
            frame = log.frame_at(start)
            holds: list[bytes] = []
            try:
                for position, event in enumerate(frame.events, start):
                    holds += ledger.holds_of(event)
                    ledger.apply_event(event, position, frame.time)
            except LookupError as error:
                raise impossible_history([frame], error) from None
            yield Segment(
                graph_id, start, frame.prior, frame.time, [], [], holds, summarize(ledger)
            )
