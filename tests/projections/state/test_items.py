"""`each` work that is flattened, or whose source is replaced."""

import pytest
from support import refused
from support.kills import KillableHost

from graphfold.actors import Work
from graphfold.projections.state.load import load_graph


@pytest.fixture
def host(log_path):
    with KillableHost(log_path) as host:
        host.open()
        yield host


def split(run):
    for key, value in run.item.items():
        run.emit(value, key=key)


def pages(documents):
    return (
        Work("docs", "emit", args=documents),
        Work("split", "split", each="docs"),
        Work("ocr", "item", each="split", flatten=True),
    )


def test_flatten_makes_an_item_of_each_emit_of_each_item(host):
    host.open(split=split)
    work = pages({"d1": {"p1": 1, "p2": 2}, "empty": {}, "d2": {"p1": 3}})
    host.add_and_die(*work, Work("j", "read", after=["ocr"]), at="ocr/d1/p2")
    assert host.drive().status == "reconciled"
    assert list(host.graph.output("j")["ocr"].items()) == [("d1/p1", 1), ("d1/p2", 2), ("d2/p1", 3)]


def test_flatten_may_be_added_late_and_may_follow_flatten(host):
    host.open(split=split)
    host.drive(*pages({"d": {"p": {"l1": 1, "l2": 2}}})[:2])
    late = Work("pages", "split", each="split", flatten=True)
    host.add_and_die(late, Work("lines", "item", each="pages", flatten=True), at="lines/d/p/l2")
    assert host.drive().status == "reconciled"
    assert host.graph.output("lines") == {"d/p/l1": 1, "d/p/l2": 2}


def test_flattened_keys_that_would_be_the_same_lose_nothing(host):
    host.open(split=split)
    host.drive(*pages({"a": {"b/c": 1}, "a/b": {"c": 2}}))
    host.drive(Work("late", "item", each="split", flatten=True))
    assert host.graph.output("ocr") == host.graph.output("late") == {"a/b/c": 1, "a/b/c~": 2}
    host.drive(Work("docs2", "emit", args={"a/b": {"c": 3}}, replaces="docs"))
    assert host.graph.output("ocr") == {"a/b/c": 3}


def test_flatten_follows_a_redo_of_one_item_and_a_replacement_of_the_source(host):
    host.open(
        split=lambda run: [run.emit(v, key=k) for k, v in (run.args or run.item).items()] and 0
    )
    host.drive(*pages({"d1": {"p1": 1, "p2": 2}, "d2": {"p1": 3}, "d3": {"p1": 4}}))
    host.ran()
    host.killed(lambda graph: graph.redo("split/d1", args={"p2": 2, "p3": 9}), at="ocr/d1/p3")
    host.drive()
    assert host.graph.output("ocr") == {"d1/p2": 2, "d1/p3": 9, "d2/p1": 3, "d3/p1": 4}
    assert set(host.ran()) == {"split/d1", "ocr/d1/p3"}

    new = {"d2": {"p1": 3}, "d3": {"p1": 4, "p2": 5}}
    host.add_and_die(Work("docs2", "emit", args=new, replaces="docs"), at="ocr/d3/p2")
    assert host.drive().status == "reconciled"
    assert host.graph.output("ocr") == {"d2/p1": 3, "d3/p1": 4, "d3/p2": 5}
    assert set(host.ran()) == {"docs2", "split/d3", "ocr/d3/p2"}


OLD = Work("s", "emit", args={"gone": 1, "same": 2, "changed": 3})
NEW = Work("s2", "emit", args={"new": 5, "changed": 4, "same": 2}, replaces="s")


@pytest.mark.parametrize("at", ["s2", "e/changed", "j"])
def test_the_join_holds_exactly_the_keys_and_values_of_the_latest_source(host, at):
    host.drive(OLD, Work("e", "item", each="s"))
    run_id = host.graph.work("e/same").run_id
    host.ran()
    host.add_and_die(NEW, Work("j", "read", after=["e"]), at=at)
    assert host.drive().status == "reconciled"
    assert list(host.graph.output("j")["e"].items()) == list(NEW.args.items())
    assert sorted(host.ran()) == sorted(["s2", "e/new", "e/changed", "j", at])
    assert (host.graph.work("e/same").run_id, host.states()["e/gone"]) == (run_id, "superseded")


def test_a_replaced_source_is_followed_through_two_stages(host):
    host.open(sign=lambda run: run.item > 3)
    stages = Work("e", "item", each="s"), Work("f", "sign", each="e"), Work("g", "item", each="f")
    host.drive(Work("s", "emit", args=OLD.args | {"changed": 9}), *stages)
    host.ran()
    host.add_and_die(NEW, Work("j", "read", after=["f", "g"]), at="f/changed")
    assert host.drive().status == "reconciled"
    signs = {"new": True, "changed": True, "same": False}
    assert host.graph.output("j") == {"f": signs, "g": signs}
    assert set(host.ran()) == {"s2", "e/new", "f/new", "g/new", "e/changed", "f/changed", "j"}


def test_a_failed_item_whose_key_is_gone_no_longer_fails_the_graph(host):
    host.open(invert=lambda run: 1 / (run.item - 1))
    work = OLD, Work("e", "invert", each="s"), Work("j", "read", after=["e"])
    assert host.drive(*work).status == "failed"
    host.add_and_die(NEW, at="j")
    result = host.drive()
    assert (result.status, result.failures) == ("reconciled", {})
    assert list(host.graph.output("j")["e"]) == list(NEW.args)


def test_items_that_wait_for_people_follow_the_source(host):
    host.open(ask_item=lambda run: run.wait("q", run.item))
    host.drive(OLD, Work("e", "ask_item", each="s"))
    host.add_and_die(NEW, at="e/new")
    host.drive()
    asked = {question.work_id: question.ask for question in host.graph.questions()}
    assert asked == {"e/new": 5, "e/changed": 4, "e/same": 2}


def test_the_children_of_an_item_whose_value_changed_are_called_again(host):
    host.open(parent=lambda run: run.call("c", Work("w", "give", args=run.item)))
    host.drive(OLD, Work("e", "parent", each="s"))
    host.add_and_die(NEW, at="e/changed/c/w")
    assert host.drive().status == "reconciled"
    assert host.graph.output("e") == NEW.args


def test_the_waiting_children_of_an_item_do_not_outlive_its_key_or_its_value(host):
    host.open(parent=lambda run: run.call("c", Work("w", "ask", args=run.item)))
    host.drive(OLD, Work("e", "parent", each="s"))
    host.add_and_die(NEW, at="e/new/c/w")
    host.drive()
    asked = {question.work_id: question.ask for question in host.graph.questions()}
    assert asked == {"e/new/c/w": 5, "e/changed/c/w": 4, "e/same/c/w": 2}
    for work_id, value in asked.items():
        host.graph.send(work_id, "q", value)
    assert host.drive().status == "reconciled"
    assert host.graph.output("e") == NEW.args


def test_a_key_that_comes_back_has_its_result_back(host):
    host.drive(OLD, Work("e", "item", each="s"))
    host.drive(NEW)
    host.ran()
    host.add_and_die(Work("s3", "emit", args={"gone": 1}, replaces="s2"), at="s3")
    host.drive()
    assert (host.graph.output("e"), host.ran()) == ({"gone": 1}, ["s3", "s3"])


def test_a_child_that_is_replaced_while_its_key_is_gone_comes_back_with_the_key(host):
    host.open(parent=lambda run: run.call("c", Work("w", "ask")))
    host.drive(Work("s", "emit", args={"a": 1}), Work("e", "parent", each="s"))
    host.graph.redo("s", args={})
    host.drive(Work("other", "give", args=7, replaces="e/a/c/w"))
    host.graph.redo("s", args={"a": 1})
    assert (host.drive().status, host.graph.output("e")) == ("reconciled", {"a": 7})
    assert load_graph(host.system.log, "g").nodes["e/a/c/w"].staleness != "dropped"


def test_an_item_whose_key_is_gone_cannot_be_replaced_by_work_that_waits_for_its_group(host):
    host.drive(Work("s", "emit", args={"a": 1}), Work("e", "item", each="s"))
    host.graph.redo("s", args={})
    host.drive()
    with refused("cycle", "other"):
        host.graph.schedule_update([Work("other", "give", after=["e"], replaces="e/a")])


@pytest.mark.parametrize("item", ["e/a", "next/a"])
def test_a_sources_replacement_may_read_an_item_that_it_drops_but_not_wait_for_it(host, item):
    stages = Work("e", "item", each="s"), Work("next", "item", each="e")
    host.drive(Work("s", "emit", args={"a": 1}), *stages)
    with refused("cycle", item):
        host.graph.schedule_update([Work("new", "emit", after=[item], replaces="s")])
    record = next(each for each in host.graph.view().records if each.work_id == item)
    host.drive(Work("new", "emit", args={"b": 2}, input_ids=[record.record_id], replaces="s"))
    assert host.graph.output("next") == {"b": 2}
