"""Small cases of faults around failures and timeouts, which random agents brought to light."""

import asyncio
import contextlib
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from small_cases import AT_ONCE, forever, go_on
from support import PATIENCE
from support.hosting import drive, events_of, reasons
from support.world import World

from graphfold.actors import Work


def test_a_timeout_that_is_new_comes_after_the_recorded_outcomes(open_system):
    orders, is_recorded = [], threading.Event()

    async def agent(run):
        async def timed():
            try:
                await asyncio.wait_for(
                    run.aio.step("slow", forever), 0.01 + 60 * (run.attempt == 1)
                )
            except TimeoutError:
                order.append("timeout")

        async def quick():
            await asyncio.sleep(0.1 * (run.attempt > 1))
            await run.aio.step("quick", str)
            order.append("quick")
            is_recorded.set()

        orders.append(order := [])
        await asyncio.gather(timed(), quick())

    open_system({"a": agent}).graph("g").schedule_update([Work("w", "a")])
    assert is_recorded.wait(PATIENCE)
    drive(open_system({"a": agent}).graph("g"))
    assert orders == [["quick"], ["quick", "timeout"]]


def test_what_a_failure_cancelled_is_logged_before_a_timeout_that_followed(run_agent):
    async def agent(run):
        async def branch():
            with contextlib.suppress(ExceptionGroup):
                async with asyncio.TaskGroup() as group:
                    group.create_task(run.aio.wait("sibling"))
                    group.create_task(run.aio.step("blip", World("blip"), "blip"))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(run.aio.step("slow", forever), 0.01)
            await run.aio.wait("go")

        await asyncio.gather(branch())

    graph, _ = run_agent(agent)
    assert [event.value["name"] for event in events_of(graph, "gave_up")] == ["sibling", "slow"]
    go_on(graph)


def test_answers_that_come_as_an_attempt_starts_keep_their_order(open_system):
    orders, may_start, has_begun = [], threading.Event(), threading.Event()

    async def agent(run):
        async def branch(name):
            await run.aio.wait(name)
            order.append(name)

        if run.attempt == 2:
            has_begun.set()
            await asyncio.to_thread(may_start.wait, PATIENCE)
        order = []
        await asyncio.gather(*map(branch, names))
        orders.append(order)
        await run.aio.wait("go")

    names = [f"q{number}" for number in range(200)]
    drive(graph := open_system({"a": agent}).graph("g"), Work("w", "a"))
    graph.send("w", names[-1])
    assert has_begun.wait(PATIENCE)
    for name in reversed(names[:-1]):
        graph.send("w", name)
    may_start.set()
    drive(graph)
    go_on(graph)
    assert orders == [names[::-1]] * 2


def test_no_outer_retry_repeats_a_confirm_step_that_raised_after_it_was_cancelled(run_agent):
    world, has_begun, is_cancelled = World("pay", "blip"), threading.Event(), threading.Event()

    def pay():
        has_begun.set()
        is_cancelled.wait(PATIENCE)
        world("pay")

    async def agent(run):
        async def outer():
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(run.aio.step("pay", pay, replay="confirm"))
                    group.create_task(
                        run.aio.step("blip", lambda: has_begun.wait() and world("blip"))
                    )
            finally:
                is_cancelled.set()
                await asyncio.sleep(0.1)  # So that its error is logged first.

        await run.aio.step("outer", outer, retry=AT_ONCE)

    _, result = run_agent(agent)
    assert (reasons(result), world.calls["pay"]) == ({"w": "replay_confirm_required"}, 1)


def test_a_failure_of_a_job_stands_when_the_agents_next_step_fails(run_agent):
    world = World("optional", "next")

    def agent(run):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(run.step, "optional", world, "optional").exception()
        run.step("next", world, "next")

    run_agent(agent, retry=AT_ONCE)
    assert world.calls == {"optional": 1, "next": 2}


def test_a_failure_stands_when_its_fallback_fails_beside_another_that_escapes(run_agent):
    world, has_fallen_back = World("card", "wallet", "other"), asyncio.Event()

    async def agent(run):
        async def pay():
            try:
                await asyncio.gather(run.aio.step("card", world, "card"))
            except ConnectionError:
                has_fallen_back.set()
                await run.aio.step("wallet", world, "wallet")

        async def other():
            await has_fallen_back.wait()
            world("other")

        ends = await asyncio.gather(run.aio.step("other", other), pay(), return_exceptions=True)
        for end in filter(None, ends):
            raise end

    run_agent(agent, retry=AT_ONCE)
    assert world.calls == {"card": 1, "wallet": 2, "other": 2}


def test_no_collection_can_start_while_other_threads_are_looked_at(monkeypatch):
    from graphfold.actors.run import activity

    real, could_collect = sys._current_frames, []
    monkeypatch.setattr(
        sys, "_current_frames", lambda: could_collect.append(gc.isenabled()) or real()
    )
    activity.of_threads([])
    assert (set(could_collect), gc.isenabled()) == ({False}, True)


def test_an_inner_step_shows_that_an_earlier_one_had_beaten_its_timeout(run_agent):
    world = World("blip")

    async def agent(run):
        a_has_ended = asyncio.Event()

        async def first():
            await asyncio.sleep(0.05 * (run.attempt - 1))
            await run.aio.step("a", world, "a")
            a_has_ended.set()

        async def second():
            try:
                async with asyncio.timeout(None if run.attempt == 1 else 0.001):
                    return await run.aio.step("b", a_has_ended.wait)
            except TimeoutError:
                return "too late"

        outcome = (await asyncio.gather(first(), second()))[1]
        await run.aio.step("tool", lambda: [run.step(name, world, name) for name in ("x", "blip")])
        return outcome

    graph, _ = run_agent(agent, retry=AT_ONCE)
    assert graph.output("w") is True
