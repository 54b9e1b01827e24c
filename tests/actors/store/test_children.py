"""`run.call`: work that a run adds, and waits for."""

import pytest
from support import refused
from support.hosting import events_of, reasons
from support.kills import KillableHost

from graphfold.actors import Retry, Stop, Work
from graphfold.eventlog import GraphError


@pytest.fixture
def host(log_path):
    with KillableHost(log_path) as host:
        host.open()
        yield host


def calling(*work):
    return lambda run: run.call("c", work[0] if len(work) == 1 else work)


def catching(plan):
    def parent(run):
        try:
            return run.call("c", plan(run))
        except GraphError as error:
            return [error.reason, str(error)]

    return parent


def test_a_list_runs_in_the_order_of_its_after_and_a_join_waits_for_it(host):
    host.open(parent=calling(Work("b", "read", after=["a"]), Work("a", "give", args=1)))
    host.add_and_die(Work("p", "parent"), Work("join", "read", after=["p"]), at="p/c/b")
    assert host.graph.work("p").deferred.reason == "children_running"
    assert host.drive().status == "reconciled"
    assert host.graph.output("join") == {"p": {"b": {"a": 1}, "a": 1}}
    assert host.ran() == ["p", "p/c/a", "p/c/b", "p/c/b", "p", "join"]


def test_an_empty_list_gives_an_empty_dict(host):
    host.open(parent=calling())
    host.drive(Work("p", "parent"))
    assert (host.graph.output("p"), host.ran()) == ({}, ["p"])


def test_the_first_plan_stands_when_a_planner_rewords_it(host):
    host.open(parent=lambda run: run.call("c", Work(f"v{run.attempt}", "give", args=run.attempt)))
    host.add_and_die(Work("p", "parent"), at="p/c/v1")
    assert host.drive().status == "reconciled"
    assert host.graph.output("p") == 1
    assert list(host.states()) == ["p", "p/c/v1"]


def test_each_work_among_the_children_gives_its_results_by_key(host):
    host.open(parent=calling(Work("s", "emit", args={"x": 1, "y": 2}), Work("e", "item", each="s")))
    host.add_and_die(Work("p", "parent"), at="p/c/e/y")
    assert host.drive().status == "reconciled"
    assert host.graph.output("p") == {"s": None, "e": {"x": 1, "y": 2}}


def test_items_of_each_work_may_call(host):
    host.open(parent=lambda run: run.call("c", Work("w", "give", args=run.item * 2)))
    work = Work("s", "emit", args={"x": 1, "y": 2}), Work("e", "parent", each="s")
    host.add_and_die(*work, at="e/y/c/w")
    assert host.drive().status == "reconciled"
    assert host.graph.output("e") == {"x": 2, "y": 4}


def test_a_caught_child_failure_fails_nothing(host):
    host.open(parent=catching(lambda run: Work("a", "fail", args="no route")))
    host.add_and_die(Work("p", "parent"), at="p/c/a")
    result = host.drive()
    reason, message = host.graph.output("p")
    assert (result.status, reason) == ("reconciled", "child_failed")
    assert "p/c/a" in message and "ValueError: no route" in message


def test_a_failure_behind_a_sibling_names_the_first_cause(host):
    plan = [Work("b", "read", after=["a"]), Work("a", "fail", args="no route")]
    host.open(parent=catching(lambda run: plan))
    assert host.drive(Work("p", "parent")).status == "reconciled"
    assert "p/c/a" in host.graph.output("p")[1]


def test_a_failed_child_fails_the_call_even_if_a_sibling_settles_it(host):
    plan = [Work("a", "fail"), Work("b", "failures", after=["a"], join="all_settled")]
    host.open(parent=catching(lambda run: plan))
    assert host.drive(Work("p", "parent")).status == "reconciled"
    assert host.graph.output("p")[0] == "child_failed"
    assert host.graph.output("p/c/b") == {"a": "ValueError: broken"}


def test_retrying_the_parent_retries_only_its_failed_descendants(host):
    broken = [True]
    host.open(
        top=calling(Work("ok", "give", args=1), Work("mid", "mid")),
        mid=calling(Work("leaf", "flaky"), Work("next", "read", after=["leaf"])),
        flaky=lambda run: 1 / 0 if broken else 2,
    )
    result = host.drive(Work("p", "top"))
    assert result.status == "failed"
    assert "ZeroDivisionError" in result.failures["p"]
    broken.clear()
    host.ran()
    host.killed(lambda graph: graph.retry("p"), at="p/c/mid/c/next")
    assert host.drive().status == "reconciled"
    assert host.graph.output("p") == {"ok": 1, "mid": {"leaf": 2, "next": {"leaf": 2}}}
    assert [name for name in host.ran() if name.count("/") != 2 and name != "p"] == [
        "p/c/mid/c/leaf",
        "p/c/mid/c/next",
        "p/c/mid/c/next",
    ]


def test_waiting_for_children_spends_no_attempt(host):
    def parent(run):
        values = [run.call(f"c{n}", Work("w", "give", args=n)) for n in range(3)]
        if not failed:
            failed.append(True)
            raise ConnectionError
        return values

    failed = []
    host.open(parent=parent)
    assert host.drive(Work("p", "parent", retry=Retry(2, delay=0))).status == "reconciled"
    assert host.graph.output("p") == [0, 1, 2]
    assert [name for name in host.ran() if name != "p"] == ["p/c0/w", "p/c1/w", "p/c2/w"]


def test_children_may_call_too(host):
    def fib(run):
        if run.args < 2:
            return run.args
        return sum(run.call("f", [Work(str(n), "fib", args=run.args - n) for n in (1, 2)]).values())

    host.open(fib=fib)
    host.add_and_die(Work("p", "fib", args=6), at="p/f/1/f/2/f/1")
    assert host.drive().status == "reconciled"
    assert (host.graph.output("p"), len(host.states())) == (8, 25)


def test_an_approval_in_a_child_holds_the_parent(host):
    host.open(parent=catching(lambda run: Work("pay", "give", args=5, approval=True)))
    result = host.drive(Work("p", "parent"), Work("q", "parent"))
    assert result.status == "waiting"
    assert reasons(result) == {
        "p": "children_running",
        "q": "children_running",
        "p/c/pay": "approval_required",
        "q/c/pay": "approval_required",
    }
    host.killed(lambda graph: graph.approve("p/c/pay"), at="p")
    host.killed(lambda graph: graph.reject("q/c/pay", reason="too much"))
    assert host.drive().status == "reconciled"
    assert host.graph.output("p") == 5
    assert host.graph.output("q")[0] == "child_failed"
    assert "too much" in host.graph.output("q")[1]


@pytest.fixture
def nested(host):
    """A parent whose grandchild waits for an answer."""
    host.open(
        top=calling(Work("done", "give"), Work("mid", "mid")), mid=calling(Work("leaf", "ask"))
    )
    assert host.drive(Work("p", "top")).status == "waiting"
    host.ran()
    return host


def test_stopping_the_parent_stops_its_unfinished_descendants(nested):
    nested.killed(lambda graph: graph.schedule_update(stop=[Stop("p")]))
    assert nested.drive().status == "reconciled"
    assert nested.states() == {
        "p": "stopped",
        "p/c/done": "completed",
        "p/c/mid": "stopped",
        "p/c/mid/c/leaf": "stopped",
    }
    assert (nested.graph.questions(), nested.ran()) == ([], [])


def test_replacing_the_parent_stops_its_unfinished_descendants(nested):
    nested.add_and_die(Work("p2", "give", args=2, replaces="p"), Work("j", "read", after=["p"]))
    assert nested.drive().status == "reconciled"
    assert nested.states()["p/c/mid/c/leaf"] == "stopped"
    assert nested.graph.output("j") == {"p": 2}


def test_a_replacement_of_a_child_answers_for_it(nested):
    nested.add_and_die(Work("other", "give", args=7, replaces="p/c/mid"))
    assert nested.drive().status == "reconciled"
    assert nested.graph.output("p") == {"done": None, "mid": 7}
    assert nested.states()["p/c/mid/c/leaf"] == "stopped"


def test_a_stopped_parent_is_redone_with_its_children(nested):
    nested.graph.schedule_update(stop=[Stop("p")])
    nested.drive()
    nested.killed(lambda graph: graph.redo("p"), at="p/c/mid/c/leaf")
    assert nested.drive().status == "waiting"
    [question] = nested.graph.questions()
    nested.graph.send(question.work_id, "q", 3)
    assert nested.drive().status == "reconciled"
    assert nested.graph.output("p") == {"done": None, "mid": 3}


def test_a_redone_parent_calls_its_children_again_with_its_new_plan(host):
    host.open(parent=lambda run: run.call("c", Work("w", "give", args=run.args)))
    host.drive(Work("p", "parent", args=1))
    host.ran()
    host.killed(lambda graph: graph.redo("p", args=2), at="p/c/w")
    assert host.drive().status == "reconciled"
    assert (host.graph.output("p"), host.ran()) == (2, ["p", "p/c/w", "p/c/w", "p"])


@pytest.mark.parametrize(
    "plan",
    [
        [Work("b", "give", args=2)],
        [Work("a", "give", args=2)],
        [Work("a", "flaky"), Work("b", "read", after=["a"])],
        [],
    ],
    ids=["another id", "another agent", "the same", "none"],
)
def test_the_failed_children_of_a_plan_that_a_redo_dropped_fail_nothing(host, plan):
    first = [Work("a", "flaky"), Work("b", "read", after=["a"])]
    broken = [True]
    host.open(
        parent=lambda run: run.call("c", first if broken else plan),
        flaky=lambda run: 1 / 0 if broken else 2,
    )
    assert host.drive(Work("p", "parent")).status == "failed"
    broken.clear()
    host.killed(lambda graph: graph.redo("p"))
    result = host.drive()
    assert (result.status, result.failures, result.deferred) == ("reconciled", {}, {})
    assert list(host.graph.output("p")) == [work.work_id for work in plan]
    assert host.system.graph_ids(waiting="upstream_failed") == []


def test_a_child_that_a_redone_parent_no_longer_calls_is_superseded_and_does_not_run(host):
    plan = [Work("b", "mid", after=["a"]), Work("e", "item", each="a")]
    host.open(
        parent=lambda run: run.call("c", [Work("a", "emit", args=run.args), *plan]),
        mid=calling(Work("leaf", "give")),
    )
    host.drive(Work("p", "parent", args={"x": 1}))
    plan.clear()
    host.ran()
    host.killed(lambda graph: graph.redo("p", args={"x": 2, "y": 3}), at="p/c/a")
    assert host.drive().status == "reconciled"
    assert host.ran() == ["p", "p/c/a", "p/c/a", "p"]
    assert host.states() == {"p": "completed", "p/c/a": "completed"} | dict.fromkeys(
        ["p/c/b", "p/c/b/c/leaf", "p/c/e", "p/c/e/x"], "superseded"
    )
    with refused("already_replaced", "Redo 'p'"):
        host.graph.redo("p/c/b")


def test_a_redo_from_a_later_step_keeps_the_children(host):
    def parent(run):
        return [run.call("c", Work("w", "give", args=run.args)), run.step("s", lambda: run.args)]

    host.open(parent=parent)
    host.drive(Work("p", "parent", args=1))
    host.killed(lambda graph: graph.redo("p", args=2, from_step="s"), at="s")
    host.drive()
    assert (host.graph.output("p"), host.graph.output("p/c/w")) == ([1, 2], 1)
    host.killed(lambda graph: graph.redo("p", args=3, from_step="c"), at="s")
    host.drive()
    assert (host.graph.output("p"), host.graph.output("p/c/w")) == ([3, 3], 3)


@pytest.mark.parametrize("args", [1, 2])
def test_redoing_a_child_reruns_its_parent_from_the_call_if_the_result_changed(host, args):
    def parent(run):
        run.step("before", int)
        value = run.call("c", Work("w", "give", args=1))
        return run.step("after", lambda: value * 10)

    host.open(parent=parent)
    host.drive(Work("p", "parent"), Work("j", "read", after=["p"]))
    host.ran()
    host.killed(lambda graph: graph.redo("p/c/w", args=args), at="p/c/w")
    assert host.drive().status == "reconciled"
    assert host.graph.output("j") == {"p": args * 10}
    assert host.ran() == ["p/c/w"] * 2 + (["p", "after", "j"] if args == 2 else [])


def test_redoing_a_child_renews_what_its_parent_emitted_from_it(host):
    def parent(run):
        for key, value in run.call("c", Work("w", "give", args={"a": 1, "b": 2})).items():
            run.emit(value, key=key)

    host.open(parent=parent)
    host.drive(Work("p", "parent"), Work("e", "item", each="p"))
    host.killed(lambda graph: graph.redo("p/c/w", args={"b": 3, "z": 4}), at="e/b")
    assert host.drive().status == "reconciled"
    assert host.graph.output("e") == {"b": 3, "z": 4}


def test_a_failed_child_that_is_redone_gives_its_failed_parent_another_go(host):
    host.open(parent=calling(Work("w", "invert", args=0)), invert=lambda run: 1 / run.args)
    assert host.drive(Work("p", "parent")).status == "failed"
    host.killed(lambda graph: graph.redo("p/c/w", args=2), at="p")
    assert host.drive().status == "reconciled"
    assert host.graph.output("p") == 0.5


@pytest.mark.parametrize(
    ("plan", "reason"),
    [
        ([Work("a", "give"), Work("b", "nobody")], "unknown_agent"),
        ([Work("a", "give"), Work("a", "give")], "duplicate_work_id"),
        ([Work("a", "give", after=["b"]), Work("b", "give", after=["a"])], "cycle"),
        ([Work("a", "give"), Work("b", "give", after=["p"])], "unknown_work"),
    ],
)
def test_a_bad_plan_is_refused_and_adds_nothing(host, plan, reason):
    host.open(parent=catching(lambda run: plan))
    assert host.drive(Work("p", "parent")).status == "reconciled"
    assert host.graph.output("p")[0] == reason
    assert list(host.states()) == ["p"]
    assert events_of(host.graph, "wait_opened") == []


def test_a_parent_that_waits_cannot_be_redone(nested):
    with refused("work_not_ended", "'p'"):
        nested.graph.redo("p")
