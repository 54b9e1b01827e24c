"""Things that agent code naturally does, and that must simply work."""

import asyncio
import threading

import pytest
from support import PATIENCE, refused

from graphfold.actors import Agent, AsyncSystem, Fatal, Finish, Retry, Work


def test_an_async_agents_output_is_stored_as_it_was_when_returned(open_system):
    history = []

    async def append(run):
        history.append(run.work_id)
        return history

    graph = open_system({"append": append}).graph("g")
    graph.schedule_update([Work(f"w{n}", "append") for n in range(20)])
    graph.reconcile_and_wait(PATIENCE)
    assert sorted(len(graph.output(f"w{n}")) for n in range(20)) == list(range(1, 21))


def test_an_input_is_the_same_object_each_time(open_system):
    def extend(run):
        run.inputs["a"].append(3)
        return run.inputs["a"]

    graph = open_system({"list": lambda run: [1, 2], "extend": extend}).graph("g")
    graph.schedule_update([Work("a", "list"), Work("b", "extend", after=["a"])])
    graph.reconcile_and_wait(PATIENCE)
    assert (graph.output("a"), graph.output("b")) == ([1, 2], [1, 2, 3])


def test_fatal_inside_a_task_group_refuses_the_retry(open_system):
    async def refuse():
        raise Fatal("no such account")

    async def agent(run):
        async with asyncio.TaskGroup() as group:
            group.create_task(refuse())

    graph = open_system({"agent": agent}).graph("g")
    graph.schedule_update([Work("a", "agent", retry=Retry(3, delay=0))])
    assert graph.reconcile_and_wait(PATIENCE).failures == {"a": "Fatal: no such account"}
    assert graph.work("a").attempts == 1


def test_an_agent_that_waits_for_many_graphs_lends_one_slot(log_path):
    running, most = 0, 0

    async def leaf(run):
        nonlocal running, most
        running += 1
        most = max(most, running)
        await system.graph(run.graph_id).view()
        running -= 1

    async def parent(run):
        graphs = [system.graph(f"sub{n}") for n in range(6)]
        for graph in graphs:
            await graph.schedule_update([Work("leaf", "leaf")])
        results = await asyncio.gather(*(graph.reconcile_and_wait() for graph in graphs))
        return [result.status for result in results]

    async def main():
        async with system:
            graph = system.graph("top")
            await graph.schedule_update([Work("parent", "parent")])
            await graph.reconcile_and_wait(PATIENCE)
            with pytest.raises(TypeError, match="await"):
                bool(graph.is_closed)
            return await graph.output("parent")

    system = AsyncSystem(log_path, {"leaf": leaf, "parent": parent}, max_concurrency=1)
    assert asyncio.run(main()) == ["reconciled"] * 6
    assert most == 1


def test_an_async_agent_is_told_not_to_block_the_loop_by_waiting(open_system):
    async def parent(run):
        graph = system.graph("sub")
        with refused("reentrant_wait", "to_thread"):
            graph.reconcile_and_wait()
        return (await asyncio.to_thread(graph.reconcile_and_wait)).status

    system = open_system({"parent": parent})
    graph = system.graph("top")
    graph.schedule_update([Work("a", "parent")])
    graph.reconcile_and_wait(PATIENCE)
    assert graph.output("a") == "reconciled"


def test_work_that_could_not_be_rendered_can_be_retried(open_system):
    mended = threading.Event()

    def renderer(instruction, handoffs):
        if not mended.is_set():
            raise KeyError("template")
        return instruction

    graph = open_system({"echo": lambda run: run.prompt}, renderer=renderer).graph("g")
    graph.schedule_update([Work("a", "echo", "hello")])
    assert list(graph.reconcile_and_wait(PATIENCE).failures) == ["a"]
    with refused("no_output", "KeyError"):
        graph.output("a")
    mended.set()
    graph.retry("a")
    assert graph.reconcile_and_wait(PATIENCE).status == "reconciled"
    assert graph.output("a") == "hello"


def test_a_replacement_that_closes_a_cycle_through_stored_work_is_refused(open_system):
    graph = open_system({"noop": lambda run: None}).graph("g")
    chain = [Work(f"w{n}", "noop", after=[f"w{n - 1}"] if n else []) for n in range(5)]
    graph.schedule_update([*chain, Work("items", "noop", each="w0", after=["w4"])])
    for last in ("w4", "items"):
        with refused("cycle", "'w2'"):
            graph.schedule_update([Work("again", "noop", replaces="w1", after=[last])])
    assert graph.schedule_update([Work("again", "noop", replaces="w3", after=["w2"])]).created


def test_an_agent_limit_of_one_holds_while_the_agent_waits_for_another_graph(open_system):
    inside = threading.Lock()

    def exclusive(run):
        assert inside.acquire(blocking=False)
        graph = system.graph(f"sub-{run.work_id}")
        graph.schedule_update([Work("leaf", "leaf")])
        graph.reconcile_and_wait(PATIENCE)
        inside.release()

    agents = {"exclusive": Agent(exclusive, max_concurrency=1), "leaf": lambda run: None}
    system = open_system(agents)
    graph = system.graph("top")
    graph.schedule_update([Work(f"w{n}", "exclusive") for n in range(10)])
    assert graph.reconcile_and_wait(PATIENCE).status == "reconciled"


def test_many_supervisors_may_wait_for_supervised_graphs(open_system):
    all_in_a_turn = threading.Barrier(32)

    def supervisor(turn):
        if turn.graph.id.startswith("top"):
            all_in_a_turn.wait(PATIENCE)
            system.graph(f"sub-{turn.graph.id}").reconcile_and_wait(PATIENCE)
        turn.schedule_update(finish=Finish())

    system = open_system({}, supervisor=supervisor)
    graphs = [system.graph(f"top{n}") for n in range(32)]
    for graph in graphs:
        graph.wake()
    for graph in graphs:
        graph.reconcile_and_wait(PATIENCE)
    assert len(system.graph_ids(closed=True)) == 64
