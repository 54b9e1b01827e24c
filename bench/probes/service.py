"""What a service feels: stalls, the delay of a message, and the size of a streamed chat."""

import queue
import random
import statistics
import threading
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from graphfold.actors import Stop, System, Work, agent
from graphfold.actors.remote.hostless import compact_log

from ..checks import expect
from ..engines.graphfold import AGENT, GRAPH_ID, NO_OP
from .watching import BYSTANDER, WAIT_SECONDS, Bystander, bytes_in, spending

# A busy run's step, such as a call of a model.
BUSY_STEP_SECONDS = 0.5
TOKEN_SECONDS = 0.01
TOKENS_PER_REPLY = 100


def stalls(directory: Path, items: int) -> dict[str, float]:
    """The longest step of one graph during each large operation on another."""
    work = [Work("0", AGENT, "root", approval=True)]
    work += [Work(str(n), AGENT, f"item {n}", after=[str((n - 1) // 2)]) for n in range(1, items)]
    figures: dict[str, float] = {}

    def beside(operations: dict[str, Callable[[Any], object]]) -> None:
        bystander = Bystander()
        bystander.graph_id = f"bystander-{len(figures)}"
        agents = NO_OP | {BYSTANDER: bystander}
        with System(directory, agents) as system, bystander.running_in(system):
            spans = {}
            for name, operation in operations.items():
                with spending() as spans[name]:
                    operation(graph := system.graph(GRAPH_ID))
                    graph.reconcile_and_wait()
        figures.update({name: bystander.stall_milliseconds(each) for name, each in spans.items()})

    stop = [Stop("0", cascade=True)]
    beside(
        {
            "update": lambda g: g.schedule_update(work),
            "stop": lambda g: g.schedule_update(stop=stop),
        }
    )
    beside(
        {
            "cold load": lambda graph: expect("stopped", graph.summary().counts["stopped"], items),
            "forget": lambda graph: expect("erased", graph.forget(), items),
            "compaction": lambda _: compact_log(directory),
        }
    )
    return figures


def post_to_step(directory: Path, busy: int, posts: int) -> dict[str, float]:
    done, stepped = threading.Event(), queue.SimpleQueue()

    @agent
    def working(run: Any) -> None:
        for number in count():
            if run.step(str(number), done.wait, random.uniform(0, 2 * BUSY_STEP_SECONDS)):
                return

    @agent
    def listening(run: Any) -> None:
        run.receive()
        run.step("first", lambda: stepped.put(time.perf_counter()))

    with System(directory, [working, listening], max_concurrency=busy + 32) as system:
        listeners = [system.start(listening) for _ in range(posts)]
        for each in listeners:
            each.graph.reconcile_and_wait()
        workers = [system.start(working) for _ in range(busy)]
        try:
            delays = delays_of([lambda each=each: each.post(1) for each in listeners], stepped)
        finally:
            done.set()
        for each in workers:
            each.result(WAIT_SECONDS)
    return delays


def delays_of(posts: list[Callable[[], object]], stepped: Any) -> dict[str, float]:
    """Each post goes to a waiting run, whose first step then puts its time in the queue."""
    delays = []
    for post in posts:
        time.sleep(random.uniform(0, 0.02))
        posted = time.perf_counter()
        post()
        delays.append(1000 * (stepped.get(timeout=WAIT_SECONDS) - posted))
    return {
        "median": statistics.median(delays),
        "p99": statistics.quantiles(delays, n=100, method="inclusive")[-1],
    }


def chat(directory: Path, turns: int, is_streamed: bool) -> dict[str, float]:
    """Each reply comes a token at a time from its model."""
    emitted: list[float] = []

    def reply(run: Any, turn: int) -> str:
        tokens = [f"t{(turn * n) % 1000:03} " for n in range(TOKENS_PER_REPLY)]
        for token in tokens if is_streamed else ():
            time.sleep(TOKEN_SECONDS)
            emitted.append(time.perf_counter())
            run.stream_text(token)
        return "".join(tokens)

    @agent
    def talking(run: Any, turn: int) -> None:
        run.receive()
        run.step("reply", reply, run, turn)
        if turn + 1 < turns:
            run.again(turn + 1)

    with System(directory, [talking]) as system:
        empty, handle, seen = bytes_in(directory), system.start(talking, 0), []
        for _ in range(turns):
            handle.post("What does that mean for my order of last week?")
        for event in handle.stream():
            seen += [time.perf_counter()] * event.value.count(" ")
        expect("tokens seen", len(seen), len(emitted))
    delays = [1000 * (later - earlier) for earlier, later in zip(emitted, seen, strict=True)]
    p99 = statistics.quantiles(delays, n=100, method="inclusive")[-1] if delays else 0.0
    return {"bytes": (bytes_in(directory) - empty) / turns, "p99": p99}


def write_runs(directory: Path, runs: int, steps: int) -> dict[str, float]:
    @agent
    def stepping(run: Any) -> int:
        return sum(run.step(f"step-{n}", int, n) for n in range(steps))

    with System(directory, [stepping]) as system:
        for handle in [system.start(stepping) for _ in range(runs)]:
            expect("a result", handle.result(), sum(range(steps)))
        return {"events": system.log.position}
