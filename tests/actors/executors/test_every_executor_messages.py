"""`receive` and `again`, in threads and in tasks, under every executor."""

import asyncio
import contextlib
from dataclasses import dataclass
from datetime import date

import pytest
from cluster.board import PATIENCE
from cluster.forms import as_task, as_thread
from support import refused
from support.hosting import drive, events_of, reasons

from graphfold.actors import Run, Suspended, Work
from graphfold.projections import verify

FORMS = pytest.mark.parametrize("form", [as_thread, as_task], ids=["thread", "task"])


@FORMS
def test_messages_come_once_in_order_from_the_mailbox_and_from_topics(host, form):
    async def body(run, do):
        own = [await do.receive(), await do.receive(type=int)]
        paid = await do.receive("paid", type=date, timeout=0)
        with contextlib.suppress(TimeoutError):
            own.append(await do.receive(timeout=0.01))
        return [own, paid.year]

    system = host({"a": form(body)})
    system.post("paid", date(2030, 1, 1))
    handle = system.start("a")
    assert (reasons(drive(handle.graph)), handle.questions()) == ({"a": "message_awaited"}, [])
    for message in ("one", "not a number", 2):
        handle.post(message)
    assert handle.result(PATIENCE) == [["one", 2], 2030]
    assert len(events_of(handle.graph, "answer_set_aside")) == 1
    verify(system.log)


@FORMS
def test_again_starts_afresh_with_the_messages_that_are_left(host, form, board):
    async def body(run, do):
        try:
            if (message := await do.receive()) == "bye":
                return run.args
            run.again([*run.args, message])
        finally:
            await do.step("turn", board.mark, "turn")

    system = host({"a": form(body)})
    handle = system.start("a", [], id="chat")
    for message in ("a", "b", "bye"):
        handle.post(message)
    assert (handle.result(PATIENCE), board.count("turn")) == (["a", "b"], 3)
    assert handle.graph.id == "chat~3"
    verify(system.log)


@pytest.mark.parametrize("ending", ["cancel", "leave", "step", "given-up step"])
def test_a_message_that_the_agent_was_never_handed_goes_back(host, board, ending):
    async def racing(run):
        async def until_posted():
            await asyncio.to_thread(board.wait, "posted")

        step = asyncio.create_task(run.aio.step("first", until_posted))
        receive = asyncio.create_task(run.aio.receive("t"))
        await asyncio.wait([step, receive], return_when=asyncio.FIRST_COMPLETED)
        if ending == "cancel":
            receive.cancel()

    async def agent(run):
        if run.args:
            return [await run.aio.receive("t", timeout=PATIENCE / 10) for _ in "ab"]
        if ending == "given-up step":
            flow = asyncio.create_task(run.aio.step("flow", run.aio.receive, "t", may_wait=True))
            await run.aio.wait("enough")
            flow.cancel()
        else:
            await (
                run.aio.step("s", racing, run, may_wait=True) if ending == "step" else racing(run)
            )
        if "step" in ending:
            await run.aio.wait("go")
        return run.again(True)

    system = host({"a": agent})
    handle = system.start("a")
    board.mark("posted")
    handle.send("enough")
    drive(handle.graph)
    for message in "ab":
        system.post("t", message)
    if "step" in ending:
        handle.send("go")
    assert handle.result(PATIENCE) == ["a", "b"]
    verify(system.log)


@pytest.mark.parametrize("is_in_step", [False, True])
def test_a_message_that_came_just_after_the_winner_goes_back(host, is_in_step):
    async def racing(run):
        tasks = [asyncio.create_task(each) for each in (run.aio.wait("w"), run.aio.receive("t"))]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)

    async def agent(run):
        await (run.aio.step("s", racing, run, may_wait=True) if is_in_step else racing(run))
        return is_in_step and await run.aio.receive("t", timeout=PATIENCE / 10)

    system = host({"a": agent, "other": lambda run: run.receive("t", timeout=PATIENCE / 10)})
    drive(graph := system.start("a").graph)
    graph.stop()
    graph.send("a", "s/w" if is_in_step else "w")
    system.post("t", "kept")
    graph.wake()
    drive(graph)
    assert (graph.output("a") or system.start("other").result(PATIENCE)) == "kept"
    verify(system.log)


def test_again_counts_as_a_return_for_the_guard(host):
    handle = host({"a": lambda run: [run.step("s", str), run.receive()]}).start("a", id="r")
    drive(handle.graph)
    handle = host({"a": lambda run: run.again()}).handle("r")
    handle.post("hello")
    assert reasons(drive(handle.graph)) == {"a": "path_changed"}


def test_again_is_refused_in_a_step_and_in_work_that_was_not_started(host):
    system = host({"a": lambda run: run.step("s", run.again), "b": lambda run: run.again()})
    with refused("work_failed", "inside step 's'"):
        system.start("a").result(PATIENCE)
    drive(graph := system.graph("g"), Work("w", "b"))
    assert "system.start" in graph.work("w").error.message


def test_a_fake_run_receives_what_it_was_given_and_shows_its_again():
    @dataclass
    class Note:
        text: str

    run = Run.fake(messages={None: [{"text": "a"}], "paid": [1]})
    assert (run.receive(type=Note), asyncio.run(run.aio.receive("paid"))) == (Note("a"), 1)
    with refused("answer_required", "messages"):
        run.receive()
    with pytest.raises(Suspended) as caught:
        run.again(Run.fake(messages=["b"]).receive())
    assert caught.value.args == ("b",)
