"""`FakeClock`: whatever is due has run, in order, when `advance` returns."""

import asyncio
import threading
from datetime import UTC, datetime, timedelta

import pytest
from support import PATIENCE, refused

from graphfold.actors import AsyncSystem, FakeClock, Retry, Run, agent

HOUR, DAY = 3600, 86400
START = datetime(2027, 3, 1, tzinfo=UTC)


@pytest.fixture
def clock():
    return FakeClock(START)


def elapsed(clock):
    return clock() - START.timestamp()


def test_a_month_of_reminders_and_retries_in_one_advance(open_system, clock):
    sent, closed = [], []

    def send(week):
        sent.append((week, elapsed(clock)))
        if sum(each == week for each, _ in sent) < 3:
            raise ConnectionError

    @agent(retry=Retry(2, delay=DAY))
    def dunning(run: Run) -> str:
        for week in range(4):
            run.sleep(f"week {week}", timedelta(days=6))
            run.step(
                f"remind {week}", send, week, retry=Retry(3, delay=1, factor=HOUR, max_delay=DAY)
            )
        try:
            return run.wait("paid", timeout=timedelta(days=3))
        except TimeoutError:
            closed.append(elapsed(clock))
        if len(closed) == 1:
            raise ConnectionError
        return "written off"

    handle = open_system([dunning], clock=clock).start(dunning)
    clock.advance(timedelta(days=31))
    week = 6 * DAY + 1 + HOUR
    assert sent == [(n, n * week + 6 * DAY + late) for n in range(4) for late in (0, 1, 1 + HOUR)]
    assert closed == [4 * week + 3 * DAY, 4 * week + 4 * DAY]
    assert (handle.state(), handle.result(0), elapsed(clock)) == (
        "completed",
        "written off",
        31 * DAY,
    )


def test_nothing_fires_early_and_runs_wake_in_order_across_a_restart(open_system, clock):
    woke = []

    @agent
    def nap(run: Run, hours: int) -> None:
        run.sleep("nap", hours * HOUR)
        woke.append(hours)

    system = open_system([nap], clock=clock)
    for hours in (3, 1, 4, 2):
        system.start(nap, hours)
    clock.advance(HOUR - 1)
    assert (woke, system.stats().counts) == ([], {"waiting": 4})
    clock.advance(1)
    assert woke == [1]
    open_system([nap], clock=clock).recover()
    clock.advance(DAY)
    assert woke == [1, 2, 3, 4]


def test_time_stands_still_while_a_task_works_beside_one_that_waits_in_place(open_system, clock):
    calls = []

    async def call(name):
        calls.append((name, elapsed(clock)))
        if name == "flaky" and len(calls) < 5:
            raise ConnectionError
        await asyncio.sleep(0.02)

    @agent
    async def both(run: Run) -> None:
        async def chain():
            for name in "abc":
                await run.aio.step(name, call, name)

        flaky = run.aio.step("flaky", call, "flaky", retry=Retry(2, delay=1))
        await asyncio.gather(flaky, chain())

    handle = open_system([both], clock=clock).start(both)
    clock.advance(5)
    assert sorted(calls) == [("a", 0), ("b", 0), ("c", 0), ("flaky", 0), ("flaky", 1)]
    assert handle.state() == "completed"


def test_a_run_that_waits_for_a_sleeping_run_does_not_hold_the_clock(open_system, clock):
    @agent
    def child(run: Run) -> float:
        run.sleep("nap", DAY)
        return elapsed(clock)

    @agent
    def parent(run: Run) -> float:
        return system.start(child, id="child").result()

    system = open_system([parent, child], clock=clock)
    handle = system.start(parent)
    clock.advance(2 * DAY)
    assert handle.result(0) == DAY


def test_a_new_day_lifts_a_daily_budget(open_system, clock):
    @agent
    def spender(run: Run) -> float:
        run.step("spend", lambda: run.spend(usd=1))
        return run.step("when", elapsed, clock)

    system = open_system([spender], clock=clock)
    system.set_budget({"tenant": "acme"}, per="day", usd=1)
    handle = system.start(spender, labels={"tenant": "acme"})
    clock.advance(DAY - 1)
    assert handle.state() == "waiting"
    clock.advance(HOUR)
    assert handle.result(0) == DAY


def test_a_run_that_never_rests_is_named_and_the_time_stays(open_system, clock):
    release = threading.Event()
    system = open_system({"stuck": lambda run: release.wait(PATIENCE)}, clock=clock)
    system.start("stuck", id="the-run")
    with pytest.raises(TimeoutError, match="the-run"):
        clock.advance(DAY, timeout=0.3)
    release.set()
    assert elapsed(clock) == 0


def test_an_async_host_advances_from_a_thread(log_path, clock):
    @agent
    async def nap(run: Run) -> None:
        await run.aio.sleep("nap", DAY)

    async def main():
        async with AsyncSystem(log_path, [nap], clock=clock) as system:
            handle = await system.start(nap)
            with refused("would_block_loop", "to_thread"):
                clock.advance(DAY)
            await asyncio.to_thread(clock.advance, DAY)
            return await handle.state()

    assert asyncio.run(main()) == "completed"


def test_a_time_with_no_zone_and_a_step_back_are_refused(clock):
    with refused("invalid_argument", "start", "time zone"):
        FakeClock(datetime(2027, 1, 1))
    with refused("invalid_argument", "duration"):
        clock.advance(-1)
