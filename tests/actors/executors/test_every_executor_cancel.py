"""Cancelling a run, in threads and in tasks, under every executor."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster.board import PATIENCE
from cluster.forms import as_task, as_thread
from support import refused, wait_for
from support.hosting import drive, events_of

from graphfold.actors import Cancelled, Retry, Run, Work
from graphfold.projections import verify

FORMS = pytest.mark.parametrize("form", [as_thread, as_task], ids=["thread", "task"])
HOUR = 3600


def assert_cancelled(system, handle):
    with refused("work_stopped"):
        handle.result(PATIENCE)
    assert (handle.state(), handle.questions()) == ("cancelled", [])
    verify(system.log)


def raisers(handle):
    return [each.value["name"] for each in events_of(handle.graph, "cancel_raised")]


@FORMS
@pytest.mark.parametrize("replay", ["safe", "confirm"])
def test_a_step_in_flight_finishes_with_its_inner_ones_and_the_next_raises(
    host, form, board, replay
):
    async def body(run, do):
        try:
            await do.step(
                "book", lambda: [board.mark("booking"), board.wait("go on"), run.step("inner", str)]
            )
            await do.step("pay", board.mark, "paid", replay=replay)
        except Cancelled:
            await do.step("undo", board.mark, "undone", replay=replay)
            await do.wait("noted")
            raise

    system = host({"a": form(body)})
    handle = system.start("a")
    board.wait("booking")
    handle.cancel(by="ann", reason="changed her mind")
    handle.cancel()
    board.mark("go on")
    drive(handle.graph)
    handle.send("noted")
    assert_cancelled(system, handle)
    assert list(handle.graph.work("a").steps) == ["book/inner", "book", "undo"]
    assert (raisers(handle), board.count("paid"), board.count("undone")) == (["pay"], 0, 1)
    assert [each.value["by"] for each in events_of(handle.graph, "cancel_requested")] == ["ann"]


WAITS = {
    "wait": lambda do: do.wait("w"),
    "sleep": lambda do: do.sleep("w", HOUR),
    "receive": lambda do: do.receive(),
    "delay": lambda do: do.step("w", int, "x", retry=Retry(2, delay=HOUR, max_delay=HOUR)),
}


@FORMS
@pytest.mark.parametrize("pending", WAITS)
@pytest.mark.parametrize("is_in_step", [False, True])
def test_what_is_pending_raises_and_clean_up_runs_past_a_budget(
    host, form, board, pending, is_in_step
):
    wait = WAITS[pending]

    async def flow(run, do):
        try:
            await do.step("spend", lambda: run.spend(usd=1))
            await wait(do)
        finally:
            await do.step("release", board.mark, "released", replay="confirm")

    async def body(run, do):
        await (do.step("s", form(flow), run, may_wait=True) if is_in_step else flow(run, do))

    system = host({"a": form(body)})
    handle = system.start("a")
    wait_for(handle.graph, "attempt_suspended")
    handle.graph.set_budget(usd=1)
    handle.cancel()
    assert_cancelled(system, handle)
    assert (len(raisers(handle)), board.count("released")) == (1, 1)
    assert handle.graph.summary().waiting == {}


@pytest.mark.parametrize("ending", ["return", "again"])
def test_a_run_that_swallows_it_ends_as_cancelled_all_the_same(host, ending):
    def agent(run):
        try:
            run.wait("w")
        except Cancelled:
            return run.again() if ending == "again" else "fine"

    system = host({"a": agent})
    drive((handle := system.start("a", id="r")).graph)
    handle.cancel()
    assert_cancelled(system, handle)
    assert handle.graph.id == "r"


def test_it_comes_too_late_for_a_last_step_but_follows_an_again(host, board):
    def agent(run):
        if run.args == "next":
            try:
                run.receive()
            finally:
                run.step("bye", board.mark, "bye")
        run.step("last", lambda: [board.mark(run.args), board.wait("go on")])
        return run.again("next") if run.args == "again" else "done"

    system = host({"a": agent})
    handles = [system.start("a", name) for name in ("return", "again")]
    for name, handle in zip(("return", "again"), handles, strict=True):
        board.wait(name)
        handle.cancel()
    board.mark("go on")
    assert handles[0].result(PATIENCE) == "done"
    assert_cancelled(system, handles[1])
    handles[0].cancel()
    assert (handles[0].state(), board.count("bye")) == ("completed", 1)


def test_children_clean_up_before_their_parent(host):
    def undoing(run, pending):
        try:
            pending()
        except Cancelled:
            run.step("undo", str)
            raise

    plan = [Work("x", "child"), Work("y", "child", after=["x"])]
    system = host(
        {
            "a": lambda run: undoing(run, lambda: run.call("c", plan)),
            "child": lambda run: undoing(run, lambda: run.wait("w")),
        }
    )
    drive((handle := system.start("a")).graph)
    handle.graph.set_budget(usd=0)
    handle.cancel()
    assert_cancelled(system, handle)
    assert [each.work_id for each in events_of(handle.graph, "step_ended")] == ["a/c/x", "a"]
    assert {handle.graph.work(each).state for each in ("a", "a/c/x", "a/c/y")} == {"stopped"}


def test_of_two_waits_one_raises_unless_the_run_would_go_on_waiting(host):
    async def gathering(run):
        await asyncio.gather(run.aio.wait("x"), run.aio.wait("y"))

    def joining(run):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(run.wait, "xy"))

    system = host({"gathering": gathering, "joining": joining})
    for name, count in (("gathering", 1), ("joining", 2)):
        drive((handle := system.start(name)).graph)
        handle.cancel()
        assert_cancelled(system, handle)
        assert len(raisers(handle)) == count


def test_it_is_raised_anew_if_its_wait_then_loses_a_race(host):
    async def agent(run):
        tasks = [asyncio.create_task(run.aio.wait(name)) for name in ("loser", "winner")]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        tasks[0].cancel()
        await run.aio.step("next", str)

    system = host({"a": agent})
    drive(graph := (handle := system.start("a")).graph)
    graph.stop()
    handle.send("winner")
    handle.cancel()
    graph.wake()
    assert_cancelled(system, handle)
    assert raisers(handle) == ["loser", "next"]


def test_a_step_that_undoes_another_failure_is_not_the_one_to_raise(host, board):
    def agent(run):
        try:
            run.step("pay", lambda: [board.mark("paying"), board.wait("go on"), 1 / 0])
        except ZeroDivisionError:
            run.step("undo", board.mark, "undone")
        run.step("next", board.mark, "next")

    system = host({"a": agent})
    handle = system.start("a")
    board.wait("paying")
    handle.cancel()
    board.mark("go on")
    assert_cancelled(system, handle)
    assert (raisers(handle), board.count("undone")) == (["next"], 1)


def test_a_clean_up_that_fails_is_a_failure_and_a_retry_goes_on_with_it(host, board):
    def agent(run):
        try:
            run.wait("w")
        finally:
            run.step("undo", board.blip, "undo")

    system = host({"a": agent})
    drive((handle := system.start("a")).graph)
    handle.graph.set_budget(usd=0)
    handle.cancel()
    with refused("work_failed", "ConnectionError"):
        handle.result(PATIENCE)
    with refused("answer_too_late", "cancelled"):
        handle.send("w")
    handle.graph.retry("a")
    assert_cancelled(system, handle)
    assert (raisers(handle), board.count("undo")) == (["w"], 1)
    handle.graph.redo("a")
    assert drive(handle.graph).deferred["a"].reason == "budget_exhausted"
    handle.graph.set_budget(usd=None)
    assert drive(handle.graph).deferred["a"].reason == "answer_required"


@pytest.mark.parametrize("name", ["step", "wait"])
def test_a_fake_run_is_cancelled_where_it_is_told(name):
    run = Run.fake(answers={"wait": 1}, cancel_at=name)
    with pytest.raises(Cancelled, match=name):
        run.step("step", str), run.wait("wait")
    assert run.step("undo", str, 1) == "1"
