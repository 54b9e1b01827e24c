"""DBOS on SQLite, with tracing off and no Conductor."""

import asyncio
import queue
import random
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from dbos import DBOS

from ..checks import expect
from ..probes.service import BUSY_STEP_SECONDS, delays_of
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


def post_to_step(directory: Path, busy: int, posts: int) -> dict[str, float]:
    done, stepped = threading.Event(), queue.SimpleQueue()

    @DBOS.step()
    def work() -> bool:
        return done.wait(random.uniform(0, 2 * BUSY_STEP_SECONDS))

    @DBOS.workflow()
    def working() -> None:
        while not work():
            pass

    @DBOS.step()
    def first() -> None:
        stepped.put(time.perf_counter())

    @DBOS.workflow()
    def listening() -> None:
        DBOS.recv(timeout_seconds=3600)
        first()

    with _launched(directory, None):
        listeners = [DBOS.start_workflow(listening) for _ in range(posts)]
        workers = [DBOS.start_workflow(working) for _ in range(busy)]
        try:
            return delays_of(
                [partial(DBOS.send, each.workflow_id, 1) for each in listeners], stepped
            )
        finally:
            done.set()
            for each in workers:
                each.get_result()


@contextmanager
def _launched(directory: Path, workload: Workload | None) -> Iterator[None]:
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
        if workload is not None:
            expect("step results stored", stored, len(workload.tasks))
    finally:
        DBOS.destroy(destroy_registry=True)
