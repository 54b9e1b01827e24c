"""The commands that take things out of a log: forget, prune, compact and detach."""

import time
from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, Option

from ..actors import retention
from ..actors.remote.hostless import compact_log
from ..eventlog import EventLog
from ..eventlog.limits import invalid
from ..eventlog.replica import attaching
from ..eventlog.storage.opening import log_directory, require_log
from ..eventlog.storage.owed import oldest_owed_removal
from . import terminal
from .exits import reporting_errors
from .options import AsJson, GraphId, Log
from .runs import or_in_bulk, seconds_of
from .verify import OWED
from .writing import By, Reason, author_of, changing, connected

AnyWork = Annotated[str | None, Argument(metavar="[WORK]", help="Default: the whole graph.")]
IdleFor = Annotated[
    str, Option(metavar="TIME", help="How long a graph has had no event, such as 90d, 12h or 30m.")
]
Archive = Annotated[
    Path | None,
    Option(metavar="FILE", help="First write the graphs to this new file.", readable=False),
]
DryRun = Annotated[bool, Option("--dry-run", help="List the graphs, and change nothing.")]

_IDS_SHOWN = 20


@or_in_bulk
def forget(
    path: Log,
    graph: GraphId,
    work: AnyWork = None,
    by: By = None,
    reason: Reason = "",
    as_json: AsJson = False,
) -> None:
    """Erase the content of one work item, or of a whole graph."""
    with changing(path, graph, by, reason, as_json) as change:
        erased = change.graph.forget(work, **change.author)
        is_owed = _is_owed(path)
        if as_json:
            facts = {"graph_id": graph, "work_id": work, "erased": erased}
            terminal.json_line({"ok": True, **facts, "compaction_owed": is_owed})
            return
        what = f"graph {graph}" if work is None else f"work {work} in graph {graph}"
        terminal.line(f"Erased {terminal.plural(erased, 'payload')} of {what}.")
        _print_owed(is_owed)


def prune(
    path: Log,
    idle_for: IdleFor,
    archive: Archive = None,
    dry_run: DryRun = False,
    by: By = None,
    reason: Reason = "",
    as_json: AsJson = False,
) -> None:
    """Remove the graphs that have ended and have been idle for some time."""
    with connected(path, as_json) as backend:
        log, idle_before = backend.log, max(0.0, time.time() - _seconds(idle_for))
        with terminal.progress_bar("Pruning") as on_progress:
            if dry_run:
                chosen = retention.graphs_to_prune(log, idle_before, on_progress)
                report = retention.PruneReport(chosen, [])
            else:
                report = retention.prune(
                    log, backend.prune, idle_before, archive, author_of(by), reason, on_progress
                )
        is_owed = _is_owed(path)
        if as_json:
            facts = {"dry_run": dry_run, **msgspec.structs.asdict(report)}
            terminal.json_line({"ok": True, **facts, "compaction_owed": is_owed})
        else:
            _print_pruned(report, None if dry_run else archive, dry_run, is_owed)


def compact(path: Log, as_json: AsJson = False) -> None:
    """Rewrite the log's file without what was erased or pruned, also beside a live host."""
    with reporting_errors(as_json):
        with terminal.progress_bar("Compacting") as on_progress:
            done = compact_log(path, on_progress)
        if as_json:
            terminal.json_line({"ok": True, **msgspec.structs.asdict(done)})
            return
        terminal.line(f"Compacted {path} from {done.bytes_before:,} to {done.bytes_after:,} bytes")
        terminal.line(f"position  {done.position}")
        terminal.line(f"head      {done.head}")


def detach(path: Log, as_json: AsJson = False) -> None:
    """Go on without the log's replica, whose objects stay as they are. Stop the host first."""
    with reporting_errors(as_json):
        require_log(log_directory(path))
        with EventLog.open(path) as log:
            had_one = attaching.detach(log)
        if as_json:
            terminal.json_line({"ok": True, "detached": had_one})
        else:
            terminal.line(
                f"The log at {path} {'no longer has a' if had_one else 'has no'} replica."
            )


def _is_owed(path: Path) -> bool:
    with EventLog.open(path, readonly=True) as log:
        return oldest_owed_removal(log) is not None


def _print_owed(is_owed: bool) -> None:
    terminal.line((OWED if is_owed else "The bytes have left the log's file.", "dim"))


def _seconds(duration: str) -> float:
    if (seconds := seconds_of(duration)) is None:
        raise invalid("--idle-for", duration, "a number and one of s, m, h, d or w, such as 90d")
    return seconds


def _print_pruned(
    report: retention.PruneReport, archive: Path | None, dry_run: bool, is_owed: bool
) -> None:
    count = terminal.plural(len(report.pruned), "graph")
    terminal.line(f"Would prune {count}." if dry_run else f"Pruned {count}.")
    for graph_id in report.pruned[:_IDS_SHOWN]:
        terminal.line(f"  {graph_id}")
    if len(report.pruned) > _IDS_SHOWN:
        terminal.left_out(f"{len(report.pruned) - _IDS_SHOWN:,} more, which --json lists")
    if archive is not None:
        terminal.line(f"The archive is {archive}. `graphfold verify --archive` proves it.")
    if report.leftovers and is_owed:
        terminal.line(
            f"A running verify, export or backup kept the rows of "
            f"{terminal.plural(len(report.leftovers), 'graph')}. They go with the bytes."
        )
    if report.pruned and not dry_run:
        _print_owed(is_owed)
