"""Knowing when a call comes from inside an agent or a supervisor, where a wait could deadlock."""

import sys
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


def current_traceparent() -> str | None:
    """The caller's OpenTelemetry span, in W3C form. Whoever has one has imported that library."""
    get_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    if get_span is None or not (span := get_span().get_span_context()).is_valid:
        return None
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
