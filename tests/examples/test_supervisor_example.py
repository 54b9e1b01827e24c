import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import PATIENCE

from graphfold.eventlog import EventLog
from graphfold.projections import replay

EXAMPLE = Path(__file__).parents[2] / "examples" / "supervisor.py"
REPORT = """\
Eastport: 5.4 m, from 3 readings
Northquay: 3.1 m, from 3 readings
Southbay: 1.3 m, from 3 readings
"""
KILLED_BY_AN_AGENT = """
import os, runpy, signal, sys
example = runpy.run_path(sys.argv[1])
example["AGENTS"][sys.argv[3]] = lambda run: os.kill(os.getpid(), signal.SIGKILL)
example["main"](sys.argv[2])
"""


@pytest.fixture
def python(tmp_path):
    return lambda *arguments: subprocess.run(
        [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE
    )


def view_of(log_path):
    with EventLog.open(log_path, readonly=True) as log:
        return replay(log, "tides")


def test_it_replaces_follows_up_and_finishes_and_a_rerun_adds_nothing(python, log_path):
    first = python(EXAMPLE, log_path)
    assert first.stdout.endswith(REPORT), first.stderr
    view = view_of(log_path)
    work = {row.work_id: row for row in view.schedule.work}
    assert work["Southbay"].status == "superseded"
    assert work["Northquay archive"].operator == "Northquay"
    assert view.schedule.finish.result_ids == ("report",)
    assert python(EXAMPLE, log_path).stdout == REPORT
    assert view_of(log_path) == view


@pytest.mark.parametrize("agent", ["archive", "writer"])
def test_a_rerun_resumes_after_a_kill(python, log_path, agent):
    killed = python("-c", KILLED_BY_AN_AGENT, EXAMPLE, log_path, agent)
    assert killed.returncode == -signal.SIGKILL
    done = {row for row in view_of(log_path).readiness.work if row.state == "completed"}
    resumed = python(EXAMPLE, log_path)
    assert resumed.stdout.endswith(REPORT), resumed.stderr
    assert "read every gauge" not in resumed.stdout
    after = view_of(log_path).readiness.work
    assert done <= set(after)
    assert len(after) == 6
