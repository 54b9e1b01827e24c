"""The agents of test_shared_soak.py, and how its processes tell the test what they do."""

import asyncio
import contextlib
import faulthandler
import itertools
import json
import os
import signal
import threading

from faults.processes import PATIENCE

from graphfold.actors import Retry, Work

# In a child: the pipe that all of them write to, so that the test hears things in their true order.
_pipe = None


def join_the_witness(folder):
    global _pipe
    _pipe = os.open(os.path.join(folder, "pipe"), os.O_WRONLY)
    faulthandler.register(signal.SIGUSR1)


def tell(*message):
    os.write(_pipe, json.dumps([os.getpid(), *message]).encode() + b"\n")


def step(run, name, edition=0):
    """A step that tells when it is called and when it has finished. A redo has a new edition."""
    key = f"{run.graph_id} {run.work_id} {name} {edition}"

    def effect():
        tell("called", key)
        run.spend(usd=1)
        return [os.urandom(8).hex(), run.instruction]

    receipt, _ = run.step(name, effect)
    tell("finished", key, receipt)


def stepping(run):
    step(run, "first")
    for number in range(3):
        step(run, f"later-{number}", edition=run.args or 0)
    return run.instruction


def asking(run):
    step(run, "before")
    answer = run.wait("question", ask=run.instruction)
    run.sleep("pause", 0.01)
    step(run, "after")
    return answer


def calling(run):
    step(run, "plan")
    outputs = run.call("children", [Work(name, "stepping", run.instruction) for name in "abc"])
    step(run, "join")
    return outputs["c"]


def streaming(run):
    """The first try of each attempt fails, so a kill costs one try more."""
    tries = itertools.count()

    def speak():
        run.emit(run.instruction if (is_later := next(tries)) else "garbled", partial=True)
        if not is_later:
            raise ConnectionError

    run.step("speak", speak, retry=Retry(1000, delay=0.005, factor=1))
    step(run, "after")
    return run.instruction


def timing_out(run):
    released = threading.Event()
    with contextlib.suppress(TimeoutError):
        run.step("slow", released.wait, PATIENCE, timeout=0.02)
    released.set()
    return asking(run)


async def racing(run):
    losers = [run.aio.step("slow", asyncio.sleep, PATIENCE), run.aio.wait("never")]
    tasks = list(map(asyncio.ensure_future, losers))
    await run.aio.step("fast", asyncio.sleep, 0.01)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    return await run.aio.wait("question")


def typed(run):
    step(run, "before")
    return run.wait("question", type=str)


def changing(run):
    """It takes another path once the file that `args` names is there."""
    step(run, "new" if os.path.exists(run.args) else "old")
    return run.wait("question")


AGENTS = {
    agent.__name__: agent
    for agent in (stepping, asking, calling, streaming, timing_out, racing, typed, changing)
}
