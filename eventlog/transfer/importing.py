"""Building a log from an export."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable
from pathlib import Path

from ..errors import CorruptLog
from ..events import Event
from ..storage.connection import FORMAT_KEY, META, PAYLOADS, noted
from ..storage.index import position_key
from ..storage.reader import EventLog
from .backup import IndexSegments, new_log
from .copying import Tip
from .parsing import BadExport, ExportReader

__all__ = ["BadExport", "import_log"]

# The admission rules lie a layer above.
FindFault = Callable[[EventLog], CorruptLog | None]


def import_log(
    lines: Iterable[bytes], destination: Path, find_fault: FindFault, index_segments: IndexSegments
) -> Tip:
    positions, line_numbers = array("q"), array("q")

    def add_event(position: int, event: Event, payload: bytes | None) -> None:
        positions.append(position)
        line_numbers.append(reader.line)
        if payload is not None:
            rows.add(PAYLOADS, [(position_key(position), payload)])

    with new_log(destination, index_segments) as (log, rows):
        reader = ExportReader(lines)
        if reader.header.partial:
            problem = "the file holds only some graphs of a log"
            raise BadExport(reader.line, problem, "Import an export of the whole log.")
        for frame, stored in reader.frames(add_event):
            rows.add_frame(frame, stored)
        rows.add(META, noted(FORMAT_KEY, reader.header.format))
        rows.flush()
        line_numbers.append(reader.line)
        if fault := find_fault(log):
            raise BadExport(line_numbers[bisect_left(positions, fault.position)], fault.problem)
        return Tip(log.position, log.head)
