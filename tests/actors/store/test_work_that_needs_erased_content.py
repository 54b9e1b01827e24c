"""Work that comes to need erased content fails, and so can be redone, forgotten and pruned."""

import pytest
from support import refused
from support.audit import cli
from support.erasure import EVER
from support.hosting import drive, reasons

from graphfold.actors import System, Work
from graphfold.projections import verify

ran = []


def divide(run):
    ran.append(run.work_id)
    return 12 / run.args


def redo_above(graph):
    drive(graph, Work("a", "divide", args=1), Work("b", "divide", args=2, after=["a"]))
    graph.forget("b")
    graph.redo("a", args=3)


def redo_a_failure_above(graph):
    below = Work("b", "divide", args=2, after=["a"], replay="confirm")
    drive(graph, Work("a", "divide", args=0), below)
    graph.forget("b")
    graph.redo("a", args=3)


def replace_above(graph):
    drive(graph, Work("a", "divide", args=0), Work("b", "divide", args=2, after=["a"]))
    graph.forget("b")
    graph.schedule_update([Work("a2", "divide", args=3, replaces="a")])


@pytest.mark.parametrize("options", [{}, {"renderer": lambda instruction, inputs: instruction}])
@pytest.mark.parametrize("reopen", [redo_above, redo_a_failure_above, replace_above])
def test_forgotten_work_that_must_run_again_fails(open_system, reopen, options):
    system = open_system({"divide": divide}, **options)
    reopen(graph := system.graph("g"))
    ran_before = ran.count("b")
    result = drive(graph, Work("c", "divide", args=1, after=["b"]))
    assert (graph.work("b").state, reasons(result)) == ("failed", {"c": "upstream_failed"})
    assert ("was erased" in result.failures["b"], ran.count("b")) == (True, ran_before)
    with refused("content_erased"):
        graph.retry("b")
    graph.redo("b", instruction="", args=4)
    assert (drive(graph).status, graph.output("b")) == ("reconciled", 3)
    verify(system.log)


def test_it_holds_up_no_erasure(open_system):
    system = open_system({"divide": divide})
    redo_above(graph := system.graph("g"))
    drive(graph)
    assert graph.forget() > 0
    assert system.prune(EVER) == ["g"]


def test_work_whose_input_is_erased_runs_once_that_is_redone(open_system):
    graph = open_system({"divide": divide}).graph("g")
    drive(graph, Work("a", "divide", args=1))
    graph.forget("a")
    assert drive(graph, Work("b", "divide", args=2, after=["a"])).status == "failed"
    graph.redo("a", instruction="", args=3)
    assert (drive(graph).status, graph.output("b")) == ("reconciled", 6)


def test_in_a_copy_it_fails_without_waiting_for_a_person(log_path, tmp_path):
    with System(log_path, {"divide": divide}) as system:
        below = Work("b", "divide", args=2, after=["a"], replay="confirm")
        drive(system.graph("g"), Work("a", "divide", args=0), below)
        system.graph("g").forget("b")
    cli("backup", log_path, tmp_path / "copy")
    with System(tmp_path / "copy", {"divide": divide}) as system:
        system.graph("g").redo("a", args=1)
        assert list(drive(system.graph("g")).failures) == ["b"]
