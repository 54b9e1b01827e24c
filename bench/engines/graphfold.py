"""graphfold through its public interface, with the local thread executor."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from graphfold.actors import Graph, System, Work, agent
from graphfold.eventlog.limits import MAX_WORK_PER_UPDATE

from ..checks import expect
from ..workloads import Workload

AGENT = "step"
GRAPH_ID = "bench"
NO_OP = {AGENT: lambda run: run.work_id}


def run(directory: Path, workload: Workload) -> float:
    """Timed from `schedule_update` until `view()` returns, so the views cannot lag behind."""
    work = work_of(workload)
    # Steps that sleep get a slot each. No-op steps get the default.
    sleeping = any(task.seconds for task in workload.tasks.values())
    limits = {"max_concurrency": len(work)} if sleeping else {}
    with System(directory, agents={AGENT: agent_of(workload)}, **limits) as system:
        graph = system.graph(GRAPH_ID)
        seconds = _time_work(system, graph, work)
        workload.check({work_id: graph.output(work_id) for work_id in workload.final_ids()})
    return seconds


def steps(directory: Path, workload: Workload) -> float:
    """A chain as the durable steps of one run, timed in the same way."""
    (task_ids,) = workload.chains()

    def loop(run: Any) -> int:
        inputs: list[int] = []
        for task_id in task_ids:
            inputs = [run.step(task_id, workload.step, task_id, inputs)]
        return inputs[0]

    with System(directory, agents={AGENT: loop}) as system:
        graph = system.graph(GRAPH_ID)
        seconds = _time_work(system, graph, [Work("loop", AGENT)])
        expect("steps stored", list(graph.work("loop").steps) == task_ids, True)
        workload.check({task_ids[-1]: graph.output("loop")})
    return seconds


def runs(directory: Path, workload: Workload) -> float:
    """A run for each chain. One thread starts them all, and then waits for each result."""
    task_ids_by_chain = workload.chains()

    @agent
    def loop(run: Any, index: int) -> int:
        inputs: list[int] = []
        for task_id in task_ids_by_chain[index]:
            inputs = [run.step(task_id, workload.step, task_id, inputs)]
        return inputs[0]

    with System(directory, [loop]) as system:
        started = time.perf_counter()
        handles = [system.start(loop, n) for n in range(len(task_ids_by_chain))]
        outputs = [handle.result() for handle in handles]
        seconds = time.perf_counter() - started
    workload.check(dict(zip(workload.final_ids(), outputs, strict=True)))
    return seconds


def _time_work(system: System, graph: Graph, work: list[Work]) -> float:
    started = time.perf_counter()
    add_work(graph, work)
    result = graph.reconcile_and_wait()
    view = graph.view()
    seconds = time.perf_counter() - started

    expect_reconciled(result)
    expect("the view's position", view.position, system.log.position)
    return seconds


def add_work(graph: Graph, work: list[Work]) -> None:
    for first in range(0, len(work), MAX_WORK_PER_UPDATE):
        graph.schedule_update(work[first : first + MAX_WORK_PER_UPDATE])


def work_of(workload: Workload) -> list[Work]:
    return [Work(task.id, agent=AGENT, after=task.parents) for task in workload.tasks.values()]


def agent_of(workload: Workload) -> Callable[[Any], int]:
    return lambda run: workload.step(run.work_id, list(run.inputs.values()))


def expect_reconciled(result: Any) -> None:
    expect("failures", dict(result.failures), {})
    expect("status", result.status, "reconciled")
