"""An `@agent` does on `Run.fake` what it does on a log."""

import asyncio

import pytest
from support import PATIENCE

from graphfold.actors import Cancelled, Run, Suspended, agent, current_run, step


@step
def book() -> str | None:
    return current_run().current_step


@step
async def pay() -> str | None:
    return current_run().current_step


@agent
def trip(run: Run) -> list[str | None]:
    return [book(), book()]


@agent
async def checkout(run: Run) -> list[str | None]:
    return [await pay(), await pay()]


@agent
def collect(run: Run, seen: frozenset[int] = frozenset()) -> int:
    if (number := run.receive()) != "end":
        run.again(None if number == "reset" else seen | {number})
    return len(seen)


def test_a_decorated_step_is_a_step_and_can_be_cancelled():
    assert trip(Run.fake()) == ["book#1", "book#2"]
    assert asyncio.run(checkout(Run.fake())) == ["pay#1", "pay#2"]
    with pytest.raises(Cancelled, match="book#2"):
        trip(Run.fake(cancel_at="book#2"))
    with pytest.raises(Cancelled, match="pay#2"):
        asyncio.run(checkout(Run.fake(cancel_at="pay#2")))
    assert current_run() is None


def test_again_takes_what_start_takes(open_system):
    with pytest.raises(Suspended) as raised:
        collect(Run.fake(messages=[1]))
    assert raised.value.args == ({1},)
    handle = open_system([collect]).start(collect)
    for message in (1, 2, "reset", 3, "end"):
        handle.post(message)
    assert handle.result(PATIENCE) == 1
