"""The operating system refuses to start a thread."""

import threading

import pykka
import pytest
from cluster.board import eventually
from support import refused, wait_for
from support.hosting import drive

from graphfold.actors import Stop, System, Work


@pytest.fixture
def allow(monkeypatch):
    """`allow(n)` lets only n more threads live at once, and `allow(None)` lifts the limit."""
    start, limit, started = threading.Thread.start, [None], []

    def limited(thread):
        if limit[0] is not None:
            if sum(each.is_alive() for each in started) >= limit[0]:
                raise RuntimeError("can't start new thread")
            started.append(thread)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", limited)
    return lambda count: limit.__setitem__(0, count)


async def awaiting(run):
    return "task"


AGENTS = {"plain": lambda run: "thread", "async": awaiting}


def test_work_waits_for_a_thread_and_the_host_is_told(
    open_system, allow, caplog, recwarn, monkeypatch
):
    monkeypatch.setattr("graphfold.actors.runtime.threads.TRIES_BEFORE_WARNING", 2)
    graph = open_system(AGENTS, stop_grace=0.01).graph("g")
    allow(0)
    work = [Work(name, name, timeout=30) for name in AGENTS]
    graph.schedule_update([*work, Work("unwanted", "plain")])
    eventually(lambda: "a thread could not be started" in caplog.text, "the log record")
    eventually(lambda: any("waiting for a thread" in str(w.message) for w in recwarn), "a warning")
    graph.schedule_update(stop=[Stop("unwanted")])
    wait_for(graph, "cancelled", "unwanted")
    allow(None)
    assert drive(graph).failures == {}
    assert [(graph.output(n), graph.work(n).attempts) for n in AGENTS] == [
        ("thread", 1),
        ("task", 1),
    ]


def test_one_spare_thread_is_passed_round_all_that_need_it(open_system, allow):
    turns = []
    system = open_system(AGENTS, supervisor=turns.append, renderer=lambda text, inputs: text)
    allow(1)
    result = drive(system.graph("g"), *(Work(f"w{n}", "plain") for n in range(20)))
    assert (result.status, len(turns)) == ("reconciled", 1)


def test_an_opening_that_is_refused_a_thread_says_so_and_leaves_nothing(log_path, allow):
    actors, refusals = pykka.ActorRegistry.get_all(), 0
    for count in range(30):
        allow(count)
        try:
            System(log_path).close()
        except Exception as error:
            with refused("no_thread", "can't start new thread"):
                raise error
            refusals += 1
        assert pykka.ActorRegistry.get_all() == actors
    assert 5 <= refusals < 30
