"""`graphfold inbox`, whose commands are run here as printed, and `graphfold output`."""

import shlex
import threading

import pytest
from support import PATIENCE, wait_for
from support.audit import AWKWARD, cli, cli_json, run_cli

from graphfold.actors import Finish, Work
from graphfold.projections.explain import status

AGENTS = {
    "give": lambda run: run.args,
    "ask": lambda run: run.wait(run.instruction, ask="How much?\n\x1b[31m", timeout=3600),
    "pay": lambda run: run.spend(usd=2),
}


def commands_in(path):
    lines = map(str.strip, cli("inbox", path).stdout.splitlines())
    return [line for line in lines if line.startswith("graphfold ")]


def run_as_printed(command, **values):
    for placeholder, value in values.items():
        command = command.replace(placeholder, value)
    cli(*shlex.split(command)[1:])


@pytest.mark.parametrize("name", ["plain", "it's $(a) `b`; *", "--json"])
def test_each_command_answers_what_it_is_listed_under(open_system, log_path, name):
    system = open_system(AGENTS)
    gated, asking, poor = graphs = [system.graph(f"{name}{n}") for n in range(3)]
    gated.schedule_update([Work(name, "give", args=1, approval=True)])
    asking.schedule_update([Work(name, "ask", name)])
    poor.set_budget(usd=1)
    poor.schedule_update([Work("first", "pay"), Work(name, "pay", after=["first"])])
    for graph in graphs:
        graph.reconcile_and_wait()
    system.close()
    text = cli("inbox", log_path).stdout
    assert "    | How much?\n    | \\x1b[31m\n" in text
    assert "budget_exhausted: usd 2 of 1; it holds 1 item" in text
    assert text.endswith("3 things wait for a person.\n")

    approve, reject, send, budget = commands_in(log_path)
    assert reject == approve.replace("graphfold approve", "graphfold reject")
    for command in (approve, send, budget):
        run_as_printed(command, VALUE="50", LIMIT="10")
    assert cli("inbox", log_path).stdout == "Nothing waits for a person.\n"
    system = open_system(AGENTS)
    for graph, expected in zip(graphs, (1, 50, None), strict=True):
        system.graph(graph.id).reconcile_and_wait()
        assert system.graph(graph.id).output(name) == expected


def test_a_step_that_was_cut_short_is_resolved_by_its_name(open_system, log_path):
    release = threading.Event()

    def refund(run):
        return run.step("refund", release.wait, PATIENCE, replay="confirm")

    system = open_system({"refund": refund})
    graph = system.graph("g")
    graph.schedule_update([Work("a", "refund", timeout=0.3)])
    try:
        wait_for(graph, "attempt_rearmed")
    finally:
        release.set()
    system.close()
    assert "step refund has an unknown outcome" in cli("inbox", log_path).stdout
    confirm, resolve = commands_in(log_path)
    assert confirm == f"graphfold confirm {log_path} --graph g a"
    run_as_printed(resolve, VALUE="true")
    (step,) = cli_json("why", log_path, "-g", "g", "a")["steps"]
    assert (step["name"], step["outcome"], step["value"]) == ("refund", "done", True)


def test_only_graphs_in_which_a_person_is_awaited_are_loaded(open_system, log_path, monkeypatch):
    system = open_system(AGENTS)
    for graph_id in ("done", "finished", "gated"):
        system.graph(graph_id).schedule_update([Work("a", "give", approval=graph_id != "done")])
        system.graph(graph_id).reconcile_and_wait()
    system.graph("finished").schedule_update(finish=Finish())
    loaded, load = [], status.load_graph
    monkeypatch.setattr(status, "load_graph", lambda *a: loaded.append(a[1]) or load(*a))
    (graph,) = cli_json("inbox", log_path)["graphs"]
    assert loaded == [graph["graph_id"]] == ["gated"]
    assert graph["work"][0]["deferred"]["reason"] == "approval_required"


def test_output_gives_text_as_it_is_and_other_values_as_json(open_system, log_path):
    graph = open_system(AGENTS).graph("g")
    values = {"text": "a\tb \x1b 雪\n", "digits": "123", "value": AWKWARD, "none": None}
    graph.schedule_update([Work(name, "give", args=value) for name, value in values.items()])
    graph.reconcile_and_wait()
    assert run_cli("output", log_path, "-g", "g", "text").stdout == values["text"].encode()
    assert cli("output", log_path, "-g", "g", "digits").stdout == "123\n"
    assert cli("output", log_path, "-g", "g", "none").stdout == "null\n"
    assert {name: cli_json("output", log_path, "-g", "g", name) for name in values} == values


def test_output_says_why_there_is_none(open_system, log_path):
    open_system(AGENTS).graph("g").schedule_update([Work("a", "give", approval=True)])
    assert "approval_required" in cli("output", log_path, "-g", "g", "a", code=2).stderr
    assert "It has 'a'" in cli("output", log_path, "-g", "g", "b", code=2).stderr
