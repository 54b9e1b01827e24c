"""pydantic-ai's own suite for durable engines, with every cell `supported`."""

import collections
import itertools

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun
from support import PATIENCE

from graphfold.actors import AsyncSystem, Work
from graphfold.integrations.pydantic_ai import GraphfoldDurability


class Engine:
    """Each attempt gets a new system on the same log, and ends in a wait, so the work goes on."""

    name = "graphfold"

    def __init__(self, path):
        self.path = path
        self.ids = map(str, itertools.count())
        self.jobs = {}
        self.waits = collections.Counter()

    def durability(self):
        return GraphfoldDurability()

    async def run(self, agent, prompt):
        work_id = next(self.ids)
        self.jobs[work_id] = agent, prompt
        return await self._run_agent(work_id)

    async def recover(self, run, *, after=None):
        if after is not None:
            self.waits[run.id] -= 1  # So that it ends, as it must for a redo.
            await self._run_agent(run.id)
            async with AsyncSystem(self.path, {}) as system:
                await system.graph(run.id).redo(run.id, from_step=run.units[after])
            self.waits[run.id] = 0
        return await self._run_agent(run.id)

    async def _run_agent(self, work_id):
        agent, prompt = self.jobs[work_id]

        async def call(run):
            try:
                return (await agent.run(prompt)).output
            except Exception as error:
                return error

        return EngineRun(work_id, *await self._attempt(work_id, call))

    async def _attempt(self, work_id, function):
        results = []
        self.waits[work_id] += 1

        async def agent(run):
            results.append(await function(run))
            for number in range(self.waits[work_id]):
                await run.aio.wait(f"next-{number}")

        async with AsyncSystem(self.path, {"agent": agent}) as system:
            graph = system.graph(work_id)
            await graph.schedule_update([Work(work_id, "agent")])
            await graph.reconcile_and_wait(PATIENCE)
            if not results:
                (question,) = await graph.questions()
                await graph.send(work_id, question.name)
            await graph.reconcile_and_wait(PATIENCE)
            (result,) = results
            return result, list((await graph.work(work_id)).steps)


class TestGraphfold(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, log_path, monkeypatch):
        monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")
        return Engine(log_path)

    def test_the_test_of_concurrent_units_is_not_skipped(self):
        assert not GraphfoldDurability.engine_spec.steps_identified_by_start_order
