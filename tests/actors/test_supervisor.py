"""The supervisor: when it is woken, what a turn commits, and what a failed turn does."""

import queue
import threading

import pytest
from support import PATIENCE, refused, wait_for
from support.contract import AGENTS, drive, events_of, job, states_of, wait, writes_nothing

from graphfold.actors import Finish, Stop, Work
from graphfold.actors.engine import Engine


def wakes_of(system):
    return [
        (wake.status, [attempt.status for attempt in wake.attempts])
        for wake in system.store.list_supervisor_wakes("g")
    ]


class Gated:
    """A supervisor whose turns the test is handed, and ends."""

    def __init__(self):
        self._turns, self._ends = queue.Queue(), threading.Semaphore(0)

    def __call__(self, turn):
        self._turns.put(turn)
        assert self._ends.acquire(timeout=PATIENCE)

    def take(self):
        return self._turns.get(timeout=PATIENCE)

    def end(self):
        self._ends.release()

    def has_more(self):
        return not self._turns.empty()


def test_a_driven_empty_graph_gets_one_wake(open_system):
    turns = []
    system = open_system(AGENTS, supervisor=turns.append)
    assert drive(system.graph("g")).status == "reconciled"
    assert [(turn.graph.id, turn.reason, turn.view.schedule.work) for turn in turns] == [
        ("g", "idle", ())
    ]
    assert system.store.list_supervisor_wakes("g")[0].root_session_id == "g"
    assert wakes_of(system) == [("delivered", ["delivered"])]


def test_only_new_facts_bring_another_wake(open_system):
    turns = []
    graph = open_system(AGENTS, supervisor=turns.append).graph("g")
    graph.schedule_update([job("a"), job("b", after=["a"])])
    drive(graph)
    assert [len(turn.view.records) for turn in turns] == [2]
    system = open_system(AGENTS, supervisor=turns.append)
    graph = system.graph("g")
    with writes_nothing(system.log):
        assert system.recover() == []
        graph.wake()
        drive(graph)
    graph.schedule_update([job("c")])
    drive(graph)
    assert [len(turn.view.records) for turn in turns] == [2, 3]


def test_a_failure_wakes_the_supervisor_while_other_work_runs(open_system):
    supervisor = Gated()
    graph = open_system(AGENTS, supervisor=supervisor).graph("g")
    graph.schedule_update([job("slow", agent="hold"), job("a", agent="fail")])
    turn = supervisor.take()
    assert turn.reason == "failed"
    assert [row.state for row in turn.view.readiness.work] == ["running", "failed"]
    turn.schedule_update([job("a2", replaces="a")], [Stop("slow")])
    supervisor.end()
    assert supervisor.take().reason == "idle"
    supervisor.end()
    assert drive(graph).status == "reconciled"


def test_work_goes_on_during_a_turn_and_the_next_turn_covers_it(open_system):
    supervisor = Gated()
    system = open_system(AGENTS, supervisor=supervisor)
    graph = system.graph("g")
    graph.wake()
    first = supervisor.take()
    graph.schedule_update([job("a"), job("b", agent="fail", after=["a"])])
    wait_for(graph, "failed", "b")
    assert (first.view.records, supervisor.has_more()) == ((), False)
    assert wakes_of(system) == [("running", ["running"])]
    supervisor.end()
    assert len(supervisor.take().view.records) == 2
    supervisor.end()
    drive(graph)
    assert wakes_of(system) == [("delivered", ["delivered"])] * 2


def test_turns_of_different_graphs_run_side_by_side(open_system):
    supervisor = Gated()
    system = open_system(AGENTS, supervisor=supervisor)
    system.graph("g").wake(), system.graph("h").wake()
    assert {supervisor.take().graph.id, supervisor.take().graph.id} == {"g", "h"}
    supervisor.end(), supervisor.end()


def test_a_turns_updates_are_checked_at_once_and_commit_with_the_delivery(open_system):
    supervisor = Gated()
    system = open_system(AGENTS, supervisor=supervisor)
    graph = system.graph("g")
    graph.wake()
    turn = supervisor.take()
    with writes_nothing(system.log):
        assert turn.schedule_update([job("a")]).revision == 1
        with refused("unknown_work"):
            turn.schedule_update([job("x", after=["nothing"])])
        with refused("unknown_agent"):
            turn.schedule_update([job("x", agent="nobody")])
        assert not turn.schedule_update([job("a")]).created
        assert turn.schedule_update([job("b", after=["a"])]).revision == 2
    supervisor.end()
    second = supervisor.take()
    with refused("turn_ended"):
        turn.schedule_update([job("late")])
    second.schedule_update(finish=Finish(["b"]))
    supervisor.end()
    assert (drive(graph).status, graph.is_closed) == ("reconciled", True)
    assert states_of(graph) == {"a": "completed", "b": "completed"}
    frame = system.log.frame_at(wait_for(graph, "wake_attempt_completed").position)
    updates = [event for event in events_of(graph) if event.kind == "schedule_updated"]
    assert [event.position <= frame.last_position for event in updates] == [True, True, False]
    assert {event.value["by"] for event in updates} == {"supervisor"}
    assert wakes_of(system) == [("delivered", ["delivered"])] * 2


def test_a_failed_turn_commits_nothing_and_is_tried_again(open_system):
    turns = []

    def supervisor(turn):
        turns.append(turn)
        if not turn.view.schedule.work:
            turn.schedule_update([job(f"plan {len(turns)}")])
        if len(turns) == 1:
            raise SystemExit("the model is down")

    system = open_system(AGENTS, supervisor=supervisor)
    result = drive(system.graph("g"))
    assert (result.status, result.supervisor_error) == ("reconciled", None)
    assert states_of(system.graph("g")) == {"plan 2": "completed"}
    assert wakes_of(system)[0] == ("delivered", ["retryable_failed", "delivered"])


def test_a_turn_whose_updates_no_longer_fit_commits_none_of_them(open_system):
    supervisor = Gated()
    system = open_system(AGENTS, supervisor=supervisor)
    graph = system.graph("g")
    graph.wake()
    turn = supervisor.take()
    turn.schedule_update([job("first")])
    turn.schedule_update([job("taken", instruction="the supervisor's")])
    graph.schedule_update([job("taken", instruction="the host's")])
    supervisor.end()
    assert [work.work_id for work in supervisor.take().view.schedule.work] == ["taken"]
    assert wakes_of(system) == [("running", ["retryable_failed", "running"])]
    supervisor.end(), supervisor.end()


def test_after_three_attempts_the_wake_is_exhausted_until_the_graph_is_woken(open_system):
    def down(turn):
        raise ConnectionError("the model is down")

    system = open_system(AGENTS, supervisor=down)
    result = drive(system.graph("g"))
    assert result.status == "failed"
    assert result.supervisor_error == "ConnectionError: the model is down"
    assert wakes_of(system) == [("exhausted", ["retryable_failed"] * 3)]
    turns = []
    system = open_system(AGENTS, supervisor=turns.append)
    graph = system.graph("g")
    graph.schedule_update([job("a")])
    assert (drive(graph).status, graph.work("a").state, turns) == ("failed", "completed", [])
    graph.wake()
    assert (drive(graph).status, len(turns)) == ("reconciled", 1)


def test_a_supervisor_that_never_finishes_runs_out_of_turns(open_system):
    def restless(turn):
        turn.schedule_update([job(f"step {turn.view.schedule.revision}")])

    graph = open_system(AGENTS, supervisor=restless, max_supervisor_turns=3).graph("g")
    result = drive(graph)
    assert (result.status, result.supervisor_error.type) == ("failed", "OutOfTurns")
    graph = open_system(AGENTS, supervisor=restless, max_supervisor_turns=3).graph("g")
    assert (drive(graph).status, len(states_of(graph))) == ("failed", 3)
    graph.wake()
    assert (drive(graph).status, len(states_of(graph))) == ("failed", 6)


def test_a_pause_supersedes_the_open_turn(open_system):
    supervisor = Gated()
    system = open_system(AGENTS, supervisor=supervisor)
    graph = system.graph("g")
    graph.wake()
    supervisor.take().schedule_update([job("dropped")])
    graph.stop()
    assert drive(graph).status == "cancelled"
    graph.wake()
    graph.schedule_update([job("a")])
    wait_for(graph, "completed", "a")
    assert (wakes_of(system), supervisor.has_more()) == ([("superseded", ["superseded"])], False)
    supervisor.end()
    supervisor.take()
    supervisor.end()
    assert (drive(graph).status, states_of(graph)) == ("reconciled", {"a": "completed"})


def test_a_finish_supersedes_the_open_turn(open_system):
    supervisor = Gated()
    system = open_system(AGENTS, supervisor=supervisor)
    graph = system.graph("g")
    graph.wake()
    supervisor.take().schedule_update([job("dropped")])
    graph.schedule_update(finish=Finish())
    supervisor.end()
    assert drive(graph).status == "reconciled"
    system.close()
    system = open_system(AGENTS, supervisor=supervisor)
    assert drive(system.graph("g")).status == "reconciled"
    assert (wakes_of(system), states_of(system.graph("g"))) == (
        [("superseded", ["superseded"])],
        {},
    )


def test_a_graph_that_waits_is_idle(open_system):
    turns = []
    graph = open_system(AGENTS, supervisor=turns.append).graph("g")
    graph.schedule_update([job("gate", approval=True)])
    assert (drive(graph).status, [turn.reason for turn in turns]) == ("waiting", ["idle"])


def test_a_supervisor_may_not_wait_for_its_own_graph(open_system):
    done = threading.Event()

    def supervisor(turn):
        with refused("reentrant_wait"):
            drive(turn.graph)
        done.set()

    open_system(AGENTS, supervisor=supervisor).graph("g").wake()
    wait(done)


@pytest.mark.parametrize("when", ["at once", "after a change", "after the close"])
def test_a_turns_view_is_at_its_own_position_whenever_it_is_read(open_system, when):
    turns = []

    def supervisor(turn):
        turns.append(turn)
        if when == "at once":
            assert turn.view is turn.view

    system = open_system({"a": str}, supervisor=supervisor)
    graph = system.graph("g")
    for work_id in "ab":
        graph.schedule_update([Work(work_id, "a")])
        graph.reconcile_and_wait(PATIENCE)
    if when == "after the close":
        system.close()
    seen = [[(row.work_id, row.state) for row in turn.view.readiness.work] for turn in turns]
    assert seen == [[("a", "completed")], [("a", "completed"), ("b", "completed")]]


def test_a_view_is_built_only_if_it_is_read_and_without_routes_if_they_are_too_many(
    open_system, monkeypatch
):
    built, views, view = [], [], Engine.view

    def counted(engine, graph_id, routes=True):
        built.append(routes)
        return view(engine, graph_id, routes)

    monkeypatch.setattr(Engine, "view", counted)
    monkeypatch.setattr("graphfold.projections.routes.MAX_ROUTES", 0)
    system = open_system(
        {"a": str}, supervisor=lambda turn: turn.graph.id == "read" and views.append(turn.view)
    )
    for graph_id, expected in [("unread", []), ("read", [True, False])]:
        graph = system.graph(graph_id)
        graph.schedule_update([Work("a", "a"), Work("b", "a", after=["a"])])
        assert (graph.reconcile_and_wait(PATIENCE).supervisor_error, built) == (None, expected)
    assert [len(each.readiness.work) for each in views] == [2]
