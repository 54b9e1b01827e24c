"""Which graphs are in memory. The other actors follow the store in this."""

from collections import OrderedDict
from collections.abc import Callable, Iterator

from ...eventlog.frames import Frame
from ...projections.state.graph import GraphState
from ...projections.state.load import FrameSource, load_graph
from ..protocol.messages import Loaded, Unloaded

# A small graph loads in a few milliseconds, so few are kept, and not for long.
SMALL_GRAPH_EVENTS = 500
MAX_IDLE_GRAPHS = 128
MAX_IDLE_SECONDS = 30.0
# Larger ones stay longer, up to this many events in all. That is about 150 MB.
DEFAULT_CACHE_EVENTS = 250_000
MAX_IDLE_SECONDS_OF_LARGE = 900.0


class GraphCache:
    """A graph loads on first use. Unless a drive has pinned it, it leaves again when unused."""

    def __init__(self, log: FrameSource, announce: Callable[[Loaded | Unloaded], None]) -> None:
        self.max_events = DEFAULT_CACHE_EVENTS
        self.pinned: set[str] = set()
        self._log = log
        self._announce = announce
        self._states: dict[str, GraphState] = {}
        self._events: dict[str, int] = {}
        # Kept for the views, which then share the events and their ids with the other actors.
        self._unviewed: dict[str, list[Frame]] = {}
        # Used since the last sweep, which gives them their time.
        self._used: dict[str, None] = {}
        # Idle graphs, least recently used first, with when that was and their size then.
        self._small: OrderedDict[str, tuple[float, int]] = OrderedDict()
        self._large: OrderedDict[str, tuple[float, int]] = OrderedDict()
        self._large_events = 0

    def __iter__(self) -> Iterator[str]:
        return iter(self._states)

    def __contains__(self, graph_id: str) -> bool:
        return graph_id in self._states

    def get(self, graph_id: str) -> GraphState:
        state = self._states.get(graph_id)
        if state is None:
            frames: list[Frame] = []
            state = load_graph(self._log, graph_id, on_page=frames.extend)
            self.add(state, Loaded(graph_id, frames))
        if graph_id not in self.pinned:
            self._used[graph_id] = None
        return state

    def add(self, state: GraphState, loaded: Loaded) -> None:
        self._states[state.graph_id], self._events[state.graph_id] = state, 0
        self._used[state.graph_id], self._unviewed[state.graph_id] = None, []
        self.count(loaded.frames)
        # All actors fold these same objects, so a graph's ids are in memory once.
        self._announce(loaded)

    def replace(self, state: GraphState) -> None:
        self._states[state.graph_id] = state

    def count(self, frames: list[Frame]) -> None:
        for frame in frames:
            self._events[frame.graph_id] += len(frame.events)
            self._unviewed[frame.graph_id].append(frame)

    def take_unviewed(self, state: GraphState) -> list[Frame]:
        frames, self._unviewed[state.graph_id] = self._unviewed[state.graph_id], []
        return frames

    def pin(self, graph_id: str) -> None:
        self.get(graph_id)
        self.pinned.add(graph_id)
        self._forget_use(graph_id)

    def unpin(self, graph_id: str) -> None:
        self.pinned.discard(graph_id)
        if graph_id in self._states:
            self._used[graph_id] = None

    def drop(self, graph_id: str) -> None:
        del self._states[graph_id], self._events[graph_id], self._unviewed[graph_id]
        self._forget_use(graph_id)
        self._announce(Unloaded(graph_id))

    def sweep(self, now: float) -> float | None:
        """Drop what is idle for too long, or over the budget. Returns when to sweep again."""
        if not (self._used or self._small or self._large):
            return None
        for graph_id in list(self._used):
            self._forget_use(graph_id)
            if graph_id not in self.pinned:
                size = self._events[graph_id]
                is_small = size <= SMALL_GRAPH_EVENTS
                (self._small if is_small else self._large)[graph_id] = (now, size)
                self._large_events += 0 if is_small else size
        while len(self._small) > MAX_IDLE_GRAPHS:
            self.drop(next(iter(self._small)))
        # The latest stays, or each read of one huge graph would load it again.
        while self._large_events > self.max_events and len(self._large) > 1:
            self.drop(next(iter(self._large)))
        fits = self._large_events <= self.max_events
        dues = (
            self._drop_idle(self._small, MAX_IDLE_SECONDS, now),
            self._drop_idle(
                self._large, MAX_IDLE_SECONDS_OF_LARGE if fits else MAX_IDLE_SECONDS, now
            ),
        )
        return min(filter(None, dues), default=None)

    def _drop_idle(
        self, idle: OrderedDict[str, tuple[float, int]], seconds: float, now: float
    ) -> float | None:
        while idle:
            graph_id, (used, _) = next(iter(idle.items()))
            if used + seconds > now:
                return used + seconds
            self.drop(graph_id)
        return None

    def _forget_use(self, graph_id: str) -> None:
        self._used.pop(graph_id, None)
        self._small.pop(graph_id, None)
        self._large_events -= self._large.pop(graph_id, (0.0, 0))[1]
