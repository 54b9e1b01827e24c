"""Work that is skipped, and joins over branches that failed or were stopped."""

import pytest
from support import refused
from support.hosting import reasons
from support.kills import KillableHost

from graphfold.actors import Finish, Retry, Skip, Stop, Work


@pytest.fixture
def host(log_path):
    with KillableHost(log_path) as host:
        host.open()
        yield host


def test_a_skip_passes_down_its_branch_and_a_join_runs_without_it(host):
    host.add_and_die(
        Work("ocr", "skip", retry=Retry(3, delay=0)),
        Work("clean", "read", after=["ocr"], approval=True),
        Work("spell", "read", after=["clean", "ocr"], join="all_settled"),
        Work("text", "give", args="plain"),
        Work("merge", "read", after=["spell", "text"]),
        Work("errors", "failures", after=["spell", "merge"], join="all_settled"),
        at="merge",
    )
    result = host.drive()
    assert (result.status, result.failures, result.deferred) == ("reconciled", {}, {})
    assert [host.states()[name] for name in ("ocr", "clean", "spell")] == ["skipped"] * 3
    assert (host.graph.output("merge"), host.graph.output("errors")) == ({"text": "plain"}, {})
    assert host.ran() == ["ocr", "text", "merge", "merge", "errors"]


def test_skipped_work_has_no_output_and_is_not_retried(host):
    host.drive(Work("w", "skip"))
    with refused("no_output", "skipped"):
        host.graph.output("w")
    with refused("work_not_failed"):
        host.graph.retry("w")
    assert host.graph.work("w").error is None
    host.drive(Work("late", "give", after=["w"]))
    assert host.states()["late"] == "skipped"
    host.graph.schedule_update(finish=Finish())
    assert host.system.recover() == []


def test_a_skipped_item_is_left_out_of_its_join_and_of_the_next_stage(host):
    def odd(run):
        if run.item % 2 == 0:
            raise Skip("even")
        return run.item

    host.open(odd=odd)
    host.add_and_die(
        Work("s", "emit", args={"a": 1, "b": 2, "c": 3}),
        Work("odd", "odd", each="s"),
        Work("next", "item", each="odd"),
        Work("j", "read", after=["odd", "next"]),
        at="odd/c",
    )
    assert host.drive().status == "reconciled"
    assert host.graph.output("j") == {"odd": {"a": 1, "c": 3}, "next": {"a": 1, "c": 3}}


def test_each_work_on_a_skipped_source_is_skipped(host):
    work = Work("s", "skip"), Work("e", "item", each="s"), Work("j", "read", after=["e"])
    assert host.drive(*work).status == "reconciled"
    assert set(host.states().values()) == {"skipped"}


def test_a_skipped_child_is_left_out_of_its_call(host):
    plan = [Work("no", "skip"), Work("then", "give", after=["no"]), Work("yes", "give", args=1)]
    plan.append(Work("items", "item", each="no"))
    host.open(parent=lambda run: [run.call("all", plan), run.call("one", plan[0])])
    host.add_and_die(Work("p", "parent"), at="p/one/no")
    assert host.drive().status == "reconciled"
    assert host.graph.output("p") == [{"yes": 1}, None]


def test_replacing_skipped_work_opens_its_branch(host):
    host.drive(Work("a", "skip"), Work("b", "read", after=["a"]), Work("c", "read", after=["b"]))
    host.add_and_die(Work("a2", "give", args=1, replaces="a"), at="b")
    assert host.drive().status == "reconciled"
    assert host.graph.output("c") == {"b": {"a": 1}}


def branch(first, hops):
    steps = [Work(f"hop{n}", "read", after=[f"hop{n - 1}"]) for n in range(1, hops + 1)]
    report = Work("report", "failures", after=[f"hop{hops}", "other"], join="all_settled")
    return [first, *steps, Work("other", "give"), report]


@pytest.mark.parametrize("hops", [1, 2, 40])
def test_an_all_settled_join_runs_however_far_up_the_failure_is(host, hops):
    host.add_and_die(*branch(Work("hop0", "fail", args="no route"), hops), at="report")
    result = host.drive()
    assert (result.status, list(result.failures)) == ("reconciled", ["hop0"])
    assert host.graph.output("report") == {f"hop{hops}": "ValueError: no route"}


@pytest.mark.parametrize("hops", [0, 3])
@pytest.mark.parametrize("decision", ["stop", "reject"])
def test_the_reason_of_a_stop_or_a_rejection_reaches_the_join(host, decision, hops):
    def decide(graph):
        if decision == "stop":
            graph.schedule_update(stop=[Stop("hop0", "at most 50")])
        else:
            graph.reject("hop0", reason="at most 50")

    host.drive(*branch(Work("hop0", "give", approval=True), hops))
    host.killed(decide, at="report")
    assert host.drive().status == "reconciled"
    assert host.graph.output("report") == {
        f"hop{hops}": "Stopped: the work was stopped: at most 50"
    }


def test_the_join_still_waits_for_its_other_branches(host):
    work = branch(Work("hop0", "fail"), 2)
    work[-2] = Work("other", "ask")
    result = host.drive(*work)
    assert (result.status, result.deferred["report"].waiting_for) == ("waiting", ("other",))
    host.killed(lambda graph: graph.send("other", "q"), at="report")
    assert host.drive().status == "reconciled"


def test_a_failure_above_each_work_reaches_the_join(host):
    host.add_and_die(
        Work("fetch", "fail"),
        Work("s", "emit", args={"a": 1}, after=["fetch"]),
        Work("e", "item", each="s"),
        Work("report", "failures", after=["e"], join="all_settled"),
        at="report",
    )
    assert host.drive().status == "reconciled"
    assert set(host.graph.output("report").values()) == {"ValueError: broken"}


def test_a_retry_before_the_join_has_run_makes_it_wait_for_the_branch(host):
    broken = [True]
    host.open(flaky=lambda run: 1 / 0 if broken else 1)
    work = branch(Work("hop0", "flaky"), 2)
    work[-2] = Work("other", "ask")
    host.drive(*work)
    broken.clear()
    host.killed(lambda graph: graph.retry("hop0"), at="hop2")
    host.graph.send("other", "q")
    assert host.drive().status == "reconciled"
    assert host.graph.output("report") == {}


def test_with_no_such_join_the_failure_still_fails_the_graph(host):
    result = host.drive(*branch(Work("hop0", "fail"), 2)[:-1])
    assert (result.status, reasons(result)["hop1"]) == ("failed", "upstream_failed")
