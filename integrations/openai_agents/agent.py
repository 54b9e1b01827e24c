"""A copy of an agent whose model and tools are durable while it is in a run."""

import copy
from typing import Any, TypeVar, cast

from agents import (
    Agent,
    FunctionTool,
    Handoff,
    ModelProvider,
    MultiProvider,
    RunContextWrapper,
    Tool,
)

from ...actors import current_run
from .model import DurableModel
from .tools import HAS_OWN_STEPS, durable_tool

AgentT = TypeVar("AgentT", bound=Agent[Any])


def durable(agent: AgentT, *, model_provider: ModelProvider | None = None) -> AgentT:
    """Copies an agent and those that it hands off to. Outside a run, the copy acts as it does.

    Inside one, `model_provider` resolves a model's name, since an agent cannot see its RunConfig.
    """
    return _Copies(model_provider or MultiProvider()).of(agent)


class _Copies:
    """Each agent is copied once, so handoffs may form a cycle."""

    def __init__(self, provider: ModelProvider) -> None:
        self._provider = provider
        # The original is kept beside its copy, so that its id is not reused.
        self._made: dict[int, tuple[Agent[Any], Agent[Any]]] = {}

    def of(self, agent: AgentT) -> AgentT:
        if isinstance(agent, _Durable):
            return agent
        if id(agent) not in self._made:
            copied = copy.copy(agent)
            self._made[id(agent)] = agent, copied
            copied.tools = list(agent.tools)
            copied.handoffs = [
                self._handoff(target) if isinstance(target, Handoff) else self.of(target)
                for target in agent.handoffs
            ]
            copied.__class__ = _durable_class(type(agent), self._provider)
        return cast("AgentT", self._made[id(agent)][1])

    def _handoff(self, original: Handoff[Any, Any]) -> Handoff[Any, Any]:
        async def hand_off(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            return self.of(await original.on_invoke_handoff(context, arguments))

        copied = copy.copy(original)
        copied.on_invoke_handoff = hand_off
        return copied


class _Durable(Agent[Any]):
    """Comes before the agent's own class, so that a `clone()` is durable too."""

    model_provider: ModelProvider

    @property
    def model(self) -> Any:
        model = vars(self)["model"]
        return model if current_run() is None else DurableModel(self, model, self.model_provider)

    @model.setter
    def model(self, model: Any) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        vars(self)["model"] = model.selection if isinstance(model, DurableModel) else model

    def as_tool(self, *args: Any, **options: Any) -> FunctionTool:
        tool = super().as_tool(*args, **options)
        vars(tool)[HAS_OWN_STEPS] = True
        return tool

    async def get_all_tools(self, run_context: RunContextWrapper[Any]) -> list[Tool]:
        tools = await super().get_all_tools(run_context)
        run = current_run()
        return tools if run is None else [durable_tool(run, self.name, tool) for tool in tools]


def _durable_class(base: type[Agent[Any]], provider: ModelProvider) -> type[Any]:
    return type(base.__name__, (_Durable, base), {"model_provider": provider})
