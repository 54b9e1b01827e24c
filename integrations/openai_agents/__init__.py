"""Durable agents of the OpenAI Agents SDK: `Runner.run(durable(agent), ...)`."""

from ..extras import needs_extra

with needs_extra("openai-agents"):
    from .agent import durable

__all__ = ["durable"]
