"""A disk with room for small writes, and not for one result."""

import pytest
from faults.processes import run_child
from faults.test_full_disk import disk_full_at
from support import PATIENCE, refused, wait_for
from support.hosting import drive

from graphfold.actors import Stop, System, Work
from graphfold.projections import replay, verify

ROOM = 4 << 20
AGENTS = {
    "result": lambda run: "x" * 2 * ROOM,
    "step": lambda run: len(run.step("large", lambda: "x" * 2 * ROOM)),
    "small": lambda run: run.work_id,
}


def other_graphs_go_on_and_a_stop_frees_its_own(path, agent):
    with System(path, AGENTS, max_concurrency=2) as system, disk_full_at(ROOM):
        graph = system.graph("g")
        with refused("log_write_failed"):
            drive(graph, Work("large", agent))
        for n in range(5):
            assert drive(system.graph(f"other{n}"), Work("w", "small")).status == "reconciled"

        graph.schedule_update([Work("instead", "small")], [Stop("large")])
        wait_for(graph, "completed", "instead")
        wait_for(graph, "cancelled", "large")
        result = graph.reconcile_and_wait(PATIENCE)
        assert (result.status, result.stops) == ("reconciled", {"large": "stopped"})
        assert replay(system.log, "g") == graph.view()
        verify(system.log)


@pytest.mark.parametrize("agent", ["result", "step"])
def test_other_graphs_go_on_and_a_stop_frees_its_own(log_path, agent):
    run_child(other_graphs_go_on_and_a_stop_frees_its_own, log_path, agent)
