"""Keys and values of the derived tables. All of it can be rebuilt from the frames."""

from functools import lru_cache

import msgspec

from ..payloads import digest

INDEX_VERSION = 1
GRAPH_KEY_BYTES = 16
# Sorts after the key of every position.
PAST_THE_END = b"\xff" * 8

# A summary is a graph's state after one of its frames, as a set of bits. A row is as long as its
# highest bit needs, so there is room for more.
CLOSED = 1 << 8
UNFINISHED = 1 << 9  # It has work that may yet run.
OPEN_WAKE = 1 << 10
WAKE_DUE = 1 << 11  # A supervisor, if there is one, is owed a turn.
EXTENDED = 1 << 12  # The bits above this one are known. Release 1's rows lack them.
FAILED_WORK = 1 << 13
NEEDS_DRIVE = 1 << 14  # Some of its work waits for neither a person nor a time.
KEEPS_MORE = 1 << 15  # It holds a message or a budget, which other graphs may need.
WAITING = {
    "input_not_committed": 1 << 0,
    "upstream_failed": 1 << 1,
    "activation_limit": 1 << 2,
    "graph_closed": 1 << 3,
    "operator_provision_unavailable": 1 << 4,
    "approval_required": 1 << 5,
    "replay_confirm_required": 1 << 6,
    "answer_required": 1 << 16,
    "not_due": 1 << 17,
    "children_running": 1 << 18,
    "budget_exhausted": 1 << 19,
    "path_changed": 1 << 20,
    "message_awaited": 1 << 21,
}
DEFERRED_REASONS = tuple(WAITING)
_DUE_SHIFT = 64


def with_due(summary: int, due: float) -> int:
    """Add the time of the graph's next deadline, rounded down to a millisecond."""
    return summary | max(int(due * 1000), 1) << _DUE_SHIFT


def due_of(summary: int) -> float | None:
    return (summary >> _DUE_SHIFT) / 1000 or None


def position_key(position: int) -> bytes:
    return position.to_bytes(8)


@lru_cache(maxsize=128)
def graph_key(graph_id: str) -> bytes:
    """A digest, since an id can exceed LMDB's 511-byte key."""
    return digest(graph_id.encode())[:GRAPH_KEY_BYTES]


def frame_rows(graph_id: str, position: int, prior: int, summary: int) -> list[tuple[bytes, bytes]]:
    """The index rows of one frame. A graph's first frame adds its name, under position 0."""
    prefix = graph_key(graph_id)
    row = (prefix + position_key(position), summary.to_bytes(max(2, -(-summary.bit_length() // 8))))
    return [row] if prior else [(prefix + position_key(0), graph_id.encode()), row]


def hold_key(session_id: str, kind: str, identity: str) -> bytes:
    """Marks a turn or run id as taken within an operator session."""
    return digest(msgspec.msgpack.encode((session_id, kind, identity)))
