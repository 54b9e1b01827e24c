"""The same agents behave the same on the local executor, on a host's own and on Ray."""

import asyncio
import sys

from cluster.board import eventually, is_alive
from support import PATIENCE, refused, wait_for

from graphfold.actors import Agent, Fatal, Retry, RetryAfter, Stop, Work, command
from graphfold.actors.executors.local import LocalExecutor
from graphfold.actors.run.agents import check_agents
from graphfold.actors.runtime.loop import Loop


def settle(graph):
    return graph.reconcile_and_wait(PATIENCE)


def values(graph, kind, work_id):
    last, found = graph.view().position, []
    with graph.subscribe() as events:
        for event in events:
            if (event.kind, event.work_id) == (kind, work_id):
                found.append(event.value)
            if event.position == last:
                break
    return found


def waits_to_be_stopped(board):
    def agent(run):
        board.mark("began")
        if run.attempt == 1 and run.cancelled.wait(PATIENCE):
            board.mark("saw the stop")
        return [run.run_id, run.attempt]

    return agent


def test_every_kind_of_function_gets_all_of_its_run(start):
    def describe(run):
        return {
            "ids": [run.graph_id, run.work_id, run.run_id, run.attempt],
            "asked": [run.instruction, run.args],
            "inputs": list(run.inputs.items()),
            "failures": {name: [e.type, e.message] for name, e in run.failures.items()},
            "item": [run.key, run.item],
            "prompt": run.prompt,
        }

    async def describe_later(run):
        await asyncio.sleep(0)
        return describe(run)

    agents = {
        "echo": lambda run: run.args,
        "broken": lambda run: {}["gone"],
        "plain": describe,
        "async": describe_later,
        "wrapped": lambda run: describe_later(run),
    }
    kinds, after = ["plain", "async", "wrapped"], ["z", "bad", "a"]
    graph = start(
        agents,
        Work("z", agent="echo", args={"tide": [1, 2.5, None, "潮"]}),
        Work("a", agent="echo"),
        Work("bad", agent="broken"),
        *(
            Work(name, agent=name, instruction="sum up", args=[7], after=after, join="all_settled")
            for name in kinds
        ),
    )
    assert settle(graph).status == "reconciled"
    for name in kinds:
        seen = graph.output(name)
        prompt = seen.pop("prompt")
        assert prompt.startswith("sum up\n\n") and "潮" in prompt
        assert seen == {
            "ids": ["g", name, graph.work(name).run_id, 1],
            "asked": ["sum up", [7]],
            "inputs": [["z", {"tide": [1, 2.5, None, "潮"]}], ["a", None]],
            "failures": {"bad": ["KeyError", "'gone'"]},
            "item": [None, None],
        }


def test_items_start_while_their_source_still_runs(start, board):
    def crawl(run):
        run.emit({"n": 1}, key="one")
        board.wait("read one")
        run.emit({"n": 2}, key="two")
        run.emit({"n": 3}, key="one")

    def read(run):
        board.mark(f"read {run.key}")
        return run.item["n"] * 10

    graph = start(
        {"crawl": crawl, "read": read, "join": lambda run: list(run.inputs["read"].items())},
        Work("crawl", agent="crawl"),
        Work("read", agent="read", each="crawl"),
        Work("join", agent="join", after=["read"]),
    )
    assert settle(graph).status == "reconciled"
    assert graph.output("join") == [["one", 10], ["two", 20]]


def test_a_long_stream_arrives_whole_and_in_order(start):
    count = 3000

    def plain(run):
        for number in range(count):
            run.emit(number, partial=True)
        run.emit("whole")
        run.note({"cost": 1})

    async def awaiting(run):
        for number in range(count):
            await run.emit(number, partial=True)
        await run.emit("whole")
        await run.note({"cost": 1})

    agents = {"plain": plain, "async": awaiting}
    graph = start(agents, *(Work(name, agent=name) for name in agents))
    assert settle(graph).status == "reconciled"
    for name in agents:
        assert values(graph, "partial", name) == list(range(count))
        assert values(graph, "emitted", name) == ["whole"]
        assert graph.work(name).notes == [{"cost": 1}]


def test_large_values_pass_both_ways(start):
    graph = start(
        {"grow": lambda run: run.args * 2, "measure": lambda run: len(run.inputs["big"])},
        Work("big", agent="grow", args="é" * 1_000_000),
        Work("size", agent="measure", after=["big"]),
    )
    settle(graph)
    assert graph.output("big") == "é" * 2_000_000
    assert graph.output("size") == 2_000_000


def test_errors_are_logged_and_steer_retries(start):
    def flaky(run):
        if run.attempt < 3:
            raise ValueError(f"attempt {run.attempt}")
        return run.run_id

    def busy(run):
        if run.attempt == 1:
            raise RetryAfter(0.01)

    def hopeless(run):
        raise Fatal("no such account")

    def grouped(run):
        raise ExceptionGroup("as from a TaskGroup", [Fatal("no such account")])

    def bad_emit(run):
        try:
            run.emit(float("nan"))
        except Exception as error:
            return error.reason

    agents = {
        "flaky": flaky,
        "busy": busy,
        "hopeless": hopeless,
        "grouped": grouped,
        "exits": lambda run: sys.exit(3),
        "not_json": lambda run: {1, 2},
        "bad_emit": bad_emit,
    }
    # Only RetryAfter's own delay lets "busy" end in time.
    delays = {name: 3600 if name == "busy" else 0 for name in agents}
    graph = start(
        agents,
        *(
            Work(name, agent=name, retry=Retry(3, delay=delay, max_delay=3600))
            for name, delay in delays.items()
        ),
    )
    failures = settle(graph).failures
    assert {name: graph.work(name).attempts for name in agents} == {
        "flaky": 3,
        "busy": 2,
        "hopeless": 1,
        "grouped": 1,
        "exits": 3,
        "not_json": 1,
        "bad_emit": 1,
    }
    assert set(failures) == {"hopeless", "grouped", "exits", "not_json"}
    assert failures["hopeless"] == "Fatal: no such account"
    assert "in hopeless" in failures["hopeless"].traceback
    assert failures["exits"] == "SystemExit: 3"
    assert "the output of 'not_json' is not JSON" in failures["not_json"]
    assert graph.output("flaky") == graph.work("flaky").run_id
    assert graph.output("bad_emit") == "not_json"


def test_an_exception_group_names_its_causes_and_keeps_the_longest_delay(start):
    def grouped(run):
        raise ExceptionGroup("calls", [RetryAfter(0.01), KeyError("k"), RetryAfter(0.02)])

    graph = start({"g": grouped}, Work("a", "g", retry=Retry(2, delay=3600, max_delay=3600)))
    error = settle(graph).failures["a"]
    assert error.type == "ExceptionGroup"
    assert "RetryAfter: try again in 0.01 s; KeyError: 'k'" in error.message
    assert [event["delay"] for event in values(graph, "attempt_rearmed", "a")] == [0.02]


def test_a_stop_reaches_plain_and_async_agents(start, board):
    async def sleeper(run):
        board.mark("began")
        try:
            await asyncio.sleep(PATIENCE)
        except asyncio.CancelledError:
            board.mark("saw the stop")
            raise

    agents = {"plain": waits_to_be_stopped(board), "async": sleeper}
    graph = start(agents, *(Work(name, agent=name) for name in agents))
    board.wait("began", 2)
    graph.schedule_update(stop=[Stop(name, "not needed") for name in agents])
    settle(graph)
    assert board.count("saw the stop") == 2
    assert [graph.work(name).state for name in agents] == ["stopped", "stopped"]


def test_a_timeout_fails_the_attempt(start):
    graph = start(
        {"slow": lambda run: run.cancelled.wait(PATIENCE)},
        Work("a", agent="slow", timeout=0.3, retry=Retry(2, delay=0)),
    )
    assert settle(graph).failures == {"a": "TimeoutError: the attempt took over 0.3 s"}
    assert graph.work("a").attempts == 2


def test_a_pause_interrupts_and_a_wake_runs_again_under_the_same_id(start, board):
    graph = start({"waits": waits_to_be_stopped(board)}, Work("a", agent="waits"))
    board.wait("began")
    graph.stop()
    assert settle(graph).status == "cancelled"
    assert board.count("saw the stop") == 1
    graph.wake()
    assert settle(graph).status == "reconciled"
    assert graph.output("a") == [graph.work("a").run_id, 2]


def test_a_close_interrupts_and_confirm_waits_for_a_person(start, board):
    agents, work = {"waits": waits_to_be_stopped(board)}, Work("a", agent="waits", replay="confirm")
    start(agents, work)
    board.wait("began")
    graph = start(agents, work)
    assert settle(graph).deferred["a"].reason == "replay_confirm_required"
    assert board.count("began") == 1
    graph.confirm_replay("a")
    assert settle(graph).status == "reconciled"
    assert graph.output("a") == [graph.work("a").run_id, 2]


def test_a_command_gets_the_prompt_and_dies_with_a_stop(start, board):
    hang = 'echo $$ >> "$0"; exec sleep 600'
    graph = start(
        {
            "head": command(["head", "-n1"]),
            "hang": command(["sh", "-c", hang, board.folder / "up"]),
        },
        Work("a", agent="head", instruction="first line"),
        Work("b", agent="hang"),
    )
    program = board.wait("up")
    wait_for(graph, "completed", "a")
    assert graph.output("a") == "first line\n"
    graph.schedule_update(stop=[Stop("b", "not needed")])
    settle(graph)
    eventually(lambda: not is_alive(program), "the program to die")


def test_names_and_limits_of_agents_apply(start, board):
    def alone(run):
        board.mark("in")
        others = board.count("in") - board.count("out") - 1
        run.cancelled.wait(0.05)
        board.mark("out")
        return others

    names = list("abcd")
    graph = start(
        {"alone": Agent(alone, max_concurrency=1)}, *(Work(name, agent="alone") for name in names)
    )
    settle(graph)
    assert [graph.output(name) for name in names] == [0, 0, 0, 0]
    with refused("unknown_agent", "nobody"):
        graph.schedule_update(add_work=[Work("e", agent="nobody")])


def test_an_attempt_that_is_dispatched_twice_runs_once(kind, executor_for, open_system, board):
    def agent(run):
        board.mark("began")
        board.wait("dispatched twice")

    agents = check_agents({"agent": agent})
    executor = LocalExecutor(agents, Loop()) if kind == "local" else executor_for(agents)
    dispatch = executor.run_claimed_intent

    def twice(activation):
        dispatch(activation)
        dispatch(activation)
        board.mark("dispatched twice")

    executor.run_claimed_intent = twice
    graph = open_system(executor=executor).graph("g")
    graph.schedule_update(add_work=[Work("a", agent="agent")])
    assert settle(graph).status == "reconciled"
    assert board.count("began") == 1
