"""Answers to a run's questions, and a person's word on a step that was cut short."""

import pytest
from support import refused
from support.hosting import drive, events_of, reasons
from support.kills import KillableHost

from graphfold.actors import Finish, Retry, StepFailed, Stop, Work


@pytest.fixture
def host(log_path):
    with KillableHost(log_path) as host:
        host.open()
        yield host


def test_a_question_and_its_answer_outlive_kills(host):
    host.killed(lambda graph: drive(graph, Work("w", "ask", args={"refund": 40})))
    [question] = host.graph.questions()
    opened = events_of(host.graph, "wait_opened")[0]
    assert (question.work_id, question.name, question.ask) == ("w", "q", {"refund": 40})
    assert (question.since, question.deadline) == (opened.time, None)
    assert host.system.graph_ids(waiting="answer_required") == ["g"]

    host.killed(lambda graph: graph.send("w", "q", 25, by="reviewer"), at="w")
    assert (host.drive().status, host.graph.output("w")) == ("reconciled", 25)
    assert (host.graph.questions(), host.system.graph_ids(waiting="answer_required")) == ([], [])
    assert events_of(host.graph, "answered")[0].value["by"] == "reviewer"


def test_an_early_answer_is_taken_with_no_wait(host):
    host.drive(Work("w", "ask", approval=True))
    host.killed(lambda graph: graph.send("w", "q", "early"))
    assert host.graph.questions() == []
    host.graph.approve("w")
    host.drive()
    assert (host.graph.output("w"), host.ran()) == ("early", ["w"])


@pytest.mark.parametrize("early", [True, False])
def test_the_same_answer_is_a_duplicate_and_another_a_conflict(host, early):
    host.drive(Work("w", "ask", approval=early))
    host.killed(lambda graph: graph.send("w", "q", {"a": 1, "b": 2}))
    host.drive()
    head = host.system.log.head
    host.graph.send("w", "q", {"b": 2, "a": 1}, by="another")
    for other in ({"a": 1}, {"a": True, "b": 2}, None):
        with refused("answer_conflict", "'q'", "'w'"):
            host.graph.send("w", "q", other)
    assert host.system.log.head == head


def test_an_answer_that_nothing_can_take_is_refused(host):
    host.open(steps=lambda run: [run.step("s", int), run.wait("q")])
    host.drive(
        Work("done", "emit", args={}),
        Work("each", "ask", each="done"),
        *(Work(name, name) for name in ("fail", "skip", "steps")),
        *(Work(name, "ask") for name in ("stopped", "replaced")),
    )
    host.graph.schedule_update([Work("new", "give", replaces="replaced")], [Stop("stopped")])
    host.drive()
    head = host.system.log.head
    for work_id in ("done", "fail", "skip", "stopped", "replaced"):
        with refused("work_ended", repr(work_id)):
            host.graph.send(work_id, "q")
    with refused("work_not_found"):
        host.graph.send("nobody", "q")
    with refused("invalid_work", "each/<key>"):
        host.graph.send("each", "q")
    with refused("answer_conflict", "step"):
        host.graph.send("steps", "s")
    assert host.system.log.head == head
    assert [question.work_id for question in host.graph.questions()] == ["steps"]


def test_a_run_that_waits_goes_on_after_a_finish_and_after_a_pause(host):
    host.drive(Work("w", "ask"), Work("v", "ask"))
    host.graph.stop()
    host.graph.send("w", "q", 1)
    assert (host.drive().status, host.states()["w"]) == ("cancelled", "pending")
    host.graph.wake()
    host.graph.schedule_update(finish=Finish())
    host.killed(lambda graph: graph.send("v", "q", 2))
    assert host.drive().status == "reconciled"
    assert (host.graph.output("w"), host.graph.output("v")) == (1, 2)


def test_steps_and_answers_outlive_attempts_and_graph_retry(host):
    broken = [True]

    def agent(run):
        return [run.step("a", int), run.wait("q"), run.step("b", lambda: 1 / 0 if broken else 2)]

    host.open(agent=agent)
    host.drive(Work("w", "agent", retry=Retry(2, delay=0)))
    host.graph.send("w", "q", 1)
    assert host.drive().failures["w"].type == "ZeroDivisionError"
    assert host.ran() == ["w", "a", "w", "b", "w", "b"]
    assert host.graph.work("w").steps == ["a"]
    broken.clear()
    host.killed(lambda graph: graph.retry("w"), at="b")
    host.drive()
    assert (host.graph.output("w"), host.ran()) == ([0, 1, 2], ["w", "b", "w", "b"])


@pytest.fixture
def cut_short(host):
    def agent(run):
        run.step("quote", int)
        try:
            return run.step("pay", lambda: "paid", replay="confirm")
        except StepFailed as error:
            return str(error.failure)

    host.open(agent=agent)
    host.add_and_die(Work("w", "agent"), at="pay")
    assert reasons(host.drive()) == {"w": "replay_confirm_required"}
    assert host.graph.work("w").interrupted_steps == ["pay"]
    host.ran()
    return host


@pytest.mark.parametrize(
    ("outcome", "output"), [({"output": "by hand"}, "by hand"), ({"error": "no"}, "Error: no")]
)
def test_a_resolved_step_does_not_run_and_its_work_goes_on(cut_short, outcome, output):
    cut_short.killed(lambda graph: graph.resolve("w", step="pay", **outcome), at="w")
    assert cut_short.drive().status == "reconciled"
    assert (cut_short.graph.output("w"), cut_short.ran()) == (output, ["w", "w"])


def test_each_confirmation_lets_the_step_run_once(cut_short):
    cut_short.killed(lambda graph: graph.confirm_replay("w"), at="pay")
    assert reasons(cut_short.drive()) == {"w": "replay_confirm_required"}
    cut_short.graph.confirm_replay("w")
    cut_short.drive()
    assert (cut_short.graph.output("w"), cut_short.ran()) == ("paid", ["w", "pay"] * 2)


@pytest.mark.parametrize("step", ["quote", "unknown"])
def test_only_a_step_that_was_cut_short_can_be_resolved(cut_short, step):
    head = cut_short.system.log.head
    with refused("step_not_interrupted", "'pay'"):
        cut_short.graph.resolve("w", 1, step=step)
    assert cut_short.system.log.head == head


def test_the_whole_work_may_be_resolved_instead(cut_short):
    cut_short.killed(lambda graph: graph.resolve("w", "settled"))
    assert (cut_short.drive().status, cut_short.graph.output("w")) == ("reconciled", "settled")
    assert cut_short.ran() == []
