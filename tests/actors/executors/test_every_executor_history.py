"""A later attempt retraces the run's history, in threads and in tasks, under every executor."""

import asyncio
import queue
import threading
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import pytest
from cluster.board import PATIENCE
from cluster.forms import as_task, as_thread
from support import refused, wait_for
from support.hosting import drive, events_of, reasons

from graphfold.actors import Retry, Work, current_run


@pytest.fixture(params=[as_thread, as_task], ids=["thread", "task"])
def begin(request, start):
    """Runs an agent's body as the work "a". Calling it again is a deploy."""
    return lambda body, **options: start({"a": request.param(body)}, Work("a", "a", **options))


def finished(graph):
    result = drive(graph)
    assert result.status == "reconciled", (result.failures, result.deferred)
    return graph.output("a")


def asked(graph):
    return {question.name: question.ask for question in graph.questions()}


def test_a_failure_that_was_made_up_for_stands_through_a_retry(begin, board):
    async def body(run, do):
        try:
            await do.step("card", board.blip, "card")
        except ConnectionError:
            await do.step("wallet", board.mark, "wallet")
        await do.step("receipt", board.blip, "receipt")

    finished(begin(body, retry=Retry(2, delay=0)))
    assert [board.count(name) for name in ("tried card", "wallet", "receipt")] == [1, 1, 1]


def test_a_step_added_to_a_loop_stops_the_run_until_a_rollback(begin, board):
    def version(is_edited):
        async def body(run, do):
            for turn in range(3):
                if is_edited:
                    await do.step(f"notify-{turn}", board.mark, "notified")
                await do.wait(f"message-{turn}")
            return "done"

        return body

    graph = begin(version(False))
    graph.send("a", "message-0")
    graph.send("a", "message-1")
    drive(graph)
    graph = begin(version(True))
    graph.send("a", "message-2")
    assert reasons(drive(graph)) == {"a": "path_changed"}
    change = events_of(graph, "path_changed")[0].value
    assert (change["wanted"], change["recorded"]) == ("notify-0", "message-0")
    assert (finished(begin(version(False))), board.count("notified")) == ("done", 0)


def test_a_patch_is_false_for_the_past_and_true_from_there_on(begin, board):
    def version(is_edited):
        async def body(run, do):
            passes = []
            for turn in range(4):
                passes.append(is_edited and run.patched("notify"))
                if passes[-1]:
                    await do.step(f"notify-{turn}", board.mark, "notified")
                await do.wait(f"message-{turn}")
            return passes

        return body

    graph = begin(version(False))
    graph.send("a", "message-0")
    drive(graph)
    for turn in (1, 2, 3):
        graph = begin(version(True))
        graph.send("a", f"message-{turn}")
        drive(graph)
    assert (finished(graph), board.count("notified")) == ([False, False, True, True], 2)


def test_a_step_is_tried_again_by_itself_and_the_agent_sees_the_last_outcome(begin, board):
    async def body(run, do):
        board.mark("called")
        await do.step("s", board.blip, "s", retry=Retry(2, delay=0.01))

    graph = begin(body)
    finished(graph)
    ends = [(each.value["tries"], each.value["failed"]) for each in events_of(graph, "step_ended")]
    assert (ends, board.count("called")) == ([(1, True), (2, False)], 1)


def test_the_next_try_of_a_step_keeps_its_finished_inner_steps(begin, board):
    def tool():
        run = current_run()
        return [
            run.step("kept", lambda: (board.mark("kept"), 7)[1]),
            run.step("s", board.blip, "s"),
        ][0]

    async def body(run, do):
        board.mark("called")
        return await do.step("tool", tool, retry=Retry(2, delay=0))

    assert finished(begin(body)) == 7
    assert [board.count(name) for name in ("called", "kept", "tried s")] == [1, 1, 2]


def test_a_confirm_step_that_raises_waits_for_a_person_and_keeps_its_key(begin, board):
    def refund():
        board.mark(f"key {current_run().idempotency_key}")
        board.blip("refund")
        return current_run().idempotency_key

    async def body(run, do):
        return await do.step("refund", refund, replay="confirm", retry=Retry(3, delay=0))

    graph = begin(body, retry=Retry(3, delay=0))
    assert reasons(drive(graph)) == {"a": "replay_confirm_required"}
    assert (graph.work("a").interrupted_steps, board.count("tried refund")) == (["refund"], 1)
    graph.confirm_replay("a")
    assert board.count(f"key {finished(graph)}") == 2


def test_an_answer_that_does_not_fit_is_set_aside(begin):
    async def body(run, do):
        return await do.wait("amount", ask="How much?", type=int)

    graph = begin(body)
    drive(graph)
    graph.send("a", "amount", "forty")
    drive(graph)
    (question,) = graph.questions()
    assert (question.ask, question.schema) == ("How much?", {"type": "integer"})
    assert "int" in question.rejected
    graph.send("a", "amount", 40)
    assert finished(graph) == 40


def test_reports_outside_steps_are_logged_once(begin, board):
    async def body(run, do):
        for turn in range(2):
            run.note(f"attempt {run.attempt}")
            run.emit("same")
            run.spend(usd=1)
            await do.sleep(f"nap-{turn}", 0.01)
        run.emit("same")
        await do.step("s", board.blip, "s")

    graph = begin(body)
    drive(graph)
    graph.retry("a")
    finished(graph)
    assert (len(graph.work("a").notes), graph.usage()) == (2, {"usd": 2})
    assert len(events_of(graph, "emitted")) == 3


def test_the_winner_of_a_race_wins_again_though_its_branch_is_slow(start, board):
    async def agent(run):
        async def late_starter():
            await asyncio.sleep(0.05 * run.attempt)
            return await run.aio.step("quick", str, "quick")

        async def early_starter():
            await run.aio.step("slow", board.wait, "chosen")
            return "slow"

        offers = asyncio.as_completed([early_starter(), late_starter()])
        winner = await next(offers)
        await run.aio.step("choose", board.mark, "chosen")
        loser = await next(offers)
        await run.aio.wait("approve", ask=winner)
        return [winner, loser]

    graph = start({"a": agent}, Work("a", "a"))
    drive(graph)
    graph.send("a", "approve")
    assert finished(graph) == ["quick", "slow"]


def test_the_winner_among_threads_wins_again(start, board):
    def agent(run):
        with ThreadPoolExecutor(2) as pool:
            slow = pool.submit(run.step, "slow", board.wait, "chosen")
            quick = pool.submit(run.step, "quick", str)
            done = wait([slow, quick], return_when=FIRST_COMPLETED).done
            run.step("choose", board.mark, "chosen")
        run.wait("approve")
        return done == {quick}

    graph = start({"a": agent}, Work("a", "a"))
    drive(graph)
    graph.send("a", "approve")
    assert finished(graph) is True


@pytest.mark.parametrize("function", ["async", "plain"])
def test_a_step_that_was_given_up_never_returns(start, board, function):
    async def hang():
        board.mark("primary")
        await asyncio.sleep(PATIENCE)

    def return_late():
        board.mark("primary")
        board.wait("fallback")
        return 400

    async def agent(run):
        try:
            primary = run.aio.step("primary", hang if function == "async" else return_late)
            amount = await asyncio.wait_for(primary, 0.5)
        except TimeoutError:
            amount = await run.aio.step("fallback", lambda: (board.mark("fallback"), 40)[1])
        await run.aio.wait("approve", ask=amount)
        return amount

    graph = start({"a": agent}, Work("a", "a"))
    drive(graph)
    graph.send("a", "approve")
    assert (finished(graph), board.count("fallback")) == (40, 1)
    assert board.count("primary") <= 1
    assert [event.value["name"] for event in events_of(graph, "gave_up")] == ["primary"]


def test_the_loser_of_two_waits_leaves_the_inbox_and_takes_no_answer(start):
    async def agent(run):
        waits = {asyncio.create_task(run.aio.wait(name)): name for name in ("approve", "cancel")}
        done, losers = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for task in losers:
            task.cancel()
        await run.aio.wait("next")
        return [waits[task] for task in done]

    graph = start({"a": agent}, Work("a", "a"))
    drive(graph)
    graph.send("a", "cancel")
    drive(graph)
    assert list(asked(graph)) == ["next"]
    with refused("answer_too_late", "given up"):
        graph.send("a", "approve")
    graph.send("a", "next")
    assert finished(graph) == ["cancel"]


def test_a_wait_and_a_sleep_end_while_a_step_beside_them_runs(start, board):
    async def agent(run):
        async def follow_up():
            answer = await run.aio.wait("ok")
            await run.aio.sleep("nap", 0.01)
            await run.aio.step("after", board.mark, "after")
            return answer

        board.mark("called")
        return (await asyncio.gather(follow_up(), run.aio.step("long", board.wait, "after")))[0]

    graph = start({"a": agent}, Work("a", "a"))
    wait_for(graph, "wait_opened")
    graph.send("a", "ok", 7)
    assert (finished(graph), board.count("called")) == (7, 1)


@pytest.mark.parametrize("between", ["tasks", "threads"])
def test_a_queue_that_waits_for_an_answer_does_not_keep_the_run_running(start, between):
    async def in_tasks(run):
        answers = asyncio.Queue()

        async def produce():
            answers.put_nowait(await run.aio.wait("ok"))

        producer = asyncio.create_task(produce())
        return [await answers.get(), await producer][0]

    def in_threads(run):
        answers = queue.Queue()

        def produce():
            try:  # noqa: SIM105
                answers.put(run.wait("ok"))
            except BaseException:
                pass

        threading.Thread(target=produce, daemon=True).start()
        return answers.get()

    graph = start({"a": in_tasks if between == "tasks" else in_threads}, Work("a", "a"))
    assert reasons(drive(graph)) == {"a": "answer_required"}
    graph.send("a", "ok", 7)
    assert finished(graph) == 7
