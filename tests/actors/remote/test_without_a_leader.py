"""A client with no host, or with one that is not shared."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE
from support.hosting import drive, reasons

from graphfold.actors import ControlStore, System, Work, connect
from graphfold.eventlog import GraphError
from graphfold.projections import verify

AGENTS = {"echo": lambda run: run.args}


@pytest.fixture
def client(log_path):
    with connect(log_path) as client:
        yield client


def test_clients_commit_by_themselves_and_see_each_others_writes(client, log_path, open_system):
    graph = client.graph("g")
    with connect(log_path) as other, other.graph("g").subscribe() as events:
        graph.schedule_update([Work("a", "echo", args=1, approval=True)])
        assert events.get(PATIENCE).kind == "work_added"
        assert reasons(drive(graph)) == {"a": "approval_required"}
        other.graph("g").approve("a")
    graph.schedule_update([Work("b", "echo", after="a")])
    assert graph.summary().waiting == {"input_not_committed": 1}
    with pytest.raises(TimeoutError):
        graph.reconcile_and_wait(0.05)

    system = open_system(AGENTS)

    assert system.recover() == ["g"]
    assert drive(system.graph("g")).status == "reconciled"
    assert graph.output("a") == 1
    verify(client.log)


def test_a_wait_for_work_ends_when_a_host_comes(client, open_system):
    client.graph("g").schedule_update([Work("a", "echo")])
    with ThreadPoolExecutor(1) as pool:
        wait = pool.submit(drive, client.graph("g"))
        open_system(AGENTS, shared=True)
        assert wait.result().status == "reconciled"


@pytest.mark.parametrize("shared", [False, True])
def test_a_busy_client_never_keeps_a_starting_host_out(client, log_path, shared):
    is_over, written = threading.Event(), threading.Semaphore(0)

    def write():
        count = 0
        while not is_over.is_set():
            try:
                client.graph("g").schedule_update([Work(f"w{count}", "echo", approval=True)])
            except GraphError as refusal:
                assert refusal.reason == "log_locked"
            else:
                count += 1
                written.release()
        return count

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            for _ in range(10):
                while written.acquire(blocking=False):
                    pass
                assert written.acquire(timeout=PATIENCE)
                with System(log_path, AGENTS, shared=shared) as system:
                    assert system.is_leader
        finally:
            is_over.set()
    assert client.graph("g").summary().counts == {"pending": writer.result()}


def test_log_locked_says_what_to_do(client, log_path, open_system):
    def message(call):
        with pytest.raises(GraphError) as refusal:
            call()
        assert refusal.value.reason == "log_locked"
        return refusal.value.message

    drive(open_system(AGENTS).graph("g"), Work("a", "echo", args=1))
    assert "open both as System(..., shared=True)" in message(lambda: System(log_path))
    assert "Start that host with shared=True" in message(lambda: System(log_path, shared=True))
    assert "Start that host with shared=True" in message(client.graph("g").stop)
    assert (client.graph("g").output("a"), client.graph("g").summary().revision) == (1, 1)

    open_system(AGENTS, shared=True)

    assert "Join it with System(..., shared=True)" in message(lambda: System(log_path))
    assert "connect(path)" in message(lambda: ControlStore.open(log_path))
    client.graph("g").stop()


def test_a_wait_for_a_pruned_graph_fails_alone(client):
    client.graph("old").schedule_update([Work("a", "echo", approval=True)])
    client.graph("old").reject("a")
    assert client.prune(time.time() + 1) == ["old"]

    with ThreadPoolExecutor(2) as pool:
        for number in range(10):
            wait = pool.submit(drive, client.graph("old"))
            assert client.graph("g").schedule_update([Work(f"w{number}", "echo")]).created
            assert wait.exception().reason == "graph_pruned"
