"""The constructs that random agents are made of. A new feature adds its own with `@construct`.

Each has a function that draws its options and children, and one that plays it. That is a coroutine
for plain agents too, where it never awaits anything. It takes the path so far and returns the path
after it. All choices are in steps and waits, and nothing here depends on how fast anything is.
"""

import asyncio
import concurrent.futures
import contextlib
import threading
from dataclasses import replace
from functools import partial

from graphfold.actors import Retry, RetryAfter, Work
from graphfold.actors import step as decorate
from graphfold.eventlog import GraphError

from .lanes import (
    NEVER,
    Blip,
    Declined,
    complete,
    construct,
    digest,
    failures_in,
    in_async,
    in_plain,
    joined,
    may_wait,
)
from .oracle import PATCHED

BY_MESSAGE = ("message", "quick message")


def _draw_step(site):
    options = site.pick(
        takes=[0, 0, 0, 0.001, 0.004, 0.015, 0.1],
        on_a_thread=[False, False, site.is_async],
        confirm=[False] * (2 if site.is_in_step else 5) + [True],
        tries=[0] * 5 + [2, 3],
        decorated=[False, False, True],
    )
    fails_often = site.is_caught or (site.is_in_step and "confirm" in options)
    options |= site.pick(fails=[0, 1, 1, 2] if fails_often else [0] * 7 + [1])
    if "fails" in options:
        options |= site.pick(**{"with": [None] * 3 + ["timeout", "retry_after"]})
    if "tries" in options:
        options |= site.pick(delay=[0, 0.003])
    return [], options


@construct(10, _draw_step, is_leaf=True)
async def step(lane, node, path):
    """Each call gives another value, and only the first few fail."""
    options, attempt = node.options, lane.attempt
    kind, fails = options.get("with"), options.get("fails", 0)
    # The limit holds for all tries of an attempt, so these fail in every one.
    is_limited = kind == "timeout" and attempt.calls(node.id) < fails

    async def function(inside):
        async with attempt.effect(node, path) as call:
            if takes := 0.2 if is_limited else options.get("takes"):
                await inside.pause(takes)
            if call.number <= fails or is_limited:
                if kind == "retry_after":
                    call.outcome = "refused"
                    raise RetryAfter(call.number / 1000)
                raise (Blip if kind == "blip" else Declined)(call.value)
            return call.value

    limit = 0.003 if is_limited else NEVER if kind == "timeout" else None
    return await _ask_for_step(lane, node, path, function, limit)


def _draw_nested(site):
    options = site.pick(
        on_a_thread=[False, False, site.is_async], tries=[0, 3], may_wait=[False, may_wait(site)]
    )
    is_async = site.is_async and "on_a_thread" not in options
    inside = {"is_in_step": True, "is_async": is_async, "steps_may_wait": "may_wait" in options}
    return [site.draw(**inside) for _ in range(2)], options


@construct(3, _draw_nested)
async def nested(lane, node, path):
    async def function(inside):
        inside = replace(inside, is_own=True, within=node.id)
        async with lane.attempt.effect(node, path) as call:
            return f"{call.value} {digest(await sequence(inside, node, path))}"

    return await _ask_for_step(lane, node, path, function, None)


async def _ask_for_step(lane, node, path, function, limit):
    options = node.options

    def plain(_):
        return complete(function(replace(lane, is_async=False)))

    async def awaited(_):
        return await function(lane)

    chosen = awaited if lane.is_async and "on_a_thread" not in options else plain
    settings = {
        "replay": "confirm" if "confirm" in options else "safe",
        "retry": Retry(options["tries"], options.get("delay", 0)) if "tries" in options else None,
        "timeout": limit,
        "may_wait": "may_wait" in options,
    }
    if "decorated" not in options or "on_a_thread" in options:
        return await lane.ask(node, path, "step", chosen, node.id, **settings)

    async def call():
        """All have one name, so only their count or their argument tells them apart."""
        value = decorate(name="any", **settings)(chosen)(node.id)
        return await value if lane.is_async else value

    return await lane.take(node, path, call, is_wait=False)


def _draw_wait(site):
    return [], site.pick(
        by=[*["person"] * 2, "quick person", "sleep", "timeout", "child", *BY_MESSAGE]
    )


@construct(3, _draw_wait, may_wait, is_leaf=True)
async def wait(lane, node, path):
    """A person answers once the run waits for nothing else, and a quick one beside its steps."""
    match node.options["by"]:
        case "sleep":
            return await lane.ask(node, path, "sleep", 0.01)
        case "child":
            return await lane.ask(node, path, "call", Work("child", "echo", digest(path)))
        case "timeout":
            return await lane.ask(node, path, "wait", digest(path), timeout=0.01)
        case "message" | "quick message" as by:
            # The agent's own receives share the mailbox, and so have an order.
            topic = None if lane.is_own and not lane.within else lane.attempt.topic_of(node)
            lane.attempt.record("receiving", node.id, topic)
            if by == "quick message":
                lane.attempt.post_soon(node.id, topic)
            return await lane.take(node, path, partial(lane.do, "receive", topic), is_wait=True)
        case "quick person":
            outer = f"{lane.attempt.run.current_step}/" if lane.within else ""
            lane.attempt.answer_soon(outer + lane.name_of(node))
    return await lane.ask(node, path, "wait", lane.attempt.question(node, digest(path)))


@construct(4, lambda site: (site.draw_some(), {}))
async def sequence(lane, node, path):
    for child in node.children:
        path = await lane.play(child, path)
    return path


@construct(1, lambda site: ([site.draw()], site.pick(seconds=[0.001, 0.005, 0.03])))
async def dawdle(lane, node, path):
    """Something slow outside steps, which takes another time in each attempt."""
    # A thread outlives a cancellation, so the pause would choose whether its steps run.
    if not any(each.kind == "to_thread" for each in node.walk()):
        await lane.pause(node.options["seconds"] * lane.attempt.rng.choice([0, 1, 2]))
    return await lane.play(node.children[0], path)


def _draw_catch(site):
    then = site.pick(then=["fall back"] * 4 + ["carry on", "undo"])
    handlers = [] if then["then"] == "carry on" else [site.draw()]
    return [site.draw(is_caught=True), *handlers], then


@construct(6, _draw_catch)
async def catch(lane, node, path):
    try:
        return lane.see(await lane.play(node.children[0], path), f"caught {node.id}", [])
    except Exception as error:
        path = lane.handle(node.id, error, path)
        for handler in node.children[1:]:
            path = await lane.play(handler, path)
        if node.options["then"] == "undo":
            raise
        if getattr(error, "_lane", None) is lane:
            lane.attempt.record("swallowed", error._node, str(error))
        return path


def _draw_patch(site):
    return [site.draw(), site.draw()], {}


@construct(1.5, _draw_patch)
async def patch(lane, node, path):
    """A deploy adds the second child. The agent's own task uses one name, as a loop would."""
    name = "deploy" if lane.is_own else f"deploy {node.id}"
    is_new = lane.attempt.is_deployed and lane.attempt.run.patched(name)
    path = lane.see(path, f"{PATCHED}{node.id}", is_new)
    return await lane.play(node.children[is_new], path)


def _draw_gather(site):
    options = site.pick(keeps_errors=[False, False, True], at_once=[0, 0, 0, 1, 2])
    return site.draw_branches(is_caught=site.is_caught or "keeps_errors" in options), options


@construct(4, _draw_gather, in_async)
async def gather(lane, node, path):
    """After a failure, the other branches carry on beside the agent."""
    slots = asyncio.Semaphore(node.options.get("at_once", len(node.children)))

    async def branch(child):
        had_to_wait = slots.locked()
        async with slots:
            if had_to_wait:
                lane.attempt.record("crowded")
            return await replace(lane, is_own=False).play(child, path)

    keeps_errors = "keeps_errors" in node.options
    ends = await asyncio.gather(*map(branch, node.children), return_exceptions=keeps_errors)
    for end in ends:
        for name in failures_in(end):
            lane.attempt.record("handled", name)
    return joined(
        lane.handle(f"branch {child.id}", end, path) if isinstance(end, BaseException) else end
        for child, end in zip(node.children, ends, strict=True)
    )


@construct(2, lambda site: (site.draw_some(), {}), in_async)
async def task_group(lane, node, path):
    async with asyncio.TaskGroup() as group:
        tasks = [lane.task(child, path, group.create_task) for child in node.children]
    return joined(task.result() for task in tasks)


@contextlib.contextmanager
def _tasks(lane, nodes, path):
    tasks = [lane.task(node, path) for node in nodes]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()


@construct(3, lambda site: ([*site.draw_branches(), site.draw()], {}), in_async)
async def as_completed(lane, node, path):
    """The last child plays once the first of the others has ended."""
    *branches, meanwhile = node.children
    with _tasks(lane, branches, path) as tasks:
        for place, ending in enumerate(asyncio.as_completed(tasks)):
            end = await ending
            path = lane.see({**path, **end}, f"{node.id} place {place}", digest(end))
            if place == 0:
                path = await lane.play(meanwhile, path)
    return path


def _draw_race(site):
    return site.draw_branches(), site.pick(awaits_losers=[False, True])


@construct(5, _draw_race, in_async)
async def race(lane, node, path):
    with _tasks(lane, node.children, path) as tasks:
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    if "awaits_losers" in node.options and pending:
        await asyncio.wait(pending)
    winners = [index for index, task in enumerate(tasks) if task in done]
    losers = [child for index, child in enumerate(node.children) if index not in winners]
    path = joined([tasks[index].result() for index in winners])
    return lane.see(path, f"winner {node.id}", winners, losers)


def _draw_timeout(site):
    options = site.pick(seconds=[0.003, 0.01, 0.03, NEVER], by=["timeout", "wait_for"])
    limit = "is_limited" if options["seconds"] == NEVER else "is_timed"
    return site.draw_some(**{limit: True}), options


@construct(4, _draw_timeout, in_async)
async def timeout(lane, node, path):
    """The agent goes on with as much as it had by then."""
    seconds, reached = node.options["seconds"], [path]

    async def body(lane):
        for child in node.children:
            reached.append(await lane.play(child, reached[-1]))

    try:
        if node.options["by"] == "wait_for":
            await asyncio.wait_for(body(replace(lane, is_own=False)), seconds)
        else:
            async with asyncio.timeout(seconds):
                await body(lane)
    except TimeoutError as error:
        if isinstance(error, GraphError):
            raise
        return lane.see(reached[-1], f"timeout {node.id}", len(reached), [node])
    return lane.see(reached[-1], f"timeout {node.id}", 0)


@construct(2, lambda site: (site.draw_some(2), site.pick(by=["await", "queue"])), in_async)
async def background(lane, node, path):
    """A task works beside the one that started it."""
    first, second = node.children
    with _tasks(lane, [first], path) as (task,):
        ends = asyncio.Queue()
        task.add_done_callback(ends.put_nowait)
        path = await lane.play(second, path)
        if node.options["by"] == "queue":
            await ends.get()
        return {**path, **await task}


@construct(1.5, lambda site: ([site.draw(is_async=False)], {}), in_async)
async def to_thread(lane, node, path):
    return await asyncio.to_thread(replace(lane, is_own=False).play_plainly, node.children[0], path)


@construct(2, lambda site: ([site.draw(is_async=True)], {}), in_plain)
async def own_loop(lane, node, path):
    inside = replace(lane, is_async=True, is_own=False)
    return asyncio.run(inside.play(node.children[0], path))


def _draw_pool(site):
    options = site.pick(
        workers=[1, 2, 3, 3], keeps_context=[False, True], in_order_of_ending=[False, True]
    )
    return site.draw_branches(), options


def _after_others(lane, job):
    return lambda: lane.attempt.record("crowded") or job()


@construct(6, _draw_pool, in_plain)
async def pool(lane, node, path):
    options = node.options
    with concurrent.futures.ThreadPoolExecutor(options["workers"]) as threads:
        jobs = [lane.job(child, path, "keeps_context" in options) for child in node.children]
        futures = [
            threads.submit(_after_others(lane, job) if index >= options["workers"] else job)
            for index, job in enumerate(jobs)
        ]
        if "in_order_of_ending" not in options:
            return joined([future.result() for future in futures])
        for place, future in enumerate(concurrent.futures.as_completed(futures)):
            end = future.result()
            path = lane.see({**path, **end}, f"{node.id} place {place}", digest(end))
        return path


@construct(
    2, lambda site: (site.draw_branches(2), site.pick(keeps_context=[False, True])), in_plain
)
async def bare_thread(lane, node, path):
    """A thread works beside the one that started it."""
    first, second = node.children
    job, end = lane.job(first, path, "keeps_context" in node.options), concurrent.futures.Future()

    def work():
        try:
            end.set_result(job())
        except BaseException as error:
            end.set_exception(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        path = await lane.play(second, path)
    finally:
        thread.join()
    return {**path, **end.result()}
