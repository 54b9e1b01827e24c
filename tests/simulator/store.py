"""The store actor's shell, with commits that fail and a host that dies around them."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from graphfold.actors.coordinator import messages as m
from graphfold.actors.store.cache import GraphCache
from graphfold.actors.store.transaction import Transaction
from graphfold.eventlog.errors import GraphError
from graphfold.projections.replay import FOLDS, assemble_view

from .violations import require


class Crash(Exception):
    """The host dies here."""


class Write(NamedTuple):
    graph_id: str
    command: Callable
    on_reply: Callable


class Read(NamedTuple):
    graph_id: str
    ask: Callable


class Store:
    def __init__(self, world, tell_coordinator):
        self.mailbox = deque()
        self.waiting = []
        self.pinned = set()
        self._world = world
        self._tell_coordinator = tell_coordinator
        self._opened_at = world.log.position
        self._cache = GraphCache(world.log, self._announce)
        # Graph in memory → its four folds, and the frames that they have yet to get.
        self._views = {}

    @property
    def loaded(self):
        return list(self._views)

    def ledger(self, graph_id):
        return self._cache.get(graph_id)

    def view(self, graph_id):
        folds, unsent = self._views[graph_id]
        for fold in folds:
            fold.apply(unsent)
        unsent.clear()
        return assemble_view(*[fold.snapshot() for fold in folds])

    def step(self):
        for _ in range(self._world.some_of(self.mailbox)):
            self._receive(self.mailbox.popleft())
        if self.waiting and self._world.rng.random() < 0.85:
            self._commit()

    def drain(self):
        while self.mailbox or self.waiting:
            self.step()

    def evict(self):
        for graph_id in self.loaded:
            if graph_id not in self.pinned:
                self._world.note("eviction", graph_id)
                self._cache.drop(graph_id)

    def _receive(self, message):
        if isinstance(message, Read):
            message.ask(self.ledger(message.graph_id))
        elif not isinstance(message, m.Pin):
            self.waiting.append(message)
        elif message.pinned:
            self.pinned.add(message.graph_id)
            self._cache.pin(message.graph_id)
        else:
            self.pinned.discard(message.graph_id)
            self._cache.unpin(message.graph_id)

    def _commit(self):
        world = self._world
        batch, self.waiting = self.waiting, []
        transaction = Transaction(world.log, world.log.position, world.clock(), self._opened_at)
        results = [self._decide(transaction, message) for message in batch]
        segments = transaction.seal()
        if segments and world.fault("commit_fails"):
            self._fail(batch, segments)
            return
        if segments and world.fault("crash_at_commit"):
            raise Crash("before a commit")
        frames = world.log.append(segments)
        world.oracle.on_commit(frames)
        if segments and world.fault("crash_at_commit"):
            raise Crash("after a commit")
        self._publish(batch, results, frames)
        world.after_commit(frames)

    def _decide(self, transaction, message):
        if isinstance(message, m.Commit):
            results = [self._decide_one(transaction, *entry) for entry in message.commands]
            for result in results:
                if isinstance(result, GraphError):
                    self._world.note(f"coordinator refused: {result.reason}")
            return results
        return self._decide_one(transaction, message.graph_id, message.command)

    def _decide_one(self, transaction, graph_id, command):
        ledger = self.ledger(graph_id)
        before, operators = ledger.position, len(ledger.operators)
        result = transaction.decide(ledger, command)
        if isinstance(result, GraphError) and ledger.position != before:
            # A start whose claim is refused may leave its operator to the follow-ups that name it.
            is_provision = len(ledger.operators) > operators
            require(is_provision, "refusal_writes_nothing", result)
        return result

    def _publish(self, batch, results, frames):
        coordinators, woken, replies = None, [], []
        for message, result in zip(batch, results, strict=True):
            if isinstance(message, m.Commit):
                coordinators = result
            else:
                replies.append((message.on_reply, result))
                if not isinstance(result, GraphError):
                    woken.append(message.graph_id)
        if frames or woken or coordinators is not None:
            self._tell_coordinator(m.Committed(frames, woken, coordinators))
        for frame in frames:
            self._views[frame.graph_id][1].append(frame)
        for on_reply, result in replies:
            on_reply(result)

    def _fail(self, batch, segments):
        error = GraphError("log_write_failed", "the disk is full.")
        for graph_id in dict.fromkeys(segment.graph_id for segment in segments):
            self._cache.drop(graph_id)
        for message in batch:
            if isinstance(message, m.Commit):
                self._tell_coordinator(m.CommitFailed(error))
            else:
                message.on_reply(error)

    def _announce(self, change):
        self._tell_coordinator(change)
        if isinstance(change, m.Loaded):
            folds = [fold(change.graph_id) for fold in FOLDS]
            self._views[change.graph_id] = folds, list(change.frames)
        else:
            del self._views[change.graph_id]
