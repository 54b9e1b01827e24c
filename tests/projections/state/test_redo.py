import threading

import pytest
from support import PATIENCE, refused, wait_for
from support.hosting import drive, events_of, reasons
from support.kills import COMMON_AGENTS, KillableHost

from graphfold.actors import Retry, Stop, Work
from graphfold.eventlog import GraphError
from graphfold.projections import replay, verify
from graphfold.projections.explain.why import explain_work


@pytest.fixture
def host(log_path):
    with KillableHost(log_path) as host:
        host.open()
        yield host


CHAIN = (
    Work("a", "give", args=1),
    Work("b", "read", after=["a"]),
    Work("other", "give"),
    Work("c", "read", after=["b", "other"]),
)


def redo_and_die(host, work_id, at=None, **changes):
    """Returns what ran from the redo until the graph was idle again."""
    host.ran()
    host.killed(lambda graph: graph.redo(work_id, **changes), at)
    assert host.drive().status == "reconciled"
    return host.ran()


def test_what_read_the_result_runs_again_and_nothing_else(host):
    host.drive(*CHAIN)
    before, run_id = host.graph.view(), host.graph.work("a").run_id
    assert redo_and_die(host, "a", at="b", args=2) == ["a", "b", "b", "c"]
    assert host.graph.output("c") == {"b": {"a": 2}, "other": None}
    assert host.graph.work("a").run_id != run_id
    assert [event.value for event in events_of(host.graph, "completed", "a")] == [1, 2]
    assert replay(host.system.log, "g", before.position) == before


def test_a_result_whose_inputs_came_out_the_same_is_kept(host):
    host.open(sign=lambda run: run.inputs["a"] > 0)
    host.drive(CHAIN[0], Work("b", "sign", after=["a"]), *CHAIN[2:])
    run_id = host.graph.work("c").run_id
    assert redo_and_die(host, "a", at="a") == ["a", "a"]
    assert redo_and_die(host, "a", at="b", args=2) == ["a", "b", "b"]
    assert (host.graph.work("c").run_id, host.graph.work("c").state) == (run_id, "completed")


def test_without_downstream_the_dependents_keep_their_results(host):
    host.drive(*CHAIN)
    assert redo_and_die(host, "a", at="a", args=2, downstream=False) == ["a", "a"]
    host.drive(Work("late", "read", after=["a"]))
    assert (host.graph.output("b"), host.graph.output("late")) == ({"a": 1}, {"a": 2})


def test_an_outdated_result_is_not_given_out(host):
    host.open(gated=lambda run: run.wait("q") if run.args else 0)
    host.drive(Work("a", "gated"), Work("b", "read", after=["a"]))
    host.killed(lambda graph: graph.redo("a", args=True))
    assert reasons(host.drive()) == {"a": "answer_required", "b": "input_not_committed"}
    with refused("no_output", "'b'"):
        host.graph.output("b")


@pytest.mark.parametrize(
    "change",
    [
        {"instruction": "new"},
        {"instruction": ""},
        {"args": {"n": 2}},
        {"args": None},
        {"retry": Retry(5, delay=3)},
        {"retry": None},
        {"timeout": 90},
        {"timeout": None},
    ],
    ids=str,
)
def test_what_is_given_changes_and_all_else_is_kept(host, change):
    given = {"instruction": "old", "args": {"n": 1}, "retry": Retry(2), "timeout": 60}
    host.open(echo=lambda run: [run.instruction, run.args])
    work = Work("w", "echo", priority=3, **given)
    host.drive(work)
    redo_and_die(host, "w", at="w", **change)
    wanted, stored = given | change, host.graph.work("w")
    assert {name: getattr(stored, name) for name in given} == wanted
    assert (host.graph.output("w"), stored.priority) == ([wanted["instruction"], wanted["args"]], 3)
    assert not host.graph.schedule_update([work]).created
    assert (host.drive().status, host.ran()) == ("reconciled", [])


def test_a_new_retry_and_timeout_take_effect(host):
    def agent(run):
        if run.cancelled.wait(0.2) or run.attempt == 1:
            raise ConnectionError
        return run.attempt

    host.open(agent=agent)
    assert host.drive(Work("w", "agent", timeout=0.01)).failures["w"].type == "TimeoutError"
    host.graph.redo("w", timeout=None, retry=Retry(2, delay=0))
    assert (host.drive().status, host.graph.output("w")) == ("reconciled", 2)


def test_every_earlier_prompt_can_still_be_had(host):
    prompts = []
    host.open(agent=lambda run: prompts.append(run.prompt))
    long = "shared " * 500
    host.drive(
        Work("a", "give", args=1), *(Work(name, "agent", long, after=["a"]) for name in "wv")
    )
    del prompts[1]
    for work_id, change in (("w", {"instruction": "second"}), ("w", {"args": 5})):
        host.graph.redo(work_id, **change)
        host.drive()
    host.killed(lambda graph: graph.stop())
    runs = explain_work(host.system.log, "g", "w").runs
    assert [run.prompt for run in runs] == prompts
    assert [prompt[:6] for prompt in prompts] == ["shared", "second", "second"]


@pytest.mark.parametrize(
    ("from_step", "again"), [(None, "xyz"), ("x", "xyz"), ("y", "yz"), ("z", "z")]
)
def test_from_step_keeps_the_steps_before_it(host, from_step, again):
    host.open(agent=lambda run: [run.step(name, lambda: run.args) for name in "xyz"])
    host.drive(Work("w", "agent", args=1))
    ran = redo_and_die(host, "w", at="z", args=2, from_step=from_step)
    assert ran == ["w", *again, "w", "z"]
    assert host.graph.output("w") == [2 if name in again else 1 for name in "xyz"]
    assert host.graph.work("w").steps == ["x", "y", "z"]


def test_from_step_may_name_a_wait_which_is_then_asked_again(host):
    host.open(agent=lambda run: [run.wait("first"), run.wait("second")])
    host.graph.schedule_update([Work("w", "agent")])
    host.graph.send("w", "first", 1)
    host.graph.send("w", "second", 2)
    host.drive()
    host.killed(lambda graph: graph.redo("w", from_step="second"))
    host.drive()
    assert [question.name for question in host.graph.questions()] == ["second"]
    host.graph.send("w", "second", 3)
    host.drive()
    assert host.graph.output("w") == [1, 3]


def test_from_step_keeps_an_early_answer_only_if_it_was_asked_for_before_that_step(host):
    host.open(agent=lambda run: [run.step("draft", lambda: run.args), run.wait("ok")])
    host.graph.stop()
    host.graph.schedule_update([Work("w", "agent", args=1)])
    host.graph.send("w", "ok", True)
    host.graph.wake()
    host.drive()
    host.killed(lambda graph: graph.redo("w", args=2, from_step="draft"))
    assert reasons(host.drive()) == {"w": "answer_required"}


def test_from_a_wait_that_was_answered_early_keeps_the_steps_before_the_wait(host):
    host.open(agent=lambda run: [run.step("draft", lambda: run.args), run.wait("ok")])
    host.graph.stop()
    host.graph.schedule_update([Work("w", "agent", args=1)])
    host.graph.send("w", "ok", True)
    host.graph.wake()
    host.drive()
    host.killed(lambda graph: (graph.redo("w", args=2, from_step="ok"), graph.send("w", "ok", 0)))
    host.drive()
    assert host.graph.output("w") == [1, 0]


def test_from_step_renews_the_later_emits_and_keeps_those_of_kept_steps(host):
    def source(run):
        run.step("first", lambda: run.emit(0, key="kept") and None)
        for key, value in run.step("second", lambda: run.args).items():
            run.emit(value, key=key)

    host.open(source=source)
    host.drive(Work("s", "source", args={"a": 1, "b": 2, "same": 9}), Work("e", "item", each="s"))
    ran = redo_and_die(host, "s", at="e/z", args={"b": 3, "same": 9, "z": 4}, from_step="second")
    assert host.graph.output("e") == {"kept": 0, "b": 3, "same": 9, "z": 4}
    assert not {"first", "e/kept", "e/same"} & set(ran)


def test_from_step_renews_what_was_emitted_outside_the_kept_steps(host):
    def source(run):
        for key, value in run.args.items():
            run.emit(value, key=key)
        run.step("first", int)
        run.step("second", int)

    host.open(source=source, item=lambda run: run.item)
    host.drive(Work("s", "source", args={"k": "old", "gone": 1}), Work("e", "item", each="s"))
    host.graph.redo("s", args={"k": "new"}, from_step="second")
    host.drive()
    assert host.graph.output("e") == {"k": "new"}


def emit_args(run):
    for key in run.args:
        run.emit(key, key=key)


def test_a_cascade_reaches_work_that_names_an_item_whose_key_is_gone(open_system):
    graph = open_system({"emit": emit_args, "item": lambda run: run.item}).graph("g")
    drive(graph, Work("s", "emit", args=["a", "b"]), Work("e", "item", each="s"))
    drive(graph, Work("reader", "item", after=["e/a"], approval=True))
    graph.redo("s", args=["b"])
    drive(graph)
    graph.schedule_update(stop=[Stop("e", cascade=True)])
    assert graph.work("reader").state == "stopped"


def test_items_made_from_a_child_go_when_its_parent_no_longer_calls_it(open_system):
    children = [Work("s", "emit", args=["a"]), Work("e", "item", each="s")]
    agents = {"emit": emit_args, "item": lambda run: run.item}
    graph = open_system(agents | {"p": lambda run: run.args and run.call("c", children)}).graph("g")
    drive(graph, Work("p", "p", args=True))
    drive(graph, Work("outside", "item", each="p/c/e"))
    assert graph.output("outside") == {"a": "a"}
    graph.redo("p", args=False)
    assert graph.work("outside/a").state == "superseded"


def fragile(run):
    return 1 / run.args


def test_a_childs_redo_renews_the_steps_after_its_call_also_past_a_retry(open_system):
    def parent(run):
        try:
            value = run.call("c", Work("x", "fragile", args=0))
        except GraphError:
            value = "fallback"
        report = run.step("report", lambda: f"report on {value}")
        if run.attempt == 2 and value == "fallback":
            raise ConnectionError
        return report

    graph = open_system({"parent": parent, "fragile": fragile}).graph("g")
    drive(graph, Work("p", "parent", retry=Retry(2, delay=0)))
    assert (graph.output("p"), graph.work("p").attempts) == ("report on fallback", 3)
    graph.redo("p/c/x", args=2)
    drive(graph)
    assert graph.output("p") == "report on 0.5"


def test_a_child_that_is_redone_and_fails_while_its_parent_runs_fails_the_call(open_system):
    is_past_the_call, go_on = threading.Event(), threading.Event()

    def parent(run):
        run.call("c", Work("x", "fragile", args=1))
        is_past_the_call.set()
        go_on.wait(PATIENCE)
        raise ConnectionError

    system = open_system({"parent": parent, "fragile": fragile})
    graph = system.graph("g")
    graph.schedule_update([Work("p", "parent", retry=Retry(2, delay=0))])
    assert is_past_the_call.wait(PATIENCE)
    graph.redo("p/c/x", args=0)
    wait_for(graph, "failed", "p/c/x")
    go_on.set()
    assert "ZeroDivisionError" in drive(graph).failures["p"]
    verify(system.log)


def test_a_downstream_run_starts_over_without_its_steps_and_answers(host):
    host.open(agent=lambda run: [run.step("copy", lambda: run.inputs["a"]), run.wait("q")])
    host.drive(CHAIN[0], Work("b", "agent", after=["a"]))
    host.killed(lambda graph: graph.redo("a", args=2))
    host.drive()
    host.graph.send("b", "q", "yes")
    host.drive()
    assert host.graph.output("b") == [2, "yes"]


def test_approval_is_asked_again_of_the_work_and_of_what_changes_below_it(host):
    host.drive(
        Work("a", "give", args=1, approval=True), Work("b", "read", after=["a"], approval=True)
    )
    for name in "ab":
        host.graph.approve(name)
        host.drive()
    for args, asked in ((1, "a"), (2, "ab")):
        host.killed(lambda graph, args=args: graph.redo("a", args=args))
        for name in asked:
            assert reasons(host.drive())[name] == "approval_required"
            host.graph.approve(name)
        assert (host.drive().status, host.graph.output("b")) == ("reconciled", {"a": args})


def test_a_dependent_that_runs_during_the_redo_is_run_again(host):
    def reader(run):
        if run.inputs["a"] == 1:
            host.graph.redo("a", args=2)
        return run.inputs["a"]

    host.open(max_concurrency=2, reader=reader)
    host.drive(CHAIN[0], Work("b", "reader", after=["a"]), Work("c", "read", after=["b"]))
    assert host.graph.output("c") == {"b": 2}
    assert host.ran().count("c") == 1


def test_failed_skipped_rejected_and_stopped_work_can_be_redone(host):
    host.open(
        invert=lambda run: 1 / run.args, maybe=lambda run: run.args or COMMON_AGENTS["skip"](run)
    )
    work = [
        Work("failed", "invert", args=0),
        Work("skipped", "maybe"),
        Work("rejected", "give", approval=True),
        Work("stopped", "give", after=["rejected"]),
    ]
    host.drive(*work, *(Work(f"after {w.work_id}", "read", after=[w.work_id]) for w in work))
    host.graph.reject("rejected")
    host.graph.schedule_update(stop=[Stop("stopped")])
    host.drive()
    host.killed(lambda graph: [graph.redo(each.work_id, args=1) for each in work])
    assert reasons(host.drive())["rejected"] == "approval_required"
    host.graph.approve("rejected")
    result = host.drive()
    assert (result.status, result.stops) == ("reconciled", {})
    assert set(host.states().values()) == {"completed"}
    assert {each.status for each in host.graph.view().schedule.work} == {"requested"}


def test_a_redo_that_fails_holds_its_dependents_until_it_is_put_right(host):
    host.open(invert=lambda run: 1 / run.args)
    host.drive(Work("a", "invert", args=1), *CHAIN[1:])
    host.killed(lambda graph: graph.redo("a", args=0))
    result = host.drive()
    assert (result.status, reasons(result)["b"]) == ("failed", "upstream_failed")
    assert redo_and_die(host, "a", at="a", args=1) == ["a", "a"]
    assert host.graph.output("c") == {"b": {"a": 1}, "other": None}


def test_a_redo_that_skips_skips_what_had_read_it(host):
    host.open(maybe=lambda run: run.args or COMMON_AGENTS["skip"](run))
    host.drive(Work("a", "maybe", args=1), *CHAIN[1:])
    assert redo_and_die(host, "a", at="a", args=0) == ["a", "a", "c"]
    assert (host.states()["b"], host.graph.output("c")) == ("skipped", {"other": None})
