"""Long reads, a page in each transaction. One that lingered would stop LMDB from reusing space."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from .connection import Txn
from .environment import Environment

# A small page also stays in the processor's cache while all four folds go over it.
PAGE_ROWS = 256
PAGE_BYTES = 1 << 17

Row = tuple[bytes, bytes]
# A row, with whatever else was read for it.
R = TypeVar("R", bound=tuple[bytes, bytes, *tuple[object, ...]])


def pages(
    environment: Environment, rows_from: Callable[[Txn, bytes], Iterable[R]], start: bytes = b""
) -> Iterator[list[R]]:
    """`rows_from` gives rows in the order of their keys, from that key on."""

    def read_page(txn: Txn) -> tuple[list[R], bool]:
        page, size = list[R](), 0
        for row in rows_from(txn, start):
            page.append(row)
            size += len(row[1])
            if size > PAGE_BYTES or len(page) == PAGE_ROWS:
                return page, True
        return page, False

    is_full = True
    while is_full:
        page, is_full = environment.read(read_page)
        if page:
            yield page
            start = page[-1][0] + b"\0"


def table_pages(environment: Environment, name: bytes, start: bytes = b"") -> Iterator[list[Row]]:
    def rows_from(txn: Txn, start: bytes) -> Iterable[Row]:
        table = environment.table(txn, name)
        return () if table is None or not (rows := txn.cursor(table)).set_range(start) else rows

    return pages(environment, rows_from, start)


def row_before(environment: Environment, name: bytes, txn: Txn, key: bytes) -> Row:
    """The table's last row before that key, or two empty strings."""
    cursor = txn.cursor(environment.table(txn, name))
    found = cursor.prev() if cursor.set_range(key) else cursor.last()
    return cursor.item() if found else (b"", b"")
