"""Times a start on a log that is empty or full of idle graphs."""

import time
import uuid
from pathlib import Path

from graphfold.actors import System, Work

from ..checks import expect
from ..engines.graphfold import AGENT, NO_OP, expect_reconciled


def open_and_run(directory: Path, log: str | None) -> dict[str, float]:
    # Both logs exist beforehand, or the cost of creating one would flatter the full one.
    empty_log = directory / "empty"
    System(empty_log, agents=NO_OP).close()
    _time_start(directory / "warm-up")
    return {"milliseconds": 1000 * _time_start(empty_log if log is None else Path(log))}


def _time_start(log: Path) -> float:
    # Runs share the full log, so each needs a graph that the log has not seen.
    graph_id = f"new-{uuid.uuid4().hex}"
    started = time.perf_counter()
    with System(log, agents=NO_OP) as system:
        graph = system.graph(graph_id)
        update = graph.schedule_update(add_work=[Work("only", agent=AGENT)])
        result = graph.reconcile_and_wait()
        graph.view()
        seconds = time.perf_counter() - started

        expect("the item is new", update.created, True)
        expect_reconciled(result)
        expect("output", graph.output("only"), "only")
    return seconds
