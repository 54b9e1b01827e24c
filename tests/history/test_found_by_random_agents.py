"""Small cases of faults that random agents, or a reading of the same code, brought to light."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
from small_cases import AT_ONCE, forever, go_on
from support import PATIENCE
from support.hosting import drive, events_of, reasons
from support.world import World

from graphfold.actors import Work


@pytest.mark.parametrize("first", ["timeout", "answer"])
def test_a_timeout_keeps_its_place_among_outcomes(open_system, first):
    orders, ended = [], threading.Event()

    async def agent(run):
        order, limit = [], asyncio.timeout(None)

        async def slow():
            try:
                async with limit:
                    await run.aio.step("slow", forever)
            except TimeoutError:
                order.append("timeout")
                ended.set()

        async def answered():
            if run.attempt > 1 and first == "answer":
                await asyncio.sleep(0.1)
            await run.aio.wait("answer")
            order.append("answer")
            if not limit.expired():
                limit.reschedule(0)

        async def timer():
            if run.attempt > 1 or first == "timeout":
                await asyncio.sleep(0.05)
                limit.reschedule(0)

        await asyncio.gather(slow(), answered(), timer())
        orders.append(order)
        await run.aio.wait("go")

    def send_once_due():
        if first == "timeout":
            ended.wait(PATIENCE)
        graph.send("w", "answer")

    graph = open_system({"a": agent}).graph("g")
    graph.schedule_update([Work("w", "a")])
    send_once_due()
    drive(graph)
    go_on(graph)
    assert {order[0] for order in orders} == {first}


def test_a_step_that_beat_a_timeout_beats_it_again_however_slow_the_history(run_agent):
    async def agent(run):
        async def dawdler():
            await asyncio.sleep(0.2 * (run.attempt > 1))
            await run.aio.step("early", str)
            may_end.set()

        async def timed():
            async with asyncio.timeout(PATIENCE if run.attempt == 1 else 0.01):
                return await run.aio.step("timed", may_end.wait)

        may_end = asyncio.Event()
        found = await asyncio.gather(dawdler(), timed())
        await run.aio.wait("go")
        return found

    graph, _ = run_agent(agent)
    go_on(graph)
    assert graph.output("w") == [None, True]


def test_a_task_that_outlives_its_step_repeats_nothing(run_agent):
    world = World("blip")

    async def agent(run):
        async def straggler():
            await has_failed.wait()
            await run.aio.step("pay", world, "pay")

        async def outer():
            tasks.append(asyncio.create_task(straggler()))
            await run.aio.step("blip", world, "blip")
            has_failed.set()
            await tasks[0]

        has_failed, tasks = asyncio.Event(), []
        try:
            await run.aio.step("outer", outer)
        finally:
            has_failed.set()
            await asyncio.gather(*tasks, return_exceptions=True)

    graph, _ = run_agent(agent, retry=AT_ONCE)
    assert (graph.work("w").state, world.calls) == ("completed", {"blip": 2, "pay": 1})


@pytest.mark.parametrize("where", ["tasks", "one job"])
def test_a_failure_stands_when_its_fallback_fails_too(run_agent, where):
    world = World("card", "wallet")

    async def in_tasks(run):
        try:
            await asyncio.gather(run.aio.step("card", world, "card"))
        except ConnectionError:
            await asyncio.gather(run.aio.step("wallet", world, "wallet"))

    def in_one_job(run):
        def job():
            try:
                run.step("card", world, "card")
            except ConnectionError:
                run.step("wallet", world, "wallet")

        with ThreadPoolExecutor(1) as pool:
            pool.submit(job).result()

    graph, _ = run_agent(in_tasks if where == "tasks" else in_one_job, retry=AT_ONCE)
    assert (graph.work("w").state, world.calls) == ("completed", {"card": 1, "wallet": 2})


def test_a_failure_that_frees_one_of_two_slots_runs_again(run_agent):
    world = World("a")

    async def agent(run):
        slots, c_has_ended = asyncio.Semaphore(2), asyncio.Event()

        async def call(name):
            if name == "b":
                await c_has_ended.wait()
            return world(name)

        async def branch(name):
            async with slots:
                await run.aio.step(name, call, name)
                c_has_ended.set()

        for end in await asyncio.gather(*map(branch, "abc"), return_exceptions=True):
            if end is not None:
                raise end
        await run.aio.wait("go")

    graph, _ = run_agent(agent, retry=AT_ONCE)
    go_on(graph)
    assert world.calls == {"a": 2, "b": 1, "c": 1}


def test_a_branch_that_waits_for_a_lock_of_another_run_is_no_changed_path(open_system, monkeypatch):
    from graphfold.actors.run import activity, patience

    monkeypatch.setitem(patience._TO_RETRACE, activity.BLOCKED, 0.0)
    lock, is_taken, is_wanted = asyncio.Lock(), threading.Event(), asyncio.Event()

    async def agent(run):
        async def locked():
            if run.attempt > 1:
                is_wanted.set()
            async with lock:
                await run.aio.step("old", str)
            await run.aio.wait("other")

        async def going_on():
            await run.aio.wait("go")
            await run.aio.step("new", str)

        await asyncio.gather(locked(), going_on())

    async def holder(run):
        async with lock:
            is_taken.set()
            await is_wanted.wait()
            await asyncio.sleep(0.3)

    system = open_system({"a": agent, "holder": holder})
    drive(graph := system.graph("g"), Work("w", "a"))
    system.graph("other").schedule_update([Work("w", "holder")])
    assert is_taken.wait(PATIENCE)
    graph.send("w", "go")
    assert reasons(drive(graph)) == {"w": "answer_required"}
    assert graph.work("w").steps == ["old", "new"]


def test_no_outer_retry_repeats_a_confirm_step_however_deep_it_lies(run_agent):
    world = World("pay")

    def agent(run):
        def inner():
            return run.step("pay", world, "pay", replay="confirm")

        return run.step("turn", lambda: run.step("tool", inner), retry=AT_ONCE)

    graph, result = run_agent(agent)
    assert (reasons(result), world.calls) == ({"w": "replay_confirm_required"}, {"pay": 1})
    assert graph.work("w").interrupted_steps == ["turn/tool/pay"]


def test_a_run_had_passed_a_patch_if_a_failed_step_after_it_holds_a_finished_one(run_agent):
    world = World("mail")

    def agent(run):
        if run.attempt > 1 and run.patched("new checkout"):
            return run.step("new", world, "pay")
        return run.step("old", lambda: [run.step(name, world, name) for name in ("pay", "mail")])

    run_agent(agent, retry=AT_ONCE)
    assert world.calls == {"pay": 1, "mail": 2}


def test_a_failure_that_leaves_an_own_loop_beside_a_wait_is_retried(run_agent):
    world = World("blip")

    async def agent(run):
        async def failing():
            await run.aio.step("first", str)
            await run.aio.step("blip", world, "blip")

        await asyncio.gather(run.aio.wait("go"), failing())

    graph, _ = run_agent(agent, own_executor=True, retry=AT_ONCE)
    assert (world.calls, events_of(graph, "gave_up")) == ({"blip": 2}, [])
    go_on(graph)


def test_a_steps_threads_may_run_their_own_loops_without_its_context(open_system):
    world, has_paid = World(), threading.Event()

    def agent(run):
        async def pay():
            await run.aio.step("pay", world, "pay")

        def outer():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(asyncio.run, pay()).result()
            has_paid.set()
            if run.attempt == 1:
                raise SystemExit  # As a kill does, it leaves no trace of the step.

        run.step("outer", outer)

    graph = open_system({"a": agent}).graph("g")
    drive(graph, Work("w", "a", retry=AT_ONCE))
    assert (graph.work("w").state, world.calls) == ("completed", {"pay": 1})


def test_a_pool_ends_in_its_first_order_beside_steps_of_the_agent(run_agent):
    orders = []

    def agent(run):
        def job(name):
            time.sleep(0.1 * (run.attempt > 1 and name == "b"))
            if run.attempt == 1 and name != "a":
                saving.wait(PATIENCE)
            run.step(name, ended["b"].wait if name == "c" else str)
            ended[name].set()
            return name

        def save():
            saving.set()
            return ended["c"].wait(PATIENCE)

        ended, saving, order = {name: threading.Event() for name in "abc"}, threading.Event(), []
        with ThreadPoolExecutor(3) as pool:
            for future in as_completed([pool.submit(job, name) for name in "abc"]):
                order.append(future.result())
                run.step(f"save {len(order)}", save)
        orders.append(order)
        run.wait("go")

    go_on(run_agent(agent)[0])
    assert orders == [list("abc")] * 2


def test_a_loser_that_was_logged_after_the_winner_is_no_changed_path(open_system):
    is_decided = threading.Event()

    async def agent(run):
        async def loser():
            await (has_won.wait() if run.attempt == 1 else asyncio.sleep(0.1))
            await run.aio.wait("loser")

        async def win():
            has_won.set()

        has_won = asyncio.Event()
        tasks = [asyncio.create_task(each) for each in (loser(), run.aio.step("winner", win))]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if run.attempt == 1:  # The host ends before it has given the loser up.
            is_decided.set()
            await forever()
        tasks[0].cancel()
        return await run.aio.step("next", str, "done")

    open_system({"a": agent}).graph("g").schedule_update([Work("w", "a")])
    assert is_decided.wait(PATIENCE)
    graph = open_system({"a": agent}).graph("g")
    assert (drive(graph).status, graph.output("w")) == ("reconciled", "done")
