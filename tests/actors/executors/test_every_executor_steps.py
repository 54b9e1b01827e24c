"""Steps, waits, sleeps, calls and spending, in threads and in tasks, under every executor."""

import asyncio
import dataclasses
import datetime
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster.board import PATIENCE
from cluster.forms import as_task, as_thread
from support import wait_for
from support.hosting import drive, events_of, reasons

from graphfold.actors import Fatal, Retry, RetryAfter, Skip, StepFailed, Work, current_run
from graphfold.eventlog import GraphError


@pytest.fixture(params=[as_thread, as_task], ids=["thread", "task"])
def begin(request, start):
    """Runs an agent's body as the work "a". Calling it again is a restart."""

    def begin_(body, others=None, **options):
        return start({"a": request.param(body), **(others or {})}, Work("a", "a", **options))

    return begin_


def asked(graph):
    return {question.name: question.ask for question in graph.questions()}


def finished(graph):
    result = drive(graph)
    assert result.status == "reconciled", (result.failures, result.deferred)
    return graph.output("a")


def test_a_wait_ends_the_attempt_and_steps_come_back_after_a_restart(begin, board):
    @dataclasses.dataclass
    class Quote:
        price: int
        day: datetime.date

    def quote(price):
        board.mark("quoted")
        current_run().spend(usd=0.5, tokens=10)
        return Quote(price, datetime.date(2026, 1, 2))

    async def body(run, do):
        board.mark("called")
        offer = await do.step("quote", quote, 40, type=Quote)
        pair = await do.step("pair", lambda: (1, run.current_step))
        price = await do.wait("approve", ask=offer, type=float)
        return [offer.day.year, pair == [1, "pair"], repr(price), "pair" in run.steps]

    graph = begin(body, replay="confirm")
    assert reasons(drive(graph)) == {"a": "answer_required"}
    assert asked(graph) == {"approve": {"price": 40, "day": "2026-01-02"}}
    graph = begin(body, replay="confirm")
    graph.send("a", "approve", 35)
    assert finished(graph) == [2026, True, "35.0", True]
    assert (board.count("called"), board.count("quoted")) == (2, 1)
    assert list(graph.work("a").steps) == ["quote", "pair"]
    assert graph.usage() == {"usd": 0.5, "tokens": 10}


def test_an_early_answer_a_deadline_and_a_sleep(begin, board):
    async def body(run, do):
        await do.step("hold", board.wait, "sent")
        early = await do.wait("early")
        await do.sleep("nap", 0.02)
        try:
            await do.wait("late", timeout=0.02)
        except TimeoutError:
            return early

    graph = begin(body)
    graph.send("a", "early", "here")
    board.mark("sent")
    wait_for(graph, "completed")
    assert graph.output("a") == "here"


def test_a_caught_failure_comes_back_after_a_wait_and_only_a_redo_runs_it_again(begin, board):
    def flaky():
        board.mark("tried")
        if board.count("tried") == 1:
            raise KeyError("gone")
        return "found"

    async def body(run, do):
        await do.step("kept", board.mark, "kept")
        try:
            return await do.step("flaky", flaky)
        except StepFailed as error:
            board.mark(f"caught, with {type(error.__cause__).__name__} as its cause")
            await do.wait("go")
            raise

    graph = begin(body)
    drive(graph)
    graph.send("a", "go")
    failure = drive(graph).failures["a"]
    assert failure.startswith("KeyError: 'gone' (The failure of 'flaky' stands")
    assert "redo" in failure and "in flaky" in failure.traceback
    for cause in ("KeyError", "NoneType"):
        assert board.count(f"caught, with {cause} as its cause") == 1
    graph.retry("a")
    assert (drive(graph).failures["a"], board.count("tried")) == (failure, 1)
    graph.redo("a", from_step="flaky")
    assert finished(graph) == "found"
    assert (board.count("tried"), board.count("kept")) == (2, 1)


@pytest.mark.parametrize(
    ("outcome", "calls", "error"),
    [
        (lambda: Fatal("no account"), 1, "Fatal: no account"),
        (lambda: RetryAfter(0.01), 2, "RetryAfter: try again in 0.01 s"),
        (lambda: {"ids": {1}}, 1, "the result of step 's' is not JSON"),
    ],
    ids=["fatal", "retry_after", "unstorable"],
)
def test_a_steps_error_steers_the_retry(begin, board, outcome, calls, error):
    def function():
        board.mark("called")
        if isinstance(value := outcome(), Exception):
            raise value
        return value

    async def body(run, do):
        await do.step("s", function)

    graph = begin(body, retry=Retry(2, delay=3600, max_delay=3600))
    assert error in drive(graph).failures["a"]
    assert board.count("called") == calls


def test_code_may_lose_and_reorder_steps_between_attempts(begin, board):
    def version(tag, *names):
        async def body(run, do):
            results = {name: await do.step(name, str.__add__, name, tag) for name in names}
            await do.wait("go")
            return results

        return body

    drive(begin(version("-old", "first", "lost", "last")))
    graph = begin(version("-new", "last", "first"))
    graph.send("a", "go")
    assert finished(graph) == {"last": "last-old", "first": "first-old"}


def test_an_agent_that_swallows_its_wait_still_waits_and_does_nothing_more(begin, board):
    async def body(run, do):
        for call in (
            lambda: do.wait("approve"),
            lambda: do.step("refund", board.mark, "refunded"),
            lambda: do.wait("receipt"),
        ):
            try:  # noqa: SIM105
                await call()
            except BaseException:
                pass
        return "done"

    graph = begin(body)
    assert reasons(drive(graph)) == {"a": "answer_required"}
    assert (list(asked(graph)), board.count("refunded")) == (["approve"], 0)
    graph.send("a", "approve")
    graph.send("a", "receipt")
    assert (finished(graph), board.count("refunded")) == ("done", 1)


@pytest.mark.parametrize("how", ["gather", "task group", "threads"])
def test_parallel_waits_are_all_opened_and_steps_in_flight_finish_first(start, board, how):
    def slow():
        board.mark("began")
        board.wait("asked")
        return "slow"

    async def ask(run, name):
        await asyncio.to_thread(board.wait, "began")
        return await run.aio.wait(name)

    async def in_tasks(run):
        calls = [run.aio.step("slow", slow), ask(run, "x"), ask(run, "y")]
        try:
            if how == "gather":
                return await asyncio.gather(*calls)
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(call) for call in calls]
            return [task.result() for task in tasks]
        finally:
            board.mark(f"unwound, finished: {'slow' in run.steps}")

    def in_threads(run):
        with ThreadPoolExecutor(3) as pool:
            results = [pool.submit(run.step, "slow", slow)]
            board.wait("began")
            results += [pool.submit(run.wait, name) for name in "xy"]
            results[1].exception()
            board.mark(f"unwound, finished: {'slow' in run.steps}")
            return [result.result() for result in results]

    graph = start({"a": in_threads if how == "threads" else in_tasks}, Work("a", "a"))
    wait_for(graph, "wait_opened", after=wait_for(graph, "wait_opened").position)
    board.mark("asked")
    assert reasons(drive(graph)) == {"a": "answer_required"}
    assert [board.count(f"unwound, finished: {each}") for each in (True, False)] == [1, 0]
    graph.send("a", "y", 2)
    drive(graph)
    assert list(asked(graph)) == ["x"]
    graph.send("a", "x", 1)
    assert (finished(graph), board.count("began")) == (["slow", 1, 2], 1)


def test_a_failed_attempt_ends_only_after_its_other_steps_so_none_runs_twice(start, board):
    def slow():
        board.mark("began")
        board.wait("failed")

    def agent(run):
        if run.attempt > 1:
            return run.step("slow", slow)
        threading.Thread(target=run.step, args=["slow", slow]).start()
        board.wait("began")
        threading.Timer(0.05, board.mark, ["failed"]).start()
        raise ConnectionError

    finished(start({"a": agent}, Work("a", "a", retry=Retry(2, delay=0))))
    assert board.count("began") == 1


def test_a_confirm_step_that_is_cut_short_waits_for_a_person(begin, board):
    def pay():
        board.mark("paying")
        current_run().cancelled.wait(PATIENCE)
        return "cut short"

    async def body(run, do):
        return await do.step("pay", pay, replay="confirm")

    graph = begin(body)
    board.wait("paying")
    graph = begin(body)
    assert reasons(drive(graph)) == {"a": "replay_confirm_required"}
    graph.resolve("a", output="paid", step="pay")
    assert (finished(graph), board.count("paying")) == ("paid", 1)


def test_a_budget_set_in_mid_run_holds_the_next_step_until_it_is_raised(begin, board):
    def spend(turn):
        board.mark("spent")
        board.wait("budget set")
        current_run().spend(usd=1)

    async def body(run, do):
        for turn in range(4):
            await do.step(f"turn-{turn}", spend, turn)

    graph = begin(body)
    board.wait("spent")
    graph.set_budget(usd=2)
    board.mark("budget set")
    assert reasons(drive(graph)) == {"a": "budget_exhausted"}
    assert (graph.usage(), board.count("spent")) == ({"usd": 2}, 2)
    graph.set_budget(usd=None)
    finished(graph)
    assert (graph.usage(), board.count("spent")) == ({"usd": 4}, 4)


def test_a_step_whose_inner_step_meets_the_budget_is_not_recorded(begin):
    def outer(run):
        run.step("inner-1", lambda: run.spend(usd=1))
        try:
            return run.step("inner-2", str, "whole")
        except BaseException:
            return "partial"

    async def body(run, do):
        await do.wait("budget set")
        return await do.step("outer", outer, run)

    graph = begin(body)
    graph.set_budget(usd=1)
    graph.send("a", "budget set")
    assert reasons(drive(graph)) == {"a": "budget_exhausted"}
    graph.set_budget(usd=5)
    assert (finished(graph), graph.usage()) == ("whole", {"usd": 1})


def test_calls_give_outputs_leave_skips_out_and_raise_for_a_failure(begin):
    def child(run):
        if run.args == "skip":
            raise Skip("not needed")
        return 10 // run.args + (run.input("x", int) if run.inputs else 0)

    async def body(run, do):
        one = await do.call("one", Work("x", "child", args=5))
        plan = [Work("x", "child", args=2), Work("y", "child", args=1, after=["x"])]
        many = await do.call("many", [*plan, Work("z", "child", args="skip")])
        try:
            await do.call("bad", Work("x", "child", args=0))
        except GraphError as error:
            return [one, many, error.reason, "ZeroDivisionError" in str(error)]

    graph = begin(body, {"child": child})
    drive(graph)
    assert graph.output("a") == [2, {"x": 5, "y": 15}, "child_failed", True]
    assert graph.work("a/many/z").state == "skipped"
    assert [event.value for event in events_of(graph, "skipped")] == ["not needed"]


def test_bad_use_gets_a_clear_error_and_loses_nothing(begin):
    async def refusal(pending):
        try:
            await pending
        except GraphError as error:
            cause = error.__cause__ if isinstance(error, StepFailed) else error
            return cause.reason

    async def body(run, do):
        await do.step("text", str, "kept")
        return [
            await refusal(do.step("text", str)),
            await refusal(do.wait("text")),
            await refusal(do.step("outer", run.wait, "inner")),
            await refusal(do.step("number", str, "50", type=int)),
            await refusal(do.step("", str)),
            await refusal(do.step("called", str(1))),
            await refusal(do.step("policy", str, replay="never")),
            await refusal(do.sleep("nap", -1)),
            await refusal(do.wait("odd", ask={1})),
            await refusal(do.call("child", Work("x", "nobody"))),
        ]

    graph = begin(body)
    assert finished(graph) == [
        "duplicate_step",
        "duplicate_step",
        "wait_inside_step",
        "wrong_type",
        "invalid_id",
        "invalid_argument",
        "invalid_argument",
        "invalid_argument",
        "not_json",
        "unknown_agent",
    ]
    assert list(graph.work("a").steps) == ["text"]


def test_a_name_that_edited_code_uses_for_something_else_is_refused(begin):
    async def before(run, do):
        await do.step("approve", str, "yes")
        await do.wait("go")

    async def after(run, do):
        return await do.wait("approve")

    drive(begin(before))
    graph = begin(after)
    graph.send("a", "go")
    assert "has a step named 'approve' in the log" in drive(graph).failures["a"]
