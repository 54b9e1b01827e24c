"""Users' content: strict JSON that lies beside the frames, bound to its event by a digest."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any, cast

import msgspec

from .errors import GraphError
from .limits import MAX_VALUE_BYTES, MAX_VALUE_DEPTH

# Python refuses to read back an integer with more digits than this.
_INTEGER_BOUND = 10**4299


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def digest_of(payload: bytes | None) -> bytes | None:
    return None if payload is None else digest(payload)


def encode_value(value: object, what: str) -> bytes | None:
    """The stored form of a JSON value. None has none, which keeps empty results cheap."""
    if value is None:
        return None
    try:
        data = msgspec.json.encode(_plain(value, 0, [MAX_VALUE_BYTES]))
        # The limit is on the text, so a string's quotes and escapes are free.
        if len(data) > MAX_VALUE_BYTES and not (
            isinstance(value, str) and len(value.encode()) <= MAX_VALUE_BYTES
        ):
            raise _TooLarge
    except UnicodeEncodeError:
        raise _not_json(what, "it holds a lone surrogate") from None
    except _NotJson as problem:
        raise _not_json(what, str(problem)) from None
    except _TooDeep:
        raise GraphError(
            "value_too_deep",
            f"{what} is nested more than {MAX_VALUE_DEPTH} deep, or holds itself. Flatten it.",
        ) from None
    except _TooLarge:
        raise GraphError(
            "value_too_large",
            f"{what} is over the limit of 16 MiB. Store it elsewhere and pass a reference.",
        ) from None
    return data


def decode_value(payload: bytes | None) -> Any:
    return None if payload is None else msgspec.json.decode(payload)


class _NotJson(Exception):
    pass


class _TooDeep(Exception):
    pass


class _TooLarge(Exception):
    pass


def _not_json(what: str, problem: str) -> GraphError:
    return GraphError(
        "not_json",
        f"{what} is not JSON: {problem}. "
        "Use None, booleans, finite numbers, strings, lists, and dicts with string keys.",
    )


def _plain(value: object, depth: int, room: list[int]) -> object:
    """Refuse what the encoder would silently change, such as NaN, bytes, sets and integer keys.

    `room` counts down bytes that are sure to be needed, so that a huge value is refused early.
    """
    if isinstance(value, str):
        _spend(room, len(value))
        return str.__str__(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        if not -_INTEGER_BOUND < value < _INTEGER_BOUND:
            raise _NotJson("it holds an integer of 4,300 digits or more")
        return int(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise _NotJson(f"it holds {float(value)}")
        return float(value)
    if not isinstance(value, list | tuple | Mapping):
        raise _NotJson(f"it holds a value of type {type(value).__name__}")
    if depth == MAX_VALUE_DEPTH:
        raise _TooDeep
    if isinstance(value, Mapping):
        items = cast("Mapping[object, object]", value).items()
        return {_key(key, room): _plain(item, depth + 1, room) for key, item in items}
    listed = cast("list[object]", value)
    _spend(room, len(listed) + 1)  # Its brackets and commas.
    return [_plain(item, depth + 1, room) for item in listed]


def _spend(room: list[int], size: int) -> None:
    room[0] -= size
    if room[0] < 0:
        raise _TooLarge


def _key(key: object, room: list[int]) -> str:
    if not isinstance(key, str):
        raise _NotJson(f"it holds a key of type {type(key).__name__}")
    _spend(room, len(key) + 4)
    return str.__str__(key)
