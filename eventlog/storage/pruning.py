"""Pruning in the tables. A tombstone commits first, and the graph's rows go in later commits.

From its tombstone on, a graph is pruned to every reader, however many of its rows are left.
"""

from collections.abc import Container, Iterable, Iterator
from hashlib import sha256
from typing import NamedTuple

import msgspec

from ..events import GraphPruned, GraphPruned3, IntentClaimed, Kept, Span, payload_digest
from ..frames import HASH_BYTES, Frame, unpack_frame
from ..lookups import POST_KEY, USAGE, Counts
from .connection import Txn
from .environment import Environment
from .index import GRAPH_KEY_BYTES, graph_key, hold_key, position_key
from .locks import removal_lock
from .reader import EventLog

# A commit deletes about this many, so that other writes wait only briefly.
EVENTS_REMOVED_AT_ONCE = 2_000
# A prune refunds no spending, and lets no message be posted twice.
_KEPT = USAGE, POST_KEY


class PrunePlan(msgspec.Struct, frozen=True, gc=False):
    """A graph as it was read. It is pruned only if its last frame is still at `last_frame`."""

    graph_id: str
    last_frame: int
    time: float
    spans: tuple[Span, ...]
    digest: bytes
    # What it has added to the lookups table, in decimal digits.
    counts: dict[bytes, str] = {}

    @property
    def refund(self) -> Counts:
        return {key: -int(n) for key, n in self.counts.items() if not key.startswith(_KEPT)}

    @property
    def position(self) -> int:
        return self.spans[-1].position + self.spans[-1].count - 1


class Prune(msgspec.Struct, frozen=True, tag="prune"):
    """One commit: tombstones for `plans` or, with none, the removal of rows of `leftovers`.

    A client with no host compacts once for the whole prune, when `is_last` comes.
    """

    plans: tuple[PrunePlan, ...] = ()
    leftovers: tuple[str, ...] = ()
    by: str | None = None
    reason: str = ""
    is_last: bool = False


class PruneOutcome(msgspec.Struct, frozen=True):
    """`leftovers` still have rows. `is_held_up` says that a reader of the whole log needs them."""

    pruned: tuple[str, ...] = ()
    leftovers: tuple[str, ...] = ()
    is_held_up: bool = False


class PruneResult(NamedTuple):
    frames: list[Frame]
    outcome: PruneOutcome


class Fingerprint:
    """What a tombstone keeps of a graph's frames, which are added in order."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self._hash = sha256()

    def add(self, frame: Frame, stored: bytes) -> None:
        span = Span(frame.position, len(frame.events), frame.previous_hash)
        if self.spans and frame.prior == frame.position - 1:
            before = self.spans.pop()
            span = Span(before.position, before.count + span.count, before.previous_hash)
        self.spans.append(span)
        self._hash.update(stored[:HASH_BYTES])

    @property
    def digest(self) -> bytes:
        return self._hash.digest()


def plan_pruning(log: EventLog, graph_id: str) -> PrunePlan:
    fingerprint, last_frame, time = Fingerprint(), 0, 0.0
    for frame, stored in log.stored_frames(graph_id):
        fingerprint.add(frame, stored)
        last_frame, time = frame.position, frame.time
    spans = tuple(
        span if log.hash_before(span.position) == span.previous_hash else _unlinked(span)
        for span in fingerprint.spans
    )
    return PrunePlan(graph_id, last_frame, time, spans, fingerprint.digest)


def tombstones(
    log: EventLog, command: Prune, busy: Container[str]
) -> Iterator[tuple[PrunePlan, GraphPruned]]:
    """One for each plan whose graph has not been used since it was read."""
    ends: set[int] = set()
    for plan in {plan.graph_id: plan for plan in command.plans}.values():
        graph_id = plan.graph_id
        if graph_id in busy or log.pruned_at(graph_id):
            continue
        if log.last_frame_position(graph_id) == plan.last_frame:
            spans = tuple(_unlinked(each) if each.position in ends else each for each in plan.spans)
            ends.update(span.position + span.count for span in spans)
            fields = spans, plan.digest, command.by, command.reason
            kept = tuple(Kept(*row) for row in plan.counts.items() if row[0].startswith(_KEPT))
            yield plan, GraphPruned3(*fields, kept) if kept else GraphPruned(*fields)


def remove_rows(log: EventLog, graph_ids: Iterable[str]) -> PruneOutcome:
    """Delete some of the rows that pruned graphs have left, in one commit."""
    environment = log.environment
    leftovers = tuple(graph_id for graph_id in graph_ids if log.pruned_at(graph_id))

    def write(txn: Txn) -> int:
        room = EVENTS_REMOVED_AT_ONCE
        for done, graph_id in enumerate(leftovers):
            room = _remove_graph(environment, txn, graph_key(graph_id), room)
            if room <= 0:
                return done
        return len(leftovers)

    with removal_lock(log.path, shared=False) as is_alone:
        done = environment.write(write) if is_alone and leftovers else 0
    return PruneOutcome((), leftovers[done:], not is_alone)


def possible_holds(frame: Frame) -> Iterator[bytes]:
    """The holds that the frame's claims may have taken, as far as that shows without a fold."""
    for event in frame.events:
        if type(event) is IntentClaimed:
            yield hold_key(event.session_id, "turn", event.turn_id)
            yield hold_key(event.session_id, "run", event.run_id)


def _remove_graph(environment: Environment, txn: Txn, prefix: bytes, room: int) -> int:
    """Oldest frame first, and its name last. The room that is left is above 0 if all went."""
    index = txn.cursor(environment.index)
    has_holds = txn.stat(environment.holds)["entries"] > 0
    while index.set_range(prefix + position_key(1)) and index.key().startswith(prefix):
        key = index.key()[GRAPH_KEY_BYTES:]
        index.delete()
        frame = unpack_frame(int.from_bytes(key), txn.pop(key, db=environment.frames) or b"")
        for position, event in enumerate(frame.events, frame.position):
            if payload_digest(event) is not None:
                txn.delete(position_key(position), db=environment.payloads)
        for hold in possible_holds(frame) if has_holds else ():
            txn.delete(hold, db=environment.holds)
        room -= len(frame.events)
        if room <= 0 and index.key().startswith(prefix):
            return room
    txn.delete(prefix + position_key(0), db=environment.index)
    return max(room, 1)


def _unlinked(span: Span) -> Span:
    """The frame before it is pruned too, so its hash would prove nothing that stays."""
    return Span(span.position, span.count, None)
