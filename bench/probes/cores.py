"""Times work on a whole log in several processes."""

import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.synchronize import Barrier
from pathlib import Path

from graphfold.eventlog import EventLog
from graphfold.projections import replay

from ..checks import expect
from .watching import WAIT_SECONDS, Spent, spending


def fold(directory: Path, log: str, jobs: int) -> dict[str, float]:
    """Each process folds a share of the graphs. Views stay where they were folded."""
    context = multiprocessing.get_context("spawn")  # A forked child cannot use an open log.
    started = context.Barrier(jobs + 1)
    with ProcessPoolExecutor(jobs, context, _meet, (started,)) as pool:
        shares = [pool.submit(_replay_share, log, share, jobs) for share in range(jobs)]
        _meet(started)
        with spending() as spent:
            graphs = sum(share.result() for share in shares)
    return _rate(log, graphs, spent)


def verify(directory: Path, log: str, jobs: int) -> dict[str, float]:
    command = [sys.executable, "-m", "graphfold.cli", "verify", log, "--json", f"--jobs={jobs}"]
    with spending() as spent:
        process = subprocess.run(command, stdout=subprocess.PIPE)
    expect("verify's exit status", process.returncode, 0)
    return _rate(log, json.loads(process.stdout)["graphs"], spent)


def _meet(barrier: Barrier) -> None:
    barrier.wait(WAIT_SECONDS)


def _replay_share(log: str, share: int, shares: int) -> int:
    """The number of this share's graphs whose view shows all work completed."""
    with EventLog.open(log, readonly=True) as event_log:
        views = (replay(event_log, graph_id) for graph_id in event_log.graph_ids()[share::shares])
        return sum({row.state for row in view.readiness.work} == {"completed"} for view in views)


def _rate(log: str, graphs: int, spent: Spent) -> dict[str, float]:
    with EventLog.open(log, readonly=True) as event_log:
        expect("graphs", graphs, len(event_log.graph_ids()))
        return {"events_per_second": 1000 * event_log.position / spent.milliseconds}
