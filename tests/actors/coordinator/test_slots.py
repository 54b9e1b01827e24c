import itertools
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE, refused, wait_for
from support.hosting import Clock, drive, events_of, until_cancelled
from support.kills import KillableHost

from graphfold.actors import Agent, Retry, Work
from graphfold.actors.store import cache


def running(system):
    views = [system.graph(graph_id).view() for graph_id in system.graph_ids()]
    return [row.work_id for view in views for row in view.readiness.work if row.state == "running"]


def test_an_agents_limit_spans_graphs_and_restarts_and_blocks_no_other_agent(open_system):
    started, gate = queue.Queue(), threading.Event()

    def scarce(run):
        started.put(run.work_id)
        while not (gate.is_set() or run.cancelled.wait(0.01)):
            pass

    agents = {"scarce": Agent(scarce, max_concurrency=2), "free": lambda run: None}
    for life in range(2):
        system = open_system(agents, max_concurrency=3)
        for name in "gh":
            work = [Work(f"{name}{n}", "scarce") for n in range(4)]
            system.graph(name).schedule_update(add_work=work)
        system.recover()
        held = {started.get(timeout=PATIENCE) for _ in range(2)}
        for name in "gh":
            system.graph(name).schedule_update(add_work=[Work(f"free{life}", "free")])
            wait_for(system.graph(name), "completed", f"free{life}")
        assert set(running(system)) == held
        assert started.empty()
    gate.set()
    assert [drive(system.graph(name)).status for name in "gh"] == ["reconciled"] * 2
    assert started.qsize() == 6


def test_the_systems_limit_holds_beside_a_larger_one(open_system):
    system = open_system({"a": Agent(until_cancelled, max_concurrency=10)}, max_concurrency=2)
    graph = system.graph("g")
    graph.schedule_update(add_work=[Work(f"w{n}", "a") for n in range(5)])
    wait_for(graph, "noted", after=wait_for(graph, "noted").position)
    assert len(running(system)) == 2


def test_a_rate_spaces_starts_across_graphs_and_retries(open_system):
    def agent(run):
        if run.attempt == 1:
            raise ConnectionError

    system = open_system({"a": Agent(agent, per_minute=600)})
    graphs = [system.graph(name) for name in "gh"]
    for graph in graphs:
        graph.schedule_update(add_work=[Work(w, "a", retry=Retry(2, delay=0)) for w in "xy"])
    assert [drive(graph).status for graph in graphs] == ["reconciled"] * 2
    starts = sorted(e.time for graph in graphs for e in events_of(graph, "attempt_begun"))
    assert len(starts) == 8
    # Only a lower bound, which a slow machine cannot break.
    assert min(later - earlier for earlier, later in itertools.pairwise(starts)) >= 0.09


@pytest.mark.parametrize("since", ["nothing", "a prune", "many frames"])
def test_a_restart_does_not_reset_the_rate(open_system, since):
    agents = {"hourly": Agent(lambda run: None, per_minute=1 / 60), "free": lambda run: None}
    system = open_system(agents)
    drive(system.graph("g"), Work("first", "hourly"))
    if since == "a prune":
        assert system.prune(2**40) == ["g"]
    elif since == "many frames":
        graph_ids = [f"g{number}" for number in range(100)]
        with ThreadPoolExecutor(100) as pool:
            turns = [(system.graph(each), n) for n in range(101) for each in graph_ids]
            list(pool.map(lambda turn: turn[0].set_budget(n=turn[1]), turns))

    graph = open_system(agents, max_concurrency=1, clock=Clock(1800)).graph("h")
    graph.schedule_update(add_work=[Work("second", "hourly"), Work("other", "free")])
    wait_for(graph, "completed", "other")
    assert graph.work("second").attempts == 0

    graph = open_system(agents, clock=Clock(3600)).graph("h")
    assert (drive(graph).status, graph.work("second").state) == ("reconciled", "completed")


@pytest.mark.parametrize("limit", [{"max_concurrency": 0}, {"per_minute": 0}, {"per_minute": "9"}])
def test_a_bad_limit_is_refused_naming_the_agent(open_system, limit):
    with refused("invalid_argument", "writer", *limit):
        open_system({"writer": Agent(print, **limit)})


@pytest.mark.parametrize("limit", ["the system's", "an agent's"])
def test_higher_priority_goes_first_across_graphs_and_equals_take_turns(log_path, limit):
    queued = threading.Event()

    def agent(run):
        if run.work_id == "first":
            queued.wait(PATIENCE)

    def add_all(_):
        host.system.graph("gate").schedule_update([Work("first", "a")])
        wait_for(host.system.graph("gate"), "attempt_begun")
        for name in "gh":
            work = [Work(f"{name}{n}", "a") for n in range(3)]
            work += [Work(f"{name}-low", "a", priority=-1), Work(f"{name}-high", "a", priority=5)]
            host.system.graph(name).schedule_update(work)
        host.system.graph("k").schedule_update([Work("top", "a", priority=9)])
        with pytest.raises(TimeoutError):
            host.system.graph("k").reconcile_and_wait(0.1)
        queued.set()

    with KillableHost(log_path) as host:
        if limit == "an agent's":
            host.open(max_concurrency=8, a=Agent(agent, max_concurrency=1))
        else:
            host.open(a=agent)
        host.killed(add_all, at="g-low")
        order = host.ran()
        assert order[:2] == ["first", "top"]
        assert sorted(order[2:4]) == ["g-high", "h-high"]
        turns = [sorted(order[n : n + 2]) for n in (4, 6, 8)]
        assert turns == [["g0", "h0"], ["g1", "h1"], ["g2", "h2"]]
        assert [drive(host.system.graph(name)).status for name in "gh"] == ["reconciled"] * 2


def test_priority_outlives_a_kill_and_holds_for_items(log_path):
    with KillableHost(log_path) as host:
        host.open()
        host.drive(Work("s", "emit", args={"a": 1, "b": 2}))
        host.graph.stop()
        host.add_and_die(Work("plain", "give"), Work("e", "item", each="s", priority=1))
        host.graph.wake()
        host.drive()
        assert host.ran() == ["s", "e/a", "e/b", "plain"]


def test_a_wait_that_times_out_while_its_graph_loads_gives_the_slot_back(open_system, monkeypatch):
    timed_out, add = threading.Event(), cache.GraphCache.add
    release = threading.Event()

    def slow_load(self, state, message):
        if state.graph_id == "inner":
            timed_out.wait(PATIENCE)
        add(self, state, message)

    def outer(run):
        with pytest.raises(TimeoutError):
            system.graph("inner").reconcile_and_wait(0.05)
        timed_out.set()
        release.wait(PATIENCE)

    monkeypatch.setattr(cache.GraphCache, "add", slow_load)
    system = open_system({"outer": outer, "a": lambda run: None}, max_concurrency=1)
    graph = system.graph("g")
    graph.schedule_update([Work("outer", "outer")])
    assert timed_out.wait(PATIENCE)
    other = system.graph("other")
    other.schedule_update([Work("w", "a")])
    with pytest.raises(TimeoutError):
        other.reconcile_and_wait(0.3)
    assert running(system) == ["outer"]
    release.set()
    assert [drive(each).status for each in (graph, other)] == ["reconciled"] * 2
