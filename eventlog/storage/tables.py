"""The tables as they are stored, unchecked, for those who check them."""

from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Literal, TypeVar

import msgspec

from ..errors import CorruptLog, GraphError, Pruned
from ..lookups import checksum
from .connection import INDEX_KEY, LOOKUPS, Txn
from .index import INDEX_VERSION, graph_key, position_key
from .locks import DATA_FILE, file_id, removal_lock
from .pages import pages, table_pages
from .reader import EventLog

Table = Literal["frames", "payloads", "index", "holds"]

_SCAN_TRIES = 5

T = TypeVar("T")


class CompactedMeanwhile(GraphError):
    """A compaction left out rows of a pruned graph that a read of the whole log counted on."""


class Census(msgspec.Struct, frozen=True):
    """The tables at one instant. This fixes the end of an audit, during which no row is deleted.

    `rows` has no "index" or "holds" if those are missing or of another version.
    """

    last_frame_key: bytes | None
    rows: dict[Table, int]
    # The checksum of the lookups table, if the log has one.
    lookups: int | None = None


@contextmanager
def scanning(log: EventLog) -> Generator[None]:
    """For a read of the whole log, in many transactions: no prune deletes rows meanwhile."""
    data_id = file_id(log.path / DATA_FILE)
    try:
        with removal_lock(log.path, shared=True):
            yield
    except (CorruptLog, Pruned):
        # The lock is on the file that a compaction replaces.
        if file_id(log.path / DATA_FILE) == data_id:
            raise
        raise CompactedMeanwhile(
            "log_busy", f"the log at {log.path} was compacted while it was read. Try again."
        ) from None


def despite_compactions(scan: Callable[[], T]) -> T:
    """For a read of the whole log that can start over."""
    for _ in range(_SCAN_TRIES - 1):
        with suppress(CompactedMeanwhile):
            return scan()
    return scan()


def take_census(log: EventLog) -> Census:
    environment, has_lookups = log.environment, log.has_lookups()

    def read(txn: Txn) -> Census:
        table = environment.table(txn, LOOKUPS)
        counted = () if table is None or not has_lookups else txn.cursor(table)
        tables: list[Table] = ["frames", "payloads"]
        version = txn.get(INDEX_KEY, db=environment.meta)
        if environment.has_index and version == b"%d" % INDEX_VERSION:
            tables.extend(("index", "holds"))
        cursor = txn.cursor(environment.frames)
        return Census(
            cursor.key() if cursor.last() else None,
            {table: txn.stat(getattr(environment, table))["entries"] for table in tables},
            checksum((key, int(n) if n.isdigit() else -1) for key, n in counted)
            if has_lookups
            else None,
        )

    return environment.read(read)


def stored_rows(log: EventLog, table: Table) -> Iterator[tuple[bytes, bytes]]:
    """Every row in key order, read in short transactions."""
    return chain.from_iterable(table_pages(log.environment, table.encode()))


def indexed_frames(
    log: EventLog, graph_id: str, starts: Sequence[int]
) -> Iterator[tuple[bytes, bytes, bytes | None]]:
    """The rows of the frames at those positions, each with the value of its row in the index."""
    environment, prefix = log.environment, graph_key(graph_id)

    def rows_from(txn: Txn, start: bytes) -> Iterator[tuple[bytes, bytes, bytes | None]]:
        for at in range(bisect_right(starts, int.from_bytes(start[:8])), len(starts)):
            key = position_key(starts[at])
            row = txn.get(prefix + key, None, environment.index) if environment.has_index else None
            yield key, txn.get(key, b"", environment.frames), row

    return chain.from_iterable(pages(environment, rows_from))


def stored_value(log: EventLog, table: Table, key: bytes) -> bytes | None:
    return log.value(table.encode(), key)
