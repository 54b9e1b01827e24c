"""If one of our actors dies, every waiter gets the error, and the log is ready for a new system."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pykka
import pytest
from support import PATIENCE, refused, wait_for

from graphfold.actors import System, Work
from graphfold.projections import replay

ACTORS = [
    "StoreActor",
    "CoordinatorActor",
    "ScheduleActor",
    "RecordActor",
    "RouteActor",
    "ReadinessActor",
]
WORK = [Work("a", "step"), Work("b", "step", after=["a"]), Work("c", "step", after=["b"])]


def crash_with(error):
    def kill(address):
        def receive(message):
            raise error

        address._actor_weakref().receive = receive
        address.tell(object())

    return kill


DEATHS = {
    "a bug": crash_with(ZeroDivisionError()),
    "a BaseException": crash_with(SystemExit()),
    "stopped by the host": lambda address: address.stop(),
}


@pytest.mark.parametrize("death", DEATHS)
@pytest.mark.parametrize("name", ACTORS)
def test_every_waiter_hears_of_a_death_and_a_new_system_goes_on(tmp_path, open_system, name, death):
    in_b, runs = threading.Event(), []

    def step(run):
        runs.append((run.work_id, run.run_id))
        if (run.work_id, run.attempt) == ("b", 1):
            in_b.set()
            run.cancelled.wait(PATIENCE)

    with System(tmp_path / "neighbour", {"step": lambda run: None}) as neighbour:
        others = set(pykka.ActorRegistry.get_all())
        system = open_system({"step": step})
        (address,) = set(pykka.ActorRegistry.get_by_class_name(name)) - others
        graph = system.graph("g")
        graph.schedule_update(add_work=WORK)
        assert in_b.wait(PATIENCE)
        with ThreadPoolExecutor() as pool:
            waiters = [
                pool.submit(graph.reconcile_and_wait, PATIENCE),
                pool.submit(wait_for, graph, "completed", "c"),
            ]
            DEATHS[death](address)
            for waiter in waiters:
                with refused("actor_failed", name):
                    waiter.result()
        for call in (graph.view, graph.wake, system.recover, lambda: graph.output("a")):
            with refused("actor_failed", name):
                call()
        neighbour.graph("g").schedule_update(add_work=WORK)
        assert neighbour.graph("g").reconcile_and_wait().status == "reconciled"
        system.close()
        assert set(pykka.ActorRegistry.get_all()) == others

    system = open_system({"step": step})
    assert system.graph("g").reconcile_and_wait().status == "reconciled"
    assert [name for name, _ in runs] == ["a", "b", "b", "c"]
    assert runs[1] == runs[2]
    assert replay(system.log, "g") == system.graph("g").view()


def test_an_emitter_that_waits_for_the_store_is_let_go_when_it_dies(open_system):
    ended = threading.Event()

    def flood(run):
        while not run.cancelled.is_set():
            run.emit("more", partial=True)
        ended.set()

    others = set(pykka.ActorRegistry.get_all())
    system = open_system({"flood": flood})
    (store,) = set(pykka.ActorRegistry.get_by_class_name("StoreActor")) - others
    system.graph("g").schedule_update(add_work=[Work("a", agent="flood")])
    wait_for(system.graph("g"), "partial")
    DEATHS["a bug"](store)
    with refused("actor_failed"):
        system.graph("g").reconcile_and_wait(PATIENCE)
    system.close()
    assert ended.wait(PATIENCE)
