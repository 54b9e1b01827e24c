"""Users' objects come back as they were, and a step's changes can be made again."""

import copy
import enum
import json
import random
import threading
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import httpx
import pydantic
import pytest

from graphfold.integrations.objects import Changes, Unstorable, dump, load


class Colour(enum.Enum):
    RED = 1


class Point(NamedTuple):
    x: int


@dataclass(frozen=True, slots=True)
class Frozen:
    value: object


class Model(pydantic.BaseModel, extra="allow"):
    count: int = 0
    _seen: list = pydantic.PrivateAttr(default_factory=list)


class Cart:
    def __init__(self):
        self._items = []

    def __eq__(self, other):
        return vars(self) == vars(other)


class Attempt:
    pass


VALUES = [
    *(
        None,
        True,
        1.5,
        float("inf"),
        "text",
        b"\xff",
        (1, [2]),
        {1: {2}},
        {"at": 1},
        Counter("aab"),
    ),
    *(Colour.RED, Point(1), Frozen(Frozen(1)), Model(count=1, other=2), SimpleNamespace(a=Cart())),
    *(datetime(2030, 1, 1, tzinfo=ZoneInfo("Europe/Oslo")), date(2030, 1, 1), timedelta(1)),
    *(Decimal("1.10"), UUID(int=1), Path("a/b"), deque([1])),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_with_its_class(value):
    back = load(json.loads(json.dumps(dump(value), allow_nan=False)))
    assert (back, type(back), getattr(back, "tzinfo", 0)) == (
        value,
        type(value),
        getattr(value, "tzinfo", 0),
    )


def test_a_live_object_or_a_cycle_is_refused():
    cycle = []
    cycle.append(cycle)
    for value in threading.Lock(), Frozen(print), cycle:
        with pytest.raises(Unstorable):
            dump(value)


@dataclass
class State:
    table: dict = field(default_factory=lambda: defaultdict(list))
    rows: list = field(default_factory=list)
    tags: set = field(default_factory=set)
    model: Model = field(default_factory=Model)
    cart: Cart = field(default_factory=Cart)
    value: object = None


def change(state, choose):
    value, key = copy.deepcopy(choose(VALUES)), choose([1, "a", (2, 3), Colour.RED])
    choose(
        [
            lambda: state.table[key].append(value),
            lambda: state.table.pop(key, None),
            lambda: state.rows.insert(choose([0, 9]), [value]),
            lambda: state.rows and choose(state.rows).append(value),
            lambda: state.rows and state.rows.pop(0),
            lambda: state.rows.reverse(),
            lambda: state.tags.symmetric_difference_update({key}),
            lambda: setattr(state.model, choose(["count", "other"]), choose([1, 2])),
            lambda: state.model._seen.append(value),
            lambda: state.cart._items.append(value),
            lambda: setattr(state, "value", choose([value, *state.rows])),
        ]
    )()


@pytest.mark.parametrize("seed", range(30))
def test_random_changes_are_made_again(seed):
    choose, first, second, attempt = random.Random(seed).choice, State(), State(), Attempt()
    made, remade = Changes(first, attempt), Changes(second, attempt)
    made.begin_step()
    for _ in range(20):
        for _ in range(choose([1, 2, 3])):
            change(first, choose)
        remade.apply(json.loads(json.dumps(made.take())))
        assert second == first


def test_a_librarys_client_and_a_cached_connection_are_left_alone():
    with httpx.Client() as client:
        state = SimpleNamespace(client=client, cart=Cart())
        changes = Changes(state, Attempt())
        changes.begin_step()
        client.headers["authorization"] = "secret"
        state.cart._connection = threading.Lock()
        assert changes.take() == []
