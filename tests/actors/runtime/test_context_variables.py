"""Host code starts from the context variables of the code that opened the system."""

import asyncio
import contextvars
import functools

import pytest
from support import PATIENCE
from support.hosting import drive

from graphfold.actors import AsyncSystem, Finish, System, Work

tenant = contextvars.ContextVar("tenant", default=None)


def take(run):
    seen = tenant.get()
    tenant.set("leaked")
    return seen


async def take_later(run):
    return take(run)


AGENTS = {"plain": take, "async": take_later, "wrapped": lambda run: take_later(run)}
WORK = [Work(f"{name}-{n}", name) for name in AGENTS for n in range(2)]


@pytest.mark.parametrize("is_async", [False, True], ids=["System", "AsyncSystem"])
@pytest.mark.parametrize("supervise", AGENTS.values(), ids=AGENTS)
def test_every_run_and_turn_gets_a_fresh_copy(log_path, is_async, supervise):
    turns = []

    def supervisor(turn):
        turns.append(tenant.get())
        return supervise(turn)

    def host():
        tenant.set("opener")
        with System(log_path, AGENTS, max_concurrency=1, supervisor=supervisor) as system:
            tenant.set("later")
            for graph_id in "fg":
                drive(system.graph(graph_id), *WORK)
            return {system.graph("g").output(work.work_id) for work in WORK}

    async def async_host():
        tenant.set("opener")
        async with AsyncSystem(
            log_path, AGENTS, max_concurrency=1, supervisor=supervisor
        ) as system:
            tenant.set("later")
            for graph in map(system.graph, "fg"):
                await graph.schedule_update(WORK)
                await graph.reconcile_and_wait(PATIENCE)
            return {await graph.output(work.work_id) for work in WORK}

    assert (asyncio.run(async_host()) if is_async else contextvars.Context().run(host)) == {
        "opener"
    }
    assert turns == ["opener", "opener"]


async def finish(turn):
    assert (await turn.graph.view()).graph_id == "g"
    assert (await turn.schedule_update(finish=Finish())).created


class Finisher:
    async def __call__(self, turn):
        await finish(turn)


@pytest.mark.parametrize(
    "supervisor",
    [
        lambda turn: finish(turn),
        functools.wraps(finish)(lambda turn: finish(turn)),
        functools.partial(Finisher()),
    ],
    ids=["lambda", "decorator", "partial of an object"],
)
def test_whatever_is_an_async_agent_is_an_async_supervisor(open_system, supervisor):
    graph = open_system({}, supervisor=supervisor).graph("g")
    assert (drive(graph).supervisor_error, graph.is_closed) == (None, True)
