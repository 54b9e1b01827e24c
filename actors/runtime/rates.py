"""The last start under each rate, for the next process that leads.

It lies beside the log, since a commit before each call would double the cost of a step, and a prune
must not reset a rate. Without the file, each rate allows one start too early.
"""

import contextlib
import struct
from collections.abc import Callable
from pathlib import Path

from ...eventlog.lookups import PREFIX_BYTES
from ...eventlog.storage.locks import DATA_FILE, copy_access

RATES_FILE = "rates"
# A share's key, the time of a start, and the seconds until the next.
_ROW = struct.Struct(f"<{PREFIX_BYTES}sdd")
# No process takes over sooner than this.
_SHORTEST_SECONDS = 0.002


class Rates:
    """For whoever holds the writer's lock."""

    def __init__(self, directory: Path, clock: Callable[[], float]) -> None:
        self._path, self._clock, self._room = directory / RATES_FILE, clock, 0

    def starts(self, steady: float) -> dict[bytes, tuple[float, float]]:
        """With their times on a clock that now reads `steady`."""
        now = self._clock()
        return {key: (steady - max(now - at, 0.0), gap) for key, at, gap in self._pending(now)}

    def keep(self, key: bytes, interval: float) -> None:
        if interval < _SHORTEST_SECONDS:
            return
        now = self._clock()
        with contextlib.suppress(OSError):  # The store reports a disk that is full.
            if not self._room:
                rows, new = self._pending(now), self._path.with_suffix(".new")
                new.write_bytes(b"".join(_ROW.pack(*row) for row in rows))
                copy_access(self._path.with_name(DATA_FILE), new)
                new.replace(self._path)
                self._room = len(rows) + 4096
            room, self._room = self._room, 0  # So a torn row is cut off next time.
            with self._path.open("ab") as file:
                file.write(_ROW.pack(key, now, interval))
            self._room = room - 1

    def _pending(self, now: float) -> list[tuple[bytes, float, float]]:
        data = self._path.read_bytes() if self._path.exists() else b""
        rows = _ROW.iter_unpack(data[: len(data) - len(data) % _ROW.size])
        return [row for row in {row[0]: row for row in rows}.values() if row[1] + row[2] > now]
