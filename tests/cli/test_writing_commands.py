"""The commands that write, with a shared host, with none, and with one that is not shared."""

import getpass
import json
import subprocess
import sys
from importlib.metadata import version

import pytest
from support import PATIENCE
from support.audit import COMMAND, cli
from support.hosting import drive, events_of, reasons, until_cancelled

from graphfold.actors import Retry, Work, connect


def fail_at_first(run):
    if run.instruction != "fixed":
        raise ValueError("not yet")
    return run.args


AGENTS = {
    "echo": lambda run: run.args,
    "ask": lambda run: run.wait("q"),
    "flaky": fail_at_first,
    "hold": until_cancelled,
    "spend": lambda run: [run.step(name, lambda: run.spend(usd=1)) for name in "ab"],
}
WORK = '[\n  {"work_id": "é", "agent": "echo", "args": [1], "retry": {"attempts": 2}}\n]\n'


@pytest.fixture
def graph(open_system):
    return open_system(AGENTS, shared=True).graph("g")


@pytest.fixture
def run(log_path):
    return lambda verb, *rest, **options: cli(verb, log_path, "--graph", "g", *rest, **options)


@pytest.mark.parametrize(
    "saved",
    [WORK.encode(), WORK.replace("\n", "\r\n").encode("utf-8-sig"), WORK.encode("utf-16")],
    ids=["plain", "bom and crlf", "utf-16"],
)
def test_submitted_work_runs_in_the_host(graph, run, tmp_path, saved):
    (tmp_path / "work.json").write_bytes(saved)

    first = json.loads(run("submit", tmp_path / "work.json", "--json").stdout)
    again = run("submit", tmp_path / "work.json")

    assert first == {
        "ok": True,
        "graph_id": "g",
        "revision": 1,
        "created": True,
        "host_running": True,
    }
    assert "Nothing new" in again.stdout
    drive(graph)
    assert (graph.output("é"), graph.work("é").retry) == ([1], Retry(2))
    assert events_of(graph, "schedule_updated")[0].value["by"] == getpass.getuser()


@pytest.mark.parametrize(
    ("second", "named"),
    [
        ('{"work_id": "b", "agnet": "echo"}', ["item 2", "'b'", "'agnet'", "'agent'?"]),
        ('{"work_id": "b", "agent": "echo", "after": "a"}', ["item 2", "'b'", "`after`"]),
        ('{"work_id": "b", "agent": "echo", "retry": {"tries": 1}}', ["'b'", "`tries`", "`retry`"]),
        ('{"work_id": "b", "agent": "echo", "timeout": -1}', ["'b'", "timeout"]),
        ('{"work_id": "b", "agent": "echo", "args": NaN}', ["'b'", "args"]),
        ('{"work_id": "b", "agent": "echo", "agent": "ask"}', ["'b'", "'agent' twice"]),
        ('{"work_id": "b", "agent": "nobody"}', ["'b'", "'nobody'"]),
        ('{"work_id": "", "agent": "echo"}', ["item 2", "work id"]),
        ('{"agent": "echo"}', ["item 2", "`work_id`"]),
        ("7", ["item 2", "`object`"]),
        ("\n{oops}", ["line 2"]),
    ],
)
def test_a_wrong_item_is_named_and_nothing_is_written(graph, run, tmp_path, second, named):
    (tmp_path / "work.json").write_text(f'[{{"work_id": "a", "agent": "echo"}}, {second}]')

    [line] = run("submit", tmp_path / "work.json", code=2).stderr.splitlines()

    assert [part for part in named if part not in line] == []
    assert graph.summary().position == 0


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"after": ["absent"]}, []),
        ({"after": ["a"]}, []),
        ({"timeout": -1}, []),
        ({"agent": None}, []),
        ({"input_ids": ["absent"]}, []),
        ({"flatten": True}, []),
        ({}, ["--graph", ""]),
        ({}, ["--key", ""]),
        ({}, ["--by", ""]),
        ({}, ["--reason", "x" * 5000]),
    ],
)
def test_a_refused_submit_makes_no_log(run, tmp_path, log_path, fields, options):
    (tmp_path / "work.json").write_text(json.dumps([{"work_id": "a", "agent": "echo", **fields}]))
    run("submit", tmp_path / "work.json", *options, code=2)
    assert not log_path.exists()


def test_with_no_host_standard_input_makes_a_log_whose_work_runs_later(log_path, open_system):
    command = [*COMMAND, "submit", log_path, "--graph", "g", "-"]
    done = subprocess.run(command, input=WORK.encode(), capture_output=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"No host is running" in done.stdout

    system = open_system(AGENTS)

    assert system.recover() == ["g"]
    assert drive(system.graph("g")).status == "reconciled"


def test_values_are_json_unless_they_are_text(graph, run):
    drive(graph, *[Work(name, "ask") for name in "abcd"])

    assert "--text" in run("send", "a", "q", "yes", code=2).stderr
    run("send", "a", "q", '{"n": 1}', "--by", "ann", "--reason", "checked")
    run("send", "b", "q", "12", "--text")
    run("send", "c", "q")
    run("send", "--", "d", "q", "-5")

    drive(graph)
    assert [graph.output(name) for name in "abcd"] == [{"n": 1}, "12", None, -5]
    answered = events_of(graph, "answered", "a")[0].value
    assert (answered["by"], answered["reason"]) == ("ann", "checked")


def test_failed_work_is_retried_and_redone(graph, run):
    drive(graph, Work("a", "flaky", timeout=60))
    run("retry", "a")
    assert drive(graph).status == "failed"
    assert len(events_of(graph, "failed")) == 2

    changes = ["--args", "[2]", "--timeout", "none", "--retry", '{"attempts": 3}']
    run("redo", "a", "--instruction", "fixed", *changes)

    drive(graph)
    assert (graph.output("a"), graph.work("a").timeout, graph.work("a").retry) == (
        [2],
        None,
        Retry(3),
    )


def test_a_graph_is_paused_woken_and_its_work_approved_and_stopped(graph, run):
    drive(
        graph, *[Work(name, "echo", approval=True) for name in "abc"], Work("d", "echo", after="c")
    )
    run("pause")
    run("approve", "a")
    run("reject", "b")
    run("stop", "c", "--cascade")
    assert (drive(graph).status, graph.work("a").state) == ("cancelled", "pending")

    run("wake")

    drive(graph)
    assert graph.summary().counts == {"completed": 1, "stopped": 3}


def test_a_budget_is_set_and_lifted(graph, run):
    drive(graph, Work("a", "spend", approval=True))
    run("budget", "usd=1", "tokens=5")
    run("approve", "a")
    assert reasons(drive(graph)) == {"a": "budget_exhausted"}

    run("budget", "usd=none")

    assert drive(graph).status == "reconciled"


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["approve", "a"], "approval_not_requested"),
        (["retry", "nothing"], "work_not_found"),
        (["resolve", "a"], "invalid_argument"),
        (["budget", "usd"], "invalid_argument"),
        (["budget", "usd=nan"], "invalid_argument"),
        (["budget", "by=1"], "invalid_argument"),
        (["redo", "a", "--retry", "3"], "invalid_argument"),
        (["submit", "/no/such/file"], "file_unavailable"),
    ],
)
def test_a_refusal_is_one_line_and_exit_2(graph, run, words, reason):
    drive(graph, Work("a", "echo"))
    before = graph.summary().position

    result = run(*words, "--json", code=2)

    assert json.loads(result.stdout)["reason"] == reason
    assert len(result.stderr.splitlines()) == 1
    assert graph.summary().position == before


def test_a_mistyped_log_or_graph_is_not_created(run, log_path):
    assert "there is no log" in run("pause", code=2).stderr
    assert not log_path.exists()
    with connect(log_path) as client:
        assert "has no graph 'g'" in run("pause", code=2).stderr
        assert client.graph_ids() == []


def test_a_host_that_is_not_shared_is_named_with_the_remedy(open_system, run):
    drive(open_system(AGENTS).graph("g"), Work("a", "echo", approval=True))

    assert "Start that host with shared=True" in run("approve", "a", code=2).stderr


@pytest.mark.parametrize(
    ("words", "unwanted"),
    [
        (["--help"], ["lmdb", "msgspec", "rich.console"]),
        (
            ["status", "LOG"],
            ["graphfold.actors", "asyncio", "rich.console", "graphfold.cli.report"],
        ),
        (["wake", "LOG", "-g", "g"], ["rich.console", "graphfold.cli.report"]),
    ],
)
def test_a_command_imports_only_what_it_needs(graph, log_path, words, unwanted):
    drive(graph, Work("a", "echo"))
    script = (
        "import atexit, sys; from graphfold.cli import main; "
        "atexit.register(lambda: print(*sys.modules)); main()"
    )
    command = [sys.executable, "-c", script, *[log_path if w == "LOG" else w for w in words]]

    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()

    assert "typer" in printed
    assert [name for name in unwanted if name in printed] == []


def test_version_is_that_of_the_installed_package():
    done = subprocess.run([*COMMAND, "--version"], capture_output=True, text=True, check=True)
    assert done.stdout == f"graphfold {version('graphfold')}\n"


def test_send_refuses_a_name_that_is_not_an_open_question_unless_it_is_early(graph, run):
    drive(graph, Work("a", "ask"), Work("b", "ask", approval=True))
    position = graph.summary().position

    assert "no open question 'Q'. Open: 'q'. To" in run("send", "a", "Q", "1", code=2).stderr
    refusal = json.loads(run("send", "b", "q", "1", "--json", code=2).stdout)

    assert refusal["reason"] == "question_not_open"
    assert "None is open. To answer before it is asked, add --early." in refusal["message"]
    assert graph.summary().position == position
    run("send", "b", "q", "2", "--early")
    run("send", "b", "q", "2")
    run("approve", "b")
    drive(graph)
    assert graph.output("b") == 2


def test_the_same_answer_may_be_sent_again_and_another_may_not(graph, run):
    drive(graph, Work("a", "ask"))
    run("send", "a", "q", "1")
    drive(graph)

    run("send", "a", "q", "1")

    assert len(events_of(graph, "answered")) == 1
    for work_id, name, reason in [
        ("a", "q", "answer_conflict"),
        ("a", "other", "work_ended"),
        ("nobody", "q", "work_not_found"),
    ]:
        assert (
            json.loads(run("send", work_id, name, "2", "--json", code=2).stdout)["reason"] == reason
        )
