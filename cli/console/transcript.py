"""What a graph was told and what it has said, in order."""

from itertools import groupby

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
    found: list[tuple[int, str, bytes | None, object]] = [
        (each.position, "stream", each.digest, (work_id, each.step))
        for work_id in state.streams
        for each in streams.counted(state, work_id)
    ]
    for frame in log.frames(state.graph_id):
        for position, event in enumerate(frame.events, frame.position):
            if isinstance(event, ev.Posted) and not event.returned_from:
                found.append((position, "message", event.payload, position))
            elif isinstance(event, ev.RuntimeEvent) and event.facet == "emitted" and not event.key:
                found.append((position, "emit", event.payload, position))
    said, node = list[tuple[int, str, str]](), state.run and state.nodes[state.run.work_id]
    if node and state.run and not state.run.turns and not is_erased(state, node):
        said.append((node.spec_position, "message", _lines(args_of(node, log.payload))))
    if node and node.terminal and node.terminal.event.facet == "completed":
        found.append((node.terminal.position, "result", node.terminal.event.payload, None))
    found = sorted(each for each in found if each[0] not in state.erased)
    for group in [list(group) for _, group in groupby(found, lambda each: each[3])][-MAX_SAID:]:
        values = (decode_value(log.payload(at, payload)) for at, _, payload, _ in group)
        text = "".join(each if isinstance(each, str) else _lines(each) for each in values)
        said.append((*group[0][:2], text_of(text)))
    return [each for each in said if each[2]]


def _lines(value: object) -> str:
    return "".join(f"{name}: {text}\n" if name else f"{text}\n" for name, text in fields_of(value))
