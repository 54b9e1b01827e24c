"""Agents that exit, fork, or call back into the system that runs them."""

import asyncio
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor

import pykka
import pytest
from faults.processes import Child, await_parent, run_child, say
from support import PATIENCE, refused, wait_for

from graphfold.actors import Agent, Stop, System, Work
from graphfold.eventlog import EventLog, GraphError
from graphfold.projections import replay


class Unprintable(Exception):
    def __str__(self):
        sys.exit("not even this")


class BadNotes(Exception):
    @property
    def __notes__(self):
        raise RuntimeError("no notes")


class Bystander(pykka.ThreadingActor):
    def on_receive(self, message):
        return message


ERRORS = {
    "SystemExit": lambda: SystemExit(3),
    "KeyboardInterrupt": KeyboardInterrupt,
    "GeneratorExit": GeneratorExit,
    "CancelledError": asyncio.CancelledError,
    "MemoryError": MemoryError,
    "ValueError": lambda: ValueError("\ud800\0" * 3_000_000),
    "BaseExceptionGroup": lambda: BaseExceptionGroup("both", [SystemExit(), OSError()]),
    "Unprintable": Unprintable,
    "BadNotes": BadNotes,
}


def throw(run):
    raise ERRORS[run.instruction]()


async def throw_async(run):
    await asyncio.sleep(0)
    throw(run)


async def fine(run):
    return "fine"


@pytest.mark.parametrize("agent", [throw, throw_async])
@pytest.mark.parametrize("error", ERRORS)
def test_whatever_an_agent_raises_fails_that_work_alone(open_system, agent, error):
    bystander = Bystander.start()
    try:
        graph = open_system({"throw": agent, "fine": fine}).graph("g")
        graph.schedule_update(
            add_work=[
                Work("bad", agent="throw", instruction=error),
                Work("next", agent="fine", after=["bad"], join="all_settled"),
            ]
        )
        result = graph.reconcile_and_wait(PATIENCE / 4)
        assert {name: failure.type for name, failure in result.failures.items()} == {"bad": error}
        assert graph.output("next") == "fine"
        assert bystander.ask("alive", timeout=PATIENCE) == "alive"
    finally:
        bystander.stop()


def test_an_exit_in_an_async_agents_own_task_stops_no_other_agent(open_system):
    """asyncio lets a task's SystemExit out of the loop that runs it."""

    async def leave():
        sys.exit(1)

    async def parent(run):
        await asyncio.create_task(leave())

    graph = open_system({"parent": parent, "fine": fine}).graph("g")
    graph.schedule_update(
        add_work=[Work("bad", "parent"), Work("next", "fine", after=["bad"], join="all_settled")]
    )
    assert graph.reconcile_and_wait(PATIENCE / 4).failures["bad"].type == "SystemExit"
    assert graph.output("next") == "fine"


def exit_status(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def fork_and_return(run):
    pid = os.fork()
    return exit_status(pid) if pid else "the child's answer"


def fork_and_exit(run):
    pid = os.fork()
    return exit_status(pid) if pid else sys.exit(7)


async def fork_and_return_async(run):
    return fork_and_return(run)


async def fork_and_exit_async(run):
    return fork_and_exit(run)


def use_a_pool(run):
    with ProcessPoolExecutor(2, multiprocessing.get_context(run.instruction)) as pool:
        return sum(pool.map(abs, [-1, -2, -3]))


def run_forking_agent(path, agent, instruction):
    with System(path, {"fork": globals()[agent], "fine": fine}) as system:
        graph = system.graph("g")
        graph.schedule_update(
            add_work=[
                Work("a", "fork", instruction, timeout=PATIENCE / 4),
                Work("b", "fine", after=["a"]),
            ]
        )
        result = graph.reconcile_and_wait()
        assert result.status == "reconciled", result
        assert replay(system.log, "g") == graph.view()
        with refused("log_locked"):
            System(path)
        say(graph.output("a"))


@pytest.mark.parametrize(
    ("agent", "instruction", "output"),
    [
        ("fork_and_return", "", 0),
        ("fork_and_exit", "", 7),
        ("fork_and_return_async", "", 0),
        ("fork_and_exit_async", "", 7),
        ("use_a_pool", "fork", 6),
        ("use_a_pool", "spawn", 6),
    ],
)
def test_an_agent_may_fork(log_path, agent, instruction, output):
    assert run_child(run_forking_agent, log_path, agent, instruction) == [[output]]


def leave_a_child_behind(path, how):
    def linger():
        say("forked")
        os.read(parents_pipe, 1)  # Until the test lets go of it.
        say("outlived")
        os._exit(0)

    def step(run):
        if how == "multiprocessing":
            multiprocessing.get_context("fork").Process(target=linger).start()
        elif not os.fork():
            linger()
        threading.Event().wait()

    parents_pipe = os.dup(0)
    graph = System(path, {"step": step}).graph("g")
    graph.schedule_update(add_work=[Work("a", agent="step")])
    graph.reconcile_and_wait()


@pytest.mark.parametrize("how", ["os.fork", "multiprocessing"])
def test_a_forked_child_that_outlives_its_host_keeps_no_lock(log_path, open_system, how):
    with Child(leave_a_child_behind, log_path, how) as host:
        assert host.hear() == ["forked"]
        with refused("log_locked"):
            open_system()
        host.kill()
        graph = open_system({"step": fine}).graph("g")
        assert graph.reconcile_and_wait().status == "reconciled"
        host.proceed()
        assert host.hear() == ["outlived"]


def use_the_parents_system(path):
    with System(path, {"step": fine}) as system:
        graph = system.graph("g")
        graph.schedule_update(add_work=[Work("a", agent="step")])
        graph.reconcile_and_wait()
        if not (pid := os.fork()):
            for call in (graph.view, graph.wake, system.recover, lambda: system.log.position):
                with refused("forked_process"):
                    call()
            with refused("log_locked"):
                System(path)
            with refused("forked_process"):
                EventLog.open(path, readonly=True)
            sys.exit(0)  # Through the `with`, which closes the child's copy of the system.
        assert exit_status(pid) == 0
        say("the child is gone")
        await_parent()
        graph.schedule_update(add_work=[Work("b", agent="step")])
        assert graph.reconcile_and_wait().status == "reconciled"


def test_a_forked_child_can_neither_use_nor_close_its_parents_system(log_path):
    with Child(use_the_parents_system, log_path) as host:
        host.hear()
        with refused("log_locked"):
            System(log_path)
        host.finish()


def test_an_agent_may_read_and_extend_its_own_graph(open_system):
    def grow(run):
        graph = system.graph(run.graph_id)
        assert graph.work(run.work_id).state == "running"
        if run.args:
            more = Work(f"w{run.args - 1}", "grow", args=run.args - 1, after=[run.work_id])
            graph.schedule_update(add_work=[more])
        return len(graph.view().schedule.work)

    system = open_system({"grow": grow}, max_concurrency=1)
    graph = system.graph("g")
    graph.schedule_update(add_work=[Work("w5", "grow", args=5)])
    assert graph.reconcile_and_wait().status == "reconciled"
    assert graph.output("w0") == 6


def test_an_agent_that_waits_for_its_own_graph_is_refused(open_system):
    def wait(run):
        try:
            system.graph("g").reconcile_and_wait()
        except GraphError as error:
            return error.reason

    system = open_system({"wait": wait})
    system.graph("g").schedule_update(add_work=[Work("a", agent="wait")])
    system.graph("g").reconcile_and_wait(PATIENCE)
    assert system.graph("g").output("a") == "reentrant_wait"


def test_an_agent_may_wait_for_another_graph_even_with_one_slot(open_system):
    def descend(run):
        if not run.args:
            return "bottom"
        inner = system.graph(f"g{run.args - 1}")
        inner.schedule_update(add_work=[Work("a", "descend", args=run.args - 1)])
        inner.reconcile_and_wait()
        return inner.output("a")

    system = open_system({"descend": Agent(descend, max_concurrency=1)}, max_concurrency=1)
    graph = system.graph("g4")
    graph.schedule_update(add_work=[Work("a", "descend", args=4)])
    assert graph.reconcile_and_wait(PATIENCE).status == "reconciled"
    assert graph.output("a") == "bottom"


def test_an_agent_may_stop_its_own_work_or_pause_its_graph(open_system):
    def halt(run):
        graph = system.graph(run.graph_id)
        if run.graph_id == "paused":
            graph.stop()
        else:
            graph.schedule_update(stop=[Stop(run.work_id, "enough")])
        run.cancelled.wait(PATIENCE)
        return "late"

    system = open_system({"halt": halt})
    for graph_id, status, state in [
        ("paused", "cancelled", "pending"),
        ("stopped", "reconciled", "stopped"),
    ]:
        graph = system.graph(graph_id)
        graph.schedule_update(add_work=[Work("a", agent="halt")])
        assert graph.reconcile_and_wait(PATIENCE).status == status
        assert graph.work("a").state == state


@pytest.mark.parametrize("is_async", [False, True])
def test_an_agent_may_close_the_system(open_system, is_async):
    closed = threading.Event()

    def close(run):
        system.close(grace=0)
        closed.set()

    async def close_async(run):
        close(run)

    system = open_system({"step": close_async if is_async else close})
    system.graph("g").schedule_update(add_work=[Work("a", agent="step")])
    assert closed.wait(PATIENCE)
    graph = open_system({"step": fine}).graph("g")
    assert graph.reconcile_and_wait().status == "reconciled"
    assert (graph.output("a"), graph.work("a").attempts) == ("fine", 2)


def test_a_run_that_is_kept_past_its_end_writes_nothing(open_system):
    runs = []
    system = open_system({"keep": runs.append})
    graph = system.graph("g")
    graph.schedule_update(add_work=[Work("a", agent="keep")])
    end = wait_for(graph, "completed", "a")
    for number in range(1000):
        runs[0].emit(number)
        runs[0].note(number)
    graph.reconcile_and_wait()
    assert system.log.position == end.position
