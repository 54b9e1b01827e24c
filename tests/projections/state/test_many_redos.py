"""Loading a graph costs the same for each redo, however many came before."""

import sys

import pytest
from support.hosting import drive

from graphfold.actors import Work
from graphfold.projections.state.load import load_graph

AGENTS = {
    "plain": lambda run: run.args,
    "parent": lambda run: run.call("help", Work("child", "plain", args=run.args)),
    "source": lambda run: run.emit(run.args, key="same") and None,
}


def calls_to_load(log, graph_id):
    calls = []
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    try:
        load_graph(log, graph_id)
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize("agent", AGENTS)
def test_a_later_redo_takes_no_more_calls_than_an_early_one(open_system, agent):
    system = open_system(AGENTS)
    graph = system.graph("g")
    drive(graph, Work("w", agent, args=0), Work("all", "plain", each="w"))
    calls = [calls_to_load(system.log, "g")]
    for number in range(1, 91):
        graph.redo("w", args=number)
        assert drive(graph).status == "reconciled"
        if not number % 30:
            calls.append(calls_to_load(system.log, "g"))
    assert calls[3] - calls[2] < 1.05 * (calls[1] - calls[0])
