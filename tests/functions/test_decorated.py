"""`@agent` and `@step` on the callables and annotations that applications have."""

from __future__ import annotations

import time
from dataclasses import dataclass
from functools import partial, wraps
from typing import TYPE_CHECKING, NoReturn

import pydantic
from support import PATIENCE, refused

from graphfold.actors import agent, step

if TYPE_CHECKING:
    from graphfold.actors import Run


@dataclass
class Row:
    n: int


def with_session(function):
    @wraps(function)
    def call(*args):
        return function("session", *args)

    return call


def test_steps_under_and_over_other_decorators(open_system):
    @dataclass
    class Local:
        n: int

    class Shop:
        @dataclass
        class Item:
            n: int

        @step
        @staticmethod
        def list(n: int) -> Item:
            return Shop.Item(n)

        @step
        @classmethod
        def make(cls, n: int) -> list[Local]:
            return [Local(n)]

        def __call__(self, n: int) -> Row:
            return Row(n)

    @step
    @with_session
    def load(session: str, n: int) -> Row:
        return Row(n)

    @step
    @with_session
    async def fetch(session: str, n: int) -> Row:
        return Row(n)

    @step
    def fail() -> NoReturn:
        raise OSError

    @agent
    def plain(run: Run, first: Local) -> list[int]:
        called = step(name="called")(partial(Shop(), 5))
        assert step(time.time)() > 0
        return [each.n for each in (first, Shop().list(2), *Shop.make(3), load(4), called())]

    @agent
    async def awaiting(run: Run) -> Row:
        return await fetch(6)

    def bound(n: int, run: Run) -> Row:
        return Row(n)

    seven = agent(name="seven")(partial(bound, 7))
    system = open_system([plain, awaiting, seven])
    assert system.start(plain, Local(1)).result(PATIENCE) == [1, 2, 3, 4, 5]
    assert system.start(awaiting).result(PATIENCE) == Row(6)
    assert system.start(seven).result(PATIENCE) == Row(7)


def test_a_bare_base_model_is_refused_before_the_call():
    def extract() -> pydantic.BaseModel: ...

    with refused("invalid_argument", "own class"):
        step(extract)
