"""Times one engine on one workload."""

import threading
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from .. import workloads
from ..workloads import Workload
from .watching import bytes_in

STORE_FOLDER = "store"


def run_workload(
    directory: Path,
    engine: str,
    shape: str,
    size: list[Any],
    warm_up_size: list[Any],
    beside: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> dict[str, float]:
    """`engine` is a `module:function` name, and `shape` names a function of `workloads`."""
    run = resolve_name(engine)
    make_tasks = getattr(workloads, shape)
    warm_up, measured = Workload(make_tasks(*warm_up_size)), Workload(make_tasks(*size))
    warm_up_store, store = directory / "warm-up", directory / STORE_FOLDER
    warm_up_store.mkdir()
    store.mkdir()

    # The small run pays for lazy imports, and shows what a nearly empty store takes on disk.
    run(warm_up_store, warm_up)
    with beside():
        seconds = run(store, measured)

    steps = len(measured.tasks)
    figures = {"seconds": seconds, "steps_per_second": steps / seconds}
    if added_steps := steps - len(warm_up.tasks):
        figures["bytes_per_step"] = (bytes_in(store) - bytes_in(warm_up_store)) / added_steps
    if critical_seconds := workloads.critical_path(measured.tasks.values()):
        figures["over_critical_path"] = seconds / critical_seconds
    return figures


def run_beside_busy_thread(directory: Path, **arguments: Any) -> dict[str, float]:
    return run_workload(directory, **arguments, beside=_busy_thread)


@contextmanager
def _busy_thread() -> Generator[None]:
    """The host has a thread that computes in Python, and so holds the interpreter lock."""
    done = threading.Event()

    def compute() -> None:
        while not done.is_set():
            sum(range(100))

    threading.Thread(target=compute, daemon=True).start()
    try:
        yield
    finally:
        done.set()
