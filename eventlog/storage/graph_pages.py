"""Reading one graph's frames through the index."""

from collections.abc import Iterator

from ..errors import corrupt
from ..frames import Frame, unpack_frame
from .connection import INDEX, Txn
from .environment import Environment
from .erasure import pruned_at, pruned_error
from .index import GRAPH_KEY_BYTES, PAST_THE_END, graph_key, position_key
from .pages import Row, pages, row_before


def graph_pages(
    environment: Environment, graph_id: str, after: int
) -> Iterator[tuple[list[Frame], list[Row]]]:
    """Checked frames and their rows, from the one that holds `after` to the present end."""
    prefix, end = graph_key(graph_id), b""

    def rows_from(txn: Txn, start: bytes) -> Iterator[Row]:
        nonlocal end
        if at := pruned_at(environment, txn, prefix):
            stored = txn.get(position_key(at), b"", environment.frames)
            raise pruned_error(unpack_frame(at, stored))
        first = prefix + (start or position_key(1))
        if not start:
            end = row_before(environment, INDEX, txn, prefix + PAST_THE_END)[0]
            if after:
                next_one = prefix + position_key(after + 1)
                first = max(first, row_before(environment, INDEX, txn, next_one)[0])
        cursor, frame_at = txn.cursor(environment.index), txn.cursor(environment.frames).get
        for key in cursor.iternext(values=False) if cursor.set_range(first) else ():
            if key > end:
                break
            key = key[GRAPH_KEY_BYTES:]
            if (stored := frame_at(key)) is None:
                raise corrupt(int.from_bytes(key), "its frame is missing")
            yield key, stored

    follows = None if after else 0
    for page in pages(environment, rows_from):
        frames = [unpack_frame(int.from_bytes(key), stored) for key, stored in page]
        for frame in frames:
            if frame.prior != follows and follows is not None:
                raise corrupt(frame.position, "the frame before it is missing")
            if frame.graph_id != graph_id:
                raise corrupt(frame.position, "the index lists it under another graph")
            follows = frame.position + len(frame.events) - 1
        yield frames, page
