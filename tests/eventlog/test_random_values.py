"""Seeded random values of random types come back whole."""

import random
from dataclasses import make_dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Literal
from uuid import UUID

import attrs
import msgspec
import pydantic
import pytest
from value_samples import BERLIN, MORNING, SECOND_HALF_PAST_TWO, Odd, Planet, Price, Swapped, seen

from graphfold.eventlog.payloads import (
    convert_value,
    decode_value,
    encode_value,
)

SCALARS = [
    (int, [0, -7, 2**70]),
    (float, [0.1, -0.0, 1e300]),
    (str, ["", "é", "2026-01-02", "09:00:00[UTC]", '"$graphfold":']),
    (bool, [True, False]),
    (Literal["a", "b"], ["a", "b"]),
    (Decimal, [Decimal("1.10"), Decimal("1E+3")]),
    (UUID, [UUID(int=5)]),
    (Path, [Path("a/b")]),
    (date, [date(2026, 1, 2)]),
    (timedelta, [timedelta(days=-400, microseconds=1)]),
    (
        datetime,
        [MORNING, SECOND_HALF_PAST_TWO, datetime(2026, 1, 2), datetime(2026, 1, 2, tzinfo=UTC)],
    ),
    (time, [time(9, tzinfo=BERLIN), time(9, tzinfo=timezone(timedelta(hours=-3)))]),
    (Planet, list(Planet)),
    (Odd, list(Odd)),
    (Price, [Price(cents=5)]),
    (Swapped, [Swapped(old="1", older="2")]),
]
SCALARS_THAT_NEED_A_TYPE = [
    (bytes, [b"", b"text", b"\xff"]),
    (set[int], [set(), {1, 2}]),
    (dict[int, str], [{1: "a"}]),
]


def random_type(chance, scalars, depth):
    """A type, and a function that makes its values."""
    shape = chance.choice(["list", "dict", "tuple", "optional", "union", "record", "record"])
    if depth == 0 or chance.random() < 0.15:
        kind, values = chance.choice(scalars)
        return kind, lambda: chance.choice(values)
    kind, make = random_type(chance, scalars, depth - 1)
    other, make_other = random_type(chance, scalars, depth - 1)
    if shape == "list":
        return list[kind], lambda: [make() for _ in range(chance.randrange(3))]
    if shape == "dict":
        return dict[str, kind], lambda: {key: make() for key in "ab"[: chance.randrange(3)]}
    if shape == "tuple":
        return tuple[kind, other], lambda: (make(), make_other())
    if shape == "optional":
        return kind | None, lambda: chance.choice([make(), None])
    # The classes of a union have the same fields, which is the hard case.
    classes = [random_class(chance, kind, other) for _ in range(2 if shape == "union" else 1)]

    def make_record():
        given = {"a": make()} | chance.choice([{}, {"b": make_other()}, {"b": None}])
        built = chance.choice(classes)
        return getattr(built, "model_construct", built)(**given)

    if shape == "record":
        return classes[0], make_record
    outer = make_dataclass("Either", [("one", classes[0] | classes[1])])
    return outer, lambda: outer(make_record())


def random_class(chance, kind, other):
    name, library = f"Record{chance.getrandbits(32)}", chance.randrange(4)
    fields = [("a", kind), ("b", other | None, None)]
    if library == 0:
        return make_dataclass(name, fields)
    if library == 1:
        return msgspec.defstruct(name, fields)
    if library == 2:
        made = {"a": attrs.field(type=kind), "b": attrs.field(type=other | None, default=None)}
        made = attrs.make_class(name, made)
        made.__annotations__ = {"a": kind, "b": other | None}
        return made
    config = pydantic.ConfigDict(arbitrary_types_allowed=True)
    return pydantic.create_model(name, __config__=config, a=(kind, ...), b=(other | None, None))


@pytest.mark.parametrize("is_typed", [True, False])
def test_random_values_of_random_types_come_back_whole(is_typed):
    scalars = SCALARS + SCALARS_THAT_NEED_A_TYPE * is_typed
    for seed in range(400):
        kind, make = random_type(random.Random(seed), scalars, 3)
        for value in (make(), make(), make()):
            what = f"seed {seed}"
            payload = encode_value(value, what, kind if is_typed else None)
            assert seen(decode_value(payload, kind, what)) == seen(value), what
            assert seen(convert_value(decode_value(payload), kind, what)) == seen(value), what
