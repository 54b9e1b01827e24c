"""`graphfold output`."""

import sys

from ..projections.content.work import look_up_output
from ..projections.explain.graphs import latest_graph, own_work, require_work
from ..projections.state.load import load_graph
from . import terminal
from .exits import reading
from .options import AsJson, GraphId, Log, OwnWork


def output(path: Log, graph: GraphId, work: OwnWork = None, as_json: AsJson = False) -> None:
    """A work item's result: text as it is, and anything else as JSON."""
    with reading(path, None, as_json) as log:
        state = load_graph(log, latest_graph(log, graph))
        value = look_up_output(
            state, require_work(state, work or own_work(state)).work_id, log.payload
        )()
        if as_json or not isinstance(value, str):
            terminal.json_line(value)
        elif sys.stdout.isatty():
            for line in value.removesuffix("\n").split("\n"):
                terminal.line(line)
        else:  # A file or a program gets the very text.
            sys.stdout.buffer.write(value.encode() + b"\n" * (not value.endswith("\n")))
