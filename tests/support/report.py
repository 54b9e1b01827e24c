"""Graphs that the report's tests share."""

import json
import re

from graphfold.actors import Fatal, Retry, Stop, System, Work
from graphfold.cli.report.page import render_report
from graphfold.eventlog import EventLog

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
