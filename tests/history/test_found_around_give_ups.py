"""Small cases of faults around what an agent gives up."""

import asyncio
import contextlib
import hashlib
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from small_cases import AT_ONCE, forever, go_on
from support import PATIENCE, wait_for
from support.hosting import drive, events_of, reasons
from support.world import World

from graphfold.actors import Work
from graphfold.actors.protocol.commands import Append
from graphfold.actors.protocol.run_messages import Interrupted
from graphfold.eventlog import GraphError
from graphfold.eventlog.events import GaveUp, StepEnded


def kill_at(attempt, event, name):
    """As a kill does, this loses that event of the run, and all that follow it."""
    channel, is_cut = attempt.channel, []

    class Cut:
        def send(self, request, on_durable=None):
            is_end = not isinstance(request, Append)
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


@pytest.mark.parametrize("is_inner", [False, True])
@pytest.mark.parametrize("earlier_timeouts", [0, 1])
def test_a_timeout_waits_for_a_step_that_began_before_it_and_ended_after(
    run_agent, earlier_timeouts, is_inner
):
    has_begun, has_timed_out, has_ended = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def agent(run):
        if run.attempt == 1:
            kill_at(run._attempt, StepEnded, "after")

        async def time_out(name, once):
            task = asyncio.create_task(run.aio.step(name, forever))
            await asyncio.sleep(0.01)
            await once()
            task.cancel()
            await asyncio.wait([task])

        async def timed():
            await time_out("slow", has_begun.wait)
            has_timed_out.set()
            await has_ended.wait()

        async def outlast():
            has_begun.set()
            await has_timed_out.wait()

        async def stepping():
            await run.aio.step("beside", outlast)
            has_ended.set()
            await forever()

        async def beside():
            for _ in range(earlier_timeouts):
                await time_out("earlier", partial(asyncio.sleep, 0))
            await asyncio.sleep(0.1 * (run.attempt > 1))
            await (run.aio.step("outer", stepping) if is_inner else stepping())

        await race(timed(), beside())
        return await run.aio.step("after", str, "done")

    assert run_agent(agent)[0].output("w") == "done"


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

    order, first_has_result, looks = [], threading.Event(), []
    monkeypatch.setattr(activity, "is_delayed", lambda _: not order and not looks.append(True))

    def agent(run):
        def first():
            run.step("first", str)
            first_has_result.set()
            while len(looks) < 5 and not order:
                time.sleep(0.001)
            order.append("first")

        with ThreadPoolExecutor(2) as pool:
            pool.submit(first)
            pool.submit(lambda: [run.step("second", first_has_result.wait), order.append("second")])

    run_agent(agent)
    assert order == ["first", "second"]
    monkeypatch.undo()
    (busy := threading.Thread(target=hashlib.pbkdf2_hmac, args=["sha1", b"", b"", 10**5])).start()
    states = set()
    while busy.is_alive():
        states.add(activity.is_delayed(busy.ident))
    assert (True in states, activity.is_delayed(busy.ident)) == (True, False)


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


def test_a_thread_whose_step_was_given_up_waits_no_longer(open_system):
    async def agent(run):
        def flow():
            with contextlib.suppress(GraphError):
                run.wait("never")

        first = run.aio.step("first", lambda: wait_for(graph, "wait_opened").position)
        await race(run.aio.step("flow", flow, may_wait=True), first)
        await run.aio.wait("go")

    graph = open_system({"a": agent}).graph("g")
    assert drive(graph, Work("w", "a")).deferred["w"].waiting_for == ("go",)
    assert [each.value["name"] for each in events_of(graph, "gave_up")] == ["flow", "flow/never"]
    assert graph.work("w").steps == ["first"]


def test_a_message_goes_back_from_a_step_that_is_given_up_before_it_runs_again(open_system):
    async def agent(run):
        flow = run.aio.step("flow", run.aio.receive, "t", may_wait=True)
        await race(flow, run.aio.wait("first"))
        return await run.aio.receive("t", timeout=0)

    system = open_system({"a": agent})
    drive(graph := system.graph("g"), Work("w", "a"))
    graph.stop()
    graph.send("w", "first")
    system.post("t", "kept")
    graph.wake()
    drive(graph)
    assert graph.output("w") == "kept"


def test_a_timeout_just_after_a_failure_does_not_beat_what_it_first_lost_to(run_agent):
    async def agent(run):
        async def timed():
            async with asyncio.timeout(None if run.attempt == 1 else 0):
                return await run.aio.step("in time", str, "kept")

        async def failing():
            with contextlib.suppress(ValueError):
                await run.aio.step("fails", int, "x")
            try:
                return await asyncio.create_task(timed())
            except TimeoutError:
                return "too late"

        outcome = await asyncio.create_task(failing())
        await run.aio.wait("go")
        return outcome

    graph, _ = run_agent(agent)
    go_on(graph)
    assert graph.output("w") == "kept"


def test_a_timeout_during_a_siblings_failure_does_not_beat_what_it_first_lost_to(run_agent):
    has_failed = asyncio.Event()

    async def agent(run):
        async def failing():
            with contextlib.suppress(ValueError):
                await run.aio.step("fails", int, "x")
            has_failed.set()
            time.sleep(0.15 * (run.attempt > 1))  # The loop is held up until the timeout is due.

        async def timed():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if run.attempt == 1 else 0.1):
                    return await run.aio.step("in time", has_failed.wait)

        _, outcome = await asyncio.gather(failing(), timed())
        await run.aio.wait("go")
        return outcome

    graph, _ = run_agent(agent)
    go_on(graph)
    assert graph.output("w") is True


def test_a_timeout_that_was_taken_for_a_failures_doing_is_waited_for(run_agent):
    async def agent(run):
        if run.attempt == 1:
            kill_at(run._attempt, GaveUp, "timed")
        slot = asyncio.Semaphore(1)

        async def in_turn(pending):
            async with slot:
                with contextlib.suppress(ValueError, TimeoutError):
                    await pending()

        async def timed():
            async with asyncio.timeout(0 if run.attempt == 1 else 0.05):
                await run.aio.step("timed", forever)

        failing, asking = partial(run.aio.step, "fails", int, "x"), partial(run.aio.wait, "go")
        await asyncio.gather(*map(in_turn, [failing, timed, asking]))

    assert reasons(run_agent(agent)[1]) == {"w": "answer_required"}


def test_an_unfinished_step_of_a_thread_that_has_yet_to_ask_is_no_changed_path(run_agent):
    def agent(run):
        if run.attempt == 1:
            kill_at(run._attempt, StepEnded, "outer")

        def beside():
            time.sleep(0.1 * (run.attempt > 1))
            with contextlib.suppress(GraphError):
                run.step("outer", run.step, "inner", str)

        (thread := threading.Thread(target=beside)).start()
        if run.attempt > 1:
            run.step("new", str)
        thread.join()

    assert run_agent(agent)[1].status == "reconciled"


def test_a_step_that_a_failure_cancels_through_its_inner_one_does_not_make_that_stand(run_agent):
    world, has_begun, has_cancelled = World("blip"), threading.Event(), threading.Event()

    async def agent(run):
        async def inner():
            has_begun.set()
            await (forever() if run.attempt == 1 else asyncio.sleep(0))

        beside = asyncio.create_task(run.aio.step("beside", has_cancelled.wait, PATIENCE))
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(run.aio.step("outer", run.aio.step, "inner", inner))
                group.create_task(run.aio.step("blip", lambda: has_begun.wait() and world("blip")))
        finally:
            has_cancelled.set()
            await beside

    graph, result = run_agent(agent, retry=AT_ONCE)
    assert (result.status, events_of(graph, "gave_up")) == ("reconciled", [])


def test_a_timeout_does_not_beat_a_failure_that_a_retry_finds_to_stand(run_agent):
    world, caught = World("blip"), []

    async def timed(run):
        async with asyncio.timeout(0.01 if caught else PATIENCE):
            await run.aio.step("blip", world, "blip")

    async def agent(run):
        beside = asyncio.create_task(asyncio.sleep(0.1 * bool(caught)))
        try:
            await asyncio.gather(timed(run))
        except Exception as error:
            caught.append(isinstance(error, TimeoutError))
            await asyncio.gather(run.aio.step("undo", str), beside)
            raise

    graph, _ = run_agent(agent)
    graph.retry("w")
    assert (drive(graph).status, caught) == ("failed", [False, False])
