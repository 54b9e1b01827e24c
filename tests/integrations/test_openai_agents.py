import asyncio
from dataclasses import dataclass

import openai
import pytest
from agents import (
    Agent,
    OpenAIChatCompletionsModel,
    OpenAIProvider,
    Runner,
    ToolOutputText,
    function_tool,
    handoff,
)
from agents.mcp import MCPServer
from mcp import types
from support.chat_server import tool_results, turn_of
from support.hosting import drive

from graphfold.actors import Work
from graphfold.integrations.openai_agents import durable


@function_tool(needs_approval=True)
def pay() -> str:
    return "paid"


@pytest.fixture
def model(chat):
    return OpenAIChatCompletionsModel("mock", openai.AsyncOpenAI(max_retries=0))


@pytest.fixture
def finish(open_system):
    """Runs an agent as work, and approves all that it asks. Returns the graph and the questions."""

    def finish_(agent, **options):
        async def function(run):
            result = await Runner.run(agent, "go", **options)
            return [result.last_agent.name, result.final_output]

        graph, asked = open_system({"agent": function}).graph("g"), []
        drive(graph, Work("w", "agent"))
        while questions := graph.questions():
            asked.append(questions[0])
            graph.send("w", questions[0].name, True)
            drive(graph)
        return graph, asked

    return finish_


def test_the_names_of_steps_and_waits_stay_as_they_are(chat, model, finish):
    """Work that is under way finds its steps by these names after an upgrade."""
    chat.play([("pay", {})], "done")
    graph, (question,) = finish(durable(Agent("support", model=model, tools=[pay])))
    assert [question.name, *graph.work("w").steps] == [
        "support/approve:pay:call_0_0-06d303a9b2",
        "support/model-0-8dfee975ed",
        "support/pay:call_0_0-06d303a9b2",
        "support/model-1-ea891520c0",
    ]


@pytest.mark.parametrize("as_target", [lambda agent: agent, handoff], ids=["agent", "handoff"])
def test_handoffs_are_durable_also_in_a_cycle(chat, model, finish, as_target):
    triage = Agent("triage", model=model)
    billing = Agent("billing", model=model, tools=[pay], handoffs=[as_target(triage)])
    triage.handoffs = [as_target(billing)]
    there, back = [("transfer_to_billing", {})], [("transfer_to_triage", {})]
    chat.play(there, [("pay", {})], back, there, [("pay", {})], back, "done")
    graph, asked = finish(durable(triage))
    assert (graph.output("w"), len(asked)) == (["triage", "done"], 2)
    assert (len(chat.requests), graph.usage()["tokens"]) == (7, 84)
    assert (billing.tools, pay.needs_approval, type(triage)) == ([pay], True, Agent)


@pytest.mark.parametrize("wrap", [durable, lambda agent: agent], ids=["durable", "plain"])
def test_an_agent_as_a_tool_spends_its_tokens_once(chat, model, finish, wrap):
    helper = wrap(Agent("helper", model=model)).as_tool("helper", "Helps.")
    calls = [("helper", {"input": "a"}), ("helper", {"input": "b"})]
    scripts = {"go": [calls, [("pay", {})], "done"], "a": ["A"], "b": ["B"]}
    chat.reply = lambda request: scripts[request["messages"][0]["content"]][turn_of(request)]
    graph, _ = finish(durable(Agent("lead", model=model, tools=[helper, pay])))
    assert tool_results(chat.requests[-1]) == ["A", "B", "paid"]
    assert (len(chat.requests), graph.usage()["tokens"]) == (5, 60)


def test_a_rule_decides_which_calls_wait_but_not_on_converted_arguments(chat, model, finish):
    async def is_forced(context, arguments, call_id):
        return arguments["force"] is True

    @function_tool(needs_approval=is_forced)
    def delete(force: bool) -> str:
        return "deleted"

    chat.play(*([("delete", {"force": force})] for force in (False, True, "true")), "done")
    _, asked = finish(durable(Agent("support", model=model, tools=[delete])))
    assert [question.ask["arguments"]["force"] for question in asked] == [True, "true"]


def test_a_call_that_timed_out_is_not_made_again_by_a_replay(chat, model, finish):
    calls = []

    @function_tool(timeout=0.05)
    async def hang() -> str:
        calls.append("hang")
        await asyncio.Event().wait()

    chat.play([("hang", {})], [("pay", {})], "done")
    finish(durable(Agent("support", model=model, tools=[hang, pay])))
    assert calls == ["hang"]
    assert "timed out" in tool_results(chat.requests[-1])[0]


class Bank(MCPServer):
    name = "bank"
    connect = cleanup = list_prompts = get_prompt = None
    transfers = 0

    async def list_tools(self, run_context=None, agent=None):
        return [types.Tool(name="transfer", input_schema={"type": "object", "properties": {}})]

    async def call_tool(self, tool_name, arguments, meta=None):
        self.transfers += 1
        return types.CallToolResult(content=[types.TextContent(text="sent")])


def test_a_tool_of_an_mcp_server_waits_for_approval_and_is_a_step(chat, model, finish):
    bank = Bank(require_approval="always")
    chat.play([("transfer", {})], [("pay", {})], "done")
    graph, asked = finish(durable(Agent("support", model=model, tools=[pay], mcp_servers=[bank])))
    assert [question.ask["tool"] for question in asked] == ["transfer", "pay"]
    assert (graph.output("w"), bank.transfers) == (["support", "done"], 1)
    assert "sent" in str(tool_results(chat.requests[-1])[0])


@dataclass
class Order:
    number: int


@pytest.mark.parametrize(
    "output",
    [None, 1.5, {"a": [1]}, {1: 2}, (1, 2), Order(7), ToolOutputText(text="t"), ValueError("no")],
    ids=repr,
)
def test_the_model_reads_a_tools_output_as_it_would_outside_a_run(chat, model, finish, output):
    @function_tool
    def look_up():
        if isinstance(output, Exception):
            raise output
        return output

    chat.play([("look_up", {})], "done")
    agent = Agent("support", model=model, tools=[look_up])
    finish(durable(agent))
    asyncio.run(Runner.run(agent.clone(model=type(model)("mock", openai.AsyncOpenAI())), "go"))
    assert chat.requests[1]["messages"] == chat.requests[3]["messages"]


def play_responses(chat, *outputs):
    """Scripts the endpoint as the Responses API."""
    text = {"type": "output_text", "text": "done", "annotations": []}
    done = [{"type": "message", "id": "m", "role": "assistant", "content": [text]}]
    left = [*outputs, done]
    chat.reply = lambda request: {"id": "r", "object": "response", "output": left.pop(0)}


def call_of(name, arguments="{}"):
    return {
        "type": "function_call",
        "call_id": name + arguments,
        "name": name,
        "arguments": arguments,
    }


def test_a_failed_tool_with_an_output_schema_is_replayed(chat, finish):
    @function_tool(output_type=Order, failure_error_function=lambda context, error: "no such order")
    def look_up(number: int) -> Order:
        return Order(1 // number)

    play_responses(
        chat, [call_of("look_up", f'{{"number":{n}}}') for n in (0, 1)], [call_of("pay")]
    )
    graph, _ = finish(durable(Agent("support", tools=[look_up, pay])))
    assert graph.output("w") == ["support", "done"]
    outputs = [item["output"] for item in chat.requests[2]["input"] if "output" in item]
    assert outputs == ["no such order", '{"number":1}', "paid"]


def test_the_responses_api_is_replayed_with_its_reasoning_and_defaults(chat, finish):
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "secret"}
    play_responses(chat, [thought, call_of("pay")])
    graph, _ = finish(durable(Agent("support", tools=[pay])))
    assert graph.output("w") == ["support", "done"]

    play_responses(chat, [thought, call_of("pay")])
    plain = Agent("support", tools=[function_tool(lambda: "paid", name_override="pay")])
    asyncio.run(Runner.run(plain, "go"))
    durable_request, plain_request = ({**chat.requests[n], "headers": None} for n in (1, 3))
    assert thought in durable_request["input"]
    assert durable_request == plain_request


def test_a_clone_is_durable_and_a_name_goes_to_the_given_provider(chat, finish):
    chat.play([("pay", {})], "done")
    provider = OpenAIProvider(use_responses=False)
    agent = durable(Agent("support", model="named"), model_provider=provider).clone(tools=[pay])
    graph, asked = finish(agent)
    assert (graph.output("w"), len(asked)) == (["support", "done"], 1)
    assert [request["model"] for request in chat.requests] == [agent.model] * 2 == ["named"] * 2


def test_outside_a_run_an_approval_still_interrupts(chat, model):
    chat.play([("pay", {})], "done")
    result = asyncio.run(Runner.run(durable(Agent("support", model=model, tools=[pay])), "go"))
    assert [each.tool_name for each in result.interruptions] == ["pay"]
