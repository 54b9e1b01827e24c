"""Random agents, with a new attempt forced at every point by a wait, a retry or a kill.

Each run must take the path that it first took, and repeat no finished effect. The guard must stay
silent until an edit is planted, and then fire before any effect. GRAPHFOLD_AGENTS sets the number
of programs. A seed fixes a program and what interrupts it, but not how its tasks interleave.
"""

import asyncio
import os
import signal
from pathlib import Path

import pytest
from random_agents.hosting import Program, run_programs
from random_agents.lanes import GRAMMAR
from random_agents.mortal_host import restored

from graphfold.eventlog import EventLog
from graphfold.projections import verify

HERE = Path(__file__).parent
AGENTS = int(os.environ.get("GRAPHFOLD_AGENTS", "160"))
AT_ONCE = min(AGENTS // 2, 200)


def check(log_path, faults):
    assert not faults, f"{len(faults)} programs failed. The shortest: {min(faults, key=len)}"
    with EventLog.open(log_path, readonly=True) as log:
        verify(log)


@pytest.mark.parametrize("first", range(0, AGENTS, AT_ONCE))
def test_each_run_retraces_its_path_until_it_is_edited(log_path, first):
    programs = [Program(seed) for seed in range(first, first + AT_ONCE)]
    own_executor = first // AT_ONCE % 4 == 1
    check(log_path, asyncio.run(run_programs(log_path, programs, own_executor)))
    assert sum(program.outcome == "completed" for program in programs) > len(programs) / 2


def test_the_first_programs_use_every_construct():
    kinds = {node.kind for seed in range(160) for node in Program(seed).root.walk()}
    assert kinds == GRAMMAR.keys()


def test_each_run_retraces_its_path_after_real_kills(start_python, tmp_path, log_path):
    kills = 3 + AGENTS // 1000
    trace, seeds = tmp_path / "trace", range(10**6, 10**6 + 10 * kills)
    for _ in range(kills):
        host = start_python(
            *("-m", "random_agents.mortal_host", log_path, trace, seeds.start, seeds.stop),
            30,
            env={"PYTHONPATH": os.pathsep.join(map(str, [HERE, HERE.parent]))},
        )
        assert host.wait() == -signal.SIGKILL, host.stderr
    programs = restored(seeds, trace)
    check(log_path, asyncio.run(run_programs(log_path, programs, edits=False)))
