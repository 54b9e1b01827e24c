"""Each row of the guide's tables, with the library's features made to leave a trace."""

from dataclasses import dataclass, field

import fastmcp
import pydantic_ai
import pytest
from pydantic_ai import Agent, ModelHTTPError, ModelRetry, RunContext, Tool
from pydantic_ai.capabilities import AbstractCapability, Hooks, durable_operation
from pydantic_ai.exceptions import FallbackExceptionGroup
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import DynamicToolset
from support.chat_server import tool_results, turn_of
from support.guide_tables import replayed, table_tests

from graphfold.actors import Retry
from graphfold.integrations.pydantic_ai import GraphfoldDurability

PAY = [("pay", {})]


@dataclass
class Receipt:
    text: str


@dataclass
class Desk:
    """What each case is given. `trace` lists what really ran."""

    chat: object
    start: object
    trace: list = field(default_factory=list)

    def pay(self) -> str:
        self.trace.append("pay")
        return "paid"

    def agent(self, *capabilities, name="support", model="openai-chat:mock", **options):
        options.setdefault("tools", [Tool(self.pay, requires_approval=True)])
        durability = options.pop("durability", None) or GraphfoldDurability()
        return Agent(model, name=name, capabilities=[*capabilities, durability], **options)

    def replay(self, agent, how, read=lambda result, deps: None, **options):
        """Gives the output, and keeps what `read` finds."""

        async def function():
            given = {"deps": None if how == "skipped" else {}, **options}
            if how in ("run", "skipped"):
                result = await agent.run("go", **given)
                output = result.output
            elif how == "run_stream":
                async with agent.run_stream("go", **given) as result:
                    output = await result.get_output()
            elif how == "iter":
                async with agent.iter("go", **given) as nodes:
                    async for _ in nodes:
                        pass
                result, output = nodes.result, nodes.result.output
            else:
                async with agent.run_stream_events("go", **given) as events:
                    result = [event async for event in events][-1].result
                output = result.output
            return output, read(result, given["deps"])

        (output, self.read), self.asked, self.graph = replayed(self.start, function)
        return output

    def refusal(self, agent, **options):
        async def function(run):
            await agent.run("go", **options)

        return str(self.start(function).work("w").error)


@pytest.fixture
def desk(chat, start):
    chat.play(PAY, "done")
    return Desk(chat, start)


class Bank(pydantic_ai.AbstractToolset):
    id = "bank"

    def __init__(self, desk):
        self.tools = pydantic_ai.FunctionToolset([desk.pay])

    async def get_tools(self, ctx):
        return await self.tools.get_tools(ctx)

    async def call_tool(self, *call):
        return await self.tools.call_tool(*call)


def failing_model(desk):
    def fail(messages, info):
        desk.trace.append("fail")
        raise ModelHTTPError(503, "primary")

    async def stream(messages, info):
        yield fail(messages, info)

    return FunctionModel(fail, stream_function=stream)


def model_requests(desk, how):
    agent = desk.agent(model=FallbackModel(failing_model(desk), "openai-chat:mock"))
    assert (desk.replay(agent, how), desk.trace) == ("done", ["fail", "pay", "fail"])


def tools(desk, how):
    server, bank = fastmcp.FastMCP("post"), Bank(desk)
    server.tool(lambda: desk.trace.append("mail"), name="mail")
    toolsets = [MCPToolset(server, id="post"), DynamicToolset(lambda ctx: bank, id="bank")]
    desk.chat.play(PAY, [("mail", {})], "done")
    assert desk.replay(desk.agent(tools=[], toolsets=toolsets), how) == "done"
    assert desk.trace == ["pay", "mail"]


def approvals(desk, how):
    assert desk.replay(desk.agent(), how) == "done"
    assert (desk.asked, desk.trace, len(desk.chat.requests)) == (["pay"], ["pay"], 2)


def deferred_calls(desk, how):
    toolset = pydantic_ai.ExternalToolset([pydantic_ai.ToolDefinition(name="pay")])
    assert desk.replay(desk.agent(tools=[], toolsets=[toolset]), how) == "done"
    assert (desk.asked, tool_results(desk.chat.requests[-1])) == (["pay"], ["true"])


def output_functions(desk, how):
    def send(ctx: RunContext, text: str) -> Receipt:
        if not ctx.partial_output:
            desk.trace.append(text)
        return Receipt(text)

    agent = desk.agent(output_type=pydantic_ai.TextOutput(send))

    @agent.output_validator
    def check(ctx: RunContext, receipt: Receipt) -> Receipt:
        if not ctx.partial_output:
            desk.trace.append("check")
        return receipt

    assert (desk.replay(agent, how), desk.trace) == (Receipt("done"), ["pay", "done", "check"])


def deps(desk, how):
    def pay(ctx: RunContext) -> None:
        ctx.deps["receipt"] = Receipt(desk.pay())

    desk.replay(desk.agent(tools=[pay]), how.replace("skipped", "run"), lambda _, deps: deps)
    assert (desk.read, desk.trace) == ({"receipt": Receipt("paid")}, ["pay"])


def delegates(desk, how):
    plain, clerk = Agent("openai-chat:mock"), desk.agent(name="clerk")

    async def ask(ctx: RunContext, who: str) -> str:
        return (await (plain if who == "plain" else clerk).run("help", usage=ctx.usage)).output

    scripts = {
        "go": [[("ask", {"who": "plain"}), ("ask", {"who": "clerk"})], "done"],
        "help": ["ok"],
    }
    desk.chat.reply = lambda request: scripts[request["messages"][0]["content"]][turn_of(request)]
    desk.replay(desk.agent(tools=[ask]), how, lambda result, deps: result.usage.total_tokens)
    assert (desk.read, desk.graph.usage()["tokens"], len(desk.chat.requests)) == (48, 48, 4)


def streaming(desk, how):
    async def handler(ctx, events):
        kinds = [event.event_kind async for event in events]
        desk.trace += [kind for kind in kinds if kind == "part_start"]

    agent = desk.agent(durability=GraphfoldDurability(event_stream_handler=handler))
    assert desk.replay(agent, how) == "done"
    if how != "iter":  # There the caller decides whether to stream.
        assert desk.trace == ["part_start", "pay", "part_start"]
        assert desk.graph.streamed("w") == ["done"]


def usage(desk, how):
    desk.replay(desk.agent(model="openai-chat:gpt-4o"), how)
    assert desk.graph.usage()["usd"] == pytest.approx(2 * (10 * 2.5e-6 + 2 * 10e-6))


def operations(desk, how):
    class Audit(AbstractCapability):
        id = "audit"

        async def wrap_run(self, ctx, *, handler):
            await self.record(ctx, "set up")
            return await handler()

        async def before_run(self, ctx):
            await self.record(ctx, "began")

        @durable_operation("record")
        async def record(self, ctx: RunContext, what: str) -> None:
            desk.trace.append(what)

    assert desk.replay(desk.agent(Audit()), how) == "done"
    assert desk.trace == ["set up", "began", "pay"]


def computed_again(desk, how):
    hooks = Hooks(before_model_request=lambda ctx, request: request)
    agent = desk.agent(hooks, instructions=lambda: f"turn {len(desk.chat.requests)}")
    assert desk.replay(agent, how) == "done"
    assert [each["messages"][0]["content"] for each in desk.chat.requests] == ["turn 0", "turn 1"]


DURABLE = {
    "A model request, with its native tools and fallbacks": model_requests,
    "A tool of a function, MCP or dynamic toolset": tools,
    "A tool that needs approval": approvals,
    "An external tool, or one that raises `CallDeferred`": deferred_calls,
    "Output functions and output validators": output_functions,
    "Changes to `deps`": deps,
    "An agent that a tool runs": delegates,
    "Streaming, and the capability's `event_stream_handler`": streaming,
    "Usage": usage,
    "A capability's `@durable_operation`": operations,
    "Instructions, `prepare` functions, history processors, hooks and `durable=False` tools": (
        computed_again
    ),
}


def custom_toolset(desk):
    return desk.refusal(desk.agent(tools=[], toolsets=[Bank(desk)])), "DynamicToolset(lambda ctx"


def toolset_for_a_run(desk):
    toolsets = [pydantic_ai.FunctionToolset([desk.pay], id="late")]
    return desk.refusal(desk.agent(tools=[]), toolsets=toolsets), "construct"


def model_for_a_run(desk):
    return desk.refusal(
        desk.agent(), model=failing_model(desk)
    ), "Register the instance in `models=`"


def cancellation_token(desk):
    token = pydantic_ai.CancellationToken()
    return desk.refusal(desk.agent(), cancellation_token=token), "cancel"


REFUSED = {
    "Your own subclass of `AbstractToolset`": custom_toolset,
    "A toolset that is added for one run": toolset_for_a_run,
    "A `Model` instance that is passed to one run": model_for_a_run,
    "A `CancellationToken`": cancellation_token,
}


TestTheGuide = table_tests(
    "pydantic-ai",
    DURABLE,
    REFUSED,
    ways=["run", "skipped", "run_stream", "run_stream_events", "iter"],
)


def test_a_tool_that_a_capabilitys_wrapper_adds_is_a_step(desk):
    added = pydantic_ai.FunctionToolset([desk.pay], id="added")

    class Adding(AbstractCapability):
        def get_wrapper_toolset(self, toolset):
            return pydantic_ai.CombinedToolset([toolset, added])

    assert (desk.replay(desk.agent(Adding(), tools=[]), "run"), desk.trace) == ("done", ["pay"])


def test_a_fallback_that_runs_out_is_caught_as_its_group(desk):
    agent = desk.agent(model=FallbackModel(failing_model(desk), failing_model(desk)))

    async def function():
        try:
            await agent.run("go")
        except FallbackExceptionGroup as error:
            return "503" in str(error)

    assert (replayed(desk.start, function)[0], desk.trace) == (True, ["fail", "fail"])


@pytest.mark.parametrize("by", ["text", "output tool", "tool"])
def test_a_retry_asks_again_for_a_reply_that_the_agents_code_refused(desk, by):
    def check(text: str) -> str:
        desk.trace.append(text)
        if text != "good":
            raise ModelRetry("Not so.")
        return text

    options = {
        "text": {"output_type": pydantic_ai.TextOutput(check)},
        "output tool": {"output_type": pydantic_ai.ToolOutput(check, name="check")},
        "tool": {"tools": [check]},
    }
    texts = ["bad", "worse", "good"]
    replies = [*(text if by == "text" else [("check", {"text": text})] for text in texts), "good"]
    desk.chat.reply = lambda request: replies.pop(0)
    agent = desk.agent(**options[by])

    async def function(run):
        return (await agent.run("go")).output

    graph = desk.start(function, retry=Retry(2, delay=0))
    assert (graph.output("w"), desk.trace) == ("good", texts)
