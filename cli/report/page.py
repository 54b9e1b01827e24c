"""One graph as a self-contained HTML page.

All that the page says about the graph is worked out here, by the real fold. Its script only looks
that up by position, and draws it.
"""

import base64
import html
from importlib import resources
from string import Template

import msgspec

from ...eventlog.payloads import digest
from ...eventlog.storage.reader import EventLog
from ...projections.audit.graphs import load_progress, require_graph
from ...projections.replay import pages_until
from .details import Texts, work_details
from .history import REASONS, History
from .shape import choose_work, draw

MAX_WORK = 2_000
_SCRIPTS = ("model", "graph", "timeline", "details", "report")


def render_report(log: EventLog, graph_id: str) -> str:
    """The page, for the log as it is at the call. Write it out as UTF-8."""
    require_graph(log, graph_id)
    position, head = log.tip()
    final = load_progress(log, graph_id, position)
    shown = choose_work(final, MAX_WORK)
    texts = Texts()
    history = History(final, shown)
    for page in pages_until(log, graph_id, final.position):
        history.apply(page)
    work = [
        work_details(final.nodes[work_id], history.rows[work_id], history.diary, texts)
        for work_id in shown
    ]
    data = {
        "graph": graph_id,
        "log": {"position": position, "head": head.hex()},
        "work": work,
        "drawing": draw(final, shown, history.added_at),
        "steps": history.steps,
        "standings": history.standings,
        "attempts": history.attempts,
        "reasons": REASONS,
        "leftOut": {"work": history.left_out_work(), "events": history.left_out_events},
        "texts": texts.load(log.payload),
    }
    return _page(graph_id, data)


def _page(graph_id: str, data: object) -> str:
    style = _asset("report.css")
    script = '"use strict";\n' + "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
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
