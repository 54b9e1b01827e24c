"""The pure folds over plain data, and their agreement with a live graph."""

import itertools

import pytest
from msgspec.structs import astuple, replace
from support import refused, wait_for
from support.contract import job

from graphfold.actors import Finish
from graphfold.projections import (
    AllSettledPolicy,
    Edge,
    MapPolicy,
    Operator,
    OperatorEvent,
    ScheduledWork,
    ScheduleUpdate,
    SettledInput,
    StoppedWork,
    build_readiness_snapshot,
    build_trace_snapshot,
    project_schedule,
    read_committed_projection,
    validate_trace_topology,
)

HIGH, EMOJI = "\uff5e", "\U0001f600"  # In identity order the emoji is first.


def adding(revision, *work_ids, graph_id="g", **fields):
    work = tuple(ScheduledWork(work_id, "echo", revision, **fields) for work_id in work_ids)
    return ScheduleUpdate(graph_id, revision, work)


def event(operator, seq, at=0.0, run="r", **fields):
    return OperatorEvent(operator, f"{operator} session", run, f"e{seq}", seq, at, **fields)


def edges(*pairs):
    return [Edge(f"{source}>{target}", source, target) for source, target in pairs]


def judge(policies, *events, begun=()):
    operators = [Operator(name, f"{name} session") for name in (HIGH, EMOJI, "j")]
    records = read_committed_projection("g", events).records
    trace = build_trace_snapshot("g", operators, edges((HIGH, "j"), (EMOJI, "j")), records)
    return build_readiness_snapshot(trace, records, policies, begun), records


@pytest.mark.parametrize(
    ("reason", "updates"),
    [
        ("foreign_graph", [adding(1, "a", graph_id="h")]),
        ("revision_gap", [adding(2, "a")]),
        ("revision_gap", [adding(1, "a"), adding(3, "b")]),
        ("revision_gap", [adding(1, "a"), adding(1, "b")]),
        ("duplicate_work_id", [adding(1, "a", "a")]),
        ("duplicate_work_id", [adding(1, "a"), adding(2, "a")]),
    ],
)
def test_project_schedule_rejects(reason, updates):
    with refused(reason):
        project_schedule("g", updates)


def test_project_schedule_rejects_an_update_after_a_finish(store):
    finish = store.commit_schedule_update("g", finish=Finish())
    with refused("schedule_closed"):
        project_schedule("g", [finish, adding(2, "a")])


@pytest.mark.parametrize(("stop_at", "replace_at"), [(2, 3), (3, 2)])
def test_work_both_stopped_and_replaced_reads_as_stopped(stop_at, replace_at):
    later = [
        ScheduleUpdate("g", stop_at, stop=(StoppedWork("a", "why"),)),
        adding(replace_at, "a2", replaces="a"),
    ]
    schedule = project_schedule("g", [adding(1, "a"), *sorted(later, key=lambda u: u.revision)])
    assert (schedule.revision, [w.status for w in schedule.work]) == (3, ["stopped", "requested"])


def test_records_are_listed_by_time_operator_run_and_seq_in_whichever_order_they_came():
    ordered = [
        event("z", 0, at=1.0),
        event(EMOJI, 5, at=2.0, run="a"),
        event(EMOJI, 2, at=2.0, run="b"),
        event(EMOJI, 10, at=2.0, run="b"),
        event(HIGH, 0, at=2.0),
    ]
    for events in itertools.permutations(ordered):
        records = read_committed_projection("g", events).records
        assert [(r.operator_id, r.seq) for r in records] == [
            (e.operator_id, e.seq) for e in ordered
        ]


def test_an_event_id_gives_one_record():
    first = event("a", 0)
    projection = read_committed_projection("g", [replace(first, seq=1), first, first])
    assert [record.seq for record in projection.records] == [0]


def test_events_that_share_the_terminals_seq_are_all_judged_alike():
    end = event("a", 0, terminal="completed")
    for number in range(20):
        other = replace(event("a", 0), runtime_event_id=f"other {number}")
        assert len(read_committed_projection("g", [end, other]).records) == 2


def test_partial_events_are_counted_and_skipped():
    events = [event("a", 0, partial=True), event("a", 1), event("a", 2, partial=True)]
    projection = read_committed_projection("g", events)
    assert ([record.seq for record in projection.records], projection.omitted_partials) == ([1], 2)


@pytest.mark.parametrize("late", [{}, {"terminal": "failed"}, {"partial": True}])
def test_an_activation_has_one_terminal_and_nothing_after_it(late):
    end = event("a", 0, terminal="completed")
    with refused("event_after_terminal"):
        read_committed_projection("g", [event("a", 1, **late), end])
    assert read_committed_projection("g", [end, event("a", 1, run="next", **late)]).records


@pytest.mark.parametrize(
    ("reason", "operators", "links"),
    [
        ("duplicate_operator", "aa", []),
        ("duplicate_endpoint", "ab", [Edge("1", "a", "b"), Edge("2", "a", "b")]),
        ("duplicate_endpoint", "abc", [Edge("1", "a", "b"), Edge("1", "b", "c")]),
        ("unknown_operator", "a", edges("ax")),
        ("unknown_operator", "a", edges("xa")),
        ("self_loop", "a", edges("aa")),
        ("cycle", "ab", edges("ab", "ba")),
    ],
)
def test_a_bad_topology_is_refused(reason, operators, links):
    with refused(reason):
        validate_trace_topology(list(operators), links)
    with refused(reason):
        build_trace_snapshot("g", [Operator(name, name) for name in operators], links, [])


def test_a_cycle_is_named_by_its_members_alone():
    with pytest.raises(Exception, match=r"^'b' → 'c' → 'd' → 'b' is a cycle"):
        validate_trace_topology(list("abcde"), edges("ab", "bc", "cd", "db", "de"))


def test_the_kahn_order_breaks_ties_by_identity():
    order = validate_trace_topology([HIGH, EMOJI, "a", "b"], edges("ba"))
    assert order == ["b", "a", EMOJI, HIGH]


def test_there_is_one_route_per_record_and_outgoing_edge():
    records = read_committed_projection("g", [event("a", 0), event("a", 1), event("c", 0)]).records
    operators = [Operator(name, name) for name in "abc"]
    routes = build_trace_snapshot("g", operators, edges("ab", "ac", "bc"), records).routes
    assert sorted((route.source_record_id, route.edge_id) for route in routes) == sorted(
        (record.record_id, edge_id) for record in records[:2] for edge_id in ("a>b", "a>c")
    )
    assert [route.route_id for route in routes] == sorted({route.route_id for route in routes})


def test_map_gives_an_intent_for_each_route_received():
    policies = [MapPolicy("m", "j")]
    (idle,), _ = judge(policies, event("j", 0))
    assert (idle.status, {wait.kind for wait in idle.waiting_for}) == ("waiting", {"input_route"})
    (first,), _ = judge(policies, event(HIGH, 0))
    (both,), records = judge(policies, event(HIGH, 0), event(EMOJI, 0))
    assert (both.status, both.waiting_for) == ("runnable", ())
    assert {intent.trigger_record_ids for intent in both.intents} == {
        (record.record_id,) for record in records
    }
    assert first.intents[0] in both.intents


def test_all_settled_waits_for_the_chosen_activation_of_each_parent():
    policy = AllSettledPolicy("s", "j", [SettledInput(HIGH, "r"), SettledInput(EMOJI, "r")])
    (early,), _ = judge([policy], event(HIGH, 0), event(EMOJI, 0, run="x", terminal="completed"))
    assert (early.status, early.intents) == ("waiting", ())
    assert [astuple(wait) for wait in early.waiting_for] == [
        ("activation_missing", EMOJI),
        ("activation_running", HIGH),
    ]
    ends = event(HIGH, 1, 1.0, terminal="failed"), event(EMOJI, 0, 2.0, terminal="cancelled")
    (ready,), (_, high_end, emoji_end) = judge([policy], event(HIGH, 0), *ends)
    (intent,) = ready.intents
    assert intent.trigger_record_ids == (emoji_end.record_id, high_end.record_id)
    assert judge([replace(policy, inputs=policy.inputs[::-1])], *ends)[0] == (ready,)


@pytest.mark.parametrize(
    ("reason", "policies"),
    [
        ("duplicate_policy", [MapPolicy("one", "j"), MapPolicy("two", "j")]),
        ("unknown_operator", [MapPolicy("m", "nobody")]),
        ("invalid_policy", [AllSettledPolicy("s", "j", [SettledInput(HIGH, "r")])]),
    ],
)
def test_bad_policies_are_refused(reason, policies):
    with refused(reason):
        judge(policies)


def test_a_live_graph_agrees_with_the_pure_functions(open_system, executor):
    system = open_system(executor=executor)
    graph = system.graph("g")
    graph.schedule_update([job("a")])
    source = executor.take()["a"]
    source.emit("a draft", partial=True), source.emit("private text")
    wait_for(graph, "emitted")
    graph.schedule_update([job("b", input_ids=[graph.view().records[0].record_id])])
    reader = executor.take()["b"]
    settled = [
        AllSettledPolicy("s", reader.operator_id, [SettledInput(source.operator_id, source.run_id)])
    ]
    assert graph.readiness(settled)[0].waiting_for[0].kind == "activation_running"
    source.complete("private text")
    wait_for(graph, "completed", "a")

    view = graph.view()
    assert "private text" not in repr(view)
    assert view.omitted_partials == 1
    events = [
        OperatorEvent(
            r.operator_id, r.session_id, r.run_id, r.runtime_event_id, r.seq, r.emitted_at
        )
        for r in view.records
    ]
    records = read_committed_projection("g", events).records
    # The first record came before the edge, and the second after it.
    assert len(view.routes) == 2
    assert build_trace_snapshot("g", view.operators, view.edges, records).routes == view.routes
    assert len(graph.readiness(settled)[0].intents) == 1
    assert len(graph.readiness([MapPolicy("m", reader.operator_id)])[0].intents) == 2
    reader.complete()
    graph.reconcile_and_wait()
    assert len(system.store.list_claims("g")) == 2
