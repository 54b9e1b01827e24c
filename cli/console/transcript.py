"""What a graph was told and what it has said, in order."""

from ...eventlog import EventLog
from ...eventlog import events as ev
from ...eventlog.payloads import decode_value
from ...projections.content.values import args_of
from ...projections.content.work import is_erased
from ...projections.state import streams
from ...projections.state.graph import GraphState
from .cards import fields_of, text_of

MAX_SAID = 100


def said_in(log: EventLog, state: GraphState) -> list[tuple[int, str, str]]:
    """Positions, kinds and texts. Streamed text that still counts is joined step by step."""
    counted = {each.position for work in state.streams for each in streams.counted(state, work)}
    node, last_message = state.run and state.nodes[state.run.work_id], 0
    ended_at = node and node.terminal and node.terminal.position
    # The kind, a heading, and the places of the pieces.
    parts: dict[object, tuple[str, str, list[tuple[int, bytes | None]]]] = {}
    for frame in log.frames(state.graph_id):
        for at, event in enumerate(frame.events, frame.position):
            if at in state.erased:
                continue
            if isinstance(event, ev.Posted) and not event.returned_from:
                parts[at], last_message = ("message", "", [(at, event.payload)]), at
            elif isinstance(event, ev.RuntimeEvent):
                heading = "" if node and node.work_id == event.work_id else f"{event.work_id}\n"
                if at in counted:
                    key = event.work_id, event.key or last_message
                    parts.setdefault(key, ("stream", heading, []))[2].append((at, event.payload))
                elif event.facet == "emitted" and not event.key:
                    parts[at] = "emit", heading, [(at, event.payload)]
                elif event.facet == "completed" and at == ended_at:
                    parts[at] = "result", "", [(at, event.payload)]
    said = list[tuple[int, str, str]]()
    if node and state.run and not state.run.turns and not is_erased(state, node):
        said.append((state.first_position, "message", _lines(args_of(node, log.payload))))
    for kind, heading, places in list(parts.values())[-MAX_SAID:]:
        text = "".join(_lines(decode_value(log.payload(*place))) for place in places)
        said.append((places[0][0], kind, text_of(heading + text)))
    return [each for each in said if each[2]]


def _lines(value: object) -> str:
    if isinstance(value, str):
        return text_of(value)
    return "".join(f"{name}: {text}\n" if name else f"{text}\n" for name, text in fields_of(value))
