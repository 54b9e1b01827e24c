"""The agents of test_random_operations.py."""

import asyncio
import itertools
import threading

from support import PATIENCE
from support.hosting import until_cancelled

from graphfold.actors import Retry, Skip, Work


def stepping(run):
    def paid():
        run.spend(usd=1)
        return run.instruction

    for number in range(run.args):
        run.step(f"step-{number}", paid)
    return run.instruction


def emitting(run):
    for number in range(run.args):
        run.emit(run.instruction, key=str(number))
        run.note(run.instruction)


def calling(run):
    run.call("children", [Work(str(n), "echo", run.instruction) for n in range(run.args)])
    return run.instruction


def asking(run):
    run.sleep("pause", 0.001)
    return run.wait("question", ask=run.instruction)


def skipping(run):
    raise Skip("not needed")


def failing(run):
    raise ValueError(run.instruction)


def held_once(run):
    return until_cancelled(run) if run.attempt == 1 else run.instruction


def streaming(run):
    """Its step fails `args` times, each after a partial emit that must not count."""
    tries = itertools.count()

    def speak():
        run.emit([number := next(tries), run.instruction], partial=True)
        if number < run.args:
            raise ConnectionError(run.instruction)

    run.step("speak", speak, retry=Retry(run.args + 1, delay=0))
    return run.instruction


def timing_out(run):
    released = threading.Event()
    try:
        run.step("slow", released.wait, PATIENCE, timeout=0.01)
    except TimeoutError:
        return run.wait("question", ask=run.instruction)
    finally:
        released.set()


async def racing(run):
    losers = [
        run.aio.step("slow", asyncio.sleep, PATIENCE),
        run.aio.wait("never", ask=run.instruction),
    ]
    tasks = list(map(asyncio.ensure_future, losers))
    await run.aio.step("fast", asyncio.sleep, 0.01)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    return await run.aio.wait("question")


def typed(run):
    return run.wait("question", ask=run.instruction, type=str)


def edited(run):
    """What a deploy has made of `asking`."""
    return run.step("new", lambda: run.instruction)


def paying(run):
    run.wait("question")
    return [run.step(name, lambda: run.instruction, replay="confirm") for name in "ab"]


AGENTS = {"echo": lambda run: run.instruction} | {
    agent.__name__: agent
    for agent in (
        *(stepping, emitting, calling, asking, skipping, failing, held_once),
        *(streaming, timing_out, racing, typed, paying),
    )
}
