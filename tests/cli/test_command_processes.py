"""The command as a real process: bad files, pipes, terminals, signals and permissions."""

import json
import os
import pty
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import lmdb
import pytest
from support import PATIENCE
from support.audit import AGENTS, COMMAND, cli, run_cli, table, verified

from graphfold.actors import Stop, System, Work

ID = "[red]x[/red]\u202e:smile:[/oops]"
TEXT = f"\x1b]0;title\x07\x1b[2J\x9b31m\r\x08\u2066\u2028{ID}"


@contextmanager
def started(*args, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    with subprocess.Popen([*COMMAND, *map(str, args)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def on_terminal(*args):
    controller, terminal = pty.openpty()
    env = {k: v for k, v in os.environ.items() if "COLOR" not in k} | {"TERM": "xterm"}
    chunks = []
    with started(*args, stdout=terminal, stderr=terminal, env=env):
        os.close(terminal)
        with suppress(OSError):  # Linux ends a terminal's output with EIO.
            while chunk := os.read(controller, 1 << 16):
                chunks.append(chunk)
    os.close(controller)
    return b"".join(chunks).decode()


def foreign(path):
    (path / "data.mdb").unlink()
    with lmdb.open(str(path)) as env, env.begin(write=True) as txn:
        txn.put(b"someone", b"else's")


def newer(path):
    with table(path, "meta") as rows:
        rows[b"graphfold_format"] = b"4"


def rewrite(change):
    return lambda path: (path / "data.mdb").write_bytes(change((path / "data.mdb").read_bytes()))


BAD_FILES = {
    "empty": (rewrite(lambda data: b""), "is empty"),
    "truncated": (rewrite(lambda data: data[: len(data) // 2]), "cut off"),
    "a stub": (rewrite(lambda data: data[:100]), "not a graphfold log"),
    "garbage": (rewrite(lambda data: random.Random(1).randbytes(len(data))), "not a graphfold"),
    "garbage past the header": (
        rewrite(lambda data: data[:8192] + random.Random(1).randbytes(len(data) - 8192)),
        "log",
    ),
    "foreign": (foreign, "not a graphfold log"),
    "newer": (newer, "format 4"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_data_file_gets_one_line_and_stays_as_it_is(copy, tmp_path, kind):
    spoil, cause = BAD_FILES[kind]
    spoil(copy)
    before = (copy / "data.mdb").read_bytes()
    result = run_cli("verify", copy, text=True)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert cause in result.stderr
    for name, *rest in (["status"], ["events"], ["export"], ["backup", tmp_path / "backup"]):
        assert cli(name, copy, *rest, code=1).stderr == result.stderr
    assert (copy / "data.mdb").read_bytes() == before


def test_a_page_that_crashes_lmdb_gets_one_line(copy):
    with table(copy, "frames") as rows:
        frames = [stored for stored in rows.values() if len(stored) < 1000]
    data = bytearray((copy / "data.mdb").read_bytes())
    size = os.sysconf("SC_PAGESIZE")
    # LMDB aborts when its walk along the frames steps onto a page that is no leaf.
    for page in range(2 * size, len(data), size):
        if frames[len(frames) // 2] in data[page : page + size]:
            data[page : page + size] = bytes(size)
    (copy / "data.mdb").write_bytes(data)
    result = run_cli("verify", copy, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "damaged" in result.stderr


def test_reading_creates_no_log(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    for name in ("missing", "empty", "file"):
        assert cli("status", tmp_path / name, code=2).stderr.count("\n") == 1
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["empty", "file"]
    assert run_cli("status").returncode == 2


# Root may write anywhere. It steps down only after a first run, since `nobody` may be unable to
# read the interpreter's own files.
AS_NOBODY = """
import os, sys
from graphfold.cli import build_app
sample, locked = sys.argv[1:]
def read(path):
    for name, *rest in (["verify"], ["status"], ["export"], ["why", "-g", "report", "c"]):
        build_app()([name, path, *rest], standalone_mode=False)
read(sample)
if os.getuid() == 0:
    os.setuid(65534)
assert not os.access(locked, os.W_OK)
print("LOCKED", flush=True)
read(locked)
"""


@pytest.mark.parametrize("files", [["data.mdb"], ["data.mdb", "lock.mdb"]])
def test_a_read_only_copy_reads_the_same(sample, files):
    with tempfile.TemporaryDirectory() as name:
        locked = Path(name)
        for file in files:
            Path(shutil.copy(sample / file, locked)).chmod(0o444)
        locked.chmod(0o555)
        command = [sys.executable, "-P", "-c", AS_NOBODY, sample, locked]
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        assert (result.returncode, result.stderr) == (0, "")
        first, second = result.stdout.split("LOCKED\n")
        assert second.replace(name, str(sample)) == first
        assert sorted(os.listdir(locked)) == files


@pytest.mark.parametrize("command", [["export"], ["events", "--json"], ["status"]])
def test_a_closed_pipe_ends_quietly(sample, command):
    reader, writer = os.pipe()
    os.close(reader)
    with started(*command, sample, stdout=writer) as process:
        os.close(writer)
        assert (process.stderr.read(), process.wait(PATIENCE)) == (b"", 0)


@pytest.mark.parametrize("end", ["head", signal.SIGINT, signal.SIGKILL])
def test_follow_shows_new_events_once_and_ends_quietly(open_system, log_path, end):
    if end == "head" and sys.platform != "linux":
        pytest.skip("elsewhere, only a write notices a closed pipe")
    system = open_system(AGENTS)
    graph = system.graph("g")
    seen = []
    with started("events", log_path, "--follow", "--json") as process:
        for work_id in "ab":
            graph.schedule_update([Work(work_id, agent="echo")])
            graph.reconcile_and_wait()
            while len(seen) < system.log.position:
                seen.append(json.loads(process.stdout.readline())["position"])
        process.stdout.close() if end == "head" else process.send_signal(end)
        # The pipe closes only when no process of the command is left.
        assert process.stderr.read() == b""
        assert process.wait(PATIENCE) == {"head": 0, signal.SIGINT: 130}.get(end, -9)
    assert seen == list(range(1, system.log.position + 1))


def test_a_killed_import_leaves_nothing(tmp_path):
    with started("import", "-", tmp_path / "new", stdin=subprocess.PIPE) as process:
        process.stdin.write(b"\n" * (1 << 18))  # More than a pipe holds, so the import has begun.
        process.stdin.flush()
        assert len(os.listdir(tmp_path)) == 1
        process.terminate()
        with suppress(BrokenPipeError):  # Python may notice a signal only after its next read.
            while True:
                os.write(process.stdin.fileno(), b"\n" * 4096)
        assert process.wait(PATIENCE) == 128 + signal.SIGTERM
    assert os.listdir(tmp_path) == []


def test_audits_pass_beside_a_writer_in_another_process(open_system, log_path, tmp_path):
    system = open_system(AGENTS)
    count = 0
    for command in (["verify", log_path], ["backup", log_path, tmp_path / "backup"]):
        with started(*command) as process:
            while process.poll() is None:
                count += 1
                graph = system.graph(f"g{count % 7}")
                graph.schedule_update([Work(f"w{count}", agent="echo", instruction="x")])
                graph.reconcile_and_wait()
            assert (process.returncode, process.stderr.read()) == (0, b"")
    backup = verified(tmp_path / "backup")
    assert verified(log_path, backup.head).noted_head_at == backup.position > 0


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    def fail(run):
        run.note({TEXT: TEXT})
        raise ValueError(TEXT)

    path = tmp_path_factory.mktemp("hostile") / "[bold]log"
    with System(path, agents={ID: lambda run: TEXT, "fail": fail}, version=ID) as system:
        graph = system.graph(ID)
        work = [
            Work(ID, agent=ID, instruction=TEXT, args=[TEXT]),
            Work("bad", agent="fail", after=[ID]),
            Work("gone", agent=ID, approval=True),
        ]
        graph.schedule_update(work, [Stop("gone", TEXT)], by=ID, reason=TEXT)
        graph.reconcile_and_wait()
    return path


READERS = [["status"], ["events"], ["replay", "-g", ID], ["why", "-g", ID, ID]]
READERS += [["why", "-g", ID, "bad"], ["status", "-g", "unknown"]]


@pytest.mark.parametrize("command", READERS, ids=lambda command: command[0])
def test_users_text_stays_text_on_a_terminal(hostile, command):
    shown = on_terminal(command[0], hostile, *command[1:])
    plain = re.sub(r"\x1b\[[\d;]*m|\r\n", "", shown)
    assert plain.isprintable()
    assert r"[red]x[/red]\u202e:smile:[/oops]" in plain


def test_users_text_stays_text_in_json(hostile):
    for name, *rest in [*READERS[:-1], ["export"]]:
        output = cli(name, hostile, *rest, "--json").stdout
        assert output.replace("\n", "").isprintable()
        assert json.dumps(ID) in json.dumps([json.loads(line) for line in output.splitlines()])


def test_text_that_the_locale_lacks_is_escaped(sample):
    result = run_cli("events", sample, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, rb"\xe9\U0001f600" in result.stdout) == (0, True)


def test_progress_is_shown_on_a_terminal_only(sample):
    assert "Verifying" in on_terminal("verify", sample)
    assert run_cli("verify", sample).stderr == b""
