"""How much of the source one plain step runs through, in all threads."""

import sys
import threading
from pathlib import Path

from graphfold import actors

SOURCE = Path(actors.__file__).parents[1]
PACKAGES = ("actors", "eventlog", "projections")


def test_a_step_runs_through_few_files(run_agent):
    seen, steps = set(), []

    def profile(frame, event, _):
        if steps and event == "call":
            steps[-1].add(frame.f_code.co_filename)

    def agent(run):
        for number in range(30):
            steps.append(set())
            run.step(f"step {number}", str)
        # What every step has is the path. The rest is a first use, or a timer beside it.
        seen.update(set.intersection(*steps[10:]))

    threading.setprofile(profile)
    try:
        run_agent(agent)
    finally:
        threading.setprofile(sys.getprofile())
    ours = {Path(name).relative_to(SOURCE) for name in seen if Path(name).is_relative_to(SOURCE)}
    files = sorted(path.as_posix() for path in ours if path.parts[0] in PACKAGES)
    assert {"actors/run/pacer.py", "eventlog/storage/writer.py"} <= set(files)
    assert len([name for name in files if name.startswith("actors/run/")]) <= 10, files
    assert len(files) <= 60, files
