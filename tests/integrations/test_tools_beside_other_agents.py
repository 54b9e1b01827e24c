"""A model that has some agents cannot stop, replace or get round the work of the others."""

import json

import pytest
from support.hosting import drive, reasons

from graphfold.actors import Finish, Skip, Work, connect
from graphfold.integrations.tools import graph_tools


def act(run):
    """Does what its instruction says, so the model's agent and the host's can play any part."""
    if "emit" in run.instruction:
        run.emit("part", key="k")
    if "fail" in run.instruction:
        raise ValueError("no")
    if run.instruction == "skip":
        raise Skip
    if run.instruction == "ask":
        return run.wait("answer")
    if run.instruction.startswith("call "):
        return run.call("c", Work("child", run.instruction.split()[1], "ask"))
    return run.work_id


AGENTS = {"own": act, "other": act}
FINISH = {"finish": {}}


def own(work_id, instruction="", **fields):
    return Work(work_id, "own", instruction, **fields)


def other(work_id, instruction="", **fields):
    return Work(work_id, "other", instruction, **fields)


def stop(work_id, cascade=False):
    return {"stop": [{"work_id": work_id, "cascade": cascade}]}


def replace(work_id):
    return {"add_work": [{"work_id": "new", "agent": "own", "replaces": work_id}]}


def update(target, arguments, **options):
    return json.loads(graph_tools(target, agents=["own"], **options)[1](arguments))


@pytest.fixture
def graph(open_system):
    return open_system(AGENTS, shared=True).graph("g")


REFUSED = {
    "a stop": ([other("x", "ask")], stop("x")),
    "a replacement": ([other("x", "fail")], replace("x")),
    "a cascade": ([own("a", "ask"), own("b", after="a"), other("x", after="b")], stop("a", True)),
    "a cascade to each work": ([own("a", "ask"), other("x", each="a")], stop("a", True)),
    "an item": ([own("a", "emit"), other("x", "fail", each="a")], replace("x/k")),
    "a child, with its parent": ([own("a", "call other")], stop("a")),
    "a child, by replacing its parent": ([own("a", "call other")], replace("a")),
    "a stop of another's child": ([other("x", "call own")], stop("x/c/child")),
    "the result of another's child": ([other("x", "call own")], replace("x/c/child")),
    "what stands in for another's": (
        [other("x", "fail"), own("a", "fail", replaces="x")],
        replace("a"),
    ),
    "work behind a failed check": (
        [other("x", "fail"), own("a", after="x"), own("b", after="a")],
        replace("b"),
    ),
    "work behind a skipped branch": ([other("x", "skip"), own("a", after="x")], replace("a")),
    "an item behind a check": (
        [other("x", "fail"), own("a", "emit"), own("b", each="a", after="x")],
        replace("b/k"),
    ),
    "a follow-up on a waiting operator": (
        [other("x", approval=True), own("a", operator="x")],
        replace("a"),
    ),
    "a stop that lets a join past a check": (
        [other("x", "ask"), own("a", after="x"), other("y", after="a", join="all_settled")],
        stop("a"),
    ),
    "a draft that was checked": (
        [own("a"), other("x", after="a"), other("y", after=["a", "x"], approval=True)],
        replace("a"),
    ),
    "the source of another's items": ([own("a", "emit, fail"), other("x", each="a")], replace("a")),
    "a finish": ([own("a"), other("x", approval=True)], FINISH),
}
ALLOWED = {
    "a stop": ([own("a", "ask"), other("x", after="a")], stop("a")),
    "a stop behind a check": ([other("x", "fail"), own("a", after="x")], stop("a")),
    "a cascade": ([own("a", "ask"), own("b", after="a"), other("x", "ask")], stop("a", True)),
    "a parent and its child": ([own("a", "call own")], stop("a")),
    "completed work": ([own("a"), own("b", after="a"), other("x")], replace("a")),
    "a failed join": (
        [other("x", "fail"), own("a", "fail", after="x", join="all_settled")],
        replace("a"),
    ),
    "a failed item": (
        [other("x", "emit"), own("a", "fail", each="x"), other("y", after="a")],
        replace("a/k"),
    ),
    "a finish": ([own("a"), other("x")], FINISH),
}


@pytest.mark.parametrize("case", REFUSED)
def test_it_is_refused_and_nothing_is_written(graph, case):
    work, arguments = REFUSED[case]
    drive(graph, *work)
    position = graph.summary().position
    assert update(graph, arguments).get("error") == "not_permitted"
    assert graph.summary().position == position


@pytest.mark.parametrize("case", ALLOWED)
def test_its_own_work_is_the_models_to_change(graph, case):
    work, arguments = ALLOWED[case]
    drive(graph, *work)
    assert update(graph, arguments).get("changed") is True


def test_a_repair_between_two_of_the_hosts_items_lets_the_second_run(graph):
    drive(graph, other("x"), own("a", "fail", after="x"), other("y", after="a"))
    assert update(graph, replace("a"))["changed"]
    drive(graph)
    assert graph.output("y") == "y"
    assert update(graph, replace("a"))["changed"] is False


@pytest.mark.parametrize("field", [{"operator": "x"}, {"input_ids": ["r"]}, {"each": "x"}])
def test_it_cannot_name_an_operator_or_a_record(graph, field):
    drive(graph, other("x"))
    reply = update(graph, {"add_work": [{"work_id": "a", "agent": "own", **field}]})
    assert "unknown field" in reply["message"]


def test_a_run_that_waits_in_a_finished_graph_is_safe_too(graph):
    drive(graph, other("x", "ask"), own("a", "ask"))
    graph.schedule_update(finish=Finish())
    assert update(graph, stop("x"))["error"] == "not_permitted"
    assert update(graph, stop("a"))["changed"]
    assert [question.work_id for question in graph.questions()] == ["x"]


def test_what_the_host_adds_during_a_clients_call_counts(graph, log_path):
    def prepare(work):
        drive(graph, other("x", after="a"))
        return work

    drive(graph, own("a", "ask"))
    arguments = {"add_work": [{"work_id": "b", "agent": "own"}], **stop("a", True)}
    with connect(log_path) as client:
        assert update(client.graph("g"), arguments, prepare=prepare)["error"] == "not_permitted"


def test_what_the_host_adds_before_a_turn_commits_counts(open_system):
    replies = []

    def supervisor(turn):
        replies.append(update(turn, stop("a", True)).get("error"))
        turn.graph.schedule_update([other("x", after="a")])

    graph = open_system(AGENTS, supervisor=supervisor).graph("g")
    result = drive(graph, own("a", "ask"))
    assert replies[:2] == [None, "not_permitted"]
    assert reasons(result) == {"a": "answer_required", "x": "input_not_committed"}
