"""The events of one commit. Later commands see earlier ones, and a refused one leaves nothing."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator
from operator import attrgetter
from typing import Any, Protocol

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.events import Copied, Event, IntentClaimed, Retracted
from ...eventlog.frames import MAX_FRAME_EVENTS, Frame
from ...eventlog.storage.writer import Segment
from ...projections.state.apply import apply_event
from ...projections.state.checks.claims import holds_of
from ...projections.state.checks.rules import check
from ...projections.state.copies import is_affected_by_copy, may_have_gone_on
from ...projections.state.deferrals import summarize
from ...projections.state.graph import GraphState
from ...projections.state.load import load_graph
from .cache import GraphCache
from .lookups import CommittedCounts, Lookups

_RETRACTIONS_PER_EVENT = 10_000


class CommittedLog(CommittedCounts, Protocol):
    """What is already committed. An EventLog is one."""

    def frame_pages(self, graph_id: str, after: int = 0, /) -> Iterator[list[Frame]]: ...

    def payload(self, position: int, expected: bytes | None) -> bytes | None: ...

    def frame_at(self, position: int, /) -> Frame: ...

    def pruned_at(self, graph_id: str, /) -> int: ...

    def is_held(self, hold: bytes) -> bool: ...

    def receipt(self, key: bytes, /) -> bytes | None: ...


class WriterFacts(msgspec.Struct):
    """What commands need to know of the process that writes."""

    # The log's position when it was opened. What began by then began in another process.
    opened_at: int
    # Where the log ended when it was made as a copy of another.
    copied_at: int = 0
    # The agents that new work may name, or None for any.
    agents: Collection[str] | None = None
    # None where the limit is unknown, as when there is no host.
    max_supervisor_turns: int | None = None


class Transaction:
    """Applies events to graphs' states as it goes. If its commit fails, drop those states."""

    # Of the graph that the next event is for. A command may go on to another graph.
    state: GraphState

    def __init__(
        self,
        history: CommittedLog,
        position: int,
        now: float,
        writer: WriterFacts,
        cache: GraphCache,
    ) -> None:
        self.writer = writer
        self.graph = cache.get
        self.lookups = Lookups(history, self.read)
        # Graphs that a drive must follow, beyond those that their commands name.
        self.woken: dict[str, None] = {}
        # Work whose receives the current command may have changed.
        self.receiving: dict[tuple[str, str], tuple[GraphState, str]] = {}
        self._cache = cache
        self._history = history
        self._position = position
        self._now = now
        self._segments: list[Segment] = []
        # The state of the last segment's graph, until that segment has its summary.
        self._unsealed: GraphState | None = None
        self._is_appending_derived = False
        self._payloads: dict[int, bytes] = {}
        self._holds: set[bytes] = set()

    @property
    def time(self) -> float:
        """That of the next event. A graph's times never go backwards, whatever the clock does."""
        return max(self._now, self.state.time)

    def run(
        self, state: GraphState, rule: Callable[["Transaction", Any], object], command: object
    ) -> object:
        """The command's result, or its refusal as a value."""
        self.state, position = state, self._position
        self.lookups.of_command.clear()
        try:
            result = rule(self, command)
            while state.retractions and self._position != position:
                self.state = state
                work_id, positions = next(iter(state.retractions.items()))
                self.append(Retracted(work_id, tuple(positions[:_RETRACTIONS_PER_EVENT])))
            return result
        except GraphError as refusal:
            if self._position != position:
                self._roll_back(position)
            return refusal.with_traceback(None)

    def append(self, event: Event, payload: bytes | None = None) -> None:
        """Check the event and apply it, with all that it calls for."""
        state = self.state
        # Only now, so that opening and reading a copy leave its head as it is.
        if (
            state.position <= self.writer.copied_at
            and type(event) is not Copied
            and self._lacks_copied_event(state)
        ):
            self.append(Copied())
        if state.written is None:
            self.lookups.begin(state)
        time = self._now if self._now > state.time else state.time
        check(state, event, time, self._is_held)
        if self._unsealed is not state or len(self._segments[-1].events) == MAX_FRAME_EVENTS:
            self.seal().append(
                Segment(state.graph_id, self._position + 1, state.position, time, [], [], [])
            )
            self._unsealed = state
        segment = self._segments[-1]
        position = self._position = self._position + 1
        segment.events.append(event)
        if payload is not None:
            segment.payloads.append((position, payload))
            self._payloads[position] = payload
        if type(event) is IntentClaimed and (holds := holds_of(state, event)):
            segment.holds += holds
            self._holds.update(holds)
        apply_event(state, event, position, time)
        if state.counted:
            self.lookups.take_counted(state)
        if state.mail and (work_id := getattr(event, "work_id", None)):
            self.receiving[state.graph_id, work_id] = state, work_id
        if state.derived and not self._is_appending_derived:
            self._is_appending_derived = True
            while state.derived:
                self.append(state.derived[0])
            self._is_appending_derived = False

    def may_have_gone_on(self, graph_id: str, work_id: str) -> bool:
        """Whether that running work, of any graph, may have gone further in the log's original."""
        if not self.writer.copied_at:
            return False
        state = self.graph(graph_id)
        node = state.nodes.get(work_id)
        return node is not None and (
            self._lacks_copied_event(state) or may_have_gone_on(state, node)
        )

    def read(self, position: int, digest: bytes | None) -> bytes | None:
        if digest is None:
            return None
        return self._payloads.get(position) or self._history.payload(position, digest)

    def event_at(self, position: int) -> Event:
        frame = self._frame_at(position)
        return frame.events[position - frame.position]

    def graph_at(self, position: int) -> GraphState:
        return self.graph(self._frame_at(position).graph_id)

    def is_pruned(self, graph_id: str) -> bool:
        return bool(self._history.pruned_at(graph_id))

    def frames(self) -> Iterator[Frame | Segment]:
        """The current graph's whole history, with what this transaction has added."""
        graph_id = self.state.graph_id
        for page in self._history.frame_pages(graph_id):
            yield from page
        yield from (segment for segment in self._segments if segment.graph_id == graph_id)

    def seal(self) -> list[Segment]:
        if self._unsealed is not None:
            self.lookups.summarize(self._unsealed, self._segments[-1])
            self._unsealed = None
        return self._segments

    def _frame_at(self, position: int) -> Frame | Segment:
        later = bisect_right(self._segments, position, key=attrgetter("position"))
        return self._segments[later - 1] if later else self._history.frame_at(position)

    def _lacks_copied_event(self, state: GraphState) -> bool:
        return 0 < state.position <= self.writer.copied_at and is_affected_by_copy(state)

    def _roll_back(self, position: int) -> None:
        """Reads the graphs again. That is slow, but most refusals come before any event."""
        segments = self._segments
        changed = {
            each.graph_id for each in segments if each.position + len(each.events) > position + 1
        }
        while segments and segments[-1].position > position:
            self._holds.difference_update(segments.pop().holds)
        self._position, self._unsealed = position, None
        self._payloads = {at: data for at, data in self._payloads.items() if at <= position}
        self.lookups.add(self.lookups.of_command, -1)
        self.receiving.clear()
        for graph_id in changed:
            state = self._state_before(graph_id, position)
            state.written, state.counted = self.graph(graph_id).written, {}
            self.lookups.list_graph(state, summarize(state))
            for work_id in [
                *state.written.receivers,
                *(state.mail.receivers if state.mail else ()),
            ]:
                self.lookups.list_receivers(state, work_id)
            self._cache.replace(state)

    def _state_before(self, graph_id: str, position: int) -> GraphState:
        state, segments = load_graph(self._history, graph_id), self._segments
        for segment in segments:
            if segment.graph_id == graph_id:
                del segment.events[position - segment.position + 1 :]
                segment.payloads = [row for row in segment.payloads if row[0] <= position]
                self._holds.difference_update(segment.holds)
                segment.holds = []
                for at, event in enumerate(segment.events, segment.position):
                    segment.holds += holds_of(state, event)
                    apply_event(state, event, at, segment.time)
                self._holds.update(segment.holds)
                segment.summary = summarize(state)
        return state

    def _is_held(self, hold: bytes) -> bool:
        return hold in self._holds or self._history.is_held(hold)
