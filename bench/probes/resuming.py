"""Times a run that goes on after many durable steps, in a system that has just opened the log."""

from pathlib import Path
from typing import Any

from graphfold.actors import System, Work

from ..checks import expect
from ..engines.graphfold import AGENT, GRAPH_ID, expect_reconciled
from .watching import copy_of, spending


class _Loop:
    """Takes its steps, and then waits for a number to add."""

    def __init__(self) -> None:
        self.calls = 0

    def __call__(self, run: Any) -> int:
        total = 0
        for number in range(run.args):
            total = run.step(f"step-{number}", self._increment, total)
        return total + run.wait("more")

    def _increment(self, total: int) -> int:
        self.calls += 1
        return total + 1


def write_waiting_run(directory: Path, steps: int) -> dict[str, float]:
    loop = _Loop()
    with System(directory, {AGENT: loop}) as system:
        graph = system.graph(GRAPH_ID)
        graph.schedule_update([Work("loop", AGENT, args=steps)])
        graph.reconcile_and_wait()
        expect("questions", [question.name for question in graph.questions()], ["more"])
    expect("steps run", loop.calls, steps)
    return {}


def resume(directory: Path, log: str, steps: int) -> dict[str, float]:
    """From opening the log to the run's result: the graph loads, and each step is read back."""
    copy, loop = copy_of(log, directory), _Loop()
    with spending() as spent, System(copy, {AGENT: loop}) as system:
        graph = system.graph(GRAPH_ID)
        graph.send("loop", "more", 1)
        expect_reconciled(graph.reconcile_and_wait())
        expect("output", graph.output("loop"), steps + 1)
    expect("steps run again", loop.calls, 0)
    return {"milliseconds": spent.milliseconds}
