"""Durable pydantic-ai agents: `Agent(..., capabilities=[GraphfoldDurability()])`."""

from ..extras import needs_extra

with needs_extra("pydantic-ai"):
    from .durability import GraphfoldDurability

__all__ = ["GraphfoldDurability"]
