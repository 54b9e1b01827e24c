"""One graph as a self-contained HTML page.

All that the page says about the graph is worked out here, from the facts that `status` and `why`
print. Its script only looks that up by position, and draws it.
"""

import base64
import html
import re
from bisect import bisect_right
from collections import Counter
from importlib import resources
from itertools import accumulate
from string import Template
from typing import NamedTuple

import msgspec

from ...eventlog.jsonlines import UNSAFE_CHARACTERS
from ...eventlog.payloads import decode_value, digest
from ...eventlog.storage.reader import EventLog
from ...projections.explain.graphs import require_graph
from ...projections.explain.history import GraphHistory
from ...projections.explain.status import STATES_FROM_ITEMS
from ...projections.state.deferrals import describe
from ...projections.state.graph import GraphState
from ...projections.state.phases import State
from .details import CommandLine, InputText, Line, Row, RunTexts, StepFacts, TitledText, Version
from .shape import Box, Dependency, DrawnEdge, NotDrawn, PlacedUnit, choose_work, draw
from .slider import Bar, GraphRow, Slider, SliderStop
from .texts import Text

MAX_WORK = 2_000
# The ids of left-out work, which a search looks through, share this many characters.
ID_BUDGET = 4_000_000
_SCRIPTS = "mount pointer model graph timeline parts details summary panel address report"
_MOUNT = """const report = mountReport(
  document.querySelector(".report"), JSON.parse(document.getElementById("data").textContent));"""


class LeftOutWork(NamedTuple):
    """`position` is where it was added, and `state` its last. An id with no `command` is plain."""

    id: str
    position: int
    state: State
    command: str | None


# The page holds these as arrays, and their fields' names once.
_TABLES = (
    *(CommandLine, InputText, Line, TitledText, Row, RunTexts, StepFacts, Version, Text),
    *(Box, DrawnEdge, PlacedUnit, Dependency, NotDrawn, Bar, GraphRow, SliderStop, LeftOutWork),
)


def render_report(log: EventLog, graph_id: str) -> str:
    """The page, for the log as it is at the call. Write it out as UTF-8."""
    style, script = asset("report.css"), report_script() + _MOUNT
    return Template(asset("page.html")).substitute(
        title=html.escape(graph_id),
        markup=asset("report.html"),
        style=style,
        style_hash=csp_hash(style),
        script=script,
        script_hash=csp_hash(script),
        # With no "<" left in it, no text can end the element or open a comment.
        data=msgspec.json.encode(report_data(log, graph_id)).decode().replace("<", "\\u003c"),
    )


def report_script() -> str:
    """Defines `mountReport(root, data, links)`, for an element that holds report.html's markup.

    `links` gives the addresses of other graphs and of labels, where a page has any.
    """
    body = "\n".join(asset(f"{name}.js") for name in _SCRIPTS.split())
    unsafe = msgspec.json.encode(UNSAFE_CHARACTERS.pattern).decode()
    return (
        f'"use strict";\nconst UNSAFE_CHARACTERS = {unsafe};\n{asset("dom.js")}\n'
        f"function mountReport(root, data, links) {{\n{body}\nreturn start();\n}}\n"
    )


def report_data(log: EventLog, graph_id: str) -> dict[str, object]:
    """All that the script shows, to be encoded by msgspec."""
    require_graph(log, graph_id)
    position, head = log.tip()
    final = GraphHistory(log, graph_id)
    troubled = {
        entry.work_id or ""
        for event in final.replay(position)
        for entry in final.entries(event)
        if entry.category
    }
    shown = choose_work(final.state, troubled, MAX_WORK)
    slider = Slider(log, graph_id, final.state.position, shown)
    details, nodes = slider.details, final.state.nodes
    work = [details.of_work(nodes[each]) | {"rows": slider.rows_of(each)} for each in shown]
    texts = details.texts.load()
    return {
        "graph": graph_id,
        "log": {"position": position, "head": head.hex()},
        "fields": {kind.__name__: list(map(_camel_case, kind.__annotations__)) for kind in _TABLES},
        "run": _run(final),
        "labels": labels_of(log, final.state),
        "statesFromItems": STATES_FROM_ITEMS,
        "work": work,
        "drawing": draw(final, shown, [s.position for s in slider.stops]),
        "stops": slider.stops,
        "graphRows": slider.graph_rows,
        "attempts": slider.bars,
        "notable": slider.notable,
        "leftOut": _left_out(final, shown, troubled, slider),
        "texts": texts,
        "phrases": list(details.phrases),
        "commands": list(details.texts.commands),
        "whyCommand": details.why_command("WORK").rsplit("WORK", 1),
        "eventsCommand": details.events_command(),
    }


def labels_of(log: EventLog, state: GraphState) -> dict[str, str]:
    return decode_value(log.payload(*state.labels_at)) if state.labels else {}


def _run(history: GraphHistory) -> dict[str, object] | None:
    state = history.state
    if (run := state.run) is None:
        return None
    caller = history.request_for(state.nodes[run.work_id]).caller
    return {
        "id": run.run,
        "turn": run.turns + 1,
        "forkedFrom": run.forked_from,
        "previous": caller.graph_id if caller and run.turns else None,
        "next": state.next_graph,
    }


def _left_out(
    final: GraphHistory, shown: dict[str, int], troubled: set[str], slider: Slider
) -> dict[str, object]:
    work = [
        LeftOutWork(
            work_id,
            final.added_at[work_id],
            describe(final.state, node).state,
            None
            if re.fullmatch(r"\w[\w./-]*", work_id, re.ASCII)
            else slider.details.why_command(work_id),
        )
        for work_id, node in final.state.nodes.items()
        if work_id not in shown
    ]
    sizes = (len(each.id) + len(each.command or "") for each in work)
    named = bisect_right(list(accumulate(sizes)), ID_BUDGET)
    return {
        "work": work[:named],
        "unnamed": len(work) - named,
        "states": Counter(each.state for each in work),
        "troubled": sum(each.id in troubled for each in work),
        "events": slider.skipped_events,
        "busy": slider.left_out_spans(),
    }


def _camel_case(name: str) -> str:
    return re.sub("_(.)", lambda found: found[1].upper(), name)


def asset(name: str, folder: str = "report") -> str:
    return resources.files(f"graphfold.cli.{folder}").joinpath("assets", name).read_text("utf-8")


def csp_hash(text: str) -> str:
    return "sha256-" + base64.b64encode(digest(text.encode())).decode()
