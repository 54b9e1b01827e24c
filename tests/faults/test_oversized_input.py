"""Under a memory cap, too much input is refused in a short line, and nothing is written."""

import json
import resource
import time

import pytest
from support import refused
from support.audit import cli, cli_json, run_cli, verified
from support.hosting import drive

from graphfold.actors import Work, connect
from graphfold.eventlog.transfer import export, parsing

AGENTS = {"echo": lambda run: run.args}
NAME = "x " * 10_000_000
# Leaves the process that many MiB more than it has.
CAP = """
import resource
from graphfold.eventlog import GraphError

def cap(spare):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_AS, (used + (spare << 20),) * 2)
"""


def refusal(*arguments, code, **options):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

    done = run_cli(*arguments, preexec_fn=cap, text=True, **options)
    assert (done.returncode, done.stderr.count("\n")) == (code, 1), done.stderr[:1000]
    assert len(done.stderr) < 1000
    return done.stderr


@pytest.fixture(autouse=True)
def one_heap(monkeypatch):
    """glibc reserves one for each thread, which would leave more room than a cap means to."""
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")


@pytest.fixture
def huge(tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(2 << 30)
    return tmp_path / "huge"


def test_a_huge_file_of_work(huge, log_path):
    assert "256 MiB" in refusal("submit", log_path, "-g", "g", huge, code=2)
    with huge.open("rb") as file:
        assert "256 MiB" in refusal("submit", log_path, "-g", "g", "-", code=2, stdin=file)
    assert not log_path.exists()


def test_a_file_of_work_that_swells_when_it_is_read(tmp_path, log_path):
    (tmp_path / "work.json").write_bytes(('["😀' + "x" * (220 << 20) + '"]').encode())
    assert "memory limit" in refusal("submit", log_path, "-g", "g", tmp_path / "work.json", code=2)
    assert not log_path.exists()


def test_an_endless_line(huge, sample, log_path):
    over = "line 1: it is over the limit of 256 MiB"
    assert over in refusal("import", huge, log_path, code=1)
    assert over in refusal("verify", sample, "--archive", huge, code=1)
    assert not log_path.exists()


@pytest.mark.parametrize(
    "item",
    ['{"%s": 1}', '{"work_id": "a", "retry": {"%s": 1}}', '{"work_id": "%s", "a": 1, "a": 2}'],
)
def test_a_huge_name_in_a_file_of_work_is_not_quoted_whole(tmp_path, log_path, item):
    (tmp_path / "work.json").write_text(f"[{item % NAME}]")
    assert "x x" in refusal("submit", log_path, "-g", "g", tmp_path / "work.json", code=2)


@pytest.mark.parametrize("line", [0, 1, 2], ids=["header", "frame", "event"])
def test_nor_is_one_in_an_export(sample, tmp_path, log_path, line):
    lines = cli("export", sample).stdout_bytes.splitlines()
    lines[line] = json.dumps({**json.loads(lines[line]), NAME: 1}).encode()
    (tmp_path / "export").write_bytes(b"\n".join(lines))
    assert "unknown field" in refusal("import", tmp_path / "export", log_path, code=1)


def test_a_line_that_graphfold_wrote_is_read_at_any_length(
    open_system, log_path, tmp_path, monkeypatch
):
    for module in (export, parsing):
        monkeypatch.setattr(module, "MAX_LINE_BYTES", 1 << 20)
    system = open_system(AGENTS)
    drive(system.graph("g"), Work("a", "echo", args="x" * (3 << 20)))
    cli("export", log_path, "-o", tmp_path / "export")
    assert cli_json("import", tmp_path / "export", tmp_path / "new")["head"] == system.log.head
    assert system.prune(time.time() + 1, archive=tmp_path / "archive") == ["g"]
    cli("verify", log_path, "--archive", tmp_path / "archive")

    lines = (tmp_path / "export").read_bytes().splitlines(keepends=True)
    (tmp_path / "export").write_bytes(b"".join(line for line in lines if b"long_line" not in line))
    assert "over the limit" in cli("import", tmp_path / "export", tmp_path / "no", code=1).stderr


def test_a_list_of_huge_numbers(open_system):
    system = open_system(AGENTS)
    with refused("value_too_large", "16 MiB"):
        system.graph("g").schedule_update([Work("a", "echo", args=[10**4000] * 300_000)])
    assert system.log.position == 0


@pytest.mark.parametrize(
    ("items", "spare", "said"),
    [(100, 300, "message_too_large 134,217,728"), (8, 220, "out_of_memory memory limit")],
)
def test_a_clients_call(open_system, start_host, items, spare, said):
    system = open_system(AGENTS, shared=True)
    host = start_host(f"""{CAP}
graph, text = connect(LOG).graph("g"), "x" * (15 << 20)
graph.summary()
cap({spare})
try:
    graph.schedule_update([Work(f"w{{n}}", "echo", args=[n, text]) for n in range({items})])
except GraphError as error:
    print(error.reason, error)
""")
    output = host.output()
    assert [word for word in said.split() if word not in output] == []
    assert system.log.position == 0


@pytest.mark.parametrize("spare", [60, 180], ids=["to receive", "to decode"])
def test_a_call_that_the_leader_cannot_hold(start_host, log_path, spare):
    host = start_host(f"""{CAP}
with System(LOG, {{"echo": lambda run: None}}, shared=True):
    print(); input(); cap({spare}); print(); input()
""")
    host.line()
    with connect(log_path) as client:
        graph = client.graph("g")
        for _ in range(300):  # So the call's number takes several bytes.
            graph.summary()
        print(file=host.process.stdin, flush=True)
        host.line()
        work = [Work(f"w{n}", "echo", args=f"{n}" + "x" * (15 << 20)) for n in range(8)]
        with refused("out_of_memory", f"process {host.process.pid}", "memory limit"):
            graph.schedule_update(work)
        assert client.log.position == 0
        graph.set_budget(usd=1)
    assert (verified(log_path).position, host.stderr) == (1, "")
