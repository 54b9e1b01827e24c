"""What goes into the store comes back whole, and what is refused leaves nothing."""

import msgspec
import pytest
from support import refused, wait_for
from support.hosting import drive
from support.kills import KillableHost

from graphfold.actors import Finish, Retry, Stop, Work
from graphfold.actors.protocol import commands
from graphfold.actors.store import decide
from graphfold.eventlog import GraphError, events
from graphfold.projections import replay, verify


def test_graph_work_gives_every_field_of_the_work(log_path):
    with KillableHost(log_path) as host:
        host.open()
        host.drive(Work("a", "give"), Work("old", "give"), Work("src", "give", each="a"))
        record_id = host.graph.view().records[0].record_id
        given = [
            Work("w", "give", "do", {"n": 1}, ("a",), "a", (record_id,), "old", "all_settled"),
            Work("r", "give", retry=Retry(3, 2, 4, 9), timeout=7, approval=True, replay="confirm"),
            Work(
                "e", "give", each="src", flatten=True, not_before=1e9, priority=-2, retry=Retry(2)
            ),
        ]
        host.add_and_die(*given)
        for work in given:
            stored = host.graph.work(work.work_id)
            assert Work(*(getattr(stored, name) for name in Work.__struct_fields__)) == work


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (Work, {"work_id": "w", "aproval": True}),
        (Work, {"work_id": "w", "retry": {"attempts": 2, "dealy": 1}}),
        (Stop, {"target_id": "w", "cascades": True}),
        (Finish, {"resluts": []}),
    ],
)
def test_decoding_refuses_a_misspelt_field(kind, fields):
    with pytest.raises(msgspec.ValidationError, match="unknown field"):
        msgspec.convert(fields, kind)
    with pytest.raises(msgspec.ValidationError, match="unknown field"):
        msgspec.json.decode(msgspec.json.encode(fields), type=kind)


def begun(store, work):
    revision = store.commit_schedule_update("g", [work]).revision
    store.provision_operator("g", work.work_id, revision)
    claim = store.claim_intent_at_schedule_revision("g", work.work_id, revision)
    store.begin_intent_execution("g", claim.intent_id, revision)
    return claim.intent_id


def test_a_store_alone_releases_work_that_needs_confirmation(open_store):
    store = open_store()
    again, settled = (begun(store, Work(name, "a", replay="confirm")) for name in ("w", "v"))
    with refused("work_not_interrupted"):
        store.confirm_replay("g", "w")

    store = open_store()
    for intent_id in (again, settled):
        store.rearm_intent("g", intent_id, 2)
    with refused("work_not_runnable", "replay_confirm_required"):
        store.begin_intent_execution("g", again, 2)
    store.confirm_replay("g", "w", by="operator")
    assert store.begin_intent_execution("g", again, 2).attempt == 2
    store.resolve("g", "v", "paid", by="operator")
    assert store.get_claim("g", settled).activation == "completed"
    verify(store.log)


def test_rows_say_why_a_claim_was_cancelled_and_why_a_wakes_attempt_failed(open_store):
    store = open_store()
    intent_id = begun(store, Work("w", "a"))
    assert store.get_claim("g", intent_id).reason is None
    store.cancel_intent_execution("g", intent_id, 1, "over quota")
    store.claim_supervisor_wake("g", "wake")
    store.begin_supervisor_wake_attempt("g", "wake", "1")
    store.complete_supervisor_wake_attempt("g", "wake", "1", "retryable_failed", error="model down")
    store.begin_supervisor_wake_attempt("g", "wake", "2")

    store = open_store()
    assert [row.reason for row in store.list_claims("g")] == ["over quota"]
    [wake] = store.recover_supervisor_wakes()
    assert wake == store.get_supervisor_wake("g", "wake")
    assert "model down" in wake.attempts[0].error
    assert wake.attempts[1].error is None


def test_a_command_that_is_refused_midway_leaves_no_event_behind(open_system, monkeypatch):
    def pause_then_refuse(tx, command):
        tx.append(events.GraphPaused())
        raise GraphError("inconsistent_event", "refused after its first event")

    monkeypatch.setitem(decide.DECIDE, commands.Label, pause_then_refuse)
    system = open_system({"a": lambda run: [run.step(str(n), int) for n in range(100)]})
    graph = system.graph("g")
    graph.schedule_update([Work("w", "a")])
    wait_for(graph, "step_ended")
    for _ in range(20):  # Most share a commit with a step, which must stay.
        with refused("inconsistent_event"):
            graph.label(a="b")
    assert (drive(graph).status, len(graph.work("w").steps)) == ("reconciled", 100)
    assert replay(system.log, "g") == graph.view()
    verify(system.log)


def test_a_call_that_is_refused_after_redoing_a_child_leaves_the_child_alone(log_path):
    def parent(run):
        try:
            return run.call("c", [Work("a", "give"), *(Work("b", name) for name in run.args)])
        except GraphError as error:
            return error.reason

    with KillableHost(log_path) as host:
        host.open(parent=parent)
        host.drive(Work("p", "parent", args=[]))
        host.ran()
        host.graph.redo("p", args=["nobody"])
        assert (host.drive().status, host.graph.output("p")) == ("reconciled", "unknown_agent")
        assert (host.ran(), host.states()["p/c/a"]) == (["p"], "superseded")
