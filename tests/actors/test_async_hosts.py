import asyncio
import threading
from contextlib import asynccontextmanager
from functools import partial, wraps

import pytest
from support import PATIENCE, refused
from support.hosting import drive

from graphfold.actors import AsyncSystem, Finish, Work

SLEEPERS = 5000


def on_a_loop(test):
    @wraps(test)
    def run(*args, **options):
        asyncio.run(test(*args, **options))

    return run


@asynccontextmanager
async def opened(path, agents, **options):
    async with AsyncSystem(path, agents, **options) as system:
        try:
            yield system
        finally:
            await system.close(grace=0)


async def first(graph, kind, after=0):
    async with asyncio.timeout(PATIENCE), graph.subscribe(after=after) as events:
        async for event in events:
            if event.kind == kind:
                return event
    raise AssertionError(f"the system closed before any {kind} event")


@on_a_loop
async def test_thousands_of_sleeping_agents_share_the_hosts_loop_across_a_restart(log_path):
    asleep, loops = set(), set()
    all_asleep, morning = asyncio.Event(), asyncio.Event()

    async def sleep(run):
        loops.add(asyncio.get_running_loop())
        asleep.add(run.work_id)
        if len(asleep) == SLEEPERS:
            all_asleep.set()
        try:
            await morning.wait()
        finally:
            asleep.remove(run.work_id)
        return run.attempt

    threads = threading.active_count()
    for is_last in (False, True):
        all_asleep.clear()
        options = {"max_concurrency": SLEEPERS, "stop_grace": PATIENCE}
        async with opened(log_path, {"sleep": sleep}, **options) as system:
            graph = system.graph("g")
            await graph.schedule_update(add_work=[Work(f"w{n}", "sleep") for n in range(SLEEPERS)])
            await system.recover()
            await asyncio.wait_for(all_asleep.wait(), PATIENCE)
            assert threading.active_count() - threads < 30
            if is_last:
                morning.set()
                assert (await graph.reconcile_and_wait(PATIENCE)).status == "reconciled"
                rows = (await graph.view()).readiness.work
        assert asleep == set()
    assert [(row.state, row.attempts) for row in rows] == [("completed", 2)] * SLEEPERS
    assert loops == {asyncio.get_running_loop()}


@on_a_loop
async def test_the_loop_goes_on_while_the_store_is_stalled(log_path):
    moving, stalled, deadlocked = threading.Event(), threading.Event(), []

    def clock():
        if not moving.is_set():
            stalled.set()
            if not moving.wait(PATIENCE):
                deadlocked.append(True)
                moving.set()
        return 1e9

    async def talk(run):
        await speak.wait()
        for n in range(600):
            await run.emit(n, partial=True)

    moving.set()
    speak = asyncio.Event()
    async with opened(log_path, {"talk": talk, "echo": lambda run: 1}, clock=clock) as system:
        graph = system.graph("g")
        await graph.schedule_update(add_work=[Work("a", "echo"), Work("t", "talk")])
        await first(graph, "completed")
        moving.clear()
        update = asyncio.ensure_future(graph.schedule_update(add_work=[Work("b", "echo")]))
        await asyncio.to_thread(stalled.wait, PATIENCE)
        speak.set()
        calls = asyncio.gather(
            graph.output("a"),
            graph.work("a"),
            graph.view(),
            graph.is_closed,
            graph.wake(),
            graph.reconcile_and_wait(),
            system.recover(),
            system.graph_ids(),
            first(graph, "partial"),
        )
        # Only the loop can lift the stall, so a call that blocked the loop would deadlock.
        await asyncio.sleep(0.1)
        assert not update.done()
        moving.set()
        await asyncio.gather(update, calls)
        assert (await graph.work("t")).state == "completed"
    assert not deadlocked


@on_a_loop
async def test_cancelled_and_timed_out_waiters_cancel_no_work(log_path):
    started, go_on = asyncio.Event(), asyncio.Event()

    async def slow(run):
        started.set()
        await go_on.wait()
        return run.attempt

    async with opened(log_path, {"slow": slow}) as system:
        graph = system.graph("g")
        await graph.schedule_update(add_work=[Work("w", "slow")])
        threads = threading.active_count()
        *quitters, stayer = [asyncio.create_task(graph.reconcile_and_wait()) for _ in range(200)]
        await started.wait()
        with pytest.raises(TimeoutError, match="goes on"):
            await graph.reconcile_and_wait(timeout=0.01)
        assert threading.active_count() - threads < 10
        for waiter in quitters:
            waiter.cancel()
        await asyncio.wait(quitters)
        assert all(waiter.cancelled() for waiter in quitters)
        go_on.set()
        assert (await stayer).status == "reconciled"
    async with opened(log_path, {"slow": slow}) as system:
        assert await system.graph("g").output("w") == 1


@on_a_loop
async def test_an_async_subscriber_loses_nothing_to_cancelled_waits_or_a_restart(log_path):
    async def talk(run):
        for n in range(50):
            await run.emit(f"{run.work_id}{n}", partial=True)
            await asyncio.sleep(0.001)

    seen = []
    for work_id in "ab":
        async with opened(log_path, {"talk": talk}) as system:
            graph = system.graph("g")
            await graph.schedule_update(add_work=[Work(work_id, "talk")])
            events = graph.subscribe(after=seen[-1].position if seen else 0)
            while not seen or (seen[-1].kind, seen[-1].work_id) != ("completed", work_id):
                try:
                    async with asyncio.timeout(0.0005):
                        seen.append(await anext(events))
                except TimeoutError:
                    pass
        assert [event async for event in events] == []
    assert [event.position for event in seen] == list(range(1, len(seen) + 1))
    partials = [event.value for event in seen if event.kind == "partial"]
    assert partials == [f"{work_id}{n}" for work_id in "ab" for n in range(50)]


@on_a_loop
async def test_closing_ends_waiters_and_leaves_the_hosts_tasks_alone(log_path):
    async def sleep(run):
        await run.note("started")
        await asyncio.sleep(PATIENCE)

    bystander = asyncio.create_task(asyncio.sleep(PATIENCE))
    async with opened(log_path, {"sleep": sleep}) as system:
        graph = system.graph("g")
        await graph.schedule_update(add_work=[Work("w", "sleep")])
        waiter = asyncio.create_task(graph.reconcile_and_wait())
        await first(graph, "noted")
    with refused("system_closed"):
        await waiter
    with refused("system_closed"):
        await graph.work("w")
    assert asyncio.all_tasks() == {asyncio.current_task(), bystander}
    bystander.cancel()


@on_a_loop
async def test_an_async_supervisor_and_decisions_carry_on_after_a_restart(log_path):
    async def supervisor(turn):
        if not turn.view.schedule.work:
            await turn.schedule_update(add_work=[Work("w", "thread", approval=True)])
        elif (await turn.graph.work("w")).state == "completed":
            await turn.schedule_update(finish=Finish(["w"], "done"))

    agents = {"thread": lambda run: threading.current_thread() is not threading.main_thread()}
    async with opened(log_path, agents, supervisor=supervisor) as system:
        assert (await system.graph("g").reconcile_and_wait(PATIENCE)).status == "waiting"
    async with opened(log_path, agents, supervisor=supervisor) as system:
        assert await system.graph_ids(waiting="approval_required") == ["g"]
        graph = system.graph("g")
        await graph.approve("w", by="reviewer")
        await graph.reconcile_and_wait(PATIENCE)
        assert (await graph.is_closed, await graph.output("w")) == (True, True)


async def greet(greeting, run):
    await asyncio.sleep(0)
    return f"{greeting} {run.work_id}"


class Greeter:
    async def __call__(self, run):
        return await greet("hello", run)


@pytest.mark.parametrize(
    "agent", [partial(greet, "hello"), Greeter(), lambda run: greet("hello", run)]
)
def test_a_plain_system_runs_any_async_callable(open_system, agent):
    graph = open_system({"a": agent}).graph("g")
    drive(graph, Work("w", "a"))
    assert graph.output("w") == "hello w"


def test_a_cancellation_that_leaks_from_an_agent_is_its_failure(open_system):
    async def leak(run):
        child = asyncio.create_task(asyncio.sleep(PATIENCE))
        child.cancel()
        await child

    graph = open_system({"a": leak}).graph("g")
    assert drive(graph, Work("w", "a")).failures["w"].type == "CancelledError"
