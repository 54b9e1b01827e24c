"""What a replica's objects are called and hold, and how they are read. It is pure.

A replica is a row of numbered objects, each put only if absent. Most hold one commit. Some hold a
snapshot: a list of parts, which stands for all objects up to a number.
"""

import re
import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import chain, pairwise
from typing import NamedTuple, Protocol, TypeVar

import msgspec

from ..errors import GraphError

# The number is the format of the log.
_MAGIC = b"graphfold 3\n"
_HEADER = struct.Struct(">Q16s16s16sdQQ32sQ")
_CHECKED_FROM = len(_MAGIC) + 32
# Only a fence has no body, so a listing shows which objects must stay.
FENCE_BYTES = _CHECKED_FROM + _HEADER.size
# What follows the number of a numbered object marks a put into a folder that never ended.
NAME = re.compile(r"(log|part)-(\d{20})(.*)")
# The first object of every replica.
PROBE = "probe"

T = TypeVar("T")


class Bucket(Protocol):
    """A failure raises GraphError. A `create` that fails may still take effect, at any time."""

    name: str

    def create(self, name: str, data: bytes, /) -> bool:
        """False if the name is taken, or if another request for it was under way."""
        ...

    def get(self, names: Sequence[str], /) -> Iterator[bytes | None]: ...

    def sizes(self) -> dict[str, int]: ...

    def delete(self, names: list[str], /) -> None: ...


class Header(NamedTuple):
    """An object's commit counts unless the next object's `after` leaves it out."""

    number: int
    log_id: bytes
    # The log's directory, and the one opening of it, that put the object.
    directory: bytes
    writer: bytes
    # For how many seconds others must wait. It is 0 in a writer's last object.
    lease: float
    # The log's position before the object, and its position and head with it.
    after: int
    position: int
    head: bytes
    # The number of the object that holds the latest snapshot, or 0 before the first.
    snapshot: int


class Rows(msgspec.Struct, array_like=True):
    """As the log's tables have them. Indexes are derived, and so are left out."""

    frames: list[tuple[bytes, bytes]] = []
    payloads: list[tuple[bytes, bytes]] = []
    receipts: list[tuple[bytes, bytes]] = []

    def past(self, position: int) -> "Rows":
        key = position.to_bytes(8)
        frames = [row for row in self.frames if row[0] > key]
        return Rows(frames, [row for row in self.payloads if row[0] > key], self.receipts)


class Part(msgspec.Struct, frozen=True, array_like=True):
    """The rows since the part before, up to a position. Its name ends in their digest."""

    name: str
    position: int
    size: int


class Snapshot(msgspec.Struct, frozen=True, array_like=True):
    """The log at `position`, where it stood with the object numbered `base`."""

    base: int = 0
    position: int = 0
    parts: tuple[Part, ...] = ()
    time: float = 0.0
    # What was erased or pruned up to this position is in no part.
    clean_until: int = 0
    copied_at: int = 0


class DamagedReplica(GraphError):
    def __init__(self, bucket: Bucket, problem: str) -> None:
        super().__init__(
            "replica_corrupt",
            f"the replica {bucket.name} is damaged: {problem}. Put its objects back, or go on "
            "with a new replica from a backup or, after `graphfold detach`, from the directory.",
        )
        self.problem = problem


def name_of(number: int) -> str:
    return f"log-{number:020}"


def part_name(base: int, data: bytes) -> str:
    return f"part-{base:020}-{sha256(data).hexdigest()}"


def seal(header: Header, body: Rows | Snapshot | None) -> bytes:
    checked = _HEADER.pack(*header) + (b"" if body is None else msgspec.msgpack.encode(body))
    return _MAGIC + sha256(checked).digest() + checked


def header_of(bucket: Bucket, number: int, data: bytes | None) -> Header:
    if data is None:
        raise DamagedReplica(bucket, f"{name_of(number)} is missing")
    if data[len(_MAGIC) : _CHECKED_FROM] == sha256(memoryview(data)[_CHECKED_FROM:]).digest():
        header = Header(*_HEADER.unpack_from(data, _CHECKED_FROM))
        if not data.startswith(_MAGIC):
            raise DamagedReplica(bucket, f"{name_of(number)} is altered, or of a later release")
        if header.number == number:
            return header
    raise DamagedReplica(bucket, f"{name_of(number)} is cut off or altered")


def get_one(bucket: Bucket, name: str) -> bytes | None:
    return next(bucket.get([name]))


def highest_number(sizes: dict[str, int]) -> int:
    found = filter(None, map(NAME.fullmatch, sizes))
    return max((int(each[2]) for each in found if each[1] == "log" and not each[3]), default=0)


def newest(bucket: Bucket) -> Header | None:
    """None if the replica is empty. An object that goes as it is read has a later one."""
    number, data = 0, None
    while data is None and (listed := highest_number(bucket.sizes())) > number:
        number, data = listed, get_one(bucket, name_of(listed))
    return header_of(bucket, number, data) if number else None


def read_snapshot(bucket: Bucket, last: Header) -> Snapshot:
    if not last.snapshot:
        return Snapshot()
    header, data = next(_read(bucket, last, [last.snapshot]))
    if header.snapshot != header.number:  # It was deleted, and an old writer's put came late.
        raise DamagedReplica(bucket, f"{name_of(header.number)} holds no snapshot")
    return _body(data, Snapshot)


def read_part(bucket: Bucket, part: Part) -> Rows:
    data = get_one(bucket, part.name)
    if data is None or not part.name.endswith(sha256(data).hexdigest()):
        problem = "missing" if data is None else "cut off or altered"
        raise DamagedReplica(bucket, f"{part.name} is {problem}")
    return msgspec.msgpack.decode(data, type=Rows)


def rows_since(
    bucket: Bucket, last: Header, snapshot: Snapshot, position: int
) -> Iterator[tuple[Rows, int]]:
    """All that a log at `position` lacks, up to the object `last`, and where each piece ends."""
    for part in snapshot.parts:
        if part.position > position:
            yield read_part(bucket, part).past(position), part.position
    numbers = range(snapshot.base + 1, last.number + 1)
    if position > snapshot.position:
        begun = bisect_right(
            numbers, position, key=lambda n: next(_read(bucket, last, [n]))[0].after
        )
        numbers = numbers[max(0, begun - 1) :]
    position = max(position, snapshot.position)
    end = [(last._replace(after=last.position), b"")]
    for (header, data), (following, _) in pairwise(chain(_read(bucket, last, numbers), end)):
        if header.after > position:
            raise DamagedReplica(bucket, f"{name_of(header.number)} does not follow the one before")
        if position < header.position == following.after:
            yield _body(data, Rows).past(position), header.position
            position = header.position


def _read(bucket: Bucket, last: Header, numbers: Sequence[int]) -> Iterator[tuple[Header, bytes]]:
    for number, data in zip(numbers, bucket.get(list(map(name_of, numbers))), strict=True):
        header = header_of(bucket, number, data)
        if header.log_id != last.log_id:
            raise DamagedReplica(bucket, f"{name_of(number)} belongs to another log")
        yield header, data or b""


def _body(data: bytes, kind: type[T]) -> T:
    return msgspec.msgpack.decode(memoryview(data)[FENCE_BYTES:], type=kind)
