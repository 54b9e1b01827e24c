"""What the two events that remove something do to the tables, in the commit that holds them."""

from ..errors import Pruned, Removal, corrupt
from ..events import ContentErased, GraphPruned, GraphPruned3
from ..frames import Frame
from .connection import PRUNED, Txn
from .environment import Environment
from .index import graph_key, position_key

NO_PRUNE_LOGGED = "a graph counts as pruned there, and no prune is logged"

_REMOVALS = frozenset({ContentErased, GraphPruned, GraphPruned3})
_REMOVAL_TAGS = [str(kind.__struct_config__.tag).encode() for kind in _REMOVALS]
# No JSON text starts like this.
_MARK = b"\0erased"
_MARK_BYTES = len(_MARK) + 8


def erasure_mark(erased_at: int) -> bytes:
    """What stands in an erased payload's row: the position of the event that erased it."""
    return _MARK + position_key(erased_at)


def erased_at(stored: bytes) -> int | None:
    if len(stored) != _MARK_BYTES or not stored.startswith(_MARK):
        return None
    return int.from_bytes(stored[len(_MARK) :])


def tombstone_of(frame: Frame) -> GraphPruned | None:
    """The event that stands for a pruned graph, if this is its frame."""
    event = frame.events[0]
    return event if isinstance(event, GraphPruned) and len(frame.events) == 1 else None


def removal_of(tombstone: Frame) -> Removal:
    event = tombstone_of(tombstone)
    if event is None:
        raise corrupt(tombstone.position, NO_PRUNE_LOGGED)
    return Removal(tombstone.position, tombstone.time, event.by, event.reason)


def pruned_error(tombstone: Frame) -> Pruned:
    return Pruned(tombstone.graph_id, removal_of(tombstone))


def pruned_at(environment: Environment, txn: Txn, key: bytes) -> int:
    """The position of the tombstone of the graph with that key, or 0."""
    table = environment.table(txn, PRUNED)
    return 0 if table is None else int.from_bytes(txn.get(key, b"", table))


def may_remove_something(stored: bytes) -> bool:
    """Of a stored frame, which spares decoding most of them."""
    return any(tag in stored for tag in _REMOVAL_TAGS)


def removes_something(frame: Frame) -> bool:
    return not _REMOVALS.isdisjoint(map(type, frame.events))


def carry_out(environment: Environment, txn: Txn, frame: Frame) -> bool:
    """Erase the payloads that the frame lists, or enter its graph as pruned.

    False if the file never had what it removes, as in a copy that was made afterwards.
    """
    had_it = False
    for position, event in enumerate(frame.events, frame.position):
        if type(event) is ContentErased:
            cursor, mark = txn.cursor(environment.payloads), erasure_mark(position)
            for key in map(position_key, event.positions):
                if cursor.set_key(key) and cursor.value() != mark:
                    cursor.put(key, mark)
                    had_it = True
        elif isinstance(event, GraphPruned):
            table = environment.writable_table(txn, PRUNED)
            txn.put(graph_key(frame.graph_id), position_key(position), db=table)
            starts = (position_key(span.position) for span in event.spans[:1])
            had_it = any(txn.get(key, db=environment.frames) for key in starts)
    return had_it
