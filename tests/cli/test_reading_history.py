"""What the commands say of standing failures, give-ups, changed paths, tries and lost answers."""

import asyncio
import json
import logging
import re
import shlex
import shutil
import threading
import time

import pytest
from support import PATIENCE, wait_for
from support.audit import cli, cli_json, read_segments, write_segments
from support.history_graph import A_DAY, AGENTS, EDITS, run_history_graph
from support.hosting import drive

from graphfold.actors import Stop, System, Work
from graphfold.eventlog import EventLog
from graphfold.projections.explain.why import explain_work


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    path = tmp_path_factory.mktemp("history") / "log"
    run_history_graph(path)
    return path


@pytest.fixture
def graph_with(history, log_path, open_system):
    """Opens a copy of the log, without the work that sleeps for a day."""
    shutil.copytree(history, log_path)
    cli("stop", log_path, "-g", "g", "poll")
    return lambda agents: open_system(agents).graph("g")


def why(path, work_id):
    return cli_json("why", path, "-g", "g", work_id), cli("why", path, "-g", "g", work_id).stdout


def steps_of(path, work_id, *fields):
    steps = cli_json("why", path, "-g", "g", work_id)["steps"]
    return [tuple(step[field] for field in fields) for step in steps]


def inbox(path):
    return {work["work_id"]: work for work in cli_json("inbox", path)["graphs"][0]["work"]}


def run_as_printed(command):
    return cli(*shlex.split(command)[1:]).stdout


def test_status_tells_what_decides_later_attempts(history):
    rows = {line.split()[0]: line for line in cli("status", history).stdout.splitlines()[6:21]}
    for work_id, words in {
        "checkout": "the failure of card stands, so no retry runs it again",
        "fall_back": "primary was given up, and its late result is kept but not used",
        "ask_two": "answer next · ann was given up",
        "poll": "not_due: step fetch has failed 1 time, and is tried again at 20",
        "patch": "patch v2 applies from its call 1 on",
        "unasked": "the early answer to aprove was never taken",
        "charge": "step charge has an unknown outcome, since its error may have followed",
        "wire": "attempt 1 has an unknown outcome, since its error may have followed",
    }.items():
        assert words in rows[work_id]


def test_the_inbox_names_both_sides_of_a_changed_path(history):
    text, work = cli("inbox", history).stdout, inbox(history)
    assert "path_changed: the code now wants audit, where the run recorded quote" in text
    assert "path_changed: the code now returns without reaching ok" in text
    assert 'was to:\n    | {"refund":40}\n    It now asks:\n    | {"refund":400}\n' in text
    assert f"or with:\n      graphfold wake {history} --graph g\n    Or accept the new path" in text
    change = work["other_question"]["path_change"]
    assert (change["asked"], change["asks"]) == ({"refund": 40}, {"refund": 400})
    assert [line.split()[1] for line in work["new_step"]["commands"]] == ["wake", "confirm", "redo"]


def test_a_changed_path_alone_puts_its_graph_in_the_inbox_and_is_logged(
    open_system, log_path, caplog
):
    drive(open_system(AGENTS).graph("g"), Work("a", "new_step"))
    system = open_system(AGENTS | EDITS)
    with caplog.at_level(logging.WARNING):
        system.graph("g").send("a", "ok", 1)
        drive(system.graph("g"))
        system.close()
    assert list(inbox(log_path)) == ["a"]
    assert "work 'a': path_changed: the code now wants 'audit', where" in caplog.text


@pytest.mark.parametrize(
    ("work_id", "way", "said", "output"),
    [
        ("new_step", 1, "Accepted the new path of new_step: audit runs", 25),
        ("returned", 1, "Accepted the new path of returned: the work ends with", "early"),
        ("other_question", 1, "the answer counts for the new question", 25),
        ("other_question", 2, "run again from ok. That drops what was answered to ok.", None),
        ("new_step", 2, "run again from the start. That drops what was answered to ok.", None),
    ],
)
def test_each_way_out_does_what_it_says(graph_with, log_path, work_id, way, said, output):
    assert said in run_as_printed(inbox(log_path)[work_id]["commands"][way])
    graph = graph_with(AGENTS | EDITS)
    drive(graph)
    decisions = [entry["title"] for entry in why(log_path, work_id)[0]["decisions"]]
    if output is None:
        assert graph.work(work_id).deferred.reason == "answer_required"
        assert decisions[-1] == "Answer to ok dropped"
        assert ("ok", "ever", False) in steps_of(log_path, work_id, "name", "untaken", "kept")
    else:
        assert graph.output(work_id) == output
        assert "New path accepted" in decisions
        never_taken = decisions[-1] == "Answer to ok never taken"
        assert never_taken == (work_id == "returned")


def test_accepting_a_path_that_gives_nothing_up_opens_the_question_again(graph_with, log_path):
    async def ask_both(run):
        await asyncio.gather(*(run.aio.wait(name, ask="Ship it?") for name in ("ann", "bob")))
        return await run.aio.wait("next")

    agents = AGENTS | {"ask_two": ask_both}
    graph = graph_with(agents)
    graph.send("ask_two", "next", 1)
    drive(graph)
    work = inbox(log_path)["ask_two"]
    assert work["detail"].endswith("the code now keeps waiting for ann, which the run gave up")
    graph.confirm_replay("ask_two")
    drive(graph)
    assert [question["name"] for question in inbox(log_path)["ask_two"]["questions"]] == ["ann"]
    assert steps_of(log_path, "ask_two", "name", "outcome", "given_up")[0] == ("ann", "open", False)


def test_after_a_rollback_the_work_leaves_the_inbox(graph_with, log_path):
    run_as_printed(inbox(log_path)["new_step"]["commands"][0])
    drive(graph_with(AGENTS))
    assert inbox(log_path).keys().isdisjoint(EDITS)
    found, _ = why(log_path, "new_step")
    outcomes = [attempt["outcome"] for attempt in found["runs"][0]["attempts"]]
    assert (outcomes[1], outcomes[-1], found["output"]) == ("path_changed", "completed", 25)


def test_a_step_shows_its_start_duration_and_tries(history):
    found, text = why(history, "stream")
    (step,) = found["steps"]
    tries = [event["value"] for event in found["events"] if event["kind"] == "step_ended"]
    assert (step["tries"], step["spent"], step["error"]) == (3, {"tokens": 30}, None)
    assert step["started"] == tries[0]["started"] < step["time"]
    assert step["took"] == pytest.approx(sum(each["took"] for each in tries))
    assert re.search(r'model +step +done +\d+ +20\S+Z +\d\.\d{3} s +3 +"whole"', text)


def test_a_step_between_tries_shows_its_error_until_it_is_stopped(history, graph_with, log_path):
    found, text = why(history, "poll")
    (step,) = found["steps"]
    assert step["next_try"] == pytest.approx(step["time"] + A_DAY, abs=PATIENCE)
    assert re.search(r"between tries .* ConnectionError: card declined · next try at", text)
    assert "next try" not in why(log_path, "poll")[1]


def test_why_marks_what_stands_and_what_was_given_up(history):
    assert steps_of(history, "checkout", "name", "stands") == [("card", True), ("wallet", False)]
    late = set(steps_of(history, "fall_back", "name", "given_up", "value"))
    assert late == {("primary", True, 400), ("fallback", False, 40)}
    assert re.search("given up .* is kept, but not used · 400", why(history, "fall_back")[1])
    assert steps_of(history, "charge", "outcome_unknown", "kept") == [(True, True)]
    assert steps_of(history, "patch", "kind", "from_call") == [("patch", 1)]
    assert f"graphfold redo {history} --graph g undo\n" in why(history, "undo")[1]


def test_an_answer_that_was_set_aside_shows_with_why_and_the_schema(history):
    why_not = "Expected `int`, got `str`"
    assert steps_of(history, "typed", "outcome", "value", "rejected", "schema") == [
        ("set_aside", "plenty", why_not, {"type": "integer"}),
        ("open", None, None, {"type": "integer"}),
    ]
    (question,) = inbox(history)["typed"]["questions"]
    assert (question["schema"], question["rejected"]) == ({"type": "integer"}, why_not)
    assert f"set aside, since it does not fit:\n    | {why_not}\n" in cli("inbox", history).stdout


def test_why_tells_of_answers_that_were_dropped_or_never_taken(history, graph_with, log_path):
    assert "Answer to ok dropped · sent by dee" in why(history, "redone")[1]
    assert "Answer to aprove never taken · sent by cy" in why(history, "unasked")[1]
    assert "done, never taken" in why(history, "unasked")[1]
    assert steps_of(history, "new_step", "untaken") == [(None,), ("yet",)]
    cli("stop", log_path, "-g", "g", "new_step")
    drive(graph_with(AGENTS))
    assert "Answer to ok never taken · sent by reviewer" in why(log_path, "new_step")[1]
    assert "never taken" not in why(log_path, "returned")[1]


def test_events_say_what_each_kind_means(history):
    text = cli("events", history).stdout
    for pattern in [
        r'failure_stands +checkout .*name="card" \(the agent went on from it',
        r'gave_up +fall_back .*name="primary" .*no result of it is used',
        r"step_ended +poll .*\(it is tried again at 20",
        r"step_ended +charge .*\(its outcome is unknown",
        r"retracted +stream +positions=1 \(these partial emits no longer count",
        r'answer_set_aside +typed .*why="Expected `int`, got `str`" \(it does not fit',
        r'wait_opened +typed .*schema={"type":"integer"}',
        r"patched +patch .*\(run.patched is true from its call 1 on",
        r"path_changed +new_step .*\(the code now wants audit, where the run recorded quote",
    ]:
        assert re.search(pattern, text), pattern


def test_a_question_shows_while_another_task_of_its_run_works(open_system, log_path):
    release = threading.Event()

    async def busy(run):
        return await asyncio.gather(run.aio.step("slow", release.wait, PATIENCE), run.aio.wait("q"))

    graph = open_system({"busy": busy}, shared=True).graph("g")
    graph.schedule_update([Work("a", "busy")])
    try:
        wait_for(graph, "wait_opened")
        ((work,),) = [each["work"] for each in cli_json("inbox", log_path, "-g", "g")["graphs"]]
        assert work["state"] == "running"
        run_as_printed(work["commands"][0].replace("VALUE", "3"))
    finally:
        release.set()
    drive(graph)
    assert graph.output("a") == [True, 3]


def test_why_tells_of_every_item_after_each_frame(history, tmp_path):
    segments, explained = read_segments(history), 0
    for count in range(1, len(segments) + 1):
        with EventLog.open(write_segments(tmp_path / str(count), segments[:count])) as log:
            for work_id in {getattr(e, "work_id", None) for e in segments[count - 1].events} - {
                None
            }:
                explained += explain_work(log, "g", work_id).work_id == work_id
    assert explained > len(AGENTS)


def read_with_every_command(path, tmp_path):
    """All that they print, after checking that the report and `verify` pass too."""
    cli("verify", path)
    cli("report", path, "-g", "g", "-o", page := tmp_path / "report.html")
    commands = [("status",), ("inbox",), ("events",), *(("why", "-g", "g", n) for n in AGENTS)]
    printed = [page.read_text()]
    for verb, *rest in commands:
        printed += [cli(verb, path, *rest, flag).stdout for flag in ("--all", "--json")]
    return "".join(printed)


def test_a_redo_drops_the_marks_and_keeps_the_story(graph_with, log_path, tmp_path):
    graph = graph_with(AGENTS | EDITS)
    graph.schedule_update(stop=[Stop(work_id) for work_id in AGENTS])
    drive(graph)
    for work_id in AGENTS.keys() - {"poll"}:
        graph.redo(work_id)
    drive(graph)
    read_with_every_command(log_path, tmp_path)
    assert steps_of(log_path, "patch", "kept") == [(False,), (True,)]
    rows = steps_of(log_path, "fall_back", "name", "given_up", "kept")
    assert [row[1:] for row in rows if row[0] == "primary"] == [(True, False), (True, True)]
    assert steps_of(log_path, "stream", "tries", "kept") == [(3, False), (3, True)]


def test_a_forget_erases_the_new_content_and_a_prune_the_rest(graph_with, log_path, tmp_path):
    contents = ["plenty", "Expected `int`", "refund", "overloaded"]
    before = read_with_every_command(log_path, tmp_path)
    assert [each for each in contents if each not in before] == []
    with System(log_path) as system:
        system.graph("g").schedule_update(stop=[Stop(work_id) for work_id in AGENTS])
        drive(system.graph("g"))
        for work_id in AGENTS:
            system.graph("g").forget(work_id, by="privacy")
    after = read_with_every_command(log_path, tmp_path)
    assert [each for each in contents if each in after] == []
    assert re.search("set aside .* erased .*privacy", why(log_path, "typed")[1])

    with System(log_path) as system:
        system.prune(time.time() + A_DAY)
    assert json.loads(cli("events", log_path, "--json").stdout)["kind"] == "graph_pruned"
    assert "1 pruned graph" in cli("status", log_path).stdout
    assert cli("inbox", log_path).stdout == "Nothing waits for a person.\n"
    assert cli_json("why", log_path, "-g", "g", "typed", code=2)["reason"] == "graph_pruned"


def test_export_import_and_backup_keep_the_new_content(history, tmp_path):
    cli("export", history, "-o", tmp_path / "export.jsonl")
    cli("import", tmp_path / "export.jsonl", tmp_path / "imported")
    cli("backup", history, tmp_path / "backup")
    head, events = cli_json("verify", history)["head"], cli("events", history, "--json").stdout
    for copy in (tmp_path / "imported", tmp_path / "backup"):
        cli("verify", copy, "--head", head)
        assert cli("events", copy, "--json").stdout.startswith(events)
