"""What several probes watch while graphfold works: processor time, disk, and another graph."""

import os
import shutil
import threading
import time
from collections.abc import Generator
from contextlib import contextmanager
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import msgspec

from graphfold.actors import System, Work

from ..checks import expect
from ..engines.graphfold import expect_reconciled

WAIT_SECONDS = 7200
BYSTANDER = "bystander"
BYSTANDER_PAUSE_SECONDS = 0.005


class Spent(msgspec.Struct):
    """`cpu` is that of all threads, in seconds."""

    started: float
    ended: float = 0.0
    cpu: float = 0.0

    @property
    def milliseconds(self) -> float:
        return 1000 * (self.ended - self.started)

    def cpu_microseconds_per(self, items: int) -> float:
        return 1e6 * self.cpu / items


@contextmanager
def spending() -> Generator[Spent]:
    spent, cpu_before = Spent(time.perf_counter()), time.process_time()
    yield spent
    spent.ended, spent.cpu = time.perf_counter(), time.process_time() - cpu_before


class Bystander:
    """An agent that takes a durable step every few milliseconds, in a graph of its own."""

    graph_id = BYSTANDER

    def __init__(self) -> None:
        self._stepped_at: list[float] = []
        self._has_stepped, self._done = threading.Event(), threading.Event()

    def __call__(self, run: Any) -> None:
        for number in count():
            is_last = self._done.wait(BYSTANDER_PAUSE_SECONDS)
            run.step(f"step-{number}", int)
            self._stepped_at.append(time.perf_counter())
            self._has_stepped.set()
            if is_last:
                return

    @contextmanager
    def running_in(self, system: System) -> Generator[None]:
        graph = system.graph(self.graph_id)
        graph.schedule_update([Work("only", BYSTANDER)])
        try:
            expect("the bystander started", self._has_stepped.wait(WAIT_SECONDS), True)
            yield
        finally:
            self._done.set()
        expect_reconciled(graph.reconcile_and_wait())

    def stall_milliseconds(self, during: Spent) -> float:
        """The longest that one step took, whether it waited for an actor or for the interpreter."""
        longest = max(
            later - earlier
            for earlier, later in pairwise(self._stepped_at)
            if earlier < during.ended and later > during.started
        )
        return 1000 * (longest - BYSTANDER_PAUSE_SECONDS)


def bytes_in(directory: Path) -> int:
    return sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())


def copy_of(log: str, directory: Path) -> Path:
    """A log to write to. It is synced now, or the first commit would pay for the copy."""
    copy = shutil.copytree(log, directory / "copy")
    for file in copy.iterdir():
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())
    return copy
