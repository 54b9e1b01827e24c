"""OpenTelemetry spans for a system's attempts and steps."""

import hashlib
import json
from collections.abc import Generator
from contextlib import contextmanager
from functools import lru_cache

from ..actors import AsyncSystem, Run, Skip, StepFailed, Suspended, System
from .extras import needs_extra

with needs_extra("opentelemetry"):
    from opentelemetry import trace
    from opentelemetry.context import Context

__all__ = ["instrument"]

_GRAPHS_REMEMBERED = 1024


def instrument(
    system: System | AsyncSystem,
    tracer_provider: trace.TracerProvider | None = None,
    *,
    capture_errors: bool = False,
) -> None:
    """Gives each attempt and step that begins from now on a span, which is current inside it.

    Spans hold ids and names only. `capture_errors` adds errors' messages and tracebacks.
    """
    tracer = trace.get_tracer("graphfold", tracer_provider=tracer_provider)

    @lru_cache(_GRAPHS_REMEMBERED)
    def graph_context(graph_id: str) -> Context:
        """A parent that every process derives from the log, so a restart stays in the trace."""
        first = next(iter(system.log.frames(graph_id)))
        identity = json.dumps([graph_id, first.position, first.time, first.previous_hash.hex()])
        digest = hashlib.sha256(identity.encode()).digest()
        parent = trace.SpanContext(
            trace_id=int.from_bytes(digest[:16]),
            span_id=int.from_bytes(digest[16:24]),
            is_remote=True,
            trace_flags=trace.TraceFlags(trace.TraceFlags.SAMPLED),
        )
        return trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())

    @contextmanager
    def span_around(run: Run, step: str | None) -> Generator[None]:
        attributes: dict[str, str | int] = {
            "graphfold.graph.id": run.graph_id,
            "graphfold.work.id": run.work_id,
            "graphfold.run.id": run.run_id,
            "graphfold.attempt.number": run.attempt,
            "graphfold.agent.name": run.agent,
        }
        if step is not None:
            attributes["graphfold.step.name"] = step
        # A span's name must come from a small set, and steps' names hold turns and ids.
        name = f"{'attempt' if step is None else 'step'} {run.agent}"
        with tracer.start_as_current_span(
            name,
            graph_context(run.graph_id) if step is None else None,
            attributes=attributes,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield
            except BaseException as error:
                outcome = _outcome_of(error, run)
                span.set_attribute("graphfold.outcome", outcome)
                if outcome == "failed":
                    _record_error(span, error, capture_errors)
                raise
            span.set_attribute("graphfold.outcome", "completed")

    system.wrap_runs(span_around)


def _outcome_of(error: BaseException, run: Run) -> str:
    if BaseExceptionGroup("", [error]).subgroup(Suspended):
        return "waiting"
    if isinstance(error, Skip):
        return "skipped"
    return "interrupted" if run.cancelled.is_set() else "failed"


def _record_error(span: trace.Span, error: BaseException, with_content: bool) -> None:
    if isinstance(error, StepFailed):
        error = error.__cause__ or error
    kind = type(error)
    module = "" if kind.__module__ == "builtins" else f"{kind.__module__}."
    span.set_attribute("error.type", module + kind.__qualname__)
    span.set_status(trace.StatusCode.ERROR, str(error) if with_content else None)
    if with_content:
        span.record_exception(error)
