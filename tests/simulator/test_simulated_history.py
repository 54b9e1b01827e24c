"""Scenes of a run's history that are too rare to leave to chance. The oracle judges these too."""

import itertools

import pytest
from simulator.agents import Part
from simulator.quiet import part, quiet_world

from graphfold.actors import Work

SCRIPT = [part("step", "s1"), part("answer", "q1"), part("step", "s2")]
EDITS = {
    "new_step": [part("step", "s4"), *SCRIPT],
    "returned": SCRIPT[:1],
    "other_question": [SCRIPT[0], Part("answer", "q1", ask=b'"and now?"'), SCRIPT[2]],
}


@pytest.mark.parametrize("way_out", ["confirm", "redo", "roll back"])
@pytest.mark.parametrize("change", EDITS)
def test_an_edit_is_caught_before_any_effect_and_each_way_out_leads_on(change, way_out):
    world = quiet_world(0)
    graph = world.oracle.graphs["g"]
    world.executor.scripts["g", "w"] = SCRIPT
    world.people.update(graph, [Work("w", "fast")])
    world.run_until_rest()
    work = graph.work["w"]
    world.executor.scripts["g", "w"] = EDITS[change]
    world.oracle.history.on_edit("g", "w")
    world.people.answer(graph, work, "q1")
    world.run_until_rest()
    assert (graph.state(work), world.tally["step called"]) == ("path_changed", 1)

    script = EDITS[change]
    if way_out == "confirm":
        world.people.decide_on(graph, "confirm", work)
    elif way_out == "redo":
        world.people.redo_work(graph, "w")
    else:
        script = world.executor.scripts["g", "w"] = SCRIPT
        world.people.wait(graph)
    world.run_until_rest()
    world.settle()
    assert graph.state(work) == "completed"
    assert world.tally["path_changed"] == world.tally[f"path changed: {change}"] == 1
    steps = sum(each.kind == "step" for each in script)
    assert world.tally["step called"] == steps + (way_out == "redo")


@pytest.mark.parametrize("executor", ["local", "dying"])
def test_no_report_is_lost_or_repeated_whenever_a_pause_comes(executor):
    reports = [part("report", facet) for facet in ("noted", "emitted", "partial")]
    script = [*reports, part("spend", "spend"), part("step", "s1"), part("step", "s2")]
    interruptions = 0
    for seed, steps in itertools.product(range(8), range(2, 30, 2)):
        world = quiet_world(seed, executor=executor, stop_grace=2.0)
        graph = world.oracle.graphs["g"]
        world.executor.scripts["g", "w"] = script
        world.people.update(graph, [Work("w", "fast")])
        world.run_until(iter([False] * steps + [True]).__next__)
        world.people.pause(graph)
        world.settle()
        assert graph.state(graph.work["w"]) == "completed"
        assert graph.usage == {"usd": 1.0}
        interruptions += world.tally["attempt_rearmed"]
    assert interruptions


def test_a_redo_keeps_what_was_streamed_before_a_question_that_was_answered_early():
    world = quiet_world(0)
    graph = world.oracle.graphs["g"]
    world.executor.scripts["g", "w"] = [part("report", "partial"), *SCRIPT[1:]]
    world.people.update(graph, [Work("w", "fast", approval=True)])
    world.run_until_rest()
    world.people.answer(graph, graph.work["w"], "q1")
    world.settle()
    world.people.redo_work(graph, "w", from_step="s2")
    world.settle()
    assert world.tally["step called"] == 2
    assert [each.is_retracted for each in graph.work["w"].partials.values()] == [False]
