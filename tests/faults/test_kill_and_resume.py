import os
import signal
import threading

import pytest
from faults.killing import kill_until_finished
from faults.processes import Child, run_child, say
from support import PATIENCE

from graphfold.actors import System, Work
from graphfold.projections import replay


@pytest.mark.parametrize("seed", [1, 2])
def test_a_host_killed_at_random_moments_keeps_the_promise(log_path, seed):
    assert kill_until_finished(log_path, seed)["kills"]


WORK = [
    Work("done", agent="step"),
    Work("safe", agent="step", after=["done"]),
    Work("payment", agent="step", after=["done"], replay="confirm"),
    Work("receipt", agent="step", after=["payment"]),
]


def hang_in_the_second_step(path):
    def step(run):
        if run.work_id != "done":
            say(run.work_id, run.run_id)
            threading.Event().wait()

    # Python leaves SIGINT ignored if the tests were started in the background.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with System(path, {"step": step}) as system:
            system.graph("g").schedule_update(add_work=WORK)
            system.graph("g").reconcile_and_wait()
    except KeyboardInterrupt:
        say("interrupted")


def test_after_a_kill_safe_work_runs_again_and_confirm_work_waits(log_path, open_system):
    with Child(hang_in_the_second_step, log_path) as child:
        run_ids = dict([child.hear(), child.hear()])
    runs = []
    agents = {"step": lambda run: runs.append((run.work_id, run.run_id, run.attempt))}

    for _ in range(2):
        system = open_system(agents)
        graph = system.graph("g")
        assert not graph.schedule_update(add_work=WORK).created
        result = graph.reconcile_and_wait()
        assert result.status == "waiting"
        assert result.deferred["payment"].reason == "replay_confirm_required"
        assert runs == [("safe", run_ids["safe"], 2)]

    graph.confirm_replay("payment")
    assert graph.reconcile_and_wait().status == "reconciled"
    assert runs[1:] == [
        ("payment", run_ids["payment"], 2),
        ("receipt", graph.work("receipt").run_id, 1),
    ]
    assert replay(system.log, "g") == graph.view()


def test_opening_starts_no_work_and_recover_does(log_path, open_system):
    with Child(hang_in_the_second_step, log_path) as child:
        child.hear(), child.hear()
    ran = threading.Event()
    system = open_system({"step": lambda run: ran.set()})
    position = system.log.position
    system.graph("g").view()
    system = open_system({"step": lambda run: ran.set()})
    assert (system.log.position, ran.is_set()) == (position, False)

    assert system.recover() == ["g"]
    assert ran.wait(PATIENCE)


def test_ctrl_c_leaves_stuck_runs_behind_and_the_script_resumes(log_path, open_system):
    with Child(hang_in_the_second_step, log_path) as child:
        run_ids = dict([child.hear(), child.hear()])
        child.process.send_signal(signal.SIGINT)
        assert child.finish() == [["interrupted"]]
    graph = open_system({"step": lambda run: run.run_id}).graph("g")
    assert graph.reconcile_and_wait().deferred["payment"].reason == "replay_confirm_required"
    assert (graph.output("safe"), graph.work("done").attempts) == (run_ids["safe"], 1)


def die_in_every_run(path):
    with System(path, {"step": lambda run: os.kill(os.getpid(), signal.SIGKILL)}) as system:
        system.graph("g").schedule_update(add_work=[Work("a", agent="step")])
        say(system.graph("g").reconcile_and_wait().deferred["a"].reason)


def test_work_that_keeps_killing_its_host_ends_up_waiting_for_a_person(log_path):
    for _ in range(10):
        with Child(die_in_every_run, log_path) as child:
            assert child.process.wait(PATIENCE) == -signal.SIGKILL
    assert run_child(die_in_every_run, log_path) == [["replay_confirm_required"]]
