"""Bugs that seeds have found, cut down to a few updates. The oracle judges these runs too.

A seed's run changes whenever the simulator does, so the seeds themselves are not kept.
"""

from collections import defaultdict

from simulator.agents import Agent
from simulator.quiet import part, quiet_world
from simulator.seeds import watchdog

from graphfold.actors import Finish, Limit, Stop, Work
from graphfold.actors.protocol import commands as c
from graphfold.actors.protocol.work import encode_update
from graphfold.actors.store.core import Write
from graphfold.eventlog import events as ev
from graphfold.projections.content.reports import encode_report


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
            limits={"paced": Limit("paced", per_minute=120)},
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


def test_a_graph_that_cannot_write_keeps_no_slot_from_the_others():
    """Its start was still being prepared when another of its writes failed."""
    for seed in range(12):
        world = quiet_world(seed, graph_ids=["free", "full"], max_concurrency=2, executor="dying")
        free, full = world.oracle.graphs.values()
        world.people.update(full, [Work(name, "fast") for name in "abc"])
        world.people.update(free, [Work(name, "fast") for name in "abc"])
        world.host.store.drain()
        world.graph_without_room = "full"
        world.run_until(lambda world=world: world.now > 0)
        assert {free.state(work) for work in free.work.values()} == {"completed"}
        world.settle()
        assert {full.state(work) for work in full.work.values()} == {"completed"}


def test_a_start_that_is_next_to_commit_gives_its_slot_back_when_its_graph_cannot_write():
    for seed in range(40):
        world = quiet_world(seed, graph_ids=["free", "full"], max_concurrency=1, executor="dying")
        free, full = world.oracle.graphs.values()
        world.people.update(full, [Work(name, "fast") for name in "abcd"])
        world.people.update(free, [Work(name, "fast") for name in "abcdef"])
        world.host.store.drain()
        world.run_until(lambda full=full: any(work.intent for work in full.work.values()))
        world.graph_without_room = "full"
        world.run_until(lambda world=world: world.now > 0)
        assert {free.state(work) for work in free.work.values()} == {"completed"}


def test_a_follow_up_waits_again_for_an_owner_that_is_stopped_and_then_redone():
    world = quiet_world(0)
    graph = world.oracle.graphs["g"]
    works = [
        Work("gate", "fast", approval=True),
        Work("owner", "fast", after=["gate"]),
        Work("follow_up", operator="owner"),
    ]
    world.people.update(graph, works, [Stop("owner")])
    world.people.redo_work(graph, "owner")
    world.settle()
    assert not world.tally["coordinator refused: work_not_runnable"]
    assert graph.work["owner"].intent.position < graph.work["follow_up"].intent.position


def test_stopped_each_work_that_is_redone_takes_what_its_source_gives_now():
    dropped = 0
    for seed in range(8):
        world = quiet_world(seed)
        graph = world.oracle.graphs["g"]
        world.people.update(graph, [Work("list", "fast"), Work("all", "fast", each="list")])
        world.run_until_rest()
        world.people.update(graph, stop=[Stop("all")])
        world.people.redo_work(graph, "list")
        world.run_until_rest()
        world.people.redo_work(graph, "all")
        world.settle()
        keys = list(graph.work["list"].emits)
        assert set(world.host.store.state("g").groups["all"]) == set(keys)
        dropped += len(graph.work["all"].items) - len(keys)
    assert dropped


def test_a_parent_with_no_claim_drops_the_steps_that_followed_from_a_changed_child():
    repeats = set()
    for seed in range(8):
        world = quiet_world(seed)
        graph = world.oracle.graphs["g"]
        script = [part("call", "c1"), part("step", "s1"), part("step", "s2")]
        world.executor.scripts["g", "parent"] = script
        world.people.update(graph, [Work("parent", "fast")])
        world.run_until_rest()
        before = graph.value("parent/c1/x")
        world.people.redo_work(graph, "parent", from_step="s2")
        world.people.redo_work(graph, "parent/c1/x")
        world.settle()
        repeats.add((graph.value("parent/c1/x") != before, world.tally["step called"] - 2))
    assert repeats == {(False, 1), (True, 2)}


def test_a_reader_that_is_reopened_with_a_parent_waits_for_its_child(monkeypatch):
    monkeypatch.setattr(Agent, "_plan", lambda _agent: [Work("x", "fast")])
    reopened = 0
    for seed in range(8):
        world = quiet_world(seed)
        graph = world.oracle.graphs["g"]
        world.executor.scripts["g", "parent"] = [part("call", "c1")]
        world.people.update(
            graph, [Work("source", "fast"), Work("parent", "fast", after=["source"])]
        )
        world.run_until_rest()
        world.people.update(graph, [Work("reader", "fast", after=["source", "parent/c1/x"])])
        world.run_until_rest()
        world.people.redo_work(graph, "source")
        world.settle()
        assert graph.work["reader"].intent.position > graph.work["parent/c1/x"].intent.position
        reopened += world.tally["reopened"]
    assert reopened


def test_a_call_leaves_out_each_work_that_was_skipped(monkeypatch):
    plan = [Work("x", "fast"), Work("y", "fast", after=["x"]), Work("z", "fast", each="y")]
    monkeypatch.setattr(Agent, "_plan", lambda _agent: plan)
    world = quiet_world(0, chances=defaultdict(float, skips=1.0))
    graph = world.oracle.graphs["g"]
    world.executor.scripts["g", "parent"] = [part("call", "c1")]
    world.people.update(graph, [Work("parent", "fast")])
    world.run_until_rest()
    assert graph.outcome("parent/c1/z") == "skip"
    assert world.tally["call returned: done"] == 1
    assert graph.work["parent"].named["c1"].value == {}


def restart_in_a_confirm_step():
    """The run outlives its host, which has stored the step's begin and not yet said so."""
    world = quiet_world(0, executor="surviving")
    graph = world.oracle.graphs["g"]
    world.executor.scripts["g", "w"] = [part("step", name, confirm=True) for name in ("s1", "s2")]
    world.people.update(graph, [Work("w", "fast")])
    world.run_until(lambda: world.tally["step_begun_3"])
    world.restart()
    return world, graph


def test_a_run_that_outlived_its_host_does_not_call_a_step_that_a_person_resolved():
    world, graph = restart_in_a_confirm_step()
    resolve = c.Resolve(ev.Resolved("w"), encode_report("end", "completed", "by hand"), "s1")
    world.host.store.mailbox.append(Write(["g"], resolve, lambda _result: None))
    world.host.store.drain()
    world.settle()
    assert (world.tally["step_resolved"], world.tally["step called"]) == (1, 1)
    assert graph.state(graph.work["w"]) == "completed"


def test_a_confirmation_does_not_cover_a_later_step_of_the_same_attempt():
    world, graph = restart_in_a_confirm_step()
    world.people.decide_on(graph, "confirm", graph.work["w"])
    world.host.store.drain()
    world.run_until(lambda: world.tally["step called"] == 2)
    world.executor.lose(*world.executor.running)
    world.run_until_rest()
    assert world.tally["step called"] == 2
    assert graph.state(graph.work["w"]) == "needs_confirm"


def test_a_result_that_came_in_time_is_kept_with_its_emits_and_no_grace_for_stops():
    """It waits behind another message while the coordinator is held up past the timeout."""
    for seed in range(12):
        world = quiet_world(seed, stop_grace=0.0, executor="local")
        graph = world.oracle.graphs["g"]
        world.executor.scripts["g", "w"] = [part("report", "emitted")]
        world.people.update(graph, [Work("w", "fast", timeout=1.0)])
        world.run_until(lambda world=world: any(r.called_at == 0 for r in world.executor.running))
        while world.host.mailbox:
            world.host.possible_steps()[0]()
        world.host.wait("g")
        while world.executor.running:
            world.executor.possible_steps()[0]()
        world.advance(2.0)
        _, *reports = mailbox = world.host.mailbox
        for _ in reports:
            mailbox.pop()
        world.host.possible_steps()[0]()
        mailbox.extend(reports)
        world.settle()
        assert graph.state(graph.work["w"]) == "completed"


def test_a_start_that_was_prepared_before_a_redo_does_not_claim_the_old_prompt():
    world = quiet_world(0, executor="dying", has_renderer=False)
    graph = world.oracle.graphs["g"]
    world.people.update(graph, [Work("w", "fast", "the first instruction")])
    world.run_until(lambda: world.host.jobs)
    world.host.jobs.pop()()
    world.people.update(graph, stop=[Stop("w")])
    world.people.redo_work(graph, "w", instruction=b'"the second instruction"')
    world.host.store.drain()
    world.settle()
    assert graph.state(graph.work["w"]) == "completed"
