"""Committed events as lines for the standard `logging` module."""

import logging

from ...eventlog import events as ev
from ...eventlog.errors import Erased, Pruned
from ...eventlog.frames import Frame
from ...projections.content.failures import ReadPayload, decode_failure
from ...projections.content.timeline import holds_error, kind_of
from ...projections.explain.path_changes import both_sides
from .logs import logger

_ALWAYS_TROUBLE = frozenset(
    {ev.DispatchFailed, ev.ProvisionDeferred, ev.WakeExhausted, ev.PathChanged, ev.AnswerSetAside}
)


def log_events(frames: list[Frame], read: ReadPayload) -> None:
    """Trouble is a warning, with its error. Every other event is a debug line."""
    if not logger.isEnabledFor(logging.WARNING):
        return
    everything = logger.isEnabledFor(logging.DEBUG)
    for frame in frames:
        for position, event in enumerate(frame.events, frame.position):
            if type(event) is ev.RuntimeEvent:
                is_trouble = event.facet == "failed"
            elif type(event) is ev.AttemptRearmed:
                is_trouble = event.cause in ("failed", "timeout", "lost", "outcome_unknown")
            else:
                is_trouble = type(event) in _ALWAYS_TROUBLE
            if is_trouble:
                try:
                    payload = (
                        read(position, ev.payload_digest(event)) if holds_error(event) else None
                    )
                except (Erased, Pruned):  # Right after it was committed.
                    payload = None
                error = "" if payload is None else f": {str(decode_failure(payload))!r}"
                logger.warning("%s%s", _line(frame.graph_id, event), error)
            elif everything:
                logger.debug("%s", _line(frame.graph_id, event))


def _line(graph_id: str, event: ev.Event) -> str:
    work_id = getattr(event, "work_id", None)
    subject = f"graph {graph_id!r}" if work_id is None else f"graph {graph_id!r}, work {work_id!r}"
    if isinstance(event, ev.AttemptRearmed):
        return f"{subject}: attempt {event.attempt} ended ({event.cause})"
    if isinstance(event, ev.PathChanged):
        sides = both_sides(event.change, repr(event.recorded), repr(event.wanted))
        return f"{subject}: path_changed: {sides}. `graphfold inbox` lists the ways out"
    if isinstance(event, ev.AnswerSetAside):
        return f"{subject}: the answer to {event.name!r} does not fit, and was set aside"
    return f"{subject}: {kind_of(event)}"
