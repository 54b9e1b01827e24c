"""Whether the pages past the end of a data file are all free.

LMDB never writes last pages that one transaction both took and freed, so a sound file may be short.
It has no call that lists free pages, and `lmdb.verify` reads the whole file and needs it at rest.
This reads only the table of free pages, and not through the map, where a lost page is a SIGBUS.
The layouts are those of LMDB 0.9's mdb.c.
"""

import struct
from collections.abc import Callable, Iterator
from pathlib import Path

_PAGE = struct.Struct("NHHHH")  # Its number, padding, flags, and the ends of its free space.
_NODE = struct.Struct("HHHH")  # Two halves of a size or a page's number, flags, the key's size.
_NUMBER = struct.Struct("N")
# LMDB's mark, the depth and the root of the table of free pages, the last page, and the commit.
_META = struct.Struct("IIPN" + "IHHNNNNN" * 2 + "NN")
_MARK, _DEPTH, _ROOT, _LAST_PAGE, _COMMIT = 0, 6, 11, -2, -1
_LMDB_MARK = 0xBEEFC0DE
_ON_PAGES_OF_ITS_OWN = 1

_Read = Callable[[int, int], bytes]


def lacks_used_pages(data_file: Path, page_size: int) -> bool:
    with data_file.open("rb", buffering=0) as file:

        def read(offset: int, size: int) -> bytes:
            if offset + size > present * page_size:
                raise EOFError
            file.seek(offset)
            return file.read(size)

        present = data_file.stat().st_size // page_size
        try:
            metas = (_META.unpack(read(n * page_size + _PAGE.size, _META.size)) for n in (0, 1))
            meta = max(metas, key=lambda each: each[_COMMIT])
            if meta[_MARK] != _LMDB_MARK:  # LMDB 1.0 opens its own files too, and they differ.
                return True
            absent = range(present, meta[_LAST_PAGE] + 1)
            free = _free_pages(read, page_size, meta[_ROOT], meta[_DEPTH], len(absent))
            return len({page for page in free if page in absent}) < len(absent)
        except (EOFError, struct.error, OverflowError):
            return True


def _free_pages(read: _Read, page_size: int, root: int, depth: int, most: int) -> Iterator[int]:
    """The highest pages of each row, which come first in it."""
    level = {root} if depth else set[int]()
    for _ in range(depth - 1):
        nodes = (node for page in level for node in _nodes(read(page * page_size, page_size)))
        level = {low | high << 32 for low, high, _ in nodes}
    for page in level:
        for size, flags, value in _nodes(read(page * page_size, page_size)):
            if flags & _ON_PAGES_OF_ITS_OWN:
                value = read(_NUMBER.unpack_from(value)[0] * page_size + _PAGE.size, size)
            (count,) = _NUMBER.unpack_from(value)
            yield from struct.unpack_from(f"{min(count, most)}N", value, _NUMBER.size)


def _nodes(page: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Each one's first 32 bits, its flags, and the rest of the page after its key."""
    for (offset,) in struct.iter_unpack("H", page[_PAGE.size : _PAGE.unpack_from(page)[3]]):
        low, high, flags, key_size = _NODE.unpack_from(page, offset)
        yield low | high << 16, flags, page[offset + _NODE.size + key_size :]
