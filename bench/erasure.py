"""What pruning and compacting cost: `python -m bench.erasure churn|sweep FOLDER [SIZE]`.

`churn` is a host that runs SIZE graphs of one item, and prunes them as it goes. `sweep` verifies,
compacts and prunes a log of SIZE events, then prunes a copy beside a graph that keeps committing.
"""

import json
import os
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

from graphfold.actors import System, Work

AGENTS = {"echo": lambda run: f"the answer to {run.instruction}"}
WAVE = 1_000


def run_wave(system: System, first: int, count: int, items: int) -> None:
    graphs = [system.graph(f"ticket-{number}") for number in range(first, first + count)]
    work = [Work(f"step-{n}", "echo", f"question {n}") for n in range(items)]
    for graph in graphs:
        graph.schedule_update(work)
    for graph in graphs:
        assert graph.reconcile_and_wait().status == "reconciled"


def churn(path: Path, graphs: int) -> None:
    with System(path, AGENTS) as system:
        for first in range(0, graphs, WAVE):
            run_wave(system, first, WAVE, items=1)
            assert len(system.prune(time.time(), by="retention", reason="idle")) == WAVE
    size = (path / "data.mdb").stat().st_size
    print(f"churn: {size / graphs:,.0f} bytes for each of {graphs:,} pruned graphs")
    size = command("compact", path)["bytes_after"]
    print(f"churn: {size / graphs:,.0f} bytes after compact")


def sweep(path: Path, events: int) -> None:
    with System(path, AGENTS) as system:
        graphs = 0
        while system.log.position < events:
            run_wave(system, graphs, 100, items=10)
            graphs += 100
        print(f"sweep: {system.log.position:,} events in {graphs:,} graphs")
    for jobs in (1, 2):
        command("verify", path, "--jobs", jobs)
    command("compact", path)
    command("backup", path, path.with_name("live"))
    archive = path.with_name("archive")
    command("prune", path, "--idle-for", "0s", "--archive", archive)
    command("verify", path, "--archive", archive)
    with System(path.with_name("live"), AGENTS) as system:
        pruning = threading.Thread(target=system.prune, args=(time.time(),))
        pruning.start()
        waits: list[float] = []
        while pruning.is_alive():
            start = time.perf_counter()
            system.graph("bystander").set_budget(usd=len(waits))
            waits.append(1000 * (time.perf_counter() - start))
            time.sleep(0.005)
    print(f"commits beside a prune: median {statistics.median(waits):.1f} ms, ", end="")
    print(f"99% {statistics.quantiles(waits, n=100)[-1]:.0f} ms, longest {max(waits):.0f} ms")


def command(*arguments: object) -> dict[str, int]:
    """Runs it with 300 MB of heap at most, and prints its time and its peak."""
    line = [sys.executable, "-P", "-m", "graphfold.cli", *map(str, arguments), "--json"]
    limited = ["sh", "-c", 'ulimit -d 307200 && exec "$@"', "sh", *line]
    start, cpu, peak = time.perf_counter(), sum(os.times()[2:4]), [0]
    with subprocess.Popen(limited, stdout=subprocess.PIPE) as process:
        watcher = threading.Thread(target=watch_heap, args=(process, peak))
        watcher.start()
        output = process.communicate()[0]
        watcher.join()
    assert process.returncode == 0, output
    shown = " ".join(str(each) for each in arguments if not isinstance(each, Path))
    seconds, cpu = time.perf_counter() - start, sum(os.times()[2:4]) - cpu
    print(f"{shown}: {seconds:.1f} s, {cpu:.1f} s of CPU, {peak[0] / 1024:.0f} MB of heap")
    return json.loads(output)


def watch_heap(process: "subprocess.Popen[bytes]", peak: list[int]) -> None:
    """The command does its work in a child."""
    while process.poll() is None:
        try:
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
            for pid in (process.pid, *children.split()):
                status = Path(f"/proc/{pid}/status").read_text()
                peak[0] = max(peak[0], int(status.split("RssAnon:")[1].split()[0]))
        except (OSError, IndexError):  # It has just ended.
            pass
        time.sleep(0.05)


if __name__ == "__main__":
    measure, size = {"churn": (churn, 100_000), "sweep": (sweep, 1_000_000)}[sys.argv[1]]
    Path(sys.argv[2]).mkdir()
    measure(Path(sys.argv[2], "log"), int(sys.argv[3]) if sys.argv[3:] else size)
