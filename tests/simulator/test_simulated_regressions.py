"""Bugs that seeds have found, cut down to a few updates. The oracle judges these runs too.

A seed's run changes whenever the simulator does, so the seeds themselves are not kept.
"""

from collections import defaultdict

from simulator.quiet import quiet_world
from simulator.seeds import watchdog

from graphfold.actors import Finish, Stop, Work
from graphfold.actors.coordinator.slots import AgentLimits
from graphfold.actors.store.requests import encode_update


def run_updates(*updates):
    """Each update meets an idle graph. The seeds vary the order of steps, and the keys emitted."""
    graphs = []
    for seed in range(12):
        world = quiet_world(seed)
        graphs.append(world.oracle.graphs["g"])
        with watchdog():
            for update in updates:
                world.people.update(graphs[-1], **update)
                world.run_until_rest()
            world.settle()
    return graphs


def run_turn(world, *updates):
    """The supervisor's next turn asks for these, whatever is refused."""
    requests = [encode_update(**update) for update in updates]
    world.people.planned_turns.append(requests)
    world.people.update(world.oracle.graphs["g"], [Work("news", "fast")])
    world.settle()


def having(work_id, graphs):
    found = [graph for graph in graphs if work_id in graph.work]
    assert found
    return found


def test_each_follows_a_source_that_one_update_replaces_twice_in_reverse_order():
    graphs = run_updates(
        {"add_work": [Work("v1", "fast", approval=True), Work("all", "fast", each="v1")]},
        {"add_work": [Work("v3", "fast", replaces="v2"), Work("v2", "fast", replaces="v1")]},
    )
    assert any(graph.work["v3"].emits for graph in graphs)
    for graph in graphs:
        assert list(graph.work["all"].items) == list(graph.work["v3"].emits)


def test_a_cascade_reaches_work_that_names_one_item():
    graphs = run_updates(
        {"add_work": [Work("list", "fast"), Work("all", "fast", each="list", approval=True)]},
        {"add_work": [Work("next", "fast", after=["all/a"])]},
        {"stop": [Stop("list", cascade=True)]},
    )
    assert all(graph.work["next"].is_stopped for graph in having("next", graphs))


def test_a_cascade_ends_when_replaced_each_work_points_back_at_its_target():
    graphs = run_updates(
        {"add_work": [Work("a1", "fast", approval=True), Work("b1", "fast", each="a1")]},
        {
            "add_work": [
                Work("a2", "fast", each="b1", replaces="a1"),
                Work("b2", "fast", replaces="b1"),
            ]
        },
        {"stop": [Stop("a2/a", cascade=True)]},
    )
    assert all(graph.work["a2/a"].is_stopped for graph in having("a2/a", graphs))


def test_stopped_each_work_is_no_longer_complete_once_an_item_is_replaced_by_stopped_work():
    graphs = run_updates(
        {"add_work": [Work("list", "fast"), Work("all", "fast", each="list")]},
        {"stop": [Stop("all")]},
        {"add_work": [Work("redo", "fast", replaces="all/a")], "stop": [Stop("redo")]},
        {"add_work": [Work("join", "fast", after=["all"])]},
    )
    assert all(graph.work["join"].intent is None for graph in having("redo", graphs))


def test_stopped_each_work_is_no_longer_complete_once_its_stopped_source_is_not():
    chain = [Work("list", "fast"), Work("a", "fast", each="list"), Work("b", "fast", each="a")]
    graphs = run_updates(
        {"add_work": chain},
        {"stop": [Stop("list", cascade=True)]},
        {"add_work": [Work("relist", "fast", replaces="list")]},
        {"add_work": [Work("join", "fast", after=["b"])]},
    )
    assert all(graph.work["join"].intent is None for graph in graphs)


def test_work_is_not_set_aside_when_its_deferral_is_refused():
    """A retry reopens its input while it is being provisioned."""
    refused = 0
    for seed in range(100):
        world = quiet_world(
            seed,
            executor="dying",
            chances=defaultdict(float, fails=0.5, no_operator=0.5),
            actions=["decide"],
            action_rate=0.3,
            faults=[],
            steps=60,
        )
        graph = world.oracle.graphs["g"]
        world.people.update(
            graph,
            [Work("first", "fast"), Work("then", "fast", after=["first"], join="all_settled")],
        )
        refused += world.run().tally["coordinator refused: work_not_runnable"]
    assert refused


def test_an_approval_is_void_once_a_failed_input_is_replaced_by_stopped_work():
    world = quiet_world(0, chances=defaultdict(float, fails=1.0))
    graph = world.oracle.graphs["g"]
    gate = Work("gate", "fast", after=["first"], join="all_settled", approval=True)
    world.people.update(graph, [Work("first", "fast"), gate])
    world.run_until_rest()
    world.people.pause(graph)
    world.people.decide_on(graph, "approve", graph.work["gate"])
    world.people.update(graph, [Work("second", "fast", replaces="first")], [Stop("second")])
    world.people.wake(graph)
    world.run_until_rest()
    assert graph.work["gate"].intent is None
    assert world.tally["approval_requested"] == 2


def test_items_stop_when_one_turn_adds_their_group_and_then_stops_it():
    items = []
    for seed in range(12):
        world = quiet_world(seed, has_supervisor=True, max_supervisor_turns=100)
        world.is_calm = True
        graph = world.oracle.graphs["g"]
        world.people.update(graph, [Work("list", "fast"), Work("first", "fast", each="list")])
        world.run_until_rest()
        run_turn(world, {"add_work": [Work("all", "fast", each="list")]}, {"stop": [Stop("all")]})
        items += map(graph.work.get, graph.work["all"].items.values())
    assert items
    assert all(item.is_stopped and item.intent is None for item in items)


def test_a_turn_cannot_finish_with_a_result_that_it_has_just_replaced():
    world = quiet_world(0, has_supervisor=True, max_supervisor_turns=100)
    world.is_calm = True
    graph = world.oracle.graphs["g"]
    world.people.update(graph, [Work("draft", "fast")])
    world.run_until_rest()
    redo = Work("redo", "fast", replaces="draft")
    run_turn(world, {"add_work": [redo]}, {"finish": Finish(["draft"])})
    assert world.tally["turn refused: result_not_committed"] == 1
    assert not graph.closed


def test_a_rate_holds_when_starts_are_slow_to_prepare_or_commit():
    for seed in range(30):
        world = quiet_world(
            seed,
            limits={"paced": AgentLimits(interval=0.5)},
            executor="dying",
            chances=defaultdict(float, time_passes=0.5),
            steps=100,
            actions=["wait"],
            faults=[],
        )
        graph = world.oracle.graphs["g"]
        world.people.update(graph, [Work(name, "paced") for name in "abcd"])
        world.run()
        assert all(graph.state(graph.work[name]) == "completed" for name in "abcd")
