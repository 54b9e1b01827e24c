"""Runs that the second release left waiting, failed or cut short go on as they began."""

import json
import shutil
from pathlib import Path

import pytest
from fixtures.unfinished2 import runs
from releases.test_format_1 import assert_holds, plain

from graphfold.eventlog import EventLog
from graphfold.eventlog import events as ev
from graphfold.projections import replay, verify

FIXTURE = Path(runs.__file__).parent
VIEWS = json.loads((FIXTURE / "views.json").read_text())
TIP = json.loads((FIXTURE / "tip.json").read_text())
LINE = {"size": "large", "price": "5.00"}

# What each run returns, flattened. "new x" says that the effect x happens after the upgrade, once,
# and no other effect does. Before a colon is what a person must do first, besides answering "yes".
OUTPUTS = {
    "plain": "old first, old second, yes, new last",
    "plain::answered": "wake: old first, old second, in the pause, new last",
    "plain::redone": "old first, old second, yes, new last",
    "plain:fails": "retry: old first, new second, yes, new last",
    "plain:fails:retrying": "old first, new second, yes, new last",
    "plain:hangs": "old first, new second, yes, new last",
    "plain:hangs:closed": "old first, new second, yes, new last",
    "plain:hangs:confirm": "confirm: old first, new second, yes, new last",
    "awaiting": "old first, old second, yes, new last",
    "awaiting:fails": "retry: old first, new second, yes, new last",
    "awaiting:hangs": "old first, new second, yes, new last",
    "chat": "old reply-0, hello, old reply-1, and then?, old reply-2, yes",
    "chat::early": "old reply-0, early 0, old reply-1, yes, new reply-2, early 1",
    "skipping": "yes, new last",
    "gathered": "old a1, old a2, old b1, old b2, yes, new last",
    "gathered:fails": "retry: old a1, new a2, old b1, new b2, yes, new last",
    "gathered:hangs": "old a1, old a2, old b1, new b2, yes, new last",
    "sibling_fails": "retry: new a, old b",
    "task_group": "retry: old a, new b, old c",
    "completing": "old b, old c, old a, yes, new last",
    "two_questions": "lawful, old tell legal, yes, new tell approve",
    "race": "old quick, old second, yes, new last",
    "race:fails": "retry: old quick, new second, yes, new last",
    "race:hangs": "old quick, new second, yes, new last",
    "race_of_threads": "old quick, yes, new last",
    "race_of_questions": "old first, yes, new last",
    "timed_out": "old fallback, old second, yes, new last",
    "timed_out:fails": "retry: old fallback, new second, yes, new last",
    "timed_out:hangs": "old fallback, new second, yes, new last",
    "timed_out_thread": "old fallback, yes, new last",
    "in_time": "old primary, yes, new last",
    "unanswered": "old escalate, yes, new last",
    "checkout": "old wallet, old receipt, yes, new last",
    "checkout:fails": "retry: old wallet, new receipt, yes, new last",
    "checkout:fails:retrying": "old wallet, new receipt, yes, new last",
    "checkout:hangs": "old wallet, new receipt, yes, new last",
    "checkout:hangs:closed": "old wallet, new receipt, yes, new last",
    "awaiting_checkout": "old wallet, old receipt, yes, new last",
    "awaiting_checkout:fails": "retry: old wallet, new receipt, yes, new last",
    "awaiting_checkout:fails:retrying": "old wallet, new receipt, yes, new last",
    # Format 2 does not say that the wallet followed from the card. Neither was charged.
    "wallet_in_doubt:fails": "retry: new card, new receipt",
    "wallet_in_doubt:hangs": "new wallet, new receipt",
    "charged_twice": "old card, old receipt, yes, new last",
    "fails_after_approval": "retry: old wallet, yes, new receipt",
    "nested": "old first, old wallet, old inner, yes, new last",
    "nested:fails": "retry: old first, old wallet, new inner, yes, new last",
    "nested:fails:retrying": "old first, old wallet, new inner, yes, new last",
    "nested:hangs": "old first, old wallet, new inner, yes, new last",
    "awaiting_nested": "old a1, old a2, old b1, old b2, yes, new last",
    "awaiting_nested:fails": "retry: old a1, new a2, old b1, old b2, yes, new last",
    "awaiting_nested:hangs": "old a1, new a2, old b1, old b2, yes, new last",
    "refund": "confirm: old first, new pay, new last",
    "refund::closed": "resolve: old first, by hand, new last",
    "inner_refund": "resolve: old first, by hand, new last",
    "pool": "old a, old b, old c, old d, yes, new last",
    "pool:fails": "retry: old a, new b, old c, old d, yes, new last",
    "pool:hangs": "old a, new b, old c, old d, yes, new last",
    "pool_in_a_step": "old a, old b, old c, old second, yes, new last",
    "pool_in_a_step:fails": "retry: old a, old b, old c, new second, yes, new last",
    "pool_in_a_step:hangs": "old a, old b, old c, new second, yes, new last",
    "parent": "old first, old child, yes, new last",
    "parent:asks": "old first, old child, yes, yes, new last",
    "parent:fails": "retry: old first, new child, yes, new last",
    "parent:hangs": "old first, new child, yes, new last",
    "forgiving_parent": "old by itself, old second, yes, new last",
    "forgiving_parent:fails": "retry: old by itself, new second, yes, new last",
    "sleeping": "old first, old second, new last",
    "reporting": "old first, old second, yes, new last",
    "reporting:fails": "retry: old first, new second, yes, new last",
    "reporting:hangs": "old first, new second, yes, new last",
    "spending::1": "fund: old a, new b, new c",
    "spending::2": "fund: old a, old b, new c",
    "typed:stored": "True, True, True, yes, new last",
    "typed:fresh": "True, True, True, yes, new last",
}
DECISIONS = {
    "wake": lambda graph: graph.wake(),
    "retry": lambda graph: graph.retry("w"),
    "confirm": lambda graph: graph.confirm_replay("w"),
    "resolve": lambda graph: graph.resolve("w", output="by hand", step="pay"),
    "fund": lambda graph: graph.set_budget(usd=10),
}


@pytest.fixture(autouse=True)
def effects(log_path, monkeypatch):
    shutil.copytree(FIXTURE / "log", log_path)
    monkeypatch.setattr(runs, "outside", runs.Outside(is_upgraded=True))
    return runs.outside.effects


def flattened(value):
    if not isinstance(value, list):
        return [str(value)]
    return [each for part in value for each in flattened(part)]


def resume(system, graph_id, decision):
    graph = system.graph(graph_id)
    if decision:
        assert graph.reconcile_and_wait().status != "reconciled"
        assert not runs.outside.effects
        DECISIONS[decision](graph)
    while graph.reconcile_and_wait().status == "waiting" and (questions := graph.questions()):
        last = questions[-1]
        graph.send(last.work_id, last.name, LINE if last.name == "line" else "yes")
    events = [event for frame in system.log.frames(graph_id) for event in frame.events]
    assert [event for event in events if isinstance(event, ev.PathChanged)] == []
    return graph, events


def test_it_verifies_and_replays_to_the_same_views(log_path):
    with EventLog.open(log_path, readonly=True) as log:
        assert (log.format, verify(log, TIP["head"]).position) == (2, TIP["position"])
        assert log.graph_ids() == list(VIEWS) == sorted([*OUTPUTS, "undone"])
        for graph_id, view in VIEWS.items():
            assert_holds(plain(replay(log, graph_id)), view, graph_id)


def test_a_system_opens_it_without_changing_it(open_system):
    system = open_system(runs.AGENTS)
    for graph_id, view in VIEWS.items():
        assert_holds(plain(system.graph(graph_id).view()), view, graph_id)
    assert (system.log.format, system.log.head) == (2, TIP["head"])


@pytest.mark.parametrize("graph_id", OUTPUTS)
def test_a_run_resumes_with_no_effect_repeated(open_system, effects, graph_id):
    decision, _, output = OUTPUTS[graph_id].rpartition(": ")
    system = open_system(runs.AGENTS)
    graph, _ = resume(system, graph_id, decision)
    assert flattened(graph.output("w")) == output.split(", ")
    new = [each.removeprefix("new ") for each in output.split(", ") if each.startswith("new ")]
    assert sorted(effects[graph_id]) == sorted(new)
    assert replay(system.log, graph_id) == graph.view()
    assert verify(system.log, TIP["head"]).position > TIP["position"]


def test_an_inner_confirm_step_that_is_confirmed_runs_once_more(open_system, effects):
    graph, _ = resume(open_system(runs.AGENTS), "inner_refund", "confirm")
    assert graph.output("w") == ["old first", "new pay", "new last"]
    assert effects["inner_refund"] == ["pay", "last"]


def test_a_booking_that_was_undone_is_not_paid_for_by_a_retry(open_system, effects):
    graph, _ = resume(open_system(runs.AGENTS), "undone", "retry")
    assert "redo" in graph.reconcile_and_wait().failures["w"].message
    assert not effects
    graph.redo("w")
    assert graph.reconcile_and_wait().status == "reconciled"
    assert effects["undone"] == ["book", "pay"]


def test_what_a_waiting_run_reported_outside_steps_is_not_logged_again(open_system):
    graph, events = resume(open_system(runs.AGENTS), "reporting", None)
    assert graph.usage() == {"usd": 1 + 2 + 4}
    reports = [each.facet for each in events if isinstance(each, ev.RuntimeEvent)]
    assert reports == ["noted", "emitted", "emitted", "partial", "noted", "completed"]
    assert graph.streamed("w") == ["a word"]


@pytest.mark.parametrize(("graph_id", "decision"), [("fails", "retry"), ("hangs", None)])
def test_only_what_came_after_the_last_finished_step_is_reported_again(
    open_system, graph_id, decision
):
    """Format 2 does not say where in the agent a report was made."""
    graph, events = resume(open_system(runs.AGENTS), f"reporting:{graph_id}", decision)
    assert graph.usage() == {"usd": 1 + 2 + 2 + 4}
    assert sum(getattr(each, "facet", None) == "noted" for each in events) == 2
