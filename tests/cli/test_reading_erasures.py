"""Every reader shows what was erased or pruned, by whom and when, and none of it."""

import json
import re
import time

import pytest
from support import PATIENCE
from support.audit import cli, cli_json
from support.report import assert_agrees_with_replay, data_of, notable_in, page_of, rows_at, text_of

from graphfold.actors import Retry, Skip, Work

ERASED = r"erased by privacy at \d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC \(request 7\)"


def ticket(run):
    run.note("SECRET note")
    run.step("look", lambda: "SECRET step")
    if run.attempt == 1:
        raise OSError("SECRET setback")
    return f"SECRET output {run.wait('confirm', ask='SECRET ask')}"


def fail(run):
    raise ValueError("SECRET error")


def skip(run):
    raise Skip("SECRET reason")


AGENTS = {"ticket": ticket, "fail": fail, "skip": skip, "count": lambda run: len(run.inputs)}


@pytest.fixture
def system(open_system):
    system = open_system(AGENTS)
    graph = system.graph("g")
    graph.schedule_update(
        [
            Work("ticket", "ticket", "SECRET order", args="SECRET args", retry=Retry(2, delay=0)),
            Work("reader", "count", "count them", after=["ticket"]),
        ]
    )
    graph.reconcile_and_wait()
    graph.send("ticket", "confirm", "SECRET answer")
    graph.reconcile_and_wait()
    return system


def everything_printed(path):
    work_ids = [work["work_id"] for work in cli_json("status", path)["graphs"][0]["work"]]
    commands = [["status"], ["events"], ["replay"], *(["why", each] for each in work_ids)]
    printed = {
        " ".join([*command, flag]): cli(command[0], path, "-g", "g", *command[1:], flag).stdout
        for command in commands
        for flag in ("--all", "--json")
    }
    return printed | {"report": page_of(path)}


def test_one_items_erasure(system, log_path):
    assert "SECRET" in cli("why", log_path, "-g", "g", "reader").stdout
    system.graph("g").forget("ticket", by="privacy", reason="request 7")
    printed = everything_printed(log_path)
    assert [name for name, text in printed.items() if "SECRET" in text] == []
    for name in ("status --all", "replay --all"):
        assert re.search(r"ticket: content erased at \S+ by privacy .* request 7", printed[name])
    for label in ("instruction and args: ", "Output: ", "the error was ", r"look +step .*"):
        assert re.search(label + ERASED, printed["why ticket --all"])
    assert re.search("or what it quotes, was " + ERASED, printed["why reader --all"])
    assert "count them" in printed["why reader --all"]
    assert re.search(rf"completed +ticket +\[content {ERASED}\]", printed["events --all"])
    assert json.loads(printed["why ticket --json"])["erased"]["output"]["by"] == "privacy"
    assert re.search(ERASED, cli("output", log_path, "-g", "g", "ticket", code=2).stderr)

    data = data_of(printed["report"])
    assert re.fullmatch(ERASED, text_of(data, rows_at(data)["ticket"].output).about)
    assert notable_in(data, "decisions")[-1][:2] == ("ticket", "Content erased")


def test_a_whole_graphs_erasure_reads_at_every_position(system, log_path):
    graph = system.graph("g")
    graph.schedule_update([Work("broken", "fail"), Work("unneeded", "skip")])
    graph.redo("reader", instruction="SECRET change")
    graph.reconcile_and_wait()
    graph.forget(by="privacy", reason="request 7")
    printed = everything_printed(log_path)
    assert [name for name, text in printed.items() if "SECRET" in text] == []
    assert re.search(
        r"broken +fail +failed +Erased: the error was " + ERASED, printed["status --all"]
    )
    assert re.search("its reason was " + ERASED, printed["status --all"])
    assert "changed instruction or args" in printed["why reader --all"]
    assert "Graph's content erased by privacy" in printed["why ticket --all"]
    assert_agrees_with_replay(log_path)


def test_a_subscriber_is_told_of_erased_content(system):
    graph = system.graph("g")
    graph.forget("ticket", by="privacy", reason="request 7")
    with graph.subscribe() as events:
        seen = [events.get(PATIENCE)]
        while seen[-1].kind != "content_erased":
            seen.append(events.get(PATIENCE))
    completed = next(event for event in seen if event.kind == "completed")
    assert (completed.value, completed.erased.by) == (None, "privacy")
    assert (completed.erased.position, completed.erased.time) == (seen[-1].position, seen[-1].time)


def test_a_pruned_graph(system, log_path):
    events = system.log.position
    assert system.prune(time.time() + 1, by="privacy", reason="request 7") == ["g"]
    assert re.search(
        r"1 pruned graph\n.*\n  g +by privacy at .*7\)", cli("status", log_path).stdout
    )
    (pruned,) = cli_json("status", log_path)["pruned"]
    assert (pruned["graph_id"], pruned["by"], pruned["position"]) == ("g", "privacy", events + 1)
    assert re.search(
        f'graph_pruned .*{events} events" by="privacy"', cli("events", log_path).stdout
    )
    assert cli("inbox", log_path).stdout == "Nothing waits for a person.\n"
    for name, *rest in (
        ["status"],
        ["events"],
        ["replay"],
        ["why", "ticket"],
        ["output", "ticket"],
    ):
        assert "pruned by privacy" in cli(name, log_path, "-g", "g", *rest, code=2).stderr
