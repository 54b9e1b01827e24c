"""Identity order, and the parts of the stable hash that JSON vectors cannot hold."""

import hashlib
from datetime import UTC, datetime, timedelta, timezone

import msgspec
import pytest
from support import refused

from graphfold.eventlog import canonical_json, compare_identity, identity_key, stable_hash


def test_ids_are_ordered_by_utf16_code_units():
    ordered = ["", "Z", "a", "ab", "z", "é", "\U0001f600", "\uff5e"]
    assert sorted(ordered, key=identity_key) == ordered != sorted(ordered)
    for i, left in enumerate(ordered):
        for j, right in enumerate(ordered):
            assert compare_identity(left, right) == (i > j) - (i < j)


def test_the_hash_is_the_sha256_of_compact_utf8_json():
    digest = hashlib.sha256('{"a":[1,"é",null,true]}'.encode()).hexdigest()
    assert stable_hash({"a": (1.0, "é", None, True)}) == f"sha256:{digest}"


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ([1.0, -0.0, 1e16, 1e21, 1e-6, 1e-7], "[1,0,10000000000000000,1e+21,0.000001,1e-7]"),
        ([float("nan"), float("inf")], "[null,null]"),
        ([2**53, 2**53 + 1], '[9007199254740992,"9007199254740993"]'),
        (-(2**64), '"-18446744073709551616"'),
        ({"a": msgspec.UNSET, "b": [msgspec.UNSET]}, '{"a":"[undefined]","b":["[undefined]"]}'),
        ([print, lambda: 0], '["[function]","[function]"]'),
        (datetime(2024, 2, 29, 1, 2, 3, tzinfo=UTC), '"2024-02-29T01:02:03.000Z"'),
        (
            datetime(2024, 1, 1, 0, 0, 0, 123999, timezone(timedelta(hours=2))),
            '"2023-12-31T22:00:00.123Z"',
        ),
        ({"enum": ["b", "A", "1", "a", "_"]}, '{"enum":["_","1","a","A","b"]}'),
        ({"x": {"required": ["b", "a"]}}, '{"x":{"required":["a","b"]}}'),
        ({"enum": [["b", "a"]], "other": ["b", "a"]}, '{"enum":[["b","a"]],"other":["b","a"]}'),
        ({"required": "ba"}, '{"required":"ba"}'),
    ],
)
def test_canonical_json(value, text):
    assert canonical_json(value) == text


def test_array_index_keys_lead_and_the_rest_are_in_identity_order():
    keys = ["2", "10", "4294967294", "-1", "01", "4294967295", "B", "a", "\U0001f600", "\uff5e"]
    text = canonical_json(dict.fromkeys(reversed(keys), 0))
    assert text == "{" + ",".join(f'"{key}":0' for key in keys) + "}"


@pytest.mark.parametrize("value", [object(), {1, 2}, b"bytes", "\ud800"])
def test_what_json_cannot_hold_is_refused(value):
    with refused("not_json"):
        stable_hash([value])
