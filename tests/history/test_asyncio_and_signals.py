"""asyncio's timers around waits, tasks that a wait unwinds, and what steers a run from a step."""

import asyncio
import gc

import pytest
from support import PATIENCE
from support.hosting import drive, events_of, reasons
from support.world import World

from graphfold.actors import Retry, Skip, Work


async def by_timeout(pending, seconds):
    async with asyncio.timeout(seconds):
        return await pending


async def around_a_gather(pending, seconds):
    return await asyncio.wait_for(asyncio.gather(pending), seconds)


async def around_a_group(pending, seconds):
    try:
        async with asyncio.timeout(seconds), asyncio.TaskGroup() as group:
            group.create_task(pending)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


LIMITS = pytest.mark.parametrize(
    "limit", [asyncio.wait_for, by_timeout, around_a_gather, around_a_group]
)


@LIMITS
def test_a_short_timer_around_a_lone_wait_fires_and_gives_it_up(run_agent, limit):
    async def agent(run):
        try:
            await limit(run.aio.wait("quick"), 0.05)
        except TimeoutError:
            return await run.aio.wait("go")

    graph, _ = run_agent(agent)
    assert [question.name for question in graph.questions()] == ["go"]
    graph.send("w", "go", "timed out")
    drive(graph)
    assert graph.output("w") == "timed out"


@LIMITS
def test_a_long_timer_around_a_wait_is_refused_before_anyone_is_asked(run_agent, limit):
    async def agent(run):
        await limit(run.aio.wait("approve"), 3600)

    graph, _ = run_agent(agent)
    assert "'approve' is inside an asyncio.timeout" in graph.work("w").error.message
    assert events_of(graph, "wait_opened") == []


def test_timers_that_a_wait_cannot_outlast_or_that_lie_elsewhere_are_left_alone(run_agent):
    async def agent(run):
        async with asyncio.timeout(3600):
            await run.aio.sleep("short", 0.01)
        beside = asyncio.create_task(by_timeout(asyncio.Event().wait(), 3600))
        await asyncio.sleep(0)
        try:
            return await run.aio.step("s", run.aio.wait, "go", may_wait=True, timeout=3600)
        finally:
            beside.cancel()

    assert reasons(run_agent(agent)[1]) == {"w": "answer_required"}


def test_a_task_that_a_wait_unwinds_is_not_reported_by_asyncio(run_agent, open_system, caplog):
    async def agent(run):
        async def parent(name):
            await asyncio.create_task(run.aio.wait(name))

        await asyncio.wait([asyncio.create_task(parent(name)) for name in "ab"])

    assert reasons(run_agent(agent)[1]) == {"w": "answer_required"}
    open_system({})
    gc.collect()
    assert "never retrieved" not in caplog.text


async def skipping():
    raise Skip("not today")


async def awaiting_a_cancelled_task():
    (task := asyncio.create_task(asyncio.sleep(PATIENCE))).cancel()
    await task


@pytest.mark.parametrize(
    ("function", "error"), [(skipping, Skip), (awaiting_a_cancelled_task, asyncio.CancelledError)]
)
def test_what_a_step_raises_and_its_agent_catches_comes_back(run_agent, function, error):
    world = World()

    async def counted():
        world("first")
        await function()

    async def agent(run):
        try:
            await run.aio.step("first", counted)
        except error:
            await run.aio.step("instead", world, "instead")
        await run.aio.wait("go")

    graph, _ = run_agent(agent)
    graph.send("w", "go")
    assert (drive(graph).status, world.calls) == ("reconciled", {"first": 1, "instead": 1})


def test_a_skip_that_leaves_a_step_skips_the_work_with_no_further_try(run_agent):
    async def agent(run):
        await run.aio.step("s", skipping, retry=Retry(3, delay=0))

    graph, _ = run_agent(agent)
    assert (graph.work("w").state, len(events_of(graph, "step_ended"))) == ("skipped", 1)
    assert events_of(graph, "skipped")[0].value == "not today"


def test_a_run_has_passed_a_patch_that_lies_before_its_last_failure(open_system):
    world = World("pay")

    def agent(run):
        seen = []
        for name in ("pay", "thank"):
            seen.append(run.attempt > 1 and run.patched("notify"))
            run.step(name, world, name)
        return seen

    graph = open_system({"a": agent}).graph("g")
    drive(graph, Work("w", "a", retry=Retry(2, delay=0)))
    assert graph.output("w") == [False, True]
