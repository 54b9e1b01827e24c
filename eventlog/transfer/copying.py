"""Reading whole frames out of a log, checked, for a copy of any kind."""

from collections.abc import Callable, Iterator

import msgspec

from ..errors import Erased, corrupt
from ..events import payload_digest
from ..frames import GENESIS, Frame, unpack_frame
from ..storage.batch import Batch
from ..storage.connection import PAYLOADS
from ..storage.erasure import erasure_mark, tombstone_of
from ..storage.gaps import Gaps, Links
from ..storage.index import position_key
from ..storage.owed import removals_after
from ..storage.reader import EventLog

# Told how much is done, and of what total.
OnProgress = Callable[[int, int], None]


class Tip(msgspec.Struct, frozen=True):
    position: int
    head: str


def no_progress(done: int, total: int) -> None:
    pass


class Chain:
    """The log's frames past `after`, up to `end` or its end as it is now, and their content.

    Damage raises. Use it inside `scanning`.
    """

    def __init__(
        self, log: EventLog, on_progress: OnProgress, end: int | None = None, after: int = 0
    ) -> None:
        self._log = log
        self._on_progress = on_progress
        self._end = log.position if end is None else end
        self._may_grow = end is None
        tombstones = filter(tombstone_of, removals_after(log, after)) if after else log.tombstones()
        self._gaps = Gaps(frame for frame in tombstones if frame.position <= self._end)
        self._links = Links(self._gaps, after)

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
                if links.position >= self._end:
                    break
            if links.position == reached:
                raise corrupt(reached + 1, "its frame is missing")

    def content(self, position: int, expected: bytes | None) -> bytes | Erased | None:
        content = content_at(self._log, position, expected)
        if isinstance(content, Erased) and self._may_grow and content.removal.position > self._end:
            # Erased just now. A copy must hold the erasure too, and the whole of its commit.
            self.extend()
        return content

    def copy_into(self, batch: Batch, after_each: Callable[[Frame], None] | None = None) -> None:
        for frame, stored in self.frames():
            for position, event in enumerate(frame.events, frame.position):
                content = self.content(position, payload_digest(event))
                if isinstance(content, Erased):
                    content = erasure_mark(content.removal.position)
                if content is not None:
                    batch.add(PAYLOADS, [(position_key(position), content)])
            batch.add_frame(frame, stored)
            if after_each is not None:
                after_each(frame)


def content_at(log: EventLog, position: int, expected: bytes | None) -> bytes | Erased | None:
    try:
        return log.payload(position, expected)
    except Erased as erased:
        return erased
