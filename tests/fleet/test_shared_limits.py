"""`Limit` on agents and steps, and the turns that tenants take."""

import asyncio
import queue
import threading

import pytest
from support import PATIENCE, refused
from support.hosting import drive

from graphfold.actors import FakeClock, Limit, Retry, Run, Stop, Work, agent, connect, step

ACME, BETA = {"tenant": "acme"}, {"tenant": "beta"}
HOURLY = Limit("model", per_minute=1 / 60, by="tenant")
ONE_EACH = Limit("model", concurrency=1, by="tenant")


@pytest.fixture
def clock():
    return FakeClock(0)


def caller(on, limit, function):
    """An agent that calls the function with its argument, under a limit on itself or on a step."""
    call = step(name="call", limit=limit if on == "step" else None)(function)

    @agent(limit=limit if on == "agent" else None)
    def job(run: Run, name: str) -> None:
        call(name)

    return job


both = pytest.mark.parametrize("on", ["agent", "step"])


@both
def test_each_tenant_has_its_own_rate_which_outlives_a_restart_and_a_prune(open_system, clock, on):
    calls = []
    job = caller(on, HOURLY, lambda name: calls.append((name, clock())))
    system = open_system([job], clock=clock)
    system.start(job, "a", labels=ACME)
    clock.advance(600)
    assert len(system.prune(clock())) == 1
    system = open_system([job], clock=clock)
    for name, labels in ("a", ACME), ("a", ACME), ("b", BETA):
        system.start(job, name, labels=labels)
    clock.advance(86400)
    assert calls == [("a", 0), ("b", 600), ("a", 3600), ("a", 7200)]


@both
def test_a_list_of_limits_holds_for_each_tenant_and_for_all(open_system, on):
    inside, leave = queue.Queue(), threading.Semaphore(0)

    def call(name):
        inside.put(name)
        leave.acquire(timeout=PATIENCE)

    job = caller(on, [ONE_EACH, Limit("all", concurrency=2)], call)
    system = open_system([job])
    handles = [system.start(job, name, labels={"tenant": name}) for name in "aaab"]
    assert sorted(inside.get(timeout=PATIENCE) for _ in "ab") == ["a", "b"]
    handles.append(system.start(job, "c", labels={"tenant": "c"}))
    with pytest.raises(queue.Empty):
        inside.get(timeout=0.1)
    leave.release(5)
    assert [each.result(PATIENCE) for each in handles] == [None] * 5


def test_an_agent_and_a_step_share_a_limit_by_its_name(open_system, clock):
    calls = []
    first = caller("agent", HOURLY, lambda name: calls.append(clock()))

    def plain(run):
        run.step("call", lambda: calls.append(clock()), limit=HOURLY)

    system = open_system({"first": first, "second": plain}, clock=clock)
    system.start("first", "", labels=ACME), system.start("second", labels=ACME)
    clock.advance(86400)
    assert calls == [0, 3600]


def test_a_steps_rate_counts_each_try_and_no_replay(open_system, clock):
    calls = []

    @step(limit=Limit("model", per_minute=1), retry=Retry(2, delay=0))
    def ask():
        calls.append(clock())
        if len(calls) == 1:
            raise ConnectionError

    @agent
    def chat(run: Run) -> float:
        ask()
        for name in "abc":
            run.sleep(name, 1)
        ask()
        return clock()

    handle = open_system([chat], clock=clock).start(chat)
    clock.advance(3600)
    assert (calls, handle.result(0)) == ([0, 60, 120], 120)


@pytest.mark.parametrize("limit", [None, Limit("all", concurrency=1), ONE_EACH])
def test_a_backlog_delays_another_tenant_by_one_turn_at_most(open_system, limit):
    order, queued = [], threading.Event()
    job = caller("agent", limit, lambda name: queued.wait(PATIENCE) and order.append(name))
    system = open_system([job], max_concurrency=1)
    backlog = [system.start(job, "a", labels=ACME | {"order": str(n)}) for n in range(30)]
    system.start(job, "b", labels=BETA)
    queued.set()
    backlog[-1].result(PATIENCE)
    assert order.index("b") <= 2


def test_steps_that_wait_for_one_tenant_leave_the_slots_to_others(open_system, clock):
    calls = []
    job = caller("step", HOURLY, calls.append)
    system = open_system([job], max_concurrency=2, clock=clock)
    backlog = [system.start(job, "a", labels=ACME) for _ in range(6)]
    clock.advance(0)
    other = system.start(job, "b", labels=BETA)
    clock.advance(0)
    assert (calls, other.state()) == (["a", "b"], "completed")
    assert sum(each.graph.work("job").attempts for each in backlog) == 3
    clock.advance(5 * 3600)
    assert system.stats().counts == {"completed": 7}


def test_only_so_many_runs_wait_in_place(open_system, clock, monkeypatch):
    monkeypatch.setattr("graphfold.actors.coordinator.selection.MAX_WAITING_ATTEMPTS", 3)
    job = caller("step", Limit("model", per_minute=1), repr)
    system = open_system([job], max_concurrency=1, clock=clock)
    handles = [system.start(job, name, labels={"tenant": name}) for name in "abcdefgh"]
    clock.advance(0)
    assert sum(each.graph.work("job").attempts for each in handles) == 4
    clock.advance(7 * 60)
    assert system.stats().counts == {"completed": 8}


def test_a_stop_ends_the_wait_and_a_task_that_gives_up_uses_no_turn(open_system, clock):
    calls = []

    @step(limit=HOURLY)
    async def ask(name):
        calls.append((name, clock()))

    @agent
    async def job(run: Run, name: str) -> None:
        await asyncio.wait_for(ask(name), 0.05 if name == "impatient" else None)

    system = open_system([job], clock=clock)
    system.start(job, "first", labels=ACME).result(PATIENCE)
    with refused("work_failed", "TimeoutError"):
        system.start(job, "impatient", labels=ACME).result(PATIENCE)
    stopped = system.start(job, "stopped", labels=ACME)
    clock.advance(1)
    system.start(job, "last", labels=ACME)
    stopped.graph.schedule_update(stop=[Stop("job")])
    clock.advance(3599)
    assert (stopped.state(), calls) == ("cancelled", [("first", 0), ("last", 3600)])


@both
def test_a_cancel_does_not_wait_for_the_limit(open_system, clock, on):
    calls = []
    job = caller(on, HOURLY, calls.append)
    system = open_system([job], clock=clock)
    system.start(job, "a", labels=ACME).result(PATIENCE)
    cancelled, _ = [system.start(job, name, labels=ACME) for name in "bc"]
    clock.advance(1)
    cancelled.cancel()
    clock.advance(1)
    assert cancelled.state() == "cancelled"
    clock.advance(3600)
    assert calls == ["a", "c"]


def test_parallel_steps_keep_to_a_limit_with_one_slot(open_system):
    inside, most = set(), []

    @step(limit=Limit("model", concurrency=3))
    async def ask(number):
        inside.add(number)
        most.append(len(inside))
        await asyncio.sleep(0.02)
        inside.remove(number)

    @agent
    async def fan(run: Run) -> None:
        await asyncio.gather(*map(ask, range(12)))

    open_system([fan], max_concurrency=1).start(fan).result(PATIENCE)
    assert (len(most), max(most)) == (12, 3)


def test_a_start_without_the_label_is_refused_and_writes_nothing(open_system):
    job = caller("agent", ONE_EACH, print)
    system = open_system([job])
    for what in job, "job":
        with refused("label_missing", "'model'", "'tenant'"):
            system.start(what, "", labels={"plan": "pro"})
    assert system.log.position == 0


@both
def test_a_run_without_the_label_fails_until_it_is_labelled(open_system, log_path, on):
    calls = []
    with connect(log_path) as client:
        client.start("job", "called", id="run")
    handle = open_system([caller(on, ONE_EACH, calls.append)]).handle("run")
    with refused("work_failed", "'model'", "'tenant'"):
        handle.result(PATIENCE)
    assert calls == []
    handle.graph.label(**ACME)
    handle.graph.retry("job")
    handle.result(PATIENCE)
    assert calls == ["called"]


def test_work_of_a_graph_waits_for_the_label(open_system):
    graph = open_system([caller("agent", ONE_EACH, repr)]).graph("g")
    assert "'tenant'" in str(drive(graph, Work("w", "job", args="")))
    assert graph.work("w").attempts == 0
    graph.label(**ACME)
    assert drive(graph).status == "reconciled"


def test_a_step_that_would_wait_for_itself_is_refused(open_system):
    job = caller("agent", ONE_EACH, step(name="inner", limit=ONE_EACH)(lambda name: name))
    with refused("work_failed", "'model'", "wait for itself"):
        open_system([job]).start(job, "", labels=ACME).result(PATIENCE)


@pytest.mark.parametrize(
    "options",
    [{}, {"concurrency": 0}, {"concurrency": 1.5}, {"per_minute": 0}],
)
def test_a_bad_limit_is_refused_by_name(options):
    with refused("invalid_argument", "'model'", *list(options)[:1]):
        Limit("model", **options)


@pytest.mark.parametrize("limit", [3, "model", [ONE_EACH, HOURLY]])
@both
def test_what_is_no_limit_is_refused_at_decoration(on, limit):
    with refused("invalid_argument", "limit"):
        caller(on, limit, repr)


def test_a_step_that_is_relabelled_while_it_waits_counts_for_its_new_tenant(open_system):
    clock = FakeClock(0)
    ask = step(name="ask", limit=Limit("model", per_minute=1, by="tenant"))(lambda: clock())
    chat = agent(name="chat")(lambda run: [ask(), ask(), ask()])
    with open_system([chat], clock=clock) as system:
        handle = system.start(chat, labels={"tenant": "a"})
        clock.advance(1)
        handle.graph.label(tenant="b")
        clock.advance(200)
        assert handle.result(PATIENCE) == [0, 60, 120]
