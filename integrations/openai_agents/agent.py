"""A copy of an agent whose model, tools and callbacks are steps while it is in a run."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

from agents import Agent, Handoff, ModelProvider, RunContextWrapper, Tool

from ...actors import Fatal, current_run
from .conversation import (
    WRAPPED,
    AgentRun,
    as_step,
    current,
    durable_guardrails,
    durable_hooks,
)
from .model import durable_model
from .tools import durable_tool

AgentT = TypeVar("AgentT", bound=Agent[Any])

_ORIGINAL = "graphfold_original"


class _InARun:
    """A field that reads as its durable form in a run, however and whenever it was set."""

    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self._convert = convert

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, agent: object, owner: type) -> Any:
        if agent is None:
            return self
        value = vars(agent)[self._name]
        return value if current() is None else self._convert(value)

    def __set__(self, agent: object, value: Any) -> None:
        vars(agent)[self._name] = value


def _durable_handoffs(targets: list[Any]) -> list[Any]:
    conversation = cast("AgentRun", current())
    return [
        _durable_handoff(cast("Any", each))
        if isinstance(each, Handoff)
        else durable_copy(conversation, each)
        for each in targets
    ]


def _durable_handoff(original: Handoff[Any, Any]) -> Handoff[Any, Any]:
    if hasattr(original, WRAPPED):
        return original
    target = getattr(original, "_agent_ref", None)

    async def call(context: RunContextWrapper[Any], arguments: str) -> None:
        if await original.on_invoke_handoff(context, arguments) is not (target and target()):
            raise _chooses_its_agent(original)

    async def hand_off(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
        if (conversation := current()) is None:
            return await original.on_invoke_handoff(context, arguments)
        conversation.has_acted = True
        if target is None:
            return durable_copy(conversation, await original.on_invoke_handoff(context, arguments))
        await conversation.call(f"handoff:{original.tool_name}", partial(call, context, arguments))
        return durable_copy(conversation, target())

    if target is None and cast("AgentRun", current()).is_new:
        raise _chooses_its_agent(original)
    copied = copy.copy(original)
    copied.on_invoke_handoff = hand_off
    setattr(copied, WRAPPED, True)
    return copied


def _chooses_its_agent(handoff: Handoff[Any, Any]) -> Fatal:
    return Fatal(
        f"The handoff {handoff.tool_name!r} has its own on_invoke_handoff, whose agent a replay "
        "could not find again. Make one for each agent with handoff(agent, on_handoff=...)."
    )


def _durable_behavior(behavior: Any) -> Any:
    return as_step("use-results", behavior) if callable(behavior) else behavior


class DurableAgent(Agent[Any]):
    """Comes before the agent's own class, so that a `clone()` is durable too."""

    model_provider: ModelProvider | None

    model: Any = _InARun(durable_model)
    handoffs: Any = _InARun(_durable_handoffs)
    hooks: Any = _InARun(partial(durable_hooks, "agent"))
    input_guardrails: Any = _InARun(partial(durable_guardrails, "input"))
    output_guardrails: Any = _InARun(partial(durable_guardrails, "output"))
    tool_use_behavior: Any = _InARun(_durable_behavior)

    async def get_all_tools(self, run_context: RunContextWrapper[Any]) -> list[Tool]:
        """The SDK calls this first in each turn."""
        conversation = current()
        if conversation is None and current_run() is not None:
            raise Fatal(
                f"The durable agent {self.name!r} is in a run that is not durable. Call durable() "
                "on the agent that the run starts with, and after any set_default_agent_runner()."
            )
        tools = await super().get_all_tools(run_context)
        if conversation is None:
            return tools
        conversation.agent = self
        return [durable_tool(conversation, tool) for tool in tools]


def copy_of(agent: AgentT, provider: ModelProvider | None) -> AgentT:
    if isinstance(agent, DurableAgent):
        return agent
    copied = copy.copy(agent)
    copied.tools, copied.handoffs = list(agent.tools), list(agent.handoffs)
    copied.__class__ = _durable_class(type(agent), provider)
    vars(copied)[_ORIGINAL] = agent
    return copied


def durable_copy(conversation: AgentRun, agent: Agent[Any]) -> Agent[Any]:
    """Each agent is copied once, so handoffs may form a cycle."""
    original = vars(agent).get(_ORIGINAL, agent)
    if id(original) not in conversation.copies:
        copied = copy_of(agent, getattr(conversation.agent, "model_provider", None))
        conversation.copies[id(original)] = original, copied
    return agent if isinstance(agent, DurableAgent) else conversation.copies[id(original)][1]


def _durable_class(base: type[Agent[Any]], provider: ModelProvider | None) -> type[Any]:
    return type(base.__name__, (DurableAgent, base), {"model_provider": provider})
