"""From a replica into a log: a copy of it, or what a directory lacks."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from ..errors import CorruptLog, GraphError
from ..events import RuntimeEvent
from ..frames import GENESIS, HASH_BYTES, Frame, unpack_frame
from ..lookups import Counts, add_counts
from ..storage.batch import BulkWriter
from ..storage.connection import CLEAN_KEY, COPIED_KEY, FRAMES, META, PAYLOADS, RECEIPTS, noted
from ..storage.erasure import may_remove_something, removes_something
from ..storage.gaps import Gaps
from ..storage.locks import DATA_FILE
from ..storage.pages import Row
from ..storage.reader import EventLog
from ..storage.writer import LogWriter, Segment
from ..transfer.backup import IndexSegments, new_log
from ..transfer.compacting import draft_of
from ..transfer.copying import Chain, OnProgress, Tip, no_progress
from .objects import Bucket, DamagedReplica, Header, Snapshot, newest, read_snapshot, rows_since


def restore(
    bucket: Bucket, destination: Path, index_segments: IndexSegments, on_progress: OnProgress
) -> Tip:
    """A copy, as `backup` makes one. It only reads the replica."""
    last = newest(bucket)
    if last is None or not last.snapshot:
        raise GraphError("log_not_found", f"the replica {bucket.name} holds no log. Check its URL.")
    with new_log(destination, index_segments) as (log, rows):
        last = _load(bucket, last, log, rows, on_progress)
    return Tip(last.position, last.head.hex())


def is_partial(frame: Frame) -> bool:
    """Such a frame is committed locally at once, and goes to the replica with the next object."""
    return all(type(event) is RuntimeEvent and event.facet == "partial" for event in frame.events)


def mismatch(bucket: Bucket, log: EventLog, problem: str) -> GraphError:
    return GraphError(
        "replica_mismatch",
        f"the log at {log.path} and the replica {bucket.name} do not belong together: {problem}. "
        "Open the replica in an empty directory, or give this log an empty replica, after "
        "`graphfold detach` if it had one.",
    )


def go_on_in_place(
    bucket: Bucket, last: Header, snapshot: Snapshot, log: EventLog, index_segments: IndexSegments
) -> bool:
    """For a directory of this replica: add its last commits as one, if that is all it takes."""
    position, head = log.tip()
    if last.position <= position:
        is_within = log.hash_before(last.position + 1) == last.head
        return is_within and _acknowledged(log)[0] <= last.position
    if position < snapshot.position:
        return False
    pieces = [rows for rows, _ in rows_since(bucket, last, snapshot, position)]
    stored = {int.from_bytes(key): value for rows in pieces for key, value in rows.frames}
    frames = {start: unpack_frame(start, value) for start, value in stored.items()}
    links = [head, *(value[:HASH_BYTES] for value in stored.values())]
    if links != [*(frame.previous_hash for frame in frames.values()), last.head]:
        return False
    if any(map(removes_something, frames.values())):
        return False
    graph_ids = {frame.graph_id for frame in frames.values()}
    payloads = dict(row for rows in pieces for row in rows.payloads)
    segments, counts = list[Segment](), Counts()
    for each in index_segments(_SomeGraphs(log, graph_ids, {}, {})):
        add_counts(counts, (each.counts or {}).items(), -1)
    for each in index_segments(_SomeGraphs(log, graph_ids, stored, payloads)):
        add_counts(counts, (each.counts or {}).items())
        if each.counts is None and each.position in frames:
            each.events = list(frames[each.position].events)
            segments.append(each)
    segments.sort(key=lambda each: each.position)
    segments[0].payloads = [(int.from_bytes(key), data) for key, data in payloads.items()]
    segments[0].counts = counts
    LogWriter(log).append(segments, [row for rows in pieces for row in rows.receipts])
    return True


def replace_from(
    bucket: Bucket,
    last: Header,
    snapshot: Snapshot,
    log: EventLog,
    index_segments: IndexSegments,
    note: list[Row],
    is_its_replica: bool,
) -> None:
    """Build the log aside, and put it in the place of one whose history it continues."""
    with draft_of(log) as draft:
        rows = BulkWriter(draft.environment)
        _load(bucket, last, draft, rows, no_progress)
        position, head = _acknowledged(log)
        if is_its_replica and position > last.position:
            problem = f"it ends at position {last.position}, and the directory at {position}"
            raise DamagedReplica(bucket, problem)
        if draft.hash_before(position + 1) != head and not (
            is_its_replica and Gaps(draft.tombstones()).at(position)
        ):
            raise mismatch(bucket, log, f"their histories differ at or before position {position}")
        LogWriter(draft).rebuild_index(index_segments(draft))
        # The erasures since are then owed, in the file and in the replica.
        rows.add(META, noted(CLEAN_KEY, snapshot.clean_until))
        rows.add(META, noted(COPIED_KEY, snapshot.copied_at) + note)
        rows.flush()
        rows.add(META, note)  # A reader may be shown the commit before the last.
        rows.flush()
        draft.close()
        log.environment.replace_data_file(draft.path / DATA_FILE)


class _SomeGraphs(EventLog):
    """Only those graphs of a log, with more rows. A rebuild says what their indexes hold."""

    def __init__(
        self, log: EventLog, ids: set[str], frames: dict[int, bytes], payloads: dict[bytes, bytes]
    ) -> None:
        super().__init__(log.environment, ExitStack())
        self._ids, self._frames, self._payloads = ids, frames, payloads

    def stored_pages(self, after: int = 0) -> Iterator[list[tuple[int, bytes]]]:
        for graph_id in self._ids:
            yield from ([(frame.position, row)] for frame, row in self.stored_frames(graph_id))
        yield list(self._frames.items())

    def frame_at(self, position: int) -> Frame:
        stored = self._frames.get(position)
        return super().frame_at(position) if stored is None else unpack_frame(position, stored)

    def value(self, name: bytes, key: bytes) -> bytes | None:
        return (self._payloads.get(key) if name == PAYLOADS else None) or super().value(name, key)


def _acknowledged(log: EventLog) -> tuple[int, bytes]:
    """The tip without the partial emits at the end, which the replica may never have had."""
    for frame in log.frames_backwards():
        if not is_partial(frame):
            return frame.last_position, log.hash_before(frame.position + 1)
    return 0, GENESIS


def _load(
    bucket: Bucket, last: Header, log: EventLog, rows: BulkWriter, on_progress: OnProgress
) -> Header:
    """Fill an empty log, and check its chain. Returns the last object that it has."""
    position = 0
    while True:
        try:
            for piece, end in rows_since(bucket, last, read_snapshot(bucket, last), position):
                rows.add(PAYLOADS, piece.payloads)
                for key, stored in piece.frames:
                    if may_remove_something(stored):
                        rows.add_frame(unpack_frame(int.from_bytes(key), stored), stored)
                    else:
                        rows.add(FRAMES, [(key, stored)])
                rows.add(RECEIPTS, piece.receipts)
                on_progress(position := end, last.position)
            break
        except DamagedReplica:
            # A live writer has deleted what its new snapshot stands for.
            if (later := newest(bucket)) is None or later.snapshot == last.snapshot:
                raise
            last = later
    rows.flush()
    try:
        deque(Chain(log, on_progress).frames(), 0)
    except CorruptLog as error:
        raise DamagedReplica(bucket, f"at position {error.position}, {error.problem}") from None
    if log.tip() != (last.position, last.head):
        raise DamagedReplica(bucket, f"its frames do not lead to its head at {last.position}")
    return last
