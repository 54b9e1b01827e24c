"""Building a log from an export."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable
from pathlib import Path

from ..errors import CorruptLog
from ..events import Event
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
            loader.add_payload(position, payload)

    with new_log(destination, index_segments) as loader:
        reader = ExportReader(lines)
        if reader.header.partial:
            problem = "the file holds only some graphs of a log"
            raise BadExport(reader.line, problem, "Import an export of the whole log.")
        for frame, stored in reader.frames(add_event):
            loader.add_frame(frame, stored)
        loader.flush()
        # The events that raised the log's format may have been pruned since.
        if reader.header.format > loader.format and not loader.log.pruned_count():
            problem = f"no event has the header's format {reader.header.format}"
            raise BadExport(reader.header_line, problem)
        line_numbers.append(reader.line)
        if fault := find_fault(loader.log):
            raise BadExport(line_numbers[bisect_left(positions, fault.position)], fault.problem)
        return Tip(loader.log.position, loader.log.head)
