"""Reading one graph's frames through the index, a page in each transaction."""

from collections.abc import Iterator

from ..errors import corrupt
from ..frames import Frame, unpack_frame
from .connection import Txn
from .environment import Environment
from .erasure import pruned_at, pruned_error
from .index import GRAPH_KEY_BYTES, graph_key, position_key

# One read transaction takes at most this much. A small page also stays in the processor's cache
# while all four folds go over it.
PAGE_ROWS = 256
PAGE_BYTES = 1 << 17
LAST_POSITION = b"\xff" * 8

# The position of each frame as a key, and its stored bytes.
_Rows = tuple[list[bytes], list[bytes]]


def graph_pages(
    environment: Environment, graph_id: str, after: int
) -> Iterator[tuple[list[Frame], list[bytes]]]:
    """Checked frames and their stored bytes, from the one that holds `after` to the present end."""
    prefix = graph_key(graph_id)
    start, end = prefix + position_key(1), prefix + LAST_POSITION
    follows = None if after else 0

    def read_page(txn: Txn) -> tuple[_Rows, bytes | None]:
        """With the graph's last key if there is more. Most graphs take one page."""
        if at := pruned_at(environment, txn, prefix):
            stored = txn.get(position_key(at), b"", environment.frames)
            raise pruned_error(unpack_frame(at, stored))
        first = start
        if follows is None:
            first = max(start, key_before(txn, environment, prefix + position_key(after + 1)))
        keys, page, size = list[bytes](), list[bytes](), 0
        cursor, frame_at = txn.cursor(environment.index), txn.cursor(environment.frames).get
        for key in cursor.iternext(values=False) if cursor.set_range(first) else ():
            if key > end:
                break
            if size > PAGE_BYTES or len(page) == PAGE_ROWS:
                return (keys, page), key_before(txn, environment, end + b"\0")
            key = key[GRAPH_KEY_BYTES:]
            stored = frame_at(key)
            if stored is None:
                raise corrupt(int.from_bytes(key), "its frame is missing")
            keys.append(key)
            page.append(stored)
            size += len(stored)
        return (keys, page), None

    while True:
        (keys, page), last = environment.read(read_page)
        frames = list(map(unpack_frame, map(int.from_bytes, keys), page))
        for frame in frames:
            if frame.prior != follows and follows is not None:
                raise corrupt(frame.position, "the frame before it is missing")
            if frame.graph_id != graph_id:
                raise corrupt(frame.position, "the index lists it under another graph")
            follows = frame.position + len(frame.events) - 1
        yield frames, page
        if last is None:
            return
        start, end = prefix + keys[-1] + b"\0", last


def key_before(txn: Txn, environment: Environment, key: bytes) -> bytes:
    """The index's last key before that one, or no bytes."""
    cursor = txn.cursor(environment.index)
    found = cursor.prev() if cursor.set_range(key) else cursor.last()
    return cursor.key() if found else b""
