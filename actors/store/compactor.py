"""When a host compacts its log, and how another process asks it to.

A request is a file in the log's directory, since a host that is not shared has no socket. The host
takes it by locking and deleting it, and writes its answer into the open file.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.storage.locks import DATA_FILE, LockedFile, copy_access
from ...eventlog.storage.writer import LogWriter
from ...eventlog.transfer.compacting import Compacted, compact, has_draft
from ..runtime.logs import logger
from ..runtime.threads import spawn_thread

# Erasures share a compaction. The rest of the hour is for that to end, or to be tried again.
DELAY_SECONDS = 1800.0
RETRY_SECONDS = 300.0
POLL_SECONDS = 0.25

_REQUEST_PREFIX = "compact.request."
_Answer = Compacted | tuple[str, str]


class Compactor:
    """Has a thread of its own. What an earlier writer left owed is due at once."""

    def __init__(self, writer: LogWriter, clock: Callable[[], float]) -> None:
        self._writer = writer
        self._clock = clock
        self._is_overdue = writer.owed_since is not None or has_draft(writer.log.path)
        # On the monotonic clock, so that a step of the host's clock delays nothing.
        self._due, self._not_before = math.inf, -math.inf
        self._closing = threading.Event()
        self._thread = spawn_thread(self._run, "compactor")

    def close(self) -> None:
        """Call it once nothing more is committed. It waits for what is owed to be compacted."""
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closing.wait(POLL_SECONDS):
            requests = _take_requests(self._writer.log.path)
            if requests or self._is_due():
                answer = try_to_compact(self._writer)
                if isinstance(answer, Compacted):
                    self._is_overdue, self._due = False, math.inf
                else:
                    self._not_before = time.monotonic() + RETRY_SECONDS
                for request in requests:
                    with contextlib.closing(request), contextlib.suppress(OSError):
                        os.write(request.descriptor, msgspec.json.encode(answer))
        compact_if_owed(self._writer)

    def _is_due(self) -> bool:
        now, owed_since = time.monotonic(), self._writer.owed_since
        if owed_since is not None and not self._is_overdue:
            self._due = min(self._due, now + DELAY_SECONDS)
            self._is_overdue = now >= self._due
            with contextlib.suppress(Exception):  # The store reports a clock that fails.
                self._is_overdue |= self._clock() >= owed_since + DELAY_SECONDS
        return self._is_overdue and now >= self._not_before


def compact_if_owed(writer: LogWriter) -> None:
    if writer.owed_since is not None or has_draft(writer.log.path):
        try_to_compact(writer)


def try_to_compact(writer: LogWriter) -> _Answer:
    """A failure leaves the log as it was, so it fails no write and no close."""
    try:
        done = compact(writer)
    except Exception as error:
        owed = "" if writer.owed_since is None else " Erased bytes are still in its file."
        logger.error("compacting the log at %s failed.%s Cause: %s", writer.log.path, owed, error)
        if isinstance(error, GraphError):
            return error.reason, error.message
        return "log_write_failed", repr(error)
    logger.info("compacted the log at %s to %d bytes", writer.log.path, done.bytes_after)
    return done


def ask_the_host(directory: Path) -> Compacted | None:
    """None if no host takes the request in a moment, or if it ends before it has answered."""
    path = directory / f"{_REQUEST_PREFIX}{os.urandom(8).hex()}"
    with contextlib.closing(LockedFile(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)) as request:
        try:
            copy_access(directory / DATA_FILE, path)
            deadline = time.monotonic() + 2 * POLL_SECONDS
            while path.exists() and time.monotonic() < deadline:
                time.sleep(0.01)
        finally:
            path.unlink(missing_ok=True)
        request.lock(wait=True)
        written = os.read(request.descriptor, 1 << 16)
    if not written:
        return None
    answer = msgspec.json.Decoder[_Answer](_Answer).decode(written)
    if isinstance(answer, Compacted):
        return answer
    raise GraphError(*answer)


def _take_requests(directory: Path) -> list[LockedFile]:
    taken: list[LockedFile] = []
    with contextlib.suppress(OSError):
        for name in os.listdir(directory):
            if name.startswith(_REQUEST_PREFIX):
                with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
                    request = LockedFile(directory / name, os.O_RDWR | os.O_NOFOLLOW)
                    undo.callback(request.close)
                    if request.lock():
                        (directory / name).unlink()
                        taken.append(request)
                        undo.pop_all()
    return taken
