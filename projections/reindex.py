"""What the indexes must hold, derived from the frames alone."""

from array import array
from collections.abc import Iterator

from ..eventlog.errors import corrupt
from ..eventlog.frames import unpack_frame
from ..eventlog.lookups import Counts
from ..eventlog.storage.erasure import tombstone_of
from ..eventlog.storage.pruning import possible_holds
from ..eventlog.storage.reader import EventLog
from ..eventlog.storage.writer import Segment
from .listing import counts_of
from .state.apply import apply_event
from .state.checks.claims import holds_of
from .state.deferrals import summarize
from .state.graph import GraphState
from .state.load import folding


def index_segments(log: EventLog) -> Iterator[Segment]:
    """Goes graph by graph, so that one is in memory at a time."""
    positions: dict[str, array[int]] = {}
    for page in log.stored_pages():
        for row in page:
            if (pruned := tombstone_of(frame := unpack_frame(*row))) is None:
                positions.setdefault(frame.graph_id, array("q")).append(frame.position)
            elif pruned.kept:
                yield _only({each.key: int(each.count) for each in pruned.kept})
    for graph_id, starts in positions.items():
        segments = _leftovers if log.pruned_at(graph_id) else _history
        yield from segments(log, graph_id, starts)


def _history(log: EventLog, graph_id: str, starts: "array[int]") -> Iterator[Segment]:
    state = GraphState(graph_id)
    for start in starts:
        frame = log.frame_at(start)
        if frame.prior != state.position:
            raise corrupt(start, "the frame before it is missing")
        holds: list[bytes] = []
        with folding(start):
            for position, event in enumerate(frame.events, start):
                holds += holds_of(state, event)
                apply_event(state, event, position, frame.time)
        yield Segment(graph_id, start, frame.prior, frame.time, [], [], holds, summarize(state))
    yield _only(counts_of(state, log.payload))


def _only(counts: Counts) -> Segment:
    return Segment("", 0, 0, 0.0, [], [], [], 0, counts)


def _leftovers(log: EventLog, graph_id: str, starts: "array[int]") -> Iterator[Segment]:
    """What a pruned graph has left is indexed only so that the next prune finds it."""
    for start in starts:
        frame = log.frame_at(start)
        prior = 0 if start == starts[0] else frame.prior
        yield Segment(graph_id, start, prior, frame.time, [], [], list(possible_holds(frame)))
