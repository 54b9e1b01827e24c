"""The commands that make a file or a new log: export, import, backup, restore and report."""

import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, BinaryIO

from typer import Argument, Option

from ..eventlog import EventLog, GraphError
from ..eventlog.replica import restoring
from ..eventlog.replica.buckets import open_bucket
from ..eventlog.storage.tables import despite_compactions
from ..eventlog.transfer.archiving import is_archive
from ..eventlog.transfer.backup import back_up
from ..eventlog.transfer.copying import OnProgress, Tip
from ..eventlog.transfer.export import export_lines, graph_lines
from ..eventlog.transfer.importing import import_log
from ..eventlog.transfer.parsing import read_lines
from ..projections.reindex import index_segments
from ..projections.verify.log import find_fault
from . import terminal
from .exits import reading, reporting_errors
from .options import AsJson, GraphId, Log, OnlyGraph
from .report.page import render_report

_NEW_LOG = "A new or empty directory."

ExportFile = Annotated[
    Path | None,
    Option("--output", "-o", metavar="FILE", help="Default: standard output.", readable=False),
]
AlwaysJson = Annotated[bool, Option("--json", help="Changes nothing: an export is JSON Lines.")]
ReportFile = Annotated[
    Path, Option("--output", "-o", metavar="FILE", help="The page to write.", readable=False)
]


def export(
    path: Log, output: ExportFile = None, graph: OnlyGraph = None, as_json: AlwaysJson = False
) -> None:
    """Write the whole log, or one graph, as JSON Lines, with its content and its head."""

    def write() -> None:
        with (
            _create(output, log) if output else nullcontext(sys.stdout.buffer) as file,
            terminal.progress_bar("Exporting", wanted=not file.isatty()) as on_progress,
        ):
            lines = export_lines(log, on_progress) if graph is None else graph_lines(log, [graph])
            file.writelines(lines)

    with reading(path, graph) as log:
        # What went down a pipe cannot be taken back.
        if output and (output.is_file() or not output.exists()):
            despite_compactions(write)
        else:
            write()


def import_(
    source: Annotated[Path, Argument(metavar="FILE", help="An export, or - for standard input.")],
    destination: Annotated[Path, Argument(metavar="LOG", help=_NEW_LOG)],
    as_json: AsJson = False,
) -> None:
    """Rebuild a log, with the same head, from an export."""
    with reporting_errors(as_json):
        with (
            nullcontext(sys.stdin.buffer) if str(source) == "-" else source.open("rb") as file,
            terminal.progress_bar("Importing") as on_progress,
        ):
            check = partial(find_fault, on_progress=on_progress)
            tip = import_log(_lines(file, on_progress), destination, check, index_segments)
        _print_new_log("Imported", destination, tip, as_json)


def backup(
    path: Log,
    destination: Annotated[Path, Argument(metavar="DEST", help=_NEW_LOG)],
    as_json: AsJson = False,
) -> None:
    """Make a consistent copy of a log, also of a live one."""
    with reading(path, as_json=as_json) as log:
        with terminal.progress_bar("Copying") as on_progress:
            tip = back_up(log, destination, index_segments, on_progress)
        _print_new_log("Backed up", destination, tip, as_json)


def restore(
    url: Annotated[str, Argument(metavar="URL", help="The replica, such as s3://bucket/prefix.")],
    destination: Annotated[Path, Argument(metavar="LOG", help=_NEW_LOG)],
    as_json: AsJson = False,
) -> None:
    """Make a copy of a log from its replica, also beside a live writer."""
    with reporting_errors(as_json):
        with terminal.progress_bar("Restoring") as on_progress:
            tip = restoring.restore(open_bucket(url), destination, index_segments, on_progress)
        _print_new_log("Restored", destination, tip, as_json)


def report(path: Log, graph: GraphId, output: ReportFile, as_json: AsJson = False) -> None:
    """Write one self-contained HTML page about a graph."""
    with reading(path, graph, as_json) as log:
        with terminal.progress_bar("Drawing"):
            page = render_report(log, graph).encode()
        with _create(output, log) as file:
            file.write(page)
        if as_json:
            terminal.json_line({"ok": True, "path": _printable(output), "bytes": len(page)})
        else:
            terminal.line(f"Wrote {output} ({len(page):,} bytes). Open it in a browser.")


def _create(output: Path, log: EventLog) -> BinaryIO:
    if output.exists() and any(output.samefile(part) for part in log.path.glob("*.mdb")):
        raise GraphError("destination_exists", f"{output} is part of the log. Give another file.")
    if is_archive(output):
        raise GraphError("destination_exists", f"{output} is a prune's archive. Give another file.")
    # It holds what the log holds, so it is as private.
    return open(output, "wb", opener=partial(os.open, mode=0o600))


def _lines(file: BinaryIO, on_progress: OnProgress) -> Iterator[bytes]:
    done, size = 0, os.fstat(file.fileno()).st_size
    for number, line in enumerate(read_lines(file)):
        yield line
        done += len(line)
        if size and not number % 1000:  # A pipe has no size.
            on_progress(done, size)


def _print_new_log(verb: str, path: Path, tip: Tip, as_json: bool) -> None:
    if as_json:
        terminal.json_line(
            {"ok": True, "path": _printable(path), "position": tip.position, "head": tip.head}
        )
    else:
        terminal.line(f"{verb} to {path}")
        terminal.line(f"position  {tip.position}")
        terminal.line(f"head      {tip.head}")


def _printable(path: Path) -> str:
    return terminal.visible(str(path))
