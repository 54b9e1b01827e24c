"""An attempt that does not retrace its history stops before any effect, and has ways out."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE, refused, wait_for
from support.hosting import drive, events_of, reasons

from graphfold.actors import Stop, Work
from graphfold.projections import verify


class Host:
    """Its agent is whatever `deploy` was last given."""

    def __init__(self, open_system):
        self.effects = []
        self._open = open_system

    def deploy(self, agent, **others):
        self.system = self._open({"a": agent, **others})
        self.graph = self.system.graph("g")

    def start(self, agent, *more, **others):
        self.deploy(agent, **others)
        assert reasons(drive(self.graph, Work("w", "a"), *more))["w"] == "answer_required"

    def steps(self, *names):
        def agent(run):
            for name in names:
                run.wait(name) if name == "go" else run.step(name, self.effects.append, name)
            return "done"

        return agent

    def change(self):
        assert reasons(drive(self.graph))["w"] == "path_changed"
        verify(self.system.log)
        facts = events_of(self.graph, "path_changed")[-1].value
        return facts["change"], facts["wanted"], facts["recorded"]


@pytest.fixture
def host(open_system):
    return Host(open_system)


@pytest.fixture
def changed(host):
    host.start(host.steps("a", "b", "go"))
    host.deploy(host.steps("a", "new", "b", "go", "c"))
    host.graph.send("w", "go")
    assert (host.change(), host.effects) == (("new_step", "new", "b"), ["a", "b"])
    return host


def test_a_rollback_goes_on_by_itself_at_recovery(changed):
    assert changed.system.graph_ids(waiting="path_changed") == ["g"]
    with refused("no_output", "path_changed", "confirm_replay"):
        changed.graph.output("w")
    changed.deploy(changed.steps("a", "b", "go"))
    assert changed.system.recover() == ["g"]
    wait_for(changed.graph, "completed")
    assert changed.effects == ["a", "b"]


def test_a_person_can_accept_the_new_path(changed):
    changed.graph.confirm_replay("w", by="ops")
    assert drive(changed.graph).status == "reconciled"
    assert changed.effects == ["a", "b", "new", "c"]


def test_a_redo_starts_over(changed):
    changed.graph.redo("w", from_step="b")
    assert reasons(drive(changed.graph)) == {"w": "answer_required"}
    assert changed.effects == ["a", "b", "new", "b"]


def test_it_can_be_stopped(changed):
    changed.graph.schedule_update(stop=[Stop("w")])
    assert drive(changed.graph).stops == {"w": "stopped"}


def test_the_guard_holds_again_after_a_path_was_accepted(host):
    def version(*names):
        return lambda run: [host.steps(*names)(run), run.wait("last")]

    host.start(version("a", "go"))
    host.deploy(version("new", "a", "go"))
    host.graph.send("w", "go")
    host.change()
    host.graph.confirm_replay("w")
    drive(host.graph)
    host.deploy(version("new", "a", "newer", "go"))
    host.graph.send("w", "last")
    assert (host.change()[:2], host.effects) == (("new_step", "newer"), ["a", "new"])


@pytest.mark.parametrize("replay", ["safe", "confirm"])
def test_a_failed_step_does_not_run_again_before_the_last_recorded_one(host, replay):
    def ship():
        host.effects.append("ship")
        raise ConnectionError

    host.deploy(lambda run: [run.step("pay", str, replay=replay), run.step("ship", ship)])
    assert drive(host.graph, Work("w", "a")).status == "failed"
    host.deploy(lambda run: run.step("ship", ship))
    host.graph.retry("w")
    assert (host.change(), host.effects) == (("new_step", "ship", "pay"), ["ship"])


@pytest.mark.parametrize("names", [["pay"], ["pay", "bill"]])
@pytest.mark.parametrize("kind", ["semaphore", "pool"])
def test_a_failed_step_may_get_the_only_slot_first_at_its_retry(host, kind, names):
    def ship():
        host.effects.append("ship")
        if host.effects.count("ship") == 1:
            raise ConnectionError

    def branches():
        both = [[(name, host.effects.append, name) for name in names], [("ship", ship)]]
        return both[::-1] if host.effects else both

    async def with_a_semaphore(run):
        slot = asyncio.Semaphore(1)

        async def take(steps):
            async with slot:
                return [await run.aio.step(*step) for step in steps]

        await asyncio.gather(*map(take, branches()))

    def with_a_pool(run):
        with ThreadPoolExecutor(1) as pool:
            list(pool.map(lambda steps: [run.step(*step) for step in steps], branches()))

    host.deploy(with_a_pool if kind == "pool" else with_a_semaphore)
    assert drive(host.graph, Work("w", "a")).status == "failed"
    host.graph.retry("w")
    assert drive(host.graph).status == "reconciled"
    assert host.effects == [*names, "ship", "ship"]


def test_returning_early_is_a_changed_path(host):
    host.start(host.steps("a", "go"))
    for agent in (host.steps("a"), lambda run: None):
        host.deploy(agent)
        host.graph.send("w", "go")
        assert host.change() == ("returned", None, "go")


def test_an_answer_is_not_applied_to_another_question(host):
    def version(ask):
        return lambda run: run.wait("go", ask) and run.step("pay", host.effects.append, ask)

    host.start(version({"pay": 40, "to": "A"}))
    host.deploy(version({"pay": 4000, "to": "A"}))
    host.graph.send("w", "go", True)
    assert (host.change(), host.effects) == (("other_question", None, "go"), [])
    assert events_of(host.graph, "path_changed")[0].value["ask"] == {"pay": 4000, "to": "A"}
    host.deploy(version({"to": "A", "pay": 40}))
    assert drive(host.graph).status == "reconciled"


def test_a_question_may_be_reworded_once_its_answer_was_acted_on(host):
    def version(ask):
        return lambda run: [run.wait("first", ask), run.step("act", str), run.wait("go")]

    host.start(version("old"))
    host.graph.send("w", "first")
    drive(host.graph)
    host.deploy(version("new"))
    host.graph.send("w", "go")
    assert drive(host.graph).status == "reconciled"


def test_a_timeout_that_was_removed_is_a_changed_path(host):
    def version(timeout):
        async def agent(run):
            try:
                await asyncio.wait_for(run.aio.step("slow", asyncio.sleep, PATIENCE), timeout)
            except TimeoutError:
                await run.aio.wait("go")

        return agent

    host.start(version(0.01))
    host.deploy(version(None))
    host.graph.send("w", "go")
    assert host.change() == ("not_given_up", None, "slow")


def test_a_changed_path_starts_no_each_work(host):
    host.start(host.steps("go"), Work("items", "item", each="w"), item=host.effects.append)
    host.deploy(lambda run: [run.emit(1, key="k"), run.step("new", str)], item=host.effects.append)
    host.graph.send("w", "go")
    assert (host.change()[0], host.effects) == ("new_step", [])


@pytest.mark.parametrize("form", ["tasks", "threads"])
def test_a_new_step_is_held_back_until_a_slow_branch_has_retraced(host, form):
    order = []

    async def in_tasks(run):
        async def slow():
            await asyncio.sleep(0.7 * (run.attempt > 1))
            order.append("slow")
            await run.aio.wait("other")

        async def quick():
            await run.aio.wait("go")
            await run.aio.step("new", order.append, "new")

        await asyncio.gather(quick(), slow())

    def in_threads(run):
        def slow():
            time.sleep(0.7 * (run.attempt > 1))
            order.append("slow")
            run.wait("other")

        with ThreadPoolExecutor(2) as pool:
            pool.submit(lambda: [run.wait("go"), run.step("new", order.append, "new")])
            pool.submit(slow)

    host.start(in_tasks if form == "tasks" else in_threads)
    host.graph.send("w", "go")
    assert reasons(drive(host.graph)) == {"w": "answer_required"}
    assert order == ["slow", "slow", "new"]


def test_a_task_that_never_rests_holds_up_neither_a_wait_nor_the_guard(host):
    def version(*names):
        async def agent(run):
            async def heartbeat():
                while True:
                    await asyncio.sleep(0.01)

            task = asyncio.create_task(heartbeat())
            try:
                for name in names:
                    await run.aio.step(name, str)
                await run.aio.wait("go")
            finally:
                task.cancel()

        return agent

    host.start(version())
    host.deploy(version("new"))
    host.graph.send("w", "go")
    assert host.change() == ("new_step", "new", "go")


def test_threads_that_a_step_starts_without_its_context_are_no_changed_path(host):
    def agent(run):
        def outer():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(run.step, "inner", host.effects.append, "inner").result()
            if run.attempt == 1:
                run.cancelled.wait(PATIENCE)

        run.step("outer", outer)

    host.deploy(agent)
    host.graph.schedule_update([Work("w", "a")])
    wait_for(host.graph, "step_ended")
    host.deploy(agent)
    assert (drive(host.graph).status, host.effects) == ("reconciled", ["inner"])
