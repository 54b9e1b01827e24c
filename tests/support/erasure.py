"""Logs to erase from, and ways to look into what is left."""

import math

from graphfold.actors import System, Work
from graphfold.eventlog import EventLog

# Later than any event.
EVER = math.ldexp(1, 40)
AGENTS = {"echo": lambda run: f"notes on {run.instruction}"}


def run_graph(system, graph_id, *work):
    graph = system.graph(graph_id)
    graph.schedule_update(list(work) or [Work("w", "echo", f"the topic of {graph_id}")])
    graph.reconcile_and_wait()
    return graph


def write_interleaved(path):
    """`a` and `b` have ended and `kept` has not. Their frames take turns. Returns the head."""
    with System(path, AGENTS) as system:
        system.graph("kept").schedule_update([Work("gate", "echo", approval=True)])
        for number in range(3):
            for graph_id in ("a", "b", "kept") if number else ("b", "a", "kept"):
                run_graph(system, graph_id, Work(f"w{number}", "echo", f"the topic of {graph_id}"))
    return head_of(path)


def head_of(path):
    with EventLog.open(path, readonly=True) as log:
        return log.head


def prune(path, archive=None):
    with System(path, AGENTS) as system:
        return system.prune(EVER, archive=archive, by="ops", reason="retention")


def files_with(path, text):
    files = [file for file in path.rglob("*") if file.is_file()]
    assert files
    return [file.name for file in files if text.encode() in file.read_bytes()]
