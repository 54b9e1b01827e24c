"""What only this process can show of a run: a fake one, its wrappers, and use after its end."""

import asyncio
import contextlib
import contextvars
import dataclasses
import signal
import threading

import pytest
from cluster.board import eventually
from support import PATIENCE, refused, wait_for
from support.hosting import drive, events_of, reasons

from graphfold.actors import Run, StepFailed, Suspended, Work, current_run


@dataclasses.dataclass
class Order:
    amount: int


def test_a_fake_run_serves_a_whole_agent():
    def agent(run):
        order = run.input("order", Order)
        assert run.step("same", lambda: current_run() is run)
        run.sleep("cool off", 3600)
        run.spend(usd=1), run.emit("x"), run.note("y")
        amount = run.wait("approve", ask=order, type=int)
        checked = run.call("check", Work("c", "checker"))
        return [
            run.instruction,
            run.args,
            run.item,
            order,
            run.step("pay", tuple, [amount]),
            checked,
        ]

    run = Run.fake(
        instruction="refund",
        args=(1,),
        inputs={"order": Order(40)},
        item="i",
        answers={"approve": 35, "check": {"c": True}},
    )
    assert agent(run) == ["refund", [1], "i", Order(40), [35], True]
    assert current_run() is None


def test_a_fake_run_keeps_the_rules_of_a_real_one():
    run = Run.fake()
    with pytest.raises(StepFailed) as caught:
        run.step("s", lambda: 1 / 0)
    assert caught.value.failure.type == type(caught.value.__cause__).__name__ == "ZeroDivisionError"
    with refused("duplicate_step", "'s'", "Put the turn or the call's id"):
        run.step("s", str)
    with refused("answer_required", "'approve'", "answers"):
        run.wait("approve")
    with pytest.raises(TimeoutError):
        run.wait("optional", timeout=60)
    with refused("invalid_argument", "'missing'"):
        run.input("missing")
    for not_work in ("agent", ["agent"]):
        with refused("invalid_argument", "Work"):
            run.call("children", not_work)
    with refused("invalid_argument", "'usd'"):
        run.spend(usd=float("nan"))


def test_the_blocking_forms_refuse_a_loop_and_async_functions(open_system):
    async def on_a_loop(run):
        for name, argument in {"step": str, "wait": None, "sleep": 1, "call": []}.items():
            with refused("would_block_loop", f"await run.aio.{name}"):
                getattr(run, name)("w", argument)
        return await run.aio.step("s", lambda: asyncio.sleep(0, "later"))

    graph = open_system({"a": on_a_loop}).graph("g")
    drive(graph, Work("a", "a"))
    assert graph.output("a") == "later"
    for timeout in (None, PATIENCE):
        with refused("invalid_argument", "run.aio.step"):
            Run.fake().step("async", on_a_loop, None, timeout=timeout)


def test_a_fake_run_works_where_a_loop_runs():
    async def cell():
        run = Run.fake(answers={"w": 1, "x": 2})
        return run.step("s", str, 0), run.wait("w"), await run.aio.wait("x")

    assert asyncio.run(cell()) == ("0", 1, 2)


def test_a_cancelled_step_records_nothing_but_its_spending_counts(open_system):
    async def agent(run):
        async def slow():
            run.spend(usd=1)
            asyncio.current_task().cancel()
            await asyncio.sleep(PATIENCE)

        await asyncio.wait([asyncio.create_task(run.aio.step("slow", slow))])

    graph = open_system({"a": agent}).graph("g")
    assert drive(graph, Work("a", "a")).status == "reconciled"
    assert (list(graph.work("a").steps), graph.usage()) == ([], {"usd": 1})


@pytest.mark.parametrize("cancelled_by", ["a pause", "the agent"])
def test_a_plain_function_keeps_its_result_though_its_task_is_cancelled(open_system, cancelled_by):
    began, was_cancelled, calls = threading.Event(), threading.Event(), []

    async def agent(run):
        def charge():
            calls.append(run.attempt)
            began.set()
            assert was_cancelled.wait(PATIENCE)
            run.spend(usd=1)
            return "charged"

        if cancelled_by == "the agent":
            asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
        try:
            await run.aio.step("charge", charge)
        except asyncio.CancelledError:
            assert run.current_step is None
            was_cancelled.set()
            if cancelled_by == "a pause":
                raise
            asyncio.current_task().uncancel()
        await run.aio.sleep("later", 0.01)

    graph = open_system({"a": agent}, stop_grace=PATIENCE).graph("g")
    graph.schedule_update([Work("a", "a")])
    assert began.wait(PATIENCE)
    if cancelled_by == "a pause":
        graph.stop()
        drive(graph)
        graph.wake()
    assert drive(graph).status == "reconciled"
    assert (graph.work("a").steps, graph.usage(), calls) == (["charge"], {"usd": 1}, [1])


def test_a_run_that_has_ended_refuses_more(open_system):
    runs = []
    graph = open_system({"a": runs.append}).graph("g")
    drive(graph, Work("a", "a"))
    (run,) = runs
    for late in (
        lambda: run.step("s", runs.clear),
        lambda: run.wait("w"),
        lambda: run.spend(usd=1),
    ):
        with refused("run_ended", "'a'"):
            late()
    assert runs == [run]


def test_an_activation_has_steps_and_waits_of_its_own(open_system, executor):
    graph = open_system(executor=executor).graph("g")
    graph.schedule_update([Work("a", "any")])
    first = executor.take()["a"]
    assert first.step("s", str, "once") == "once"
    with pytest.raises(Suspended) as caught:
        first.wait("w")
    first.fail(caught.value)
    assert reasons(drive(graph)) == {"a": "answer_required"}
    graph.send("a", "w", 2)
    second = executor.take()["a"]
    second.complete([second.step("s", str, "twice"), second.wait("w")])
    wait_for(graph, "completed")
    assert graph.output("a") == ["once", 2]


def test_wrappers_surround_agents_and_new_steps_and_swallow_nothing(open_system):
    inside, left = contextvars.ContextVar("inside", default=()), []

    @contextlib.contextmanager
    def wrapper(run, step):
        token = inside.set((*inside.get(), step or run.agent))
        try:
            yield
        except BaseException as error:
            left.append((run.work_id, step, type(error).__name__))
        finally:
            inside.reset(token)

    def plain(run):
        seen = run.step("s", inside.get)
        run.wait("w")
        return [seen, inside.get()]

    async def awaiting(run):
        seen = await run.aio.step("s", inside.get)
        await run.aio.wait("w")
        return [seen, inside.get()]

    agents = {"plain": plain, "async": awaiting, "wrapped": lambda run: awaiting(run)}
    system = open_system({**agents, "bad": lambda run: run.step("s", int, "x")})
    system.wrap_runs(wrapper)
    graph = system.graph("g")
    assert drive(graph, *(Work(name, name) for name in [*agents, "bad"])).failures.keys() == {"bad"}
    for name in agents:
        graph.send(name, "w")
    drive(graph)
    assert {name: graph.output(name) for name in agents} == {n: [[n, "s"], [n]] for n in agents}
    assert set(left) == {
        *((name, None, "Suspended") for name in agents),
        ("bad", "s", "ValueError"),
        ("bad", None, "ValueError"),
    }


def test_a_wrapper_runs_once_on_the_thread_of_its_step(open_system):
    entered = []

    @contextlib.contextmanager
    def wrapper(run, step):
        entered.append((step, threading.get_ident()))
        yield

    async def agent(run):
        await run.aio.step("awaitable", lambda: asyncio.sleep(0))
        return await run.aio.step("plain", threading.get_ident)

    system = open_system({"a": agent})
    system.wrap_runs(wrapper)
    drive(graph := system.graph("g"), Work("a", "a"))
    assert [step for step, _ in entered] == [None, "awaitable", "plain"]
    assert entered[2][1] == graph.output("a")


def test_an_error_from_deeply_nested_task_groups_fails_its_attempt(open_system):
    async def descend(run, depth=1200):
        if not depth:
            await run.aio.step("leaf", int, "x")
        async with asyncio.TaskGroup() as group:
            group.create_task(descend(run, depth - 1))

    graph = open_system({"a": descend}).graph("g")
    assert drive(graph, Work("a", "a")).failures["a"].type == "ValueError"


KILLED_AFTER_EMITS = """
    def agent(run):
        for number in range(int(sys.argv[2])):
            run.emit(number)
            run.note(number)
        if sys.argv[3] == "step":
            run.step("flush", str)
        os.kill(os.getpid(), signal.SIGKILL)

    graph = System(LOG, {"a": agent}).graph("g")
    graph.schedule_update([Work("a", "a", replay="confirm")])
    graph.reconcile_and_wait()
"""


@pytest.mark.parametrize(("then", "most_lost"), [("step", 0), ("nothing", 511)])
def test_a_kill_loses_only_the_last_emits_and_notes_and_none_before_a_step(
    start_host, open_system, then, most_lost
):
    assert start_host(KILLED_AFTER_EMITS, 500, then).wait() == -signal.SIGKILL
    events = events_of(open_system({}).graph("g"))
    kept = [(event.kind, event.value) for event in events if event.kind in ("emitted", "noted")]
    sent = [(kind, number) for number in range(500) for kind in ("emitted", "noted")]
    assert kept == sent[: len(kept)]
    assert len(sent) - len(kept) <= most_lost


@pytest.mark.parametrize("agent_is_async", [False, True])
def test_a_step_that_ends_after_a_pause_is_kept_and_the_next_does_not_start(
    open_system, agent_is_async
):
    began, paused, calls = threading.Event(), threading.Event(), []

    def work(name):
        calls.append(name)
        began.set()
        assert paused.wait(PATIENCE)

    def plain(run):
        for name in "ab":
            run.step(name, work, name)

    async def awaiting(run):
        await asyncio.to_thread(plain, run)

    system = open_system({"a": awaiting if agent_is_async else plain}, stop_grace=PATIENCE)
    graph = system.graph("g")
    graph.schedule_update([Work("a", "a")])
    assert began.wait(PATIENCE)
    graph.stop()
    with pytest.raises(TimeoutError):  # The attempt lasts as long as its step.
        graph.reconcile_and_wait(0.2)
    paused.set()
    assert (drive(graph).status, calls) == ("cancelled", ["a"])
    graph.wake()
    assert (drive(graph).status, calls) == ("reconciled", ["a", "b"])


def test_a_stop_cancels_a_step_that_the_agent_left_behind(open_system):
    async def agent(run):
        began = asyncio.Event()

        async def forever():
            began.set()
            await asyncio.sleep(PATIENCE)

        async def broken():
            await began.wait()
            raise KeyError("gone")

        await asyncio.gather(run.aio.step("forever", forever), run.aio.step("broken", broken))

    graph = open_system({"a": agent}, stop_grace=PATIENCE).graph("g")
    graph.schedule_update([Work("a", "a")])
    wait_for(graph, "step_ended")
    with pytest.raises(TimeoutError):
        graph.reconcile_and_wait(0.2)
    graph.stop()
    assert graph.reconcile_and_wait(PATIENCE / 2).status == "cancelled"
    assert list(graph.work("a").steps) == []


def test_a_timeout_leaves_out_an_executors_queue_and_a_late_report(open_system, executor):
    executor.reports_agent_calls = True
    executor.stop_session = lambda session_id, reason: executor.stopped.append(session_id)
    graph = open_system(executor=executor, stop_grace=PATIENCE).graph("g")
    graph.schedule_update([Work(name, "any", timeout=0.3) for name in ("queued", "slow")])
    activations = executor.take(2)

    class SlowToEncode(dict):
        def items(self):
            eventually(lambda: activations["queued"].session_id in executor.stopped, "its stop")
            return super().items()

    with activations["slow"].running():
        eventually(lambda: executor.stopped, "the timeout")
        activations["slow"].complete("too late")
    with activations["queued"].running():
        activations["queued"].complete(SlowToEncode(a=1))
    assert (list(drive(graph).failures), graph.output("queued")) == (["slow"], {"a": 1})
