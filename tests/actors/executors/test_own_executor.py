"""A host's own executor, whose runtime outlives the system."""

import threading

import pytest
from support import wait_for
from support.contract import ManualExecutor, begin, drive, job, kinds_of, wait

from graphfold.actors import RunEvent, Stop


@pytest.fixture
def reopen(open_system):
    """Leaves an attempt open with one event committed, and restarts with the given answers."""

    def with_answers(*answers):
        store = open_system({}).store
        store.commit_schedule_update("g", [job("a")])
        store.commit_runtime_events("g", begin(store, "a"), 1, [RunEvent("e1", "emitted", "one")])
        executor, remaining = ManualExecutor(), iter(answers)

        def inspect(activation):
            answer = next(remaining)
            if answer in ("running", "finished"):
                executor.run_claimed_intent(activation)
            return answer

        executor.inspect = inspect
        system = open_system(executor=executor)
        system.recover()
        return system.graph("g"), executor

    return with_answers


@pytest.mark.parametrize("answers", [["running"], ["finished"], ["cannot_tell", "running"]])
def test_a_surviving_run_is_adopted_and_its_stream_fed_in_again(reopen, answers):
    graph, executor = reopen(*answers)
    activation, durable = executor.take()["a"], threading.Event()
    activation.emit("one", event_id="e1"), activation.emit("two", event_id="e2")
    activation.complete("done", on_durable=durable.set)
    activation.fail("only the first end counts")
    wait(durable)
    assert (graph.output("a"), drive(graph).status) == ("done", "reconciled")
    assert kinds_of(graph, "a")[3:] == ["attempt_begun", "emitted", "emitted", "completed"]


def test_an_unknown_run_goes_again_under_its_run_id(reopen):
    graph, executor = reopen("unknown")
    activation = executor.take()["a"]
    assert activation.attempt == 2
    assert activation.run_id == wait_for(graph, "intent_claimed").value["run_id"]


def test_an_adopted_run_can_be_stopped(reopen):
    graph, executor = reopen("running")
    activation = executor.take()["a"]
    graph.schedule_update(stop=[Stop("a")])
    assert drive(graph).stops == {"a": "stopped"}
    assert executor.stopped == [activation.session_id]


def test_a_hosts_own_session_id_is_kept_for_follow_ups(open_system, executor):
    executor.provision_operator = lambda request: f"chat {request.work_id}"
    graph = open_system(executor=executor).graph("g")
    graph.schedule_update([job("a"), job("a2", operator="a")])
    for work_id in ("a", "a2"):
        activation = executor.take()[work_id]
        assert activation.session_id == "chat a"
        activation.complete()
    assert drive(graph).status == "reconciled"
