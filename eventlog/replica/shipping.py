"""A log's writer beside its replica: the commits, the lease and the snapshots."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future

from ..errors import GraphError
from ..frames import HASH_BYTES, Frame
from ..storage.batch import Batch
from ..storage.connection import FRAMES, PAYLOADS, RECEIPTS
from ..storage.index import position_key
from ..storage.pages import table_pages
from ..storage.reader import EventLog
from ..storage.tables import scanning
from ..transfer.compacting import without_text
from ..transfer.copying import Chain, no_progress
from .objects import DamagedReplica, Rows, Snapshot, rows_since
from .protocol import Fenced, SnapshotDraft, Tenure
from .restoring import is_partial

OBJECTS_PER_SNAPSHOT = 1_000
_RENEWALS_PER_LEASE = 3
_POLL_SECONDS = 0.2
_SECONDS_AFTER_A_FAILED_SNAPSHOT = 60.0
# A receipt's key has the time of its call, which may be this much older than its commit.
_RECEIPT_SLACK_SECONDS = 60

_logger = logging.getLogger("graphfold")


class Shipper:
    """One thread renews the lease, also while the log catches up. Another takes snapshots."""

    def __init__(self, log: EventLog, tenure: Tenure) -> None:
        self.fenced = Future[GraphError]()
        self._log, self._tenure = log, tenure
        # The log's own. It is ahead of the replica's by the partial emits that wait.
        self._tip = tenure.last.position, tenure.last.head
        # While it is set, commits fail at once, and only renewals try the store.
        self._failure: GraphError | None = None
        self._putting, self._snapshotting = threading.Lock(), threading.RLock()
        self._closing, self._is_checked = threading.Event(), False
        self._threads: list[threading.Thread] = []
        self._spawn(self._keep_lease)

    def begin(self, *, was_read: bool) -> None:
        """Once the log has all that the replica has."""
        with self._putting:
            self._tip = self._log.tip()
        self._is_checked = was_read or not self._tenure.last.snapshot
        if self._tenure.last.snapshot:
            with self._mending():  # The last writer may have been killed before its own sweep.
                self._tenure.sweep()
        else:
            self.take_snapshot(whole=True)
        self._spawn(self._keep_snapshots)

    def commit(self, frames: Sequence[Frame], batch: Batch, write: Callable[[], None]) -> None:
        rows = batch.rows
        tip = (frames[-1].last_position, rows[FRAMES][-1][1][:HASH_BYTES]) if frames else self._tip

        def commit_locally() -> None:
            write()
            self._tip = tip

        self._raise_failure()
        with self._putting:
            self._raise_failure()
            if not rows[RECEIPTS] and all(map(is_partial, frames)):
                commit_locally()
            else:
                self._put(batch, tip, commit_locally)
                self._raise_failure()

    def take_snapshot(self, *, whole: bool) -> None:
        """A whole one is made from the log alone, so it has nothing that was erased or pruned."""
        log, tenure = self._log, self._tenure
        with self._snapshotting, scanning(log):
            self._raise_failure()
            with self._putting:
                last, now = tenure.last, time.time()
            earlier = Snapshot(clean_until=last.position) if whole else tenure.snapshot
            draft, batch = SnapshotDraft(tenure.bucket, earlier, last.number), Batch()

            def add(frame: Frame) -> None:
                draft.add(Rows(batch.rows[FRAMES], batch.rows[PAYLOADS]), frame.last_position)
                batch.rows.clear()

            Chain(log, no_progress, last.position, earlier.position).copy_into(batch, add)
            since = position_key(max(0, int(earlier.time) - _RECEIPT_SLACK_SECONDS))
            if last.position > earlier.position:
                for page in table_pages(log.environment, RECEIPTS, since):
                    draft.add(Rows(receipts=without_text(page)), last.position)
            snapshot = Snapshot(
                last.number, last.position, draft.finish(), now, earlier.clean_until, log.copied_at
            )
            with self._putting:
                tenure.commit_snapshot(snapshot)
            tenure.sweep()

    def close(self) -> None:
        """Hands the lease back, so that the next writer need not wait for it."""
        if len(self._threads) > 1:  # Short-lived writers must keep the number of objects down too.
            self._snapshot_if_due()
        self._closing.set()
        for thread in self._threads:
            thread.join()
        with self._putting, contextlib.suppress(GraphError):
            if self._tip[0] > self._tenure.last.position:
                self._put(Batch(), self._tip, lambda: None)
            if not self.fenced.done():
                self._tenure.renew(lease=0.0)

    def _put(self, batch: Batch, tip: tuple[int, bytes], commit: Callable[[], None]) -> None:
        """Raises if the local commit fails. A failure of the replica is kept."""
        if self.fenced.done():
            return
        waiting = Batch()
        if self._tip[0] > (shipped := self._tenure.last.position):
            Chain(self._log, no_progress, self._tip[0], shipped).copy_into(waiting)
        rows = Rows(*(waiting.rows[t] + batch.rows[t] for t in (FRAMES, PAYLOADS, RECEIPTS)))
        try:
            self._tenure.append(rows, *tip, commit)
        except Fenced as error:
            self._failure = error
            self.fenced.set_result(error)
        except GraphError as error:
            if not error.reason.startswith("replica_"):
                raise
            self._failure = GraphError(
                "log_write_failed",
                f"a write to the log at {self._log.path} was not committed: {error} "
                "Writes go on by themselves once the replica answers.",
            )
        else:
            self._failure = None

    def _raise_failure(self) -> None:
        if (failure := self._failure) is not None:
            raise GraphError(failure.reason, failure.message)

    def _keep_lease(self) -> None:
        interval = self._tenure.last.lease / _RENEWALS_PER_LEASE
        while not self._closing.wait(min(_POLL_SECONDS, interval / 4)):
            with self._putting, contextlib.suppress(GraphError):
                if self._failure or time.monotonic() >= self._tenure.renewed_at + interval:
                    self._put(Batch(), self._tip, lambda: None)

    def _keep_snapshots(self) -> None:
        pause = _POLL_SECONDS
        while not self._closing.wait(pause):
            is_well = self._check_once() and self._snapshot_if_due()
            pause = _POLL_SECONDS if is_well else _SECONDS_AFTER_A_FAILED_SNAPSHOT

    def _check_once(self) -> bool:
        """A listing shows no altered object, and only the directory can mend one."""
        if self._is_checked:
            return True
        with self._putting:
            last, snapshot = self._tenure.last, self._tenure.snapshot
        try:
            with self._mending():
                for _ in rows_since(self._tenure.bucket, last, snapshot, 0):
                    if self._closing.is_set() or self._tenure.snapshot is not snapshot:
                        return True
        except GraphError as error:
            _logger.warning("checking the replica of %s failed: %s", self._log.path, error)
            return False
        self._is_checked = True
        return True

    def _snapshot_if_due(self) -> bool:
        """False if it failed."""
        tenure = self._tenure
        try:
            with self._snapshotting, self._mending():
                is_due = tenure.last.number - tenure.snapshot.base >= OBJECTS_PER_SNAPSHOT
                if is_due and self._failure is None:
                    self.take_snapshot(whole=False)
        except GraphError as error:
            _logger.warning("a snapshot of the log at %s failed: %s", self._log.path, error)
            return False
        return True

    @contextlib.contextmanager
    def _mending(self) -> Generator[None]:
        try:
            yield
        except DamagedReplica as damage:
            _logger.warning("writing the whole log to its replica again, since %s", damage.problem)
            self.take_snapshot(whole=True)

    def _spawn(self, run: Callable[[], None]) -> None:
        thread = threading.Thread(target=run, name="graphfold-replica", daemon=True)
        thread.start()
        self._threads.append(thread)
