"""OpenTelemetry spans for a system's attempts and steps."""

import asyncio
import hashlib
import json
import re
import threading
from collections.abc import Generator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

from ..actors import AsyncSystem, Run, Skip, StepFailed, Suspended, System
from ..eventlog import EventLog
from .extras import needs_extra

with needs_extra("opentelemetry"):
    from opentelemetry import trace
    from opentelemetry.context import Context

__all__ = ["instrument"]

_GRAPHS_REMEMBERED = 1024
# How an update's source names the span in which it was submitted.
_TRACEPARENT = re.compile(r" traceparent=00-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})$")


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
    trace_of = lru_cache(_GRAPHS_REMEMBERED)(partial(_GraphTrace, system.log))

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
        graph = trace_of(run.graph_id) if step is None else None
        provider = tracer_provider or trace.get_tracer_provider()
        with tracer.start_as_current_span(
            name,
            graph and graph.parent(provider, name, attributes),
            attributes=attributes,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            if graph and span.is_recording() and (submitter := graph.submitter(run.work_id)):
                span.add_link(submitter)
            try:
                yield
            except BaseException as error:
                outcome = _outcome_of(error, run, step)
                span.set_attribute("graphfold.outcome", outcome)
                if outcome == "failed":
                    _record_error(span, error, capture_errors)
                raise
            span.set_attribute("graphfold.outcome", "completed")

    system.wrap_runs(span_around)


class _GraphTrace:
    """Every process derives it from the log, so a restart stays in the trace."""

    def __init__(self, log: EventLog, graph_id: str) -> None:
        first = next(iter(log.frames(graph_id)))
        identity = json.dumps([graph_id, first.position, first.time, first.previous_hash.hex()])
        digest = hashlib.sha256(identity.encode()).digest()
        self._trace_id, self._span_id = int.from_bytes(digest[:16]), int.from_bytes(digest[16:24])
        self._frames_after = partial(log.frames, graph_id)
        self._lock = threading.Lock()
        self._position = 0
        # The work of an update whose closing event is yet to be read.
        self._added: list[str] = []
        self._submitters: dict[str, trace.SpanContext] = {}

    def parent(self, provider: object, name: str, attributes: dict[str, str | int]) -> Context:
        """It stands for the trace's root, so the sampler decides on it as on any root."""
        sampler: Any = getattr(provider, "sampler", None)
        result = sampler and sampler.should_sample(
            Context(), self._trace_id, name, trace.SpanKind.INTERNAL, attributes
        )
        flags = trace.TraceFlags(result is None or result.decision.is_sampled())
        state = result and result.trace_state
        parent = trace.SpanContext(self._trace_id, self._span_id, True, flags, state)
        return trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())

    def submitter(self, work_id: str) -> trace.SpanContext | None:
        with self._lock:
            if work_id not in self._submitters:
                for frame in self._frames_after(self._position):
                    for event in frame.events:
                        self._read(event)
                    self._position = frame.last_position
            return self._submitters.get(work_id)

    def _read(self, event: Any) -> None:
        kind = event.__struct_config__.tag
        if kind.startswith("work_added"):
            self._added.append(event.work_id)
        elif kind == "item_added" and event.group_id in self._submitters:
            self._submitters[event.work_id] = self._submitters[event.group_id]
        elif kind == "schedule_updated":
            if found := _TRACEPARENT.search(event.source.turn_id):
                trace_id, span_id, flags = (int(part, 16) for part in found.groups())
                submitter = trace.SpanContext(trace_id, span_id, True, trace.TraceFlags(flags))
                self._submitters |= dict.fromkeys(self._added, submitter)
            self._added.clear()


def _outcome_of(error: BaseException, run: Run, step: str | None) -> str:
    if BaseExceptionGroup("", [error]).subgroup(Suspended):
        return "waiting"
    if isinstance(error, Skip):
        return "skipped"
    is_given_up = step is not None and isinstance(error, asyncio.CancelledError)
    return "interrupted" if is_given_up or run.cancelled.is_set() else "failed"


def _record_error(span: trace.Span, error: BaseException, with_content: bool) -> None:
    if isinstance(error, StepFailed):
        error = error.__cause__ or error
    kind = type(error)
    if isinstance(error, StepFailed):  # From the log. Its last base is the original's class.
        kind = kind if kind is StepFailed else kind.__bases__[-1]
    module = "" if kind.__module__ == "builtins" else f"{kind.__module__}."
    span.set_attribute("error.type", module + kind.__qualname__)
    span.set_status(trace.StatusCode.ERROR, str(error) if with_content else None)
    if with_content:
        span.record_exception(error)
