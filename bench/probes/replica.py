"""Times a log whose replica is a store in memory, with a delay added to each request.

So the figures hold the protocol's own cost and no server's, and the requests are counted.
"""

import asyncio
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from obstore.store import MemoryStore

from graphfold.actors import System, Work

from ..checks import expect
from ..engines.graphfold import expect_reconciled
from ..erasure import watch_heap
from ..runner import PROJECT_ROOT
from .logs import write_idle

DELAY_SECONDS = 0.02


class SlowStore(MemoryStore):
    def __init__(self) -> None:
        self.requests = Counter[str]()
        self.put_seconds: list[float] = []

    def put(self, *arguments: Any, **options: Any) -> Any:
        started = time.perf_counter()
        result = self._request("put", super().put, *arguments, **options)
        self.put_seconds.append(time.perf_counter() - started)
        return result

    def get(self, name: str) -> Any:
        return self._request("get", super().get, name)

    def list_with_delimiter(self) -> Any:
        found = self._request("list", super().list_with_delimiter)
        self.requests["list"] += len(found["objects"]) // 1000  # S3 takes a request for each 1,000.
        return found

    def delete(self, names: list[str]) -> None:
        self.requests["delete"] += len(names) // 1000
        self._request("delete", super().delete, names)

    def _request(self, kind: str, send: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self.requests[kind] += 1
        time.sleep(DELAY_SECONDS)
        return send(*arguments, **options)


def lone_steps(directory: Path, steps: int) -> dict[str, float]:
    store, times = SlowStore(), list[float]()

    def loop(run: Any) -> None:
        for number in range(steps):
            started = time.perf_counter()
            run.step(f"step-{number}", int)
            times.append(time.perf_counter() - started)

    with System(directory, {"loop": loop}, replica=store) as system:
        store.requests.clear()
        system.graph("g").schedule_update([Work("w", "loop")])
        expect_reconciled(system.graph("g").reconcile_and_wait())
    beyond = statistics.median(times) - statistics.median(store.put_seconds)
    return {"beyond": 1000 * beyond, "requests": 1000 * store.requests.total() / steps}


def many_runs(directory: Path, runs: int, steps: int, replicated: bool) -> dict[str, float]:
    async def loop(run: Any) -> None:
        for number in range(steps):
            await run.aio.step(f"step-{number}", asyncio.sleep, 0)

    store = SlowStore()
    options = {"max_concurrency": runs, "replica": store if replicated else None}
    with System(directory, {"loop": loop}, **options) as system:
        store.requests.clear()
        graph, started = system.graph("g"), time.perf_counter()
        graph.schedule_update([Work(f"run-{number}", "loop") for number in range(runs)])
        expect_reconciled(graph.reconcile_and_wait())
        seconds = time.perf_counter() - started
    total = runs * steps
    return {"speed": total / seconds, "requests": 1000 * store.requests.total() / total}


def idle(directory: Path, seconds: float) -> dict[str, float]:
    store = SlowStore()
    with System(directory, replica=store):
        store.requests.clear()
        time.sleep(seconds)
        return {"requests": 3 * store.requests.total() / seconds}


def restore(directory: Path, graphs: int, events: int) -> dict[str, float]:
    """From a folder, in a process of its own, until the system is open."""
    position = write_idle(directory / "lost", graphs, events)["events"]
    url, peak = (directory / "bucket").as_uri(), [0]
    System(directory / "lost", replica=url).close()
    command = [sys.executable, "-m", __name__, str(directory / "new"), url]
    with subprocess.Popen(command, cwd=PROJECT_ROOT, stdout=subprocess.PIPE) as process:
        watcher = threading.Thread(target=watch_heap, args=(process, peak))
        watcher.start()
        restored, seconds = process.communicate()[0].split()
        watcher.join()
    expect("the restored position", int(restored), position)
    return {"seconds": float(seconds), "megabytes": peak[0] / 1024}


if __name__ == "__main__":
    began = time.perf_counter()
    with System(sys.argv[1], replica=sys.argv[2]) as opened:
        print(opened.log.position, time.perf_counter() - began)
