"""A graph with every kind of event of a run's history, for the audit's tests."""

import asyncio
import threading
from contextlib import suppress

from graphfold.actors import Retry, System, Work

from . import PATIENCE, wait_for

A_DAY = 86_400


def decline():
    raise ConnectionError("card declined")


def checkout(run):
    with suppress(ConnectionError):
        run.step("card", decline)
    return run.step("wallet", lambda: "paid")


def undo(run):
    try:
        run.step("pay", decline)
    except ConnectionError:
        run.step("cancel", lambda: "cancelled")
        raise


async def fall_back(run):
    """The primary's thread returns only once the fallback has begun."""
    has_begun, has_lost = threading.Event(), threading.Event()

    def slow():
        has_begun.set()
        has_lost.wait(PATIENCE)
        return 400

    primary = asyncio.create_task(run.aio.step("primary", slow))
    await asyncio.to_thread(has_begun.wait, PATIENCE)
    primary.cancel()
    await asyncio.wait([primary])
    return await run.aio.step("fallback", lambda: has_lost.set() or 40)


async def ask_two(run):
    waits = [asyncio.create_task(run.aio.wait(name, ask="Ship it?")) for name in ("ann", "bob")]
    done, pending = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    await asyncio.wait(pending)
    await run.aio.wait("next")
    return done.pop().result()


def stream(run):
    calls = []

    def generate():
        calls.append(None)
        run.spend(tokens=10)
        run.emit(f"try {len(calls)}", partial=True)
        if len(calls) < 3:
            raise OSError("overloaded")
        return "whole"

    return run.step("model", generate, retry=Retry(3, delay=0.01))


def charge(run):
    return run.step("charge", decline, replay="confirm")


def before_edit(run):
    run.step("quote", lambda: 5)
    return run.wait("ok", ask={"refund": 40})


def new_step(run):
    run.step("audit", lambda: "checked")
    return before_edit(run)


def other_question(run):
    run.step("quote", lambda: 5)
    return run.wait("ok", ask={"refund": 400})


AGENTS = {
    "checkout": checkout,
    "undo": undo,
    "fall_back": fall_back,
    "ask_two": ask_two,
    "stream": stream,
    "poll": lambda run: run.step("fetch", decline, retry=Retry(5, delay=A_DAY, max_delay=A_DAY)),
    "charge": charge,
    "wire": lambda run: decline(),
    "typed": lambda run: run.wait("amount", ask="How much?", type=int),
    "patch": lambda run: run.patched("v2"),
    "unasked": lambda run: "done",
    "redone": before_edit,
    "new_step": before_edit,
    "returned": before_edit,
    "other_question": before_edit,
}
EDITS = {"new_step": new_step, "returned": lambda run: "early", "other_question": other_question}


def run_history_graph(path):
    """Each agent has one item of its own name. `poll` sleeps, so no drive is waited for."""
    with System(path, agents=AGENTS) as system:
        graph = system.graph("g")
        terms = {"wire": {"replay": "confirm"}, "unasked": {"approval": True}}
        graph.schedule_update([Work(n, n, **terms.get(n, {})) for n in AGENTS if n != "poll"])
        graph.reconcile_and_wait(PATIENCE)
        graph.send("typed", "amount", "plenty", by="ann")
        graph.send("ask_two", "bob", True, by="bob")
        graph.send("unasked", "aprove", 1, by="cy")
        graph.approve("unasked")
        graph.send("redone", "ok", 7, by="dee")
        graph.reconcile_and_wait(PATIENCE)
        graph.redo("redone", from_step="ok", by="editor")
        graph.reconcile_and_wait(PATIENCE)
    with System(path, agents=AGENTS | EDITS) as system:
        graph = system.graph("g")
        for work_id in EDITS:
            graph.send(work_id, "ok", 25, by="reviewer")
        graph.reconcile_and_wait(PATIENCE)
        graph.schedule_update([Work("poll", "poll")])
        wait_for(graph, "attempt_suspended", "poll")
