"""A host that opens its log twice, or never recovers, is told."""

import queue
import threading
import warnings

import pytest
from support import PATIENCE, refused
from support.hosting import drive

from graphfold.actors import System, Work, connect
from graphfold.actors.remote import reminder
from graphfold.eventlog import GraphError

OLD = {"write": lambda run: "old"}
NEW = {"write": lambda run: "new"}


@pytest.mark.parametrize(
    ("options", "named"),
    [({"agents": NEW}, "agent 'write'"), ({"agents": OLD, "supervisor": print}, "supervisor")],
)
def test_a_second_shared_system_with_other_code_is_refused(open_system, log_path, options, named):
    first = open_system(OLD, shared=True)
    alias = log_path.with_name("alias")
    alias.symlink_to(log_path)
    with refused("log_locked", "this very process", named, "close()"):
        System(alias, shared=True, **options)
    assert first.is_leader

    graph = open_system(NEW, shared=True).graph("g")

    drive(graph, Work("a", "write"))
    assert graph.output("a") == "new"


def test_so_is_one_beside_a_follower_but_not_one_on_another_log(start_host, log_path, tmp_path):
    assert start_host("System(LOG, shared=True); print(); sys.stdin.read()").line() == ""
    with System(log_path, OLD, shared=True) as follower:
        with refused("log_locked", "this very process"):
            System(log_path, NEW, shared=True)
        with System(tmp_path / "other", NEW, shared=True) as other:
            assert (follower.is_leader, other.is_leader) == (False, True)


@pytest.mark.parametrize(("first", "second"), [(False, False), (False, True), (True, False)])
def test_log_locked_says_whether_this_process_has_the_log(
    start_host, open_system, log_path, first, second
):
    host = start_host(f"System(LOG, shared={first}); print(); sys.stdin.read()")
    host.line()
    with pytest.raises(GraphError, match=r"^(?!.*this very process).*the log at"):
        System(log_path, shared=second)
    host.kill()
    open_system(shared=first)
    with refused("log_locked", "this very process"):
        System(log_path, shared=second)


@pytest.fixture
def told(monkeypatch):
    messages = queue.SimpleQueue()
    monkeypatch.setattr(reminder, "PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(warnings, "warn", lambda message, *_, **__: messages.put(message))
    return messages


def wait_for_reminders():
    for thread in threading.enumerate():
        if "reminder" in thread.name:
            thread.join(PATIENCE)
            assert not thread.is_alive()


def test_a_shared_host_that_never_recovers_is_told_with_no_logging_set_up(start_host, log_path):
    with connect(log_path) as client:
        client.graph("due").schedule_update([Work("a", "write")])
        client.graph("gated").schedule_update([Work("a", "write", approval=True)])
    host = start_host("""
        sys.stderr = sys.stdout
        System(LOG, {"write": print}, shared=True)
        sys.stdin.read()
    """)
    line = host.line()
    assert "graph 'due' of the log" in line and "system.recover()" in line


def test_it_is_told_of_a_sleep_once_that_is_over(open_system, told):
    now = [1000.0]
    options = {"agents": {"nap": lambda run: run.sleep("s", 0.1)}, "clock": lambda: now[0]}
    graph = open_system(**options).graph("g")
    with graph.subscribe() as events:
        graph.schedule_update([Work("a", "nap")])
        while events.get(PATIENCE).kind != "attempt_suspended":
            pass
    open_system(shared=True, **options)
    with pytest.raises(queue.Empty):
        told.get(timeout=0.3)
    now[0] += 1
    assert "graph 'g'" in told.get(timeout=PATIENCE)


@pytest.mark.parametrize("how", ["recover", "a follower's recover", "a drive", "close"])
def test_a_host_that_leaves_nothing_undone_is_not_told(
    open_system, log_path, told, monkeypatch, how
):
    monkeypatch.setattr(reminder, "PATIENCE_SECONDS", 2 if how == "a drive" else 2 * PATIENCE)
    with connect(log_path) as client:
        client.graph("g").schedule_update([Work("a", "write")])
    system = open_system(OLD, shared=True)
    if how == "a follower's recover":
        with System(log_path, OLD, shared=True) as follower:
            follower.recover()
    elif how == "a drive":
        drive(system.graph("g"))
    else:
        getattr(system, how)()
    wait_for_reminders()
    assert told.empty()
