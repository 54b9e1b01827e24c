import time

import pytest
from support import refused, wait_for
from support.hosting import drive, events_of, reasons

from graphfold.actors import Work
from graphfold.eventlog import EventLog

PLAN = [
    Work("draft", "step"),
    Work("send", "step", after=["draft"], approval=True),
    Work("file", "step", after=["send"]),
]


@pytest.fixture
def calls():
    return []


@pytest.fixture
def agents(calls):
    def step(run):
        calls.append(run.work_id)
        return [run.instruction or run.work_id, *run.inputs.values()]

    return {"step": step}


def test_work_waits_across_restarts_until_someone_approves(open_system, agents, calls):
    for _ in range(2):
        system = open_system(agents, max_concurrency=1)
        graph = system.graph("g")
        result = drive(graph, *PLAN)
        assert result.status == "waiting"
        assert reasons(result) == {"send": "approval_required", "file": "input_not_committed"}
        assert (calls, system.graph_ids(waiting="approval_required")) == (["draft"], ["g"])

    before = time.time()
    graph.approve("send", by="reviewer", reason="reads well")
    after = time.time()
    wait_for(graph, "completed", "file")
    assert system.graph_ids(waiting="approval_required") == []

    graph = open_system(agents).graph("g")
    graph.approve("send", by="a second click")
    assert (drive(graph).status, calls) == ("reconciled", ["draft", "send", "file"])
    (request,), (approval,) = events_of(graph, "approval_requested"), events_of(graph, "approved")
    assert approval.work_id == request.work_id == "send"
    assert approval.value == {"by": "reviewer", "reason": "reads well"}
    assert before <= approval.time <= after


def test_an_approval_given_just_before_a_restart_is_acted_on_by_recover(open_system, agents):
    drive(open_system(agents).graph("g"), *PLAN)
    open_system({}).graph("g").approve("send", by="reviewer")
    system = open_system(agents)
    assert system.recover() == ["g"]
    assert wait_for(system.graph("g"), "completed", "file").value == ["file", ["send", ["draft"]]]


def test_a_rejection_stops_the_work_for_good(open_system, agents, calls):
    drive(open_system(agents).graph("g"), *PLAN)
    open_system(agents).graph("g").reject("send", by="reviewer", reason="wrong tone")

    system = open_system(agents)
    graph = system.graph("g")
    assert reasons(drive(graph, *PLAN)) == {"file": "upstream_failed"}
    assert (graph.work("send").state, calls) == ("stopped", ["draft"])
    assert events_of(graph, "rejected")[0].value == {"by": "reviewer", "reason": "wrong tone"}
    assert system.graph_ids(waiting="approval_required") == []
    with refused("approval_not_requested", "send", "stopped"):
        graph.approve("send")


def test_nobody_can_approve_what_they_cannot_yet_see(open_system, agents):
    graph = open_system(agents).graph("g")
    drive(
        graph, Work("first", "step", approval=True), Work("w", "step", after="first", approval=True)
    )
    for decide in (graph.approve, graph.reject):
        with refused("approval_not_requested", "'w'"):
            decide("w")
        with refused("work_not_found", "typo"):
            decide("typo")


def test_an_approval_is_void_when_the_inputs_change(open_system, agents, calls):
    graph = open_system(agents).graph("g")
    drive(graph, *PLAN)
    graph.stop()
    graph.approve("send", by="reviewer")
    graph.schedule_update(add_work=[Work("redraft", "step", replaces="draft")])

    graph = open_system(agents).graph("g")
    graph.wake()
    assert reasons(drive(graph))["send"] == "approval_required"
    assert calls == ["draft", "redraft"]
    graph.approve("send", by="reviewer")
    drive(graph)
    assert graph.output("send") == ["send", ["redraft"]]


def test_the_inbox_loads_no_graph(open_system, agents, monkeypatch):
    system = open_system(agents)
    for n in range(12):
        drive(system.graph(f"g{n:02}"), Work("w", "step", approval=n % 3 == 0))
    system.graph("g03").approve("w")
    drive(system.graph("g03"))
    system.close()

    reads = []
    for name in ("frames", "frame_pages"):
        read = getattr(EventLog, name)

        def spy(*args, read=read, **options):
            reads.append(args)
            return read(*args, **options)

        monkeypatch.setattr(EventLog, name, spy)
    system = open_system(agents)
    assert system.graph_ids(waiting="approval_required") == ["g00", "g06", "g09"]
    assert reads == []
    system.graph("g00").work("w")
    assert reads, "the spy does not see a graph being loaded"
    with refused("invalid_argument", "approval_required"):
        system.graph_ids(waiting="approval")


@pytest.fixture
def crashed_payment(start_host):
    host = start_host("""
        def pay(run):
            print(run.run_id)
            time.sleep(600)

        graph = System(LOG, {"step": pay}).graph("g")
        graph.schedule_update(add_work=[
            Work("pay", "step", approval=True, replay="confirm"),
            Work("receipt", "step", after=["pay"]),
        ])
        graph.approve("pay", by="treasurer")
        graph.reconcile_and_wait()
    """)
    run_id = host.line()
    host.kill()
    return run_id


def test_resolve_records_the_true_output_without_a_run(open_system, agents, calls, crashed_payment):
    graph = open_system(agents).graph("g")
    assert reasons(drive(graph))["pay"] == "replay_confirm_required"
    with refused("invalid_argument", "output= or error="):
        graph.resolve("pay")
    before = time.time()
    graph.resolve("pay", output={"paid": 40}, by="treasurer", reason="on the statement")
    after = time.time()
    drive(graph)

    graph = open_system(agents).graph("g")
    assert (graph.output("receipt"), calls) == (["receipt", {"paid": 40}], ["receipt"])
    (resolved,) = events_of(graph, "resolved")
    assert resolved.value == {"by": "treasurer", "reason": "on the statement"}
    assert before <= resolved.time <= after
    with refused("work_not_interrupted", "pay", "completed"):
        graph.resolve("pay", output="again")


def test_resolve_records_a_failure_before_any_drive(open_system, agents, calls, crashed_payment):
    open_system(agents).graph("g").resolve("pay", error="the bank declined", by="treasurer")
    result = drive(open_system(agents).graph("g"))
    assert "the bank declined" in result.failures["pay"]
    assert (reasons(result), calls) == ({"receipt": "upstream_failed"}, [])


def test_a_confirmed_replay_keeps_its_run_id_and_its_approval(open_system, agents, crashed_payment):
    graph = open_system(agents).graph("g")
    drive(graph)
    graph.stop()
    graph.confirm_replay("pay", by="treasurer", reason="not on the statement")

    graph = open_system(agents).graph("g")
    graph.wake()
    assert drive(graph).status == "reconciled"
    assert (graph.work("pay").run_id, graph.work("pay").attempts) == (crashed_payment, 2)
    assert events_of(graph, "replay_confirmed")[0].value["by"] == "treasurer"
