"""graphfold through its public interface, with the local thread executor."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from graphfold.actors import System, Work

from ..checks import expect
from ..workloads import Workload

AGENT = "step"
GRAPH_ID = "bench"


def run(directory: Path, workload: Workload) -> float:
    """Timed from `schedule_update` until `view()` returns, so the views cannot lag behind."""
    work = work_of(workload)
    # Steps that sleep get a slot each. No-op steps get the default.
    sleeping = any(task.seconds for task in workload.tasks.values())
    limits = {"max_concurrency": len(work)} if sleeping else {}
    with System(directory, agents={AGENT: agent_of(workload)}, **limits) as system:
        graph = system.graph(GRAPH_ID)
        started = time.perf_counter()
        graph.schedule_update(add_work=work)
        result = graph.reconcile_and_wait()
        view = graph.view()
        seconds = time.perf_counter() - started

        expect_reconciled(result)
        expect("the view's position", view.position, system.log.position)
        workload.check({work_id: graph.output(work_id) for work_id in workload.final_ids()})
    return seconds


def work_of(workload: Workload) -> list[Work]:
    return [Work(task.id, agent=AGENT, after=task.parents) for task in workload.tasks.values()]


def agent_of(workload: Workload) -> Callable[[Any], int]:
    return lambda run: workload.step(run.work_id, list(run.inputs.values()))


def expect_reconciled(result: Any) -> None:
    expect("failures", dict(result.failures), {})
    expect("status", result.status, "reconciled")
