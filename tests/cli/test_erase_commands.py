"""forget and prune from a shell and from a follower, and what every reader shows afterwards."""

import json

import pytest
from faults.processes import Child, await_parent, say
from support import refused
from support.audit import cli, cli_json, verified
from support.erasure import AGENTS, EVER, files_with, run_graph, write_interleaved

from graphfold.actors import System, Work


def host(path, shared):
    with System(path, AGENTS, shared=shared) as system:
        for graph_id in ("first", "second"):
            run_graph(system, graph_id)
        say("ready")
        await_parent()
        with refused("graph_pruned"):
            system.graph("first").view()
        say(run_graph(system, "third").output("w"))


def test_they_work_from_a_shell_beside_a_shared_host(log_path, tmp_path):
    with Child(host, log_path, True) as live:
        live.hear()
        assert cli_json("forget", log_path, "--graph", "second", "w")["erased"] == 2
        assert cli_json("prune", log_path, "--idle-for", "1h")["pruned"] == []
        pruned = cli_json("prune", log_path, "--idle-for", "0s", "--archive", tmp_path / "archive")
        assert (pruned["pruned"], pruned["leftovers"]) == (["first", "second"], [])
        assert pruned["compaction_owed"]
        assert cli_json("compact", log_path)["head"] == verified(log_path).head
        assert not files_with(log_path, "the topic of")
        assert live.finish() == [["notes on the topic of third"]]
    assert cli_json("verify", log_path, "--archive", tmp_path / "archive")["unproved"] == []


def test_they_work_from_a_follower(log_path):
    with Child(host, log_path, True) as live:
        live.hear()
        with System(log_path, AGENTS, shared=True) as follower:
            assert not follower.is_leader
            assert follower.graph("second").forget() == 2
            with refused("content_erased"):
                follower.graph("second").output("w")
            assert follower.prune(EVER) == ["first", "second"]
            with refused("graph_pruned"):
                follower.graph("first").schedule_update([Work("w", "echo")])
        live.finish()


def test_beside_a_host_that_is_not_shared_they_change_nothing(log_path, tmp_path):
    with Child(host, log_path, False) as live:
        live.hear()
        head = verified(log_path).head
        assert cli_json("forget", log_path, "-g", "first", code=2)["reason"] == "log_locked"
        pruning = ("prune", log_path, "--idle-for", "0s", "--archive", tmp_path / "archive")
        assert cli_json(*pruning, code=2)["reason"] == "log_locked"
        assert not (tmp_path / "archive").exists()
        dry = cli_json("prune", log_path, "--idle-for", "0s", "--dry-run")
        assert (dry["pruned"], verified(log_path).head) == (["first", "second"], head)


def test_no_export_or_report_is_written_over_an_archive(open_system, log_path, tmp_path):
    system, archive, other = open_system(AGENTS), tmp_path / "archive", tmp_path / "export"
    run_graph(system, "old")
    system.prune(EVER, archive=archive)
    run_graph(system, "new")
    before = archive.read_bytes()
    for command in ("export", "export", "report"):
        assert "archive" in cli(command, log_path, "-g", "new", "-o", archive, code=2).stderr
        cli(command, log_path, "-g", "new", "-o", other)
    assert archive.read_bytes() == before


def test_why_does_not_call_shared_content_erased(open_system, log_path):
    work = [Work(name, "echo", "long " * 300, args=name) for name in "ab"]
    graph = run_graph(open_system(AGENTS), "g", *work)
    graph.forget("a")
    assert list(cli_json("why", log_path, "-g", "g", "a")["erased"]) == ["args", "output"]
    assert "other work shares it" in cli("why", log_path, "-g", "g", "a").stdout
    graph.forget("b")
    assert "instruction and args: erased" in cli("why", log_path, "-g", "g", "a").stdout


@pytest.mark.parametrize("duration", ["90", "d", "-1d", "1y", "1d2h"])
def test_a_duration_needs_a_number_and_one_unit(copy, duration):
    assert "such as 90d" in cli("prune", copy, f"--idle-for={duration}", code=2).stderr


@pytest.fixture(scope="module")
def erased(tmp_path_factory):
    path = tmp_path_factory.mktemp("erased") / "log"
    write_interleaved(path)
    cli("forget", path, "-g", "kept", "w1", "--by", "privacy", "--reason", "request 112")
    cli("prune", path, "--idle-for", "0s", "--by", "ops", "--reason", "retention")
    return path


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        (["status"], "retention"),
        (["events"], "retention"),
        (["events", "-g", "kept"], "request 112"),
        (["why", "-g", "kept", "w1"], "request 112"),
        (["replay", "-g", "kept"], "w1"),
        (["verify"], "pruned by ops"),
        (["export"], '"by":"privacy"'),
        (["export", "-g", "kept"], '"erased":'),
    ],
    ids=str,
)
def test_every_reader_shows_what_went(erased, command, shown):
    name, *rest = command
    assert shown in cli(name, erased, *rest).stdout
    assert list(map(json.loads, cli(name, erased, *rest, "--json").stdout.splitlines()))


def test_the_report_shows_it_and_reading_it_is_a_refusal(erased, tmp_path):
    cli("report", erased, "-g", "kept", "-o", tmp_path / "page")
    assert "request 112" in (tmp_path / "page").read_text()
    assert "erased by privacy" in cli("output", erased, "-g", "kept", "w1", code=2).stderr
    for name in ("status", "events", "replay", "export"):
        assert "pruned by ops" in cli(name, erased, "-g", "a", code=2).stderr
