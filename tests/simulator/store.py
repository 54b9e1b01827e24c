"""The store actor's mailbox around the real core, with commits that fail and a host that dies."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from graphfold.actors.protocol import messages as m
from graphfold.actors.store.core import StoreCore
from graphfold.eventlog.errors import GraphError
from graphfold.projections.replay import FOLDS, assemble_view


class Crash(Exception):
    """The host dies here."""


class Read(NamedTuple):
    graph_id: str
    ask: Callable


class Store:
    """To the core, this is both the log's writer and all who hear from the store."""

    def __init__(self, world, tell_coordinator, agents):
        self.mailbox = deque()
        self._world = world
        self._tell_coordinator = tell_coordinator
        self.core = StoreCore(world.log, self, self)
        self.core.facts.agents = agents
        self.core.facts.max_supervisor_turns = world.scenario.max_supervisor_turns
        # Graph in memory → its four folds, and the frames that they have yet to get.
        self._views = {}
        self._published = []

    @property
    def loaded(self):
        return list(self._views)

    @property
    def is_busy(self):
        return bool(self.mailbox or self.core.waiting)

    def state(self, graph_id):
        return self.core.cache.get(graph_id)

    def view(self, graph_id):
        folds, unsent = self._views[graph_id]
        for fold in folds:
            fold.apply(unsent)
        unsent.clear()
        return assemble_view(*[fold.snapshot() for fold in folds])

    def step(self):
        world = self._world
        for _ in range(world.some_of(self.mailbox)):
            self._receive(self.mailbox.popleft())
        if self.core.waiting and world.rng.random() < 0.85:
            self.core.commit(world.clock())
            published, self._published = self._published, []
            world.after_commit([frame for frame in published if frame.graph_id in self._views])

    def drain(self):
        while self.is_busy:
            self.step()

    def evict(self):
        for graph_id in self.loaded:
            if graph_id not in self.core.cache.pinned:
                self._world.note("eviction", graph_id)
                self.core.cache.drop(graph_id)

    def _receive(self, message):
        if isinstance(message, Read):
            message.ask(self.state(message.graph_id))
        elif isinstance(message, m.Pin):
            self.core.pin(message)
        else:
            self.core.waiting.append(message)

    # As the writer.

    @property
    def position(self):
        return self._world.log.position

    def append(self, segments, receipts):
        world = self._world
        if not segments:
            return []
        is_too_large = any(segment.graph_id == world.graph_without_room for segment in segments)
        if is_too_large or world.fault("commit_fails"):
            raise GraphError("log_write_failed", "the disk is full.")
        if world.fault("crash_at_commit"):
            raise Crash("before a commit")
        frames = world.log.append(segments, receipts)
        world.oracle.on_commit(frames)
        if world.fault("crash_at_commit"):
            raise Crash("after a commit")
        return frames

    # As the audience.

    def tell_coordinator(self, message):
        if isinstance(message, m.Committed):
            for _, result in message.results:
                if isinstance(result, GraphError):
                    self._world.note(f"coordinator refused: {result.reason}")
        self._tell_coordinator(message)

    def announce(self, change):
        if isinstance(change, m.Loaded):
            folds = [fold(change.graph_id) for fold in FOLDS]
            self._views[change.graph_id] = folds, list(change.frames)
        else:
            del self._views[change.graph_id]

    def publish(self, frames):
        self._published += frames
        for frame in frames:
            self._views[frame.graph_id][1].append(frame)

    def answer(self, reply, value):
        reply(value)

    def report_failure(self, error):
        self._world.note("failure_reported")
