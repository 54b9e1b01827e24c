"""Identity order and the stable hash, both defined as JavaScript would compute them."""

import hashlib
import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import cast

import msgspec
import rfc8785

from .errors import GraphError
from .limits import MAX_SAFE_INTEGER

_ARRAY_INDEX = re.compile(r"0|[1-9][0-9]{0,9}")
_UNORDERED_KEYS = ("required", "enum")
_ROOT_COLLATION = "\t\n\v\f\r _-,;:!?.'\"()[]{}@*/\\&#%`^+<=>|~$0123456789"


def identity_key(identity: str) -> bytes:
    """The sort key of `compare_identity`."""
    return identity.encode("utf-16-be", "surrogatepass")


def compare_identity(left: str, right: str) -> int:
    """-1, 0 or 1, by UTF-16 code units: never by locale or code point."""
    left_key, right_key = identity_key(left), identity_key(right)
    return (left_key > right_key) - (left_key < right_key)


def stable_hash(value: object) -> str:
    """`sha256:` and the hex digest of the value's canonical JSON."""
    return "sha256:" + hashlib.sha256(canonical_json(value).encode()).hexdigest()


def canonical_json(value: object) -> str:
    if isinstance(value, str):
        return _string(value)
    if value is None or isinstance(value, bool):
        return msgspec.json.encode(value).decode()
    if isinstance(value, int):
        return f"{value:d}" if abs(value) <= MAX_SAFE_INTEGER + 1 else f'"{value:d}"'
    if isinstance(value, float):
        return rfc8785.dumps(value).decode() if math.isfinite(value) else "null"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(canonical_json, cast("list[object]", value))) + "]"
    if isinstance(value, Mapping):
        return _object(cast("Mapping[object, object]", value))
    if isinstance(value, datetime):
        moment = value.astimezone(UTC) if value.tzinfo else value
        return f'"{moment.replace(tzinfo=None).isoformat(timespec="milliseconds")}Z"'
    if value is msgspec.UNSET:
        return '"[undefined]"'
    if callable(value):
        return '"[function]"'
    raise GraphError(
        "not_json", f"a value of type {type(value).__name__} has no stable hash. Pass JSON data."
    )


def _string(text: str) -> str:
    try:
        return msgspec.json.encode(str.__str__(text)).decode()
    except UnicodeEncodeError:
        raise GraphError(
            "not_json", "a string with a lone surrogate has no stable hash. Pass valid Unicode."
        ) from None


def _object(mapping: Mapping[object, object]) -> str:
    members = {str(key): value for key, value in mapping.items()}
    ordered = sorted(members, key=_key_order)
    return "{" + ",".join(f"{_string(k)}:{_member(k, members[k])}" for k in ordered) + "}"


def _member(key: str, value: object) -> str:
    if key in _UNORDERED_KEYS and isinstance(value, list | tuple):
        items = map(canonical_json, cast("list[object]", value))
        return "[" + ",".join(sorted(items, key=_collation_key)) + "]"
    return canonical_json(value)


def _key_order(key: str) -> tuple[int, bytes]:
    is_index = _ARRAY_INDEX.fullmatch(key) and int(key) < 2**32 - 1
    return (int(key), b"") if is_index else (2**32, identity_key(key))


def _collation_key(text: str) -> tuple[list[int], list[bool]]:
    """Unicode root collation for ASCII: letters first, and case only as a tie-break."""
    ranks = [
        _ROOT_COLLATION.index(char) if char in _ROOT_COLLATION else ord(char)
        for char in text.lower()
    ]
    return ranks, [char.isupper() for char in text]
