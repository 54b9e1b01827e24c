"""The graphs of work that the engines run, and the step that each of them calls."""

import random
import time
from collections.abc import Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import msgspec

from .checks import BenchError, expect


class Task(msgspec.Struct, frozen=True):
    id: str
    parents: tuple[str, ...] = ()
    seconds: float = 0.0


class Workload:
    """One run of a graph of tasks. It watches the steps, so that no engine can skip work."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self.tasks = {task.id: task for task in tasks}
        self._started: list[str] = []
        self._outputs: dict[str, int] = {}

    def step(self, task_id: str, inputs: Sequence[int]) -> int:
        """Run one task on its parents' outputs and return its depth in the graph."""
        task = self.tasks[task_id]
        self._started.append(task_id)
        # A parent that has not finished has no output, so this also catches an early start.
        due = [self._outputs.get(parent) for parent in task.parents]
        expect("a step's inputs", list(inputs), due)
        if task.seconds:
            time.sleep(task.seconds)
        depth = self._outputs[task_id] = 1 + max(inputs, default=0)
        return depth

    def check(self, results: Mapping[str, object]) -> None:
        """Require that every task ran once, and that the engine returned the final outputs."""
        expect("steps finished", len(self._outputs), len(self.tasks))
        expect("steps started", len(self._started), len(self.tasks))
        expect("final outputs", results, {end: self._outputs[end] for end in self.final_ids()})

    def final_ids(self) -> list[str]:
        parents = {parent for task in self.tasks.values() for parent in task.parents}
        return [task_id for task_id in self.tasks if task_id not in parents]

    def chains(self) -> list[list[str]]:
        """The task ids of each chain, in order. Only for workloads made of separate chains."""
        chain_ending_at: dict[str, list[str]] = {}
        for task in self.tasks.values():
            chain_ids = chain_ending_at.pop(task.parents[0]) if task.parents else []
            chain_ids.append(task.id)
            chain_ending_at[task.id] = chain_ids
        return list(chain_ending_at.values())


def critical_path(tasks: Iterable[Task]) -> float:
    """The seconds that the tasks take with unlimited slots and no overhead."""
    by_id = {task.id: task for task in tasks}
    ends_at: dict[str, float] = {}
    for task_id in TopologicalSorter({t.id: t.parents for t in by_id.values()}).static_order():
        task = by_id[task_id]
        ends_at[task_id] = task.seconds + max((ends_at[p] for p in task.parents), default=0.0)
    return max(ends_at.values(), default=0.0)


def chain(steps: int) -> list[Task]:
    return [Task(f"step-{n}", (f"step-{n - 1}",) if n else ()) for n in range(steps)]


def chains(count: int, steps: int) -> list[Task]:
    return [
        Task(f"{c}-{n}", (f"{c}-{n - 1}",) if n else ()) for c in range(count) for n in range(steps)
    ]


def fan_out(width: int, prefix: str = "") -> list[Task]:
    """`width` independent tasks, then one that joins them all."""
    branches = [Task(f"{prefix}branch-{n}") for n in range(width)]
    return [*branches, Task(f"{prefix}join", tuple(branch.id for branch in branches))]


def fan_outs(count: int, width: int) -> list[Task]:
    """Separate fan-outs, for more tasks than one join can take as its inputs."""
    return [task for n in range(count) for task in fan_out(width, f"{n}-")]


def uneven_chains(chains: int, steps: int) -> list[Task]:
    """Separate chains whose steps sleep 5 to 100 ms, the same times for every engine."""
    times = random.Random(0)
    return [
        Task(f"chain-{c}-{n}", (f"chain-{c}-{n - 1}",) if n else (), times.uniform(0.005, 0.1))
        for c in range(chains)
        for n in range(steps)
    ]


def recorded_workflow(file: str, critical_seconds: float) -> list[Task]:
    """The tasks of a JSON Lines file, with times scaled to give this critical path."""
    path = Path(file)
    try:
        tasks = msgspec.json.Decoder(Task).decode_lines(path.read_bytes())
        recorded_seconds = critical_path(tasks)
    except (msgspec.DecodeError, CycleError) as error:
        raise BenchError(f"{path.name} is not a workflow: {error}") from error
    except KeyError as error:
        raise BenchError(f"{path.name} names a parent that it lacks: {error}") from error
    if len({task.id for task in tasks}) < len(tasks):
        raise BenchError(f"{path.name} repeats a task id")
    if recorded_seconds <= 0 or any(task.seconds < 0 for task in tasks):
        raise BenchError(f"{path.name} needs times that are not negative and not all zero")
    scale = critical_seconds / recorded_seconds
    return [Task(task.id, task.parents, task.seconds * scale) for task in tasks]
