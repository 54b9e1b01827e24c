"""`graphfold verify`."""

import multiprocessing
import os
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Annotated

import msgspec
from typer import Option

from ..eventlog import EventLog, GraphError
from ..eventlog.storage.erasure import removal_of
from ..projections.verify.log import Verified, verify_in_shares
from ..projections.verify.scan import Findings, ScanShare, scan_share
from . import terminal
from .exits import reading
from .options import AsJson, Log

Head = Annotated[
    str | None,
    Option(metavar="HASH", help="A head noted earlier, which the log must still contain."),
]
Archives = Annotated[
    list[Path] | None,
    Option("--archive", metavar="FILE", help="Prove pruned graphs from this archive. Repeatable."),
]
Jobs = Annotated[
    int, Option(ge=0, le=256, metavar="N", help="Judge graphs in N processes; 0 for all cores.")
]

OWED = (
    "Erased or pruned bytes are still in the log's file. A host removes them within the hour, "
    "and `graphfold compact` now."
)
_UNPROVED_SHOWN = 10


def verify(
    path: Log, head: Head = None, archives: Archives = None, jobs: Jobs = 1, as_json: AsJson = False
) -> None:
    """Check the chain, the payloads, the rules and the indexes."""
    with reading(path, as_json=as_json) as log:
        count, elsewhere = jobs or os.cpu_count() or 1, partial(_in_processes, log)
        with terminal.progress_bar("Verifying") as on_progress:
            found, prunes = verify_in_shares(
                log, head, archives or (), on_progress, count, elsewhere
            )
        unproved = map(log.frame_at, sorted(prunes))
        if as_json:
            listed = [
                {"graph_id": frame.graph_id, **msgspec.structs.asdict(removal_of(frame))}
                for frame in unproved
            ]
            terminal.json_line({"ok": True, **msgspec.structs.asdict(found), "unproved": listed})
            return
        _print_summary(found, log.copied_at)
        for _, frame in zip(range(_UNPROVED_SHOWN), unproved, strict=False):
            terminal.line(f"  {frame.graph_id}  pruned {removal_of(frame).describe()}")
        if len(prunes) > _UNPROVED_SHOWN:
            terminal.left_out(f"{len(prunes) - _UNPROVED_SHOWN:,} more, which --json lists")
        _print_head(found)


def _print_summary(found: Verified, copied_at: int) -> None:
    plural = terminal.plural
    counts = {
        "event": found.position - found.pruned_events,
        "frame": found.frames,
        "payload": found.payloads,
        "graph": found.graphs,
    }
    summary = ", ".join(plural(count, noun) for noun, count in counts.items())
    terminal.line(("ok", "bold green"), f"        {summary}")
    terminal.line(f"position  {found.position}")
    terminal.line(f"head      {found.head}")
    if copied_at:
        terminal.line(f"copy      of another log, as that stood at position {copied_at}")
    if found.erased_payloads:
        terminal.line(f"erased    {plural(found.erased_payloads, 'payload')}, as the log records")
    if found.pruned_graphs:
        pruned = f"{plural(found.pruned_events, 'event')} of {plural(found.pruned_graphs, 'graph')}"
        proved = "" if found.unproved_graphs else ", all proved from archives"
        terminal.line(f"pruned    {pruned}{proved}")
    if found.compaction_owed:
        terminal.line(("Compaction owed.", "bold yellow"), f" {OWED}")
    if found.leftover_graphs:
        terminal.line(
            f"Rows of {plural(found.leftover_graphs, 'pruned graph')} are yet to be deleted. "
            "The next prune or compact does that."
        )
    if found.unproved_graphs:
        terminal.line(
            ("Not proved", "bold yellow"),
            f" without --archive: what the {plural(found.unproved_events, 'event')} of "
            f"{plural(found.unproved_graphs, 'pruned graph')} said, that their work had ended, "
            "and that no other graph's last events went with them.",
        )


def _print_head(found: Verified) -> None:
    at, first = found.noted_head_at, found.noted_head_proves_from
    if at is None:
        advice = "Keep this head elsewhere: only --head shows a cut-off or rewritten log."
        terminal.line((advice, "dim"))
        return
    terminal.line(f"The log had the given head at position {at}.")
    if first is not None and first > 1:
        terminal.line(
            ("Not proved", "bold yellow"),
            f" by that head: anything before position {first}, where a later prune has cut the "
            "chain. Give that prune's archive with --archive.",
        )


@contextmanager
def _in_processes(log: EventLog, shares: list[ScanShare]) -> Generator[Iterator[Findings]]:
    context = multiprocessing.get_context("spawn")  # A forked child cannot use an open log.
    with ExitStack() as stack:
        answers: list[Connection] = []
        for share in shares:
            ours, theirs = context.Pipe(duplex=False)
            with theirs:
                process = context.Process(target=_scan, args=(str(log.path), share, theirs))
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            answers.append(stack.enter_context(ours))
        yield map(_findings, answers)


def _scan(path: str, share: ScanShare, answer: Connection) -> None:
    try:
        answer.send(scan_share(path, share))
    except GraphError as error:
        answer.send(GraphError(error.reason, error.message))


def _findings(answer: Connection) -> Findings:
    try:
        found: Findings | GraphError = answer.recv()
    except EOFError:
        found = GraphError(
            "log_unreadable", "a process that was checking the log died. Try again without --jobs."
        )
    if isinstance(found, GraphError):
        raise found
    return found
