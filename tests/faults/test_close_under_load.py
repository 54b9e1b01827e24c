import asyncio
import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from faults.history import completed, stored_events, stored_work
from support import PATIENCE, wait_for

from graphfold.actors import Work
from graphfold.eventlog import GraphError
from graphfold.projections import replay

GRAPHS = ["g0", "g1", "g2"]
CLOSED = ("system_closed", "log_closed")


def until_closed(action):
    with pytest.raises(GraphError) as caught:
        for number in itertools.count():
            action(number)
    return caught.value.reason


@pytest.mark.parametrize("grace", [0, 0, 0.01, 5])
def test_close_under_load_answers_everyone_and_loses_nothing(log_path, open_system, grace):
    runs, acknowledged, busy = [], [], threading.Event()

    def step(run):
        runs.append((run.graph_id, run.work_id, run.run_id))
        if len(runs) > 150:
            busy.set()
        run.emit(len(run.inputs), partial=True)
        return run.prompt[:10]

    async def step_async(run):
        await asyncio.sleep(0)
        return step(run)

    def submit(graph_id, number):
        first = Work(f"{number}.0", "step", "start")
        rest = [Work(f"{number}.{n}", "async", after=[first.work_id]) for n in range(1, 4)]
        system.graph(graph_id).schedule_update(add_work=[first, *rest])
        acknowledged.extend((graph_id, work.work_id) for work in (first, *rest))

    agents = {"step": step, "async": step_async}
    system = open_system(agents)
    with ThreadPoolExecutor(16) as pool:
        callers = [pool.submit(until_closed, lambda n, g=g: submit(g, n)) for g in GRAPHS]
        for graph in map(system.graph, GRAPHS):
            callers.append(pool.submit(until_closed, lambda n, g=graph: g.reconcile_and_wait()))
        callers.append(pool.submit(until_closed, lambda n: system.graph("g0").view()))
        follower = pool.submit(list, system.graph("g1").subscribe())
        assert busy.wait(PATIENCE)
        for closer in [pool.submit(system.close, grace) for _ in range(2)]:
            closer.result(PATIENCE)
        assert all(caller.result(PATIENCE) in CLOSED for caller in callers)
        assert follower.result(PATIENCE) == stored_events(log_path, "g1")

    stored = {(g, name) for g in GRAPHS for name in stored_work(log_path, g)}
    assert stored == set(acknowledged), "a caller was told the opposite of what happened"
    done = {(g, name) for g in GRAPHS for name in completed(log_path, g)}
    if grace == 5:
        assert done == {run[:2] for run in runs}
    before = len(runs)
    system = open_system(agents)
    for graph in map(system.graph, GRAPHS):
        assert graph.reconcile_and_wait().status == "reconciled"
        assert replay(system.log, graph.id) == graph.view()
    assert not done & {run[:2] for run in runs[before:]}
    assert Counter(run[:2] for run in set(runs)) == Counter(stored), "one run id for each item"


@pytest.fixture
def stuck_run(open_system):
    """Work whose thread ignores `cancelled`, until the first event. The second says it returned."""
    started, release, returned = threading.Event(), threading.Event(), threading.Event()

    def stuck(run):
        started.set()
        release.wait()
        run.emit("late")
        returned.set()
        return "late"

    open_system({"step": stuck}).graph("g").schedule_update(add_work=[Work("a", agent="step")])
    assert started.wait(PATIENCE)
    yield release, returned
    release.set()


def test_a_reopened_system_waits_for_a_stuck_run_and_drops_its_result(
    log_path, open_system, stuck_run
):
    release, returned = stuck_run
    system = open_system({"step": lambda run: "after" if returned.is_set() else "beside"})
    graph, position = system.graph("g"), system.log.position
    graph.wake()
    wait_for(graph, "attempt_begun", after=position)
    release.set()
    assert graph.reconcile_and_wait().status == "reconciled"
    assert graph.output("a") == "after"
    assert "late" not in [event.value for event in stored_events(log_path)]


def test_work_fails_rather_than_run_beside_a_thread_that_stays_stuck(open_system, stuck_run):
    graph = open_system({"step": lambda run: "beside"}, stop_grace=0.01).graph("g")
    assert "still running" in graph.reconcile_and_wait().failures["a"]


def test_an_answer_cut_short_by_close_is_not_taken_for_the_result(open_system):
    def step(run):
        if run.attempt == 1:
            run.emit("begun")
            run.cancelled.wait(PATIENCE)
            return "half"
        return "whole"

    graph = open_system({"step": step}).graph("g")
    graph.schedule_update(add_work=[Work("safe", "step"), Work("pay", "step", replay="confirm")])
    for name in ("safe", "pay"):
        wait_for(graph, "emitted", name)
    graph = open_system({"step": step}).graph("g")
    assert graph.reconcile_and_wait().deferred["pay"].reason == "replay_confirm_required"
    assert graph.output("safe") == "whole"
