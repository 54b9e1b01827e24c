"""A host is killed, and the next one finds its runs on the cluster."""

import contextlib
import itertools
import os
import queue
import signal
import subprocess
import sys

import pytest
from cluster import host
from cluster.board import PATIENCE, Board, eventually, is_alive
from cluster.loopback import owner_pid, owners

from graphfold.actors import RayExecutor, Stop, System
from graphfold.eventlog import EventLog
from graphfold.eventlog.events import RuntimeEvent

pytestmark = pytest.mark.ray


class WatchedExecutor(RayExecutor):
    def __init__(self, board, address):
        super().__init__(host.agents_for(board), address, resources=host.RESOURCES)
        self.answers = queue.SimpleQueue()

    def inspect(self, activation):
        answer = super().inspect(activation)
        self.answers.put((activation.work_id, answer))
        return answer

    def next_answer(self):
        """A loaded machine may not be able to tell at first."""
        while (answer := self.answers.get(timeout=PATIENCE))[1] == "cannot_tell":
            pass
        return answer


@pytest.fixture
def start_host(cluster, log_path, board):
    started = []

    def start(*scenario):
        arguments = [cluster.address, log_path, board.folder, *scenario]
        started.append(subprocess.Popen([sys.executable, host.__file__, *arguments]))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def executor(cluster, board):
    return WatchedExecutor(board, cluster.address)


def kill(process):
    process.kill()
    await_death(process)


def await_death(process):
    assert process.wait(PATIENCE) == -signal.SIGKILL


def noted(log_path):
    with EventLog.open(log_path, readonly=True) as log:
        events = [event for frame in log.frames() for event in frame.events]
    return {e.work_id for e in events if isinstance(e, RuntimeEvent) and e.facet == "noted"}


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_every_agent_runs_once_although_the_host_is_killed_midway(
    start_host, executor, open_system, board, log_path
):
    first_host = start_host("diamond")
    board.wait("ends meanwhile began")
    board.wait("goes on began")
    # These notes are durable, and will be fed in again.
    eventually(lambda: noted(log_path) >= {"ends meanwhile", "goes on"}, "the first notes")
    kill(first_host)
    board.mark("let ends meanwhile go")
    board.wait("ends meanwhile ended")

    system = open_system(executor=executor)
    assert system.recover() == ["g"]
    answers = dict(executor.next_answer() for _ in range(2))
    assert answers["goes on"] == "running"
    assert answers["ends meanwhile"] != "unknown"
    board.mark("let goes on go")
    graph = system.graph("g")
    assert graph.reconcile_and_wait(PATIENCE).status == "reconciled"

    assert graph.output("last") == "last(ends meanwhile(first()), goes on(first()))"
    for work in host.GRAPHS["diamond"]:
        assert board.count(f"{work.work_id} began") == 1
        assert graph.work(work.work_id).attempts == 1
        assert graph.work(work.work_id).notes == ["before", "after"]
    system.close()
    workers = [board.wait(f"{name} began") for name in ("first", "ends meanwhile", "goes on")]
    eventually(lambda: not any(map(is_alive, workers)), "the killed host's workers to end")


def test_a_stream_waits_for_the_next_host_and_is_logged_once(
    start_host, executor, open_system, board
):
    await_death(start_host("stream", "in mid-stream"))
    graph = open_system(executor=executor).graph("g")
    assert graph.reconcile_and_wait(PATIENCE).status == "reconciled"
    assert executor.next_answer() == ("a", "running")
    with graph.subscribe() as events:
        run = itertools.takewhile(lambda event: event.kind != "completed", events)
        streamed = [event.value for event in run if event.kind == "partial"]
    assert streamed == list(range(host.STREAM_LENGTH))
    assert board.count("a began") == 1


@pytest.mark.parametrize(
    "moment",
    [
        "after StepBegun3 pay",
        "before StepEnded3 pay",
        "after StepEnded3 pay",
        "after WaitOpened3 thanks",
    ],
)
def test_a_step_that_waits_for_a_killed_host_gets_its_reply_from_the_next(
    start_host, executor, open_system, board, moment
):
    await_death(start_host("steps", moment))
    graph = open_system(executor=executor).graph("g")
    assert graph.reconcile_and_wait(PATIENCE).deferred["a"].reason == "answer_required"
    assert executor.next_answer() == ("a", "running")
    graph.send("a", "thanks", "ta")
    assert graph.reconcile_and_wait(PATIENCE).status == "reconciled"
    assert (graph.output("a"), board.count("paid"), graph.usage()) == ([5, "ta"], 1, {"usd": 2})


def test_a_run_that_was_never_dispatched_is_unknown(start_host, executor, open_system, board):
    await_death(start_host("one", "before the dispatch"))
    graph = open_system(executor=executor).graph("g")
    assert graph.reconcile_and_wait(PATIENCE).deferred["a"].reason == "replay_confirm_required"
    assert executor.next_answer() == ("a", "unknown")
    assert board.count("a began") == 0


def test_a_result_is_kept_until_it_is_durable(start_host, executor, open_system, board):
    await_death(start_host("one", "before the commit"))
    open_system(executor=executor).close()  # It wakes no graph, so it must leave the result.
    assert len(owners()) == 1

    graph = open_system(executor=executor).graph("g")
    assert graph.reconcile_and_wait(PATIENCE).status == "reconciled"
    assert executor.next_answer() == ("a", "finished")
    assert (graph.output("a"), board.count("a began")) == ("a()", 1)


def test_a_durable_result_that_was_never_released_is_cleared(start_host, executor, open_system):
    await_death(start_host("one", "before the release"))
    assert len(owners()) == 1
    system = open_system(executor=executor)
    eventually(lambda: not owners(), "the killed host's owner to end")
    assert system.graph("g").output("a") == "a()"


def test_what_cannot_be_reached_is_not_unknown(cluster, start_host, executor, open_system, board):
    first_host = start_host("held")
    board.wait("a began")
    kill(first_host)
    (control_service,) = cluster.head_node.all_processes["gcs_server"]

    with frozen(owner_pid()):
        with frozen(control_service.process.pid):
            system = open_system(executor=executor)
            system.recover()
            assert executor.answers.get(timeout=PATIENCE) == ("a", "cannot_tell")
        for _ in range(2):
            assert executor.answers.get(timeout=PATIENCE) == ("a", "cannot_tell")
    assert executor.next_answer() == ("a", "running")
    board.mark("let a go")
    assert system.graph("g").reconcile_and_wait(PATIENCE).status == "reconciled"
    assert board.count("a began") == 1


def test_another_log_leaves_a_killed_hosts_run_alone_and_its_own_can_stop_it(
    cluster, start_host, executor, open_system, board, tmp_path
):
    first_host = start_host("held")
    worker = board.wait("a began")
    kill(first_host)
    left = owners()

    other_board = Board(tmp_path / "other board")
    other_board.mark("let a go")
    other_executor = WatchedExecutor(other_board, cluster.address)
    for _ in range(2):  # The second opening searches the cluster for this log's owners.
        with System(tmp_path / "other log", executor=other_executor) as other:
            other.graph("g").schedule_update(add_work=host.GRAPHS["held"])
            assert other.graph("g").reconcile_and_wait(PATIENCE).status == "reconciled"
    assert owners() == left
    assert is_alive(worker) and board.count("a ended") == 0

    graph = open_system(executor=executor).graph("g")
    graph.schedule_update(stop=[Stop("a", "not needed")])
    assert executor.next_answer() == ("a", "running")
    graph.reconcile_and_wait(PATIENCE)
    assert graph.work("a").state == "stopped"
    eventually(lambda: board.count("a ended") or not is_alive(worker), "the run to stop")


def test_an_owner_of_another_release_leaves_its_work_waiting_and_is_named(
    start_host, executor, open_system, board, log_path, caplog
):
    import ray

    from graphfold.actors.executors.ray.cluster import namespace_of

    await_death(start_host("one", "before the dispatch"))
    with EventLog.open(log_path, readonly=True) as log:
        options = {"name": "owner-of-old", "namespace": namespace_of(log), "num_cpus": 0}

    @ray.remote
    class Owner:
        def is_up(self):
            return True

    old = Owner.options(**options).remote()
    assert ray.get(old.is_up.remote(), timeout=PATIENCE)
    (system := open_system(executor=executor)).recover()
    assert [executor.answers.get(timeout=PATIENCE) for _ in "12"] == [("a", "cannot_tell")] * 2
    eventually(lambda: "['owner-of-old']" in caplog.text, "the warning")
    assert "another release" in caplog.text
    graph = system.graph("g")
    assert (graph.work("a").state, board.count("a began")) == ("running", 0)

    ray.kill(old)
    assert executor.next_answer() == ("a", "unknown")
    assert graph.reconcile_and_wait(PATIENCE).deferred["a"].reason == "replay_confirm_required"
