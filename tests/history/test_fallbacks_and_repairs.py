"""What stands in for a step never runs beside it, and a person's slip can be put right."""

import asyncio
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures import wait as wait_for_futures
from dataclasses import dataclass

import pytest
from support import PATIENCE
from support.hosting import drive, events_of, reasons
from support.world import World

from graphfold.actors import Retry, Run, Work
from graphfold.projections import verify

AT_ONCE = Retry(3, delay=0)


@pytest.fixture
def world():
    return World("blip")


@pytest.fixture
def open_graph(open_system):
    systems = []

    def open_(agent, **others):
        systems.append(open_system({"a": agent, **others}))
        return systems[-1].graph("g")

    yield open_
    verify(systems[-1].log)


@pytest.mark.parametrize("way", ["timeout", "cancel", "cancel with a slow end"])
def test_a_give_up_is_in_the_log_before_its_fallback_is_called(open_graph, way):
    async def card(begun):
        begun.set()
        try:
            await asyncio.Event().wait()
        finally:
            if "slow" in way:
                await asyncio.sleep(0.05)

    async def wallet():
        return [event.value["name"] for event in events_of(graph, "gave_up")]

    async def agent(run):
        begun = asyncio.Event()
        task = asyncio.create_task(run.aio.step("card", card, begun))
        await begun.wait()
        if way == "timeout":
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(task, 0.001)
        else:
            task.cancel()
        return await run.aio.step("wallet", wallet)

    graph = open_graph(agent)
    drive(graph, Work("w", "a"))
    assert graph.output("w") == ["card"]


def test_the_children_of_a_call_that_is_given_up_are_stopped(open_graph, world):
    def child(run):
        run.wait("may I")
        run.step("pay", world, "child")

    async def agent(run):
        call = asyncio.create_task(run.aio.call("ask", Work("c", "child")))
        await run.aio.wait("deadline")
        call.cancel()
        return await run.aio.step("fallback", world, "fallback")

    graph = open_graph(agent, child=child)
    drive(graph, Work("w", "a"))
    graph.send("w", "deadline")

    assert drive(graph).status == "reconciled"
    assert (graph.output("w"), graph.work("w/ask/c").state) == ("fallback", "stopped")
    assert (graph.questions(), world.calls) == ([], {"fallback": 1})


def test_a_timeout_that_ran_out_between_two_steps_does_so_again(open_graph, world):
    async def agent(run):
        try:
            async with asyncio.timeout(None) as limit:
                await run.aio.step("first", world, "first")
                limit.reschedule(asyncio.get_running_loop().time() + 0.02)
                if run.attempt == 1:  # Slow only once, as a step is.
                    await asyncio.Event().wait()
                await run.aio.step("late", world, "late")
        except TimeoutError:
            return await run.aio.wait("what now")

    graph = open_graph(agent)
    drive(graph, Work("w", "a"))
    graph.send("w", "what now", "go home")
    drive(graph)
    assert (graph.output("w"), world.calls) == ("go home", {"first": 1})


@pytest.mark.parametrize("replay", ["safe", "confirm"])
def test_a_step_with_inner_steps_is_tried_again_within_its_attempt(open_graph, world, replay):
    def agent(run):
        def middle():
            return [run.step(name, world, name) for name in ("kept", "blip")]

        def tool():
            world("model")
            return run.step("middle", middle, retry=AT_ONCE)

        world("outside")
        return run.step("tool", tool, replay=replay)

    graph = open_graph(agent)
    drive(graph, Work("w", "a"))
    assert graph.output("w") == ["kept", "blip"]
    assert world.calls == {"outside": 1, "model": 1, "kept": 1, "blip": 2}


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_the_next_try_repeats_no_inner_step_that_outlived_the_last(open_graph, world, is_cancelled):
    async def agent(run):
        begun = asyncio.Event()

        async def pay():
            world("pay")
            begun.set()
            await asyncio.sleep(0.05)

        async def blip():
            if not world.calls["blip"]:
                await begun.wait()
            return world("blip")

        async def tool():
            steps = run.aio.step("pay", pay, replay="confirm"), run.aio.step("blip", blip)
            if not is_cancelled:
                return await asyncio.gather(*steps)
            async with asyncio.TaskGroup() as group:
                return [group.create_task(step) and None for step in steps]

        return await run.aio.step("tool", tool, retry=AT_ONCE)

    result = drive(open_graph(agent), Work("w", "a"))
    assert reasons(result) == ({"w": "replay_confirm_required"} if is_cancelled else {})
    assert (world.calls["pay"], result.failures) == (1, {})


@pytest.mark.parametrize("lanes", ["tasks", "threads"])
def test_a_failure_that_the_agent_has_yet_to_look_at_does_not_stand(open_graph, world, lanes):
    names = "one", "blip"

    async def with_tasks(run):
        tasks = [asyncio.create_task(run.aio.step(name, world, name)) for name in names]
        if run.attempt == 1:
            await asyncio.wait(tasks)
        return [await run.aio.step(f"save-{await task}", str, "saved") for task in tasks]

    def with_threads(run):
        with ThreadPoolExecutor(2) as pool:
            futures = [pool.submit(run.step, name, world, name) for name in names]
            if run.attempt == 1:
                wait_for_futures(futures, PATIENCE)
            return [run.step(f"save-{each.result()}", str, "saved") for each in futures]

    graph = open_graph(with_tasks if lanes == "tasks" else with_threads)
    drive(graph, Work("w", "a", retry=AT_ONCE))
    assert (graph.output("w"), world.calls) == (["saved", "saved"], {"one": 1, "blip": 2})


def test_a_threads_failure_that_the_agent_undid_still_stands(open_graph, world):
    def agent(run):
        with ThreadPoolExecutor(1) as pool:
            if error := pool.submit(run.step, "pay", world, "blip").exception():
                run.step("undo", world, "undo")
                raise error

    result = drive(open_graph(agent), Work("w", "a", retry=AT_ONCE))
    assert "'pay' stands" in result.failures["w"]
    assert world.calls == {"blip": 1, "undo": 1}


def test_an_unknown_outcome_that_stands_is_named_in_the_error(open_graph, world):
    def agent(run):
        try:
            run.step("pay", world, "blip", replay="confirm")
        finally:
            run.step("unlock", world, "unlock")

    result = drive(open_graph(agent), Work("w", "a"))
    assert "Its effect may have happened" in result.failures["w"]


def test_a_step_that_only_failed_has_not_acted_on_an_approval(open_graph, world):
    price = [40]

    def agent(run):
        run.wait("approve", ask=price[0])
        run.step("pay", world, "blip")

    graph = open_graph(agent)
    drive(graph, Work("w", "a"))
    graph.send("w", "approve", True)
    drive(graph)
    price[0] = 400
    graph.retry("w")
    assert (reasons(drive(graph)), world.calls) == ({"w": "path_changed"}, {"blip": 1})


@dataclass
class Receipt:
    charge: str


def test_a_resolved_value_that_does_not_fit_can_be_given_again(open_graph, world):
    def agent(run):
        try:
            return run.step("pay", world, "blip", type=Receipt, replay="confirm").charge
        except ConnectionError:
            raise
        except Exception:
            return run.step("wallet", world, "wallet")

    graph = open_graph(agent)
    drive(graph, Work("w", "a"))
    graph.resolve("w", "ch_1", step="pay")
    assert reasons(drive(graph)) == {"w": "replay_confirm_required"}
    assert "object" in events_of(graph, "answer_set_aside")[0].value["why"]

    graph.resolve("w", {"charge": "ch_1"}, step="pay")
    drive(graph)
    assert (graph.output("w"), world.calls) == ("ch_1", {"blip": 1})


def test_an_errors_reason_is_its_own():
    def unreachable():
        raise urllib.error.URLError(ConnectionRefusedError("refused"))

    run = Run.fake()
    with pytest.raises(urllib.error.URLError) as failed:
        run.step("fetch", unreachable)
    with pytest.raises(UnicodeDecodeError) as undecoded:
        run.step("decode", b"ab\xff".decode)

    assert failed.value.reason == "refused"
    assert (undecoded.value.reason, undecoded.value.start) == ("invalid start byte", 2)
    with pytest.raises(AttributeError, match="read others inside the step"):
        _ = failed.value.response
