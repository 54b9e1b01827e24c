from datetime import timedelta

import pytest
from pydantic_ai import (
    Agent,
    CallDeferred,
    DeferredToolRequests,
    ModelHTTPError,
    ModelResponse,
    ModelRetry,
    TextPart,
    Tool,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls, ModelFallback
from pydantic_ai.models.function import FunctionModel
from support import wait_for
from support.chat_server import tool_results
from support.hosting import drive, events_of

from graphfold.actors import Work
from graphfold.integrations.pydantic_ai import GraphfoldDurability


def pay() -> str:
    return "paid"


def make_agent(*capabilities, model="openai-chat:mock", last=None, **options):
    options.setdefault("tools", [Tool(pay, requires_approval=True)])
    capabilities = [*capabilities, last or GraphfoldDurability()]
    return Agent(model, name="support", capabilities=capabilities, **options)


@pytest.fixture
def start(open_system, chat):
    chat.play([("pay", {})], "done")

    def start_(agent):
        async def function(run):
            output = (await agent.run("go")).output
            return output if isinstance(output, str) else type(output).__name__

        graph = open_system({"agent": function}).graph("g")
        drive(graph, Work("w", "agent"))
        return graph

    return start_


def answer(graph, value=True):
    (question,) = graph.questions()
    graph.send("w", question.name, value)
    drive(graph)
    return question.name


def test_the_names_of_steps_and_waits_stay_as_they_are(start):
    """Work that is under way finds its steps by these names after an upgrade."""
    graph = start(make_agent())
    assert [answer(graph), *graph.work("w").steps] == [
        "support-173d20c913/approve:pay:call_0_0",
        "support-173d20c913/model",
        "support-173d20c913/pay:call_0_0",
        "support-173d20c913/model#2",
        "support-173d20c913",
    ]


@pytest.mark.parametrize("order", [1, -1])
def test_an_external_event_is_a_wait_and_its_token_the_name(start, chat, order):
    tokens = []
    handler = HandleDeferredToolCalls(lambda ctx, requests, token: tokens.append(token))
    first, last = [handler, GraphfoldDurability()][::order]
    graph = start(make_agent(first, last=last))
    assert [answer(graph, {"approvals": {"call_0_0": True}})] == tokens
    assert graph.output("w") == "done"
    assert tool_results(chat.requests[-1]) == ["paid"]


def test_an_external_event_that_times_out_denies_the_call(start, chat):
    timeout = timedelta(milliseconds=50)
    graph = start(make_agent(HandleDeferredToolCalls(lambda c, r, token: None, timeout=timeout)))
    wait_for(graph, "completed")
    assert "No answer came within" in tool_results(chat.requests[-1])[0]


def test_a_deferred_call_waits_for_its_result(start, chat):
    def pay() -> str:
        raise CallDeferred

    answer(start(make_agent(tools=[pay])), "paid by hand")
    assert tool_results(chat.requests[-1]) == ["paid by hand"]


def test_an_agent_that_returns_its_requests_still_does(start):
    graph = start(make_agent(output_type=[str, DeferredToolRequests]))
    assert graph.output("w") == "DeferredToolRequests"


def test_a_tool_that_asks_for_a_retry_is_not_called_again_by_a_replay(start, chat):
    calls = []

    def check() -> str:
        calls.append("check")
        raise ModelRetry("not so")

    chat.play([("check", {})], [("pay", {})], "done")
    graph = start(make_agent(tools=[check, Tool(pay, requires_approval=True)]))
    answer(graph)
    assert (graph.output("w"), calls) == ("done", ["check"])


def test_a_replay_keeps_the_reply_of_a_fallback(start, chat):
    tries = []

    def primary(messages, info):
        tries.append(len(messages))
        if len(tries) == 1:
            raise ModelHTTPError(503, "primary")
        return ModelResponse([TextPart("from the primary")])

    graph = start(make_agent(ModelFallback("openai-chat:mock"), model=FunctionModel(primary)))
    answer(graph)
    assert (graph.output("w"), tries, len(chat.requests)) == ("from the primary", [1, 3], 1)


def test_a_handler_of_events_sees_each_once_beside_the_partials(start):
    seen = []

    async def handler(ctx, events):
        seen.extend([event.event_kind async for event in events])

    graph = start(make_agent(last=GraphfoldDurability(event_stream_handler=handler)))
    answer(graph)
    assert (seen.count("part_start"), seen.count("function_tool_result")) == (2, 1)
    assert [event.value for event in events_of(graph, "partial")] == ["done"]
