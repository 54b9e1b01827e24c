"""The control store: provisions, claims, their transitions, and runtime events."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import astuple, replace
from support import refused
from support.contract import begin, claim, complete, job, recipe_id, writes_nothing

from graphfold.actors import ControlStore, RunEvent, Stop, Work
from graphfold.projections import replay


@pytest.fixture
def store(store):
    store.commit_schedule_update("g", [job("a"), job("b"), job("c", after=["a", "b"])])
    return store


def feed(store, intent_id, attempt, *events):
    return store.commit_runtime_events("g", intent_id, attempt, [RunEvent(*e) for e in events])


@pytest.mark.parametrize("revision", [0, 2])
def test_each_step_needs_the_current_revision(store, revision):
    intent_id = claim(store, "a").intent_id
    store.provision_operator("g", "b", 1)
    for step in (
        lambda: store.provision_operator("g", "b", revision),
        lambda: store.claim_intent_at_schedule_revision("g", "b", revision),
        lambda: store.begin_intent_execution("g", intent_id, revision),
        lambda: store.cancel_intent_execution("g", intent_id, revision, "why"),
        lambda: store.rearm_intent("g", intent_id, revision),
    ):
        with writes_nothing(store.log), refused("schedule_revision_conflict"):
            step()


def test_the_same_provision_adopts_the_operator_and_another_conflicts(store):
    first = store.provision_operator("g", "a", 1, session_id="mine")
    with writes_nothing(store.log):
        again = store.provision_operator("g", "a", 1, session_id="mine")
        with refused("provision_conflict"):
            store.provision_operator("g", "a", 1, session_id="other")
    assert (first.created, first.session_id) == (True, "mine")
    assert again == replace(first, created=False) == store.get_provision("g", "a")
    assert store.list_provisions("g") == [again]


def test_stored_ids_follow_the_recipes(store):
    def of_work(name, kind, **more):
        return recipe_id(name, schemaVersion=1, kind=kind, graphId="g", workId="c", **more)

    complete(store, "a"), complete(store, "b")
    record_id = complete(store, "c")
    operator, claimed = store.get_provision("g", "c"), store.list_claims("g")[-1]
    assert operator.operator_id == of_work("operator", "dynamic_operator")
    assert operator.provision_id == of_work("provision", "provision")
    assert operator.session_id == of_work("session", "operator_session")
    edge = operator.edges[0]
    ends = {"fromOperatorId": edge.from_operator_id, "toOperatorId": operator.operator_id}
    assert edge.edge_id == of_work("edge", "dynamic_edge", **ends)
    assert claimed.intent_id == recipe_id("intent", schemaVersion=1, graphId="g", workId="c")
    assert claimed.claim_id == recipe_id(
        "claim", schemaVersion=1, graphId="g", intentId=claimed.intent_id
    )
    assert record_id == recipe_id(
        "record",
        graphId="g",
        operatorId=operator.operator_id,
        sessionId=operator.session_id,
        runId=claimed.run_id,
        runtimeEventId="end",
    )


def test_one_edge_comes_from_each_operator_that_owns_an_input(store):
    a_record, _ = complete(store, "a"), complete(store, "b")
    store.commit_schedule_update(
        "g", [Work("a2", operator="a"), job("d", after=["a2", "b"], input_ids=[a_record])]
    )
    complete(store, "a2")
    row = store.provision_operator("g", "d", 2)
    owners = [store.get_provision("g", name).operator_id for name in "ab"]
    assert sorted(astuple(edge)[1:] for edge in row.edges) == sorted(
        (owner, row.operator_id) for owner in owners
    )


def test_a_follow_up_adds_no_edge_and_still_gets_its_inputs(store):
    complete(store, "a")
    b_record = complete(store, "b")
    store.commit_schedule_update("g", [Work("a2", operator="a", after=["b"])])
    with writes_nothing(store.log):
        operator = store.provision_operator("g", "a2", 2)
    claimed = claim(store, "a2")
    assert (operator.work_id, claimed.operator_id) == ("a", operator.operator_id)
    assert claimed.input_record_ids == (b_record,)
    assert replay(store.log, "g").edges == ()


def test_only_runnable_provisioned_work_is_claimed(store):
    store.commit_schedule_update("g", stop=[Stop("b")])
    with writes_nothing(store.log):
        with refused("operator_not_provisioned"):
            store.claim_intent_at_schedule_revision("g", "a", 2)
        for step in (store.provision_operator, store.claim_intent_at_schedule_revision):
            with refused("work_not_found"):
                step("g", "nothing", 2)
            with refused("work_not_runnable", "stopped"):
                step("g", "b", 2)
            with refused("work_not_runnable", "upstream_failed"):
                step("g", "c", 2)


def test_a_retried_claim_gets_the_stored_ids_whichever_it_proposed(store, open_store):
    first = claim(store, "a", turn_id="t1", run_id="r1")
    store = open_store()
    with writes_nothing(store.log):
        again = claim(store, "a", turn_id="t2", run_id="r2")
    assert (first.created, first.turn_id, first.run_id) == (True, "t1", "r1")
    assert (first.state, first.attempt, first.activation) == ("claimed", 0, None)
    assert again == replace(first, created=False) == store.get_claim("g", first.intent_id)


def test_a_retried_claim_with_another_prompt_conflicts(store):
    claim(store, "a", prompt="mine")
    assert not claim(store, "a", prompt="mine").created
    for prompt in ("other", None):
        with writes_nothing(store.log), refused("intent_claim_conflict"):
            claim(store, "a", prompt=prompt)


def test_racing_claims_agree_on_one_run_id(store):
    with ThreadPoolExecutor(8) as pool:
        rows = list(pool.map(lambda _: claim(store, "a"), range(16)))
    assert sum(row.created for row in rows) == 1
    assert len({(row.turn_id, row.run_id) for row in rows}) == 1


def test_a_claim_fixes_its_inputs(store):
    records = complete(store, "a"), complete(store, "b")
    first = claim(store, "c")
    store.commit_schedule_update("g", [job("a2", replaces="a")])
    complete(store, "a2", "newer")
    assert first.input_record_ids == records
    assert claim(store, "c") == replace(first, created=False)


def test_a_claims_fingerprint_covers_its_inputs_and_its_prompt(tmp_path):
    def fingerprint(name, input_run_id, prompt):
        with ControlStore.open(tmp_path / name) as store:
            store.commit_schedule_update("g", [job("a"), job("b", after=["a"])])
            claim(store, "a", run_id=input_run_id)
            complete(store, "a")
            return claim(store, "b", prompt=prompt).fingerprint

    base = fingerprint("base", "r", "p")
    assert fingerprint("same", "r", "p") == base
    assert fingerprint("input", "other", "p") != base
    assert fingerprint("prompt", "r", "other") != base


@pytest.mark.parametrize("held", [{"turn_id": "t"}, {"run_id": "r"}])
@pytest.mark.parametrize("graph_id", ["g", "h"])
def test_a_sessions_turn_and_run_ids_are_held_in_every_graph(store, open_store, graph_id, held):
    claim(store, "a", session_id="shared", turn_id="t", run_id="r")
    store = open_store()
    store.commit_schedule_update(graph_id, [job("x"), job("y")])
    with refused("intent_claim_conflict"):
        claim(store, "x", graph_id, session_id="shared", **held)
    assert claim(store, "x", graph_id, session_id="shared").created
    assert claim(store, "y", graph_id, session_id="another", **held).created


@pytest.mark.parametrize("held", [{"turn_id": "t"}, {"run_id": "r"}])
def test_a_follow_up_cannot_reuse_its_operators_ids(store, held):
    claim(store, "a", turn_id="t", run_id="r")
    store.commit_schedule_update("g", [Work("a2", operator="a")])
    with refused("intent_claim_conflict"):
        claim(store, "a2", **held)


def test_turn_and_run_ids_come_from_the_id_source(store, open_store):
    serials = itertools.count()
    row = claim(open_store(new_id=lambda: f"id-{next(serials)}"), "a")
    assert {row.turn_id, row.run_id} == {"id-0", "id-1"}


def test_two_logs_share_no_run_id(store, tmp_path):
    with ControlStore.open(tmp_path / "twin") as twin:
        twin.commit_schedule_update("g", [job("a")])
        ours, theirs = claim(store, "a"), claim(twin, "a")
    assert ours.intent_id == theirs.intent_id
    assert len({ours.run_id, ours.turn_id, theirs.run_id, theirs.turn_id}) == 4


def test_transitions_report_state_previous_state_and_change(store):
    intent_id = claim(store, "a").intent_id
    steps = {
        "begin": lambda: store.begin_intent_execution("g", intent_id, 1),
        "rearm": lambda: store.rearm_intent("g", intent_id, 1),
        "cancel": lambda: store.cancel_intent_execution("g", intent_id, 1, "enough"),
    }
    for step, *expected in [
        ("rearm", "claimed", "claimed", False, 0),
        ("begin", "executing", "claimed", True, 1),
        ("begin", "executing", "executing", False, 1),
        ("rearm", "claimed", "executing", True, 1),
        ("begin", "executing", "claimed", True, 2),
        ("cancel", "cancelled", "executing", True, 2),
        ("cancel", "cancelled", "cancelled", False, 2),
        ("begin", "cancelled", "cancelled", False, 2),
        ("rearm", "cancelled", "cancelled", False, 2),
    ]:
        position = store.log.position
        moved = steps[step]()
        assert [moved.state, moved.previous_state, moved.changed, moved.attempt] == expected
        assert (store.log.position > position) == moved.changed


def test_a_claim_is_cancelled_before_it_begins(store):
    moved = store.cancel_intent_execution("g", claim(store, "a").intent_id, 1, "not needed")
    assert (moved.state, moved.previous_state, moved.changed) == ("cancelled", "claimed", True)
    assert claim(store, "a").state == "cancelled"


def test_a_run_with_a_terminal_is_not_rearmed_or_begun(store):
    complete(store, "a")
    intent_id = claim(store, "a").intent_id
    with writes_nothing(store.log):
        assert not store.rearm_intent("g", intent_id, 1).changed
        assert not store.begin_intent_execution("g", intent_id, 1).changed
    assert store.get_claim("g", intent_id).activation == "completed"


def test_an_unknown_intent_is_not_found(store):
    for step in (
        lambda: store.begin_intent_execution("g", "nothing", 1),
        lambda: store.cancel_intent_execution("g", "nothing", 1, "why"),
        lambda: store.rearm_intent("g", "nothing", 1),
        lambda: feed(store, "nothing", 1, ("e", "emitted")),
    ):
        with refused("intent_not_found", "nothing"):
            step()


def test_an_operator_has_one_activation_at_a_time(store):
    first = begin(store, "a")
    store.commit_schedule_update("g", [Work("a2", operator="a")])
    with refused("operator_busy"):
        begin(store, "a2")
    feed(store, first, 1, ("end", "completed"))
    assert store.get_claim("g", begin(store, "a2")).activation == "running"


def test_runtime_events_are_idempotent_by_event_id(store, open_store):
    intent_id = begin(store, "a")
    events = ("1", "emitted", "x"), ("2", "partial", "y"), ("3", "noted", 5), ("4", "completed")
    first = feed(store, intent_id, 1, *events[:2], events[0])
    assert [row.created for row in first] == [True, True, False]
    store = open_store()
    second = feed(store, intent_id, 1, *events)
    assert [row.created for row in second] == [False, False, True, True]
    with writes_nothing(store.log):
        assert feed(store, intent_id, 1, *events) == [replace(r, created=False) for r in second]
    view = replay(store.log, "g")
    first_record, last_record = (record.record_id for record in view.records)
    assert [row.record_id for row in second] == [first_record, None, None, last_record]
    assert view.omitted_partials == 1


def test_only_the_current_attempt_may_report(store):
    intent_id = claim(store, "a").intent_id

    def is_refused(attempt):
        with writes_nothing(store.log), refused("stale_attempt"):
            feed(store, intent_id, attempt, ("end", "completed"))

    is_refused(1)
    store.begin_intent_execution("g", intent_id, 1)
    is_refused(2)
    store.rearm_intent("g", intent_id, 1)
    is_refused(1)
    store.begin_intent_execution("g", intent_id, 1)
    is_refused(1)
    assert feed(store, intent_id, 2, ("end", "completed"))[0].created


@pytest.mark.parametrize("terminal", ["completed", "failed", "cancelled"])
def test_nothing_follows_a_terminal(store, terminal):
    intent_id = begin(store, "a")
    with writes_nothing(store.log), refused("run_ended"):
        feed(store, intent_id, 1, ("1", "emitted"), ("2", terminal, "x"), ("3", "emitted"))
    feed(store, intent_id, 1, ("2", terminal, "x"))
    for kind in ("emitted", "partial", "noted", "completed", "failed", "cancelled"):
        with writes_nothing(store.log), refused("run_ended"):
            feed(store, intent_id, 1, ("late", kind, "x"))
    assert store.get_claim("g", intent_id).activation == terminal


def test_a_cancelled_run_can_only_end_as_cancelled(store):
    intent_id = begin(store, "a")
    store.cancel_intent_execution("g", intent_id, 1, "enough")
    with refused("run_ended"):
        feed(store, intent_id, 1, ("end", "completed"))
    feed(store, intent_id, 1, ("end", "cancelled"))
    row = store.get_claim("g", intent_id)
    assert (row.state, row.activation) == ("cancelled", "cancelled")


def test_times_never_go_backwards_within_a_graph(store, open_store):
    intent_id = begin(store, "a")
    later = 4e9
    for number, now in enumerate([later, later - 100, later + 5, 0.0]):
        store = open_store(clock=lambda now=now: now)
        feed(store, intent_id, 1, (str(number), "emitted"))
    records = replay(store.log, "g").records
    assert [record.emitted_at for record in records] == [later, later, later + 5, later + 5]
    assert [record.runtime_event_id for record in records] == ["0", "1", "2", "3"]
