"""A finished `agent.run` of pydantic-ai is one step, which a replay skips."""

import threading
from dataclasses import dataclass

import pydantic_ai
import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, ModelResponse, TextPart, Tool
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.models.function import FunctionModel
from support.agent_libraries import answer_all, note
from support.guide_tables import replayed
from support.hosting import events_of

from graphfold.actors import current_run
from graphfold.integrations.pydantic_ai import GraphfoldDurability, whole_runs


@dataclass(frozen=True)
class Customer:
    name: str
    orders: object = ()


class Count(BaseModel):
    count: int


def make_agent(*capabilities, model="openai-chat:mock", **options):
    return Agent(model, name="a", capabilities=[*capabilities, GraphfoldDurability()], **options)


def echo(messages, info):
    return ModelResponse([TextPart(f"re: {messages[-1].parts[-1].content}")])


@pytest.mark.parametrize("window", [100, 3])
def test_each_turn_runs_once_and_the_history_comes_back_equal(start, window):
    began, histories = [], []
    keep = ProcessHistory(lambda messages: messages[-window:])
    agent = make_agent(keep, model=FunctionModel(echo), instructions=lambda: began.append(1) or "")

    async def function(run):
        result = None
        for turn in range(6):
            await run.aio.wait(f"turn-{turn}")
            history = result and result.all_messages()
            result = await agent.run("yes", message_history=history, deps=Customer("ann"))
        histories.append((result.all_messages(), result.new_messages(), result.usage))
        await run.aio.wait("end")

    graph = start(function)
    for _ in range(7):
        answer_all(graph, None)
    assert (graph.work("w").state, len(began), histories[0]) == ("completed", 6, histories[1])
    assert (len(histories[0][0]), len(histories[0][1])) == (min(12, window + 1), 2)
    stored = [event.value["result"] for event in events_of(graph, "step_ended")]
    replies = [each["result"].count("re: yes") for each in stored if each and "rest" in each]
    assert replies[-1] == replies[2] <= min(window, 3) and (window == 3 or replies == [1] * 6)


@pytest.mark.parametrize("piece", [100, whole_runs._PIECE_CHARS])
def test_a_result_comes_back_whole_even_in_pieces(start, chat, monkeypatch, piece):
    monkeypatch.setattr(whole_runs, "_PIECE_CHARS", piece)
    chat.play([("note", {})], [("final_result", {"count": 7})])
    agent = make_agent(output_type=Count, tools=[Tool(note, requires_approval=True)])

    async def function():
        result = await agent.run("go", metadata={"customer": Customer("ann")})
        messages = result.all_messages(output_tool_return_content="thanks")
        return result.output, result.metadata, result.run_id, result.conversation_id, messages

    (output, metadata, *_), asked, _ = replayed(start, function)
    assert (output, metadata, asked) == (Count(count=7), {"customer": Customer("ann")}, ["note"])


@pytest.mark.parametrize("through", ["deps", "usage", "capture"])
def test_a_run_that_the_caller_sees_into_is_retraced(start, chat, through):
    def add(ctx: pydantic_ai.RunContext) -> None:
        if ctx.deps:
            ctx.deps.orders.append("A7")

    chat.play([("add", {})], "done")
    agent = make_agent(tools=[add])

    async def function():
        if through == "capture":
            with pydantic_ai.capture_run_messages() as messages:
                await agent.run("go")
            return len(messages)
        given = Customer("ann", []) if through == "deps" else pydantic_ai.RunUsage()
        await agent.run("go", **{through: given})
        return given.orders if through == "deps" else given.requests

    assert replayed(start, function)[0] == {"deps": ["A7"], "usage": 2, "capture": 4}[through]


def test_text_that_was_streamed_before_an_approval_still_counts(start, chat):
    async def pay() -> str:
        await current_run().emit("paying", partial=True)
        return "paid"

    chat.play([("pay", {})], [("note", {})], "done")
    tools = [pay, Tool(note, requires_approval=True)]
    durability = GraphfoldDurability(event_stream_handler=lambda ctx, events: anext(events, None))
    agent = Agent("openai-chat:mock", name="a", tools=tools, capabilities=[durability])

    async def function():
        return (await agent.run("go")).output

    graph = replayed(start, function)[2]
    assert (graph.streamed("w"), events_of(graph, "retracted")) == (["paying", "done"], [])


def test_an_approval_may_lie_in_a_step_of_the_callers_that_may_wait(start, chat):
    chat.play([("note", {})], "done")
    agent = make_agent(tools=[Tool(note, requires_approval=True)])

    async def turn():
        async with agent.run_stream("go") as result:
            return await result.get_output()

    found = replayed(start, lambda: current_run().aio.step("turn", turn, may_wait=True))
    assert found[:2] == ("done", ["note"])


def test_files_and_deferred_requests_come_back_equal(start, chat):
    image = pydantic_ai.BinaryContent(b"\x89PNG\xff", media_type="image/png")

    async def draw() -> list:
        return [image, {"count": 7}]

    chat.play([("draw", {})], [("note", {})])
    tools = [Tool(draw, durable=False), Tool(note, requires_approval=True)]
    agent = make_agent(tools=tools, output_type=[str, pydantic_ai.DeferredToolRequests])

    async def function():
        result = await agent.run(["Look.", image])
        prompt, drawn = (result.all_messages()[at].parts[0].content for at in (0, 2))
        return result.output, prompt[1].data, drawn[0].data, drawn[1]

    output, *rest = replayed(start, function)[0]
    assert (output.approvals[0].tool_name, rest) == ("note", [image.data, image.data, {"count": 7}])


def test_what_cannot_be_stored_is_refused_with_the_remedy(start, chat):
    graph = start(lambda run: make_agent().run("go", metadata={"lock": threading.Lock()}))
    assert "holds a lock, which a replay could not give back" in graph.work("w").error
