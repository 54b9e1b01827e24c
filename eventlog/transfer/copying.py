"""Reading whole frames out of one log, and building a new log from them."""

from collections.abc import Callable, Iterator

import msgspec

from ..errors import Erased, corrupt
from ..events import payload_digest
from ..frames import GENESIS, Frame, unpack_frame
from ..storage.connection import FORMAT_KEY, FORMATS, Txn
from ..storage.erasure import carry_out, erasure_mark, removes_something
from ..storage.gaps import Gaps, Links
from ..storage.index import position_key
from ..storage.reader import EventLog
from ..storage.writer import format_needed

# Told how much is done, and of what total.
OnProgress = Callable[[int, int], None]
Rows = list[tuple[bytes, bytes]]

# A larger sync would hold up those of a writer on the same disk.
_COMMIT_BYTES = 1 << 20


class Tip(msgspec.Struct, frozen=True):
    position: int
    head: str


def no_progress(done: int, total: int) -> None:
    pass


class Chain:
    """The log's frames up to `end`, or its end as it is now, and their content. Damage raises.

    Use it inside `scanning`.
    """

    def __init__(self, log: EventLog, on_progress: OnProgress, end: int | None = None) -> None:
        self._log = log
        self._on_progress = on_progress
        self._end = log.position if end is None else end
        self._gaps = Gaps(frame for frame in log.tombstones() if frame.position <= self._end)
        self._links = Links(self._gaps)

    @property
    def tip(self) -> Tip:
        """Of the frames so far."""
        return Tip(self._links.position, (self._links.head or GENESIS).hex())

    def extend(self) -> None:
        """Let `frames` go on to the log's end as it is now."""
        self._end = self._log.position

    def frames(self) -> Iterator[tuple[Frame, bytes]]:
        links, gaps = self._links, self._gaps
        while (reached := links.position) < self._end:
            for page in self._log.stored_pages(reached):
                for start, stored in page:
                    if reached < start <= self._end and not (gaps and gaps.at(start)):
                        frame = unpack_frame(start, stored)
                        links.follow(frame, stored)
                        yield frame, stored
                self._on_progress(links.position, self._end)
            if links.position == reached:
                raise corrupt(reached + 1, "its frame is missing")

    def content(self, position: int, expected: bytes | None) -> bytes | Erased | None:
        content = content_at(self._log, position, expected)
        if isinstance(content, Erased) and content.removal.position > self._end:
            # Erased just now. A copy must hold the erasure too, and the whole of its commit.
            self.extend()
        return content


def content_at(log: EventLog, position: int, expected: bytes | None) -> bytes | Erased | None:
    try:
        return log.payload(position, expected)
    except Erased as erased:
        return erased


class Loader:
    """Appends frames and payloads that are already encoded, a megabyte a commit."""

    def __init__(self, log: EventLog) -> None:
        self.log = log
        # Whether a later frame removed something that had already been added.
        self.has_removed = False
        self._frames: Rows = []
        self._payloads: Rows = []
        self._removals: list[Frame] = []
        self._size = 0
        self.format = FORMATS[0]

    def add_frame(self, frame: Frame, stored: bytes) -> None:
        self.format = max(self.format, format_needed([frame]))
        if removes_something(frame):
            self._removals.append(frame)
        self._add(self._frames, frame.position, stored)

    def add_payload(self, position: int, payload: bytes) -> None:
        self._add(self._payloads, position, payload)

    def flush(self) -> None:
        environment = self.log.environment

        def write(txn: Txn) -> None:
            for table, rows in (
                (environment.frames, self._frames),
                (environment.payloads, self._payloads),
            ):
                if txn.cursor(table).putmulti(rows, append=True)[1] != len(rows):
                    raise ValueError("rows must be added in the order of their positions")
            for frame in self._removals:
                self.has_removed |= carry_out(environment, txn, frame)
            self.write_more(txn)
            txn.put(FORMAT_KEY, b"%d" % self.format, db=environment.meta)

        environment.write(write)
        self._frames, self._payloads, self._removals, self._size = [], [], [], 0

    def write_more(self, txn: Txn) -> None:
        """What a subclass adds to each commit."""

    def _add(self, rows: Rows, position: int, data: bytes) -> None:
        rows.append((position_key(position), data))
        self._size += len(data)
        if self._size > _COMMIT_BYTES:
            self.flush()


def copy_frames(chain: Chain, loader: Loader) -> None:
    for frame, stored in chain.frames():
        for position, event in enumerate(frame.events, frame.position):
            content = chain.content(position, payload_digest(event))
            if isinstance(content, Erased):
                content = erasure_mark(content.removal.position)
            if content is not None:
                loader.add_payload(position, content)
        loader.add_frame(frame, stored)
