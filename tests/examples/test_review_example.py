"""examples/review.py, as a real process."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from support import PATIENCE

from graphfold.eventlog import EventLog, GraphError
from graphfold.projections import replay

COMMAND = [sys.executable, str(Path(__file__).parents[2] / "examples" / "review.py")]
ENVIRONMENT = {"PATH": os.defpath, "PYTHONUTF8": "1"}
BARE_EXCEPT = "try:\n    pass\nexcept:\n    pass\n"


@pytest.fixture
def review(tmp_path):
    def review_(*arguments, status=0):
        done = subprocess.run(
            [*COMMAND, *arguments], cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        assert not (done.stderr and status == 0)
        return done.stdout + done.stderr

    return review_


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def rows_of(log_path):
    with EventLog.open(log_path, readonly=True) as log:
        return {row.work_id: row for row in replay(log, "review").readiness.work}


def test_the_default_run_reviews_a_standard_package_and_then_resumes(review, tmp_path):
    first = review()
    files = re.search(r"Files: 0 already reviewed, (\d+) to review", first)[1]
    assert re.search(r"xml/dom +\d+", first) and re.search(rf"Total +{files} ", first)
    assert re.search(r"xml/\w+/\w+\.py:\d+ +\S", first)
    before = rows_of(tmp_path / "review-log")

    second = review()
    assert f"Files: {files} already reviewed, 0 to review" in second
    assert second.splitlines()[2:] == first.splitlines()[2:]
    assert rows_of(tmp_path / "review-log") == before


def test_the_suggested_commands_work_when_pasted(review, tmp_path):
    write(tmp_path, {"app/a.py": BARE_EXCEPT})
    log_path = tmp_path / "it's a $long (log)"
    commands = review("app", "--log", log_path.name).split("Try:\n")[1].splitlines()
    assert [shlex.split(command)[1] for command in commands] == ["status", "why", "report"]
    for command in commands:
        done = subprocess.run(command, shell=True, cwd="/", env=ENVIRONMENT, capture_output=True)
        assert done.returncode == 0, done.stderr
    assert "app/a.py" in (log_path / "review.html").read_text("utf-8")


def test_each_rule_finds_its_line(review, tmp_path):
    source = (
        f"from os import *\n{BARE_EXCEPT}def add(x, *, to=[]):\n    return eval(x)\n"
        "def tangle(x):\n" + "    if x: pass\n" * 21 + "def fine(x=None):\n    return '\\d'\n"
    )
    write(tmp_path, {"app/a.py": source, "app/.venv/b.py": BARE_EXCEPT})
    found = re.findall(r"(.+) \(1\): .+\n  app/a.py:(\d+)  (.+)", review("app"))
    assert found == [
        ("Mutable default", "6", "def add(x, *, to=[]):"),
        ("Bare except", "4", "except:"),
        ("eval or exec", "7", "return eval(x)"),
        ("Tangled function", "8", "def tangle(x):  (21 branches)"),
        ("Star import", "1", "from os import *"),
    ]


def test_only_what_changed_is_reviewed_and_nothing_stale_is_shown(review, tmp_path):
    app = tmp_path / "app"
    write(app, {"a.py": BARE_EXCEPT, "b.py": "", "sub/c.py": "eval('1')\n", "same/d.py": ""})
    original = review("app")
    before = rows_of(tmp_path / "review-log")

    write(app, {"a.py": "x = 1\n", "new.py": "from os import *\n"})
    (app / "sub/c.py").unlink()
    changed = review("app")
    assert "Files: 2 already reviewed, 2 to review" in changed
    assert "app/new.py:1" in changed
    assert not re.search("Bare except|eval|app/sub", changed)
    added = rows_of(tmp_path / "review-log").keys() - before.keys()
    assert {name.split("@")[0] for name in added} == {"app/a.py", "app/new.py", "app", "report"}

    write(app, {"a.py": BARE_EXCEPT, "sub/c.py": "eval('1')\n"})
    (app / "new.py").unlink()
    reverted = review("app")
    assert "Files: 4 already reviewed, 0 to review" in reverted
    assert reverted.splitlines()[2:] == original.splitlines()[2:]


def test_encodings_are_read_as_python_reads_them(review, tmp_path):
    write(
        tmp_path / "app",
        {
            "bom.py": b"\xef\xbb\xbfeval('\xc3\xa9')\n",
            "crlf.py": b"x = 1\r\n\x0c\r\neval('crlf')\r\n",
            "cookie.py": b"# coding: latin-1\neval('\xe9')\n",
            "broken.py": "x = 1\ndef (:\n",
            "unclosed.py": "if x:\n",
            "binary.py": b"\xff\xfe\x00",
            "nul.py": b"x = 1\x00\n",
            "unknown.py": "# coding: nonsense\n",
            "rot13.py": "# coding: rot13\n",
            "surrogate.py": "# coding: unicode_escape\n'\\ud800'\n",
            "deep.py": "x = " + "-" * 100_000 + "1\n",
            "huge.py": "#" * 4_000_001,
        },
    )
    output = review("app", "--all")
    for line in ("bom.py:1  eval('é')", "crlf.py:3  eval('crlf')", "cookie.py:2  eval('é')"):
        assert f"  app/{line}\n" in output
    assert "Not readable as Python (9)" in output
    assert "app/broken.py:2  def (:  (invalid syntax)" in output
    assert "and 6 more, which --all lists" in review("app")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse some of these names")
def test_odd_names_and_source_stay_text(review, tmp_path):
    names = ["[red]a b:smile:.py", "new\nline.py", "new\\nline.py", "\x1b[2J.py", "雪.py"]
    names += [os.fsdecode(b"\xff.py"), f"{'d' * 200}/{'f' * 200}.py", "folder.py/inner.py"]
    write(tmp_path / "app", dict.fromkeys(names, "eval('\x1b[2J [bold]')\n"))
    (tmp_path / "app/dangling.py").symlink_to("nowhere")
    output = review("app", "--all")
    assert f"eval or exec ({len(names)})" in output
    assert "app/[red]a b:smile:.py:1  eval('\\x1b[2J [bold]')" in output
    assert "\x1b" not in output


def test_an_empty_folder_a_missing_one_and_a_bad_log(review, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "no Python files" in review("empty")
    assert "is not a folder" in review("missing", status=2)
    assert not (tmp_path / "review-log").exists()
    write(tmp_path, {"a.py": ""})
    assert re.match(r"(?s).*\nreview: .* is a file", review(".", "--log", "a.py", status=1))


def wait_for_a_result(process, log_path):
    """Polls, since the log of another process has no subscription."""
    deadline = time.monotonic() + PATIENCE
    while process.poll() is None and time.monotonic() < deadline:
        try:
            if any(row.state == "completed" for row in rows_of(log_path).values()):
                return
        except GraphError as error:
            assert error.reason == "log_not_found"
        time.sleep(0.01)
    raise AssertionError("no result came while the example ran")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_it_resumes_where_it_was_stopped(review, tmp_path, how):
    source = BARE_EXCEPT + "def f(x):\n    return [x + 1, x * 2]\n" * 400
    write(tmp_path / "app", {f"p{n % 4}/m{n}.py": source for n in range(80)})
    log_path = tmp_path / "review-log"
    with subprocess.Popen(
        [*COMMAND, "app"],
        cwd=tmp_path,
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts background jobs, such as a test run, with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_for_a_result(process, log_path)
        process.send_signal(how)
        output, errors = process.communicate()
    if how == signal.SIGINT:
        assert (process.returncode, errors) == (130, "")
        assert "run this again to resume" in output
    before = rows_of(log_path)
    done = Counter(row.state for name, row in before.items() if ".py@" in name)["completed"]
    assert 0 < done < 80

    output = review("app")
    assert f"Files: {done} already reviewed, {80 - done} to review" in output
    assert "Bare except (80)" in output
    for work_id, row in rows_of(log_path).items():
        assert row.state == "completed"
        assert before[work_id].run_id in (None, row.run_id)
        assert before[work_id].state != "completed" or before[work_id] == row
