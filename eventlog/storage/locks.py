"""Locks between processes that survive what a host does to the log's files.

A POSIX record lock, which LMDB uses, ends as soon as its process closes any descriptor of the file.
The locks here belong to one open file instead, and a forked child gives them up at once.
"""

import contextlib
import os
import stat
import struct
import sys
import tempfile
import threading
from collections.abc import Generator
from pathlib import Path
from typing import Self

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

DATA_FILE, READERS_FILE, WRITER_FILE = "data.mdb", "lock.mdb", "writer.lock"
MAX_READERS = 1024

# A slot has 64 bytes, and the header less than 1,024.
_READERS_FILE_BYTES = 64 * MAX_READERS + 1024
# Linux's command for a record lock that belongs to an open file.
_SET_LASTING_LOCK: int | None = fcntl.F_OFD_SETLK if sys.platform == "linux" else None

FileId = tuple[int, int]

_open_files: set["LockedFile"] = set()
_no_fork = threading.RLock()


def file_id(path: str | Path) -> FileId | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


class LockedFile:
    """A descriptor that a forked child does not keep."""

    def __init__(self, path: Path, flags: int) -> None:
        with _no_fork:
            self.descriptor = os.open(path, flags, 0o600)
            _open_files.add(self)

    def close(self) -> None:
        with _no_fork:
            if self in _open_files:
                # A child that has yet to exec still shares the file, so closing may not unlock it.
                with contextlib.suppress(OSError):
                    self._unlock()
                _open_files.remove(self)
                os.close(self.descriptor)

    def lock(self, *, shared: bool = False, wait: bool = False) -> bool:
        try:
            if sys.platform == "win32":
                msvcrt.locking(self.descriptor, msvcrt.LK_NBLCK, 1)
            else:
                kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
                fcntl.flock(self.descriptor, kind if wait else kind | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _unlock(self) -> None:
        if sys.platform == "win32":
            msvcrt.locking(self.descriptor, msvcrt.LK_UNLCK, 1)
        else:
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)


def _close_in_child() -> None:
    while _open_files:
        os.close(_open_files.pop().descriptor)
    _no_fork.release()


if sys.platform != "win32":
    os.register_at_fork(
        before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_close_in_child
    )


def take_writer_lock(directory: Path, held: contextlib.ExitStack) -> bool:
    """Neither lock is enough alone.

    The file can be deleted under a writer. Release 1 and Windows cannot see the directory's lock.
    """
    targets = [(directory, os.O_RDONLY), (directory / WRITER_FILE, os.O_RDWR | os.O_CREAT)]
    return all(
        held.enter_context(contextlib.closing(LockedFile(*target))).lock()
        for target in (targets[1:] if sys.platform == "win32" else targets)
    )


def is_writer_here(directory: Path) -> bool:
    """Whether it is this process that holds the writer lock."""
    with _no_fork:
        held = [os.fstat(file.descriptor) for file in _open_files]
    return file_id(directory / WRITER_FILE) in [(each.st_dev, each.st_ino) for each in held]


@contextlib.contextmanager
def removal_lock(directory: Path, *, shared: bool) -> Generator[bool]:
    """Readers of the whole log share this. Rows are deleted only by one who gets it alone."""
    if sys.platform == "win32" or not (directory / DATA_FILE).exists():
        yield True
        return
    with contextlib.closing(LockedFile(directory / DATA_FILE, os.O_RDONLY)) as file:
        yield file.lock(shared=shared, wait=shared)


class ReaderTable(LockedFile):
    """LMDB's lock.mdb, opened before LMDB opens it.

    Each process that uses the table locks its byte 0, and the byte of its process id. LMDB resets a
    table whose byte 0 is free, and frees the slots of a process whose own byte is.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / READERS_FILE
        is_new = not self._path.exists()
        super().__init__(self._path, os.O_RDWR | os.O_CREAT)
        status = os.fstat(self.descriptor)
        self.id = status.st_dev, status.st_ino
        if is_new:
            copy_access(directory / DATA_FILE, self._path)

    @classmethod
    def open(cls, directory: Path) -> Self:
        """The table, with its room on the disk: LMDB maps it, so a hole would end in SIGBUS."""
        table = cls(directory)
        try:
            # Where no lock lasts, a table that only seems unused must not be reset.
            if _SET_LASTING_LOCK is None and table.is_unused() and any(table.header()):
                table.close()
                replace_reader_table(directory)
                table = cls(directory)
            if table.is_unused():
                table._allocate()
        except BaseException:
            table.close()
            raise
        return table

    def hold(self) -> None:
        """Once LMDB has taken its two locks, back them with ones that last."""
        if sys.platform == "win32":
            return
        for byte in (0, os.getpid()):
            # LMDB's lock on the second is exclusive, and would refuse ours.
            fcntl.lockf(self.descriptor, fcntl.LOCK_SH, 1, byte)
            self._set_lasting_lock(fcntl.F_RDLCK, byte, 1)

    def renew(self) -> None:
        """Where no lock lasts, take them again before each use."""
        if _SET_LASTING_LOCK is None:
            self.hold()

    def header(self) -> bytes:
        return b"" if sys.platform == "win32" else os.pread(self.descriptor, 128, 0)

    def is_unused(self) -> bool:
        """If so, others wait from now until LMDB has set the table up."""
        if sys.platform == "win32":
            return False
        try:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 0)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _allocate(self) -> None:
        status = os.fstat(self.descriptor)
        if min(status.st_size, status.st_blocks * 512) < _READERS_FILE_BYTES:
            with open(self.descriptor, "wb", closefd=False) as file:
                file.write(bytes(_READERS_FILE_BYTES))

    def _unlock(self) -> None:
        if sys.platform != "win32":
            self._set_lasting_lock(fcntl.F_UNLCK, 0, 0)

    def _set_lasting_lock(self, kind: int, start: int, length: int) -> None:
        if _SET_LASTING_LOCK is not None:
            request = struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0)
            fcntl.fcntl(self.descriptor, _SET_LASTING_LOCK, request)


def replace_if_it_may_be_stuck(directory: Path) -> bool:
    """For a new writer. Unlike a mutex, a named semaphore stays taken when its holder is killed."""
    with contextlib.closing(ReaderTable(directory)) as table:
        may_be_stuck = b"/MDBw" in table.header() and not table.is_unused()
    if may_be_stuck:
        replace_reader_table(directory)
    return may_be_stuck


def replace_reader_table(directory: Path) -> None:
    """Put an empty file in place of lock.mdb. Those who use the old one notice, and move over."""
    path = directory / READERS_FILE
    descriptor, draft = tempfile.mkstemp(prefix=f"{READERS_FILE}.", dir=directory)
    os.close(descriptor)
    copy_access(path if path.exists() else directory / DATA_FILE, Path(draft))
    os.replace(draft, path)


def copy_access(source: Path, target: Path) -> None:
    """As far as this user may, so that a file which root makes does not lock the host out."""
    with contextlib.suppress(OSError):
        status = source.stat()
        target.chmod(stat.S_IMODE(status.st_mode) | stat.S_IWUSR)
        if sys.platform != "win32":
            os.chown(target, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
