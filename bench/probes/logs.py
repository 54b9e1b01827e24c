"""Writes logs of many graphs through the real store, for other probes to read."""

import asyncio
import math
from pathlib import Path

from graphfold.actors import AsyncGraph, AsyncSystem, Work

from ..checks import expect
from ..engines.graphfold import AGENT, NO_OP, work_of
from ..workloads import Workload, chain, fan_out
from .fold import EVENTS_PER_ITEM

GRAPHS_AT_ONCE = 100


def write_chains(directory: Path, graphs: int, steps: int) -> dict[str, float]:
    return asyncio.run(_write(directory, graphs, work_of(Workload(chain(steps))), "reconciled"))


def write_idle(directory: Path, graphs: int, events: int) -> dict[str, float]:
    """Fan-outs that add up to `events`. They end idle, but not closed."""
    items = math.ceil(events / graphs / EVENTS_PER_ITEM)
    work = work_of(Workload(fan_out(items - 1)))
    figures = asyncio.run(_write(directory, graphs, work, "reconciled"))
    expect(f"at least {events} events", figures["events"] >= events, True)
    return figures


def write_waiting(directory: Path, size: int) -> dict[str, float]:
    """Graphs whose one item waits for approval."""
    return asyncio.run(_write(directory, size, [Work("only", AGENT, approval=True)], "waiting"))


async def _write(directory: Path, graphs: int, work: list[Work], status: str) -> dict[str, float]:
    async def run(graph: AsyncGraph) -> None:
        await graph.schedule_update(work)
        expect("status", (await graph.reconcile_and_wait()).status, status)

    async with AsyncSystem(directory, NO_OP) as system:
        for first in range(0, graphs, GRAPHS_AT_ONCE):
            numbers = range(first, min(first + GRAPHS_AT_ONCE, graphs))
            await asyncio.gather(*(run(system.graph(f"graph-{number}")) for number in numbers))
        expect("graphs", len(await system.graph_ids()), graphs)
        return {"events": system.log.position}
