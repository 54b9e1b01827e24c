"""`run.call`: work that a run adds, and waits for."""

import pytest
from support import refused, wait_for
from support.audit import cli
from support.hosting import events_of, reasons
from support.kills import KillableHost
from test_children import calling, catching

from graphfold.actors import Skip, Stop, Work


@pytest.fixture
def host(log_path):
    with KillableHost(log_path) as host:
        host.open()
        yield host


@pytest.mark.parametrize("args", [1, 2])
def test_a_child_that_waits_for_approval_follows_a_redo_above_its_parent(host, args):
    host.open(
        parent=lambda run: run.call("c", Work("pay", "give", args=run.inputs["a"], approval=True))
    )
    host.drive(Work("a", "give", args=1), Work("p", "parent", after=["a"]))
    host.killed(lambda graph: graph.redo("a", args=args), at="a")
    assert reasons(host.drive()) == {"p": "children_running", "p/c/pay": "approval_required"}
    assert host.graph.work("p/c/pay").args == args
    host.graph.approve("p/c/pay")
    assert (host.drive().status, host.graph.output("p")) == ("reconciled", args)


def test_a_caught_failure_of_a_childs_replacement_fails_nothing(host):
    host.open(parent=catching(lambda run: Work("w", "ask")))
    host.drive(Work("p", "parent"))
    assert host.drive(Work("other", "fail", replaces="p/c/w")).status == "reconciled"
    assert "'other'" in host.graph.output("p")[1]


def test_what_a_child_calls_after_its_parent_has_let_it_go_does_not_run(host):
    def child(run):
        host.graph.redo("a", args=2)
        wait_for(host.graph, "completed", "p")
        return run.call("late", Work("pay", "give"))

    def parent(run):
        return run.inputs["a"] == 2 or run.call("c", Work("w", "child"))

    host.open(max_concurrency=2, parent=parent, child=child)
    result = host.drive(Work("a", "give", args=1), Work("p", "parent", after=["a"]))
    assert (result.status, host.graph.output("p")) == ("reconciled", True)
    assert host.states()["p/c/w"] == host.states()["p/c/w/late/pay"] == "superseded"
    assert "p/c/w/late/pay" not in host.ran()


def test_redoing_a_child_before_its_retried_parent_starts_drops_what_followed_from_it(host):
    def parent(run):
        value = run.call("c", Work("w", "give", args=1))
        return 1 / run.step("after", lambda: value - 1)

    host.open(parent=parent)
    assert host.drive(Work("p", "parent")).status == "failed"
    host.killed(lambda graph: (graph.stop(), graph.retry("p"), graph.redo("p/c/w", args=3)))
    host.graph.wake()
    assert (host.drive().status, host.graph.output("p")) == ("reconciled", 0.5)
    host.ran()
    host.graph.redo("p/c/w")
    assert (host.drive().status, host.ran()) == ("reconciled", ["p/c/w"])


def test_a_failed_child_does_not_fail_the_graph_before_its_parent_has_heard(host):
    host.open(parent=calling(Work("bad", "fail"), Work("slow", "ask")))
    result = host.drive(Work("p", "parent"))
    assert (result.status, list(result.failures)) == ("waiting", ["p/c/bad"])
    host.graph.send("p/c/slow", "q")
    assert host.drive().status == "failed"


def test_why_names_the_run_that_added_work_and_what_a_redo_changed_across_kills(host, log_path):
    def parent(run):
        host.graph.schedule_update([Work("planned", "give")])
        run.step("between", int)
        return run.call("c", Work("w", "give", "first wording"))

    host.open(parent=parent)
    host.add_and_die(Work("p", "parent"), at="between")
    host.drive()
    asked = f"Asked for by work p (run {host.graph.work('p').run_id}"
    host.killed(lambda graph: graph.redo("p/c/w", instruction="second wording"), at="p/c/w")
    host.drive()
    planned, child = (cli("why", log_path, "-g", "g", w).stdout for w in ("planned", "p/c/w"))
    assert asked in planned and asked in child
    assert "first wording" in child and "second wording" in child


def test_retrying_the_parent_retries_the_failed_replacement_of_its_child_first(host):
    broken = [True]
    host.open(parent=calling(Work("w", "ask")), flaky=lambda run: 1 / 0 if broken else 2)
    host.drive(Work("p", "parent"))
    assert host.drive(Work("other", "flaky", replaces="p/c/w")).status == "failed"
    broken.clear()
    host.graph.retry("p")
    assert [event.work_id for event in events_of(host.graph, "retried")] == ["other", "p"]
    assert (host.drive().status, host.graph.output("p")) == ("reconciled", 2)


def test_redoing_a_child_outdates_the_result_of_a_parent_that_was_stopped_once_done(host):
    host.open(parent=calling(Work("w", "give", args=1)))
    host.drive(Work("p", "parent"))
    host.graph.schedule_update(stop=[Stop("p")])
    assert host.graph.output("p") == 1
    host.graph.redo("p/c/w", args=2)
    host.drive()
    with refused("no_output", "'p'"):
        host.graph.output("p")


def test_a_call_does_not_end_on_the_items_that_a_redo_takes_back(host):
    plan = [
        Work("s", "emit", args={"a": 1, "b": 2}),
        Work("first", "ask", each="s"),
        Work("second", "gated", each="first"),
    ]
    host.open(parent=calling(*plan), gated=lambda run: run.item == 2 and run.wait("q"))
    host.drive(Work("p", "parent"))
    host.drive(Work("new", "item", each="p/c/s", replaces="p/c/first"))
    host.graph.redo("new/b", downstream=False)
    host.drive()
    assert host.graph.work("p").deferred.reason == "children_running"
    host.graph.send("p/c/second/b", "q", True)
    assert host.drive().status == "reconciled"
    assert host.graph.output("p")["second"] == {"a": False, "b": True}


def test_a_child_cannot_be_replaced_by_work_that_waits_for_its_ended_parent(host):
    host.open(parent=calling(Work("w", "give")))
    host.drive(Work("p", "parent"))
    with refused("cycle", "other"):
        host.graph.schedule_update([Work("other", "give", after=["p"], replaces="p/c/w")])


def test_a_call_gives_no_items_of_a_source_that_a_redo_has_skipped(host):
    plan = [
        Work("x", "maybe", args=True),
        Work("y", "emit", args={"a": 1}, after=["x"]),
        Work("z", "ask", each="y"),
    ]

    def maybe(run):
        if not run.args:
            raise Skip(run.wait("q"))

    host.open(parent=calling(*plan), maybe=maybe)
    host.drive(Work("p", "parent"))
    host.graph.redo("p/c/x", args=False)
    host.graph.send("p/c/z/a", "q", 1)
    host.drive()
    host.graph.send("p/c/x", "q", "not needed")
    assert (host.drive().status, host.graph.output("p")) == ("reconciled", {})
