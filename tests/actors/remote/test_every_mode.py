"""One suite for `Graph`: in the leader, in a follower, and through `connect`."""

import asyncio
import contextlib
import threading
import time
from dataclasses import dataclass

import pytest
from support import PATIENCE
from support.hosting import drive, reasons, until_cancelled

from graphfold.actors import (
    Finish,
    Retry,
    RunEvent,
    Stop,
    System,
    Work,
    connect,
    connect_async,
)
from graphfold.eventlog import GraphError
from graphfold.projections import MapPolicy, replay, verify


@dataclass
class Price:
    cents: int


def fail_at_first(run):
    if run.args["fails"]:
        raise ValueError("not yet")
    return "fixed"


def refund(run):
    run.step("look", str)
    return run.wait("amount", ask={"most": 50})


def spend(run):
    for turn in range(2):
        run.step(f"turn-{turn}", lambda: run.spend(usd=1))


def keys(run):
    for key in "ab":
        run.emit(key, key=key)


async def interrupt(run):
    if run.attempt == 1:
        await run.note("started")
        await asyncio.sleep(PATIENCE)
    return "again"


AGENTS = {
    "interrupt": interrupt,
    "echo": lambda run: run.args,
    "upper": lambda run: run.item.upper(),
    "flaky": fail_at_first,
    "refund": refund,
    "spend": spend,
    "keys": keys,
    "hold": until_cancelled,
}


@pytest.fixture
def leader(log_path):
    with System(log_path, AGENTS, shared=True) as system:
        yield system
        system.close(grace=0)


@pytest.fixture(params=["leader", "follower", "connect"])
def handle(request, leader, log_path):
    if request.param == "leader":
        yield leader
    else:
        is_client = request.param == "connect"
        with connect(log_path) if is_client else System(log_path, AGENTS, shared=True) as other:
            yield other


@pytest.fixture
def graph(handle):
    return handle.graph("g")


@contextlib.contextmanager
def refused(reason):
    with pytest.raises(GraphError) as refusal:
        yield
    assert refusal.value.reason == reason


def wait_for(graph, kind, count=1):
    with graph.subscribe() as events:
        while count:
            count -= events.get(PATIENCE).kind == kind


def test_work_runs_and_every_read_agrees_with_the_leaders(graph, leader):
    result = drive(
        graph,
        Work("p", "echo", "x" * 5000, Price(5), priority=2),
        Work("k", "keys"),
        Work("e", "upper", each="k", after=["p"]),
    )

    own = leader.graph("g")
    assert result == own.reconcile_and_wait()
    assert result.status == "reconciled"
    assert graph.output("p", Price) == Price(5)
    assert graph.output("e") == {"a": "A", "b": "B"}
    assert graph.view() == own.view() == replay(leader.log, "g")
    assert graph.view(routes=False).routes == ()
    assert graph.work("p") == own.work("p")
    assert graph.summary() == own.summary()
    assert (graph.summary().counts["completed"], graph.summary().counts["failed"]) == (5, 0)
    assert graph.list_work(limit=2) == own.list_work(limit=2)
    policies = [MapPolicy("policy", graph.view().operators[-1].operator_id)]
    assert graph.readiness(policies) == own.readiness(policies)


def test_a_repeat_is_a_duplicate_and_other_content_a_conflict(graph):
    assert graph.schedule_update([Work("a", "echo")], key="k").created
    assert not graph.schedule_update([Work("a", "echo")], key="k").created
    with refused("schedule_update_conflict"):
        graph.schedule_update([Work("b", "echo")], key="k")


def test_a_refusal_has_the_leaders_reason_and_words(graph, leader):
    for call in (
        lambda graph: graph.schedule_update([Work("a", "nobody")]),
        lambda graph: graph.approve("nothing"),
        lambda graph: graph.work("nothing"),
        lambda graph: graph.send("a", "n", float("nan")),
    ):
        with pytest.raises(GraphError) as ours:
            call(graph)
        with pytest.raises(GraphError) as leaders:
            call(leader.graph("g"))
        assert ours.value.args == leaders.value.args
    assert leader.log.position == 0


def test_approvals(graph, handle):
    result = drive(graph, Work("a", "echo", approval=True), Work("b", "echo", approval=True))
    assert reasons(result) == {"a": "approval_required", "b": "approval_required"}
    assert handle.graph_ids(waiting="approval_required") == ["g"]

    graph.approve("a", by="ann")
    graph.reject("b", by="ann", reason="no")

    assert drive(graph).stops == {"b": "cancelled_before_runtime"}
    assert graph.summary().counts == {"completed": 1, "stopped": 1}


def test_a_failure_keeps_its_parts_and_is_retried_and_redone(graph, handle):
    result = drive(graph, Work("a", "flaky", args={"fails": True}, retry=Retry(1)))
    failure = result.failures["a"]
    assert (failure, failure.type, failure.message) == (
        "ValueError: not yet",
        "ValueError",
        "not yet",
    )
    assert "fail_at_first" in failure.traceback
    assert handle.graph_ids(failed=True) == ["g"]
    first_run = graph.work("a").run_id

    graph.retry("a")
    assert drive(graph).status == "failed"
    assert graph.work("a").run_id != first_run
    graph.redo("a", args={"fails": False}, retry=None)

    assert drive(graph).status == "reconciled"
    assert (graph.output("a"), graph.work("a").retry) == ("fixed", None)


def test_questions_are_listed_and_answered(graph):
    assert reasons(drive(graph, Work("a", "refund"))) == {"a": "answer_required"}
    assert [(q.work_id, q.name, q.ask) for q in graph.questions()] == [
        ("a", "amount", {"most": 50})
    ]

    graph.stop()
    graph.send("a", "amount", 40)
    graph.send("a", "amount", 40)
    with refused("answer_conflict"):
        graph.send("a", "amount", 41)
    graph.wake()

    drive(graph)
    assert (graph.output("a"), graph.work("a").steps, graph.questions()) == (40, ["look"], [])


def test_a_budget_holds_work_until_it_is_lifted(graph):
    graph.set_budget(usd=1)
    assert reasons(drive(graph, Work("a", "spend"))) == {"a": "budget_exhausted"}

    graph.set_budget(usd=None)

    assert drive(graph).status == "reconciled"
    assert graph.usage() == graph.summary().usage == {"usd": 2}


def test_interrupted_work_is_confirmed_or_resolved(graph):
    graph.schedule_update([Work(name, "interrupt", replay="confirm") for name in "ab"])
    wait_for(graph, "noted", 2)
    graph.stop(by="ann")
    assert drive(graph).status == "cancelled"
    assert graph.summary().paused
    graph.wake()
    assert set(reasons(drive(graph)).values()) == {"replay_confirm_required"}

    graph.confirm_replay("a")
    graph.resolve("b", output=Price(1))

    assert drive(graph).status == "reconciled"
    assert (graph.output("a"), graph.output("b")) == ("again", {"cents": 1})


def test_a_wait_that_times_out_leaves_the_work_running(graph):
    graph.schedule_update([Work("a", "hold")])
    wait_for(graph, "noted")
    with pytest.raises(TimeoutError, match="goes on"):
        graph.reconcile_and_wait(0.01)
    assert graph.work("a").state == "running"

    graph.schedule_update(stop=[Stop("a")])

    assert drive(graph).stops == {"a": "stopped"}


def test_a_subscription_sees_each_event_once_and_ends_with_its_handle(graph, handle, leader):
    subscription, seen = graph.subscribe(), []
    follower = threading.Thread(target=lambda: seen.extend(subscription))
    follower.start()
    for number in range(5):
        drive(leader.graph("g"), Work(f"w{number}", "echo"))
    last = leader.log.position

    handle.close()
    follower.join(PATIENCE)

    assert [event.position for event in seen] == list(range(1, last + 1))
    with refused("system_closed"):
        graph.wake()
    with refused("system_closed"):
        graph.work("w0")
    with refused("system_closed"):
        graph.summary()


def test_a_graph_is_finished_forgotten_and_pruned(graph, handle):
    drive(graph, Work("a", "echo", args="secret"))
    graph.schedule_update(finish=Finish(["a"]))
    assert graph.is_closed
    assert graph.output("a") == "secret"

    assert graph.forget(by="ann") == 2
    with refused("content_erased"):
        graph.output("a")
    drive(graph)
    assert handle.prune(time.time() + 1) == ["g"]

    for call in (graph.summary, graph.questions, graph.wake, graph.subscribe().get):
        with refused("graph_pruned"):
            call()
    assert handle.graph_ids() == []
    verify(handle.log)


def test_a_followers_control_store_gives_the_leaders_rows(leader, log_path):
    with System(log_path, AGENTS, shared=True) as follower:
        store = follower.store
        update = store.commit_schedule_update("g", [Work("a", "anyone", args=1)])
        assert [update.revision] == [row.revision for row in store.list_schedule_updates("g")]
        assert store.provision_operator("g", "a", 1).created
        claim = store.claim_intent_at_schedule_revision("g", "a", 1, prompt="mine")
        assert store.begin_intent_execution("g", claim.intent_id, 1).changed
        assert store.rearm_intent("g", claim.intent_id, 1).changed
        attempt = store.begin_intent_execution("g", claim.intent_id, 1).attempt
        ended = [RunEvent("end", "completed", 2)]
        assert store.commit_runtime_events("g", claim.intent_id, attempt, ended)[0].created
        assert store.claim_supervisor_wake("g", "wake").created
        store.begin_supervisor_wake_attempt("g", "wake", "1")
        wake = store.complete_supervisor_wake_attempt(
            "g", "wake", "1", "retryable_failed", error="no"
        )
        assert wake.attempts[0].error == "no"
        assert store.supersede_supervisor_wakes(["g"], "over") == 1
        assert store.list_claims("g") == leader.store.list_claims("g")
        assert (follower.is_leader, follower.recover()) == (False, [])


def test_an_async_client(leader, log_path):
    async def main():
        async with connect_async(log_path) as client:
            graph = client.graph("g")
            async with graph.subscribe() as events:
                await graph.schedule_update([Work("a", "echo", args=1)])
                assert (await events.get(PATIENCE)).kind == "work_added"
            assert (await graph.reconcile_and_wait(PATIENCE)).status == "reconciled"
            return await graph.output("a"), await client.graph_ids()

    assert asyncio.run(main()) == (1, ["g"])
