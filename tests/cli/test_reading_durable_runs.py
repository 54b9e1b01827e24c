"""Steps, questions, children, skips, redos and usage, as the reading commands show them."""

import json
import re

import pytest
from support import wait_for
from support.audit import cli, cli_json
from support.durable_graph import AGENTS, run_durable_graph

from graphfold.actors import Retry, Work


@pytest.fixture(scope="module")
def durable(tmp_path_factory):
    path = tmp_path_factory.mktemp("durable") / "log"
    run_durable_graph(path)
    return path


def work_in(path):
    return {work["work_id"]: work for work in cli_json("status", path)["graphs"][0]["work"]}


def why(path, work_id):
    return cli_json("why", path, "-g", "g", work_id), cli("why", path, "-g", "g", work_id).stdout


def test_status_explains_questions_sleeps_and_skips(durable):
    details = {work_id: work["detail"] for work_id, work in work_in(durable).items()}
    assert details["open"].startswith("answer_required: waits for graph.send to answer approve-0 u")
    assert details["later"] == "not_due: may not start until 2100-01-01T00:00:00.000Z"
    assert details["napper"].startswith("not_due: sleeps in nap until ")
    assert details["translate"] == "nothing to translate"
    assert details["proofread"] == "all its inputs were skipped"
    assert details["ticket"] == ""
    text = cli("status", durable).stdout
    assert "usage: usd 0.5 of 5, tokens 1,800" in text
    assert '    | {"refund":80}\n' in text
    assert f"graphfold send {durable} --graph g open approve-0 VALUE\n" in text


def test_status_json_has_questions_parents_times_and_usage(durable):
    work = work_in(durable)
    (question,) = work["open"]["questions"]
    assert (question["name"], question["ask"]) == ("approve-0", {"refund": 80})
    assert question["deadline"] == pytest.approx(question["since"] + 86_400, abs=5)
    assert work["ticket"]["usage"] == {"usd": 0.25, "tokens": 900}
    assert work["site/pages/home"]["parent"] == "site"
    assert (work["later"]["not_before"], work["later"]["priority"]) == (4_102_444_800, 3)


def test_replay_shows_a_parent_that_waits_for_its_children(durable):
    events = why(durable, "site")[0]["events"]
    at = next(event["position"] for event in events if event["kind"] == "wait_opened")
    assert "site/pages/home" in cli("replay", durable, "-g", "g", "--at", at, "--all").stdout


def test_why_lists_steps_with_their_results_and_who_answered(durable):
    found, text = why(durable, "ticket")
    steps = [(s["name"], s["outcome"], s["value"], s["error"], s["by"]) for s in found["steps"]]
    assert steps == [
        ("model-0", "done", {"refund": 80}, None, None),
        ("lookup", "failed", None, "KeyError: 'customer'", None),
        ("approve-0", "done", 50, None, "reviewer"),
        ("refund-0", "done", "refunded 50", None, None),
    ]
    assert [attempt["outcome"] for attempt in found["runs"][0]["attempts"]] == [
        "waiting",
        "completed",
    ]
    assert 'asked {"refund":80} · 50 · by reviewer · half is fair' in text
    assert "spent usd 0.25, tokens 900" in text


def test_why_shows_an_early_answer_and_steps_that_a_redo_dropped(open_system, log_path):
    graph = open_system(AGENTS).graph("g")
    graph.schedule_update([Work("a", "support", approval=True)])
    graph.reconcile_and_wait()
    graph.send("a", "approve-0", 7, by="early bird")
    graph.approve("a")
    graph.reconcile_and_wait()
    graph.redo("a", from_step="refund-0")
    steps = {step["name"]: step for step in why(log_path, "a")[0]["steps"]}
    assert (steps["approve-0"]["ask"], steps["approve-0"]["by"]) == ({"refund": 80}, "early bird")
    assert (steps["model-0"]["kept"], steps["refund-0"]["kept"]) == (True, False)


def test_why_names_the_run_that_added_a_child(durable):
    (run,) = why(durable, "site")[0]["runs"]
    found, text = why(durable, "site/pages/home")
    assert f"Asked for by work site (run {run['run_id']}, call pages)" in text
    assert [(cause["work_id"], cause["relation"]) for cause in found["causes"]] == [
        ("site", "called")
    ]
    (call,) = why(durable, "site")[0]["steps"]
    assert (call["kind"], call["outcome"], len(call["children"])) == ("call", "done", 2)


def test_why_names_the_run_that_made_an_update_itself(open_system, log_path):
    def planner(run):
        graph.schedule_update([Work("planned", "echo")])

    graph = open_system(AGENTS | {"planner": planner}).graph("g")
    graph.schedule_update([Work("plan", "planner")])
    graph.reconcile_and_wait()
    found, text = why(log_path, "planned")
    assert f"Asked for by work plan (run {graph.work('plan').run_id})" in text
    assert [(cause["work_id"], cause["relation"]) for cause in found["causes"]] == [
        ("plan", "added")
    ]


def test_why_shows_what_each_redo_changed_and_each_prompt(durable):
    found, text = why(durable, "draft")
    assert found["redos"][0]["changes"] == [
        {"field": "instruction", "old": "first words", "new": "better words"},
        {"field": "timeout", "old": None, "new": 30},
    ]
    assert [run["prompt"].split("\n")[0] for run in found["runs"]] == [
        "first words",
        "better words",
    ]
    assert "Redone by editor · changed instruction, timeout · typo" in text
    assert len(why(durable, "digest")[0]["runs"]) == 2


def test_a_redo_of_a_group_shows_in_its_items(open_system, log_path):
    graph = open_system(AGENTS | {"keys": lambda run: run.emit(1, key="k")}).graph("g")
    graph.schedule_update([Work("keys", "keys"), Work("each", "echo", each="keys")])
    graph.reconcile_and_wait()
    graph.redo("each", retry=Retry(2), by="editor")
    graph.reconcile_and_wait()
    (redo,) = why(log_path, "each/k")[0]["redos"]
    assert (redo["by"], [change["field"] for change in redo["changes"]]) == ("editor", ["retry"])


def test_events_spell_out_the_new_facts(durable):
    lines = cli("events", durable, "--json").stdout.splitlines()
    events = {(e["kind"], e["work_id"]): e["value"] for e in map(json.loads, reversed(lines))}
    assert events["step_ended", "ticket"]["result"] == {"refund": 80}
    assert events["step_ended", "ticket"]["spent"] == {"usd": 0.25, "tokens": 900}
    assert events["answered", "ticket"]["answer"] == 50
    assert events["budget_set", None]["limits"] == {"usd": 5}
    assert events["redone", "draft"]["instruction"] == "better words"
    assert events["work_added", "later"]["priority"] == 3
    text = cli("events", durable).stdout
    assert re.search(r'answered +ticket +name="approve-0" by="reviewer" .*answer=50', text)
    assert re.search(r'skipped +translate +"nothing to translate"', text)


def test_an_instruction_that_is_stored_once_shows_with_each_work(open_system, log_path):
    graph, long = open_system(AGENTS).graph("g"), "long " * 2_000
    graph.schedule_update([Work(name, "echo", long, args=[long]) for name in "ab"])
    added = wait_for(graph, "work_added", "b")
    assert (added.value["instruction"], added.value["args"]) == (long, [long])


def test_why_tells_of_every_item(durable):
    for work_id, work in work_in(durable).items():
        assert why(durable, work_id)[1].split("\n")[0].endswith(f": {work['state']}")
