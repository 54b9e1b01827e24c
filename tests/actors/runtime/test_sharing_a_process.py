"""A system is a guest in its host's process."""

import asyncio
import os
import threading

import pykka
import pytest
from faults.history import completed
from faults.processes import run_child, say
from support import PATIENCE, refused, wait_for

from graphfold.actors import Retry, System, Work
from graphfold.eventlog import EventLog
from graphfold.projections import replay


def test_two_systems_share_nothing(tmp_path):
    meeting = threading.Barrier(2, timeout=PATIENCE)

    def open_one(name):
        return System(tmp_path / name, {"meet": lambda run: (meeting.wait(), name)[1]})

    with open_one("left") as left, open_one("right") as right:
        graphs = [left.graph("g"), right.graph("g")]
        for graph in graphs:
            graph.schedule_update(add_work=[Work("a", agent="meet")])
        assert [graph.reconcile_and_wait().status for graph in graphs] == ["reconciled"] * 2
        assert [graph.output("a") for graph in graphs] == ["left", "right"]
        assert graphs[0].work("a").run_id != graphs[1].work("a").run_id

        left.close()
        with refused("system_closed", "left"):
            graphs[0].view()
        graphs[1].schedule_update(add_work=[Work("b", "meet"), Work("c", "meet")])
        assert graphs[1].reconcile_and_wait().status == "reconciled"


def test_closing_leaves_the_hosts_own_actors_running(log_path):
    hosts = pykka.ThreadingActor.start()
    try:
        System(log_path).close()
        assert hosts.is_alive()
    finally:
        hosts.stop()


def test_a_reader_in_the_process_outlives_writers_that_come_and_go(log_path):
    System(log_path).close()
    with EventLog.open(log_path, readonly=True) as reader:
        for name in "ab":
            with System(log_path, {"step": lambda run: None}) as system:
                system.graph("g").schedule_update(add_work=[Work(name, agent="step")])
                system.graph("g").reconcile_and_wait()
                view = system.graph("g").view()
            assert replay(reader, "g") == view


def forget_to_close(path, state):
    async def forever(run):
        run.emit("started")
        await asyncio.Event().wait()

    def stuck(run):
        run.emit("started")
        threading.Event().wait()

    def flood(run):
        while True:
            run.emit("started")

    agents = {"idle": lambda run: run.emit("started") and None, "done": lambda run: None}
    graph = System(path, {**agents, "async": forever, "stuck": stuck, "writing": flood}).graph("g")
    graph.schedule_update(add_work=[Work("a", "done"), Work("b", state, after=["a"])])
    wait_for(graph, "emitted")
    say("leaving")


@pytest.mark.parametrize("state", ["idle", "stuck", "async", "writing"])
def test_a_forgotten_close_does_not_hold_up_or_spoil_the_exit(log_path, state, capfd):
    assert run_child(forget_to_close, log_path, state) == [["leaving"]]
    assert capfd.readouterr().err == ""
    assert "a" in completed(log_path)


def use_every_kind_of_thread(path):
    async def flaky(run):
        if run.attempt == 1:
            raise ConnectionError

    with System(
        path,
        {"plain": lambda run: run.prompt, "flaky": flaky},
        supervisor=lambda turn: None,
        renderer=lambda instruction, inputs: instruction,
    ) as system:
        graph = system.graph("g")
        work = [Work(f"w{n}", "plain", timeout=PATIENCE) for n in range(8)]
        graph.schedule_update(add_work=[*work, Work("r", "flaky", retry=Retry(2, delay=0.01))])
        assert graph.reconcile_and_wait().status == "reconciled"
        wait_for(graph, "completed")
        with refused("log_locked"):
            System(path)


def count_what_is_left(path):
    descriptors = len(os.listdir("/dev/fd"))
    for life in range(3):
        use_every_kind_of_thread(f"{path}-{life}")
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join(PATIENCE / 4)  # It has been told to end, and may be on its way out.
    say([thread.name for thread in threading.enumerate()], len(pykka.ActorRegistry.get_all()))
    say(len(os.listdir("/dev/fd")) - descriptors)


def test_close_leaves_no_thread_actor_or_open_file(log_path):
    assert run_child(count_what_is_left, log_path) == [[["MainThread"], 0], [0]]
