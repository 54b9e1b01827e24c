"""How a drive ends: the six statuses, their order, and every deferred reason."""

import itertools

import pytest
from support.contract import AGENTS, begin, drive, job, reasons_of, states_of

from graphfold.actors import Finish, Stop
from graphfold.projections import Deferred, replay


def assert_deferred(system, result, work_id, reason, *waiting_for):
    """The drive's result, the work, the views and the index all give the same account."""
    expected = Deferred(reason, waiting_for)
    graph = system.graph("g")
    (row,) = [row for row in graph.view().readiness.work if row.work_id == work_id]
    assert result.deferred[work_id] == graph.work(work_id).deferred == row.deferred == expected
    assert work_id not in graph.view().readiness.runnable
    assert replay(system.log, "g") == graph.view()
    assert system.graph_ids(waiting=reason) == ["g"]


def outrun(system_of, times):
    """A renderer that replaces the work that it renders, so that its plan is always lost."""
    serials = itertools.count(1)

    def renderer(instruction, handoffs):
        if instruction and (number := next(serials)) <= times:
            work = job(f"v{number}", instruction=f"v{number}", replaces=instruction)
            system_of().store.commit_schedule_update("g", [work])
        return instruction

    return renderer


def test_a_graph_with_nothing_to_do_is_reconciled(open_system):
    system = open_system(AGENTS)
    result = drive(system.graph("g"))
    assert (result.status, result.failures, result.deferred) == ("reconciled", {}, {})
    assert system.graph_ids() == []


def test_input_not_committed_names_the_missing_inputs(open_system):
    system = open_system(AGENTS)
    work = [job("done"), job("gate", approval=True), job("b", after=["done", "gate"])]
    system.graph("g").schedule_update(work)
    result = drive(system.graph("g"))
    assert result.status == "waiting"
    assert_deferred(system, result, "b", "input_not_committed", "gate")
    assert_deferred(system, result, "gate", "approval_required")


def test_upstream_failed_names_the_failed_inputs_and_all_failures_are_listed(open_system):
    system = open_system(AGENTS)
    work = [job("x", agent="fail"), job("y", agent="fail"), job("z"), job("b", after=list("xyz"))]
    system.graph("g").schedule_update(work)
    result = drive(system.graph("g"))
    assert result.status == "failed"
    assert result.failures == {"x": "ValueError: x broke", "y": "ValueError: y broke"}
    assert_deferred(system, result, "b", "upstream_failed", "x", "y")


def test_activation_limit_gives_limit_reached(open_system):
    system = open_system(AGENTS, max_new_activations=1)
    system.store.commit_schedule_update("g", [job("a"), job("b")])
    result = drive(system.graph("g"))
    assert result.status == "limit_reached"
    assert_deferred(system, result, "b", "activation_limit")


def test_graph_closed_is_not_waiting(open_system):
    system = open_system(AGENTS)
    system.store.commit_schedule_update("g", [job("a")])
    system.store.commit_schedule_update("g", finish=Finish())
    result = drive(system.graph("g"))
    assert result.status == "reconciled"
    assert_deferred(system, result, "a", "graph_closed")


def test_an_executor_without_an_operator_defers_the_work_until_a_wake_up(open_system, executor):
    system = open_system(executor=executor)
    graph = system.graph("g")
    executor.unavailable.add("a")
    graph.schedule_update([job("a"), job("b")])
    executor.take()["b"].complete()
    result = drive(graph)
    assert result.status == "waiting"
    assert_deferred(system, result, "a", "operator_provision_unavailable")
    executor.unavailable.clear()
    graph.wake()
    executor.take()["a"].complete()
    assert drive(graph).status == "reconciled"


@pytest.mark.parametrize("was_begun", [False, True])
def test_stored_work_whose_agent_is_gone_is_deferred(open_system, was_begun):
    store = open_system(AGENTS).store
    store.commit_schedule_update("g", [job("a")])
    if was_begun:
        begin(store, "a")
    system = open_system({})
    result = drive(system.graph("g"))
    assert result.status == "waiting"
    assert_deferred(system, result, "a", "operator_provision_unavailable")
    assert drive(open_system(AGENTS).graph("g")).status == "reconciled"


def test_replay_confirm_required_follows_an_interrupted_run(open_system):
    store = open_system(AGENTS).store
    store.commit_schedule_update("g", [job("a", replay="confirm")])
    begin(store, "a")
    system = open_system(AGENTS)
    result = drive(system.graph("g"))
    assert result.status == "waiting"
    assert_deferred(system, result, "a", "replay_confirm_required")


def test_a_failure_that_all_settled_work_took_in_does_not_fail_the_drive(open_system):
    graph = open_system(AGENTS).graph("g")
    graph.schedule_update([job("a", agent="fail"), job("b", after=["a"], join="all_settled")])
    result = drive(graph)
    assert (result.status, list(result.failures)) == ("reconciled", ["a"])


def test_all_settled_work_that_was_stopped_first_took_nothing_in(open_system):
    graph = open_system(AGENTS).graph("g")
    work = [job("a", agent="fail"), job("b", after=["a"], join="all_settled")]
    graph.schedule_update(work, [Stop("b")])
    assert drive(graph).status == "failed"


def test_a_failure_after_its_all_settled_dependent_ran_is_not_taken_in(open_system):
    graph = open_system(AGENTS).graph("g")
    graph.schedule_update([job("a"), job("b", after=["a"], join="all_settled")])
    drive(graph)
    graph.schedule_update([job("a2", agent="fail", replaces="a")])
    assert drive(graph).status == "failed"


def test_all_settled_work_that_a_finish_shut_out_took_nothing_in(open_system):
    graph = open_system(AGENTS).graph("g")
    graph.schedule_update(
        [job("a", agent="fail"), job("b", after=["a"], join="all_settled", approval=True)]
    )
    drive(graph)
    graph.schedule_update(finish=Finish())
    assert drive(graph).status == "failed"


def line_to_a_join(hops, first="fail", **join):
    """Work "a0", that many hops, and an all_settled join of the last."""
    line = [job(f"a{n + 1}", after=[f"a{n}"]) for n in range(hops)]
    return [job("a0", agent=first), *line, job("j", after=[f"a{hops}"], join="all_settled", **join)]


@pytest.mark.parametrize("hops", [0, 1, 3])
class TestAJoinTakesInOnlyWhatItReadOrCanRead:
    def test_not_a_failure_above_a_later_replacement(self, open_system, hops):
        graph = open_system(AGENTS).graph("g")
        graph.schedule_update(line_to_a_join(hops, first="echo"))
        assert drive(graph).status == "reconciled"
        graph.schedule_update([job("f", agent="fail"), job("r", after=["f"], replaces=f"a{hops}")])
        assert drive(graph).status == "failed"

    def test_not_the_failure_of_a_later_retry(self, open_system, hops):
        graph = open_system(AGENTS).graph("g")
        graph.schedule_update(line_to_a_join(hops))
        assert drive(graph).status == "reconciled"
        graph.retry("a0")
        assert drive(graph).status == "failed"
        graph.redo("j")
        assert drive(graph).status == "reconciled"

    def test_nothing_once_a_finish_shuts_it_out(self, open_system, hops):
        graph = open_system(AGENTS).graph("g")
        graph.schedule_update(line_to_a_join(hops, approval=True))
        assert drive(graph).status == "waiting"
        graph.schedule_update(finish=Finish())
        assert drive(graph).status == "failed"

    def test_a_failure_that_outlasts_a_redo_above_it(self, open_system, hops):
        graph = open_system(AGENTS).graph("g")
        line = line_to_a_join(hops)[1:]
        graph.schedule_update([job("top"), job("a0", agent="fail", after=["top"]), *line])
        assert drive(graph).status == "reconciled"
        graph.redo("top")
        assert drive(graph).status == "reconciled"


def test_only_requested_work_fails_the_drive(open_system):
    graph = open_system(AGENTS).graph("g")
    graph.schedule_update([job("a", agent="fail")])
    assert drive(graph).status == "failed"
    graph.schedule_update(stop=[Stop("a", "given up")])
    result = drive(graph)
    assert (result.status, result.stops) == ("reconciled", {"a": "already_terminal"})


@pytest.mark.parametrize(("lost_plans", "status"), [(7, "reconciled"), (8, "stale")])
def test_eight_lost_plans_in_a_row_are_stale(open_system, lost_plans, status):
    # With one slot, the next plan waits until this one is known to be lost.
    system = open_system(AGENTS, renderer=outrun(lambda: system, lost_plans), max_concurrency=1)
    system.store.commit_schedule_update("g", [job("v0", instruction="v0")])
    graph = system.graph("g")
    assert drive(graph).status == status
    assert len(system.store.list_claims("g")) == (status == "reconciled")
    assert drive(graph).status == "reconciled"
    assert states_of(graph)[f"v{lost_plans}"] == "completed"


def test_a_claim_refused_at_the_current_revision_is_a_failure_with_its_cause(open_system):
    graph = open_system(AGENTS, new_id=lambda: "always the same").graph("g")
    graph.schedule_update([job("a"), job("a2", operator="a")])
    result = drive(graph)
    assert result.status == "failed"
    assert "run id" in result.failures["a2"]


def test_the_first_status_that_applies_is_reported(open_system):
    def status(**options):
        nonlocal system
        system = open_system(AGENTS, **options)
        return drive(system.graph("g")).status

    def update(*work, stop=()):
        system.store.commit_schedule_update("g", work, stop)

    system = open_system(AGENTS)
    update(job("gate", approval=True))
    assert status() == "waiting"
    update(job("v0", instruction="v0"))
    assert status(max_new_activations=0) == "limit_reached"
    assert status(renderer=outrun(lambda: system, 8), max_concurrency=1) == "stale"
    update(job("broken", agent="fail"))
    assert status() == "failed"
    update(job("w", instruction="w"))
    assert status(max_new_activations=0) == "failed"
    system.graph("g").stop()
    result = drive(system.graph("g"))
    assert (result.status, list(result.failures)) == ("cancelled", ["broken"])
    assert reasons_of(result)["gate"] == "approval_required"
