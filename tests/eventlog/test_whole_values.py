"""A value comes back equal in all that a user could notice, or is refused when it is stored."""

import inspect
import pickle
import sys
from dataclasses import dataclass, make_dataclass
from datetime import date, datetime, time
from typing import Any
from uuid import UUID

import numpy
import pydantic
import pytest
from pydantic import BaseModel, Field
from support import refused
from value_samples import (
    BERLIN,
    MORNING,
    SECOND_HALF_PAST_TWO,
    Access,
    Account,
    Approve,
    Box,
    Doubled,
    Entry,
    Escalate,
    Login,
    LongPatch,
    Meeting,
    No,
    Odd,
    Page,
    Patch,
    Planet,
    Price,
    Reject,
    Review,
    Seasonal,
    Slot,
    Span,
    Stamped,
    Swapped,
    Ticket,
    Upload,
    Yes,
    seen,
    visited,
    with_cache,
)

from graphfold.eventlog.payloads import (
    convert_value,
    decode_value,
    encode_value,
    json_schema,
    without_notes,
)

WITH_OR_WITHOUT_A_TYPE = [
    *[(member, type(member)) for member in [*Planet, *Odd, Access.READ | Access.WRITE]],
    (MORNING, datetime),
    (SECOND_HALF_PAST_TWO, datetime),
    (datetime(2027, 3, 28, 2, 30, tzinfo=BERLIN), datetime),  # The clocks skip it.
    (datetime(2027, 10, 31, 2, 30, fold=1), datetime),
    (time(9, tzinfo=BERLIN), time),
    ({"at": MORNING}, Entry),
    ((MORNING, "09:00:00[Europe/Berlin]"), tuple[datetime, str]),
    (Span(MORNING), Span),
    (Slot(MORNING), Slot),
    (Review([Reject("late")], Review([Approve("fine")])), Review),
    ([Approve("a"), Escalate("b")], list[Approve | Escalate]),
    (Doubled(2.0), Doubled),
    (Box(Approve("a")), Box[Approve]),
    (Patch(name="Teapot"), Patch),
    (Patch(name="Teapot", phone=None), Patch),
    ({"a": [Patch(), No(why="late")]}, dict[str, list[Patch | Yes | No]]),
    (Ticket(patches=[Patch(name="a")], owner="Ann", colour="red"), Ticket),
    (with_cache(), Ticket),
    (Swapped(old="1", older="2"), Swapped),
    (Price(cents=5), Price),
    (Box(Price(cents=5)), Box[Price]),
    (Meeting(at=SECOND_HALF_PAST_TWO, link="https://example.org/"), Meeting),
    (Page(items=[MORNING]), Page[datetime]),
    (Page[Yes | No](items=[No(why="late")]), Page[Yes | No]),
    (pydantic.RootModel[list[datetime]]([MORNING]), pydantic.RootModel[list[datetime]]),
    (pydantic.RootModel[list[Patch]]([Patch()]), pydantic.RootModel[list[Patch]]),
]
WITH_A_TYPE = [
    (b"\x00\xff", bytes),
    ({3, 1, 2}, set[int]),
    (frozenset({Planet.MARS}), frozenset[Planet]),
    ({1: "a", -2: "b"}, dict[int, str]),
    ({UUID(int=1): MORNING}, dict[UUID, datetime]),
    ({Planet.MARS: 1}, dict[Planet, int]),
    (Reject("late"), Approve | Reject),
    (Upload(data=b"\xff", tags={"a", "b"}, sizes={1: 0.5}), Upload),
    (pydantic.HttpUrl("https://example.org/"), pydantic.HttpUrl),
]


def named(value):
    return type(value).__name__


@pytest.mark.parametrize(("value", "kind"), WITH_OR_WITHOUT_A_TYPE + WITH_A_TYPE, ids=named)
def test_a_value_with_a_type_comes_back_whole(value, kind):
    assert seen(decode_value(encode_value(value, "it", kind), kind)) == seen(value)


@pytest.mark.parametrize(("value", "kind"), WITH_OR_WITHOUT_A_TYPE, ids=named)
def test_a_value_stored_without_a_type_is_converted_whole(value, kind):
    plain = decode_value(encode_value(value, "it"))
    assert "$graphfold" not in repr(plain)
    assert seen(convert_value(plain, kind)) == seen(value)
    # Inputs reach another process this way.
    assert seen(convert_value(pickle.loads(pickle.dumps(plain)), kind)) == seen(value)


def test_a_plain_read_has_every_field_and_no_notes():
    payload = encode_value([Patch(name="Teapot")], "it")
    assert decode_value(payload) == [{"name": "Teapot", "phone": None}]
    assert without_notes(payload) == b'[{"name":"Teapot","phone":null}]'
    assert encode_value(decode_value(payload), "it") == without_notes(payload)


def test_the_stored_forms():
    assert encode_value(Approve("a"), "it") == b'{"reason":"a"}'
    assert encode_value({"b", "c", "a"}, "it", set[str]) == b'["a","b","c"]'
    assert encode_value(MORNING, "it") == b'"2027-03-27T09:00:00+01:00[Europe/Berlin]"'
    assert encode_value(Patch(name="a"), "it") == (
        b'{"name":"a","phone":null,"$graphfold":{"name":"Patch","unset":["phone"]}}'
    )
    assert encode_value(Price(cents=5), "it") == (
        b'{"cents":500,"$graphfold":{"name":"Price","exact":true}}'
    )


def test_a_zone_whose_rules_have_changed_keeps_the_instant():
    back = decode_value(b'"2027-03-27T09:00:00+03:00[Europe/Berlin]"', datetime)
    assert (back.hour, back.tzinfo) == (7, BERLIN)


@pytest.mark.parametrize("zone", ["Nowhere/Land", "../../etc/passwd", "Europe", "a]["])
def test_an_unknown_zone_does_not_fit(zone):
    with refused("wrong_type", "the answer"):
        convert_value(f"2027-03-27T09:00:00+01:00[{zone}]", datetime, "the answer")


def test_notes_cannot_be_forged_to_pass_by_validation():
    with refused("not_json", "reserved key"):
        encode_value({"cents": -1, "$graphfold": {"name": "Price", "exact": True}}, "it")


def test_an_exact_record_is_validated_when_read_as_another_class():
    class Small(BaseModel):
        cents: int = Field(le=100)

    payload = encode_value(Price(cents=5), "it")
    assert decode_value(payload, dict[str, int]) == {"cents": 500}
    with refused("wrong_type", "cents"):
        decode_value(payload, Small)


def test_limits_hold_beside_a_zone():
    with refused("wrong_type", "['seats']"):
        convert_value({"startsAt": "2027-03-27T09:00:00[Europe/Berlin]", "seats": 0}, Slot)


def test_data_that_fits_two_dataclasses_is_not_guessed_at():
    with refused("wrong_type", "Approve and Reject", "Literal"):
        convert_value({"reason": "late"}, Approve | Reject)
    assert len(json_schema(Approve | Reject)["anyOf"]) == 2


@pytest.mark.parametrize(
    ("given", "kind", "value"),
    [
        (3, float, 3.0),
        (numpy.float64(0.5), float, 0.5),
        ("2026-01-02", date, date(2026, 1, 2)),
        ((1, 2), list[int], [1, 2]),
        ([1, 1], set[int], {1}),
        ({"1": 2}, dict[int, float], {1: 2.0}),
        ({"cents": 5}, Price, Price(cents=5)),
        ({"amount": 2, "other": 1}, Doubled, Doubled(2.0)),
        ({"held": Price(cents=5)}, Box[Price], Box(Price(cents=5))),
        ({"startsAt": MORNING}, Slot, Slot(MORNING)),
        (Doubled(2), Doubled, Doubled(2.0)),
        ((1, date(2026, 1, 2)), Any, [1, "2026-01-02"]),
    ],
    ids=named,
)
def test_plain_data_is_converted_once(given, kind, value):
    assert seen(decode_value(encode_value(given, "it", kind), kind)) == seen(value)


def test_a_fresh_default_of_converted_data_is_the_same_in_each_replay():
    payload = encode_value([{"text": "a"}], "it", list[Stamped])
    assert decode_value(payload, list[Stamped]) == decode_value(payload, list[Stamped])


CHANGED = [
    (Account(token="secret"), Account, ["['token']", "exclude=True"]),
    (visited(), Account, ["['_visits']", "Make it a field"]),
    (Account(anything={"on": date(2026, 1, 2)}), Account, ["['anything']['on']", "date"]),
    (Login(password="secret"), Login, ["['password']", "serializer"]),
    (Ticket(patches=[LongPatch(address="a")]), Ticket, ["['patches'][0]", "LongPatch", "union"]),
    (Box[Reject](Escalate("b")), Box[Reject], ["['held']", "Escalate"]),
    (Box(Account(token="secret")), Box[Account], ["['token']"]),
    ([datetime(2027, 1, 1, tzinfo=Seasonal())], list[datetime], ["[0]", "ZoneInfo"]),
]


@pytest.mark.parametrize(("value", "kind", "words"), CHANGED, ids=named)
@pytest.mark.parametrize("is_typed", [True, False])
def test_what_cannot_be_kept_is_refused_with_its_field(value, kind, words, is_typed):
    with refused("value_changed", "the result", *words):
        encode_value(value, "the result", kind if is_typed else None)


@pytest.mark.parametrize(
    ("value", "kind", "reason"),
    [
        (Escalate("a"), Reject, "value_changed"),
        (Approve("a"), Reject, "value_changed"),
        ({"held": Escalate("a")}, Box[Reject], "value_changed"),
        ({1: "a"}, dict, "value_changed"),
        ({1: "a", "1": "b"}, dict[int, str], "value_changed"),
        ({"a": {1}}, dict[str, Any], "value_changed"),
        (b"a", str, "value_changed"),
        (date(2026, 1, 2), date | str, "value_changed"),
        ("50", int, "wrong_type"),
        (None, Patch, "wrong_type"),
        (Approve(5), Approve, "wrong_type"),
        (Yes.model_construct(why=5), None, "wrong_type"),
        ([float("nan")], list[float], "not_json"),
        (Account(anything=pydantic.SecretStr("s")), Account, "not_json"),
        (b"x" * (13 << 20), bytes, "value_too_large"),
    ],
    ids=named,
)
def test_a_value_that_its_type_would_not_give_back_is_refused(value, kind, reason):
    with refused(reason, "the result"):
        encode_value(value, "the result", kind)


def test_a_dataclass_that_cannot_be_read_as_its_class_is_still_plain_data():
    assert decode_value(encode_value(Approve(None), "it")) == {"reason": None}
    unresolved = make_dataclass("Unresolved", [("part", "Missing")])
    assert decode_value(encode_value(unresolved(1), "it")) == {"part": 1}


@dataclass
class Both:
    rest: "Both | Either | None"


@dataclass
class Either:
    rest: "Both | Either | None"


def test_a_deep_tree_of_unions_is_read_in_linear_time():
    tree = None
    for level in range(60):
        tree = (Both, Either)[level % 2](tree)
    assert decode_value(encode_value(tree, "it", Both | Either), Both | Either) == tree


def test_a_tree_too_deep_for_the_stack_is_refused():
    tree = None
    for _ in range(127):
        tree = Both(tree)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 600)  # The frames per level differ by Python.
    try:
        with refused("value_too_deep", "the result"):
            encode_value(tree, "the result", Both)
    finally:
        sys.setrecursionlimit(limit)
