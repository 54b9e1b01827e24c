"""A `@step` of another task keeps its name, whatever state its arguments are in."""

import asyncio

from support import PATIENCE
from support.hosting import drive

from graphfold.actors import agent, step


class Bank:
    def __init__(self, url):
        self.url, self.token, self.paid = url, "", []

    @step
    async def pay(self, amount):
        self.token = "fresh"
        self.paid.append(amount)
        return self.url


def test_a_field_that_a_method_sets_is_no_part_of_the_name(open_system):
    banks = Bank("a"), Bank("b")

    @agent
    async def shop(run):
        late = run.aio.step("late", asyncio.sleep, 0.1)
        return await asyncio.gather(*(bank.pay(40) for bank in banks), run.aio.receive(), late)

    handle = open_system([shop]).start(shop)
    drive(handle.graph)
    handle.post("m")
    assert handle.result(PATIENCE) == ["a", "b", "m", None]
    assert [bank.paid for bank in banks] == [[40], [40]]


def test_the_run_is_no_part_of_the_name(open_system):
    calls = []

    @step
    async def fetch(run, n):
        calls.append(n)
        return n

    @agent
    async def both(run):
        return await run.aio.step("sum", sum, await asyncio.gather(fetch(run, 1), fetch(run, 2)))

    handle = open_system([both]).start(both)
    assert handle.result(PATIENCE) == 3
    assert handle.fork("sum").result(PATIENCE) == 3
    assert sorted(calls) == [1, 2]
