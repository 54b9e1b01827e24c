"""A log of many tenants' runs: searching it, limiting it and retrying in bulk."""

import logging
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from graphfold.actors import Limit, System, agent

from ..checks import expect
from .watching import BYSTANDER, WAIT_SECONDS, Bystander, copy_of, spending

LOG_FOLDER = "log"
TENANTS = 50
_CALLS = 50


@agent
def ticket(run: Any, number: int) -> int:
    """A tenth of each tenant's runs fail at first, and a tenth wait for a person."""
    run.step("model", lambda: run.spend(usd=0.01, tokens=500))
    if number // TENANTS % 10 == 0:
        raise ConnectionError("the provider is down")
    if number // TENANTS % 10 == 1:
        run.wait("approve", ask=f"Refund order {number}?")
    return number


def write_runs(directory: Path, runs: int) -> dict[str, float]:
    def start(number: int) -> None:
        plan = "pro" if number // TENANTS % 3 == 0 else "free"
        labels = {"tenant": f"tenant-{number % TENANTS}", "plan": plan}
        handle = system.start(ticket, number, id=f"ticket-{number}", labels=labels)
        handle.graph.reconcile_and_wait()

    logging.getLogger("graphfold").setLevel(logging.ERROR)
    with System(directory / LOG_FOLDER, [ticket]) as system, ThreadPoolExecutor(64) as pool:
        for number in range(TENANTS):
            system.set_budget({"tenant": f"tenant-{number}"}, per="month", usd=1e6)
        list(pool.map(start, range(runs)))
        expect("runs", sum(system.stats().counts.values()), runs)
        return {"events": system.log.position}


def read(directory: Path, log: str) -> dict[str, float]:
    """Milliseconds for each. The pages are small enough to be full at either size."""
    two_labels = {"tenant": "tenant-0", "plan": "pro"}

    @agent
    def checked(run: Any) -> float:
        names = iter(range(_CALLS))
        return _milliseconds(lambda: run.step(str(next(names)), int))

    with System(copy_of(log, directory), [checked]) as system:
        expect("found", bool(system.find(two_labels, state="failed").items), True)
        return {
            "a page of find": _milliseconds(system.find),
            "with two labels and a state": _milliseconds(
                lambda: system.find(two_labels, state="completed", limit=40)
            ),
            "stats()": _milliseconds(system.stats),
            "a step under a budget": system.start(checked, labels=two_labels).result(WAIT_SECONDS),
        }


def limited_steps(directory: Path, steps: int) -> dict[str, float]:
    """Short runs of each kind take turns, so that the machine's slow spells hit both."""
    limit = Limit("model", concurrency=4, per_minute=1e9, by="tenant")

    @agent
    def stepping(run: Any, is_limited: bool) -> float:
        began = time.perf_counter()
        for number in range(_CALLS):
            run.step(str(number), int, limit=limit if is_limited else None)
        return 1e6 * (time.perf_counter() - began) / _CALLS

    labels = {"tenant": "acme", "plan": "pro"}
    with System(directory, [stepping]) as system:
        pairs = [
            [
                system.start(stepping, on, labels=labels if on else None).result()
                for on in (False, True)
            ]
            for _ in range(steps // _CALLS + 1)
        ]
    plain, limited = (statistics.median(each) for each in zip(*pairs, strict=True))
    return {"plain": plain, "limited": limited}


def retry_in_bulk(directory: Path, log: str) -> dict[str, float]:
    bystander, retried = Bystander(), []
    agents = {"ticket": lambda run: None, BYSTANDER: bystander}
    with System(copy_of(log, directory), agents) as system, bystander.running_in(system):
        failed = system.stats().counts["failed"]
        with spending() as spent:
            while page := system.find(state="failed").items:
                for found in page:
                    (graph := system.graph(found.graph_id)).retry("ticket")
                    retried.append(found.id)
            graph.reconcile_and_wait()
    expect("retried", len(set(retried)), failed)
    return {"runs": failed, "stall": bystander.stall_milliseconds(spent)}


def backlog(directory: Path, runs: int) -> dict[str, float]:
    """One tenant has that many queued, under its own limit and one for all."""
    order: list[str] = []
    queued = threading.Event()

    @agent(limit=[Limit("all", concurrency=1), Limit("each", concurrency=1, by="tenant")])
    def job(run: Any, tenant: str) -> None:
        queued.wait()
        order.append(tenant)

    def start(tenant: str) -> Any:
        return system.start(job, tenant, labels={"tenant": tenant})

    with System(directory, [job]) as system, ThreadPoolExecutor(64) as pool:
        timed = min(runs // 2, 500)
        handles = [start("busy") for _ in range(timed)]
        list(pool.map(start, ["busy"] * (runs - timed)))
        other, began = start("other"), time.perf_counter()
        queued.set()
        handles[-1].result(WAIT_SECONDS)
        seconds = time.perf_counter() - began
        other.result(WAIT_SECONDS)
    # The first had its slot before the other tenant came.
    return {"turns": order.index("other") - 1, "milliseconds": 1000 * seconds / timed}


def _milliseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(_CALLS):
        began = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times)
