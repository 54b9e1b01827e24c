"""Whether the data file may still hold bytes that were erased or pruned.

The frames say what was removed, and `meta` says up to which position that has left the file. So the
answer survives a kill, and is right for what an earlier release wrote.
"""

from collections.abc import Iterator

from ..frames import Frame, unpack_frame
from .connection import CLEAN_KEY
from .erasure import may_remove_something, removes_something
from .reader import EventLog


def oldest_owed_removal(log: EventLog) -> Frame | None:
    if log.format == 1:  # It has no event that removes anything, and no note that says so.
        return None
    return next(removals_after(log, log.noted_position(CLEAN_KEY)), None)


def removals_after(log: EventLog, after: int) -> Iterator[Frame]:
    for page in log.stored_pages(after):
        for position, stored in page:
            if position > after and may_remove_something(stored):
                frame = unpack_frame(position, stored)
                if removes_something(frame):
                    yield frame
