"""Bad input gets an error that names the item and the remedy. Nothing is lost or left hanging."""

import pytest
from support import PATIENCE, refused

from graphfold.actors import ControlStore, Finish, Stop, System, Work
from graphfold.eventlog import EventLog
from graphfold.projections import replay

AGENTS = {"echo": lambda run: run.instruction, "other": lambda run: None}
FINE = Work("fine", agent="echo", instruction="still here")


def adding(*work):
    return {"add_work": [FINE, *work]}


BAD_UPDATES = {
    "unknown agent": (adding(Work("x", "ehco")), "unknown_agent", "'x'", "'ehco'", "'echo'"),
    "no agent": (adding(Work("x")), "invalid_argument", "'x'", "agent"),
    "unknown after": (adding(Work("x", "echo", after=["y"])), "unknown_work", "'x'", "'y'", "add"),
    "after itself": (adding(Work("x", "echo", after=["x"])), "cycle", "'x'"),
    "cyclic after": (
        adding(*(Work(a, "echo", after=[b]) for a, b in ["xy", "yz", "zx"])),
        *("cycle", "'x'", "'y'", "'z'"),
    ),
    "repeated id": (adding(FINE), "duplicate_work_id", "'fine'"),
    "changed instruction": (
        adding(Work("old", "echo", "changed")),
        *("duplicate_work_id", "'old'", "instruction", "replaces="),
    ),
    "changed agent": (adding(Work("old", "other", "first")), "duplicate_work_id", "'old'", "agent"),
    "changed after": (
        adding(Work("old", "echo", "first", after=["fine"])),
        *("duplicate_work_id", "'old'", "after"),
    ),
    "unknown replaces": (adding(Work("x", "echo", replaces="y")), "unknown_work", "'x'", "'y'"),
    "unknown operator": (adding(Work("x", "echo", operator="y")), "unknown_work", "'x'", "'y'"),
    "unknown each": (adding(Work("x", "echo", each="y")), "unknown_work", "'x'", "'y'"),
    "unknown record": (adding(Work("x", "echo", input_ids=["y"])), "record_not_found", "'y'"),
    "misspelt join": (adding(Work("x", "echo", join="all")), "invalid_argument", "'all_settled'"),
    "misspelt replay": (adding(Work("x", "echo", replay="no")), "invalid_argument", "'confirm'"),
    "a dict for a Work": (adding({"work_id": "x"}), "invalid_argument", "Work"),
    "unknown stop": ({**adding(), "stop": [Stop("y", "why")]}, "unknown_work", "'y'"),
    "unknown result": ({"finish": Finish(["y"], "done")}, "result_not_committed", "'y'"),
    "finish with work": ({**adding(), "finish": Finish()}, "finish_with_work"),
    "empty": ({}, "empty_update", "add_work"),
    "a used key": ({**adding(), "key": "first"}, "schedule_update_conflict", "'first'"),
}


@pytest.mark.parametrize("case", BAD_UPDATES)
def test_a_bad_update_is_refused_whole(open_system, case):
    update, reason, *named = BAD_UPDATES[case]
    system = open_system(AGENTS)
    graph = system.graph("g")
    graph.schedule_update(add_work=[Work("old", "echo", "first")], key="first")
    graph.reconcile_and_wait()
    before = graph.view(), system.log.head
    with refused(reason, *named):
        graph.schedule_update(**update)
    assert (graph.view(), system.log.head) == before

    assert graph.schedule_update(add_work=[FINE]).revision == 2
    assert graph.reconcile_and_wait(PATIENCE).status == "reconciled"
    assert (graph.output("old"), graph.output("fine")) == ("first", "still here")
    assert replay(system.log, "g") == graph.view()


@pytest.mark.parametrize(
    ("output", "named"),
    [
        (object(), "object"),
        ({1, 2}, "set"),
        (b"raw", "bytes"),
        ({1: "one"}, "key"),
        ({"when": 1j}, "complex at ['when']"),
        ((n for n in "ab"), "generator"),
    ],
)
def test_an_output_that_is_not_json_fails_that_work_alone(open_system, output, named):
    graph = open_system({**AGENTS, "odd": lambda run: output}).graph("g")
    graph.schedule_update(add_work=[FINE, Work("x", "odd"), Work("next", "echo", after=["x"])])
    result = graph.reconcile_and_wait(PATIENCE)
    assert (result.status, list(result.failures)) == ("failed", ["x"])
    assert all(text in result.failures["x"] for text in ("'x'", "not JSON", named))
    assert result.deferred["next"].reason == "upstream_failed"
    assert graph.output("fine") == "still here"
    with refused("no_output", "'x'", "not JSON"):
        graph.output("x")


def test_asking_for_work_that_is_not_there_names_it(open_system):
    system = open_system(AGENTS)
    graph = system.graph("g")
    for call in (graph.output, graph.work, graph.approve, graph.retry, graph.confirm_replay):
        with refused("work_not_found", "'g'", "'nothing'"):
            call("nothing")
    assert system.graph_ids() == []


def test_a_second_writer_is_refused_under_any_name_of_the_path(tmp_path, log_path, open_system):
    graph = open_system(AGENTS).graph("g")
    (tmp_path / "link").symlink_to(log_path)
    for path in (log_path, str(log_path), tmp_path / "link", log_path / ".." / log_path.name):
        for opener in (System, ControlStore.open, EventLog.open):
            with refused("log_locked", str(path), "Close"):
                opener(path)
    graph.schedule_update(add_work=[FINE])
    assert graph.reconcile_and_wait().status == "reconciled"


def test_a_path_that_is_a_file_is_refused_and_left_alone(log_path):
    log_path.write_text("my notes")
    with refused("not_a_directory", str(log_path), "directory"):
        System(log_path)
    with refused("log_unavailable", str(log_path)):
        System(log_path / "inside")
    assert log_path.read_text() == "my notes"


def test_someone_elses_data_file_is_refused_and_left_alone(log_path):
    log_path.mkdir()
    (log_path / "data.mdb").write_text("not ours" * 4000)
    with refused("not_a_log", str(log_path)):
        System(log_path)
    assert (log_path / "data.mdb").read_text() == "not ours" * 4000


@pytest.mark.parametrize("path", ["", "a\0b", None, b"log"])
def test_what_is_no_path_is_refused(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    with refused("invalid_argument", "path"):
        System(path).close()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["界 ?#%", "not-utf8-\udcff"])
def test_any_path_that_the_file_system_takes_will_do(tmp_path, name):
    with System(tmp_path / name / "log", AGENTS) as system:
        system.graph("g").schedule_update(add_work=[FINE])
        assert system.graph("g").reconcile_and_wait().status == "reconciled"


def test_reading_a_log_that_is_not_there_creates_none(log_path):
    with refused("log_not_found", str(log_path)):
        EventLog.open(log_path, readonly=True)
    assert not log_path.exists()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"agents": [print]}, "agents"),
        ({"agents": {"a": "text"}}, "'a'"),
        ({"max_concurrency": 0}, "max_concurrency"),
        ({"supervisor": "text"}, "supervisor"),
        ({"executor": object()}, "executor"),
        ({"clock": 5}, "clock"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_made(log_path, options, named):
    with refused("invalid_argument", named):
        System(log_path, **options)
    assert not log_path.exists()
