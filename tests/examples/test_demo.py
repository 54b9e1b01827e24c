import os
import shlex
import subprocess
import sys

from support import PATIENCE
from support.hosting import REPOSITORY


def run(command, tmp_path):
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, env=env)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_demo_is_killed_twice_meets_an_edit_and_repeats_nothing(tmp_path):
    printed = run([sys.executable, REPOSITORY / "examples" / "demo.py"], tmp_path)
    lines = [line.strip() for line in printed.splitlines()]
    assert [line for line in lines if line.startswith("model call")] == [
        f"model call {turn}" for turn in range(1, 9)
    ]
    assert (lines.count("killed with SIGKILL"), lines.count("refund of 25")) == (2, 1)
    assert "after 8 model calls, 1 refund and 0 emails" in printed
    caught = printed.index(
        "path_changed: the code now wants email#1, where the run recorded ask_model#1"
    )
    assert caught < printed.index("rolled back") < printed.index("refund of 25")
    why, report = (run(shlex.split(line), tmp_path) for line in lines[-2:])
    assert "reviewer" in why
    assert report.startswith("Wrote ")
