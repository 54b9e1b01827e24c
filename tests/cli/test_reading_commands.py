import json
import re
import threading

import msgspec
import pytest
from support import PATIENCE, wait_for
from support.audit import AGENTS, AWKWARD, cli, cli_json

from graphfold.actors import Agent, ControlStore, Finish, Retry, Work
from graphfold.eventlog import EventLog
from graphfold.projections import replay, routes
from graphfold.projections.explain import status


def details(path, graph_id):
    (graph,) = cli_json("status", path, "--graph", graph_id)["graphs"]
    return {work["work_id"]: work["detail"] for work in graph["work"]}


def test_status_explains_each_wait_with_causes_first(sample):
    assert list(details(sample, "stuck").items()) == [
        ("broken", "ValueError: no luck"),
        ("gated", "approval_required: waits for graph.approve or graph.reject"),
        ("new", "runnable: the graph is paused; waits for graph.wake"),
        ("behind", "upstream_failed: broken failed or was stopped; retry or replace that"),
        ("later", "input_not_committed: waits for gated"),
        ("unwanted", "was stopped"),
        ("old", "replaced by new"),
    ]
    text = cli("status", sample).stdout
    assert re.search(r"stuck +open, paused .*\n +report +finished .* 9 completed", text)
    assert "waits for gated" in text


def test_status_shows_open_attempts_retries_and_busy_operators(open_system, log_path):
    release = threading.Event()
    system = open_system(
        AGENTS | {"hold": lambda run: release.wait(PATIENCE)}, clock=lambda: 86400.0
    )
    graph = system.graph("g")
    try:
        graph.schedule_update(
            [
                Work("held", agent="hold", replay="confirm"),
                Work("again", agent="fail", retry=Retry(2, delay=3600, max_delay=3600)),
            ]
        )
        wait_for(graph, "attempt_rearmed", "again")
        graph.schedule_update([Work("next", operator="held")])
        found = details(log_path, "g")
        assert found["held"].startswith("attempt 1 open since 1970-01-02T00:00:00.000Z")
        assert found["next"] == "runnable: waits for its operator, which is running held"
        assert found["again"] == (
            "runnable: retry due at 1970-01-02T01:00:00.000Z; "
            "attempt 1 failed (ValueError: no luck)"
        )
        graph.stop()
    finally:
        release.set()
    wait_for(graph, "attempt_rearmed", "held")
    assert details(log_path, "g")["held"].startswith("replay_confirm_required: attempt 1")
    graph.resolve("held", output="it went through", by="on-call")
    (run,) = cli_json("why", log_path, "-g", "g", "held")["runs"]
    assert run["attempts"][0]["outcome"] == "interrupted, then completed"


def test_status_explains_undriven_limited_and_closed_work(open_system, log_path):
    system = open_system(AGENTS, max_new_activations=1)
    graph = system.graph("g")
    graph.schedule_update([Work("a", agent="echo"), Work("b", agent="echo", after=["a"])])
    wait_for(graph, "limit_reached")
    assert details(log_path, "g")["b"].startswith("activation_limit")
    system.close()
    with ControlStore.open(log_path) as store:
        store.commit_schedule_update("idle", add_work=[Work("w", agent="echo")])
        store.commit_schedule_update("g", finish=Finish(["a"], "enough"))
    assert "for a host to drive the graph" in details(log_path, "idle")["w"]
    assert details(log_path, "g")["b"].startswith("graph_closed")


def test_status_does_not_blame_slots_for_a_rate_limit(open_system, log_path):
    graph = open_system({"slow": Agent(AGENTS["echo"], per_minute=0.01)}).graph("g")
    graph.schedule_update([Work("a", agent="slow"), Work("b", agent="slow")])
    wait_for(graph, "completed")
    assert details(log_path, "g")["b"] == (
        "runnable: waits for a host to drive the graph and start it; "
        "the log does not know a host's limits on concurrency and rate"
    )


def test_status_names_who_paused_or_finished_a_graph(open_system, log_path):
    graph = open_system(AGENTS).graph("g")
    graph.schedule_update([Work("a", agent="echo", approval=True)])
    graph.stop(by="on-call", reason="incident 42")
    graph.approve("a")
    assert re.search(
        r"graph paused at \S+ by on-call · incident 42", cli("status", log_path).stdout
    )
    graph.wake()
    assert cli_json("status", log_path)["graphs"][0]["decision"] is None
    graph.schedule_update(finish=Finish(reason="budget cut"), by="manager")
    assert "by manager, through the host · budget cut" in cli("status", log_path).stdout


def test_status_counts_failed_items_apart_from_their_group(open_system, log_path):
    graph = open_system(AGENTS).graph("g")
    graph.schedule_update([Work("fan", agent="fan"), Work("each", agent="fail", each="fan")])
    graph.reconcile_and_wait()
    assert "2 failed (and 1 group with them), 1 completed" in cli("status", log_path).stdout
    assert cli_json("status", log_path)["graphs"][0]["counts"] == {"failed": 3, "completed": 1}


def test_why_tells_apart_outputs_that_print_alike(open_system, log_path):
    graph = open_system({"give": lambda run: run.args}).graph("g")
    graph.schedule_update([Work("s", "give", args="123"), Work("n", "give", args=123)])
    graph.reconcile_and_wait()
    assert "Output: text of 3 characters" in cli("why", log_path, "-g", "g", "s").stdout
    assert "Output: a number" in cli("why", log_path, "-g", "g", "n").stdout


def test_status_says_what_it_leaves_out_and_loads_only_what_it_shows(log_path, monkeypatch):
    with ControlStore.open(log_path) as store:
        for number in range(25):
            work = [Work(f"w{n}", agent="x") for n in range(50)]
            store.commit_schedule_update(f"g{number:02}", add_work=work)
    loaded = []
    load = status.load_graph
    monkeypatch.setattr(status, "load_graph", lambda *a: loaded.append(a[1]) or load(*a))
    assert "and 5 more, 5 of them with work that runs or waits" in cli("status", log_path).stdout
    assert len(loaded) == len(set(loaded)) == 20
    assert "and 10 pending (--all lists them)" in cli("status", log_path, "-g", "g24").stdout
    assert cli("status", log_path, "--all").stdout.count("runnable") == 25 * 50
    assert "and 35 more" in cli("replay", log_path, "-g", "g24").stdout


def test_status_lists_graphs_with_failed_work_before_quiet_ones(open_system, log_path):
    system = open_system(AGENTS)
    for graph_id, agent in (("a", "echo"), ("b", "fail")):
        system.graph(graph_id).schedule_update([Work("w", agent=agent)])
        system.graph(graph_id).reconcile_and_wait()
    assert [graph["graph_id"] for graph in cli_json("status", log_path)["graphs"]] == ["b", "a"]


def test_replay_gives_the_view_at_every_position(sample):
    with EventLog.open(sample, readonly=True) as log:
        for at in range(0, log.position + 1, 3):
            view = json.loads(msgspec.json.encode(replay(log, "report", at)))
            assert cli_json("replay", sample, "-g", "report", "--at", at) == view
            text = cli("replay", sample, "-g", "report", "--at", at).stdout
            assert text.startswith(f"Graph report at position {at}\n")
        assert (
            str(log.position) in cli("replay", sample, "-g", "report", "--at", 9999, code=2).stderr
        )
    text = cli("replay", sample, "-g", "report").stdout
    assert re.findall(r"^(\w+): ", text, re.M) == ["Schedule", "Records", "Routes", "Readiness"]


def test_replay_can_leave_out_routes_that_are_too_many(sample, monkeypatch):
    monkeypatch.setattr(routes, "MAX_ROUTES", 1)
    assert "Add --no-routes" in cli("replay", sample, "-g", "report", code=2).stderr
    assert "Routes: left out" in cli("replay", sample, "-g", "report", "--no-routes").stdout


def test_events_are_those_that_a_subscriber_gets(open_system, log_path):
    system = open_system(AGENTS)
    for graph in (system.graph("other"), system.graph("g")):
        graph.schedule_update([Work("b", agent="flaky", retry=Retry(2, delay=0))])
        graph.reconcile_and_wait()
    lines = cli("events", log_path, "-g", "g", "--json").stdout.splitlines()
    with graph.subscribe() as events:
        for line in lines:
            assert json.loads(line) == json.loads(msgspec.json.encode(events.get(PATIENCE)))
    assert json.loads(lines[-1])["value"] == AWKWARD
    text = cli("events", log_path, "--after", 1).stdout.splitlines()
    assert [int(line.split()[0]) for line in text] == list(range(2, system.log.position + 1))


@pytest.mark.parametrize(
    ("command", "option", "value"),
    [
        ("events", "--after", -1),
        ("events", "--after", 2**64),
        ("replay", "--at", -1),
        ("verify", "--jobs", -1),
        ("verify", "--jobs", 257),
        ("ui", "--port", -1),
        ("ui", "--port", 65536),
    ],
)
def test_a_number_out_of_range_is_refused_by_its_options_name(sample, command, option, value):
    assert f"Invalid value for '{option}'" in cli(command, sample, option, value, code=2).stderr


@pytest.mark.parametrize("renderer", [None, lambda *args, **named: "the host's\nown prompt"])
def test_why_gives_the_prompt_that_the_agent_got(open_system, log_path, renderer):
    prompts = []
    agents = AGENTS | {"keep": lambda run: prompts.append(run.prompt), "long": lambda _: "é" * 9999}
    graph = open_system(agents, renderer=renderer).graph("g")
    graph.schedule_update(
        [Work("a", agent="long"), Work("b", agent="keep", instruction="sum up", after=["a"])]
    )
    graph.reconcile_and_wait()
    graph.schedule_update([Work("a2", agent="echo", replaces="a")])
    graph.reconcile_and_wait()
    story = cli_json("why", log_path, "-g", "g", "b")
    assert [run["prompt"] for run in story["runs"]] == prompts
    assert [cause["work_id"] for cause in story["causes"]] == ["a"]
    text = cli("why", log_path, "-g", "g", "b").stdout
    assert "".join(f"  | {line}".rstrip() + "\n" for line in prompts[0].split("\n")) in text


def test_why_follows_causes_back_to_who_asked(sample):
    story = cli_json("why", sample, "-g", "report", "each/x")
    assert story["request"]["origin"] == "the host (key second)"
    assert [(c["work_id"], c["leads_to"], c["request"]["by"]) for c in story["causes"]] == [
        ("fan", "each/x", None),
        ("c", "fan", "planner"),
        ("a", "c", "planner"),
        ("b", "c", "planner"),
    ]
    assert list(cli_json("why", sample, "-g", "report", "each")["output"]) == ["x", "y"]


def test_why_lists_attempts_generations_and_decisions(sample):
    (run,) = cli_json("why", sample, "-g", "report", "b")["runs"]
    assert [(a["outcome"], a["error"], a["version"]) for a in run["attempts"]] == [
        ("failed", "OSError: flake", "v7"),
        ("completed", None, "v7"),
    ]
    runs = cli_json("why", sample, "-g", "stuck", "broken")["runs"]
    assert len({run["run_id"] for run in runs}) == 2
    assert 'by="on-call"' in cli("why", sample, "-g", "stuck", "broken").stdout
    text = cli("why", sample, "-g", "stuck", "unwanted").stdout
    assert "out of scope" in text
    assert 'by="editor"' in text


def test_why_tells_of_every_item_of_the_sample(sample):
    for graph in cli_json("status", sample)["graphs"]:
        for work in graph["work"]:
            text = cli("why", sample, "-g", graph["graph_id"], work["work_id"]).stdout
            assert text.split("\n")[0].endswith(f": {work['state']}")


def test_why_names_the_supervisor(open_system, log_path):
    def supervisor(turn):
        if not turn.view.schedule.work:
            turn.schedule_update(add_work=[Work("planned", agent="echo")])

    open_system(AGENTS, supervisor=supervisor).graph("g").reconcile_and_wait()
    assert "by the supervisor (woken: idle)" in cli("why", log_path, "-g", "g", "planned").stdout


def test_status_tells_of_an_open_supervisor_turn(open_system, log_path):
    seen = []
    system = open_system(
        AGENTS, supervisor=lambda turn: seen.append(cli("status", log_path).stdout)
    )
    system.graph("g").reconcile_and_wait()
    assert "supervisor: woken (idle); its turn is running" in seen[0]


def test_report_writes_a_page(sample, tmp_path):
    written = cli_json("report", sample, "-g", "report", "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_bytes()
    assert (len(page), page[:15].lower()) == (written["bytes"], b"<!doctype html>")
    cli("report", sample, "-g", "report", "-o", tmp_path / "no" / "page.html", code=2)


@pytest.mark.parametrize("command", ["status", "replay", "events", "why a", "report -o page"])
def test_an_unknown_graph_is_a_wrong_call(sample, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    name, *rest = command.split()
    error = cli(name, sample, "--graph", "reprot", *rest, code=2).stderr
    assert error.endswith("has no graph 'reprot'. It has 'report', 'stuck'.\n")
    assert not list(tmp_path.iterdir())


def test_unknown_work_is_a_wrong_call(sample):
    assert "It has 'a', 'b'" in cli("why", sample, "-g", "report", "z", code=2).stderr
