"""`@agent`, `start` and handles."""

import asyncio
import signal
import threading
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from support import PATIENCE, refused, wait_for

from graphfold.actors import AsyncSystem, Retry, Run, Stop, System, Work, agent, connect
from graphfold.projections import verify


@dataclass
class Ticket:
    order: str
    seen: set[int]


@agent
def describe(run: Run, ticket: Ticket) -> tuple[str, bytes]:
    return ticket.order, bytes(sorted(ticket.seen))


@agent
def asking(run: Run) -> int:
    run.emit("before")
    amount = run.wait("amount", ask="How much?", type=int)
    run.emit("after")
    return run.step("double", lambda: 2 * amount)


def test_annotations_convert_the_argument_and_the_result(open_system):
    system = open_system([describe])
    handle = system.start(describe, Ticket("A7", {1, 2}))
    assert handle.result(PATIENCE) == ("A7", b"\1\2")
    assert handle.state() == "completed"
    assert open_system([describe]).handle(handle.id).result(0) == ("A7", b"\1\2")
    assert describe(Run.fake(), Ticket("B", set())) == ("B", b"")


def test_the_same_id_and_argument_give_the_same_run(open_system):
    calls = []

    @agent
    def count(run, words):
        calls.append(words)
        return len(words)

    system = open_system([count, describe])
    assert system.start(count, {"a": 1, "b": 2}, id="r").result(PATIENCE) == 2
    position = system.log.position
    assert system.start("count", {"b": 2, "a": 1}, id="r").result(PATIENCE) == 2
    with refused("run_conflict", "'r'", "another agent or argument"):
        system.start(count, {"a": 1}, id="r")
    assert (len(calls), system.log.position) == (1, position)
    system.graph("g").schedule_update([Work("w", "count", args=[])])
    with refused("run_conflict", "a graph"):
        system.start(count, [], id="g")


def test_starting_again_resumes_a_run_that_a_kill_cut_short(start_host, open_system):
    source = """
        @agent
        def job(run):
            run.step("one", lambda: 1)
            os.kill(os.getpid(), signal.SIGKILL)
        System(LOG, [job]).start(job, id="r").result()
    """
    assert start_host(source).wait() == -signal.SIGKILL
    job = agent(name="job")(lambda run: run.step("one", lambda: "again"))
    assert open_system([job]).start(job, id="r").result(PATIENCE) == 1


def test_bad_input_names_its_cause_and_writes_nothing(open_system):
    system = open_system([describe, asking])
    with refused("wrong_type", "the argument of 'describe'", "seen"):
        system.start("describe", {"order": "A7"})
    with refused("wrong_type", "the argument of 'asking'"):
        system.start("asking", 5)
    with refused("unknown_agent", "'nobody'"):
        system.start("nobody")
    with refused("invalid_argument", "@agent"):
        system.start(lambda run: None)
    with refused("invalid_id", "the label 'tenant'"):
        system.start(asking, labels={"tenant": 7})
    with refused("too_many_labels", "17"):
        system.start(asking, id="r", labels={str(n): "x" for n in range(17)})
    with refused("run_not_found", "'r'"):
        system.handle("r")
    assert system.log.position == 0
    assert system.stats().counts == {}


def test_a_bad_definition_is_refused_where_it_is_made(log_path):
    with refused("invalid_argument", "the argument of agent 'locked'"):

        @agent
        def locked(run, thread: threading.Thread): ...

    with refused("invalid_argument", "the default of agent 'unclear' is 5"):

        @agent
        def unclear(run, count: int | None = 5): ...

    with refused("invalid_argument", "(run, arg)"):
        agent(lambda run, a, b: None)
    with refused("invalid_argument", "two agents are named 'describe'"):
        System(log_path, [describe, agent(name="describe")(lambda run: None)])
    with refused("invalid_argument", "@agent"):
        System(log_path, [lambda run: None])

    @agent
    def early(run, later: "Undefined"): ...  # noqa: F821

    with refused("invalid_argument", "'Undefined'"):
        System(log_path, [early])


def test_a_default_stands_in_for_a_missing_argument(open_system):
    noon = datetime(2030, 1, 1, 12, tzinfo=ZoneInfo("Europe/Berlin"))

    @agent
    async def zone(run, at: datetime = noon) -> datetime:
        return at

    assert open_system([zone]).start(zone).result(PATIENCE).tzinfo is noon.tzinfo


def test_a_result_that_does_not_fit_fails_with_no_retry(open_system):
    @agent(retry=Retry(3, delay=0))
    def wrong(run) -> int:
        return f"attempt {run.attempt}"

    handle = open_system([wrong]).start(wrong, id="r")
    with refused("work_failed", "run 'r'", "does not fit", "handle.graph.retry('wrong')"):
        handle.result(PATIENCE)
    assert (handle.state(), handle.graph.work("wrong").attempts) == ("failed", 1)


def test_a_handle_waits_answers_and_streams(open_system):
    handle = open_system([asking]).start(asking)
    wait_for(handle.graph, "attempt_suspended")
    with pytest.raises(TimeoutError, match="has not ended"):
        handle.result(0.01)
    assert (handle.state(), [each.ask for each in handle.questions()]) == ("waiting", ["How much?"])
    with handle.stream() as events:
        first = events.get(PATIENCE)
        handle.send("amount", 21)
        assert [first.value, *(event.value for event in events)] == ["before", "after"]
    assert handle.result(PATIENCE) == 42
    *_, last = resumed = list(handle.stream(after=first.position))
    assert ([each.value for each in resumed], list(handle.stream(last.position))) == (["after"], [])


def test_a_stopped_run_is_cancelled(open_system):
    handle = open_system([asking]).start(asking)
    wait_for(handle.graph, "attempt_suspended")
    handle.graph.schedule_update(stop=[Stop("asking")])
    with refused("work_stopped"):
        handle.result(PATIENCE)
    assert handle.state() == "cancelled"


def test_an_agents_options_hold_when_it_is_named_with_no_host(open_system, log_path):
    @agent(replay="confirm")
    def pay(run, amount: int):
        raise ConnectionError

    with connect(log_path) as client:
        client.start("pay", 5, id="r")
        client.start("pay", "five", id="bad")
    system = open_system([pay])
    system.graph("g").schedule_update(work := [Work("w", "pay", args=5)])
    for graph_id in ("r", "g"):
        (deferred,) = system.graph(graph_id).reconcile_and_wait(PATIENCE).deferred.values()
        assert deferred.reason == "replay_confirm_required"
    assert not system.graph("g").schedule_update(work).created
    with refused("work_failed", "the argument of 'pay'"):
        system.handle("bad").result(PATIENCE)
    verify(system.log)


def test_a_client_starts_and_waits_through_the_leader(open_system, log_path):
    open_system([asking], shared=True)
    with connect(log_path) as client:
        handle = client.start(asking)
        handle.send("amount", 4)
        assert handle.result(PATIENCE) == 8
        assert [event.value for event in handle.stream()] == ["before", "after"]


def test_a_client_reads_a_result_beside_a_host_that_is_not_shared(open_system, log_path):
    own = open_system([asking]).start(asking)
    with connect(log_path) as client:
        threading.Thread(target=own.send, args=("amount", 4)).start()
        assert client.handle(own.id).result(PATIENCE) == 8


def test_a_run_that_waits_for_another_lends_its_slot(open_system):
    @agent
    def outer(run):
        return run.step("inner", lambda: system.start(describe, Ticket("x", set())).result()[0])

    system = open_system([outer, describe], max_concurrency=1)
    assert system.start(outer).result(PATIENCE) == "x"


def test_an_async_host_has_the_same_handles(log_path):
    async def main():
        async with AsyncSystem(log_path, [asking]) as system:
            handle = await system.start(asking, id="r", labels={"a": "b"})
            with pytest.raises(TimeoutError):
                await handle.result(0.01)
            await system.handle("r").send("amount", 5)
            assert [event.value async for event in handle.stream()] == ["before", "after"]
            fork = await handle.fork("amount")
            await (await system.handle(fork.id)).send("amount", 6)
            assert (await handle.result(), await fork.result()) == (10, 12)
            assert [each.id for each in (await system.find({"a": "b"})).items] == [fork.id, "r"]
            assert await handle.graph.output("asking") == 10

    asyncio.run(main())


@pytest.mark.parametrize("kind", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize(
    "serve", ["System(LOG, [job]).serve()", "asyncio.run(AsyncSystem(LOG, [job]).serve())"]
)
def test_serve_recovers_and_gives_runs_their_grace(start_host, log_path, serve, kind):
    with connect(log_path) as client:
        handle = client.start("job")
        host = start_host(f"""
            @agent
            def job(run):
                os.kill(os.getpid(), {int(kind)})
                while signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
                    time.sleep(0.01)
                return "done"
            {serve}
        """)
        assert host.wait() == 0, host.stderr
        assert handle.result(0) == "done"


def test_a_fork_copies_the_history_before_a_step(open_system):
    calls = []

    def effect(run, name):
        calls.append((name, run.idempotency_key))
        if name == "card":
            raise ConnectionError
        return name

    @agent
    def order(run, item: str):
        try:
            run.step("card", effect, run, "card")
        except ConnectionError:
            paid = run.step("wallet", effect, run, "wallet")
        child = run.call("child", Work("c", "describe", args={"order": item, "seen": []}))
        patched = run.patched("new")
        answer = run.wait("ship")
        return paid, child[0], patched, answer, run.step("mail", effect, run, "mail")

    system = open_system([order, describe])
    original = system.start(order, "book", labels={"tenant": "acme"})
    original.send("ship", "by air")
    assert original.result(PATIENCE) == ["wallet", "book", True, "by air", "mail"]
    position = original.graph.summary().position
    with refused("step_not_found", "'nothing'"):
        original.fork("nothing")
    fork = original.fork("ship", id="f")
    wait_for(fork.graph, "attempt_suspended")
    fork.send("ship", "by sea")
    assert fork.result(PATIENCE) == ["wallet", "book", True, "by sea", "mail"]
    assert [name for name, _ in calls] == ["card", "wallet", "mail", "mail"]
    assert calls[2] != calls[3]
    assert original.graph.summary().position == position
    assert original.fork("ship", id="f").result(0)[3] == "by sea"
    with refused("run_conflict"):
        original.fork("mail", id="f")
    assert system.find({"tenant": "acme"}).items[0].id == "f"
    verify(system.log)
