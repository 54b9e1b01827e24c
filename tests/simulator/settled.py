"""Checks of a whole graph: that replay equals live, and that an idle graph has nothing left."""

from collections import Counter

from graphfold.projections.readiness import readiness_of
from graphfold.projections.replay import replay
from graphfold.projections.state.deferrals import summarize

from . import history, redos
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
    "doomed": [("pending", "input_not_committed")],
    "skipped": [("skipped", None)],
    "dropped": [("superseded", None)],
    "asking": [("pending", "answer_required")],
    "sleeping": [("pending", "not_due")],
    "calling": [("pending", "children_running")],
    "needs_approval": [("pending", "approval_required")],
    "needs_confirm": [("pending", "replay_confirm_required")],
    "path_changed": [("pending", "path_changed"), ("pending", "operator_provision_unavailable")],
    "runnable": [
        ("pending", None),
        ("pending", "activation_limit"),
        ("pending", "budget_exhausted"),
        ("pending", "not_due"),
        ("pending", "operator_provision_unavailable"),
    ],
}
_GROUP_SHOWN_AS = {
    ("completed", "good"),
    ("skipped", "skip"),
    ("failed", "bad"),
    ("pending", "bad"),
    ("pending", "doomed"),
    ("pending", None),
    ("running", None),
}
# A deadline fires this soon, as the index keeps it rounded.
_LATENESS = 0.01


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
            outcome = graph.outcome(row.work_id)
            is_same = (row.state, outcome) in _GROUP_SHOWN_AS
            if work.is_wanted:
                _check_items(graph, work)
        else:
            is_same = (row.state, row.deferred and row.deferred.reason) in _SHOWN_AS[state]
        require(is_same, "view_matches_model", graph_id, "should be", state, row)
        if state == "runnable":
            _check_reason(graph, work, row.deferred and row.deferred.reason)
        redos.check_work(graph, work)
        history.check_stream(work, world.oracle.folds[graph_id])
        if state == "needs_approval":
            require(work.approval_is_asked, "approval_is_asked", graph_id, row)
    is_same = {record.record_id for record in replayed.records} == set(graph.records)
    require(is_same, "view_matches_model", "records of", graph_id)
    _check_totals(world, graph, world.oracle.folds[graph_id])


def check_idle(world, graph, was_helped=False):
    """With `was_helped`, people have made every decision and woken the graph until it stood."""
    if graph.paused:
        require(not was_helped, "settles", graph.graph_id, "is still paused")
        return
    unsettled = ["running", "stopping"] + ["needs_approval", "needs_confirm"] * was_helped
    unsettled += ["sleeping"] + ["asking", "path_changed"] * was_helped
    limit = world.scenario.max_new_activations
    for work in graph.work.values():
        state = graph.state(work)
        if state == "path_changed" and work.spec.agent not in world.host.agents:
            continue
        require(state not in unsettled, "settles", graph.graph_id, work.work_id, state)
        if state == "runnable" and (was_helped or not graph.over_budget_since):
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
        ended = {"completed", "failed", "withdrawn", "closed", "each", "skipped", "dropped"}
        left = [name for name, state in states.items() if state not in ended]
        left = [name for name in left if not _is_taken_in(graph, graph.work[name])]
        require(not left, "true_result", result, "leaves", left)


def check_no_delay(world):
    """Only time can move things on now. So work that nothing holds back must have started."""
    scenario, host = world.scenario, world.host
    if host.is_closing:
        return
    graphs = world.oracle.graphs.values()
    for graph in graphs:
        if not (graph.paused or world.clock_has_stepped or graph.graph_id in host.write_failed_at):
            _check_deadlines(world, graph)
    open_attempts = [
        work
        for graph in graphs
        for work in graph.work.values()
        if work.intent and work.intent.is_open
    ]
    if len(open_attempts) >= scenario.max_concurrency or scenario.max_new_activations is not None:
        return
    for graph in graphs:
        if graph.paused or graph.over_budget_since:
            continue
        if world.now < host.write_failed_at.get(graph.graph_id, -1.0) + 1.0:
            continue
        runnable = [work for work in graph.work.values() if graph.state(work) == "runnable"]
        # Work waits for its turn on its operator, also behind work that waits for its agent.
        ahead = open_attempts + [work for work in runnable if work.spec.agent in scenario.limits]
        taken = {work.spec.operator or work.work_id for work in ahead}
        for work in runnable:
            rearm = work.intent and work.intent.rearms.get(work.intent.attempt)
            is_held_back = (
                work.is_set_aside
                or (work.intent is None and work.spec.not_before is not None)
                or (work.spec.operator or work.work_id) in taken
                or (rearm and rearm.due is not None)
            )
            require(is_held_back, "starts_without_delay", graph.graph_id, work.work_id)


def check_priority(world, priority, passed_over):
    """Work of that priority has just been given a slot."""
    scenario = world.scenario
    if not scenario.chances["priority"] or scenario.max_new_activations is not None:
        return
    for graph, work in passed_over:
        spec = work.spec
        if spec.priority > priority and not (graph.paused or graph.over_budget_since):
            owners = {other.spec.operator for other in graph.work.values()}
            may_be_held = (
                work.intent
                or spec.not_before
                or spec.operator
                or work.work_id in owners
                or spec.agent in scenario.limits
                or spec.agent not in world.host.agents
            )
            is_right = may_be_held or graph.state(work) != "runnable"
            require(is_right, "higher_priority_first", graph.graph_id, work.work_id)


def check_at_rest(world, was_helped):
    """Nothing more will happen by itself."""
    host = world.host
    require(not host.is_closing, "close_returns", "the close is unanswered")
    require(not host.waiters, "every_waiter_answered", host.waiters)
    require(not host.slots_in_use(), "no_slot_leaked", host.slots_in_use())
    for graph in world.oracle.graphs.values():
        check_idle(world, graph, was_helped)
        for work in graph.work.values():
            if graph.state(work) == "asking" and not graph.paused:
                deadlines = [work.named[name].deadline for name in work.intent.awaited]
                require(not any(deadlines), "deadlines_fire", graph.graph_id, work.work_id)
        is_pinned = graph.graph_id in host.store.core.cache.pinned
        require(graph.paused or not is_pinned, "idle_graphs_can_leave", graph.graph_id)


def _check_items(graph, group):
    missing = [key for key in graph.offers(group) if key not in group.items]
    require(not missing, "an_item_per_key", graph.graph_id, group.work_id, "lacks", missing)


def _check_reason(graph, work, reason):
    if reason == "not_due":
        is_right = work.spec.not_before is not None and work.intent is None
    else:
        is_right = (work.spec.not_before or 0) <= graph.time
        if reason != "operator_provision_unavailable":
            is_right &= (reason == "budget_exhausted") == bool(graph.over_budget_since)
    require(is_right, "view_matches_model", graph.graph_id, work.work_id, "waits as", reason)


def _check_totals(world, graph, state):
    recount = Counter(node.phase for node in state.nodes.values())
    require(+Counter(dict(enumerate(state.counts))) == recount, "counts_are_right", graph.graph_id)
    require(state.usage == graph.usage, "usage_is_the_sum", graph.graph_id)
    for name, work in graph.work.items():
        require(state.usage_of_work.get(name, {}) == work.usage, "usage_is_the_sum", name)
    if graph.position:
        is_same = world.log.summaries[graph.graph_id] == summarize(state)
        require(is_same, "replay_equals_live", "the index of", graph.graph_id)


def _check_deadlines(world, graph):
    for work in graph.work.values():
        state, deadlines = graph.state(work), []
        if state in ("asking", "sleeping"):
            deadlines = [work.named[name].deadline for name in work.intent.awaited]
        is_late = any(due + _LATENESS < world.clock() for due in filter(None, deadlines))
        require(not is_late, "deadlines_fire", graph.graph_id, work.work_id)


def _is_taken_in(graph, work):
    """Whether it is blocked, and all_settled work or a parent has gone on without it."""
    if graph.outcome(work.work_id) not in ("doomed", "bad"):
        return False
    for other in graph.work.values():
        names = [*other.spec.after, *(other.items or {}).values(), other.spec.each]
        reads = any(name and graph.latest(name) is work for name in names)
        if reads and (other.spec.join == "all_settled" or _is_taken_in(graph, other)):
            return True
    return any(
        graph.latest(child) is work
        for other in graph.work.values()
        for call in other.calls
        for child in call.children
    )
