"""The wall clock may jump. Order in the log, retries and timeouts must not follow it."""

import itertools
import math
import random
import time

import pytest
from faults.history import stored_events
from support import PATIENCE, wait_for

from graphfold.actors import Retry, Work
from graphfold.eventlog import GraphError
from graphfold.projections import replay

YEAR = 365 * 86_400


class Clock:
    offset = 0.0

    def __call__(self):
        return time.time() + self.offset


def test_times_never_go_backwards_within_a_graph(log_path, open_system):
    jumps = random.Random(7)
    names = [f"w{n}" for n in range(40)]
    for life, centre in enumerate([50 * YEAR, 20 * YEAR]):
        system = open_system(
            {"step": lambda run: run.emit("half") and None},
            clock=lambda centre=centre: centre + jumps.uniform(-YEAR, YEAR),
        )
        graph = system.graph("g")
        pairs = list(itertools.pairwise([None, *names]))[: 20 * (life + 1)]
        graph.schedule_update(add_work=[Work(b, "step", after=[a] if a else []) for a, b in pairs])
        assert graph.reconcile_and_wait().status == "reconciled"
    times = [event.time for event in stored_events(log_path)]
    assert times == sorted(times)
    assert len(set(times)) > 1
    view = graph.view()
    assert view == replay(system.log, "g")
    for name in names:
        ends = [record.terminal for record in view.records if record.work_id == name]
        assert ends == [None, "completed"]


def fail_once(run):
    if run.attempt == 1:
        raise ConnectionError


def test_a_step_back_does_not_lengthen_a_backoff(open_system):
    clock = Clock()
    graph = open_system({"step": fail_once}, clock=clock).graph("g")
    graph.schedule_update(add_work=[Work("a", "step", retry=Retry(2, delay=0.2))])
    wait_for(graph, "attempt_rearmed")
    clock.offset = -YEAR
    assert graph.reconcile_and_wait(PATIENCE).status == "reconciled"


def test_nor_does_one_between_two_lives(open_system):
    clock = Clock()
    graph = open_system({"step": fail_once}, clock=clock).graph("g")
    graph.schedule_update(add_work=[Work("a", "step", retry=Retry(2, delay=0.5))])
    wait_for(graph, "attempt_rearmed")
    graph.stop()
    clock.offset = -YEAR
    graph = open_system({"step": fail_once}, clock=clock).graph("g")
    graph.wake()
    assert graph.reconcile_and_wait(PATIENCE).status == "reconciled"


@pytest.mark.parametrize(
    ("offset", "timeout", "state"), [(-YEAR, 0.1, "failed"), (YEAR, PATIENCE, "completed")]
)
def test_a_timeout_ignores_a_step(open_system, offset, timeout, state):
    clock = Clock()

    def step(run):
        clock.offset = offset
        run.emit("the clock has stepped")
        wait_for(graph, "emitted")
        if offset < 0:
            run.cancelled.wait(PATIENCE)

    graph = open_system({"step": step}, clock=clock).graph("g")
    graph.schedule_update(add_work=[Work("a", "step", timeout=timeout)])
    graph.reconcile_and_wait(PATIENCE / 2)
    assert graph.work("a").state == state


@pytest.mark.parametrize("reading", [math.nan, math.inf, None])
def test_a_broken_clock_spoils_no_log(log_path, open_system, reading):
    readings = [1000.0]
    graph = open_system({"step": lambda run: None}, clock=lambda: readings[-1]).graph("g")
    graph.schedule_update(add_work=[Work("a", "step")])
    graph.reconcile_and_wait()
    readings.append(reading)
    with pytest.raises(GraphError):
        graph.schedule_update(add_work=[Work("b", "step")])
    graph = open_system({"step": lambda run: None}).graph("g")
    graph.schedule_update(add_work=[Work("b", "step")])
    assert graph.reconcile_and_wait().status == "reconciled"
    assert all(math.isfinite(event.time) for event in stored_events(log_path))
