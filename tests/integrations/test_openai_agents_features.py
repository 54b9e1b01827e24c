"""Each row of the guide's tables, with the SDK's features made to leave a trace when they run."""

import asyncio
import dataclasses
from dataclasses import dataclass, field

import agents
import openai
import pytest
from agents import Agent, RunConfig, Runner, function_tool
from agents.realtime import RealtimeAgent
from agents.run_config import SandboxRunConfig
from support.chat_server import tool_results, turn_of
from support.guide_tables import replayed, table_tests

from graphfold.integrations.openai_agents import durable

PAY = [("pay", {})]


@dataclass
class Verdict:
    reason: str


@dataclass
class Desk:
    """What each case is given. `trace` lists what really ran."""

    chat: object
    start: object
    path: object
    trace: list = field(default_factory=list)

    def model(self, name="mock"):
        return agents.OpenAIChatCompletionsModel(name, openai.AsyncOpenAI(max_retries=0))

    def agent(self, name="support", tool=None, **options):
        pay = function_tool(
            lambda: self.noting("pay", "paid")(),
            name_override="pay",
            needs_approval=True,
            **tool or {},
        )
        return Agent(name, **{"model": self.model(), "tools": [pay], **options})

    def noting(self, what, result=None):
        return lambda *args: self.trace.append(what) or result

    def replay(self, agent, read=lambda result: result.final_output, streams=False, **options):
        agent = durable(agent)

        async def function():
            given = {key: value() if callable(value) else value for key, value in options.items()}
            if not streams:
                return read(await Runner.run(agent, "go", **given))
            result = Runner.run_streamed(agent, "go", **given)
            async for _ in result.stream_events():
                pass
            return read(result)

        output, self.asked, self.graph = replayed(self.start, function)
        return output

    def refusal(self, agent, input="go", **options):
        async def function(run):
            await Runner.run(agent, input, **options)

        return str(self.start(function).work("w").error)


@pytest.fixture
def desk(chat, start, tmp_path):
    chat.play(PAY, "done")
    return Desk(chat, start, tmp_path)


def model_calls(desk, streams):
    class Private(agents.ModelProvider):
        def get_model(self, name):
            return desk.model(f"private-{name}")

    replies = [500, PAY, "done"]
    desk.chat.reply = lambda request: replies.pop(0)
    retry = agents.ModelRetrySettings(1, {"initial_delay": 0}, lambda context: True)
    settings = agents.ModelSettings(retry=retry)
    config = RunConfig(model="small", model_provider=Private(), model_settings=settings)
    assert desk.replay(desk.agent(), run_config=config, streams=streams) == "done"
    assert [request["model"] for request in desk.chat.requests] == ["private-small"] * 3


def tools(desk, streams):
    tool = function_tool(lambda: desk.noting("tool", Verdict("fine"))(), name_override="pay")
    agent = desk.agent(tools=[tool], tool_use_behavior="stop_on_first_tool", output_type=Verdict)
    config = {"model": desk.model("given")}
    assert desk.replay(agent, run_config=config, streams=streams) == Verdict("fine")
    assert (desk.trace, [each["model"] for each in desk.chat.requests]) == (["tool"], ["given"])


def approvals(desk, streams):
    assert desk.replay(desk.agent(), streams=streams) == "done"
    assert (desk.asked, desk.trace) == (["pay"], ["pay"])


def hosted_approvals(desk, streams):
    def server(label, **options):
        config = {"type": "mcp", "server_label": label, "server_url": desk.chat.url}
        return agents.HostedMCPTool({**config, "require_approval": "always"}, **options)

    def request(label):
        call = {"id": label, "server_label": label, "name": "delete", "arguments": "{}"}
        return {"type": "mcp_approval_request", **call}

    text = {"type": "output_text", "text": "done", "annotations": []}
    done = {"type": "message", "id": "m", "role": "assistant", "content": [text]}
    left = [[request("crm"), request("wiki")], [done]]
    desk.chat.reply = lambda request: {"id": "r", "object": "response", "output": left.pop(0)}
    rule = desk.noting("rule", {"approve": False})
    agent = Agent("support", tools=[server("crm"), server("wiki", on_approval_request=rule)])
    assert (desk.replay(agent, streams=streams), desk.asked) == ("done", ["crm.delete"])
    answers = [item["approve"] for item in desk.chat.requests[1]["input"] if "approve" in item]
    assert (answers, desk.trace) == ([True, False], ["rule"])


def handoffs(desk, streams):
    def on_handoff(context):
        desk.trace.append("on_handoff")
        context.context["desk"] = "billing"

    class Hooks(agents.RunHooks):
        async def on_handoff(self, context, from_agent, to_agent):
            desk.trace.append(to_agent.name)

    desk.chat.play([("transfer_to_billing", {})], PAY, "done")
    triage = durable(desk.agent("triage"))
    triage.handoffs.append(agents.handoff(desk.agent("billing"), on_handoff=on_handoff))
    read = lambda result: (result.last_agent.name, result.context_wrapper.context)  # noqa: E731
    output = desk.replay(triage, read, streams, context=dict, hooks=Hooks)
    assert output == ("billing", {"desk": "billing"})
    assert (desk.trace, len(desk.chat.requests)) == (["on_handoff", "billing", "pay"], 3)


def agents_as_tools(desk, streams):
    scripts = {"go": [[("cashier", {"input": "pay"})], "done"], "pay": [PAY, "it is paid"]}
    desk.chat.reply = lambda request: scripts[request["messages"][0]["content"]][turn_of(request)]
    cashier = desk.agent("cashier").as_tool("cashier", "Pays.")
    assert desk.replay(desk.agent(tools=[cashier]), streams=streams) == "done"
    assert (desk.asked, desk.trace, desk.graph.usage()["tokens"]) == (["pay"], ["pay"], 48)
    assert tool_results(desk.chat.requests[-1]) == ["it is paid"]


def guardrails(desk, streams):
    async def screen(context, agent, input):
        verdict = await Runner.run(desk.agent("screen"), "screen")
        return agents.GuardrailFunctionOutput(Verdict(verdict.final_output), False)

    scripts = {"go": [PAY, "done"], "screen": ["fine"]}
    desk.chat.reply = lambda request: scripts[request["messages"][0]["content"]][turn_of(request)]
    passes, allows = agents.GuardrailFunctionOutput(None, False), agents.ToolGuardrailFunctionOutput
    agent = desk.agent(
        tool={
            "tool_input_guardrails": [agents.ToolInputGuardrail(desk.noting("in", allows.allow()))],
            "tool_output_guardrails": [
                agents.ToolOutputGuardrail(desk.noting("out", allows.reject_content("hidden")))
            ],
        },
        input_guardrails=[agents.InputGuardrail(screen)],
    )
    config = RunConfig(output_guardrails=[agents.OutputGuardrail(desk.noting("output", passes))])
    read = lambda result: result.input_guardrail_results[0].output.output_info  # noqa: E731
    assert desk.replay(agent, read, streams, run_config=config) == Verdict("fine")
    assert (desk.trace, desk.graph.usage()["tokens"]) == (["in", "pay", "out", "output"], 36)
    assert tool_results(desk.chat.requests[-1]) == ["hidden"]


def hooks(desk, streams):
    made = []

    class Counting(agents.RunHooks):
        def __init__(self):
            self.replies = 0
            made.append(self)

        async def on_llm_end(self, *args):
            desk.trace.append("reply")
            self.replies += 1

    class Mailing(agents.AgentHooks):
        async def on_tool_end(self, *args):
            desk.trace.append("mail")

    read = lambda result: made[-1].replies  # noqa: E731
    assert desk.replay(desk.agent(hooks=Mailing()), read, streams, hooks=Counting) == 2
    assert desk.trace == ["reply", "pay", "mail", "reply"]


def deciding_callbacks(desk, streams):
    goes_on = desk.noting("behavior", agents.ToolsToFinalOutputResult(False))
    handlers = {"max_turns": desk.noting("handler", "gave up")}
    agent = desk.agent(tool_use_behavior=goes_on)
    assert desk.replay(agent, streams=streams, max_turns=1, error_handlers=handlers) == "gave up"
    assert desk.trace == ["pay", "behavior", "handler"]


def sessions(desk, streams):
    session = agents.SQLiteSession("customer", desk.path / "session.db")
    earlier = [{"role": "user", "content": "hello"}]
    asyncio.run(session.add_items(earlier))
    desk.chat.play(PAY, PAY, "done")
    assert desk.replay(desk.agent(), streams=streams, session=session) == "done"
    kinds = [item.get("role") or item["type"] for item in asyncio.run(session.get_items())]
    assert kinds == ["user", "user", *["function_call", "function_call_output"] * 2, "assistant"]
    roles = [message["role"] for message in desk.chat.requests[-1]["messages"]]
    assert roles == ["user", "user", *["assistant", "tool"] * 2]


def server_state(desk, streams):
    call = {"type": "function_call", "call_id": "c", "name": "pay", "arguments": "{}"}
    text = {"type": "output_text", "text": "done", "annotations": []}
    left = [call, {"type": "message", "id": "m", "role": "assistant", "content": [text]}]
    desk.chat.reply = lambda r: {
        "id": f"r{len(left)}",
        "object": "response",
        "output": [left.pop(0)],
    }
    assert desk.replay(desk.agent(model=None), streams=streams, previous_response_id="r3") == "done"
    assert [each["previous_response_id"] for each in desk.chat.requests] == ["r3", "r2"]


def context(desk, streams):
    @function_tool
    def pay(context: agents.RunContextWrapper) -> None:
        desk.trace.append("pay")
        context.context["verdict"] = Verdict("paid")

    read = lambda result: result.context_wrapper.context  # noqa: E731
    state = desk.replay(desk.agent(tools=[pay]), read, streams, context=dict)
    assert (state, desk.trace) == ({"verdict": Verdict("paid")}, ["pay"])


def streaming(desk, streams):
    assert desk.replay(desk.agent(), streams=streams) == "done"
    assert desk.graph.streamed("w") == ["done"] * streams


def usage(desk, streams):
    read = lambda result: result.context_wrapper.usage.total_tokens  # noqa: E731
    assert desk.replay(desk.agent(model=desk.model("gpt-4o")), read, streams) == 24
    assert desk.graph.usage()["usd"] == pytest.approx(2 * (10 * 2.5e-6 + 2 * 10e-6))


def computed_again(desk, streams):
    agent = desk.agent(instructions=lambda context, agent: f"turn {len(desk.chat.requests)}")
    agent.tools[0].is_enabled = lambda context, agent: True
    config = RunConfig(call_model_input_filter=lambda data: data.model_data)
    assert desk.replay(agent, streams=streams, run_config=config) == "done"
    assert [each["messages"][0]["content"] for each in desk.chat.requests] == ["turn 0", "turn 1"]


DURABLE = {
    "A model call, with its hosted tools and retries": model_calls,
    "A function tool, or a tool of a local MCP server": tools,
    "`needs_approval`, or a local MCP server's `require_approval`": approvals,
    "An approval of a `HostedMCPTool`": hosted_approvals,
    "`handoff()` and `on_handoff`": handoffs,
    "`as_tool()`": agents_as_tools,
    "Input, output and tool guardrails": guardrails,
    "`RunHooks` and `AgentHooks`": hooks,
    "A `tool_use_behavior` function, and `error_handlers`": deciding_callbacks,
    "A `Session`": sessions,
    "`previous_response_id` and `conversation_id`": server_state,
    "Changes to the context": context,
    "`Runner.run_streamed`": streaming,
    "Usage": usage,
    "Dynamic instructions and prompts, `is_enabled`, filters, extractors and `on_stream`": (
        computed_again
    ),
}


def local_tools(desk):
    tools = [agents.LocalShellTool(executor=desk.noting("shell", ""))]
    return desk.refusal(durable(desk.agent(tools=tools))), "Give it a function tool"


def sandboxes(desk):
    config = RunConfig(sandbox=SandboxRunConfig())
    return desk.refusal(durable(desk.agent()), run_config=config), "inside a step"


def conversations_session(desk):
    session = agents.OpenAIConversationsSession()
    return desk.refusal(durable(desk.agent()), session=session), "pass conversation_id="


def compaction_session(desk):
    session = agents.OpenAIResponsesCompactionSession("s", agents.SQLiteSession("s"))
    return desk.refusal(durable(desk.agent()), session=session), "Pass its underlying session"


def run_state(desk):
    agent = durable(desk.agent())
    state = agents.RunState(agents.RunContextWrapper(None), "go", agent)
    return desk.refusal(agent, state), "Pass the first input again"


def input_queue(desk):
    config = RunConfig(input_queue=agents.RunInputQueue())
    return desk.refusal(durable(desk.agent()), run_config=config), "run.aio.receive()"


def own_handoff(desk):
    made = agents.handoff(desk.agent("billing"))
    handoff = dataclasses.replace(made, on_invoke_handoff=desk.noting("handoff"))
    return desk.refusal(durable(desk.agent(handoffs=[handoff]))), "handoff(agent, on_handoff=...)"


def another_runner(desk):
    agent = durable(desk.agent())
    ours = agents.run.get_default_agent_runner()
    agents.run.set_default_agent_runner(None)
    try:
        return desk.refusal(agent), "Call durable() on the agent that the run starts with"
    finally:
        agents.run.set_default_agent_runner(ours)


def realtime(desk):
    with pytest.raises(TypeError) as caught:
        durable(RealtimeAgent("voice"))
    return str(caught.value), "run it inside a step"


REFUSED = {
    "Local shell, computer, patch and custom tools": local_tools,
    "Sandbox agents": sandboxes,
    "`OpenAIConversationsSession`": conversations_session,
    "`OpenAIResponsesCompactionSession`": compaction_session,
    "A `RunState` as input": run_state,
    "`RunConfig(input_queue=…)`": input_queue,
    "A `Handoff` with its own `on_invoke_handoff`": own_handoff,
    "A durable agent in a run that began with a plain one, or under another runner": another_runner,
    "A `RealtimeAgent`": realtime,
}


TestTheGuide = table_tests("openai-agents", DURABLE, REFUSED, ways=[False, True])


def test_a_tripped_guardrail_trips_again(desk):
    trips = desk.noting("guardrail", agents.GuardrailFunctionOutput(Verdict("rude"), True))
    agent = durable(desk.agent(input_guardrails=[agents.InputGuardrail(trips)]))

    async def function():
        try:
            await Runner.run(agent, "go")
        except agents.InputGuardrailTripwireTriggered as error:
            return error.guardrail_result.output.output_info

    assert (replayed(desk.start, function)[0], desk.trace) == (Verdict("rude"), ["guardrail"])


def test_an_agent_with_local_tools_may_run_inside_a_function_tool(desk):
    tool = agents.CustomTool("pay", "Pays.", desk.noting("pay", "paid"))
    call = {"type": "custom_tool_call", "call_id": "c", "name": "pay", "input": ""}
    text = {"type": "output_text", "text": "it is paid", "annotations": []}
    left = [call, {"type": "message", "id": "m", "role": "assistant", "content": [text]}]

    @function_tool
    async def pay() -> str:
        return (await Runner.run(Agent("cashier", tools=[tool]), "pay")).final_output

    def reply(request):
        if "messages" in request:
            return [PAY, "done"][turn_of(request)]
        return {"id": "r", "object": "response", "output": [left.pop(0)]}

    desk.chat.reply = reply
    assert (desk.replay(desk.agent(tools=[pay])), desk.trace) == ("done", ["pay"])
    assert tool_results(desk.chat.requests[-1]) == ["it is paid"]
