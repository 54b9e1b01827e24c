"""What must hold of a durable agent, whichever library it is written for."""

import asyncio
import signal
import threading

import pytest
from support import PATIENCE
from support.agent_libraries import OpenAiAgents, PydanticAi, answer_all, note
from support.chat_server import tool_results, turn_of
from support.hosting import drive, events_of, reasons

from graphfold.actors import Retry, Work, current_run


@pytest.fixture(params=[PydanticAi(), OpenAiAgents()], ids=lambda each: type(each).__name__)
def library(request, chat):
    return request.param


TOOLS = """
        from pathlib import Path

        def look_up(turn: int) -> str:
            if turn == int(sys.argv[2]):
                os.kill(os.getpid(), signal.SIGKILL)
            return f"page {turn}"

        def refund(amount: int) -> str:
            with open("refunds", "a") as file:
                print(amount, file=file)
            return "refunded"
"""
HOST = """
        with System(LOG, {"support": support}) as system:
            graph = system.graph("tickets")
            graph.schedule_update([Work("ticket", "support", "I want my money back")])
            graph.reconcile_and_wait()
            for question in graph.questions():
                assert not Path("refunds").exists()
                print("asked", question.ask["tool"], question.ask["arguments"])
                graph.send("ticket", question.name, True, by="reviewer")
                graph.reconcile_and_wait()
            print(graph.output("ticket"), graph.usage()["tokens"])
"""


def test_20_turns_killed_twice_make_20_calls_and_one_refund(library, chat, start_host, tmp_path):
    turns = [[("look_up", {"turn": turn})] for turn in range(19)]
    turns[10] = [("refund", {"amount": 50})]
    chat.play(*turns, "Refunded.")
    source = TOOLS + library.SOURCE.rstrip() + HOST

    host = start_host(source, 6)
    assert host.wait() == -signal.SIGKILL, host.stderr
    host = start_host(source, 15)
    assert host.line() == "asked refund {'amount': 50}"
    assert host.wait() == -signal.SIGKILL, host.stderr
    assert start_host(source, -1).output() == "Refunded. 240\n"

    assert [turn_of(request) for request in chat.requests] == list(range(20))
    assert (tmp_path / "refunds").read_text() == "50\n"
    pages = [f"page {turn}" for turn in range(19)]
    assert tool_results(chat.requests[-1]) == [*pages[:10], "refunded", *pages[11:]]


def test_parallel_tool_calls_run_together_and_keep_their_own_results(library, chat, start):
    together, calls = threading.Barrier(3, timeout=PATIENCE), []

    def double(number: int) -> int:
        together.wait()
        calls.append(number)
        return 2 * number

    chat.play([("double", {"number": n}) for n in (1, 2, 3)], [("note", {})], "done")
    agent = library.agent(double, gated=[note])
    graph = start(lambda run: library.ask(agent, "go"))
    answer_all(graph, True)
    assert graph.output("w") == "done"
    assert sorted(calls) == [1, 2, 3]
    assert tool_results(chat.requests[-1]) == ["2", "4", "6", "noted"]
    assert graph.usage() == {"tokens": 36, "input_tokens": 30, "output_tokens": 6}


def test_a_tool_in_flight_beside_one_that_waits_is_not_repeated(library, chat, start):
    calls = []

    async def slow() -> str:
        calls.append("slow")
        await asyncio.sleep(0.3)
        return "slow"

    chat.play([("slow", {}), ("note", {})], "done")
    agent = library.agent(slow, gated=[note])
    graph = start(lambda run: library.ask(agent, "go"))
    answer_all(graph, True)
    assert (graph.output("w"), calls) == ("done", ["slow"])


@pytest.mark.parametrize("how", ["ask", "stream"])
@pytest.mark.parametrize(
    ("answer", "told"),
    [
        (False, "This tool call was not approved."),
        (1, "This tool call was not approved."),
        ("too much", "This tool call was not approved: too much"),
    ],
    ids=["false", "one", "text"],
)
def test_only_true_approves_and_only_that_call(library, chat, start, how, answer, told):
    paid = []

    def pay(amount: int) -> str:
        paid.append(amount)
        return "paid"

    chat.play([("pay", {"amount": 5}), ("pay", {"amount": 500})], "done")
    agent = library.agent(gated=[pay])
    graph = start(lambda run: getattr(library, how)(agent, "go"))
    assert len(graph.questions()) == 2
    for question in graph.questions():
        graph.send("w", question.name, question.ask["arguments"] == {"amount": 5} or answer)
        drive(graph)
    assert (graph.output("w"), paid, len(chat.requests)) == ("done", [5], 2)
    assert tool_results(chat.requests[-1]) == ["paid", told]


def test_streamed_text_is_emitted_once_and_a_replay_reads_the_same(library, chat, start):
    chat.play("one\ntwo\nthree")
    agent, read = library.agent(), []

    async def function(run):
        read.append(await library.stream(agent, "go"))
        await run.aio.wait("again")

    graph = start(function)
    answer_all(graph, True)
    assert read == ["one\ntwo\nthree"] * 2
    assert "".join(event.value for event in events_of(graph, "partial")) == "one\ntwo\nthree"
    assert (len(chat.requests), graph.usage()["tokens"]) == (1, 12)


def test_runs_that_start_in_another_order_get_their_own_replies(library, chat, start):
    chat.reply = lambda request: request["messages"][-1]["content"].upper()
    agent, orders = library.agent(), [["b", "a"], ["a", "b"]]

    async def function(run):
        prompts = orders.pop()
        replies = await asyncio.gather(*(library.ask(agent, prompt) for prompt in prompts))
        await run.aio.wait("again")
        return dict(zip(prompts, replies, strict=True))

    graph = start(function)
    answer_all(graph, True)
    assert (graph.output("w"), len(chat.requests)) == ({"a": "A", "b": "B"}, 2)


def test_the_same_prompt_again_is_another_call(library, chat, start):
    chat.reply = lambda request: str(len(chat.requests))
    agent = library.agent()

    async def function(run):
        first = await run.aio.step("first", library.ask, agent, "go")
        await run.aio.wait("again")
        return [first, await library.ask(agent, "go"), await library.ask(agent, "go")]

    graph = start(function)
    answer_all(graph, True)
    assert graph.output("w") == ["1", "2", "3"]


def test_a_sub_agent_is_durable_and_may_wait(library, chat, start):
    def pay() -> str:
        return current_run().current_step

    scripts = {
        "outer": [[("delegate", {"input": "inner"})], "done"],
        "inner": [[("pay", {})], "paid"],
    }
    chat.reply = lambda request: scripts[request["messages"][0]["content"]][turn_of(request)]
    agent = library.agent(helper=library.agent(gated=[pay], name="cashier"))
    graph = start(lambda run: library.ask(agent, "outer"))
    answer_all(graph, True)
    assert (graph.output("w"), len(chat.requests), graph.usage()["tokens"]) == ("done", 4, 48)
    assert tool_results(chat.requests[2])[0] in graph.work("w").steps
    assert tool_results(chat.requests[3]) == ["paid"]


def test_an_agent_inside_a_tools_step_has_steps_of_its_own(library, chat, open_system):
    inner = library.agent(note, name="clerk")

    async def consult() -> str:
        return await library.ask(inner, "inner")

    scripts = {"outer": [[("consult", {})], "done"], "inner": [[("note", {})], "advice"]}
    chat.reply = lambda request: scripts[request["messages"][0]["content"]][turn_of(request)]
    agent = library.agent(consult)
    graph = open_system({"agent": lambda run: library.ask(agent, "outer")}).graph("g")
    graph.set_budget(tokens=20)
    assert reasons(drive(graph, Work("w", "agent"))) == {"w": "budget_exhausted"}
    graph.set_budget(tokens=None)
    drive(graph)
    assert (graph.output("w"), len(chat.requests), graph.usage()["tokens"]) == ("done", 4, 48)
    assert tool_results(chat.requests[-1]) == ["advice"]


@pytest.mark.parametrize("how", ["ask", "stream"])
def test_a_retry_repeats_only_the_call_that_failed(library, chat, start, how):
    replies = [[("note", {})], 500, "done"]
    chat.reply = lambda request: replies.pop(0)
    agent = library.agent(note)
    graph = start(lambda run: getattr(library, how)(agent, "go"), retry=Retry(2, delay=0))
    assert (graph.output("w"), graph.work("w").attempts) == ("done", 2)
    assert [turn_of(request) for request in chat.requests] == [0, 1, 1]


@pytest.mark.parametrize("how", ["ask", "stream"])
def test_a_budget_halts_the_loop_until_it_is_raised(library, chat, open_system, how):
    chat.play(*[[("note", {})]] * 4, "done")
    agent = library.agent(note)
    graph = open_system({"agent": lambda run: getattr(library, how)(agent, "go")}).graph("g")
    graph.set_budget(tokens=20)
    assert reasons(drive(graph, Work("w", "agent"))) == {"w": "budget_exhausted"}
    assert len(chat.requests) == 2
    graph.set_budget(tokens=None)
    drive(graph)
    assert (graph.output("w"), len(chat.requests)) == ("done", 5)


def test_outside_a_run_the_agent_just_runs(library, chat):
    chat.play([("note", {})], "done")
    agent = library.agent(note)

    async def both():
        return await library.ask(agent, "go"), await library.stream(agent, "go")

    assert asyncio.run(both()) == ("done", "done")
    assert [bool(request.get("stream")) for request in chat.requests] == [False] * 2 + [True] * 2
