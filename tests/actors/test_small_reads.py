"""Summaries, pages and single results agree with the whole view."""

from collections import Counter
from dataclasses import dataclass

import pytest
from support import PATIENCE
from support.audit import table
from support.durable_graph import run_durable_graph
from support.hosting import drive, until_cancelled

from graphfold.actors import Work
from graphfold.eventlog import EventLog, GraphError
from graphfold.eventlog.storage import index
from graphfold.projections import read_output, read_record, replay, routes
from graphfold.projections.state.deferrals import describe
from graphfold.projections.state.graph import GraphState
from graphfold.projections.state.load import replay_events
from graphfold.projections.summary import page_of, summary_of


@dataclass
class Price:
    cents: int


def emit_keys(run):
    for key in "abc":
        run.emit(key, key=key)


def fail(run):
    raise ValueError("no")


AGENTS = {"echo": lambda run: run.args, "keys": emit_keys, "fail": fail, "hold": until_cancelled}


def check_every_position(path):
    """Returns the states that were seen."""
    seen = set()
    with EventLog.open(path, readonly=True) as log:
        for graph_id in log.graph_ids():
            state = GraphState(graph_id)
            for _ in replay_events(log, state):
                rows = [describe(state, node) for node in state.nodes.values()]
                summary = summary_of(state)
                assert summary.counts == dict(Counter(row.state for row in rows))
                waits = Counter(row.deferred.reason for row in rows if row.deferred)
                assert summary.waiting == dict(waits)
                for name in summary.counts:
                    expected = tuple(row for row in rows if row.state == name)
                    assert page_of(state, name, 0, 1000).work == expected
                seen.update(summary.counts)
    return seen


def test_a_summary_counts_the_views_rows_at_every_position(open_system, log_path, tmp_path):
    graph = open_system(AGENTS).graph("g")
    drive(graph, Work("k", "keys"), Work("e", "echo", each="k"), Work("f", "fail"))
    with graph.subscribe(after=graph.summary().position) as events:
        graph.schedule_update([Work("h", "hold")])
        while events.get(PATIENCE).kind != "attempt_begun":
            pass
    drive(graph, Work("h2", "echo", replaces="h"), Work("a", "echo", approval=True))
    run_durable_graph(tmp_path / "durable")

    seen = check_every_position(log_path) | check_every_position(tmp_path / "durable")

    assert seen >= {"pending", "running", "completed", "failed", "superseded", "skipped"}
    summary = graph.summary()
    assert (summary.revision, summary.closed, summary.paused) == (3, False, False)
    assert summary.position == graph.view().position
    assert summary.waiting == {"approval_required": 1}
    assert summary.counts["running"] == 0


def test_pages_miss_and_repeat_nothing_while_the_graph_changes(open_system):
    graph = open_system(AGENTS).graph("g")
    graph.schedule_update([Work(f"w{n}", "echo", approval=True) for n in range(7)])

    first = graph.list_work("pending", limit=3)
    graph.reject("w0")
    graph.schedule_update([Work("late", "echo", approval=True)])
    second = graph.list_work("pending", cursor=first.next_cursor, limit=5)

    listed = [row.work_id for row in first.work + second.work]
    assert listed == [*(f"w{n}" for n in range(7)), "late"]
    assert second.next_cursor is None
    assert graph.list_work("failed").work == ()


@pytest.mark.parametrize(
    "wrong", [{"state": "done"}, {"cursor": "x"}, {"cursor": "9"}, {"cursor": -1}, {"limit": 0}]
)
def test_a_wrong_page_is_refused(open_system, wrong):
    with pytest.raises(GraphError) as refusal:
        open_system(AGENTS).graph("g").list_work(**wrong)
    assert refusal.value.reason == "invalid_argument"


def test_too_many_routes_are_refused_and_can_be_left_out(open_system, monkeypatch):
    system = open_system(AGENTS)
    graph = system.graph("g")
    drive(graph, Work("k", "keys"), *[Work(name, "echo", after=["k"]) for name in "ab"])
    monkeypatch.setattr(routes, "MAX_ROUTES", 8)
    whole = graph.view()
    assert len(whole.routes) == 8

    monkeypatch.setattr(routes, "MAX_ROUTES", 7)
    with pytest.raises(GraphError, match="routes=False") as refusal:
        graph.view()

    assert refusal.value.reason == "view_too_large"
    small = graph.view(routes=False)
    assert (small.routes, small.edges, small.records) == ((), whole.edges, whole.records)
    assert replay(system.log, "g", routes=False) == small


def test_graphs_with_failed_work_come_from_the_index(open_system):
    system = open_system(AGENTS)
    drive(system.graph("bad"), Work("w", "fail"))
    drive(system.graph("good"), Work("w", "echo"))
    assert (system.graph_ids(failed=True), system.graph_ids(failed=False)) == (["bad"], ["good"])

    drive(system.graph("bad"), Work("again", "echo", replaces="w"))

    assert system.graph_ids(failed=True) == []


def test_failed_work_is_found_behind_the_index_rows_of_release_1(open_system, log_path):
    with open_system(AGENTS) as system:
        drive(system.graph("bad"), Work("w", "fail"))
        drive(system.graph("good"), Work("w", "echo"))
    with table(log_path, "index") as rows:
        for key, summary in list(rows.items()):
            if not key.endswith(index.position_key(0)):
                rows[key] = (int.from_bytes(summary) % index.EXTENDED).to_bytes(2)

    system = open_system()

    assert not any(summary & index.FAILED_WORK for _, summary in system.log.summaries())
    assert (system.graph_ids(failed=True), system.graph_ids(failed=False)) == (["bad"], ["good"])


def test_results_are_read_from_a_log_alone(open_system, log_path):
    graph = open_system(AGENTS).graph("g")
    drive(graph, Work("p", "echo", args=Price(5)), Work("f", "fail"))
    record_of = {record.work_id: record.record_id for record in graph.view().records}

    with EventLog.open(log_path, readonly=True) as log:
        assert read_output(log, "g", "p", type=Price) == graph.output("p", Price) == Price(5)
        assert read_record(log, "g", record_of["p"]) == {"cents": 5}
        assert read_record(log, "g", record_of["f"]) == "ValueError: no"
        with pytest.raises(GraphError, match="it failed with"):
            read_output(log, "g", "f")
        with pytest.raises(GraphError) as refusal:
            read_record(log, "g", "unknown")
    assert refusal.value.reason == "record_not_found"
