"""A saga that is cancelled at every point, and killed in its clean-up, undoes what it did, once."""

import itertools
import os
import signal
from collections import Counter

import pytest
from support import PATIENCE, refused, wait_for
from support.hosting import drive

from graphfold.actors import Retry, Work
from graphfold.actors.backend import write
from graphfold.actors.protocol.commands import Append
from graphfold.eventlog import EventLog
from graphfold.eventlog.events import CancelRaised, CancelRequested, Origin
from graphfold.projections import verify
from graphfold.projections.state.apply import apply_event
from graphfold.projections.state.checks.rules import check
from graphfold.projections.state.load import load_graph

IS_SOAK = "GRAPHFOLD_AGENTS" in os.environ
HOST = """
import os, signal, sys, threading, time
from graphfold.actors import Cancelled, System, agent, step
from graphfold.eventlog import GraphError

log, ledger, cancel_at, kill_at, replay = sys.argv[1:]
has_started = threading.Event()

def reach(point):
    if point == cancel_at:
        has_started.wait()
        system.handle("trip").cancel()
        system.handle("trip").graph.view()
    if point == kill_at:
        os.kill(os.getpid(), signal.SIGKILL)

def write(entry):
    with open(ledger, "a") as file:
        print(entry, file=file)

@step(replay=replay)
def book(part: str) -> str:
    write(f"book {part}")
    reach(f"in {part}")
    return part

@step
def undo(part: str) -> None:
    reach(f"in undo {part}")
    write(f"undo {part}")

@agent
def trip(run):
    booked = []
    try:
        for part in "abc":
            reach(f"before {part}")
            booked.append(book(part))
        reach("before the wait")
        run.wait("confirm")
    except Cancelled:
        reach("before the clean-up")
        for part in reversed(booked):
            undo(part)
        reach("after the clean-up")
        raise

with System(log, [trip]) as system:
    handle = system.start(trip, id="trip")
    has_started.set()
    handle.graph.reconcile_and_wait()
    handle.cancel()
    try:
        handle.result()
    except GraphError:
        print(handle.state())
"""
# With what has been booked by then.
POINTS = {"before a": "", "in a": "a", "before b": "a", "in b": "ab", "before c": "ab"}
POINTS |= {"in c": "abc", "before the wait": "abc", "in the wait": "abc"}


def kills_for(booked):
    return ["before the clean-up", *(f"in undo {part}" for part in booked), "after the clean-up"]


def cases():
    """CI has one kill for each point, in turn."""
    for place, (point, booked) in enumerate(POINTS.items()):
        kills = kills_for(booked)
        every = itertools.product(kills, ["safe", "confirm"])
        for kill, replay in every if IS_SOAK else [(kills[place % len(kills)], "safe")]:
            yield point, kill, replay


@pytest.fixture
def live(start_python, tmp_path, log_path):
    def live_(cancel_at, kill_at, replay="safe"):
        return start_python("-c", HOST, log_path, tmp_path / "ledger", cancel_at, kill_at, replay)

    (tmp_path / "ledger").touch()
    return live_


@pytest.mark.parametrize(("point", "kill", "replay"), list(cases()))
def test_it_undoes_exactly_what_it_did(live, tmp_path, log_path, point, kill, replay):
    host = live(point, kill, replay)
    assert host.wait() == -signal.SIGKILL, host.stderr
    assert live("", "", replay).output() == "cancelled\n"
    done = [f"book {part}" for part in POINTS[point]]
    undone = [f"undo {part}" for part in reversed(POINTS[point])]
    assert (tmp_path / "ledger").read_text().splitlines() == done + undone
    with EventLog.open(log_path, readonly=True) as log:
        verify(log)


def test_a_step_that_a_kill_cut_short_finishes_and_is_undone(live, tmp_path):
    assert live("in b", "in b").wait() == -signal.SIGKILL
    assert live("", "").output() == "cancelled\n"
    entries = (tmp_path / "ledger").read_text().splitlines()
    assert entries == ["book a", "book b", "book b", "undo b", "undo a"]


def test_a_run_that_never_began_is_not_called_and_a_retry_delay_is_cut(open_system):
    calls = Counter()

    def agent(run):
        calls[run.work_id] += 1
        run.step("s", int, "x")

    system = open_system({"a": agent})
    graph = system.graph("g")
    graph.schedule_update([Work("failing", "a", retry=Retry(3, delay=3600, max_delay=3600))])
    graph.schedule_update([Work("behind", "a", after=["failing"])])
    wait_for(graph, "attempt_rearmed")
    for work_id in ("behind", "failing"):
        write(system._backend, "g", Append(CancelRequested(work_id)))
    drive(graph)
    assert [graph.work(each).state for each in ("failing", "behind")] == ["stopped"] * 2
    assert calls == {"failing": 2}


def test_the_log_takes_no_cancellation_that_was_not_asked_for_or_is_over(open_system):
    system = open_system({"a": lambda run: run.step("s", run.cancelled.wait, PATIENCE)})
    (graph := system.graph("g")).schedule_update([Work("w", "a")])
    wait_for(graph, "attempt_begun")
    state = load_graph(system.log, "g")

    def add(event):
        check(state, event, state.time, bool)
        apply_event(state, event, state.position + 1, state.time)

    def raised(name):
        return CancelRaised("w", 1, name, "step", Origin())

    for wrong, right in [(raised("s"), CancelRequested("w")), (CancelRequested("w"), raised("s"))]:
        with refused("event_not_admissible"):
            add(wrong)
        add(right)
    with refused("event_not_admissible"):
        add(raised("another"))
