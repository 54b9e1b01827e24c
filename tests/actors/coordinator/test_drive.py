"""The drive: select, render, execute, and what a run is given."""

import itertools
import threading

import pytest
from support import PATIENCE, refused, wait_for
from support.contract import (
    AGENTS,
    claim,
    drive,
    echo,
    events_of,
    inputs_in,
    job,
    kinds_of,
    reasons_of,
    states_of,
    wait,
)

from graphfold.actors import Finish, RunEvent, Stop, Work
from graphfold.projections import HANDOFF_PROTOCOL


def test_provision_claim_and_begin_are_durable_before_the_executor_is_called(open_system, executor):
    seen = []
    start = executor.run_claimed_intent

    def look_then_start(activation):
        seen.extend(kinds_of(graph, "a"))
        start(activation)

    executor.run_claimed_intent = look_then_start
    graph = open_system(executor=executor).graph("g")
    graph.schedule_update([job("a")])
    executor.take()["a"].complete()
    assert seen == ["work_added", "operator_provisioned", "intent_claimed", "attempt_begun"]


def test_work_starts_when_its_own_inputs_commit(open_system, executor):
    graph = open_system(executor=executor).graph("g")
    graph.schedule_update([job("fast"), job("slow"), job("next", after=["fast"])])
    executor.take(2)["fast"].complete()
    assert list(executor.take()) == ["next"]
    assert graph.work("slow").state == "running"


def test_an_operator_runs_one_activation_at_a_time(open_system, executor):
    graph = open_system(executor=executor).graph("g")
    graph.schedule_update([job("a"), Work("a2", operator="a"), Work("a3", operator="a2")])
    runs = []
    for _ in range(3):
        runs.extend(executor.take().values())
        assert list(states_of(graph).values()).count("running") == 1
        runs[-1].complete()
    assert drive(graph).status == "reconciled"
    assert [(run.work_id, run.agent) for run in runs] == [(w, "echo") for w in ("a", "a2", "a3")]
    assert len({(run.operator_id, run.session_id) for run in runs}) == 1
    assert len({run.run_id for run in runs}) == 3
    assert executor.provisioned == ["a"]


def test_a_follow_up_may_name_the_operator_by_its_id(open_system):
    graph = open_system(AGENTS).graph("g")
    graph.schedule_update([job("a")])
    drive(graph)
    (operator,) = graph.view().operators
    graph.schedule_update([Work("a2", operator=operator.operator_id, after=["a"])])
    drive(graph)
    assert graph.view().operators == (operator,)
    assert graph.output("a2")["inputs"] == {"a": graph.output("a")}


def test_a_follow_up_may_replace_failed_work_on_its_own_operator(open_system):
    graph = open_system(AGENTS).graph("g")
    graph.schedule_update([job("a", agent="fail"), job("b", after=["a"])])
    drive(graph)
    graph.schedule_update([job("a2", operator="a", replaces="a")])
    assert drive(graph).status == "reconciled"
    assert graph.output("b")["inputs"]["a"]["work"] == "a2"
    assert [operator.work_id for operator in graph.view().operators] == ["a", "b"]


def test_follow_ups_run_although_their_operators_owner_was_stopped_first(open_system):
    graph = open_system(AGENTS).graph("g")
    graph.schedule_update([job("a"), job("f", operator="a"), job("g", operator="a")], [Stop("a")])
    assert drive(graph).status == "reconciled"
    assert states_of(graph) == {"a": "stopped", "f": "completed", "g": "completed"}
    assert len(graph.view().operators) == 1


def test_input_ids_hand_over_records_of_a_run_that_goes_on(open_system, executor):
    graph = open_system(executor=executor).graph("g")
    graph.schedule_update([job("source")])
    source = executor.take()["source"]
    source.emit("first"), source.emit({"n": 2})
    wait_for(graph, "emitted", after=wait_for(graph, "emitted").position)
    first, second = (record.record_id for record in graph.view().records)
    graph.schedule_update([job("reader", input_ids=[second, first])])
    reader = executor.take()["reader"]
    assert list(reader.inputs.items()) == [(second, {"n": 2}), (first, "first")]
    assert [entry["text"] for entry in inputs_in(reader.prompt)] == ['{"n":2}', "first"]
    assert {route.source_record_id for route in graph.view().routes} == {first, second}


def test_dependents_read_the_stored_output(open_system):
    seen = []
    agents = {
        "pair": lambda run: {"pair": (1, 2)},
        "read": lambda run: seen.append(run.inputs["a"]),
    }
    graph = open_system(agents).graph("g")
    graph.schedule_update([job("a", agent="pair"), job("live", agent="read", after=["a"])])
    drive(graph)
    graph = open_system(agents).graph("g")
    graph.schedule_update([job("resumed", agent="read", after=["a"])])
    drive(graph)
    assert seen == [{"pair": [1, 2]}] * 2


@pytest.mark.parametrize("error", [ValueError, SystemExit, KeyboardInterrupt, GeneratorExit])
def test_any_exception_of_an_agent_is_a_failed_attempt(open_system, error):
    def explode(run):
        raise error("no luck")

    graph = open_system({**AGENTS, "explode": explode}).graph("g")
    graph.schedule_update([job("a", agent="explode"), job("b")])
    failure = drive(graph).failures["a"]
    assert (failure.type, failure.message) == (error.__name__, "no luck")
    assert "in explode" in wait_for(graph, "failed").value["traceback"]
    assert graph.work("b").state == "completed"


@pytest.mark.parametrize("finished", [False, True])
def test_existing_claims_run_without_a_new_claim_whatever_the_limit(open_system, finished):
    system = open_system({"echo": lambda run: run.run_id}, max_new_activations=0)
    system.store.commit_schedule_update("g", [job("claimed"), job("new")])
    run_id = claim(system.store, "claimed").run_id
    if finished:
        system.store.commit_schedule_update("g", finish=Finish())
    graph = system.graph("g")
    assert reasons_of(drive(graph)) == {"new": "graph_closed" if finished else "activation_limit"}
    assert graph.output("claimed") == run_id
    assert kinds_of(graph, "claimed").count("intent_claimed") == 1


@pytest.mark.parametrize("chained", [False, True])
def test_each_drive_makes_at_most_max_new_activations_claims(open_system, chained):
    system = open_system(AGENTS, max_new_activations=2)
    work = [job(str(n), after=[str(n - 1)] if chained and n else []) for n in range(5)]
    # An update through the store wakes no drive, so each call below is exactly one.
    system.store.commit_schedule_update("g", work)
    drives = [
        (drive(system.graph("g")).status, len(system.store.list_claims("g"))) for _ in range(3)
    ]
    assert drives == [("limit_reached", 2), ("limit_reached", 4), ("reconciled", 5)]


def test_the_limit_is_per_graph_and_wake_starts_the_next_drive(open_system):
    system = open_system(AGENTS, max_new_activations=1)
    for graph_id in "gh":
        system.store.commit_schedule_update(graph_id, [job("a"), job("b")])
        assert reasons_of(drive(system.graph(graph_id))) == {"b": "activation_limit"}
    system.graph("g").wake()
    wait_for(system.graph("g"), "completed", "b")
    assert system.graph_ids(waiting="activation_limit") == ["h"]


def test_a_steady_stream_of_updates_starves_no_work(open_system):
    serials = itertools.count()

    def renderer(instruction, handoffs):
        noise = f"noise {next(serials)}"
        graph.schedule_update([job(noise)], [Stop(noise)])
        return instruction

    graph = open_system(AGENTS, renderer=renderer).graph("g")
    graph.schedule_update([job(str(n), after=[str(n - 1)] if n else []) for n in range(12)])
    assert drive(graph).status == "reconciled"
    assert graph.work("11").state == "completed"


def test_a_plan_that_an_update_broke_is_made_again(open_system):
    def renderer(instruction, handoffs):
        if instruction == "b":
            graph.schedule_update([job("a2", replaces="a")])
        return " ".join(handoff.work_id for handoff in handoffs)

    graph = open_system({"echo": lambda run: run.prompt}, renderer=renderer).graph("g")
    graph.schedule_update([job("a"), job("b", instruction="b", after=["a"])])
    assert drive(graph).status == "reconciled"
    assert (graph.output("b"), graph.work("b").attempts) == ("a2", 1)


def test_a_render_fault_is_reported_before_anything_selected_with_it_is_dispatched(open_system):
    broken = {"bad"}

    def renderer(instruction, handoffs):
        if instruction in broken:
            raise KeyError("no template")
        return instruction

    system = open_system(AGENTS, renderer=renderer)
    work = [job(name, instruction=name) for name in ("before", "bad", "after")]
    system.store.commit_schedule_update("g", work)
    graph = system.graph("g")
    result = drive(graph)
    assert (result.status, list(result.failures)) == ("failed", ["bad"])
    assert result.failures["bad"].type == "KeyError"
    assert states_of(graph) == {"before": "completed", "bad": "pending", "after": "completed"}
    assert wait_for(graph, "dispatch_failed").position < wait_for(graph, "intent_claimed").position
    broken.clear()
    result = drive(graph)
    assert (result.status, result.failures, graph.work("bad").error) == ("reconciled", {}, None)


def test_a_renderer_that_returns_no_text_is_at_fault(open_system):
    graph = open_system(AGENTS, renderer=lambda instruction, handoffs: None).graph("g")
    graph.schedule_update([job("a")])
    assert "prompt" in drive(graph).failures["a"]


def test_a_slow_renderer_holds_up_no_other_graph(open_system):
    entered, release = threading.Event(), threading.Event()

    def renderer(instruction, handoffs):
        if instruction == "slow":
            entered.set()
            wait(release)
        return instruction

    system = open_system(AGENTS, renderer=renderer)
    system.graph("slow").schedule_update([job("a", instruction="slow")])
    wait(entered)
    system.graph("g").schedule_update([job("a")])
    assert drive(system.graph("g")).status == "reconciled"
    release.set()
    assert drive(system.graph("slow")).status == "reconciled"


@pytest.mark.parametrize("renderer", [None, lambda text, handoffs: f"{text}: {handoffs[:1]}"])
def test_a_claims_prompt_can_always_be_had_again(open_system, executor, renderer):
    graph = open_system(executor=executor, renderer=renderer).graph("g")
    graph.schedule_update([job("a"), job("b", instruction="Sum up", after=["a"])])
    executor.take()["a"].complete("the tide is high")
    prompt = executor.take()["b"].prompt
    assert prompt.startswith("Sum up")
    assert "the tide is high" in prompt
    assert (HANDOFF_PROTOCOL in prompt) == (renderer is None)
    system = open_system(executor=executor, renderer=lambda text, handoffs: "a new wording")
    assert system.recover() == ["g"]
    assert executor.take()["b"].prompt == prompt


def test_a_prompt_is_cut_to_the_budget_and_inputs_are_whole(open_system, executor):
    graph = open_system(executor=executor).graph("g")
    graph.schedule_update([*map(job, "abcd"), job("reader", after=list("dcba"))])
    for activation in executor.take(4).values():
        activation.complete(activation.work_id * 20_000)
    reader = executor.take()["reader"]
    entries = inputs_in(reader.prompt)
    assert [entry["work_id"] for entry in entries] == list("dcba")
    assert [len((entry["text"] or "").encode()) for entry in entries] == [16_384] * 3 + [0]
    assert dict(reader.inputs) == {name: name * 20_000 for name in "dcba"}


def test_new_work_for_an_unknown_agent_is_refused(open_system):
    system = open_system({"echo": echo})
    with refused("unknown_agent", "'ecko'", "'echo'"):
        system.graph("g").schedule_update([job("a"), job("b", agent="ecko")])
    assert system.log.position == 0


def test_a_host_may_end_a_driven_run_through_the_store(open_system, executor):
    system = open_system(executor=executor)
    graph = system.graph("g")
    graph.schedule_update([job("a"), job("b", after=["a"])])
    a = executor.take()["a"]
    for _ in range(2):
        system.store.commit_runtime_events("g", a.intent_id, 1, [RunEvent("e", "completed", 7)])
    b = executor.take()["b"]
    b.complete(b.inputs["a"] + 1)
    assert (drive(graph).status, graph.output("b"), executor.stopped) == ("reconciled", 8, [])


def test_a_host_may_cancel_a_driven_run_through_the_store(open_system, executor):
    system = open_system(executor=executor)
    graph = system.graph("g")
    graph.schedule_update([job("a")])
    a = executor.take()["a"]
    system.store.cancel_intent_execution("g", a.intent_id, 1, "over budget")
    graph.reconcile_and_wait(PATIENCE)
    assert executor.stopped == [a.session_id]
    assert [event.kind for event in events_of(graph)[-2:]] == ["claim_cancelled", "cancelled"]
