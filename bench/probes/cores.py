"""Times work on a whole log in several processes, including the time that they take to start."""

import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from graphfold.eventlog import EventLog
from graphfold.projections import replay

from ..checks import expect
from .watching import Spent, spending


def fold(directory: Path, log: str, jobs: int) -> dict[str, float]:
    """As `verify --jobs` does, this process takes one share. Views stay where they were folded."""
    context = multiprocessing.get_context("spawn")  # A forked child cannot use an open log.
    with spending() as spent, ProcessPoolExecutor(jobs, context) as pool:
        elsewhere = [pool.submit(_replay_share, log, share, jobs) for share in range(1, jobs)]
        graphs = _replay_share(log, 0, jobs) + sum(share.result() for share in elsewhere)
    return _rate(log, graphs, spent)


def verify(directory: Path, log: str, jobs: int) -> dict[str, float]:
    command = [sys.executable, "-m", "graphfold.cli", "verify", log, "--json", f"--jobs={jobs}"]
    with spending() as spent:
        process = subprocess.run(command, stdout=subprocess.PIPE)
    expect("verify's exit status", process.returncode, 0)
    return _rate(log, json.loads(process.stdout)["graphs"], spent)


def _replay_share(log: str, share: int, shares: int) -> int:
    """The number of this share's graphs whose view shows all work completed."""
    with EventLog.open(log, readonly=True) as event_log:
        views = (replay(event_log, graph_id) for graph_id in event_log.graph_ids()[share::shares])
        return sum({row.state for row in view.readiness.work} == {"completed"} for view in views)


def _rate(log: str, graphs: int, spent: Spent) -> dict[str, float]:
    with EventLog.open(log, readonly=True) as event_log:
        expect("graphs", graphs, len(event_log.graph_ids()))
        return {"events_per_second": 1000 * event_log.position / spent.milliseconds}
