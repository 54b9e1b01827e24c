import logging

import pytest
from support import refused
from support.hosting import events_of
from support.kills import COMMON_AGENTS, KillableHost
from test_redo import CHAIN, redo_and_die

from graphfold.actors import Finish, Retry, Stop, Work


@pytest.fixture
def host(log_path):
    with KillableHost(log_path) as host:
        host.open()
        yield host


FAN = (
    Work("s", "emit", args={"a": 1, "b": 2, "c": 3}),
    Work("e", "scale", args=10, each="s"),
    Work("j", "read", after=["e"]),
)


@pytest.fixture
def fan(host):
    host.open(scale=lambda run: run.item * run.args)
    host.drive(*FAN)
    return host


def test_redoing_a_source_reruns_only_the_items_that_changed(fan):
    ran = redo_and_die(fan, "s", at="e/z", args={"b": 2, "c": 4, "z": 5})
    assert ran == ["s", "e/c", "e/z", "e/z", "j"]
    assert fan.graph.output("j") == {"e": {"b": 20, "c": 40, "z": 50}}
    assert fan.states()["e/a"] == "superseded"


def test_a_source_that_comes_out_the_same_reruns_nothing(fan):
    assert redo_and_die(fan, "s", at="s") == ["s", "s"]


def test_redoing_each_work_reruns_all_its_items(fan):
    assert redo_and_die(fan, "e", at="e/c", args=100) == ["e/a", "e/b", "e/c", "e/c", "j"]
    assert fan.graph.output("j") == {"e": {"a": 100, "b": 200, "c": 300}}
    assert not fan.graph.schedule_update(FAN).created


def test_redoing_an_item_spares_its_siblings(fan):
    assert redo_and_die(fan, "e/b", at="j", args=100) == ["e/b", "j", "j"]
    assert fan.graph.output("j") == {"e": {"a": 10, "b": 200, "c": 30}}
    assert (fan.graph.work("e").args, fan.graph.work("e/a").args) == (10, 10)


def test_each_work_follows_its_source_even_without_downstream(fan):
    redo_and_die(fan, "s", args={"b": 7, "z": 5}, downstream=False)
    fan.drive(Work("late", "item", each="s"))
    assert fan.graph.output("e") == {"b": 70, "z": 50}
    assert fan.graph.output("late") == {"b": 7, "z": 5}
    assert fan.graph.output("j") == {"e": {"a": 10, "b": 20, "c": 30}}


def test_a_redo_that_cannot_be_is_refused_and_writes_nothing(host):
    host.drive(*CHAIN, Work("asks", "ask"), Work("a2", "give", replaces="a"))
    head = host.system.log.head
    for reason, work_id, change in [
        ("work_not_found", "nobody", {}),
        ("work_not_ended", "asks", {}),
        ("already_replaced", "a", {}),
        ("step_not_found", "b", {"from_step": "x", "args": 1}),
        ("invalid_argument", "b", {"timeout": 0}),
        ("invalid_argument", "b", {"downstream": "no"}),
    ]:
        with refused(reason):
            host.graph.redo(work_id, **change)
    assert host.system.log.head == head
    host.graph.schedule_update(finish=Finish())
    with refused("schedule_closed"):
        host.graph.redo("b")


@pytest.mark.parametrize("change", [{"timeout": 60}, {"retry": Retry(3)}])
def test_resubmitting_another_retry_or_timeout_warns_and_names_redo(host, caplog, change):
    host.add_and_die(Work("w", "give", timeout=30), at="w")
    host.drive()
    host.restart()
    caplog.clear()
    with caplog.at_level(logging.WARNING, "graphfold"):
        host.graph.schedule_update([Work("w", "give", timeout=30, priority=1, not_before=5)])
        host.restart()
        assert caplog.messages == []
        assert not host.graph.schedule_update(
            [Work("w", "give", **{"timeout": 30} | change)]
        ).created
        host.restart()
    [message] = caplog.messages
    assert "'w'" in message and "redo" in message
    assert (host.graph.work("w").timeout, host.graph.work("w").retry) == (30, None)


def test_stopped_each_work_that_is_redone_takes_up_its_changed_source(fan):
    fan.graph.schedule_update(stop=[Stop("e")])
    fan.graph.redo("s", args={"b": 7, "z": 5})
    fan.drive()
    redo_and_die(fan, "e", at="j")
    assert fan.graph.output("j") == {"e": {"b": 70, "z": 50}}


@pytest.mark.parametrize("how", ["stopped", "skipped"])
def test_a_follow_up_waits_again_for_an_owner_that_may_run_after_all(host, how):
    host.open(maybe=lambda run: run.wait("q") if run.args else COMMON_AGENTS["skip"](run))
    host.drive(
        Work("input", "maybe", args=how == "stopped"), Work("owner", "give", after=["input"])
    )
    host.graph.stop()
    host.graph.schedule_update([Work("follow", operator="owner")])
    if how == "stopped":
        host.graph.schedule_update(stop=[Stop("owner")])
    host.killed(lambda graph: graph.redo("owner" if how == "stopped" else "input", args=True))
    host.graph.wake()
    result = host.drive()
    assert (result.status, result.deferred["follow"].waiting_for) == ("waiting", ("owner",))
    host.ran()
    host.graph.send("input", "q")
    assert (host.drive().status, host.ran()) == ("reconciled", ["input", "owner", "follow"])


def test_a_reader_of_stopped_each_work_waits_for_its_new_items_before_it_is_reopened(host):
    host.open(gated=lambda run: run.wait("q"))
    host.drive(Work("s", "give"), Work("e", "gated", each="s"))
    host.graph.schedule_update(stop=[Stop("e")])
    host.drive(Work("new", "emit", args={"a": 1}, replaces="s"))
    host.drive(Work("j", "read", after=["e"], join="all_settled"))
    host.graph.redo("e")
    host.drive()
    assert not events_of(host.graph, "reopened")
    host.graph.send("e/a", "q", 5)
    host.drive()
    assert host.graph.output("j") == {"e": {"a": 5}}


def test_each_work_reopens_for_an_item_that_is_redone_in_its_stopped_source(host):
    host.drive(Work("s", "emit", args={"a": 1}), Work("e", "ask", each="s"))
    host.graph.schedule_update(stop=[Stop("e")])
    host.drive(Work("next", "ask", each="e", join="all_settled"))
    assert host.graph.work("next").state == "completed"
    host.graph.redo("e/a")
    host.graph.send("e/a", "q", 1)
    host.drive(Work("j", "read", after=["next"]))
    assert host.graph.work("j").state == "pending"
    host.graph.send("next/a", "q", 2)
    host.drive()
    assert host.graph.output("j") == {"next": {"a": 2}}


def test_a_cascade_reaches_a_redone_item_of_each_work_that_was_stopped_before(host):
    host.drive(Work("s", "emit", args={"a": 1}), Work("e", "ask", each="s"))
    host.graph.schedule_update(stop=[Stop("e")])
    host.graph.redo("e/a")
    host.drive()
    assert host.graph.work("e/a").state == "pending"
    host.graph.schedule_update(stop=[Stop("s", cascade=True)])
    assert host.graph.work("e/a").state == "stopped"


def test_a_reader_keeps_its_result_when_work_behind_another_failure_comes_out_the_same(host):
    host.drive(
        Work("a", "fail", args="first"),
        Work("blocked", "give", after=["a"]),
        Work("settles", "give", args=1, after=["blocked"], join="all_settled"),
        Work("reader", "read", after=["settles"], join="all_settled"),
    )
    host.ran()
    host.graph.redo("a", args="second")
    host.drive()
    assert host.ran() == ["a", "settles"]


def test_a_join_runs_again_when_a_failed_item_is_dropped_though_its_inputs_are_the_same(host):
    host.open(report=lambda run: [dict(run.inputs["e"]), list(run.failures)])
    host.drive(
        Work("s", "emit", args={"a": 1}),
        Work("e", "fail", args="broken", each="s"),
        Work("j", "report", after=["e"], join="all_settled"),
    )
    assert host.graph.output("j") == [{}, ["e/a"]]
    host.graph.redo("s", args={})
    host.drive()
    assert host.graph.output("j") == [{}, []]


def test_a_skipped_owners_input_cannot_be_replaced_by_work_that_waits_for_its_follow_up(host):
    host.drive(Work("input", "skip"), Work("owner", "give", after=["input"]))
    host.graph.stop()
    host.graph.schedule_update([Work("follow", operator="owner")])
    with refused("cycle", "follow"):
        host.graph.schedule_update([Work("new", "give", after=["follow"], replaces="input")])


def test_a_stopped_owner_that_would_wait_for_its_own_follow_up_is_not_redone(host):
    host.graph.stop()
    host.graph.schedule_update(
        [
            Work("input", "give"),
            Work("owner", "give", after=["input"]),
            Work("follow", operator="owner"),
        ]
    )
    host.graph.schedule_update(stop=[Stop("owner")])
    host.graph.schedule_update([Work("new", "give", after=["follow"], replaces="input")])
    with refused("cycle", "follow"):
        host.graph.redo("owner")
    host.graph.wake()
    host.drive()
    assert host.graph.work("new").state == "completed"
