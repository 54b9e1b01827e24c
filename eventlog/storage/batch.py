"""The rows of one commit. The writer, an index's rebuild and every kind of copy write these."""

from collections import defaultdict
from collections.abc import Iterable

from ..frames import Frame
from .connection import FRAMES, LOOKUPS, PAYLOADS, Txn, write_failed
from .environment import Environment
from .erasure import carry_out, removes_something
from .index import position_key
from .pages import Row

# The tables that the head covers. Their rows come in the order of their positions.
HISTORY = (FRAMES, PAYLOADS)
# A larger sync would hold up those of a writer on the same disk.
_COMMIT_BYTES = 1 << 20


class Batch:
    def __init__(self) -> None:
        self.rows = defaultdict[bytes, list[Row]](list)
        self.removals: list[Frame] = []

    def add(self, table: bytes, rows: Iterable[Row]) -> None:
        self.rows[table] += rows

    def add_frame(self, frame: Frame, stored: bytes) -> None:
        if removes_something(frame):
            self.removals.append(frame)
        self.add(FRAMES, [(position_key(frame.position), stored)])

    def write(self, environment: Environment, txn: Txn) -> bool:
        """Whether it removed something that the file had."""
        for name, rows in self.rows.items():
            if name == LOOKUPS:  # An empty count deletes its row.
                table = environment.writable_table(txn, name)
                for key, count in rows:
                    _ = txn.put(key, count, db=table) if count else txn.delete(key, db=table)
            elif rows:
                cursor, in_order = (
                    txn.cursor(environment.writable_table(txn, name)),
                    name in HISTORY,
                )
                # A refused append is silent, and would mean that someone else has written.
                if cursor.putmulti(rows, append=in_order)[1] != len(rows) and in_order:
                    raise write_failed(environment.path, "another process has appended to it")
        return True in [carry_out(environment, txn, frame) for frame in self.removals]


class BulkWriter(Batch):
    """Takes any number of rows, and commits them a megabyte at a time."""

    def __init__(self, environment: Environment) -> None:
        super().__init__()
        self.environment = environment
        # Whether a later frame removed something that had already been added.
        self.has_removed = False
        self._size = 0

    def add(self, table: bytes, rows: Iterable[Row]) -> None:
        for row in rows:
            self.rows[table].append(row)
            self._size += len(row[0]) + len(row[1])
            if self._size > _COMMIT_BYTES:
                self.flush()

    def flush(self) -> None:
        self.has_removed |= self.environment.write(lambda txn: self.write(self.environment, txn))
        self.rows.clear()
        self.removals, self._size = [], 0
