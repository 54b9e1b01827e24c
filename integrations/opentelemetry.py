"""OpenTelemetry spans for a system's attempts and steps, and its metrics."""

import asyncio
import hashlib
import json
import re
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any

from ..actors import AsyncSystem, Run, Skip, Stats, StepFailed, Suspended, System
from ..eventlog import EventLog, GraphError
from .extras import needs_extra

with needs_extra("opentelemetry"):
    from opentelemetry import metrics, trace
    from opentelemetry.context import Context

__all__ = ["instrument"]

_GRAPHS_REMEMBERED = 1024
_STATES = "running", "waiting", "completed", "failed", "cancelled"
# The SDK's own buckets are for milliseconds.
_SECONDS = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300]
# How an update's source names the span in which it was submitted.
_TRACEPARENT = re.compile(r" traceparent=00-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})$")


def instrument(
    system: System | AsyncSystem,
    tracer_provider: trace.TracerProvider | None = None,
    *,
    capture_errors: bool = False,
    meter_provider: metrics.MeterProvider | None = None,
    labels: Iterable[str] = (),
) -> None:
    """Gives each attempt and step that begins from now on a span, which is current inside it.

    Spans hold ids and names only. `capture_errors` adds errors' messages and tracebacks.
    It also reports metrics. Those of steps get the values of the `labels` that are named.
    """
    tracer = trace.get_tracer("graphfold", tracer_provider=tracer_provider)
    step_duration = _measure(system, metrics.get_meter("graphfold", meter_provider=meter_provider))
    wanted = [labels] if isinstance(labels, str) else list(labels)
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

    @contextmanager
    def time_step(run: Run, step: str | None) -> Generator[None]:
        attributes, began = {"graphfold.agent.name": run.agent}, time.monotonic()
        try:
            yield
        except BaseException as error:
            attributes["graphfold.outcome"] = _outcome_of(error, run, step)
            if attributes["graphfold.outcome"] == "failed":
                attributes["error.type"] = _type_of(error)
            raise
        finally:
            if step is not None:
                took = time.monotonic() - began
                known = trace_of(run.graph_id).labels() if wanted else {}
                attributes |= {f"graphfold.label.{n}": known[n] for n in wanted if n in known}
                step_duration.record(took, {"graphfold.outcome": "completed"} | attributes)

    system.wrap_runs(span_around)
    system.wrap_runs(time_step)


def _measure(system: System | AsyncSystem, meter: metrics.Meter) -> metrics.Histogram:
    """Gives the histogram of steps."""
    histogram = partial(meter.create_histogram, explicit_bucket_boundaries_advisory=_SECONDS)
    commits = histogram("graphfold.commit.duration", "s", "Until what runs did is durable.")

    def observe(read: Callable[[Stats], dict[Any, Any]], by: str = "") -> list[metrics.CallbackT]:
        def callback(_: metrics.CallbackOptions) -> Iterator[metrics.Observation]:
            with suppress(GraphError):  # The system is closed.
                stats, seconds = system.take_metrics()
                for each in seconds:
                    commits.record(each)
                for key, value in read(stats).items() if stats else ():
                    yield metrics.Observation(value, {by: key} if by else None)

        return [callback]

    system.take_metrics()
    count, gauge = meter.create_observable_up_down_counter, meter.create_observable_gauge
    states = observe(lambda s: {name: s.counts[name] for name in _STATES}, "graphfold.run.state")
    count("graphfold.run.count", states, "{run}", "Runs and graphs in the log.")
    reasons = observe(lambda stats: stats.waiting, "graphfold.wait.reason")
    count("graphfold.run.waiting", reasons, "{run}", "Runs and graphs that wait.")
    age = observe(lambda stats: {"": stats.oldest_due})
    gauge("graphfold.work.due.age", age, "s", "How long the oldest due work has not run.")
    count("graphfold.log.size", observe(lambda stats: {"": stats.log_bytes}), "By", "Its file.")
    return histogram("graphfold.step.duration", "s", "Each call of a step's function.")


class _GraphTrace:
    """Every process derives it from the log, so a restart stays in the trace."""

    def __init__(self, log: EventLog, graph_id: str) -> None:
        first = next(iter(log.frames(graph_id)))
        identity = json.dumps([graph_id, first.position, first.time, first.previous_hash.hex()])
        digest = hashlib.sha256(identity.encode()).digest()
        self._trace_id, self._span_id = int.from_bytes(digest[:16]), int.from_bytes(digest[16:24])
        self._frames_after = partial(log.frames, graph_id)
        self._payload = log.payload
        self._labels: Callable[[], bytes | None] = bytes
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
                self._catch_up()
            return self._submitters.get(work_id)

    def labels(self) -> dict[str, str]:
        with self._lock, suppress(GraphError):  # They were erased.
            self._catch_up()
            return json.loads(self._labels() or "{}")
        return {}

    def _catch_up(self) -> None:
        for frame in self._frames_after(self._position):
            for position, event in enumerate(frame.events, frame.position):
                self._read(event, position)
            self._position = frame.last_position

    def _read(self, event: Any, position: int) -> None:
        kind = event.__struct_config__.tag
        if kind == "labelled":
            self._labels = partial(self._payload, position, event.payload)
        elif kind.startswith("work_added"):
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
    span.set_attribute("error.type", _type_of(error))
    error = _original(error)
    span.set_status(trace.StatusCode.ERROR, str(error) if with_content else None)
    if with_content:
        span.record_exception(error)


def _original(error: BaseException) -> BaseException:
    return error.__cause__ or error if isinstance(error, StepFailed) else error


def _type_of(error: BaseException) -> str:
    kind = type(_original(error))
    if issubclass(kind, StepFailed):  # From the log. Its last base is the original's class.
        kind = kind if kind is StepFailed else kind.__bases__[-1]
    return ("" if kind.__module__ == "builtins" else f"{kind.__module__}.") + kind.__qualname__
