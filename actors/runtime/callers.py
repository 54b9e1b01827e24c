"""Knowing when a call comes from inside an agent or a supervisor, where a wait could deadlock."""

from contextvars import ContextVar

import msgspec


class Caller(msgspec.Struct, eq=False):
    system: object
    graph_id: str
    # None for a supervisor, which holds no slot.
    agent: str | None = None
    is_supervisor: bool = False


current_caller: ContextVar[Caller | None] = ContextVar("graphfold_caller", default=None)
# What `current_run()` returns.
running_run: ContextVar[object] = ContextVar("graphfold_run", default=None)
