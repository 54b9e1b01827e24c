"""A limit on file size stands in for a full disk. It binds a whole process, so each is a child."""

import logging
import os
import resource
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from faults.history import completed, stored_work
from faults.processes import run_child
from support import PATIENCE, refused, wait_for

from graphfold.actors import System, Work
from graphfold.eventlog import GraphError
from graphfold.projections import replay

LARGE = "x" * 200_000


@contextmanager
def disk_full_at(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def no_room():
    """Even a write into a page that the file already has fails."""
    return disk_full_at(0)


class Gated:
    """An agent whose first run waits to be released."""

    def __init__(self):
        self.runs, self.started, self.release = [], threading.Event(), threading.Event()

    def __call__(self, run):
        self.runs.append(run.work_id)
        self.started.set()
        self.release.wait()
        return LARGE


def a_refused_update_leaves_no_trace(path):
    with System(path, {"echo": lambda run: run.work_id}) as system:
        graph = system.graph("g")
        graph.schedule_update(add_work=[Work("a", agent="echo")])
        graph.reconcile_and_wait()
        before = graph.view(), system.log.head
        with no_room():
            for handle in (graph, system.graph("new")):
                with refused("log_write_failed", path):
                    handle.schedule_update(add_work=[Work("b", agent="echo", instruction="one")])
            with refused("log_write_failed"):
                graph.stop()
            assert (graph.view(), system.log.head) == before
            assert graph.output("a") == "a"
            assert graph.reconcile_and_wait().status == "reconciled"
        update = graph.schedule_update(add_work=[Work("b", agent="echo", instruction="two")])
        assert (update.revision, update.created) == (2, True)
        assert graph.reconcile_and_wait().status == "reconciled"
        assert system.graph_ids() == ["g"]
        assert replay(system.log, "g") == graph.view()


def a_result_is_kept_and_committed_once_there_is_room(path):
    agent = Gated()
    with System(path, {"slow": agent}) as system:
        graph = system.graph("g")
        graph.schedule_update(
            add_work=[Work("a", "slow", replay="confirm"), Work("b", "slow", after=["a"])]
        )
        assert agent.started.wait(PATIENCE)
        with no_room():
            agent.release.set()
            for _ in range(3):
                with refused("log_write_failed"):
                    graph.reconcile_and_wait(PATIENCE)
            assert graph.work("a").state == "running"
            assert agent.runs == ["a"], "b ran without a durable claim"
        wait_for(graph, "completed", "b")  # Nobody has to ask again.
        assert agent.runs == ["a", "b"]
        assert graph.output("a") == LARGE
        assert replay(system.log, "g") == graph.view()


def work_that_cannot_be_claimed_does_not_start(path):
    runs = []
    with System(path, {"step": lambda run: runs.append(run.attempt)}) as system:
        system.store.commit_schedule_update("g", [Work("a", agent="step")])
        graph = system.graph("g")
        with no_room():
            with refused("log_write_failed"):
                graph.reconcile_and_wait(PATIENCE)
            assert runs == []
        assert graph.reconcile_and_wait(PATIENCE).status == "reconciled"
        assert runs == [1]


def every_waiter_hears_of_it(path):
    """Also one whose own graph has not had its turn at the store."""
    agent = Gated()
    with System(path, {"slow": agent}) as system:
        system.store.commit_schedule_update("other", [Work("b", agent="slow")])
        system.graph("g").schedule_update(add_work=[Work("a", agent="slow")])
        assert agent.started.wait(PATIENCE)
        with no_room():
            agent.release.set()
            for graph_id in ("g", "other"):
                with refused("log_write_failed"):
                    system.graph(graph_id).reconcile_and_wait(PATIENCE / 4)
        assert system.graph("other").reconcile_and_wait(PATIENCE).status == "reconciled"


def a_supervisors_turn_is_kept(path):
    in_turn, release = threading.Event(), threading.Event()

    def supervisor(turn):
        if not turn.view.schedule.work:
            in_turn.set()
            release.wait()
            turn.schedule_update(add_work=[Work("a", agent="step")])

    with System(path, {"step": lambda run: "done"}, supervisor=supervisor) as system:
        graph = system.graph("g")
        graph.wake()
        assert in_turn.wait(PATIENCE)
        with no_room():
            release.set()
            with refused("log_write_failed"):
                graph.reconcile_and_wait(PATIENCE)
        assert graph.reconcile_and_wait(PATIENCE).status == "reconciled"
        assert graph.output("a") == "done"
        assert replay(system.log, "g") == graph.view()


def closing_gives_up_and_says_so(path):
    agent, warnings = Gated(), []
    logging.getLogger("graphfold").addFilter(lambda record: warnings.append(record.getMessage()))
    system = System(path, {"slow": agent})
    graph = system.graph("g")
    graph.schedule_update(add_work=[Work("a", agent="slow")])
    assert agent.started.wait(PATIENCE)
    run_id = graph.work("a").run_id
    with no_room():
        agent.release.set()
        with refused("log_write_failed"):
            graph.reconcile_and_wait(PATIENCE)
        system.close(grace=0)
    assert any("interrupted" in warning for warning in warnings)
    with System(path, {"slow": agent}) as system:
        assert system.graph("g").reconcile_and_wait().status == "reconciled"
    row = stored_work(path)["a"]
    assert (row.run_id, row.attempts) == (run_id, 2)


def a_log_that_cannot_be_created_leaves_no_half(path):
    for size in (0, 5000, 9000):
        with disk_full_at(size), refused("log_write_failed", path):
            System(path)
    with System(path) as system:
        assert system.log.position == 0


def a_log_without_its_lock_file_is_read_and_not_written(path):
    """LMDB maps that file, so one with no room behind it would end the process with SIGBUS."""
    with System(path) as system:
        system.store.commit_schedule_update("g", [Work("a", agent="step")])
    lock_file = Path(path, "lock.mdb")
    lock_file.unlink()
    with no_room():
        assert list(stored_work(path)) == ["a"]
        with refused("log_write_failed", "lock.mdb", "full"):
            System(path)
    with System(path) as system:
        assert system.graph_ids() == ["g"]
        assert lock_file.stat().st_blocks * 512 >= lock_file.stat().st_size > 0


def a_disk_that_keeps_filling_loses_nothing(path):
    """Room comes back a little at a time, so commits are cut off at many different points."""
    runs, refusals = [], 0

    def step(run):
        runs.append(run.work_id)
        run.emit("progress")
        return run.work_id * 4000

    work = [Work(f"w{n}", "step", after=[f"w{n - 5}"] if n >= 5 else []) for n in range(40)]
    with System(path, {"step": step}) as system:
        graph = system.graph("g")
        size, result = os.path.getsize(Path(path, "data.mdb")), None
        while result is None:
            size += 70_001
            with disk_full_at(size):
                try:
                    graph.schedule_update(add_work=work)
                    result = graph.reconcile_and_wait(PATIENCE)
                except GraphError as error:
                    assert error.reason == "log_write_failed"
                    refusals += 1
        assert result.status == "reconciled"
        assert replay(system.log, "g") == graph.view()
        assert all(graph.output(name) == name * 4000 for name in runs)
    assert refusals
    assert sorted(runs) == sorted(completed(path)) == sorted(item.work_id for item in work)


@pytest.mark.parametrize(
    "scenario",
    [
        a_refused_update_leaves_no_trace,
        a_result_is_kept_and_committed_once_there_is_room,
        work_that_cannot_be_claimed_does_not_start,
        every_waiter_hears_of_it,
        a_supervisors_turn_is_kept,
        closing_gives_up_and_says_so,
        a_log_that_cannot_be_created_leaves_no_half,
        a_log_without_its_lock_file_is_read_and_not_written,
        a_disk_that_keeps_filling_loses_nothing,
    ],
)
def test_on_a_full_disk(scenario, log_path):
    run_child(scenario, log_path)
