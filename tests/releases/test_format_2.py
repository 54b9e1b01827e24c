"""Every later release must open, verify, replay and resume the log that the second one wrote."""

import json
import shutil
from pathlib import Path
from typing import get_args

import pytest
from faults.history import stored_events
from releases.test_format_1 import TIP as FORMAT_1_TIP
from releases.test_format_1 import assert_holds, plain
from support import refused
from support.audit import cli, cli_json

from graphfold.actors import Work
from graphfold.eventlog import EventLog
from graphfold.eventlog import events as ev
from graphfold.projections import replay, verify

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format2"
VIEWS = json.loads((FIXTURE / "views.json").read_text())
TIP = json.loads((FIXTURE / "tip.json").read_text())
EVENTS = [json.loads(line) for line in (FIXTURE / "events.jsonl").read_text().splitlines()]


@pytest.fixture
def log(log_path):
    with EventLog.open(shutil.copytree(FIXTURE / "log", log_path), readonly=True) as log:
        yield log


def test_it_holds_every_event(log):
    """Of formats 1 and 2. A later format needs a fixture of its own."""
    stored = [event for frame in log.frames() for event in frame.events]
    assert set(map(type, stored)) == {*get_args(ev._Format1), *get_args(ev._Format2)}
    assert {each.kind for each in stored if ev.tag_of(each) == "wait_opened"} == {
        "answer",
        "sleep",
        "call",
    }
    assert "skipped" in {getattr(each, "facet", None) for each in stored}
    assert log.format == 2


def test_it_verifies_with_its_head_its_archive_and_the_head_of_format_1(log):
    for tip in (TIP, FORMAT_1_TIP):
        found = verify(log, tip["head"], archives=[FIXTURE / "archive.jsonl"])
        assert (found.noted_head_at, found.noted_head_proves_from) == (tip["position"], 1)
    assert_holds(plain(found), TIP, "verify")
    assert (found.erased_payloads, found.pruned_graphs, found.unproved_graphs) == (2, 1, 0)


def test_it_replays_to_the_same_events_and_views(log):
    added = [each for each in stored_events(log.path) if each.position > FORMAT_1_TIP["position"]]
    assert_holds(plain(added), EVENTS, "events")
    for graph_id, view in VIEWS.items():
        assert_holds(plain(replay(log, graph_id)), view, graph_id)


def test_its_export_imports_with_the_same_head(log, tmp_path):
    cli("export", log.path, "-o", tmp_path / "file")
    assert cli_json("import", tmp_path / "file", tmp_path / "new")["head"] == TIP["head"]


def test_a_system_opens_it_without_changing_it(log, open_system):
    system = open_system({"echo": lambda run: None})
    for graph_id, view in VIEWS.items():
        assert_holds(plain(system.graph(graph_id).view()), view, graph_id)
    steps, branches = system.graph("steps"), system.graph("branches")
    assert steps.output("ticket")[0] == 50
    assert steps.usage()["tokens"] == 900
    assert system.graph("payment").output("refund") == "paid"
    assert branches.output("first") == {"by": "first", "args": 2}
    same = Work("second", "echo", "Follow the style guide. " * 50, after=["first"])
    assert not branches.schedule_update([same]).created
    with refused("content_erased", "privacy"):
        system.graph("erased").output("private")
    with refused("graph_pruned", "ops"):
        system.graph("retired").view()
    assert system.log.head == TIP["head"]


def test_it_resumes(log, open_system):
    def asking(run):
        draft = run.step("draft", lambda: "written again")
        return [draft, run.wait("review", ask=draft)]

    system = open_system({"asking": asking})
    graph = system.graph("asking")
    assert [(each.name, each.ask) for each in graph.questions()] == [
        ("review", "written before the release")
    ]
    graph.send("essay", "review", "fine")
    assert graph.reconcile_and_wait().status == "reconciled"
    assert graph.output("essay") == ["written before the release", "fine"]
    assert verify(system.log, TIP["head"]).position > TIP["position"]
