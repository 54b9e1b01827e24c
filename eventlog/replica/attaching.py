"""Joining a log's writer to its replica, and parting them."""

import os
import time
from hashlib import sha256

import msgspec

from ..errors import GraphError
from ..limits import Duration, check_seconds, invalid
from ..storage.batch import BulkWriter
from ..storage.connection import FORMAT_KEY, FORMATS, META, noted
from ..storage.reader import EventLog
from ..storage.writer import LogWriter
from ..transfer.backup import IndexSegments
from .buckets import open_bucket
from .objects import Bucket, DamagedReplica, Header
from .protocol import Tenure, refuse_overwriting, take_over
from .restoring import go_on_in_place, mismatch, replace_from
from .shipping import Shipper

_NOTE_KEY = b"replica"
# After a crash, another machine can do nothing but wait this long.
_LONGEST_LEASE = 3600


class Replica(msgspec.Struct, frozen=True):
    """Where a log is replicated. Without a `url`, other processes cannot find the store."""

    bucket: Bucket
    url: str | None
    lease: float


class _Note(msgspec.Struct, frozen=True, array_like=True):
    """In the `meta` table of a replicated log."""

    log_id: bytes
    # With its inode, this tells the directory from its copies and from those of other machines.
    token: bytes
    url: str | None
    lease: float


def replica_at(target: object, lease: Duration) -> Replica:
    if not 0 < (seconds := check_seconds(lease, "replica_lease")) <= _LONGEST_LEASE:
        raise invalid("replica_lease", lease, "more than 0 seconds, and at most an hour")
    bucket = open_bucket(target)
    return Replica(bucket, bucket.name if "://" in bucket.name else None, seconds)


def noted_replica(log: EventLog) -> Replica | None:
    """For a client or a command: the one that the log's last host had."""
    note = _note_of(log)
    return replica_at(note.url, note.lease) if note and note.url else None


def attach(writer: LogWriter, replica: Replica | None, index_segments: IndexSegments) -> LogWriter:
    """The writer to go on with. Closing its log hands the lease back. Its index must be current."""
    log, known = writer.log, _note_of(writer.log)
    if replica is None:
        if known is not None:
            how = f"replica={known.url!r}" if known.url else "its store as replica="
            raise GraphError(
                "replica_required",
                f"the log at {log.path} has a replica, which no write may bypass. Open it as a "
                f"System with {how}, or drop the replica with `graphfold detach`.",
            )
        return writer
    bucket, token = replica.bucket, known.token if known else os.urandom(16)

    def check(last: Header | None) -> None:
        if known and (last is None or last.log_id != known.log_id):
            raise mismatch(bucket, log, f"it is {'that of another log' if last else 'empty'}")
        if last and not last.snapshot and last.position > writer.position:
            raise DamagedReplica(bucket, "its first writer ended before it had copied the log")

    refuse_overwriting(bucket)
    directory = sha256(b"%b%d" % (token, log.path.stat().st_ino)).digest()[:16]
    tip = writer.position, writer.position, writer.head
    own = Header(1, os.urandom(16), directory, os.urandom(16), replica.lease, *tip, snapshot=0)
    first = take_over(bucket, own, check, time.sleep)
    tenure = Tenure(bucket, first, time.monotonic)
    shipper = Shipper(log, tenure)
    log.held.callback(shipper.close)

    note = _Note(first.log_id, token, replica.url, replica.lease)
    rows = [(_NOTE_KEY, msgspec.msgpack.encode(note)), *noted(FORMAT_KEY, FORMATS[-1])]
    source = bucket, first, tenure.snapshot, log, index_segments
    if is_replaced := bool(first.snapshot and not (known and go_on_in_place(*source))):
        replace_from(*source, rows, is_its_replica=known is not None)
    elif note != known:
        meta = BulkWriter(log.environment)
        meta.add(META, rows)
        meta.flush()
    shipper.begin(was_read=is_replaced)
    return LogWriter(log, shipper)


def detach(log: EventLog) -> bool:
    """Whether the log had a replica. That stays as it is, and is not asked."""
    environment = log.environment
    return environment.write(lambda txn: txn.delete(_NOTE_KEY, db=environment.meta))


def _note_of(log: EventLog) -> _Note | None:
    stored = log.value(META, _NOTE_KEY)
    return None if stored is None else msgspec.msgpack.decode(stored, type=_Note)
