"""However redos and approvals interleave, a graph ends as a fresh one with its last args would."""

import os
import random

import pytest
from msgspec.structs import replace
from support.hosting import drive

from graphfold.actors import Skip, Stop, Work
from graphfold.eventlog import GraphError
from graphfold.projections import replay, verify

SEEDS = range(int(os.environ.get("GRAPHFOLD_REDO_SEEDS", "6")))


def number(value):
    if hasattr(value, "keys"):
        return sum(len(key) * number(value[key]) for key in value)
    return value or 0


def agent(run):
    """Emits, skips, fails and calls, all as a function of what it was given."""
    seed, depth = run.args
    given = (seed + number(run.item) + number(run.inputs) + len(run.failures)) % 4
    total = run.step("first", int, given)
    rng = random.Random(f"{seed} {depth} {given}")
    if depth and rng.random() < 0.7:
        try:
            total += number(run.call("c", plan(rng, depth - 1, rng.randrange(4))))
        except GraphError as error:
            if error.reason != "child_failed" or rng.random() < 0.2:
                raise
    for key in rng.sample("abc", rng.randrange(3)):
        run.emit((total + rng.randrange(2)) % 3, key=key)
    fate = rng.random()
    if fate < 0.07:
        raise Skip("no")
    return (total + given) // (fate > 0.14)


def plan(rng, depth, size):
    work = []
    for n in range(size):
        source = rng.choice(work) if work and rng.random() < 0.35 else None
        work.append(
            Work(
                f"w{n}",
                "agent",
                args=[rng.randrange(50), depth],
                after=[w.work_id for w in work if w is not source and rng.random() < 0.35],
                each=source and source.work_id,
                flatten=bool(source and source.each and rng.random() < 0.5),
                join=rng.choice(["all_completed", "all_settled"]),
                approval=rng.random() < 0.25,
            )
        )
    return work


def approve(graph, chosen):
    """Returns whether anything waited for approval."""
    asked = [w for w, d in drive(graph).deferred.items() if d.reason == "approval_required"]
    for work_id in filter(chosen, asked):
        graph.approve(work_id)
    return bool(asked)


def outcome(graph, work):
    while approve(graph, bool):
        pass
    states = {each.work_id: graph.work(each.work_id).state for each in work}
    return states, {name: graph.output(name) for name in states if states[name] == "completed"}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_redone_graph_ends_as_a_fresh_one(open_system, seed):
    rng = random.Random(seed)
    system = open_system({"agent": agent}, max_concurrency=rng.choice([1, 4]))
    graph, work = system.graph("redone"), plan(rng, depth=2, size=4)
    graph.schedule_update(work)
    for _ in range(10):
        if rng.random() < 0.7:
            approve(graph, lambda _: rng.random() < 0.6)
        target = rng.choice(
            [row.work_id for row in graph.view().readiness.work][: rng.choice([4, 99])]
        )
        change = {} if "/" in target else {"args": [rng.randrange(50), 2]}
        if change and rng.random() < 0.3:
            graph.schedule_update(stop=[Stop(target)])
            drive(graph)
        elif not change and rng.random() < 0.5:
            change = {"from_step": "c"}
        try:
            graph.redo(target, **change)
        except GraphError as error:
            assert error.reason in ("work_not_ended", "already_replaced", "step_not_found")
    fresh = system.graph("fresh")
    fresh.schedule_update([replace(each, args=graph.work(each.work_id).args) for each in work])
    assert outcome(graph, work) == outcome(fresh, work)
    assert drive(graph).status == drive(fresh).status
    assert replay(system.log, "redone") == graph.view()
    verify(system.log)
