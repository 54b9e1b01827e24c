"""The tables as they are stored, unchecked, for those who check them."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Literal

import msgspec

from ..errors import CorruptLog, GraphError
from .connection import INDEX_KEY, Txn
from .index import INDEX_VERSION
from .locks import DATA_FILE, file_id, removal_lock
from .reader import EventLog

Table = Literal["frames", "payloads", "index", "holds"]

_PAGE_ROWS = 256
_PAGE_BYTES = 1 << 20


class Census(msgspec.Struct, frozen=True):
    """The tables at one instant. This fixes the end of an audit, during which no row is deleted.

    `rows` has no "index" or "holds" if those are missing or of another version.
    """

    last_frame_key: bytes | None
    rows: dict[Table, int]


@contextmanager
def scanning(log: EventLog) -> Generator[None]:
    """For a read of the whole log, in many transactions: no prune deletes rows meanwhile."""
    data_id = file_id(log.path / DATA_FILE)
    try:
        with removal_lock(log.path, shared=True):
            yield
    except CorruptLog:
        # The lock is on the file that a compaction replaces.
        if file_id(log.path / DATA_FILE) == data_id:
            raise
        raise GraphError(
            "log_busy", f"the log at {log.path} was compacted while it was read. Try again."
        ) from None


def take_census(log: EventLog) -> Census:
    environment = log.environment

    def read(txn: Txn) -> Census:
        tables: list[Table] = ["frames", "payloads"]
        version = txn.get(INDEX_KEY, db=environment.meta)
        if environment.has_index and version == b"%d" % INDEX_VERSION:
            tables.extend(("index", "holds"))
        cursor = txn.cursor(environment.frames)
        return Census(
            cursor.key() if cursor.last() else None,
            {table: txn.stat(getattr(environment, table))["entries"] for table in tables},
        )

    return environment.read(read)


def stored_rows(log: EventLog, table: Table) -> Iterator[tuple[bytes, bytes]]:
    """Every row in key order, read in short transactions."""
    environment = log.environment
    start = b""

    def read_page(txn: Txn) -> list[tuple[bytes, bytes]]:
        page: list[tuple[bytes, bytes]] = []
        size = 0
        cursor = txn.cursor(getattr(environment, table))
        if cursor.set_range(start):
            for key, value in cursor:
                page.append((key, value))
                size += len(value)
                if len(page) == _PAGE_ROWS or size > _PAGE_BYTES:
                    break
        return page

    while page := environment.read(read_page):
        yield from page
        start = page[-1][0] + b"\0"


def stored_value(log: EventLog, table: Table, key: bytes) -> bytes | None:
    environment = log.environment
    return environment.read(lambda txn: txn.get(key, db=getattr(environment, table)))
