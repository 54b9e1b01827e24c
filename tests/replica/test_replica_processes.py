"""Writers that are killed, frozen or started together. GRAPHFOLD_REPLICA_KILLS=500 is the soak."""

import contextlib
import itertools
import os
import random
import shutil
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from faults.processes import Child, await_parent, say
from replicas import after_losing, objects_of
from support import PATIENCE, refused
from support.audit import cli, verified
from support.erasure import AGENTS, EVER, run_graph

from graphfold.actors import System, Work, connect
from graphfold.actors.remote.hostless import compact_log
from graphfold.eventlog import GraphError
from graphfold.eventlog.replica import protocol, shipping

KILLS = int(os.environ.get("GRAPHFOLD_REPLICA_KILLS", 8)) // 2
LEASE = 0.3
STEPS = 4


def steps(run):
    for number in range(STEPS):
        run.emit("a word", partial=True)
        run.step(f"s{number}", say, "ran", run.graph_id, number)
        say("finished", run.graph_id, number)


def write_until_killed(path, url, turn):
    shipping.OBJECTS_PER_SNAPSHOT, protocol.PART_BYTES = 15, 20_000
    say("opening")
    system = System(path, AGENTS | {"steps": steps}, replica=url, replica_lease=0.1)
    say("open")
    system.recover()
    for number in itertools.count():
        graph = system.graph(f"{turn}-{number}")
        graph.schedule_update([Work("w", "steps")])
        say("acknowledged", graph.id)
        graph.reconcile_and_wait()
        if number % 3 == 1:
            graph.forget()
            threading.Thread(target=compact_log, args=(path,)).start()


@pytest.mark.timeout(3600)
def test_killing_the_writer_and_deleting_its_directory_loses_and_repeats_nothing(
    log_path, tmp_path, url
):
    """Every other round first opens the directory that the kill left, as a restart would."""
    chance, counts, first_url = random.Random(url[:2]), Counter(), url
    for turn in range(KILLS):
        if not turn % 25:  # So that a round costs the same at any size of the test.
            url, finished, acknowledged = f"{first_url}-{turn}", set(), set()
        with Child(write_until_killed, log_path, url, turn) as host:
            assert host.hear() == ["opening"]
            if chance.random() < 0.85:
                assert host.hear() == ["open"]
            time.sleep(chance.uniform(0, 0.6))
            assert host.process.poll() is None
            host.kill()
            for what, *step in host:
                counts[what] += 1
                assert what != "ran" or tuple(step) not in finished
                if what == "finished":
                    finished.add(tuple(step))
                elif what == "acknowledged":
                    acknowledged.add(step[0])
        if acknowledged:
            cli("restore", url, copy := tmp_path / "copy")
            with System(copy) as system:
                assert acknowledged <= set(system.graph_ids())
                for graph_id, number in finished:
                    assert f"s{number}" in system.graph(graph_id).work("w").steps
            verified(copy)
            shutil.rmtree(copy)
        if turn % 2:
            System(log_path, replica=url).close()
            verified(log_path)
        shutil.rmtree(log_path, ignore_errors=True)
    print(KILLS, "kills", dict(counts))
    assert counts["finished"]


def pay_when_told(path, url):
    def pay(run):
        say("running")
        await_parent()
        try:
            run.step("pay", say, "paid by the first", replay="confirm")
        finally:
            ended.set()

    def idle(run):
        while not run.cancelled:
            time.sleep(0.01)
        stopped.set()

    ended, stopped = threading.Event(), threading.Event()
    with System(path, {"pay": pay, "idle": idle}, replica=url, replica_lease=LEASE) as system:
        system.graph("g").schedule_update([Work("idle", "idle"), Work("w", "pay")])
        assert ended.wait(PATIENCE) and stopped.wait(PATIENCE)
        for call in (system.graph("late").stop, system.graph("g").reconcile_and_wait):
            with refused("log_fenced", url):
                call()
        say("leads", system.is_leader)


def test_a_thawed_writer_acknowledges_nothing_and_begins_no_confirm_step(log_path, tmp_path, url):
    agents = AGENTS | {"pay": lambda run: run.step("pay", str, "paid", replay="confirm")}
    with Child(pay_when_told, log_path, url) as first:
        assert first.hear() == ["running"]
        first.process.send_signal(signal.SIGSTOP)
        first.proceed()
        before = set(objects_of(url))
        with System(other := tmp_path / "other", agents | {"idle": str}, replica=url) as second:
            second.graph("g").reconcile_and_wait()
            for name in "ab":
                run_graph(second, name)
                cli("compact", other)
            assert before & set(objects_of(url)) == {"probe"}
            first.process.send_signal(signal.SIGCONT)
            assert first.finish() == [["leads", False]]
            run_graph(second, "c")
            head = second.log.head
    with after_losing(other, url) as system:
        assert (system.log.head, system.graph("g").output("w")) == (head, "paid")
    with System(log_path, replica=url) as system:
        assert system.log.head == head


@pytest.mark.parametrize("shared", [False, True])
def test_of_two_machines_that_start_at_once_one_writes(tmp_path, url, shared):
    together = threading.Barrier(2)

    def start(name):
        together.wait()
        try:
            return System(tmp_path / name, AGENTS, replica=url, replica_lease=1.5, shared=shared)
        except GraphError as error:
            return error

    with ThreadPoolExecutor() as pool:
        loser, winner = sorted(pool.map(start, "ab"), key=lambda it: isinstance(it, System))
    with winner:
        assert (loser.reason, "another directory" in loser.message) == ("log_locked", True)
        assert run_graph(winner, "g").output("w")


def lead_and_die_after_a_put(path, url):
    """So the replica has a commit, and a receipt, that the directory lacks."""
    create = protocol._create

    def create_and_die(bucket, name, data):
        found = create(bucket, name, data)
        if b"fatal" in data:
            os.kill(os.getpid(), signal.SIGKILL)
        return found

    protocol._create = create_and_die
    with System(path, AGENTS, replica=url, shared=True, replica_lease=600):
        say("leading")
        await_parent()


def test_a_follower_takes_over_at_once_and_its_write_takes_effect_once(log_path, url):
    with Child(lead_and_die_after_a_put, log_path, url) as leader:
        leader.hear()
        with System(log_path, AGENTS, replica=url, shared=True) as follower:
            graph = run_graph(follower, "g")
            assert not follower.is_leader
            assert graph.schedule_update([Work("fatal", "echo", "again")]).created
            graph.reconcile_and_wait()
            assert (follower.is_leader, graph.output("fatal")) == (True, "notes on again")
            head = verified(log_path).head
    with after_losing(log_path, url) as system:
        assert system.log.head == head


def test_clients_and_commands_write_through_the_replica_when_no_host_runs(log_path, tmp_path, url):
    with System(log_path, AGENTS, replica=url, replica_lease=600) as system:
        run_graph(system, "old")
        run_graph(system, "g", Work("w", "echo", approval=True))
    cli("approve", log_path, "--graph", "g", "w")
    with connect(log_path) as client:
        assert client.prune(EVER) == ["old"]
        cli("compact", log_path)
        with System(tmp_path / "other", AGENTS, replica=url, replica_lease=1.5) as other:
            assert other.graph("g").reconcile_and_wait().status == "reconciled"
            with refused("log_locked", "another directory"):
                client.graph("g").stop()
        client.graph("g").set_budget(usd=1)
        assert client.graph("g").output("w")
        with contextlib.closing(after_losing(tmp_path / "other", url)) as other:
            assert other.log.head == client.log.head
