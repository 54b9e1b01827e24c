"""Times a start on a log that is empty or full of idle graphs."""

import math
import time
import uuid
from pathlib import Path

from graphfold.actors import System, Work

from ..checks import expect
from ..engines.graphfold import AGENT, expect_reconciled, work_of
from ..workloads import Workload, fan_out
from .fold import EVENTS_PER_ITEM

AGENTS = {AGENT: lambda run: run.work_id}


def write_idle(directory: Path, graphs: int, events: int) -> dict[str, float]:
    """Run `graphs` fan-outs that add up to `events`. They end idle, but not closed."""
    items = math.ceil(events / graphs / EVENTS_PER_ITEM)
    work = work_of(Workload(fan_out(items - 1)))
    with System(directory, agents=AGENTS) as system:
        for number in range(graphs):
            graph = system.graph(f"idle-{number}")
            graph.schedule_update(add_work=work)
            expect_reconciled(graph.reconcile_and_wait())
        expect("graphs", len(system.graph_ids()), graphs)
        expect(f"at least {events} events", system.log.position >= events, True)
        return {"events": system.log.position}


def open_and_run(directory: Path, log: str | None) -> dict[str, float]:
    # Both logs exist beforehand, or the cost of creating one would flatter the full one.
    empty_log = directory / "empty"
    System(empty_log, agents=AGENTS).close()
    _time_start(directory / "warm-up")
    return {"milliseconds": 1000 * _time_start(empty_log if log is None else Path(log))}


def _time_start(log: Path) -> float:
    # Runs share the full log, so each needs a graph that the log has not seen.
    graph_id = f"new-{uuid.uuid4().hex}"
    started = time.perf_counter()
    with System(log, agents=AGENTS) as system:
        graph = system.graph(graph_id)
        update = graph.schedule_update(add_work=[Work("only", agent=AGENT)])
        result = graph.reconcile_and_wait()
        graph.view()
        seconds = time.perf_counter() - started

        expect("the item is new", update.created, True)
        expect_reconciled(result)
        expect("output", graph.output("only"), "only")
    return seconds
