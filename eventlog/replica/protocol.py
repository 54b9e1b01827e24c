"""Becoming a replica's one writer, and being it. It is pure: the store and the time are passed in.

A writer tries a number only once the number before was its own. A successor takes the next one
with a fence, which is never deleted, so no put of the old writer gets past it. The lease only keeps
machines from taking the log from each other: nothing that is acknowledged depends on a clock.
"""

import contextlib
from collections.abc import Callable

import msgspec

from ..errors import GraphError
from .objects import (
    FENCE_BYTES,
    NAME,
    PROBE,
    Bucket,
    DamagedReplica,
    Header,
    Part,
    Rows,
    Snapshot,
    get_one,
    header_of,
    highest_number,
    name_of,
    newest,
    part_name,
    read_part,
    read_snapshot,
    seal,
)

PART_BYTES = 4 << 20
_LOOKS_PER_LEASE = 10


class Leased(GraphError):
    def __init__(self, bucket: Bucket) -> None:
        super().__init__(
            "log_locked",
            f"a writer in another directory has the replica {bucket.name}. Close that one "
            "first. To read only, make a copy with `graphfold restore`.",
        )


class Fenced(GraphError):
    def __init__(self, bucket: Bucket) -> None:
        super().__init__(
            "log_fenced",
            f"another writer has taken over the replica {bucket.name}, so this one writes no "
            "more. All that it acknowledged is there. Close this system.",
        )


def refuse_overwriting(bucket: Bucket) -> None:
    if bucket.create(PROBE, b"") and bucket.create(PROBE, b""):
        raise GraphError(
            "replica_unavailable",
            f"the store of the replica {bucket.name} ignores put-if-absent, so it could not keep "
            "a second writer out. Use a store that has conditional writes.",
        )


def take_over(
    bucket: Bucket,
    own: Header,
    check: Callable[[Header | None], None],
    sleep: Callable[[float], None],
) -> Header:
    """Returns the new writer's first object. `check` may refuse the replica, by its last one.

    `own` describes the writer and its log, whose tip counts only for a replica that has none yet.
    """
    for _ in range(2):  # The last put of a dead writer may land late.
        check(last := newest(bucket))
        # Whoever has a directory's lock knows that its last writer has ended.
        if last and last.directory != own.directory and _is_renewed(bucket, last, sleep):
            continue
        first = own._replace(number=last.number + 1, log_id=last.log_id) if last else own
        if last and last.snapshot:
            first = first._replace(
                after=last.position, position=last.position, head=last.head, snapshot=last.snapshot
            )
        # A writer that has said goodbye needs no fence.
        data = seal(first, None if last and last.lease else Rows())
        # The number may be free only because it was deleted while this process stood still.
        is_taken = _create(bucket, name_of(first.number), data) == data
        if is_taken and highest_number(bucket.sizes()) == first.number:
            return first
    raise Leased(bucket)


class Tenure:
    """One writer's time with a replica. `last` is its last object, without any commit that failed.

    One thread at a time may call it, and another `sweep`.
    """

    def __init__(self, bucket: Bucket, first: Header, clock: Callable[[], float]) -> None:
        self.bucket = bucket
        self.last = first
        self.snapshot = read_snapshot(bucket, first)
        self.renewed_at = clock()
        self._clock = clock
        self._is_in_doubt = False

    def append(self, rows: Rows, position: int, head: bytes, commit: Callable[[], None]) -> None:
        """Put, and then commit locally. If either fails, the next object leaves these rows out."""
        self._settle()
        header = self._put(rows, self._next()._replace(position=position, head=head))
        commit()
        self.last = header
        if self._clock() - self.renewed_at >= header.lease:
            # It stood still for so long that a successor may be running the same work.
            try:
                self.renew()
            except Fenced:
                raise
            except GraphError:
                pass

    def renew(self, lease: float | None = None) -> None:
        self._settle()
        self._put(Rows(), self._next()._replace(lease=self.last.lease if lease is None else lease))

    def commit_snapshot(self, snapshot: Snapshot) -> None:
        self._settle()
        self.last = self._put(snapshot, self._next()._replace(snapshot=self.last.number + 1))
        self.snapshot = snapshot

    def sweep(self) -> None:
        """Delete what the snapshot stands for, and raise if something that is needed has gone.

        No later snapshot can need any of that, so a writer that was fenced meanwhile does no harm.
        """
        snapshot, last, sizes = self.snapshot, self.last, self.bucket.sizes()
        needed = {part.name for part in snapshot.parts}
        needed.update(map(name_of, range(snapshot.base + 1, last.number + 1)))
        old = [
            found[0]
            for found in filter(None, map(NAME.fullmatch, sizes.keys() - needed))
            if int(found[2]) <= snapshot.base and (found[3] or sizes[found[0]] != FENCE_BYTES)
        ]
        if old:
            self.bucket.delete(sorted(old))
        if missing := needed - sizes.keys():
            raise DamagedReplica(self.bucket, f"{min(missing)} is missing")

    def _next(self) -> Header:
        return self.last._replace(number=self.last.number + 1, after=self.last.position)

    def _settle(self) -> None:
        """Use up the number of a put that failed, with an object that promises nothing.

        That put may have landed, and a successor may since have deleted it.
        """
        if self._is_in_doubt:
            self._put(Rows(), self._next())

    def _put(self, body: Rows | Snapshot, header: Header) -> Header:
        began, data, self._is_in_doubt = self._clock(), seal(header, body), True
        found = _create(self.bucket, name_of(header.number), data)
        if (
            found is not data
            and header_of(self.bucket, header.number, found).writer != header.writer
        ):
            raise Fenced(self.bucket)
        self.last = self.last._replace(number=header.number)
        self.renewed_at, self._is_in_doubt = began, False
        return header


class SnapshotDraft:
    """Adds parts to a snapshot. No other writer's is disturbed until one is committed."""

    def __init__(self, bucket: Bucket, earlier: Snapshot, base: int) -> None:
        self._bucket, self._base, self._parts = bucket, base, list(earlier.parts)
        self._rows, self._size = Rows(), 0

    def add(self, rows: Rows, position: int) -> None:
        """Whole frames, up to that position."""
        if not self._size and self._parts and self._parts[-1].size < PART_BYTES:
            small = self._parts.pop()
            self._rows, self._size = read_part(self._bucket, small), small.size
        for ours, added in zip(*map(msgspec.structs.astuple, (self._rows, rows)), strict=True):
            ours += added
            self._size += sum(len(key) + len(value) for key, value in added)
        self._position = position
        if self._size >= PART_BYTES:
            self.finish()

    def finish(self) -> tuple[Part, ...]:
        if self._size:
            data = msgspec.msgpack.encode(self._rows)
            self._parts.append(Part(part_name(self._base, data), self._position, len(data)))
            if _create(self._bucket, self._parts[-1].name, data) != data:
                raise DamagedReplica(self._bucket, f"{self._parts[-1].name} is altered")
            self._rows, self._size = Rows(), 0
        return tuple(self._parts)


def _is_renewed(bucket: Bucket, last: Header, sleep: Callable[[float], None]) -> bool:
    for _ in range(_LOOKS_PER_LEASE if last.lease else 0):
        sleep(last.lease / _LOOKS_PER_LEASE)
        if get_one(bucket, name_of(last.number + 1)) is not None:
            return True
    return False


def _create(bucket: Bucket, name: str, data: bytes) -> bytes:
    """What the name holds afterwards. A lost reply, or a refusal of our own retry, is read back."""
    try:
        if bucket.create(name, data):
            return data
        raise GraphError("replica_unavailable", f"two puts met in the replica {bucket.name}.")
    except GraphError:
        with contextlib.suppress(GraphError):
            if (found := get_one(bucket, name)) is not None:
                return found
        raise
