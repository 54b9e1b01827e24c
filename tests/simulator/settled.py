"""Checks of a whole graph: that replay equals live, and that an idle graph has nothing left."""

from graphfold.projections.readiness import readiness_of
from graphfold.projections.replay import replay

from .violations import require

# The model's states as the readiness view puts them: a state, and why the work waits.
_SHOWN_AS = {
    "completed": [("completed", None)],
    "failed": [("failed", None)],
    "running": [("running", None)],
    "withdrawn": [("stopped", None), ("superseded", None)],
    "stopping": [("stopped", None), ("superseded", None)],
    "closed": [("pending", "graph_closed")],
    "blocked": [("pending", "upstream_failed")],
    "waiting": [("pending", "input_not_committed")],
    "needs_approval": [("pending", "approval_required")],
    "needs_confirm": [("pending", "replay_confirm_required")],
    "runnable": [
        ("pending", None),
        ("pending", "activation_limit"),
        ("pending", "operator_provision_unavailable"),
    ],
}


def check_replay(world, graph_id):
    """The stored bytes give what the views, the store and the coordinator hold, and the model."""
    host, graph = world.host, world.oracle.graphs[graph_id]
    replayed = replay(world.log, graph_id)
    require(replayed == host.store.view(graph_id), "replay_equals_live", "views of", graph_id)
    for owner, live in (("store", host.store.state), ("coordinator", host.state)):
        if (state := live(graph_id)) is not None:
            is_same = readiness_of(state) == replayed.readiness
            require(is_same, "replay_equals_live", graph_id, "in the", owner)
    rows = replayed.readiness.work
    require([row.work_id for row in rows] == list(graph.work), "view_matches_model", graph_id)
    for row in rows:
        work = graph.work[row.work_id]
        state = graph.state(work)
        if state == "each":
            is_same = (row.state == "completed") == (graph.outcome(row.work_id) == "good")
            if work.is_wanted:
                _check_items(graph, work)
        else:
            is_same = (row.state, row.deferred and row.deferred.reason) in _SHOWN_AS[state]
        require(is_same, "view_matches_model", graph_id, "should be", state, row)
        if work.items and not work.is_wanted:
            _check_items_are_stopped(graph, work)
        if state == "needs_approval":
            require(work.approval_is_asked, "approval_is_asked", graph_id, row)
    is_same = {record.record_id for record in replayed.records} == set(graph.records)
    require(is_same, "view_matches_model", "records of", graph_id)


def check_idle(world, graph, was_helped=False):
    """With `was_helped`, people have made every decision and woken the graph until it stood."""
    if graph.paused:
        require(not was_helped, "settles", graph.graph_id, "is still paused")
        return
    unsettled = ["running", "stopping"] + ["needs_approval", "needs_confirm"] * was_helped
    limit = world.scenario.max_new_activations
    for work in graph.work.values():
        state = graph.state(work)
        require(state not in unsettled, "settles", graph.graph_id, work.work_id, state)
        if state == "runnable":
            is_limited = graph.limited and work.intent is None and (limit == 0 or not was_helped)
            agent_is_gone = work.spec.agent not in world.host.agents
            is_set_aside = work.is_set_aside and (agent_is_gone or not was_helped)
            require(is_limited or is_set_aside, "nothing_runnable_left", graph.graph_id, work)
    if world.scenario.has_supervisor and graph.position and not graph.closed:
        is_spent = graph.is_exhausted or graph.turns >= world.scenario.max_supervisor_turns
        is_covered = graph.covered >= graph.last_fact or graph.limited
        require(not graph.open_wakes, "supervisor_is_told", graph.graph_id, "has an open wake")
        require(is_covered or is_spent, "supervisor_is_told", graph.graph_id)


def check_result(world, graph, result):
    """What `reconcile_and_wait` returned, when the coordinator knew of every event."""
    check_idle(world, graph)
    states = {name: graph.state(work) for name, work in graph.work.items()}
    failed = {name for name, state in states.items() if state == "failed"}
    set_aside = {name for name, work in graph.work.items() if work.is_set_aside}
    require(failed <= result.failures.keys() <= failed | set_aside, "true_result", result)
    require((result.status == "cancelled") == graph.paused, "true_result", result)
    if result.status == "reconciled":
        ended = {"completed", "failed", "withdrawn", "closed", "each"}
        left = [name for name, state in states.items() if state not in ended]
        require(not left, "true_result", result, "leaves", left)


def check_no_delay(world):
    """Only time can move things on now. So work that nothing holds back must have started."""
    scenario, host = world.scenario, world.host
    if host.is_closing:
        return
    graphs = world.oracle.graphs.values()
    open_attempts = [
        work
        for graph in graphs
        for work in graph.work.values()
        if work.intent and work.intent.is_open
    ]
    if len(open_attempts) >= scenario.max_concurrency or scenario.max_new_activations is not None:
        return
    for graph in graphs:
        if graph.paused or world.now < host.write_failed_at.get(graph.graph_id, -1.0) + 1.0:
            continue
        runnable = [work for work in graph.work.values() if graph.state(work) == "runnable"]
        # Work waits for its turn on its operator, also behind work that waits for its agent.
        ahead = open_attempts + [work for work in runnable if work.spec.agent in scenario.limits]
        taken = {work.spec.operator or work.work_id for work in ahead}
        for work in runnable:
            rearm = work.intent and work.intent.rearms.get(work.intent.attempt)
            is_held_back = (
                work.is_set_aside
                or (work.spec.operator or work.work_id) in taken
                or (rearm and rearm.due is not None)
            )
            require(is_held_back, "starts_without_delay", graph.graph_id, work.work_id)


def check_at_rest(world, was_helped):
    """Nothing more will happen by itself."""
    host = world.host
    require(not host.is_closing, "close_returns", "the close is unanswered")
    require(not host.waiters, "every_waiter_answered", host.waiters)
    require(not host.slots_in_use(), "no_slot_leaked", host.slots_in_use())
    for graph in world.oracle.graphs.values():
        check_idle(world, graph, was_helped)
        is_pinned = graph.graph_id in host.store.core.cache.pinned
        require(graph.paused or not is_pinned, "idle_graphs_can_leave", graph.graph_id)


def _check_items(graph, group):
    source = graph.latest(group.spec.each)
    keys = source.emitted_keys
    if source.items is not None:
        keys = [key for key, item in source.items.items() if graph.outcome(item) == "good"]
    missing = [key for key in keys if key not in group.items]
    require(not missing, "an_item_per_key", graph.graph_id, group.work_id, "lacks", missing)


def _check_items_are_stopped(graph, group):
    for item in map(graph.work.get, group.items.values()):
        is_over = not item.is_wanted or item.terminal
        require(is_over, "items_stop_with_their_group", graph.graph_id, item.work_id)
