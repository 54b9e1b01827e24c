"""Small cases of faults that took thousands of random agents to show."""

import asyncio
import contextlib
import gc
import hashlib
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE
from support.hosting import drive, events_of, reasons
from support.world import World

from graphfold.actors import Retry, Work
from graphfold.actors.protocol.commands import Record
from graphfold.actors.protocol.run_messages import Interrupted
from graphfold.eventlog import GraphError
from graphfold.eventlog.events import GaveUp

AT_ONCE = Retry(4, delay=0)


def go_on(graph):
    graph.send("w", "go")
    assert drive(graph).status == "reconciled"


async def forever():
    await asyncio.sleep(PATIENCE)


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


def kill_at(attempt, event, name):
    """As a kill does, this loses that event of the run, and all that follow it."""
    channel, is_cut = attempt.channel, []

    class Cut:
        def send(self, request, on_durable=None):
            is_end = not isinstance(request, Record)
            if not is_cut or is_end:
                channel.send(Interrupted() if is_cut else request, on_durable)

        def ask(self, request, hear):
            about = getattr(request, "event", None)
            if is_cut or (isinstance(about, event) and about.name == name):
                is_cut.append(True)
                hear(GraphError("run_ended", "killed"))
            else:
                channel.ask(request, hear)

    attempt.channel = Cut()


async def race(*branches):
    """The losers have ended when it returns."""
    tasks = [asyncio.create_task(each) for each in branches]
    _, losers = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in losers:
        task.cancel()
    await asyncio.wait(tasks)


def test_an_inner_loser_that_was_logged_after_the_outer_one_comes_first(run_agent):
    async def agent(run):
        async def slow():
            await (forever() if run.attempt == 1 else run.aio.wait("inner loser"))

        await race(run.aio.wait("outer loser"), race(run.aio.step("winner", str), slow()))
        for name in ("one", "two"):
            await run.aio.wait(name)

    graph, _ = run_agent(agent)
    graph.send("w", "one")
    drive(graph)
    assert [each.value["name"] for each in events_of(graph, "gave_up")] == [
        "outer loser",
        "inner loser",
    ]
    graph.send("w", "two")
    assert drive(graph).status == "reconciled"


def test_a_timeout_waits_for_the_branch_that_a_kill_kept_from_being_given_up(run_agent):
    async def agent(run):
        if run.attempt == 1:
            kill_at(run._attempt, GaveUp, "question")

        async def timed():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(run.aio.step("slow", forever), 0.1)

        async def asking():
            await asyncio.sleep(0.3 * (run.attempt > 1))
            await run.aio.wait("question")

        await race(timed(), asking())
        return await run.aio.step("after", str, "done")

    graph, _ = run_agent(agent)
    assert (graph.output("w"), graph.questions()) == ("done", [])


def test_a_task_on_a_thread_that_has_yet_to_ask_is_no_changed_path(run_agent):
    def agent(run):
        async def tasks():
            await asyncio.gather(run.aio.step("old", str))

        def beside():
            time.sleep(0.1 * (run.attempt > 1))
            asyncio.run(tasks())

        (thread := threading.Thread(target=beside)).start()
        if run.attempt == 1:
            thread.join()
            raise ConnectionError
        run.step("new", str)
        thread.join()

    assert run_agent(agent, retry=AT_ONCE)[1].status == "reconciled"


def test_an_inner_step_is_not_given_up_by_a_failure_that_runs_again(run_agent):
    world, has_begun, is_cancelled = World("blip"), threading.Event(), threading.Event()

    def inner():
        has_begun.set()
        return is_cancelled.wait(PATIENCE)

    async def agent(run):
        async def outer():
            try:
                return await run.aio.step("inner", inner)
            finally:
                is_cancelled.set()

        async with asyncio.TaskGroup() as group:
            group.create_task(run.aio.step("outer", outer))
            group.create_task(run.aio.step("blip", lambda: has_begun.wait() and world("blip")))

    graph, result = run_agent(agent, retry=AT_ONCE)
    assert (result.status, events_of(graph, "gave_up")) == ("reconciled", [])


def test_a_step_asked_for_as_a_failure_cancels_it_does_not_make_that_stand(run_agent):
    world, has_failed, has_cancelled = World("blip"), asyncio.Event(), threading.Event()

    async def agent(run):
        async def failing():
            try:
                await run.aio.step("blip", world, "blip")
            finally:
                has_failed.set()

        async def late():
            await has_failed.wait()
            await run.aio.step("late", str)

        beside = asyncio.create_task(run.aio.step("beside", has_cancelled.wait, PATIENCE))
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(failing())
                group.create_task(late())
        finally:
            has_cancelled.set()
            await beside

    graph, result = run_agent(agent, retry=AT_ONCE)
    assert (result.status, events_of(graph, "gave_up")) == ("reconciled", [])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which threads wait for a core")
def test_a_thread_that_waits_for_a_core_keeps_its_place(run_agent, monkeypatch):
    from graphfold.actors.run import activity

    order, first_has_result, starved = [], threading.Event(), set()
    monkeypatch.setattr(activity, "is_runnable", starved.__contains__)

    def agent(run):
        def first():
            starved.add(threading.get_ident())
            run.step("first", str)
            first_has_result.set()
            time.sleep(0.15)
            order.append("first")
            starved.clear()

        with ThreadPoolExecutor(2) as pool:
            pool.submit(first)
            pool.submit(lambda: [run.step("second", first_has_result.wait), order.append("second")])

    run_agent(agent)
    assert order == ["first", "second"]
    monkeypatch.undo()
    (busy := threading.Thread(target=hashlib.pbkdf2_hmac, args=["sha1", b"", b"", 10**5])).start()
    states = set()
    while busy.is_alive():
        states.add(activity.is_runnable(busy.ident))
    assert (True in states, activity.is_runnable(busy.ident)) == (True, False)


def test_an_undo_on_a_pool_with_no_context_makes_an_inner_failure_stand(run_agent):
    world = World("book")

    def agent(run):
        def trip():
            try:
                run.step("book", world, "book")
            except ConnectionError:
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(run.step, "undo", world, "undo").result()
                raise

        run.step("trip", trip, retry=AT_ONCE)

    graph, _ = run_agent(agent)
    assert (list(graph.work("w").steps), world.calls) == (["trip/undo"], {"book": 1, "undo": 1})
