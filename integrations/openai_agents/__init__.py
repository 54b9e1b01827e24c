"""Durable agents of the OpenAI Agents SDK: `Runner.run(durable(agent), ...)`."""

from typing import Any, TypeVar

from ..extras import needs_extra

with needs_extra("openai-agents"):
    from agents import Agent, ModelProvider

    from . import runner
    from .agent import copy_of

__all__ = ["durable"]

AgentT = TypeVar("AgentT", bound=Agent[Any])


def durable(agent: AgentT, *, model_provider: ModelProvider | None = None) -> AgentT:
    """A copy that is durable inside a run, with the agents that it runs or hands off to.

    There, `model_provider` takes the place of the RunConfig's, for it and those it hands off to.
    """
    if not isinstance(agent, Agent):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise TypeError(
            f"durable() takes an Agent, not a {type(agent).__name__}. "
            "A realtime session cannot be replayed: run it inside a step."
        )
    runner.install()
    return copy_of(agent, model_provider)
