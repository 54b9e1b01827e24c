"""`@step`: a step in a run, and the plain function elsewhere."""

import asyncio
import inspect
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date

import pytest
from support import PATIENCE, refused
from support.hosting import drive, events_of
from support.world import World

from graphfold.actors import Retry, Run, current_run, step


@dataclass
class Quote:
    until: date


class Order:
    def __init__(self, number):
        self.number = number


class Shop:
    def __init__(self, name):
        self.name, self.calls, self.lock = name, 0, threading.Lock()

    @step
    def price(self, item) -> str:
        self.calls += 1
        return f"{self.name} {getattr(item, 'number', item)}"


def resumed(graph):
    graph.send("w", "go")
    assert drive(graph).status == "reconciled"
    return graph.output("w")


def test_calls_are_named_by_counting_and_converted_by_their_annotation(run_agent):
    world = World("flaky")

    @step(retry=Retry(2, delay=0))
    def quote(name, *, day=1) -> "Quote":
        return world(name) and {"until": f"2030-01-0{day}"}

    @step(name="renamed")
    def other():
        return current_run().current_step

    def agent(run):
        quotes = [quote("flaky"), quote(name="steady", day=2), other()]
        run.wait("go")
        return repr(quotes)

    graph, _ = run_agent(agent)
    assert resumed(graph) == repr([Quote(date(2030, 1, 1)), Quote(date(2030, 1, 2)), "renamed#1"])
    assert list(graph.work("w").steps) == ["quote#1", "quote#2", "renamed#1"]
    assert world.calls == {"flaky": 2, "steady": 1}


def test_outside_a_run_it_is_the_plain_function():
    @step(retry=Retry(3))
    async def fetch(url: str) -> Quote:
        """Fetches."""
        return url

    assert (asyncio.run(fetch("a")), Shop("s").price(1)) == ("a", "s 1")
    assert (inspect.iscoroutinefunction(fetch), fetch.__doc__) == (True, "Fetches.")


@pytest.mark.parametrize("own_executor", [False, True])
def test_tasks_that_arrive_in_another_order_keep_their_results(run_agent, own_executor):
    world = World()

    @step
    async def fetch(url):
        return world(url)

    async def agent(run):
        async def branch(url, delay):
            await asyncio.sleep(delay)
            return await fetch(url)

        delays = [0, 0.02, 0.04][:: 1 if run.attempt == 1 else -1]
        pages = [await fetch("own"), *await asyncio.gather(*map(branch, "aab", delays))]
        await run.aio.wait("go")
        return pages

    graph, _ = run_agent(agent, own_executor)
    assert (resumed(graph), world.calls) == (["own", "a", "a", "b"], {"own": 1, "a": 2, "b": 1})
    assert next(iter(graph.work("w").steps)) == "fetch#1"


SHARED = ThreadPoolExecutor(4)


def on_a_shared_pool(jobs):
    return [each.result() for each in [SHARED.submit(job) for job in jobs]]


def on_bare_threads(jobs):
    ends = {}
    threads = [threading.Thread(target=lambda j=job: ends.update({j: j()})) for job in jobs]
    return [*map(threading.Thread.start, threads), *map(threading.Thread.join, threads)] and [
        ends[job] for job in jobs
    ]


@pytest.mark.parametrize("run_all", [on_a_shared_pool, on_bare_threads])
def test_threads_with_no_context_make_steps_and_keep_their_results(run_agent, run_all):
    north, south = Shop("north"), Shop("south")
    calls = [(north, Order(1)), (north, Order(2)), (south, Order(2)), (south, b"tea")]

    def agent(run):
        def job(place, shop, item):
            delay = 0.02 * (place if run.attempt == 1 else 3 - place)
            return lambda: time.sleep(delay) or shop.price(item)

        prices = run_all([job(place, *call) for place, call in enumerate(calls)])
        run.wait("go")
        return prices

    graph, _ = run_agent(agent)
    assert resumed(graph) == ["north 1", "north 2", "south 2", "south b'tea'"]
    assert (north.calls, south.calls) == (2, 2)
    # The run started that pool's threads, which now work for others.
    assert SHARED.submit(north.price, 3).result(PATIENCE) == "north 3"


def test_functions_of_one_name_are_told_apart_in_other_tasks(run_agent):
    class Left:
        @staticmethod
        @step
        async def ask(prompt):
            return "left"

    class Right:
        @staticmethod
        @step
        async def ask(prompt):
            return "right"

    async def agent(run):
        order = 1 if run.attempt == 1 else -1
        replies = await asyncio.gather(*(each.ask("hi") for each in (Left, Right)[::order]))
        await run.aio.wait("go")
        return replies[::order]

    assert resumed(run_agent(agent)[0]) == ["left", "right"]


def test_each_outer_call_counts_its_own_inner_ones_also_on_its_threads(run_agent):
    @step
    def outer():
        return [Shop("s").price(1), SHARED.submit(Shop("s").price, 2).result()]

    graph, _ = run_agent(lambda run: [outer(), outer()])
    names = [name[:16] for name in graph.work("w").steps]
    assert (names[0], names[2:4]) == ("outer#1/price#1", ["outer#1", "outer#2/price#1"])
    assert names[1].startswith("outer#1/price#")


def test_arguments_are_stored_only_with_log_args(run_agent):
    @step(log_args=True)
    def shown(shop, quote, amount=1):
        pass

    @step
    def hidden(secret):
        pass

    def agent(run):
        shown(Shop("SECRET"), Quote(date(2030, 1, 1)), amount=2)
        SHARED.submit(hidden, "SECRET").result()
        run.wait("go")

    graph, _ = run_agent(agent)
    resumed(graph)
    args = {"shop": "<Shop>", "quote": {"until": "2030-01-01"}, "amount": 2}
    assert [each.value for each in events_of(graph, "noted")] == [{"step": "shown#1", "args": args}]
    assert "SECRET" not in repr(events_of(graph))


def test_a_plain_step_is_refused_on_the_loop_with_what_to_do(run_agent):
    async def agent(run):
        assert await asyncio.to_thread(Shop("s").price, 1) == "s 1"
        Shop("s").price(1)

    assert "asyncio.to_thread(price, ...)" in run_agent(agent)[0].work("w").error.message


def test_a_call_that_does_not_fit_the_signature_is_no_step(run_agent):
    graph, _ = run_agent(lambda run: Shop("s").price())
    assert (graph.work("w").error.type, events_of(graph, "step_ended")) == ("TypeError", [])


def test_what_cannot_be_a_step_is_refused_at_decoration():
    def unstorable() -> threading.Thread: ...

    def generator():
        yield

    with refused("invalid_argument", "unstorable", "Thread"):
        step(unstorable)
    for function in (generator, "name"):
        with refused("invalid_argument", "a function that returns"):
            step(function)
    with refused("invalid_argument", "may wait"):
        step(replay="confirm", may_wait=True)(print)
    with refused("invalid_argument", "timeout"):
        step(timeout=-1)(print)


def test_a_step_may_wait_in_a_fake_run():
    run = Run.fake(answers={"ask/ok": 4})
    assert run.step("ask", run.wait, "ok", may_wait=True) == 4


class Row:
    def __init__(self, number):
        self.customer_id, self.calls = number, 0

    @step
    def balance(self) -> int:
        self.calls += 1
        return self.customer_id * 100


@dataclass(frozen=True, slots=True)
class Account:
    number: int

    @step
    def balance(self) -> int:
        return self.number * 100


@pytest.mark.parametrize("kind", [Row, Account])
def test_objects_that_differ_only_in_a_number_keep_their_own_results(run_agent, kind):
    def agent(run):
        with ThreadPoolExecutor(1) as pool:
            order = (1, 2) if run.attempt == 1 else (2, 1)
            balances = {n: pool.submit(kind(n).balance).result() for n in order}
        run.wait("go")
        return [balances[1], balances[2]]

    graph, _ = run_agent(agent)
    assert resumed(graph) == [100, 200]


class Private:
    def __init__(self, number):
        self._number, self.calls = number, 0

    @step
    def read(self):
        self.calls += 1
        return self._number


def closing_over(number, seen):
    return step(lambda: seen.append(number) or number)


@pytest.mark.parametrize("make", [lambda number, _: Private(number).read, closing_over])
def test_calls_that_no_name_can_tell_apart_are_refused_unless_they_are_equal(run_agent, make):
    def agent(run):
        seen = []
        first = make(1, seen)
        with ThreadPoolExecutor(1) as pool:
            for call in (first, first, make(1, seen), make(2, seen)):
                pool.submit(call).result()

    graph, _ = run_agent(agent)
    assert "name them with run.step" in graph.work("w").error.message
    assert [each.value["result"] for each in events_of(graph, "step_ended")] == [1, 1, 1]
