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
from ...eventlog.payloads import digest
from ...eventlog.storage.reader import EventLog
from ...projections.explain.graphs import require_graph
from ...projections.explain.history import GraphHistory
from ...projections.explain.status import STATES_FROM_ITEMS
from ...projections.state.deferrals import describe
from ...projections.state.phases import State
from .details import CommandLine, InputText, Line, Row, RunTexts, TitledText, Version
from .shape import Box, Dependency, DrawnEdge, NotDrawn, PlacedUnit, choose_work, draw
from .slider import Bar, GraphRow, Slider, SliderStop
from .texts import Text

MAX_WORK = 2_000
# The ids of left-out work, which a search looks through, share this many characters.
ID_BUDGET = 4_000_000
_SCRIPTS = "dom pointer model graph timeline parts details summary panel address report"


class LeftOutWork(NamedTuple):
    """`position` is where it was added, and `state` its last."""

    id: str
    position: int
    state: State


# The page holds these as arrays, and their fields' names once.
_TABLES = (
    *(CommandLine, InputText, Line, TitledText, Row, RunTexts, Version, Text),
    *(Box, DrawnEdge, PlacedUnit, Dependency, NotDrawn, Bar, GraphRow, SliderStop, LeftOutWork),
)


def render_report(log: EventLog, graph_id: str) -> str:
    """The page, for the log as it is at the call. Write it out as UTF-8."""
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
    data = {
        "graph": graph_id,
        "log": {"position": position, "head": head.hex()},
        "fields": {kind.__name__: list(map(_camel_case, kind.__annotations__)) for kind in _TABLES},
        "unsafeCharacters": UNSAFE_CHARACTERS.pattern,
        "statesFromItems": STATES_FROM_ITEMS,
        "work": work,
        "drawing": draw(final, shown, [s.position for s in slider.stops]),
        "stops": slider.stops,
        "graphRows": slider.graph_rows,
        "attempts": slider.bars,
        "notable": slider.notable,
        "leftOut": _left_out(final, shown, troubled) | {"events": slider.skipped_events},
        "texts": texts,
        "phrases": list(details.phrases),
        "commands": list(details.texts.commands),
        "whyCommand": details.why_command("WORK"),
        "eventsCommand": details.events_command(),
    }
    return _page(graph_id, data)


def _left_out(final: GraphHistory, shown: dict[str, int], troubled: set[str]) -> dict[str, object]:
    work = [
        LeftOutWork(work_id, final.added_at[work_id], describe(final.state, node).state)
        for work_id, node in final.state.nodes.items()
        if work_id not in shown
    ]
    named = bisect_right(list(accumulate(len(each.id) for each in work)), ID_BUDGET)
    return {
        "work": work[:named],
        "unnamed": len(work) - named,
        "states": Counter(each.state for each in work),
        "troubled": sum(each.id in troubled for each in work),
    }


def _camel_case(name: str) -> str:
    return re.sub("_(.)", lambda found: found[1].upper(), name)


def _page(graph_id: str, data: object) -> str:
    style = _asset("report.css")
    script = '"use strict";\n' + "\n".join(_asset(f"{name}.js") for name in _SCRIPTS.split())
    return Template(_asset("report.html")).substitute(
        title=html.escape(graph_id),
        style=style,
        style_hash=_csp_hash(style),
        script=script,
        script_hash=_csp_hash(script),
        # With no "<" left in it, no text can end the element or open a comment.
        data=msgspec.json.encode(data).decode().replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return resources.files(__name__.rpartition(".")[0]).joinpath("assets", name).read_text("utf-8")


def _csp_hash(text: str) -> str:
    return "sha256-" + base64.b64encode(digest(text.encode())).decode()
