"""Graphs that the report's tests share."""

import json
import math
import re
from types import SimpleNamespace

from graphfold.actors import Fatal, Retry, Stop, System, Work
from graphfold.cli.report.page import render_report
from graphfold.eventlog import EventLog
from graphfold.projections import replay
from graphfold.projections.explain.status import graph_status

HOSTILE_TEXT = (
    "</script><script>window.owned = 1</script><!-- <script> \u2028\u2029 $script ${data} "
    '<img src=x onerror="window.owned = 1"> &amp; \\u003c 雪 🙂'
)
HOSTILE_IDS = ["__proto__", "constructor", "</script><b>", "<!--", "a\u2028b", "\"'&", "雪" * 256]


def page_of(path, graph_id="g"):
    with EventLog.open(path, readonly=True) as log:
        return render_report(log, graph_id)


def data_of(page):
    return json.loads(re.search('<script id="data"[^>]*>(.*?)</script>', page, re.DOTALL)[1])


def table(data, kind, rows):
    """Rows of the page's data, with their fields by name."""
    return [SimpleNamespace(**dict(zip(data["fields"][kind], row, strict=True))) for row in rows]


def work_of(data, work_id):
    return next(work for work in data["work"] if work["id"] == work_id)


def graph_row_at(data, position=math.inf):
    return [row for row in table(data, "GraphRow", data["graphRows"]) if row.position <= position][
        -1
    ]


def rows_at(data, position=math.inf):
    """Work id → its row, for the work that is in the graph at the position."""
    mode = graph_row_at(data, position).mode
    found = {w["id"]: row for w in data["work"] for row in w["rows"][mode] if row[0] <= position}
    return dict(zip(found, table(data, "Row", found.values()), strict=True))


def text_of(data, number):
    return table(data, "Text", [data["texts"][number]])[0]


def notable_in(data, category):
    lines = table(data, "Line", data["notable"])
    return [(line.workId, line.title, line.remark) for line in lines if line.category == category]


def assert_agrees_with_replay(path, unnamed=None):
    """At every stop of the slider, with `replay` and with `status`. Returns the reasons it met.

    `unnamed` is a detail that may stand in for any other.
    """
    data = data_of(page_of(path))
    reasons = set()
    with EventLog.open(path, readonly=True) as log:
        assert data["stops"][-1][0] == replay(log, "g").position
        for position, *_ in data["stops"]:
            rows = rows_at(data, position)
            status = graph_status(log, "g", at=position)
            replayed = {work.work_id: work for work in replay(log, "g", position).readiness.work}
            if not data["leftOut"]["work"]:
                assert rows.keys() == replayed.keys(), position
            for work in (work for work in status.work if work.work_id in rows):
                row, place = rows[work.work_id], (position, work.work_id)
                expected = replayed[work.work_id]
                assert (row.state, row.attempts) == (expected.state, expected.attempts), place
                assert (row.error is None) == (work.error is None), place
                if work.error is not None:
                    assert text_of(data, row.error).start.startswith(work.error), place
                if work.state != "failed":
                    assert data["phrases"][row.detail] in (work.detail, unnamed), place
                reasons.add(expected.deferred and expected.deferred.reason)
            left_out = sum(graph_row_at(data, position).leftOut.values())
            assert len(rows) + left_out == len(replayed), position
    return reasons - {None}


def run_graph(path, works, graph_id="g", **options):
    with System(path, agents=AGENTS, **options) as system:
        system.graph(graph_id).schedule_update(add_work=works)
        system.graph(graph_id).reconcile_and_wait()


def echo(run):
    return f"did {run.instruction or run.work_id}"


def emit_keys(run):
    for key in run.args:
        run.emit(f"value of {key}", key=key)


def flaky(run):
    run.note({"cost": 3})
    if run.attempt == 1:
        raise ConnectionError("the line dropped")
    return {"answer": 42}


def picky(run):
    if run.key in (None, "bad"):
        raise Fatal(run.instruction or "cannot be done")
    return run.key


AGENTS = {"echo": echo, "emit_keys": emit_keys, "flaky": flaky, "picky": picky}


def run_rich_graph(path):
    """Every state and every kind of edge, with another graph's events in between."""
    with System(path, agents=AGENTS) as system:
        graph = system.graph("g")
        graph.schedule_update(
            add_work=[
                Work("list", "emit_keys", args=["one", "two", "bad"]),
                Work("read", "picky", each="list"),
                Work("sum", "echo", after=["read"], join="all_settled"),
                Work("fetch", "flaky", "get the figures", retry=Retry(2, delay=0)),
                Work("draft", "picky", after=["fetch"]),
                Work("edit", "echo", after=["draft", "sum"]),
                Work("publish", "echo", after=["edit"], approval=True),
                Work("announce", "echo", after=["publish"]),
                Work("print", "echo", after=["publish"]),
            ],
            by="planner",
            reason="the weekly issue",
        )
        graph.reconcile_and_wait()
        system.graph("other").schedule_update(add_work=[Work("elsewhere", "echo")])
        system.graph("other").reconcile_and_wait()
        graph.retry("draft", by="operator")
        graph.reconcile_and_wait()
        graph.schedule_update(
            add_work=[
                Work("redraft", "echo", after=["fetch"], replaces="draft"),
                Work("ask-again", operator="fetch", retry=Retry(2, delay=0)),
            ],
            stop=[Stop("print", "no paper")],
            by="editor",
        )
        graph.reconcile_and_wait()


def run_hostile_graph(path):
    works = [Work(work_id, "echo", HOSTILE_TEXT) for work_id in HOSTILE_IDS]
    works += [
        Work("keys", "emit_keys", args=HOSTILE_IDS[:4], after=HOSTILE_IDS),
        Work("items", "echo", each="keys"),
        Work("error", "picky", HOSTILE_TEXT),
        Work("long", "echo", "start " + "x" * 50_000 + " end"),
    ]
    run_graph(path, works, "</title><script>window.owned = 1</script>")
    return "</title><script>window.owned = 1</script>"


def wide_work(count):
    """That many items in all: a fan-out, its join, and a failure added last."""
    leaves = [Work(f"leaf-{n}", "echo", after=["root"]) for n in range(count - 3)]
    join = Work("join", "echo", after=[leaf.work_id for leaf in leaves])
    return [Work("root", "echo"), *leaves, join, Work("broken", "picky")]
