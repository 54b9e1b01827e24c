"""One way to make and run an agent in each library."""

import agents
import openai
import pydantic_ai
from pydantic import BaseModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from support.hosting import drive

from graphfold.integrations.openai_agents import durable
from graphfold.integrations.pydantic_ai import GraphfoldDurability


class Count(BaseModel):
    count: int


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

    Context = pydantic_ai.RunContext
    ModelError = pydantic_ai.ModelHTTPError
    Unusable = pydantic_ai.UnexpectedModelBehavior

    def state(self, context):
        return context.deps

    def agent(self, *tools, gated=(), helper=None, name="support", model="mock", **options):
        async def delegate(input: str) -> str:
            return await self.ask(helper, input)

        tools = [*tools, *(pydantic_ai.Tool(tool, requires_approval=True) for tool in gated)]
        tools += [pydantic_ai.Tool(delegate, durable=False)] if helper else []
        provider = OpenAIProvider(openai_client=openai.AsyncOpenAI(max_retries=0))
        model = OpenAIChatModel(model, provider=provider)
        return pydantic_ai.Agent(
            model, name=name, tools=tools, capabilities=[GraphfoldDurability()], **options
        )

    def typed(self, *tools):
        return self.agent(*tools, output_type=pydantic_ai.NativeOutput(Count), retries=0)

    def ask_sync(self, agent, prompt):
        return agent.run_sync(prompt).output

    async def read(self, agent, prompt):
        async with agent.run_stream(prompt) as result:
            return await result.get_output()

    async def ask(self, agent, prompt, state=None):
        return (await agent.run(prompt, deps=state)).output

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

    Context = agents.RunContextWrapper
    ModelError = openai.InternalServerError
    Unusable = agents.ModelBehaviorError

    def state(self, context):
        return context.context

    def agent(self, *tools, gated=(), helper=None, name="support", model="mock", **options):
        tools = [
            agents.function_tool(f, needs_approval=f in gated, **vars(f).get("options", {}))
            for f in (*tools, *gated)
        ]
        tools += [helper.as_tool("delegate", "Helps.")] if helper else []
        model = agents.OpenAIChatCompletionsModel(model, openai.AsyncOpenAI(max_retries=0))
        return durable(agents.Agent(name, model=model, tools=tools, **options))

    def typed(self, *tools):
        return self.agent(*tools, output_type=Count)

    def ask_sync(self, agent, prompt):
        return agents.Runner.run_sync(agent, prompt).final_output

    async def read(self, agent, prompt):
        result = agents.Runner.run_streamed(agent, prompt)
        async for _ in result.stream_events():
            pass
        return result.final_output

    async def ask(self, agent, prompt, state=None):
        return (await agents.Runner.run(agent, prompt, context=state)).final_output

    async def stream(self, agent, prompt):
        result = agents.Runner.run_streamed(agent, prompt)
        data = [getattr(event, "data", event) async for event in result.stream_events()]
        return "".join(each.delta for each in data if each.type == "response.output_text.delta")


def answer_all(graph, value, work_id="w"):
    questions = graph.questions()
    assert questions, graph.work(work_id)
    for question in questions:
        graph.send(work_id, question.name, value)
    return drive(graph)


def note() -> str:
    return "noted"
