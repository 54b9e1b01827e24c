"""Typed values are stored as JSON, and come back as the type that the reader names."""

import enum
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

import attrs
import msgspec
import numpy
import pydantic
import pytest
from support import refused

from graphfold.eventlog.payloads import convert_value, decode_value, encode_value


class Colour(enum.Enum):
    RED = "red"


class Model(pydantic.BaseModel):
    on: date
    kind: str = pydantic.Field("plain", serialization_alias="Kind")
    extra: Any = None


class Link(pydantic.BaseModel):
    target: pydantic.HttpUrl = pydantic.Field(alias="href")


@dataclass
class Order:
    price: Decimal
    model: Model | None = None


@attrs.define
class Point:
    x: int
    file: Path


class Tagged(msgspec.Struct, tag="t", rename="camel"):
    first_name: str
    unset: int | msgspec.UnsetType = msgspec.UNSET


class Row(msgspec.Struct, array_like=True):
    a: int
    colour: Colour


DAY = date(2026, 1, 2)
MODEL = {"on": "2026-01-02", "kind": "odd", "extra": None}


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (Colour.RED, "red"),
        (DAY, "2026-01-02"),
        (datetime(2026, 1, 2, 3, 4, 5, 6, UTC), "2026-01-02T03:04:05.000006+00:00"),
        (time(3, 4), "03:04:00"),
        (timedelta(seconds=90), "PT90S"),
        (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (Decimal("1.10"), "1.10"),
        (Path("a/b"), "a/b"),
        (numpy.int64(3), 3),
        (numpy.float32(0.5), 0.5),
        (numpy.bool_(True), True),
        (Point(1, Path("f")), {"x": 1, "file": "f"}),
        (Tagged("Ann"), {"type": "t", "firstName": "Ann"}),
        (Row(1, Colour.RED), [1, "red"]),
        (Model(on=DAY, kind="odd"), MODEL),
        (Link(href="https://example.org/"), {"target": "https://example.org/"}),
        (Order(Decimal(2), Model(on=DAY, kind="odd")), {"price": "2", "model": MODEL}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_typed_value_is_plain_json_and_comes_back_as_its_type(value, stored):
    payload = encode_value(value, "it")
    assert decode_value(payload) == stored
    back = decode_value(payload, type(value))
    assert (back, type(back)) == (value, type(value))
    assert convert_value({"k": [stored]}, dict[str, list[type(value)]]) == {"k": [value]}


def test_a_union_of_models_and_an_optional_are_read():
    values = [Model(on=DAY), Link(href="https://example.org/")]
    assert decode_value(encode_value(values, "it"), list[Model | Link]) == values
    assert decode_value(None, Order | None) is None


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ({"a": [1, float("nan")]}, "nan at ['a'][1]"),
        (Order({1}), "type set at ['price']"),
        ([Point(b"", Path())], "type bytes at [0]['x']"),
        (Tagged({1: 2}), "a key of type int at ['firstName']"),
        (Model(on=DAY, extra=[float("inf")]), "inf at ['extra'][0]"),
        (Model(on=DAY, extra={1: 2}), "a key of type int at ['extra']"),
        (Model(on=DAY, extra={1}), "type set at ['extra']"),
        (Model(on=DAY, extra=pydantic.SecretStr("s")), "pydantic.types.SecretStr at ['extra']"),
        (Model(on=DAY, extra=object()), "that pydantic refuses"),
        ({"a": numpy.zeros(2)}, "type numpy.ndarray at ['a']"),
        (numpy.float32("nan"), "nan"),
        (numpy.datetime64(1, "ns"), "type numpy.datetime64"),
        (Order, "type type"),
    ],
)
def test_what_would_come_back_changed_is_refused_with_its_place(value, problem):
    with refused("not_json", "the result", problem):
        encode_value(value, "the result")


def test_a_typed_value_that_holds_itself_is_refused():
    order = Order(Decimal(1))
    order.model = order
    with refused("value_too_deep"):
        encode_value(order, "it")


@pytest.mark.parametrize(
    ("value", "kind"),
    [("50", int), (None, Order), ({"on": 1.5}, Model), (3, Path), (1.5, numpy.int64)],
)
def test_a_value_that_does_not_fit_names_itself_and_the_type(value, kind):
    with refused("wrong_type", "the answer", kind.__name__):
        decode_value(encode_value(value, "it"), kind, "the answer")


@pytest.mark.parametrize("kind", [complex, Order | Point, 5])
def test_a_type_that_cannot_be_read_is_a_bad_argument(kind):
    with refused("invalid_argument", "the answer"):
        decode_value(b"{}", kind, "the answer")
