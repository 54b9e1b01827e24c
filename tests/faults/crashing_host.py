"""A host that kills its own process at a chosen point: `crashing_host.py SCENARIO LOG`."""

import os
import signal
import sys

from graphfold.actors import ControlStore, System, Work


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def during_a_follow_up(path):
    with System(path, agents={"echo": lambda run: run.run_id, "fragile": die}) as system:
        graph = system.graph("g")
        graph.schedule_update([Work("a", agent="echo"), Work("a2", agent="fragile", operator="a")])
        graph.reconcile_and_wait()


def during_a_turn(path):
    def supervisor(turn):
        turn.schedule_update([Work("first plan", agent="echo")])
        die()

    with System(path, agents={"echo": print}, supervisor=supervisor) as system:
        system.graph("g").reconcile_and_wait()


def after_a_turn(path):
    def supervisor(turn):
        turn.schedule_update([Work("first plan", agent="echo")])

    with System(path, agents={"echo": die}, supervisor=supervisor) as system:
        system.graph("g").reconcile_and_wait()


def with_a_pending_wake(path):
    with ControlStore.open(path) as store:
        store.claim_supervisor_wake("g", "stored")
        die()


def with_a_pending_wake_on_a_paused_graph(path):
    with System(path, agents={"echo": print}) as system:
        system.graph("g").stop()
        system.graph("g").schedule_update([Work("a", agent="echo")])
        system.store.claim_supervisor_wake("g", "stored")
        die()


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
