"""Where runs are placed, and what happens when workers, nodes and owners are lost."""

import os
import re
import signal
import sys
import threading
import types

import pytest
from cluster.board import PATIENCE, eventually, is_alive
from cluster.loopback import add_node, owner_pid
from support import refused, wait_for
from support.hosting import REPOSITORY

from graphfold.actors import RayExecutor, Stop, Work

pytestmark = pytest.mark.ray


@pytest.fixture
def start(cluster, open_system):
    def start_(agents, *work, **options):
        executor = RayExecutor(agents, cluster.address, **options)
        graph = open_system(executor=executor, stop_grace=PATIENCE).graph("g")
        graph.schedule_update(add_work=work)
        return graph

    return start_


def hangs_once(board):
    def agent(run):
        board.mark(f"{run.work_id} began")
        if run.attempt == 1:
            threading.Event().wait(PATIENCE)
        return run.attempt

    return agent


def test_the_guides_script_prints_what_it_says(cluster, tmp_path, monkeypatch, capsys):
    guide = (REPOSITORY / "docs" / "ray.md").read_text(encoding="utf-8")
    (script,) = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(script, {"__name__": "__main__"})
    assert script.rpartition("# ")[2] in capsys.readouterr().out


def test_workers_are_reused_and_agents_get_their_resources(start):
    def placement(run):
        import ray

        context = ray.get_runtime_context()
        (node,) = (node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
        return ["second" in node["Resources"], os.environ.get("CUDA_VISIBLE_DEVICES") or None]

    steps = [f"step {number}" for number in range(40)]
    graph = start(
        {"pid": lambda run: os.getpid(), "gpu": placement, "head": placement},
        *(Work(step, agent="pid", after=steps[:n][-1:]) for n, step in enumerate(steps)),
        Work("gpu", agent="gpu", after=steps),
        Work("head", agent="head", after=steps),
        resources={"gpu": {"num_gpus": 1}, "head": {"num_cpus": 2, "resources": {"head": 1}}},
    )
    assert graph.reconcile_and_wait(PATIENCE).status == "reconciled"
    processes = {graph.output(step) for step in steps}
    assert len(processes) <= 4 and os.getpid() not in processes
    assert graph.output("gpu") == [True, "0"]
    assert graph.output("head") == [False, None]


def test_a_lost_node_interrupts_its_runs(cluster, start, board):
    doomed = add_node(cluster, num_cpus=2, resources={"spot": 2})
    graph = start(
        {"spot": hangs_once(board)},
        Work("safe", agent="spot"),
        Work("careful", agent="spot", replay="confirm"),
        resources={"spot": {"resources": {"spot": 1}}},
    )
    workers = [board.wait("safe began"), board.wait("careful began")]
    cluster.remove_node(doomed, allow_graceful=False)
    replacement = add_node(cluster, num_cpus=1, resources={"spot": 1})
    try:
        result = graph.reconcile_and_wait(PATIENCE)
    finally:
        cluster.remove_node(replacement, allow_graceful=False)
    assert result.failures == {}
    assert graph.output("safe") > 1
    assert result.deferred["careful"].reason == "replay_confirm_required"
    assert board.count("careful began") == 1
    assert not any(map(is_alive, workers))


def test_a_lost_worker_or_owner_interrupts_and_spends_no_retry(start, board):
    graph = start({"hangs": hangs_once(board)}, Work("a", agent="hangs"))
    os.kill(board.wait("a began"), signal.SIGKILL)
    assert graph.reconcile_and_wait(PATIENCE).status == "reconciled"
    assert graph.output("a") == 2

    graph.schedule_update(add_work=[Work("b", agent="hangs")])
    worker = board.wait("b began")
    os.kill(owner_pid(), signal.SIGKILL)
    assert graph.reconcile_and_wait(PATIENCE).status == "reconciled"
    assert graph.output("b") == 2
    assert not is_alive(worker)


def test_a_worker_that_ignores_a_stop_is_killed(start, board):
    def spins(run):
        board.mark("began")
        return sum(range(10**13))  # One call in C: no other thread of the worker gets to run.

    graph = start({"spins": spins}, Work("a", agent="spins"), kill_after=0.1)
    worker = board.wait("began")
    graph.schedule_update(stop=[Stop("a", "not needed")])
    graph.reconcile_and_wait(PATIENCE)
    assert graph.work("a").state == "stopped"
    eventually(lambda: not is_alive(worker), "the worker to die")


def test_a_close_kills_what_ignores_it(cluster, open_system, board):
    executor = RayExecutor({"hangs": hangs_once(board)}, cluster.address, kill_after=PATIENCE)
    system = open_system(executor=executor)
    system.graph("g").schedule_update(add_work=[Work("a", agent="hangs")])
    worker = board.wait("a began")
    system.close(grace=0)
    eventually(lambda: not is_alive(worker), "the worker to die")


def test_work_that_waits_for_resources_can_be_stopped_and_its_timeout_has_not_begun(start, board):
    graph = start(
        {"huge": lambda run: board.mark("began"), "slow": lambda run: run.cancelled.wait(PATIENCE)},
        Work("queued", agent="huge", timeout=0.01),
        Work("late", agent="slow", timeout=0.5),
        resources={"huge": {"num_cpus": 1000}},
    )
    wait_for(graph, "failed", "late")
    graph.schedule_update(stop=[Stop("queued", "no room")])
    assert list(graph.reconcile_and_wait(PATIENCE).failures) == ["late"]
    assert (graph.work("queued").state, board.count("began")) == ("stopped", 0)


def test_a_module_that_the_workers_lack_fails_the_work(start, monkeypatch):
    module = types.ModuleType("only_on_the_host")
    exec("def agent(run): pass", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    graph = start({"absent": module.agent}, Work("a", agent="absent"))
    failure = graph.reconcile_and_wait(PATIENCE).failures["a"]
    assert failure.type == "NotStarted"
    assert "No module named 'only_on_the_host'" in failure


def test_what_ray_cannot_take_is_refused_at_once(cluster, open_system, tmp_path):
    lock = threading.Lock()
    with refused("invalid_argument", "'locked'", "cannot be sent"):
        RayExecutor({"locked": lambda run: lock.locked()}, cluster.address)
    with refused("invalid_argument", "'greedy'", "num_cpus"):
        RayExecutor({"greedy": print}, cluster.address, resources={"greedy": {"num_cpus": -1}})

    executor = RayExecutor({}, cluster.address)
    system = open_system(executor=executor)
    with refused("invalid_argument", "no open system"):
        type(system)(tmp_path / "second log", executor=executor)
