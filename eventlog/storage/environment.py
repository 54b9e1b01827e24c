"""One LMDB environment per log and process: opening it safely, reading it, and growing it."""

import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, TypeAlias, TypeVar

import lmdb

from ..errors import GraphError
from .index import INDEX_VERSION

FORMAT_VERSION = 1
DATA_FILE = "data.mdb"
# Address space, not disk. It doubles when it fills.
INITIAL_MAP_BYTES = 1 << 30

META, FRAMES, PAYLOADS, INDEX, HOLDS = b"meta", b"frames", b"payloads", b"index", b"holds"
FORMAT_KEY, INDEX_KEY = b"graphfold_format", b"index_version"
TABLES = (META, FRAMES, PAYLOADS, INDEX, HOLDS)

_UNLOCKED_READ_TRIES = 1000
_WRITES_PER_READER_CHECK = 32

T = TypeVar("T")
Txn: TypeAlias = "lmdb.Transaction[bytes]"


class Environment:
    """LMDB refuses a second open in one process, so all handles on a log share one of these."""

    _open: ClassVar[dict[tuple[int, int, int], "Environment"]] = {}
    _open_lock: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, path: Path, key: tuple[int, int, int], writable: bool) -> None:
        self.path = path
        self._key = key
        self._users = 0
        self._writes = 0
        # Resizing, reopening and closing invalidate open readers, so they exclude each other.
        self._gate = threading.Lock()
        self._closed = False
        self.index_checked = False
        self._connect(writable)

    @classmethod
    def acquire(cls, path: Path, *, writable: bool) -> "Environment":
        status = (path / DATA_FILE).stat()
        # With the process id in the key, a forked child never reuses its parent's environment.
        key = (os.getpid(), status.st_dev, status.st_ino)
        with cls._open_lock:
            shared = cls._open.get(key)
            if shared is None:
                if any(other[1:] == key[1:] for other in cls._open):
                    raise forked()
                shared = cls._open[key] = cls(path, key, writable)
            elif writable and not shared._writable:
                shared._reopen_writable()
            shared._users += 1
            return shared

    @classmethod
    def _after_fork(cls) -> None:
        cls._open_lock = threading.Lock()

    def release(self) -> None:
        if self._key[0] != os.getpid():
            return
        with self._open_lock:
            self._users -= 1
            if not self._users:
                del self._open[self._key]
                with self._gate:
                    self._closed = True
                    self._env.close()

    def read(self, reader: Callable[[Txn], T]) -> T:
        """Run a short read. One that lingered would stop LMDB from reusing pages."""
        if self._key[0] != os.getpid():
            raise forked()
        with self._gate:
            if self._closed:
                raise closed(self.path)
            for _ in range(_UNLOCKED_READ_TRIES):
                try:
                    with self._env.begin() as txn:
                        snapshot = txn.id()
                        try:
                            result = reader(txn)
                        except (lmdb.Error, GraphError):
                            if self._held_still(snapshot):
                                raise
                        else:
                            if self._held_still(snapshot):
                                return result
                except lmdb.MapResizedError:
                    self._env.set_mapsize(0)
                except lmdb.Error as error:
                    raise _unreadable(self.path, error) from None
        raise GraphError(
            "log_busy",
            f"the log at {self.path} changes too fast to be read without its lock file. "
            "Ask for write permission on lock.mdb, or for a backup.",
        )

    def write(self, writer: Callable[[Txn], None]) -> None:
        """Commit durably or not at all. Only the holder of the writer lock calls this."""
        try:
            self._writes += 1
            # A killed reader keeps its slot, and no page is reused until that is cleared.
            if not self._writes % _WRITES_PER_READER_CHECK:
                self._env.reader_check()
            while True:
                try:
                    with self._env.begin(write=True) as txn:
                        return writer(txn)
                except lmdb.MapFullError:
                    with self._gate:
                        self._env.set_mapsize(2 * self._env.info()["map_size"])
        except lmdb.Error as error:
            raise write_failed(self.path, error) from None

    def _held_still(self, snapshot: int) -> bool:
        """A writer cannot see an unlocked reader, and reuses its pages after two more commits."""
        return self._locking or self._env.info()["last_txnid"] <= snapshot + 1

    def _reopen_writable(self) -> None:
        with self._gate:
            self._env.close()
            try:
                self._connect(writable=True)
            except GraphError:
                self._connect(writable=False)
                raise

    def _connect(self, writable: bool) -> None:
        while True:
            # A live writer may outgrow the map between our sizing it and our first read.
            with contextlib.suppress(lmdb.MapResizedError):
                return self._connect_once(writable)

    def _connect_once(self, writable: bool) -> None:
        size = (self.path / DATA_FILE).stat().st_size
        if not size:  # LMDB would make a new, empty store of it.
            raise _not_a_log(self.path, f"its {DATA_FILE} is empty")
        lock_file = self.path / "lock.mdb"
        self._writable = writable
        self._locking = writable or os.access(
            lock_file if lock_file.exists() else self.path, os.W_OK, effective_ids=os.name != "nt"
        )
        try:
            self._env = lmdb.open(
                os.fsencode(self.path),
                map_size=INITIAL_MAP_BYTES if writable else 2 * size,
                readonly=not writable,
                lock=self._locking,
                create=False,
                mode=0o600,
                max_dbs=len(TABLES),
                max_readers=1024,
            )
        except (lmdb.InvalidError, lmdb.VersionMismatchError):
            raise _not_a_log(self.path, f"its {DATA_FILE} is not a whole LMDB file") from None
        except lmdb.MapResizedError:
            raise
        except lmdb.Error as error:
            raise _unreadable(self.path, error) from None
        try:
            self._open_tables()
        except BaseException as error:
            self._env.close()
            if isinstance(error, lmdb.Error) and not isinstance(error, lmdb.MapResizedError):
                raise _unreadable(self.path, error) from None
            raise

    def _open_tables(self) -> None:
        # Reading past the end of a truncated file would kill the process with SIGBUS.
        needed = (self._env.info()["last_pgno"] + 1) * self._env.stat()["psize"]
        size = (self.path / DATA_FILE).stat().st_size
        if size < needed:
            raise GraphError(
                "log_corrupt",
                f"the log at {self.path} is cut off: {DATA_FILE} has {size:,} of {needed:,} bytes. "
                "Copy it again, or restore it from a backup.",
            )
        if self._locking:
            self._env.reader_check()
        try:
            self.meta = self._env.open_db(META, create=False)
            with self._env.begin() as txn:
                self._check_format(txn.get(FORMAT_KEY, db=self.meta))
            self.frames = self._env.open_db(FRAMES, create=False)
            self.payloads = self._env.open_db(PAYLOADS, create=False)
        except (lmdb.NotFoundError, lmdb.IncompatibleError):
            raise _not_a_log(self.path, "it lacks graphfold's tables") from None
        try:
            self.index = self._env.open_db(INDEX, create=self._writable)
            self.holds = self._env.open_db(HOLDS, create=self._writable)
            self.has_index = True
        except lmdb.NotFoundError:
            self.has_index = False

    def _check_format(self, stored: bytes | None) -> None:
        if stored is None or not stored.isdigit():
            raise _not_a_log(self.path, "it has no format version")
        if int(stored) != FORMAT_VERSION:
            raise GraphError(
                "log_format_unsupported",
                f"the log at {self.path} has format {int(stored)}, and this graphfold reads "
                f"format {FORMAT_VERSION}. Upgrade graphfold.",
            )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Environment._after_fork)  # pyright: ignore[reportPrivateUsage]


def create_data_file(path: Path) -> None:
    """Build an empty log aside and move it into place, so a crash never leaves half of one."""
    draft = path / f"{DATA_FILE}.new"
    draft.unlink(missing_ok=True)
    try:
        env = lmdb.open(
            os.fsencode(draft),
            subdir=False,
            lock=False,
            mode=0o600,
            max_dbs=len(TABLES),
            lib_version=0,
        )
        with env, env.begin(write=True) as txn:
            tables = {name: env.open_db(name, txn=txn) for name in TABLES}
            txn.put(FORMAT_KEY, b"%d" % FORMAT_VERSION, db=tables[META])
            txn.put(INDEX_KEY, b"%d" % INDEX_VERSION, db=tables[META])
    except lmdb.Error as error:
        draft.unlink(missing_ok=True)
        raise write_failed(path, error) from None
    draft.replace(path / DATA_FILE)
    sync_directory(path)
    sync_directory(path.parent)


def sync_directory(path: Path) -> None:
    if os.name == "posix" and os.access(path, os.R_OK):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_failed(path: Path, cause: object) -> GraphError:
    return GraphError(
        "log_write_failed",
        f"nothing was written to the log at {path}: {cause}. "
        "Check for a full or failing disk, then try again.",
    )


def closed(path: Path) -> GraphError:
    return GraphError("log_closed", f"the log at {path} is closed. Open it again.")


def forked() -> GraphError:
    return GraphError(
        "forked_process",
        "a forked child cannot use its parent's log. "
        "Read what it needs before the fork, or start it with spawn.",
    )


def _not_a_log(path: Path, problem: str) -> GraphError:
    return GraphError(
        "not_a_log", f"{path} is not a graphfold log: {problem}. Check the path, or use a backup."
    )


def _unreadable(path: Path, error: Exception) -> GraphError:
    return GraphError(
        "log_unreadable",
        f"the log at {path} cannot be read: {error}. Check its permissions, or use a backup.",
    )
