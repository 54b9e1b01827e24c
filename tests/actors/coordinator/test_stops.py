"""The drive: stops, cascades, replacements, pauses and finishes."""

import threading

from support import refused, wait_for
from support.contract import (
    AGENTS,
    claim,
    drive,
    events_of,
    job,
    kinds_of,
    reasons_of,
    states_of,
    wait,
    writes_nothing,
)

from graphfold.actors import Finish, Stop, Work


def test_a_stop_has_three_outcomes(open_system):
    system = open_system(AGENTS)
    graph = system.graph("g")
    graph.schedule_update(
        [job("done"), job("running", agent="hold"), job("waiting", after=["running"])]
    )
    wait_for(graph, "completed", "done"), wait_for(graph, "emitted", "running")
    graph.schedule_update(stop=[Stop(name, "enough") for name in ("done", "running", "waiting")])
    result = drive(graph)
    assert result.stops == {
        "done": "already_terminal",
        "running": "stopped",
        "waiting": "cancelled_before_runtime",
    }
    assert (result.status, result.failures, result.deferred) == ("reconciled", {}, {})
    assert graph.output("done")["work"] == "done"
    with refused("no_output", "stopped"):
        graph.output("running")
    claims = {row.work_id: (row.state, row.activation) for row in system.store.list_claims("g")}
    assert claims == {"done": ("executing", "completed"), "running": ("cancelled", "cancelled")}


def test_stops_come_before_starts(open_system, executor):
    system = open_system(executor=executor)
    system.store.commit_schedule_update("g", [job("claimed"), job("replaced"), job("bare")])
    claim(system.store, "claimed"), claim(system.store, "replaced")
    graph = system.graph("g")
    graph.schedule_update(
        [job("new", replaces="replaced")], [Stop(name) for name in ("claimed", "bare", "new")]
    )
    assert set(drive(graph).stops.values()) == {"cancelled_before_runtime"}
    assert [row.state for row in system.store.list_claims("g")] == ["cancelled", "cancelled"]
    assert not executor.has_more()
    assert executor.stopped == executor.provisioned == []


def test_each_operator_session_gets_one_stop_call(open_system, executor):
    graph = open_system(executor=executor).graph("g")
    graph.schedule_update([job("a"), job("b"), job("spared")])
    running = executor.take(3)
    graph.schedule_update([Work("a2", operator="a")])
    graph.schedule_update(stop=[Stop("a"), Stop("a2"), Stop("b")], key="first")
    graph.schedule_update(stop=[Stop("a"), Stop("b")], key="again")
    running["spared"].complete("fine")
    drive(graph)
    assert sorted(executor.stopped) == sorted(running[name].session_id for name in "ab")
    assert graph.output("spared") == "fine"


def test_stopping_ended_work_spares_the_follow_up_on_its_operator(open_system, executor):
    graph = open_system(executor=executor).graph("g")
    graph.schedule_update([job("a"), Work("a2", operator="a")])
    executor.take()["a"].complete()
    follow_up = executor.take()["a2"]
    graph.schedule_update(stop=[Stop("a")])
    follow_up.complete("fine")
    assert drive(graph).stops == {"a": "already_terminal"}
    assert (executor.stopped, graph.output("a2")) == ([], "fine")


def test_what_a_stopped_run_returns_is_no_result(open_system):
    def stubborn(run):
        run.emit("started")
        wait(run.cancelled)
        run.emit("late")
        return "half an answer"

    graph = open_system({**AGENTS, "stubborn": stubborn}).graph("g")
    graph.schedule_update([job("a", agent="stubborn"), job("b", after=["a"])])
    wait_for(graph, "emitted")
    graph.schedule_update(stop=[Stop("a")])
    assert reasons_of(drive(graph)) == {"b": "upstream_failed"}
    assert [record.terminal for record in graph.view().records] == [None, "cancelled"]


def test_a_cascade_stops_all_dependents_before_their_inputs(open_system):
    graph = open_system(AGENTS).graph("g")
    graph.schedule_update(
        [
            job("root", agent="hold"),
            job("left", after=["root"]),
            job("right", after=["root", "other"]),
            job("join", after=["left", "right"], join="all_settled"),
            job("other"),
        ]
    )
    wait_for(graph, "emitted", "root")
    (emitted,) = [record for record in graph.view().records if record.work_id == "root"]
    graph.schedule_update([job("reader", agent="hold", input_ids=[emitted.record_id])])
    wait_for(graph, "emitted", "reader")
    graph.schedule_update(stop=[Stop("root", "wrong premise", cascade=True)])
    assert drive(graph).status == "reconciled"
    order = [event.work_id for event in events_of(graph) if event.kind == "work_stopped"]
    assert sorted(order) == ["join", "left", "reader", "right", "root"]
    assert order[-1] == "root"
    assert order.index("join") < min(order.index("left"), order.index("right"))
    assert states_of(graph) == {**dict.fromkeys(order, "stopped"), "other": "completed"}


def test_a_cascade_from_work_that_is_already_stopped_stops_its_dependents_once(open_system):
    graph = open_system(AGENTS).graph("g")
    graph.schedule_update([job("a"), job("b", after=["a"])], [Stop("a")])
    assert graph.schedule_update(stop=[Stop("a", cascade=True)]).created
    assert not graph.schedule_update(stop=[Stop("a", cascade=True)]).created
    assert states_of(graph) == {"a": "stopped", "b": "stopped"}


def test_a_cascade_follows_replacements(open_system):
    graph = open_system(AGENTS).graph("g")
    graph.schedule_update([job("a", agent="hold"), job("b", after=["a"])])
    graph.schedule_update([job("a2", agent="hold", replaces="a")])
    graph.schedule_update(stop=[Stop("a2", cascade=True)])
    drive(graph)
    assert states_of(graph) == {"a": "superseded", "a2": "stopped", "b": "stopped"}


def test_a_stopped_input_defers_all_completed_work_and_not_all_settled_work(open_system):
    agents = {**AGENTS, "failures": lambda run: [dict(run.inputs), sorted(run.failures)]}
    graph = open_system(agents).graph("g")
    graph.schedule_update(
        [
            job("a"),
            job("strict", after=["a"]),
            job("lenient", agent="failures", after=["a"], join="all_settled"),
        ],
        [Stop("a")],
    )
    result = drive(graph)
    assert (result.status, reasons_of(result)) == ("waiting", {"strict": "upstream_failed"})
    assert graph.output("lenient") == [{}, ["a"]]


def test_a_replacement_stops_its_running_target_and_feeds_its_dependents(open_system):
    graph = open_system(AGENTS).graph("g")
    graph.schedule_update([job("a", agent="hold"), job("b", after=["a"])])
    wait_for(graph, "emitted", "a")
    graph.schedule_update([job("a2", replaces="a")])
    result = drive(graph)
    assert (result.status, result.stops) == ("reconciled", {"a": "stopped"})
    assert states_of(graph) == {"a": "superseded", "a2": "completed", "b": "completed"}
    assert graph.output("b")["inputs"] == {"a": graph.output("a2")}


def test_after_resolves_to_the_latest_replacement(open_system):
    graph = open_system(AGENTS).graph("g")
    graph.schedule_update([job("a", agent="fail"), job("b", after=["a"])])
    assert list(drive(graph).failures) == ["a"]
    graph.schedule_update([job("a2", agent="fail", replaces="a")])
    assert list(drive(graph).failures) == ["a2"]
    graph.schedule_update([job("a3", replaces="a2")])
    result = drive(graph)
    assert (result.status, result.failures) == ("reconciled", {})
    assert graph.output("b")["inputs"]["a"]["work"] == "a3"


def test_after_resolves_to_the_latest_generation(open_system):
    outcomes = iter([lambda: 1 / 0, lambda: "second time"])
    graph = open_system({**AGENTS, "flaky": lambda run: next(outcomes)()}).graph("g")
    graph.schedule_update([job("a", agent="flaky"), job("b", after=["a"])])
    assert drive(graph).status == "failed"
    graph.retry("a")
    assert drive(graph).status == "reconciled"
    assert graph.output("b")["inputs"] == {"a": "second time"}


def test_replacing_completed_work_reruns_no_dependent_and_feeds_later_ones(open_system):
    graph = open_system(AGENTS).graph("g")
    graph.schedule_update([job("a"), job("early", after=["a"])])
    drive(graph)
    graph.schedule_update([job("a2", replaces="a"), job("late", after=["a"])])
    assert drive(graph).stops == {"a": "already_terminal"}
    assert graph.output("early")["inputs"]["a"]["work"] == "a"
    assert graph.output("late")["inputs"]["a"]["work"] == "a2"


def test_a_pause_interrupts_runs_and_cancels_no_claim(open_system, executor):
    system = open_system(executor=executor)
    graph = system.graph("g")
    graph.schedule_update([job("a")])
    first = executor.take()["a"]
    graph.stop(by="operator", reason="too costly")
    assert drive(graph).status == "cancelled"
    assert executor.stopped == [first.session_id]
    assert system.store.get_claim("g", first.intent_id).state == "claimed"
    assert wait_for(graph, "graph_paused").value == {"by": "operator", "reason": "too costly"}
    graph.wake()
    second = executor.take()["a"]
    second.complete("fine")
    assert (second.run_id, second.attempt) == (first.run_id, 2)
    assert drive(graph).status == "reconciled"


def test_only_wake_lifts_a_pause(open_system):
    open_system(AGENTS).graph("g").stop()
    system = open_system(AGENTS)
    graph = system.graph("g")
    with writes_nothing(system.log):
        graph.stop()
    graph.schedule_update([job("a")])
    assert system.recover() == []
    assert drive(graph).status == "cancelled"
    assert kinds_of(graph, "a") == ["work_added"]
    graph.wake()
    wait_for(graph, "completed", "a")


def test_a_stop_takes_effect_in_a_paused_graph(open_system, executor):
    system = open_system(executor=executor)
    graph = system.graph("g")
    graph.schedule_update([job("a")])
    executor.take()
    graph.stop()
    drive(graph)
    graph.schedule_update(stop=[Stop("a")])
    graph.wake()
    assert drive(graph).stops == {"a": "stopped"}
    assert not executor.has_more()
    assert [row.activation for row in system.store.list_claims("g")] == ["cancelled"]


def test_idle_is_not_finished(open_system):
    system = open_system(AGENTS)
    graph = system.graph("g")
    graph.schedule_update([job("a")])
    assert (drive(graph).status, graph.is_closed) == ("reconciled", False)
    assert system.graph_ids(closed=False) == ["g"]
    graph.schedule_update(finish=Finish(["a"], "done"))
    assert graph.is_closed
    assert system.graph_ids(closed=True) == ["g"]


def test_a_finish_lets_a_run_end_and_starts_nothing_new(open_system):
    release = threading.Event()
    graph = open_system({**AGENTS, "slow": lambda run: wait(release) or "late"}).graph("g")
    graph.schedule_update([job("a", agent="slow"), job("b", after=["a"])])
    wait_for(graph, "attempt_begun", "a")
    graph.schedule_update(finish=Finish())
    release.set()
    result = drive(graph)
    assert (result.status, reasons_of(result)) == ("reconciled", {"b": "graph_closed"})
    assert graph.output("a") == "late"


def test_a_finish_may_stop_what_still_runs(open_system):
    graph = open_system(AGENTS).graph("g")
    graph.schedule_update([job("fast"), job("slow", agent="hold")])
    wait_for(graph, "completed", "fast"), wait_for(graph, "emitted", "slow")
    graph.schedule_update(stop=[Stop("slow", "lost the race")], finish=Finish(["fast"]))
    result = drive(graph)
    assert (result.status, result.stops) == ("reconciled", {"slow": "stopped"})
