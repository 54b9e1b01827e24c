"""Measures the Python heap with tracemalloc, which leaves out the pages that LMDB maps."""

import threading
import tracemalloc
from pathlib import Path
from typing import Any

from graphfold.actors import System, Work

from ..checks import expect
from ..engines.graphfold import NO_OP, add_work, expect_reconciled, work_of
from ..workloads import Workload, chain, fan_outs
from .watching import WAIT_SECONDS

SMALL_GRAPH_STEPS = 2


def loaded_graph(directory: Path, count: int, items: int) -> dict[str, float]:
    """The heap of all the actors together, for `count` finished fan-outs of `items` each."""
    holding, measured = threading.Event(), threading.Event()

    def hold(run: Any) -> None:
        holding.set()
        measured.wait(WAIT_SECONDS)

    with System(directory, agents=NO_OP | {"hold": hold}) as system:
        _run_small_graph(system, "warm-up")
        graph = system.graph("loaded")
        tracemalloc.start()
        # An idle graph may leave memory, so a last item keeps running while the heap is read.
        add_work(graph, work_of(Workload(fan_outs(count, items - 1))))
        add_work(graph, [Work("hold", "hold", after=[f"{n}-join" for n in range(count)])])
        try:
            expect("the last item started", holding.wait(WAIT_SECONDS), True)
            unviewed = _heap_bytes()
            graph.view()
            heap = _heap_bytes()
        finally:
            measured.set()
        expect_reconciled(graph.reconcile_and_wait())
    return {"bytes_per_item": heap / (count * items), "unviewed": unviewed / (count * items)}


def graphs_in_turn(directory: Path, graphs: int) -> dict[str, float]:
    """Compare the end with the halfway point, by which bounded caches have filled."""
    half = graphs // 2
    with System(directory, agents=NO_OP) as system:
        tracemalloc.start()
        halfway = _settled_heap(system, range(half))
        end = _settled_heap(system, range(half, graphs))
        expect("graphs", len(system.graph_ids()), graphs)
    return {"halfway": halfway, "end": end, "bytes_per_graph": (end - halfway) / (graphs - half)}


def _settled_heap(system: System, numbers: range) -> int:
    """Run these graphs. The least heap over their last fifth leaves out uncollected garbage."""
    unwatched = len(numbers) * 4 // 5
    for number in numbers[:unwatched]:
        _run_small_graph(system, f"small-{number}")

    def heap_after(number: int) -> int:
        _run_small_graph(system, f"small-{number}")
        return _heap_bytes()

    return min(map(heap_after, numbers[unwatched:]))


def _run_small_graph(system: System, graph_id: str) -> None:
    work = work_of(Workload(chain(SMALL_GRAPH_STEPS)))
    graph = system.graph(graph_id)
    graph.schedule_update(add_work=work)
    expect_reconciled(graph.reconcile_and_wait())
    expect("output", graph.output(work[-1].work_id), work[-1].work_id)


def _heap_bytes() -> int:
    return tracemalloc.get_traced_memory()[0]
