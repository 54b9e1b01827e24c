"""Typed values are stored as JSON, and come back as the type that the reader names."""

import enum
import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from time import process_time
from typing import Annotated, Any
from uuid import UUID

import attrs
import msgspec
import numpy
import pydantic
import pytest
from support import refused

from graphfold.eventlog import GraphError
from graphfold.eventlog.payloads import (
    check_type,
    convert_value,
    decode_value,
    encode_value,
    json_schema,
)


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


@dataclass
class Unresolved:
    part: "Missing"  # noqa: F821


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


@pytest.mark.parametrize(
    "kind", [complex, list[complex], complex | None, Unresolved, 5, "Order", [int]]
)
def test_a_type_that_cannot_be_read_is_a_bad_argument(kind):
    with refused("invalid_argument", "the answer"):
        decode_value(b"{}", kind, "the answer")
    with refused("invalid_argument", "step 'a'"):
        check_type(kind, "step 'a'")
    assert json_schema(kind) is None


def test_a_type_may_be_unhashable():
    kind = Annotated[list[int], {"unit": "cents"}]
    check_type(kind, "it")
    assert decode_value(encode_value([1], "it", kind), kind) == [1]


def test_equal_unions_in_another_order_are_not_mixed_up():
    assert decode_value(b'"12"', Decimal | Path) == Decimal(12)
    assert decode_value(b'"12"', Path | Decimal) == Path("12")


@pytest.mark.parametrize(
    ("payload", "kind", "value"),
    [
        (b'{"on":"2026-01-02","kind":"odd","extra":null}', Model, Model(on=DAY, kind="odd")),
        (b'{"href":"https://example.org/"}', Model | Link, Link(href="https://example.org/")),
        (b'{"price":2,"model":{"on":"2026-01-02"}}', Order, Order(Decimal(2), Model(on=DAY))),
        (b'"2026-01-02T01:00:00+01:00"', datetime, datetime(2026, 1, 2, tzinfo=UTC)),
        (b'{"1":"aGk="}', dict[int, bytes], {1: b"hi"}),
    ],
)
def test_a_payload_without_notes_is_read(payload, kind, value):
    assert decode_value(payload, kind) == value


@pytest.mark.parametrize(
    ("kind", "schema"),
    [
        (None, None),
        (bool, {"type": "boolean"}),
        (Path, {"type": "string"}),
        (numpy.int64, {"type": "integer"}),
        (Annotated[int, msgspec.Meta(ge=1)], {"type": "integer", "minimum": 1}),
    ],
)
def test_the_schema_of_a_scalar(kind, schema):
    assert json_schema(kind) == schema


def test_the_schema_of_a_record_has_its_fields():
    assert json_schema(Link)["required"] == ["href"]
    assert json_schema(Point)["$defs"]["Point"]["required"] == ["x", "file"]
    order = json_schema(Order)
    assert (list(order["properties"]), list(order["$defs"])) == (["price", "model"], ["Model"])
    order.clear()
    assert json_schema(Order)["required"] == ["price"]


def test_a_list_of_huge_integers_is_refused_before_it_is_encoded():
    began = process_time()
    with refused("value_too_large"):
        encode_value([10**4000] * 100_000, "it")
    assert process_time() - began < 1


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ({"k" * 10**6: {1}}, None),
        ("k" * 10**6, Colour),
        ({"k" * 10**6: "x"}, dict[str, Model]),
        ({"k" * 10**6: "x"}, dict[str, Order | Point]),
    ],
    ids=["plain", "msgspec", "pydantic", "union"],
)
def test_a_giant_key_or_value_is_cut_short_in_an_error(value, kind):
    with pytest.raises(GraphError) as caught:
        encode_value(value, "it", kind)
    assert len(str(caught.value)) < 1000


def test_pydantic_is_not_imported_for_other_types():
    code = """if True:
        import dataclasses, sys, graphfold.actors
        from graphfold.eventlog.payloads import encode_value, json_schema
        Point = dataclasses.make_dataclass("Point", [("x", int)])
        print(encode_value(Point(1), "it", Point), bool(json_schema(Point)))
        print("pydantic" in sys.modules)
    """
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == ["b'{\"x\":1}'", "True", "False"]
