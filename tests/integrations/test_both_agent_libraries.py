"""What must hold of a durable agent, whichever library it is written for."""

import asyncio
import signal
import threading

import agents
import openai
import pydantic_ai
import pytest
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from support import PATIENCE
from support.chat_server import tool_results, turn_of
from support.hosting import drive, events_of, reasons

from graphfold.actors import Retry, Work, current_run
from graphfold.integrations.openai_agents import durable
from graphfold.integrations.pydantic_ai import GraphfoldDurability


class PydanticAi:
    SOURCE = """
        from pydantic_ai import Agent, Tool
        from graphfold.integrations.pydantic_ai import GraphfoldDurability

        agent = Agent(
            "openai-chat:mock",
            name="support",
            tools=[look_up, Tool(refund, requires_approval=True)],
            capabilities=[GraphfoldDurability()],
        )
        support = lambda run: agent.run_sync(run.instruction).output
    """

    def agent(self, *tools, gated=(), helper=None, name="support"):
        async def delegate(input: str) -> str:
            return await self.ask(helper, input)

        tools = [*tools, *(pydantic_ai.Tool(tool, requires_approval=True) for tool in gated)]
        tools += [pydantic_ai.Tool(delegate, durable=False)] if helper else []
        provider = OpenAIProvider(openai_client=openai.AsyncOpenAI(max_retries=0))
        model = OpenAIChatModel("mock", provider=provider)
        return pydantic_ai.Agent(
            model, name=name, tools=tools, capabilities=[GraphfoldDurability()]
        )

    async def ask(self, agent, prompt):
        return (await agent.run(prompt)).output

    async def stream(self, agent, prompt):
        async with agent.run_stream(prompt) as result:
            return "".join([text async for text in result.stream_text(delta=True)])


class OpenAiAgents:
    SOURCE = """
        from agents import Agent, Runner, function_tool, set_default_openai_api
        from graphfold.integrations.openai_agents import durable

        set_default_openai_api("chat_completions")
        tools = [function_tool(look_up), function_tool(refund, needs_approval=True)]
        agent = durable(Agent("support", model="mock", tools=tools))
        support = lambda run: Runner.run_sync(agent, run.instruction, max_turns=20).final_output
    """

    def agent(self, *tools, gated=(), helper=None, name="support"):
        tools = [agents.function_tool(f, needs_approval=f in gated) for f in (*tools, *gated)]
        tools += [helper.as_tool("delegate", "Helps.")] if helper else []
        model = agents.OpenAIChatCompletionsModel("mock", openai.AsyncOpenAI(max_retries=0))
        return durable(agents.Agent(name, model=model, tools=tools))

    async def ask(self, agent, prompt):
        return (await agents.Runner.run(agent, prompt)).final_output

    async def stream(self, agent, prompt):
        result = agents.Runner.run_streamed(agent, prompt)
        data = [getattr(event, "data", event) async for event in result.stream_events()]
        return "".join(each.delta for each in data if each.type == "response.output_text.delta")


@pytest.fixture(params=[PydanticAi(), OpenAiAgents()], ids=lambda each: type(each).__name__)
def library(request, chat):
    return request.param


@pytest.fixture
def start(open_system):
    """Drives one item of an agent function until it ends or waits."""

    def start_(function, **options):
        graph = open_system({"agent": function}).graph("g")
        drive(graph, Work("w", "agent", **options))
        return graph

    return start_


def answer_all(graph, value):
    questions = graph.questions()
    assert questions, graph.work("w")
    for question in questions:
        graph.send("w", question.name, value)
    return drive(graph)


def note() -> str:
    return "noted"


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
    assert [event.value for event in events_of(graph, "partial")] == ["one\n", "two\n", "three"]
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
