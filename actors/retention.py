"""Pruning, as its caller does it: choose and archive by reading, then commit in small batches.

The store is asked only for those commits, so it loads no graph, and the caller may be any process.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import TypeVar

import msgspec

from ..eventlog.errors import GraphError, Pruned
from ..eventlog.events import GraphPaused
from ..eventlog.identity import identity_key
from ..eventlog.limits import check_optional_id, check_reason, check_time
from ..eventlog.storage.index import KEEPS_MORE, OPEN_WAKE, UNFINISHED, WAITING
from ..eventlog.storage.pruning import Prune, PruneOutcome, PrunePlan, plan_pruning
from ..eventlog.storage.reader import EventLog
from ..eventlog.storage.tables import CompactedMeanwhile
from ..eventlog.transfer.archiving import new_archive_path, write_archive
from ..eventlog.transfer.copying import OnProgress, no_progress
from ..projections.listing import counts_of
from ..projections.search import latest_of
from ..projections.state.checks.erasure import may_be_pruned
from ..projections.state.graph import GraphState
from ..projections.state.load import load_graph

# How long to wait for a verify, export or backup that still needs the rows.
PATIENCE_SECONDS = 30.0

_POLL_SECONDS = 0.05
_GRAPHS_AT_ONCE = 200
_SPANS_AT_ONCE = 2_000
_MAY_BE_UNFINISHED = UNFINISHED | OPEN_WAKE | KEEPS_MORE | sum(WAITING.values())

T = TypeVar("T")
Commit = Callable[[Prune], PruneOutcome]
# The position of a graph's last frame, and its id.
_Idle = tuple[int, str]


class PruneReport(msgspec.Struct, frozen=True):
    """`leftovers` are pruned, but a long reader kept their rows. The next prune deletes those."""

    pruned: list[str]
    leftovers: list[str]


def prune(
    log: EventLog,
    commit: Commit,
    idle_before: float | datetime,
    archive: str | os.PathLike[str] | None = None,
    by: str | None = None,
    reason: str = "",
    on_progress: OnProgress = no_progress,
) -> PruneReport:
    by, reason = check_optional_id(by, "by"), check_reason(reason)
    target = None if archive is None else new_archive_path(archive)
    idle = _idle_graphs(log, idle_before, on_progress)
    if target is not None:
        commit(Prune((), ()))  # If this process may not write, that shows before there is a file.
        idle = _archive(log, idle, target, on_progress)
    pruned: list[str] = []
    # An earlier prune may have been killed, or held up.
    leftovers = _remove([graph_id for graph_id, _ in log.summaries(pruned=True)], commit, 0)
    for plans in _batches(log, _counted(idle, on_progress)):
        done = list(commit(Prune(plans, (), by, reason)).pruned)
        if skipped := tuple(plan for plan in plans if plan.graph_id not in done):
            # A drive lets go of its graph a moment after it has answered those who wait for it.
            time.sleep(_POLL_SECONDS)
            done += commit(Prune(skipped, (), by, reason)).pruned
        pruned += done
        leftovers += _remove(done, commit, 0)
    leftovers = _remove(leftovers, commit, PATIENCE_SECONDS)
    with contextlib.suppress(GraphError):  # The next writer compacts, then.
        commit(Prune(is_last=True))
    return PruneReport(sorted(pruned, key=identity_key), leftovers)


def graphs_to_prune(
    log: EventLog, idle_before: float | datetime, on_progress: OnProgress = no_progress
) -> list[str]:
    idle = _idle_graphs(log, idle_before, on_progress)
    return sorted((graph_id for _, graph_id in idle), key=identity_key)


def _idle_graphs(log: EventLog, idle_before: object, on_progress: OnProgress) -> list[_Idle]:
    """Oldest first, so that a batch frees pages that lie together."""
    limit = check_time(idle_before, "idle_before")
    found = sorted((log.last_frame_position(name), name, bits) for name, bits in log.summaries())
    return [each[:2] for each in _counted(found, on_progress) if _is_idle(log, *each, limit)]


def _is_idle(log: EventLog, last_frame: int, graph_id: str, summary: int, limit: float) -> bool:
    try:
        if log.pruned_at(graph_id) or log.frame_at(last_frame).time >= limit:
            return False
        if not summary & _MAY_BE_UNFINISHED and not _was_paused(log, graph_id):
            return True  # So most graphs need no fold, and the largest no memory.
        state = load_graph(log, graph_id)
        return may_be_pruned(state) and not _has_mail_for_its_run(log, state)
    except GraphError:
        if log.pruned_at(graph_id):  # By another caller, just now.
            return False
        raise


def _has_mail_for_its_run(log: EventLog, state: GraphState) -> bool:
    if not (state.run and state.mail and state.mail.waiting):
        return False
    with contextlib.suppress(GraphError):  # The run's latest graph was pruned.
        return latest_of(log, state.run.run).state in ("running", "waiting")
    return False


def _was_paused(log: EventLog, graph_id: str) -> bool:
    """The summary of a paused graph does not show the work that it holds back."""
    return any(GraphPaused in map(type, frame.events) for frame in log.frames(graph_id))


def _archive(log: EventLog, idle: list[_Idle], target: Path, progress: OnProgress) -> list[_Idle]:
    """Returns the graphs that are in it."""
    while True:
        try:
            write_archive(log, (graph_id for _, graph_id in _counted(idle, progress)), target)
        except (Pruned, CompactedMeanwhile):  # By another caller, just now.
            idle = [each for each in idle if not log.pruned_at(each[1])]
        else:
            return idle


def plan_with_counts(log: EventLog, graph_id: str) -> PrunePlan:
    plan = plan_pruning(log, graph_id)
    counts = counts_of(load_graph(log, graph_id, plan.position), log.payload)
    return msgspec.structs.replace(plan, counts={key: str(n) for key, n in counts.items()})


def _batches(log: EventLog, idle: Iterator[_Idle]) -> Iterator[tuple[PrunePlan, ...]]:
    batch: list[PrunePlan] = []
    spans = 0
    for last_frame, graph_id in idle:
        try:
            plan = plan_with_counts(log, graph_id)
        except Pruned:
            continue
        # Otherwise it was used since it was chosen, and the archive may lack that.
        if plan.last_frame == last_frame:
            batch.append(plan)
            spans += len(plan.spans)
        if len(batch) == _GRAPHS_AT_ONCE or spans >= _SPANS_AT_ONCE:
            yield tuple(batch)
            batch, spans = [], 0
    if batch:
        yield tuple(batch)


def _remove(graph_ids: list[str], commit: Commit, patience: float) -> list[str]:
    """Delete the graphs' rows. Returns those that a reader kept for longer than `patience`."""
    left = list(graph_ids)
    while left:
        outcome = commit(Prune((), tuple(left[:_GRAPHS_AT_ONCE])))
        left[:_GRAPHS_AT_ONCE] = outcome.leftovers
        if outcome.is_held_up:
            if patience <= 0:
                break
            time.sleep(_POLL_SECONDS)
            patience -= _POLL_SECONDS
    return left


def _counted(graphs: list[T], on_progress: OnProgress) -> Iterator[T]:
    for done, each in enumerate(graphs):
        on_progress(done, len(graphs))
        yield each
