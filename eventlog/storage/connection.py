"""One opening of a log's files by LMDB: its map, its tables, and the lock file that it joined."""

import contextlib
import os
from pathlib import Path
from typing import TypeAlias

import lmdb

from ..errors import GraphError
from .free_pages import lacks_used_pages
from .index import INDEX_VERSION
from .locks import (
    DATA_FILE,
    MAX_READERS,
    READERS_FILE,
    ReaderTable,
    file_id,
    replace_if_it_may_be_stuck,
    replace_reader_table,
)

FORMATS = range(1, 4)

META, FRAMES, PAYLOADS, INDEX, HOLDS = b"meta", b"frames", b"payloads", b"index", b"holds"
# These are made on first use.
RECEIPTS, PRUNED, LOOKUPS = b"receipts", b"pruned", b"lookups"
# What a compaction leaves of a receipt's value that has text. No MessagePack starts with it.
NO_RESULT = b"\xc1"
FORMAT_KEY, INDEX_KEY = b"graphfold_format", b"index_version"
# Two positions. What was removed up to the first has left the file. The second is where the log
# ended when `backup` or `import` made it.
CLEAN_KEY, COPIED_KEY = b"clean_until", b"copied_at"
# Where the log ended when its lookups table was built.
LOOKUPS_KEY = b"lookups_built_at"
_FIRST_TABLES = (META, FRAMES, PAYLOADS, INDEX, HOLDS)
_TABLES = (*_FIRST_TABLES, RECEIPTS, PRUNED, LOOKUPS)

MORE_ADDRESS_SPACE = "Raise its limit (ulimit -v), or prune and compact the log."

Txn: TypeAlias = "lmdb.Transaction[bytes]"
Table: TypeAlias = "lmdb._Database"  # pyright: ignore[reportPrivateUsage]


class OpenFiles:
    def __init__(self, path: Path, map_sizes: list[int], *, writable: bool, is_new: bool) -> None:
        """Takes the first of `map_sizes` that the address space has room for."""
        self.path = path
        self.writable = writable
        self.tables: dict[bytes, Table] = {}
        self.readers: ReaderTable | None = None
        # Whether it replaced a lock.mdb that others were using.
        self.displaced_readers = False
        self._data_file, self._readers_file = str(path / DATA_FILE), str(path / READERS_FILE)
        try:
            self._open_somehow(map_sizes, is_new)
        except (lmdb.InvalidError, lmdb.VersionMismatchError):
            raise _not_a_log(path, f"its {DATA_FILE} is not a whole LMDB file") from None
        except lmdb.MapResizedError:
            raise
        except (lmdb.Error, OSError) as error:
            raise unreadable(path, error) from None

    def close(self) -> None:
        # Ours first: LMDB removes its semaphores only if it finds the table unused.
        if self.readers is not None:
            self.readers.close()
        self.env.close()

    def last_commit(self) -> int:
        """The id of the newest transaction in the data file, whatever lock.mdb says."""
        return self.env.info()["last_txnid"]

    def lost_data_file(self) -> bool:
        return file_id(self._data_file) != self.data_id

    def lost_reader_table(self) -> bool:
        return file_id(self._readers_file) != self._readers_id

    def is_superseded(self) -> bool:
        """Whether those who open the path now get other files. A log that was moved is not."""
        data_id = file_id(self._data_file)
        return data_id is not None and (data_id != self.data_id or self.lost_reader_table())

    def _open_somehow(self, map_sizes: list[int], is_new: bool) -> None:
        """LMDB does not say which file is at fault, so the last try is without this lock.mdb."""
        for _ in range(2):  # With semaphores, one try can fail because the last user is leaving.
            try:
                return self._open(map_sizes, self._join_readers(is_new))
            except (lmdb.MapResizedError, lmdb.ReadersFullError):
                raise
            except lmdb.Error:
                continue
        if not self.writable:
            return self._open(map_sizes, None)
        replace_reader_table(self.path)
        self.displaced_readers = True
        return self._open(map_sizes, self._join_readers(is_new))

    def _join_readers(self, is_new: bool) -> ReaderTable | None:
        """A reader that may not write lock.mdb, or has no room for it, goes without."""
        try:
            if self.writable and is_new and replace_if_it_may_be_stuck(self.path):
                self.displaced_readers = True
            return ReaderTable.open(self.path)
        except PermissionError as error:
            if self.writable:
                raise unreadable(self.path, error) from None
        except OSError as error:
            if self.writable:
                raise write_failed(self.path, f"{READERS_FILE}: {error.strerror}") from None
        return None

    def _open(self, map_sizes: list[int], readers: ReaderTable | None) -> None:
        with contextlib.ExitStack() as undo:
            self.readers = readers
            if readers is not None:
                undo.callback(readers.close)
            self._readers_id = file_id(self._readers_file) if readers is None else readers.id
            self.data_id, self.directory_id = file_id(self._data_file), file_id(self.path)
            self.env = self._map(map_sizes)
            undo.callback(self.close)
            self.map_size = self.env.info()["map_size"]
            self._check_length()
            if readers is not None:
                self._check_readers(readers)
            self._open_tables()
            undo.pop_all()

    def _map(self, sizes: list[int]) -> "lmdb.Environment":
        if not os.stat(self._data_file).st_size:  # LMDB would make a new, empty store of it.
            raise _not_a_log(self.path, f"its {DATA_FILE} is empty")
        for size in sizes:
            try:
                return lmdb.open(
                    os.fsencode(self.path),
                    map_size=size,
                    readonly=not self.writable,
                    lock=self.readers is not None,
                    create=False,
                    mode=0o600,
                    max_dbs=len(_TABLES),
                    max_readers=MAX_READERS,
                )
            except lmdb.MemoryError:
                continue
        raise GraphError(
            "log_unavailable",
            f"the log at {self.path} needs {sizes[-1]:,} bytes of address space, which this "
            f"process cannot get. {MORE_ADDRESS_SPACE}",
        )

    def _check_length(self) -> None:
        # Reading past the end of a truncated file would kill the process with SIGBUS.
        info, page_size = self.env.info(), self.env.stat()["psize"]
        needed = (info["last_pgno"] + 1) * page_size
        size = os.stat(self._data_file).st_size
        if (
            size < needed
            and lacks_used_pages(self.path / DATA_FILE, page_size)
            # Otherwise a writer, which made this check itself, reused pages as they were read.
            and self.last_commit() == info["last_txnid"]
            and not self.lost_data_file()
        ):
            raise GraphError(
                "log_corrupt",
                f"the log at {self.path} is cut off: {DATA_FILE} has {size:,} of {needed:,} bytes. "
                "Copy it again, or restore it from a backup.",
            )

    def _check_readers(self, readers: ReaderTable) -> None:
        # A commit reaches the table a moment after the file, or never if its writer is killed.
        oldest = self.last_commit() - (0 if self.writable else 1)
        with self.env.begin() as txn:
            if not oldest <= txn.id() <= self.last_commit():
                raise lmdb.Error(f"{READERS_FILE} is out of step with {DATA_FILE}")
        readers.hold()
        self.env.reader_check()

    def _open_tables(self) -> None:
        self.tables.clear()
        for name in _TABLES:
            with contextlib.suppress(lmdb.NotFoundError, lmdb.IncompatibleError):
                self.tables[name] = self.env.open_db(name, create=False)
        if META in self.tables:
            with self.env.begin() as txn:
                self._check_format(txn.get(FORMAT_KEY, db=self.tables[META]))
        if not self.tables.keys() >= {META, FRAMES, PAYLOADS}:
            raise _not_a_log(self.path, "it lacks graphfold's tables")
        if self.writable:
            for name in {INDEX, HOLDS} - self.tables.keys():
                self.tables[name] = self.env.open_db(name)

    def _check_format(self, stored: bytes | None) -> None:
        if stored is None or not stored.isdigit():
            raise _not_a_log(self.path, "it has no format version")
        if int(stored) not in FORMATS:
            raise GraphError(
                "log_format_unsupported",
                f"the log at {self.path} has format {int(stored)}, and this graphfold reads "
                f"formats {FORMATS[0]} to {FORMATS[-1]}. Upgrade graphfold.",
            )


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
            max_dbs=len(_FIRST_TABLES),
            lib_version=0,
        )
        with env, env.begin(write=True) as txn:
            tables = {name: env.open_db(name, txn=txn) for name in _FIRST_TABLES}
            txn.put(FORMAT_KEY, b"%d" % FORMATS[-1], db=tables[META])
            txn.put(LOOKUPS_KEY, b"0", db=tables[META])
            txn.put(INDEX_KEY, b"%d" % INDEX_VERSION, db=tables[META])
    except lmdb.Error as error:
        draft.unlink(missing_ok=True)
        raise write_failed(path, error) from None
    draft.replace(path / DATA_FILE)
    sync_directory(path)


def noted(key: bytes, number: int) -> list[tuple[bytes, bytes]]:
    """As rows for `meta`."""
    return [(key, b"%d" % number)]


def make_directory(path: Path) -> None:
    """A private directory that, with any parents made for it, survives a power cut."""
    missing = [each for each in (path, *path.parents) if not each.exists()]
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    for made in missing or [path]:
        sync_directory(made.parent)


def sync_directory(path: Path) -> None:
    if os.name == "posix" and os.access(path, os.R_OK):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_failed(
    path: Path, cause: object, remedy: str = "Check for a full or failing disk, then try again."
) -> GraphError:
    return GraphError(
        "log_write_failed", f"nothing was written to the log at {path}: {cause}. {remedy}"
    )


def unreadable(path: Path, error: Exception) -> GraphError:
    remedy = "Check its permissions, or use a backup."
    if isinstance(error, lmdb.ReadersFullError):
        remedy = f"At most {MAX_READERS:,} processes can have it open: close some."
    return GraphError("log_unreadable", f"the log at {path} cannot be read: {error}. {remedy}")


def _not_a_log(path: Path, problem: str) -> GraphError:
    return GraphError(
        "not_a_log", f"{path} is not a graphfold log: {problem}. Check the path, or use a backup."
    )
