"""One agent that does everything, with a crash before and after each of its commits in turn."""

import itertools
from collections import defaultdict

import pytest
from simulator.quiet import part, quiet_world
from simulator.seeds import watchdog
from simulator.world import World

from graphfold.actors import Work

SCRIPT = [
    part("step", "model"),
    part("answer", "q1"),
    part("step", "refund", confirm=True),
    part("spend", "spend"),
    part("answer", "q2", seconds=4.0),
    part("sleep", "sleep", seconds=0.7),
    part("call", "c1"),
    part("step", "reply"),
]


class CrashesOnce(World):
    """The store asks before and after each commit."""

    chances_to_go = 0

    def fault(self, name):
        if name != "crash_at_commit":
            return super().fault(name)
        self.chances_to_go -= 1
        return self.chances_to_go == 0


@pytest.mark.parametrize("executor", ["local", "surviving"])
def test_a_run_survives_a_crash_around_every_commit(executor):
    confirmations = 0
    for chance in itertools.count(3):  # The first commit adds the work.
        chances = defaultdict(float, spend=1.0)
        world = quiet_world(0, CrashesOnce, executor=executor, chances=chances)
        world.chances_to_go, world.executor.scripts["g", "w"] = chance, SCRIPT
        graph = world.oracle.graphs["g"]
        world.people.update(graph, [Work("w", "fast")])
        with watchdog():
            world.settle()
        work = graph.work["w"]
        assert graph.state(work) == "completed"
        assert work.ended == [each.name for each in SCRIPT if each.kind != "spend"]
        assert world.tally["step_ended_3"] == 3
        # The one crash may cut one step short, and a person then decides on the refund.
        assert world.tally["step called"] <= 3 + (executor == "local")
        assert world.tally["step_begun_3"] == 1 + world.tally["replay_confirmed"]
        confirmations += world.tally["replay_confirmed"]
        if not world.lives:
            break
    assert chance > 2 * len(SCRIPT)
    assert bool(confirmations) == (executor == "local")
