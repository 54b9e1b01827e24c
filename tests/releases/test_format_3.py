"""Every later release must open, verify, replay and resume the log that the third one wrote."""

import json
import shutil
from collections import defaultdict
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import get_args

import pytest
from faults.history import stored_events
from fixtures.format3 import runs
from releases.test_format_1 import assert_holds, plain
from support import refused
from support.audit import cli, cli_json, verified

from graphfold.actors import FakeClock
from graphfold.eventlog import EventLog
from graphfold.eventlog import events as ev
from graphfold.projections import replay, verify

FIXTURE = Path(runs.__file__).parent
TIP, REPLICA_TIP, EVENTS, VIEWS, SEARCHES, USAGES, STATS = (
    json.loads((FIXTURE / f"{name}.json").read_text())
    for name in ("tip", "replica_tip", "events", "views", "searches", "usages", "stats")
)
TICK = "hourly@2027-01-15T13:00:00Z"


def approve(system, run):
    run.send("approve", "yes")


def nothing(system, run):
    pass


# For each unfinished run: what it needs, the effects that then happen, and its result.
UNFINISHED = {
    "asking": (approve, ["pay"], ["old first", "old second", "yes", "new pay"]),
    "fork": (approve, ["pay"], ["old first", "old second", "yes", "new pay"]),
    "changed": (nothing, ["pay"], ["old first", "old second", "yes", "new pay"]),
    "copied": (
        lambda system, run: run.graph.confirm_replay("asking"),
        ["pay"],
        ["old first", "old second", "yes", "new pay"],
    ),
    "failed": (lambda system, run: run.graph.retry("failing"), ["card"], ["old first", "new card"]),
    "winding": (
        approve,
        ["last"],
        ["old north", "old south", "old wallet", "old receipt", "old only", "yes", "new last"],
    ),
    "typed": (
        lambda system, run: run.send("line", runs.LINE),
        [],
        replace(runs.ORDER, lines=(runs.LINE, runs.LINE)),
    ),
    "chat": (approve, ["thanks"], ["old hello", "old refund: yes", "new thanks"]),
    "listening": (
        lambda system, run: system.post("paid-2", "paid"),
        ["last"],
        ["old first", "paid", "new last"],
    ),
    "held": (
        lambda system, run: system.set_budget(runs.GLOBEX, per="day", usd=None),
        ["c"],
        ["old a", "old b", "new c"],
    ),
    TICK: (approve, ["last"], ["old first", "yes", "new last"]),
}


@pytest.fixture(autouse=True)
def effects(monkeypatch):
    monkeypatch.setattr(runs, "effects", defaultdict(list))
    return runs.effects


@pytest.fixture
def clock():
    return FakeClock(TIP["time"])


@pytest.fixture
def log(log_path):
    with EventLog.open(shutil.copytree(FIXTURE / "log", log_path), readonly=True) as log:
        yield log


@pytest.fixture
def system(log_path, open_system, clock):
    shutil.copytree(FIXTURE / "log", log_path)
    return open_system(runs.AGENTS, clock=clock)


@pytest.fixture
def replica(tmp_path):
    return shutil.copytree(FIXTURE / "replica", tmp_path / "replica").as_uri()


def assert_gives_the_recorded_answers(system):
    for filters, found in SEARCHES:
        assert_holds(plain(system.find(**filters).items), found, f"find({filters})")
    for arguments, spent in USAGES:
        assert system.usage(**arguments) == spent, arguments
    assert_holds(plain(system.stats()), STATS, "stats")


def test_it_holds_every_event(log):
    """Of format 3. A later format needs a fixture of its own."""
    stored = [event for frame in log.frames() for event in frame.events]
    assert set(get_args(ev._Format3)) - set(map(type, stored)) == set()
    assert {each.kind for each in stored if isinstance(each, ev.WaitOpened3)} == {
        "answer",
        "sleep",
        "call",
        "message",
    }
    assert log.format == 3


def test_it_verifies_with_its_head_and_its_archive(log):
    found = verify(log, TIP["head"], archives=[FIXTURE / "archive.jsonl"])
    assert (found.position, found.head) == (TIP["position"], TIP["head"])
    assert (found.noted_head_at, found.noted_head_proves_from) == (TIP["position"], 1)
    assert (found.pruned_graphs, found.unproved_graphs) == (2, 0)
    assert found.erased_payloads > 0


def test_it_replays_to_the_same_events_and_views(log):
    assert_holds(plain(stored_events(log.path)), EVENTS, "events")
    assert log.graph_ids() == list(VIEWS)
    for graph_id, view in VIEWS.items():
        assert_holds(plain(replay(log, graph_id)), view, graph_id)


def test_a_system_reads_it_without_changing_it(system):
    assert_gives_the_recorded_answers(system)
    assert system.handle("heard").result() == ["old first", "taken", "old last"]
    assert system.graph("by-name").streamed("streaming") == ["try 2"]
    (question,) = system.handle("typed").questions()
    assert question.schema and question.rejected
    with refused("content_erased", "privacy"):
        system.handle("erased").result()
    with refused("graph_pruned", "ops"):
        system.graph("retired").view()
    assert system.log.head == TIP["head"]


def test_its_export_imports_with_the_same_head_and_answers(tmp_path, log_path, open_system, clock):
    cli("export", shutil.copytree(FIXTURE / "log", tmp_path / "old"), "-o", tmp_path / "file")
    assert cli_json("import", tmp_path / "file", log_path)["head"] == TIP["head"]
    assert_gives_the_recorded_answers(open_system(clock=clock))


def test_what_was_started_or_posted_is_still_a_duplicate(system):
    assert not system.post("paid-1", "taken", key="first")
    assert not system.post("paid-3", "kept", key="third")
    assert not system.handle("chat").post("hello", key="hello")
    system.start(runs.typed, runs.ORDER, id="typed", labels=runs.ACME)
    with refused("run_conflict", "chat"):
        system.start(runs.chat, ["another"], id="chat")
    assert system.log.head == TIP["head"]


def test_every_unfinished_run_is_resumed_below():
    (found,) = [found for filters, found in SEARCHES if not filters]
    unfinished = {each["id"] for each in found if each["state"] not in ("completed", "cancelled")}
    assert unfinished == {*UNFINISHED, "cancelling"}


@pytest.mark.parametrize("run_id", UNFINISHED)
def test_a_run_resumes_with_no_step_repeated(system, effects, run_id):
    help_on, new_effects, result = UNFINISHED[run_id]
    run = system.handle(run_id)
    help_on(system, run)
    assert run.result() == result
    assert [each for graph in effects.values() for each in graph] == new_effects
    assert verify(system.log, TIP["head"]).position > TIP["position"]


def test_recovery_runs_only_what_is_due(system, effects, clock):
    system.recover()
    clock.advance(0)
    assert effects == {"cancelling": ["free"], "changed": ["pay"]}
    assert system.handle("cancelling").state() == "cancelled"
    clock.advance(timedelta(hours=10))  # The budget's next day begins, and each tick is skipped.
    assert effects == {"cancelling": ["free"], "changed": ["pay"], "held": ["c"]}
    assert system.usage(runs.GLOBEX, per="day") == {"usd": 1}


def test_a_topic_gives_its_waiting_message_once(system, clock):
    assert system.start(runs.listening, "paid-3").result() == ["new first", "kept", "new last"]
    others = [system.start(runs.listening, topic) for topic in ("paid-1", "paid-3")]
    clock.advance(0)
    assert [each.state() for each in others] == ["waiting", "waiting"]


def test_its_replica_restores(replica, log_path):
    cli("restore", replica, log_path)
    assert_holds(plain(verified(log_path, REPLICA_TIP["head"])), REPLICA_TIP, "verify")


def test_its_replica_is_taken_over(replica, open_system, effects, tmp_path):
    system = open_system(runs.AGENTS, replica=replica)
    assert system.log.head == REPLICA_TIP["head"]
    assert system.handle("before").result() == "old only"
    run = system.handle("asking")
    approve(system, run)
    assert run.result() == ["old first", "old second", "yes", "new pay"]
    assert effects == {"asking": ["pay"]}
    assert system.start(runs.listening, "paid-3").result()[1] == "kept"
    head = system.log.head
    system.close()
    cli("restore", replica, tmp_path / "restored")
    assert verified(tmp_path / "restored", REPLICA_TIP["head"]).head == head
