"""Conversations that end in a wait. Run as a script under release 2, this writes their fixture:

PYTHONPATH=tests python -m support.waiting_conversations tests/fixtures/conversations2
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

import agents
import pydantic_ai
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.models.function import FunctionModel
from support.agent_libraries import OpenAiAgents, PydanticAi
from support.chat_server import ChatServer, turn_of
from support.hosting import drive

from graphfold.actors import System, Work, current_run
from graphfold.integrations.pydantic_ai import GraphfoldDurability

LOOK_UP, PAY = [("look_up", {})], [("pay", {})]
SCRIPTS = {
    "go": [LOOK_UP, PAY, "done"],
    "look": [LOOK_UP, "found"],
    "delegate": [[("delegate", {"input": "go"})], "done"],
    "consult": [[("consult", {"input": "look"})], PAY, "done"],
    "transfer": [[("transfer_to_billing", {})], LOOK_UP, PAY, "done"],
    "break": [[("break_down", {})]],
}
# The tools that ran in this process, with their work.
ran = []
session_items = []


def reply(request):
    return SCRIPTS[request["messages"][0]["content"]][turn_of(request)]


def look_up() -> str:
    ran.append((current_run().work_id, "look_up"))
    return "found"


def pay() -> str:
    ran.append((current_run().work_id, "pay"))
    return "paid"


def break_down() -> str:
    ran.append((current_run().work_id, "break_down"))
    raise ConnectionError("down")


async def with_state(library, run):
    return await library.ask(library.agent(look_up, gated=[pay]), "go", {"customer": "ann"})


async def streamed(library, run):
    return await library.stream(library.agent(look_up, gated=[pay]), "go")


async def one_prompt(library, run):
    agent = library.agent(look_up, gated=[pay])
    await asyncio.gather(*(library.ask(agent, "look", name) for name in ("ann", "bob")))
    await library.ask(agent, "look", "cy")
    return await library.ask(agent, "go")


async def sub_agent(library, run):
    helper = library.agent(look_up, gated=[pay], name="cashier")
    return await library.ask(library.agent(helper=helper), "delegate")


async def agent_in_a_tool(library, run):
    async def consult(input: str) -> str:
        return await library.ask(library.agent(look_up, name="clerk"), input)

    return await library.ask(library.agent(consult, gated=[pay]), "consult")


async def caught_tool_error(library, run):
    try:
        await library.ask(library.agent(break_down), "break")
    except ConnectionError:
        return await with_state(library, run)


def failing_at_first(messages, info):
    ran.append((current_run().work_id, "primary"))
    if len(messages) == 1:
        raise pydantic_ai.ModelHTTPError(503, "primary")
    parts = [pydantic_ai.ToolCallPart("pay", {}, "c"), pydantic_ai.TextPart("done")]
    return pydantic_ai.ModelResponse([parts[len(messages) > 3]])


async def caught_model_error(library, run):
    model = FunctionModel(failing_at_first)
    try:
        await pydantic_ai.Agent(model, name="a", capabilities=[GraphfoldDurability()]).run("go")
    except pydantic_ai.ModelHTTPError:
        return await with_state(library, run)


async def fallback(library, run):
    agent = pydantic_ai.Agent(
        FunctionModel(failing_at_first),
        name="support",
        tools=[look_up, pydantic_ai.Tool(pay, requires_approval=True)],
        capabilities=[ModelFallback("openai-chat:mock"), GraphfoldDurability()],
    )
    return await library.ask(agent, "go")


async def output_function(library, run):
    def shout(text: str) -> str:
        return text.upper()

    agent = library.agent(look_up, output_type=pydantic_ai.TextOutput(shout))
    assert await library.ask(agent, "look") == "FOUND"
    return await with_state(library, run)


async def plain_sub_agent(library, run):
    agent = library.agent(gated=[pay])
    clerk = agents.Agent("clerk", model=vars(agent)["model"], tools=[agents.function_tool(look_up)])
    agent.tools.append(clerk.as_tool("consult", "Helps."))
    return await library.ask(agent, "consult")


class Session:
    session_id = "customer"

    async def get_items(self, limit=None):
        return session_items[-(limit or 0) :]

    async def add_items(self, items):
        session_items.extend(items)


async def callbacks(library, run):
    class Hooks(agents.RunHooks):
        async def on_llm_end(self, *arguments): ...
        async def on_tool_end(self, *arguments): ...

    passes = agents.InputGuardrail(lambda *_: agents.GuardrailFunctionOutput(None, False))
    billing = library.agent(look_up, gated=[pay], name="billing")
    handoff = agents.handoff(billing, on_handoff=lambda context: None)
    agent = library.agent(handoffs=[handoff], input_guardrails=[passes])
    result = await agents.Runner.run(agent, "transfer", session=Session(), hooks=Hooks())
    return result.final_output


BOTH = (with_state, streamed, one_prompt, sub_agent, agent_in_a_tool)
AGENTS = {
    f"{type(library).__name__}-{case.__name__}": partial(case, library)
    for library, cases in (
        (PydanticAi(), (*BOTH, caught_tool_error, caught_model_error, fallback, output_function)),
        (OpenAiAgents(), (*BOTH, plain_sub_agent, callbacks)),
    )
    for case in cases
}


def record(folder):
    traceback.format_exception = lambda *arguments: []  # It would name this machine's paths.
    with tempfile.TemporaryDirectory() as scratch, ChatServer() as chat:
        os.environ |= {"OPENAI_BASE_URL": chat.url, "OPENAI_API_KEY": "none"}
        agents.set_tracing_disabled(True)
        chat.reply, log = reply, Path(scratch, "log")
        with System(log, AGENTS) as system:
            for name in AGENTS:
                drive(graph := system.graph(name), Work(name, name))
                assert graph.questions(), graph.work(name)
        folder.mkdir(exist_ok=True)
        command = Path(sys.executable).with_name("graphfold")
        subprocess.run([command, "export", log, "-o", folder / "export.jsonl"], check=True)
        (folder / "session.json").write_text(json.dumps(session_items) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
