"""A process's one view of a log: short reads and durable writes, whatever happens to its files.

One remedy serves a full map, another process's new table, a lock file that was deleted, replaced
or reset, and a data file that was compacted: close the connection, and open it again.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, TypeVar

import lmdb

from ..errors import GraphError
from .connection import (
    FRAMES,
    HOLDS,
    INDEX,
    META,
    MORE_ADDRESS_SPACE,
    PAYLOADS,
    OpenFiles,
    Table,
    Txn,
    sync_directory,
    unreadable,
    write_failed,
)
from .locks import DATA_FILE, copy_access, file_id, replace_reader_table

# Address space, not disk. It doubles when it fills.
INITIAL_MAP_BYTES = 1 << 30
# What is added instead, where address space is scarce.
_SMALL_MAP_STEP = 16 << 20

# A read that starts this long after a file was replaced uses the new one.
SECONDS_TO_NOTICE = 0.002
# Reads that began on a replaced lock.mdb are unknown to the writer, so it lets them end.
_SECONDS_FOR_OLD_READS = 0.25

_READ_TRIES = 1000
_WRITE_TRIES = 3
_WRITES_PER_READER_CHECK = 32

T = TypeVar("T")


class _Outdated(Exception):
    """The connection must be opened again."""


class Environment:
    """LMDB refuses a second open in one process, so all handles on a log share one of these."""

    _open: ClassVar[list["Environment"]] = []
    _open_lock: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, path: Path, writable: bool) -> None:
        self.path = path
        self.index_checked = False
        self._pid = os.getpid()
        self._users = self._writers = self._writes = 0
        self._writable = writable
        self._look_again_at = 0.0
        self._must_pause = self._is_rename_unsynced = False
        # Reconnecting and closing take both of these, in this order.
        self._writing, self._reading = threading.Lock(), threading.Lock()
        self._closed = self._is_lost = False
        self._new_tables: dict[bytes, Table] = {}
        self._connect(is_new=True)

    @classmethod
    def acquire(cls, path: Path, *, writable: bool) -> "Environment":
        with cls._open_lock:
            shared = cls._find(path)
            if shared is None:
                shared = cls(path, writable)
                cls._open.append(shared)
            elif writable:
                shared._become_writer(path)
            shared._users += 1
            shared._writers += writable
            return shared

    @classmethod
    def _find(cls, path: Path) -> "Environment | None":
        data_id, directory_id = file_id(path / DATA_FILE), file_id(path)
        for each in cls._open:
            if each._connection.data_id == data_id:
                if each._pid != os.getpid():
                    raise forked()
                return each
        for each in cls._open:
            # One that has yet to notice a compaction.
            is_reader = not each._writers and each._pid == os.getpid()
            if is_reader and file_id(each.path) == directory_id:
                each._reconnect(each._connection)
                return each
        return None

    @classmethod
    def _after_fork(cls) -> None:
        cls._open_lock = threading.Lock()

    def release(self, *, writable: bool) -> None:
        if self._pid != os.getpid():
            return
        with self._open_lock:
            self._users -= 1
            self._writers -= writable
            # From now on another process may write, or compact.
            self._writable = self._writers > 0
            if not self._users:
                self._open.remove(self)
                with self._writing, self._reading:
                    self._closed = True
                    self._disconnect()

    def table(self, txn: Txn, name: bytes) -> "Table | None":
        """For a read: a table that is made on first use, or None before that."""
        table = self._connection.tables.get(name)
        if table is None and txn.get(name) is not None:
            raise _Outdated
        return table

    def writable_table(self, txn: Txn, name: bytes) -> Table:
        """For a write: the table, which is made in this transaction if need be."""
        table = self._connection.tables.get(name)
        if table is None:
            table = self._new_tables[name] = self._connection.env.open_db(name, txn=txn)
        return table

    def read(self, reader: Callable[[Txn], T]) -> T:
        """Run a short read."""
        if self._pid != os.getpid():
            raise forked()
        for _ in range(_READ_TRIES):
            connection = self._connection
            try:
                with self._reading:
                    connection = self._connection
                    self._check_open()
                    committed = self._committed
                    if connection.readers is not None:
                        connection.readers.renew()
                    with connection.env.begin() as txn:
                        if not self._writable and self._may_look() and connection.is_superseded():
                            self._look_again_at = 0.0  # Other threads may read before we reconnect.
                            raise _Outdated
                        try:
                            result = reader(txn)
                        except (lmdb.Error, GraphError):
                            if self._was_sound(txn.id(), committed):
                                raise
                        else:
                            if self._was_sound(txn.id(), committed):
                                return result
            except (_Outdated, lmdb.MapResizedError, lmdb.BadRslotError):
                self._reconnect(connection)
            except lmdb.Error as error:
                raise unreadable(self.path, error) from None
        raise GraphError(
            "log_busy",
            f"the log at {self.path} changes too fast to be read without its lock file. "
            "Ask for write permission on lock.mdb, or for a backup.",
        )

    def write(self, writer: Callable[[Txn], T]) -> T:
        """Commit durably or not at all. Only the holder of the writer lock calls this."""
        if self._pid != os.getpid():
            raise forked()
        tries = 0
        while tries < _WRITE_TRIES:
            connection = self._connection
            try:
                with self._writing:
                    connection = self._connection
                    result = self._commit(connection, writer)
            except (_Outdated, lmdb.MapResizedError):
                tries += 1
                self._reconnect(connection)
            except lmdb.MapFullError:
                self._grow(connection)
            except (lmdb.Error, OSError) as error:
                raise write_failed(self.path, error) from None
            else:
                self._after_commit(connection)
                return result
        raise write_failed(
            self.path, "its lock.mdb keeps being overwritten", "Stop whatever does that."
        )

    def check_in_place(self) -> None:
        """Raise unless the path still leads to the open file."""
        if self._connection.lost_data_file():
            raise self._lost_data_file()

    def replace_data_file(self, replacement: Path) -> None:
        """For the writer: go on with that closed file, which holds the same history."""
        data_file = self.path / DATA_FILE
        # The first, so that nobody in this process opens the new file as another log.
        with self._open_lock, self._writing, self._reading:
            if self._closed:
                raise closed(self.path)
            self.check_in_place()
            copy_access(data_file, replacement)
            replacement.replace(data_file)
            # If what follows fails, the next use connects again.
            self._connection.data_id, self._is_rename_unsynced = file_id(data_file), True
            self._disconnect()
            # Readers that are still attached keep the old table describing the old file.
            replace_reader_table(self.path)
            self._connect()
            time.sleep(SECONDS_TO_NOTICE)  # So that no reader misses the next commit.

    def _commit(self, connection: OpenFiles, writer: Callable[[Txn], T]) -> T:
        self._check_open()
        if self._is_lost:
            raise self._lost_data_file()
        if connection.readers is not None:
            connection.readers.renew()
        if self._is_rename_unsynced:  # A power cut would bring the old file back.
            sync_directory(self.path)
            self._is_rename_unsynced = False
        if self._must_pause:
            time.sleep(_SECONDS_FOR_OLD_READS)
            self._must_pause = False
        self._new_tables.clear()  # A handle dies with a transaction that fails.
        self._writes += 1
        # A killed reader keeps its slot, and no page is reused until that is cleared.
        if not self._writes % _WRITES_PER_READER_CHECK:
            connection.env.reader_check()
        with connection.env.begin(write=True) as txn:
            # LMDB builds on the commit that lock.mdb names. A wrong one would undo later ones.
            commit = txn.id()
            if commit != connection.last_commit() + 1:
                raise _Outdated
            result = writer(txn)
        self._committed = commit  # Too high if it wrote nothing, which costs one reconnect.
        connection.tables.update(self._new_tables)
        return result

    def _after_commit(self, connection: OpenFiles) -> None:
        """Readers of a new lock.mdb are unknown to us, and one commit more could harm them."""
        is_replaced = connection.lost_reader_table()
        if (is_replaced or self._may_look()) and connection.lost_data_file():
            # A log whose whole directory was moved is still a log.
            self._is_lost = file_id(self.path) == connection.directory_id
            if self._is_lost:
                raise self._lost_data_file()
        elif is_replaced:
            with contextlib.suppress(GraphError):  # The commit stands. The next one says why.
                self._reconnect(connection)

    def _was_sound(self, snapshot: int, committed: int) -> bool:
        connection = self._connection
        if self._writable:
            if snapshot < committed:
                raise _Outdated
            return True
        newest = connection.last_commit()
        if newest != snapshot and connection.is_superseded():
            raise _Outdated
        # A writer cannot see an unlocked reader, and reuses its pages after two more commits.
        return connection.readers is not None or newest <= snapshot + 1

    def _may_look(self) -> bool:
        """Looking for replaced files at every read would make `verify` half as slow again."""
        now = time.monotonic()
        if now < self._look_again_at:
            return False
        self._look_again_at = now + SECONDS_TO_NOTICE
        return True

    def _check_open(self) -> None:
        if self._closed:
            raise closed(self.path)
        if not self._is_connected:
            raise _Outdated

    def _become_writer(self, path: Path) -> None:
        with self._writing, self._reading:
            self._disconnect()
            self.path, self._writable, self._is_lost = path, True, False
            try:
                self._connect(is_new=True)
            except BaseException:
                self._writable = self._writers > 0
                raise

    def _grow(self, full: OpenFiles) -> None:
        size = full.map_size
        is_new = self._reconnect(full, [2 * size, size + _SMALL_MAP_STEP, size])
        if is_new and self._connection.map_size <= size:
            cause = f"this process cannot get address space for more than {size:,} bytes of it"
            raise write_failed(self.path, cause, MORE_ADDRESS_SPACE)

    def _reconnect(self, outdated: OpenFiles, map_sizes: list[int] | None = None) -> bool:
        """False if another thread was first."""
        with self._writing, self._reading:
            if self._closed or self._connection is not outdated:
                return False
            if self._writable and outdated.lost_data_file():
                raise self._lost_data_file()
            self._must_pause |= self._writable and outdated.lost_reader_table()
            self._disconnect()
            self._connect(map_sizes)
            return True

    def _connect(self, map_sizes: list[int] | None = None, *, is_new: bool = False) -> None:
        connection = None
        while connection is None:
            try:
                size = (self.path / DATA_FILE).stat().st_size
            except OSError as error:
                raise unreadable(self.path, error) from None
            roomy = max(2 * size, INITIAL_MAP_BYTES if self._writable else 0)
            sizes = map_sizes or [roomy, size + min(size, _SMALL_MAP_STEP), size]
            # A live writer may outgrow the map between our sizing it and our first read.
            with contextlib.suppress(lmdb.MapResizedError):
                connection = OpenFiles(self.path, sizes, writable=self._writable, is_new=is_new)
        self._connection, self._is_connected, self.opening = connection, True, object()
        self._must_pause |= connection.displaced_readers
        self._committed = connection.last_commit()
        tables = connection.tables
        self.meta, self.frames, self.payloads = tables[META], tables[FRAMES], tables[PAYLOADS]
        self.has_index = INDEX in tables and HOLDS in tables
        if self.has_index:
            self.index, self.holds = tables[INDEX], tables[HOLDS]

    def _disconnect(self) -> None:
        if self._is_connected:
            self._is_connected = False
            self._connection.close()

    def _lost_data_file(self) -> GraphError:
        cause = f"its {DATA_FILE} was moved, deleted or replaced while it was open"
        return write_failed(self.path, cause, "Close the system, and open it again.")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Environment._after_fork)  # pyright: ignore[reportPrivateUsage]


def closed(path: Path) -> GraphError:
    return GraphError("log_closed", f"the log at {path} is closed. Open it again.")


def forked() -> GraphError:
    return GraphError(
        "forked_process",
        "a forked child cannot use its parent's log. "
        "Read what it needs before the fork, or start it with spawn.",
    )
