"""The keys of the lookups table.

The table counts keys. Each graph adds counts that follow from its own events, and a key whose count
is 0 has no row. So graphs can be counted in any order, and a pruned one subtracted. A key is a
prefix, which is a kind and a digest, and then positions or a name. It holds no content.
"""

import struct
import time
from collections.abc import Iterable, Mapping
from functools import lru_cache
from hashlib import sha256
from itertools import combinations

import msgspec

Counts = dict[bytes, int]

PREFIX_BYTES = 17
# An amount is counted in whole parts of a unit, so that sums do not depend on their order.
PARTS_PER_UNIT = 10**12
MAX_BUDGET_LABELS = 2
_LABEL_NAME_BYTES = 8

# The kinds, with what follows the prefix.
FOUND = b"f"  # A term of a search: the graph's first position.
GRAPH = b"g"  # A graph's first position, those of its labels and its `run_started`, and its state.
TOTAL = b"t"  # A state or a reason to wait: nothing.
DUE = b"d"  # The second from which work could run, and the graph's first position.
RUN = b"r"  # A run's id: the position of each `run_started`.
MESSAGE = b"m"  # A queue: a message's place in it, and its position.
BACKLOG = b"n"  # A queue: nothing.
POST_KEY = b"k"  # A queue and a key: nothing.
RECEIVER = b"w"  # A queue: the position of the wait.
USAGE = b"u"  # Labels: a period, and an amount's name.
BUDGET = b"b"  # Labels: the position of their `shared_budget_set`.


@lru_cache(maxsize=1024)
def prefix(kind: bytes, *parts: object) -> bytes:
    return kind + sha256(msgspec.msgpack.encode(parts)).digest()[: PREFIX_BYTES - 1]


def key_of(start: bytes, *numbers: int) -> bytes:
    return start + struct.pack(f">{len(numbers)}Q", *numbers)


def numbers_of(key: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f">{(len(key) - PREFIX_BYTES) // 8}Q", key, PREFIX_BYTES)


def period_of(per: str | None, seconds: float) -> str:
    """The day or the month of that time in UTC, or with None all time."""
    return (
        ""
        if per is None
        else time.strftime("%F" if per == "day" else "%Y-%m", time.gmtime(seconds))
    )


def usage_key(labels: tuple[bytes, ...], period: str, name: str) -> bytes:
    """LMDB's keys end at 511 bytes, so amounts whose names differ only past that are summed."""
    return prefix(USAGE, labels, period) + name.encode()[:480]


def label_digest(name: str, value: str | None = None) -> bytes:
    """Without a value, the part that all values of that name share."""
    of_name = sha256(name.encode()).digest()[:_LABEL_NAME_BYTES]
    return of_name if value is None else of_name + sha256(value.encode()).digest()[:16]


def label_digests(labels: Mapping[str, str]) -> tuple[bytes, ...]:
    return tuple(sorted(label_digest(*each) for each in labels.items()))


def label_sets(digests: tuple[bytes, ...]) -> list[tuple[bytes, ...]]:
    """Those that a budget over a graph with these labels can have."""
    sizes = range(1, MAX_BUDGET_LABELS + 1)
    return [each for size in sizes for each in combinations(digests, size)]


def add_counts(total: Counts, counts: Iterable[tuple[bytes, int]], sign: int = 1) -> None:
    for key, count in counts:
        if now := total.get(key, 0) + sign * count:
            total[key] = now
        else:
            total.pop(key, None)


def checksum(counts: Iterable[tuple[bytes, int]]) -> int:
    """That of a sum of counts is the sum of theirs."""
    return sum(int.from_bytes(sha256(key).digest()[:16]) * count for key, count in counts)
