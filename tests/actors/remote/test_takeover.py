"""A leader ends, dies or fails, and the others go on."""

import asyncio
import contextlib
import contextvars
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE
from support.hosting import drive, events_of

from graphfold.actors import AsyncSystem, System, Work, connect
from graphfold.actors.remote import link
from graphfold.eventlog import GraphError
from graphfold.projections import verify

AGENTS = {
    "pid": lambda run: os.getpid(),
    "two steps": lambda run: [run.step(name, os.getpid) for name in ("first", "second")],
    "ask": lambda run: run.wait("q"),
}

LEADER = """
def two_steps(run):
    run.step("first", os.getpid)
    print("between the steps")
    time.sleep(600)

def fail(run):
    raise ValueError("always")

agents = {"two steps": two_steps, "fail": fail, "pid": lambda run: os.getpid()}
system = System(LOG, agents, shared=True)
assert system.is_leader
"""


@pytest.fixture
def start_leader(start_host):
    def start(more=""):
        host = start_host(f"{LEADER}\n{more}\nprint('leading')\nsys.stdin.read()")
        assert host.line() == "leading"
        return host

    return start


@pytest.fixture
def opened():
    """Keeps a system or a client open until the test ends."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


def until(graph, kind):
    """Waits on the log, and so starts no drive."""
    with graph.subscribe() as events:
        while events.get(PATIENCE).kind != kind:
            pass


def test_a_wait_and_a_subscription_go_on_and_no_step_repeats(start_leader, opened, log_path):
    host = start_leader()
    followers = [opened(System(log_path, AGENTS, shared=True)) for _ in range(2)]
    handles = [*followers, opened(connect(log_path))]
    assert [each.is_leader for each in followers] == [False, False]
    with ThreadPoolExecutor(6) as pool:
        seen = [pool.submit(list, each.graph("g").subscribe()) for each in handles]
        handles[2].graph("g").schedule_update([Work("a", "two steps")])
        waits = [pool.submit(drive, each.graph("g")) for each in handles]
        assert host.line() == "between the steps"

        host.kill()

        try:
            assert [wait.result().status for wait in waits] == ["reconciled"] * 3
            assert sorted(each.is_leader for each in followers) == [False, True]
            assert handles[2].graph("g").output("a") == [host.process.pid, os.getpid()]
            last = verify(handles[2].log).position
        finally:
            for each in handles:
                each.close()
    for events in seen:
        assert [event.position for event in events.result()] == list(range(1, last + 1))


def test_a_subscription_ends_quietly_if_its_client_closes_just_as_it_looks(log_path, monkeypatch):
    System(log_path, AGENTS).close()
    client = connect(log_path)
    events, opening = client.graph("g").subscribe(), client.log.opening

    def close_first():
        client.close()
        return opening()

    monkeypatch.setattr(client.log, "opening", close_first)
    assert list(events) == []


def test_the_next_leader_recovers_unasked_and_the_first_does_not(start_leader, opened, log_path):
    graph = opened(connect(log_path)).graph("g")
    graph.schedule_update([Work("a", "pid")])
    host = start_leader()
    opened(System(log_path, AGENTS, shared=True))
    assert graph.summary().counts == {"pending": 1}

    host.kill()

    until(graph, "completed")
    assert graph.output("a") == os.getpid()


def test_a_call_that_was_committed_and_never_answered_takes_effect_once(
    start_leader, opened, log_path
):
    host = start_leader(
        "from graphfold.actors.store.actor import StoreActor\n"
        "system.graph('g').schedule_update([Work('a', 'fail')])\n"
        "system.graph('g').reconcile_and_wait()\n"
        "StoreActor.answer = lambda *_: os.kill(os.getpid(), signal.SIGKILL)"
    )
    graph = opened(System(log_path, {"fail": lambda run: 1 / 0}, shared=True)).graph("g")

    graph.retry("a")

    assert host.wait() == -signal.SIGKILL
    drive(graph)
    assert len(events_of(graph, "retried")) == 1


def test_a_client_whose_only_leader_dies_unanswering_commits_once(start_leader, opened, log_path):
    start_leader(
        "from graphfold.actors.store.actor import StoreActor\n"
        "StoreActor.answer = lambda *_: os.kill(os.getpid(), signal.SIGKILL)"
    )
    graph = opened(connect(log_path)).graph("g")

    assert graph.schedule_update([Work("a", "pid")], key="k").created
    assert not graph.schedule_update([Work("a", "pid")], key="k").created


@pytest.mark.parametrize("has_a_follower", [False, True])
def test_a_prune_that_was_committed_and_never_answered_lists_its_graphs(
    start_leader, opened, log_path, has_a_follower
):
    client = opened(connect(log_path))
    for graph_id in "ab":
        client.graph(graph_id).schedule_update([Work("a", "pid", approval=True)])
        client.graph(graph_id).reject("a")
    host = start_leader(
        "from graphfold.actors.store.actor import StoreActor\n"
        "prune = StoreActor._prune\n"
        "StoreActor._prune = lambda *a: (prune(*a), os.kill(os.getpid(), signal.SIGKILL))"
    )
    if has_a_follower:
        opened(System(log_path, AGENTS, shared=True))

    assert client.prune(time.time() + 1) == ["a", "b"]

    assert host.wait() == -signal.SIGKILL
    assert list(client.log.summaries(pruned=True)) == []


def test_a_write_that_ends_each_leader_is_given_up(start_host, opened, log_path, monkeypatch):
    monkeypatch.setattr(link, "MAX_LEADERS_TRIED", 1)
    host = start_host("""
        from graphfold.actors.store.core import StoreCore
        StoreCore.commit = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        System(LOG, shared=True); print(); sys.stdin.read()
    """)
    host.line()
    client = opened(connect(log_path))

    with pytest.raises(GraphError, match="leaders in a row") as refusal:
        client.graph("g").set_budget(usd=1)

    assert (refusal.value.reason, client.log.position) == ("call_abandoned", 0)


def test_a_child_that_the_leader_forked_does_not_keep_its_place(start_leader, opened, log_path):
    host = start_leader(
        "print('leading'); sys.stdin.readline()\nif not os.fork(): sys.stdin.read(); os._exit(0)"
    )
    follower = opened(System(log_path, AGENTS, shared=True))
    print(file=host.process.stdin, flush=True)
    assert host.line() == "leading"

    host.kill()

    with host.process.stdin:  # Closing it ends the child.
        assert drive(follower.graph("g"), Work("a", "pid")).status == "reconciled"
    assert follower.is_leader


def test_a_newcomer_that_gets_the_lock_first_recovers_for_the_followers(
    start_leader, start_host, opened, log_path
):
    graph = opened(connect(log_path)).graph("g")
    graph.schedule_update([Work("a", "pid")])
    leader = opened(System(log_path, AGENTS, shared=True))
    follower = start_host("System(LOG, {}, shared=True); print('following'); sys.stdin.read()")
    assert follower.line() == "following"
    follower.process.send_signal(signal.SIGSTOP)
    os.waitpid(follower.process.pid, os.WUNTRACED)
    leader.close()
    assert opened(System(log_path, AGENTS, shared=True)).is_leader

    follower.process.send_signal(signal.SIGCONT)

    until(graph, "completed")


def test_writes_lose_nothing_while_leaders_close_one_after_another(opened, log_path):
    systems = [opened(System(log_path, AGENTS, shared=True)) for _ in range(4)]
    graph, is_over = opened(connect(log_path)).graph("g"), threading.Event()

    def write(name):
        count = 0
        while not is_over.is_set():
            assert graph.schedule_update([Work(f"{name}{count}", "pid")]).created
            count += 1
        return count

    with ThreadPoolExecutor(3) as pool:
        writers = [pool.submit(write, name) for name in "abc"]
        try:
            for _ in range(3):
                for each in systems:
                    each.recover()  # A leader answers it.
                [leader] = [each for each in systems if each.is_leader]
                systems.remove(leader)
                leader.close()
        finally:
            is_over.set()
    written = sum(writer.result() for writer in writers)

    assert drive(graph).status == "reconciled"
    assert graph.summary().counts == {"completed": written}


def test_a_leader_whose_actor_fails_hands_over(opened, log_path):
    times = [1.0]
    failing = opened(System(log_path, AGENTS, shared=True, clock=lambda: times[0]))
    follower = opened(System(log_path, AGENTS, shared=True))
    times.clear()

    with pytest.raises(GraphError) as failure:
        drive(failing.graph("g"), Work("a", "pid"))

    assert failure.value.reason == "actor_failed"
    assert drive(follower.graph("g"), Work("a", "pid")).status == "reconciled"
    assert (failing.is_leader, follower.is_leader) == (False, True)


def test_a_follower_brings_its_loop_context_and_wrappers_when_it_leads(log_path):
    tenant, wrapped = contextvars.ContextVar("tenant"), []

    async def main():
        async def agent(run):
            return [asyncio.get_running_loop() is loop, tenant.get()]

        loop = asyncio.get_running_loop()
        leader = System(log_path, shared=True)
        tenant.set("ours")
        async with AsyncSystem(log_path, {"agent": agent}, shared=True) as system:
            system.wrap_runs(lambda run, step: contextlib.nullcontext(wrapped.append(run.work_id)))
            assert not system.is_leader
            await asyncio.to_thread(leader.close)
            graph = system.graph("g")
            await graph.schedule_update([Work("a", "agent")])
            await graph.reconcile_and_wait(PATIENCE)
            return await graph.output("a"), system.is_leader

    assert asyncio.run(main()) == ([True, "ours"], True)
    assert wrapped == ["a"]


def test_a_follower_can_close_while_its_leader_is_frozen(start_leader, opened, log_path):
    host = start_leader()
    follower = opened(System(log_path, AGENTS, shared=True))
    host.process.send_signal(signal.SIGSTOP)
    os.waitpid(host.process.pid, os.WUNTRACED)
    with ThreadPoolExecutor(1) as pool:
        write = pool.submit(follower.graph("g").wake)
        with pytest.raises(TimeoutError):
            follower.graph("g").reconcile_and_wait(0.05)
        assert follower.graph("g").list_work().work == ()

        follower.close(grace=0)

        assert write.exception(PATIENCE).reason == "system_closed"


def test_an_agent_cannot_wait_for_its_own_graph_through_a_client(opened, log_path):
    def agent(run):
        with connect(log_path) as client:
            client.graph(run.graph_id).reconcile_and_wait(PATIENCE)

    graph = opened(System(log_path, {"agent": agent}, shared=True)).graph("g")

    assert "would wait for itself" in drive(graph, Work("a", "agent")).failures["a"]


def test_a_log_with_a_long_path_is_shared(opened, tmp_path):
    path = tmp_path / ("d" * 200) / ("é" * 100)
    leader, follower = (opened(System(path, AGENTS, shared=True)) for _ in range(2))
    drive(follower.graph("g"), Work("a", "ask"))
    leader.close()

    follower.graph("g").send("a", "q", 1)

    assert drive(follower.graph("g")).status == "reconciled"
    follower.close()
    assert not (path / "leader.sock").exists()
