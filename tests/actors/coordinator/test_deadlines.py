"""`not_before`, sleeps and the deadlines of waits."""

import os
import threading
from datetime import UTC, datetime

import pytest
from support import refused, wait_for
from support.hosting import drive, reasons
from support.kills import KillableHost

from graphfold.actors import Stop, Work
from graphfold.actors.store import cache


@pytest.fixture
def host(log_path):
    with KillableHost(log_path) as host:
        host.open()
        yield host


HOUR = 3600


def sleeper(run):
    run.sleep("nap", run.args)
    return "rested"


def impatient(run):
    try:
        return run.wait("q", timeout=run.args)
    except TimeoutError:
        return "timed out"


def add_until(kind, *work):
    return lambda graph: (graph.schedule_update(work), wait_for(graph, kind))


@pytest.fixture
def loads(monkeypatch):
    """The graphs that the store reads from the log."""
    loaded, add = [], cache.GraphCache.add

    def counting(self, state, message):
        loaded.append(state.graph_id)
        add(self, state, message)

    monkeypatch.setattr(cache.GraphCache, "add", counting)
    return loaded


@pytest.mark.parametrize("form", [float, lambda time: datetime.fromtimestamp(time, UTC)])
def test_work_waits_for_its_time_across_a_kill_and_holds_no_slot(host, form):
    due = round(host.clock()) + HOUR
    host.add_and_die(Work("later", "give", not_before=form(due)), Work("now", "give"), at="now")
    host.system.recover()
    wait_for(host.graph, "completed", "now")
    assert host.graph.work("later").deferred.reason == "not_due"
    assert host.graph.work("later").not_before == due
    assert host.system.graph_ids(waiting="not_due") == ["g"]
    assert not host.graph.schedule_update([Work("later", "give", not_before=0)]).created

    host.clock.skipped = due - 0.2 - host.clock()
    host.restart()
    host.system.recover()
    assert wait_for(host.graph, "attempt_begun", "later").time >= due


def test_a_time_with_no_zone_is_refused(host):
    with refused("invalid_argument", "not_before"):
        host.graph.schedule_update([Work("w", "give", not_before=datetime(2030, 1, 1))])


def test_a_time_holds_items_and_children_too(host):
    due = host.clock() + 0.3
    host.open(parent=lambda run: run.call("c", Work("w", "give", not_before=due)))
    items = Work("s", "emit", args={"a": 1}), Work("e", "item", each="s", not_before=due)
    assert host.drive(*items, Work("p", "parent")).status == "reconciled"
    assert all(wait_for(host.graph, "attempt_begun", w).time >= due for w in ("e/a", "p/c/w"))


def test_stopping_work_that_waits_for_a_time_ends_the_drive(host):
    host.open(sleeper=sleeper)
    work = Work("w", "sleeper", args=HOUR), Work("v", "give", not_before=host.clock() + HOUR)
    host.killed(add_until("attempt_suspended", *work))
    host.graph.schedule_update(stop=[Stop("w"), Stop("v")])
    assert (host.drive().status, host.system.recover()) == ("reconciled", [])


def test_a_sleep_ends_at_its_first_time_and_outside_the_timeout(host):
    host.open(sleeper=sleeper)
    host.killed(add_until("attempt_suspended", Work("w", "sleeper", args=HOUR, timeout=30)))
    assert host.graph.work("w").deferred.reason == "not_due"
    due = wait_for(host.graph, "wait_opened").time + HOUR
    host.clock.skipped = due - 0.2 - host.clock()
    assert (host.drive().status, host.graph.output("w")) == ("reconciled", "rested")
    assert wait_for(host.graph, "completed").time >= due
    assert host.ran() == ["w", "w"]


def test_a_deadline_passes_while_no_host_runs_and_a_late_answer_is_refused(host):
    host.open(impatient=impatient)
    host.killed(lambda graph: drive(graph, Work("w", "impatient", args=HOUR)))
    [question] = host.graph.questions()
    assert question.deadline == question.since + HOUR
    assert reasons(host.drive()) == {"w": "answer_required"}

    host.clock.skipped = HOUR
    host.restart()
    with refused("answer_too_late", "'q'"):
        host.graph.send("w", "q", "late")
    host.system.recover()
    assert wait_for(host.graph, "completed").value == "timed out"


def test_an_answer_in_time_counts_however_late_the_run_goes_on(host):
    host.open(impatient=impatient)
    host.drive(Work("w", "impatient", args=HOUR))
    host.killed(lambda graph: graph.send("w", "q", "in time"), at="w")
    host.clock.skipped = 2 * HOUR
    host.drive()
    assert host.graph.output("w") == "in time"


def test_once_timed_out_always_timed_out(host):
    host.open(agent=lambda run: run.wait("q", timeout=0.01 if run.attempt == 1 else HOUR))
    host.graph.schedule_update([Work("w", "agent")])
    wait_for(host.graph, "failed")
    host.killed(lambda graph: graph.retry("w"), at="w")
    assert host.drive().failures["w"].type == "TimeoutError"


def test_a_deadline_that_passed_in_a_pause_fires_at_the_wake(host):
    host.open(impatient=impatient)
    host.drive(Work("w", "impatient", args=HOUR))
    host.killed(lambda graph: graph.stop())
    host.clock.skipped = HOUR
    assert host.drive().status == "cancelled"
    host.graph.wake()
    assert (host.drive().status, host.graph.output("w")) == ("reconciled", "timed out")


@pytest.mark.parametrize("agent", ["sleeper", "impatient"])
def test_a_time_comes_for_a_graph_that_has_left_memory(host, monkeypatch, loads, agent):
    monkeypatch.setattr(cache, "MAX_IDLE_GRAPHS", 0)
    host.open(sleeper=sleeper, impatient=impatient)
    host.graph.schedule_update([Work("w", agent, args=1)])
    wait_for(host.graph, "attempt_suspended")
    drive(host.system.graph("other"), Work("w", "give"))
    loads.clear()
    wait_for(host.graph, "completed")
    assert "g" in loads


def test_runs_that_wait_hold_no_threads_and_cost_a_restart_nothing(host, loads):
    count = int(os.environ.get("GRAPHFOLD_WAITING_RUNS", "40"))
    names = [f"g{n:05}" for n in range(count)]

    def add_all(_):
        threads = threading.active_count()
        for n, name in enumerate(names):
            work = Work("w", "ask") if n % 2 else Work("w", "impatient", args=HOUR)
            assert drive(host.system.graph(name), work).status == "waiting"
        assert threading.active_count() <= threads + 8

    host.open(impatient=impatient)
    host.killed(add_all)
    host.ran()
    position = host.system.log.position
    assert host.system.recover() == host.system.graph_ids(waiting="answer_required") == names
    assert drive(host.system.graph("other"), Work("other", "give")).status == "reconciled"
    assert (set(loads), host.ran()) == ({"other"}, ["other"])

    for name in names:
        host.system.graph(name).send("w", "q", name)
    answers = [wait_for(host.system.graph(name), "completed", after=position) for name in names]
    assert [event.value for event in answers] == names
