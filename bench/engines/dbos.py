"""DBOS on SQLite, with tracing off and no Conductor."""

import asyncio
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dbos import DBOS

from ..checks import expect
from ..workloads import Workload
from .sqlite import check_durable, connect_durably

# SQLite has one writer, so a large pool only adds sleeps on its lock.
POOL_SIZE = 2
# Gathering a few steps at a time is faster than gathering them all.
STEPS_PER_GATHER = 32


def chains(directory: Path, workload: Workload) -> float:
    """A workflow for each chain, each on its own thread."""
    task_ids_by_chain = workload.chains()

    @DBOS.step()
    def step(task_id: str, inputs: list[int]) -> int:
        return workload.step(task_id, inputs)

    @DBOS.workflow()
    def run_chain(index: int) -> int:
        inputs: list[int] = []
        for task_id in task_ids_by_chain[index]:
            inputs = [step(task_id, inputs)]
        return inputs[0]

    with _launched(directory, workload):
        started = time.perf_counter()
        handles = [DBOS.start_workflow(run_chain, n) for n in range(len(task_ids_by_chain))]
        outputs = [handle.get_result() for handle in handles]
        seconds = time.perf_counter() - started
    workload.check(dict(zip(workload.final_ids(), outputs, strict=True)))
    return seconds


def fan_out(directory: Path, workload: Workload) -> float:
    """Concurrent steps of one workflow, which are faster than child workflows."""
    (join_id,) = workload.final_ids()
    branch_ids = workload.tasks[join_id].parents

    @DBOS.step()
    async def step(task_id: str, inputs: list[int]) -> int:
        return workload.step(task_id, inputs)

    @DBOS.workflow()
    async def run_fan_out() -> int:
        outputs: list[int] = []
        for first in range(0, len(branch_ids), STEPS_PER_GATHER):
            batch = branch_ids[first : first + STEPS_PER_GATHER]
            outputs += await asyncio.gather(*(step(task_id, []) for task_id in batch))
        return await step(join_id, outputs)

    async def timed() -> tuple[float, int]:
        with _launched(directory, workload):
            started = time.perf_counter()
            output = await run_fan_out()
            return time.perf_counter() - started, output

    seconds, output = asyncio.run(timed())
    workload.check({join_id: output})
    return seconds


@contextmanager
def _launched(directory: Path, workload: Workload) -> Iterator[None]:
    """Run DBOS for the block, then require that it stored every step on durable connections."""
    file = directory / "dbos.sqlite"
    connections: list[sqlite3.Connection] = []

    def connect() -> sqlite3.Connection:
        connections.append(connect_durably(file))
        return connections[-1]

    DBOS(
        config={
            "name": "bench",
            "application_version": "bench",
            "system_database_url": f"sqlite:///{file}",
            "sys_db_pool_size": POOL_SIZE,
            "db_engine_kwargs": {"creator": connect, "pool_pre_ping": False},
            "enable_otlp": False,
            "log_level": "ERROR",
        }
    )
    try:
        DBOS.launch()
        yield
        expect("DBOS used our connections", bool(connections), True)
        for connection in connections:
            check_durable(connection)
        (stored,) = connections[0].execute("SELECT count(*) FROM operation_outputs").fetchone()
        expect("step results stored", stored, len(workload.tasks))
    finally:
        DBOS.destroy(destroy_registry=True)
