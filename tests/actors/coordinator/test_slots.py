import itertools
import queue
import threading

import pytest
from support import PATIENCE, refused, wait_for
from support.hosting import Clock, drive, events_of, until_cancelled

from graphfold.actors import Agent, Retry, Work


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


def test_a_restart_does_not_reset_the_rate(open_system):
    agents = {"hourly": Agent(lambda run: None, per_minute=1 / 60), "free": lambda run: None}
    drive(open_system(agents).graph("g"), Work("first", "hourly"))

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
