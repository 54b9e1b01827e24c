"""Telling a host that has the log from a process that has it only for a moment.

A client that commits by itself holds the opening lock for as long as it writes, and a new leader
until it listens. So to whoever holds that lock, any other writer is a host that is there to stay.
"""

import contextlib
import os
from collections.abc import Callable, Generator
from pathlib import Path

from ...eventlog.errors import GraphError
from ...eventlog.replica.attaching import Replica
from ...eventlog.replica.protocol import Leased
from ...eventlog.storage.connection import make_directory
from ...eventlog.storage.locks import DATA_FILE, LockedFile, copy_access, is_writer_here
from ...eventlog.storage.opening import log_directory
from ...eventlog.storage.reader import EventLog
from ..runtime.sockets import dial
from .client import StoreClient

OPENING_FILE = "opening.lock"


@contextlib.contextmanager
def opening_lock(directory: Path) -> Generator[None]:
    path = directory / OPENING_FILE
    is_new = not path.exists()
    with contextlib.closing(LockedFile(path, os.O_RDONLY | os.O_CREAT)) as file:
        if is_new:
            copy_access(directory / DATA_FILE, path)
        file.lock(wait=True)
        yield


def open_reader(path: object) -> EventLog:
    """A read-only handle on the log, which is created if there is none."""
    directory = log_directory(path)
    with explained(directory):
        if not directory.is_file() and not (directory / DATA_FILE).exists():
            make_directory(directory)
            with opening_lock(directory):
                if not (directory / DATA_FILE).exists():
                    EventLog.open(directory).close()
    return EventLog.open(directory, readonly=True)


def open_unshared(
    path: str | os.PathLike[str], clock: Callable[[], float], replica: Replica | None = None
) -> StoreClient:
    """Become the writer, and serve nobody. A client's own commit is waited for."""
    if store := _unless_locked(path, clock, replica):
        return store
    directory = log_directory(path)
    with explained(directory), opening_lock(directory):
        if store := _unless_locked(path, clock, replica):
            return store
        if (channel := dial(directory)) is None:
            raise GraphError(
                "log_locked",
                f"another writer{_where(directory)} has the log at {directory}. Close that one "
                "first, or open both as System(..., shared=True). To read only, use "
                "EventLog.open with readonly=True.",
            )
        channel.close()
    raise GraphError(
        "log_locked",
        f"a shared system{_where(directory)} has the log at {directory}. Join it with "
        "System(..., shared=True), or with connect(path) from a process that has no agents.",
    )


def not_shared(directory: Path) -> GraphError:
    return GraphError(
        "log_locked",
        f"the log at {directory} is held by a host that is not shared{_where(directory)}. "
        "Start that host with shared=True, or try again once it has ended.",
    )


@contextlib.contextmanager
def explained(directory: Path) -> Generator[None]:
    try:
        yield
    except OSError as error:
        raise GraphError(
            "log_unavailable",
            f"the log at {directory} cannot be written from this process: "
            f"{error.strerror or error}. Check the path and its permissions.",
        ) from None


def _where(directory: Path) -> str:
    return " in this very process" if is_writer_here(directory) else ""


def _unless_locked(
    path: str | os.PathLike[str], clock: Callable[[], float], replica: Replica | None
) -> StoreClient | None:
    try:
        return StoreClient(path, clock, replica=replica)
    except GraphError as error:
        if error.reason == "log_locked" and not isinstance(error, Leased):
            return None
        raise
