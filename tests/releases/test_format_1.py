"""Every release must open, verify, replay and resume the log that the first release wrote."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from faults.history import stored_events

from graphfold.actors import Finish, Source, Work
from graphfold.eventlog import EventLog
from graphfold.projections import replay

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format1"
VIEWS = json.loads((FIXTURE / "views.json").read_text())
TIP = json.loads((FIXTURE / "tip.json").read_text())
EVENTS = [json.loads(line) for line in (FIXTURE / "events.jsonl").read_text().splitlines()]

# Spelled out, since the schema's own lists will grow with later formats.
KINDS = """
    work_added work_stopped schedule_updated item_added operator_provisioned intent_claimed
    attempt_begun attempt_rearmed claim_cancelled provision_deferred dispatch_failed limit_reached
    approval_requested approved rejected replay_confirmed retried resolved graph_paused graph_woken
    wake_claimed wake_attempt_begun wake_attempt_completed wake_exhausted wake_superseded
    emitted partial noted completed failed cancelled
"""
REARM_CAUSES = "failed timeout lost interrupted undispatched"
WAKE_OUTCOMES = "waiting_permission delivered superseded retryable_failed"
INPUT_ROLES = "result join member failure item record"


@pytest.fixture(autouse=True)
def copy_of_the_log(log_path):
    shutil.copytree(FIXTURE / "log", log_path)


def assert_holds(actual, expected, where):
    """Equal, but that a later release may add fields."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert name in actual, f"{where} has lost {name}"
            assert_holds(actual[name], value, f"{where}.{name}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    else:
        assert (type(actual), actual) == (type(expected), expected), where


def plain(value):
    return json.loads(json.dumps(msgspec.to_builtins(value)))


def verify(path, *options):
    command = [sys.executable, "-P", "-m", "graphfold.cli", "verify", path, "--json", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def test_it_holds_all_that_format_1_can_store(log_path):
    events = stored_events(log_path)

    def facts(kind, name):
        return [event.value[name] for event in events if event.kind == kind]

    assert {event.kind for event in events} == set(KINDS.split())
    assert set(facts("attempt_rearmed", "cause")) == set(REARM_CAUSES.split())
    assert set(facts("wake_attempt_completed", "outcome")) == set(WAKE_OUTCOMES.split())
    roles = {each["role"] for inputs in facts("intent_claimed", "inputs") for each in inputs}
    assert roles == set(INPUT_ROLES.split())


def test_it_verifies(log_path):
    assert_holds(verify(log_path, "--head", TIP["head"]), TIP, "verify")


def test_it_replays_to_the_same_events_and_views(log_path):
    assert_holds(plain(stored_events(log_path)), EVENTS, "events")
    with EventLog.open(log_path, readonly=True) as log:
        assert log.graph_ids() == list(VIEWS)
        for graph_id, view in VIEWS.items():
            assert_holds(plain(replay(log, graph_id)), view, graph_id)


def test_a_system_opens_it_without_changing_it(open_system):
    system = open_system({"agent": lambda run: None})
    for graph_id, view in VIEWS.items():
        assert_holds(plain(system.graph(graph_id).view()), view, graph_id)
    assert system.graph_ids(closed=True) == ["finished", "supervised"]
    graph = system.graph("finished")
    args = {"a": "😀\0", "z": [1, 2.5, None, True, 2**64]}
    assert graph.output("join") == {"by": "join", "args": args}
    # The host's script runs again, and what it submits is known.
    same = Work("join", "agent", "sum up <all>", args, after=["part", "split"])
    assert not graph.schedule_update(add_work=[same]).created
    keyed = [
        Work("done", "agent"),
        Work("begun", "agent", after=["done"]),
        Work("claimed", "agent"),
        Work("pending", "agent", after=["begun", "claimed"]),
    ]
    source = Source("session", "run", "turn", "call")
    assert not system.store.commit_schedule_update("crashed", keyed, source=source).created
    assert system.log.head == TIP["head"]


def test_it_resumes(log_path, open_system):
    runs = {}

    def agent(run):
        assert (run.graph_id, run.work_id) not in runs
        runs[run.graph_id, run.work_id] = run.run_id
        return {"prompt": run.prompt, "inputs": dict(run.inputs)}

    system = open_system(dict.fromkeys(["agent", "absent", "broken"], agent))
    assert system.recover() == ["crashed", "decisions", "limited", "undispatched"]
    assert {name: system.graph(name).reconcile_and_wait().status for name in VIEWS} == {
        **dict.fromkeys(VIEWS, "reconciled"),
        "decisions": "waiting",
        "paused": "cancelled",
        "wakes": "failed",
    }
    system.graph("paused").wake()
    system.graph("decisions").approve("undecided")
    system.graph("decisions").confirm_replay("unknown")
    for name in ("paused", "decisions"):
        assert system.graph(name).reconcile_and_wait().status == "reconciled"

    unfinished = {
        (graph_id, row["work_id"]): row["run_id"]
        for graph_id, view in VIEWS.items()
        for row in view["readiness"]["work"]
        if row["state"] in ("pending", "running")
    }
    assert set(runs) == set(unfinished)
    assert all(run_id in (None, runs[work]) for work, run_id in unfinished.items())
    crashed = system.graph("crashed")
    assert crashed.output("begun") == {"prompt": "do begun", "inputs": {"done": "before the crash"}}
    # Not stored, but rendered again and checked against the digest in its claim.
    prompt = system.graph("paused").output("cut short")["prompt"]
    assert prompt.startswith("hang\n\n")
    crashed.schedule_update(finish=Finish(["pending"]))
    for graph_id in VIEWS:
        assert replay(system.log, graph_id) == system.graph(graph_id).view()
    assert verify(log_path)["position"] == system.log.position > TIP["position"]
