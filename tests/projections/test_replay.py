import random

import pytest

from graphfold.actors import Finish, Retry, Stop, Work
from graphfold.eventlog import EventLog, GraphError
from graphfold.projections import replay


def agent(run):
    run.emit("thinking", partial=True)
    run.note({"tokens": 3})
    for key in "xy":
        run.emit(key, key=key)
    if run.attempt <= run.args:
        raise ConnectionError("not this time")
    return len(run.inputs)


def act(choose, graph, name):
    """One thing that a host might do, whether or not the graph will have it."""
    known = [row.work_id for row in graph.view().readiness.work]
    some = choose.choice(known) if known else "none"
    shape = choose.choice(
        [
            {},
            {"after": choose.sample(known, min(len(known), 2))},
            {"after": [some], "join": "all_settled"},
            {"each": some},
            {"operator": some},
            {"replaces": some},
            {"approval": True},
            {"retry": Retry(2, delay=0)},
        ]
    )
    work = Work(name, "agent", args=choose.choice([0, 0, 0, 1]), **shape)
    action = choose.choice(
        [
            *[lambda: graph.schedule_update(add_work=[work])] * 8,
            lambda: graph.schedule_update(stop=[Stop(some, "no", cascade=choose.random() < 0.5)]),
            lambda: graph.approve(some),
            lambda: graph.reject(some),
            lambda: graph.retry(some),
            lambda: (graph.stop(), graph.wake()),
        ]
    )
    try:
        action()
    except GraphError as refusal:
        assert refusal.reason not in ("actor_failed", "event_not_admissible"), refusal


@pytest.mark.parametrize("seed", range(8))
def test_every_live_view_is_the_replay_at_its_position(log_path, open_system, seed):
    """Views are taken while work runs, in two graphs that share the log, across restarts."""
    choose = random.Random(seed)
    views = []
    for life in range(2):
        system = open_system({"agent": agent}, max_concurrency=3)
        graphs = [system.graph("one"), system.graph("two")]
        for step in range(30):
            graph = choose.choice(graphs)
            act(choose, graph, f"w{life}.{step}")
            views.append(graph.view())
    for graph in graphs:
        graph.reconcile_and_wait()
        graph.schedule_update(finish=Finish())
        graph.reconcile_and_wait()
        assert replay(system.log, graph.id) == graph.view()
        assert graph.view().records
    system.close()
    with EventLog.open(log_path, readonly=True) as log:
        for view in views:
            assert replay(log, view.graph_id, at=view.position) == view


def test_a_read_that_follows_a_write_sees_it(open_system):
    graph = open_system({"agent": lambda run: None}).graph("g")
    for number in range(1, 60):
        update = graph.schedule_update(add_work=[Work(f"w{number}", "agent")])
        view = graph.view()
        assert update.revision == len(view.schedule.work) == len(view.readiness.work) == number
