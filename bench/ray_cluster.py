"""What Ray costs per activation, and what it gains for CPU-bound agents.

Run `tests/cluster/isolated.sh python -m bench.ray_cluster`.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from graphfold.actors import RayExecutor, Run, System, Work
from tests.cluster.loopback import NotIsolated, start_head

from .checks import expect
from .machine import describe_hardware, describe_versions

CHAIN_LENGTH = 300
FAN_WIDTH = 1000
CPU_RUNS_PER_CORE = 4
SQUARES = 5_000_000

Workload = tuple[list[Work], dict[str, int]]


def count(run: Run) -> int:
    return 1 + sum(run.inputs.values())


def add_squares(run: Run) -> int:
    return sum(number * number for number in range(run.args))


AGENTS = {"count": count, "add_squares": add_squares}


def chain() -> Workload:
    ids = [f"w{number}" for number in range(CHAIN_LENGTH)]
    work = [Work(each, agent="count", after=ids[:n][-1:]) for n, each in enumerate(ids)]
    return work, {ids[-1]: CHAIN_LENGTH}


def fan_out() -> Workload:
    ids = [f"w{number}" for number in range(FAN_WIDTH)]
    return [Work(each, agent="count") for each in ids], dict.fromkeys(ids, 1)


def cpu_bound(cores: int) -> Workload:
    ids = [f"w{number}" for number in range(CPU_RUNS_PER_CORE * cores)]
    total = (SQUARES - 1) * SQUARES * (2 * SQUARES - 1) // 6
    return [Work(each, agent="add_squares", args=SQUARES) for each in ids], dict.fromkeys(
        ids, total
    )


def seconds_for(system: System, graph_id: str, workload: Workload) -> float:
    work, outputs = workload
    graph = system.graph(graph_id)
    started = time.perf_counter()
    graph.schedule_update(add_work=work)
    status = graph.reconcile_and_wait().status
    seconds = time.perf_counter() - started
    expect(f"the status of {graph_id}", status, "reconciled")
    expect(f"the outputs of {graph_id}", {each: graph.output(each) for each in outputs}, outputs)
    print(f"{system.log.path.name}, {graph_id}: {seconds:.2f} s", file=sys.stderr)
    return seconds


def measure(address: str, scratch: Path, cores: int, repeats: int) -> dict[str, Any]:
    makers: dict[str, Callable[[], Workload]] = {
        "chain": chain,
        "fan_out": fan_out,
        "cpu_bound": partial(cpu_bound, cores),
    }
    with (
        System(scratch / "threads", AGENTS) as threads,
        System(scratch / "ray", executor=RayExecutor(AGENTS, address)) as ray,
    ):
        first = seconds_for(ray, "first", ([Work("w", agent="count")], {"w": 1}))
        figures: dict[str, Any] = {"first_activation_seconds": first}
        for name, make in makers.items():
            workload = make()
            rounds = [
                [seconds_for(system, f"{name} {number}", workload) for system in (threads, ray)]
                for number in range(repeats + 1)
            ]
            # The first round starts the threads and the workers.
            on_threads, on_ray = map(statistics.median, zip(*rounds[1:], strict=True))
            figures[name] = {
                "activations": len(workload[0]),
                "threads_seconds": on_threads,
                "ray_seconds": on_ray,
                "overhead_ms": 1000 * (on_ray - on_threads) / len(workload[0]),
                "speed_up": on_threads / on_ray,
            }
    return figures


def render(figures: dict[str, Any]) -> str:
    lines = ["| Workload | Activations | Threads | Ray | Result |", "|---|--:|--:|--:|---|"]
    for name, title, result in (
        ("chain", "Chain", "{overhead_ms:.2f} ms more per activation"),
        ("fan_out", "Fan-out", "{overhead_ms:.2f} ms more per activation"),
        ("cpu_bound", "CPU-bound", "{speed_up:.2f} times the speed"),
    ):
        row = "| {title} | {activations:,} | {threads_seconds:.2f} s | {ray_seconds:.2f} s | "
        lines.append(f"{row}{result} |".format(title=title, **figures[name]))
    lines.append(f"\nThe first activation took {figures['first_activation_seconds']:.1f} s.")
    for facts in (figures["hardware"], figures["versions"]):
        lines.append(", ".join(f"{name} {value}" for name, value in facts.items()))
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.ray_cluster", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument("--repeats", type=int, default=5, help="timed rounds of each workload")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    cores = len(os.sched_getaffinity(0))
    try:
        cluster = start_head(num_cpus=cores)
    except NotIsolated as error:
        sys.exit(str(error))
    import ray

    # Ray would print its workers' messages among the figures.
    ray.init(cluster.address, log_to_driver=False, logging_level="error")
    with tempfile.TemporaryDirectory() as scratch:
        figures = measure(cluster.address, Path(scratch), cores, arguments.repeats)
        figures["hardware"] = describe_hardware(Path(scratch))
    figures["versions"] = {**describe_versions(()), "ray": version("ray")}
    print(json.dumps(figures, indent=2) if arguments.json else render(figures))


if __name__ == "__main__":
    main()
