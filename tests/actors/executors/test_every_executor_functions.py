"""Steps that wait, and `@step`, in threads and in tasks, under every executor."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster.forms import as_task, as_thread
from support.hosting import drive, events_of, reasons

from graphfold.actors import Retry, Work, step


@pytest.fixture(params=[as_thread, as_task], ids=["thread", "task"])
def form(request):
    return request.param


def asked(graph):
    return [question.name for question in graph.questions()]


def test_a_step_that_may_wait_runs_from_its_top_and_is_then_skipped_whole(start, form, board):
    async def flow(run, do):
        board.mark("top")
        run.note("once"), run.spend(usd=1)
        await do.step("quote", board.mark, "quote")
        amount = await do.wait("approve", ask=40, type=int)
        await do.sleep("pause", 0.01)
        await do.step("pay", board.blip, "pay")
        return amount

    async def body(run, do):
        options = {"may_wait": True, "retry": Retry(2, delay=0)}
        amount = await do.step("flow", form(flow), run, **options)
        await do.wait("go")
        return amount

    graph = start({"a": form(body)}, Work("a", "a"))
    assert (reasons(drive(graph)), asked(graph)) == ({"a": "answer_required"}, ["flow/approve"])
    graph.send("a", "flow/approve", "much")
    drive(graph)
    assert graph.questions()[0].rejected
    graph.send("a", "flow/approve", 25)
    drive(graph)
    tops = board.count("top")
    graph.send("a", "go")
    drive(graph)
    assert (graph.output("a"), board.count("top")) == (25, tops)
    assert [board.count(name) for name in ("quote", "tried pay", "pay")] == [1, 2, 1]
    assert (len(events_of(graph, "noted")), graph.usage()) == (1, {"usd": 1})


def test_what_is_within_a_step_that_may_wait_is_guarded(start, form, board):
    def version(*names):
        async def flow(run, do):
            for name in names:
                await (do.wait(name) if name == "go" else do.step(name, board.mark, name))

        async def body(run, do):
            await do.step("flow", form(flow), run, may_wait=True)

        return start({"a": form(body)}, Work("a", "a"))

    drive(graph := version("old", "go"))
    graph.send("a", "flow/go")
    for names in (("old", "new", "go"), ("old",)):
        assert reasons(drive(version(*names))) == {"a": "path_changed"}
    assert drive(version("old", "go")).status == "reconciled"
    assert (board.count("old"), board.count("new")) == (1, 0)


def test_a_plain_function_of_an_async_agent_may_wait_beside_a_step(start, board):
    async def agent(run):
        return await asyncio.gather(
            run.aio.step("flow", run.wait, "go", may_wait=True),
            run.aio.step("beside", board.mark, "beside"),
        )

    graph = start({"a": agent}, Work("a", "a"))
    assert (reasons(drive(graph)), board.count("beside")) == ({"a": "answer_required"}, 1)
    graph.send("a", "flow/go", 1)
    drive(graph)
    assert (graph.output("a"), board.count("beside")) == ([1, None], 1)


def test_no_wait_lies_within_a_step_that_may_not_wait(start):
    def agent(run):
        run.step("outer", lambda: run.step("inner", run.wait, "go", may_wait=True))

    drive(graph := start({"a": agent}, Work("a", "a")))
    assert "inside step 'outer'" in graph.work("a").error.message


def test_a_decorated_step_is_found_from_a_pool(start, board):
    @step
    def double(number) -> int:
        board.mark("doubled")
        return 2 * number

    def agent(run):
        with ThreadPoolExecutor(2) as pool:
            doubles = [double(0), *pool.map(double, [1, 2, 3])]
        run.sleep("pause", 0.2)
        return doubles

    drive(graph := start({"a": agent}, Work("a", "a")))
    assert (graph.output("a"), board.count("doubled")) == ([0, 2, 4, 6], 4)
