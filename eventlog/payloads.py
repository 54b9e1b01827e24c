"""Users' content: strict JSON that lies beside the frames, bound to its event by a digest.

Typed values are stored as JSON too, without their class. The reader names the type to get back.
pydantic and numpy are never imported here: whoever holds one of their values has imported them.
"""

import dataclasses
import datetime
import enum
import hashlib
import math
import sys
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import lru_cache
from pathlib import PurePath
from typing import Any, cast, get_args
from uuid import UUID

import msgspec

from .errors import GraphError
from .limits import MAX_VALUE_BYTES, MAX_VALUE_DEPTH

# Python refuses to read back an integer with more digits than this.
_INTEGER_BOUND = 10**4299
_SHOWN_KEY_CHARS = 40


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def digest_of(payload: bytes | None) -> bytes | None:
    return None if payload is None else hashlib.sha256(payload).digest()


def encode_value(value: object, what: str) -> bytes | None:
    """The stored form of a value. None has none, which keeps empty results cheap."""
    if value is None:
        return None
    try:
        plain = _plain(value, 0, [MAX_VALUE_BYTES])
        data = msgspec.json.encode(plain)
        # The limit is on the text, so a string's quotes and escapes are free.
        if len(data) > MAX_VALUE_BYTES and not (
            isinstance(plain, str) and len(plain.encode()) <= MAX_VALUE_BYTES
        ):
            raise _TooLarge
    except UnicodeEncodeError:
        raise _not_json(what, "it holds a lone surrogate") from None
    except _NotJson as problem:
        raise _not_json(what, problem.describe()) from None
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
    return None if plain is None else data


def decode_value(payload: bytes | None, type: Any = None, what: str = "the value") -> Any:
    """A stored value as plain JSON data, or as `type`. One that does not fit gives `wrong_type`."""
    if type is None:
        return None if payload is None else msgspec.json.decode(payload)
    data = payload or b"null"
    try:
        if _mentions_model(type):
            return _model_adapter(type).validate_json(data, by_alias=True, by_name=True)
        return msgspec.json.decode(data, type=type, dec_hook=_build)
    except (msgspec.ValidationError, ValueError) as error:
        raise GraphError(
            "wrong_type",
            f"{what} does not fit type={_name_of(type)}: {error}. "
            "It is still stored. Read it with another type, or with none.",
        ) from error
    except (TypeError, NameError, _Unreadable) as error:
        raise GraphError(
            "invalid_argument", f"{what} cannot be read as type={_name_of(type)}: {error}."
        ) from error


def convert_value(value: object, type: Any = None, what: str = "the value") -> Any:
    """As `decode_value`, for a value that was already read as plain JSON data."""
    if type is None:
        return value
    return decode_value(msgspec.json.encode(value, enc_hook=dict), type, what)


# Writing.


class _NotJson(Exception):
    def __init__(self, held: str) -> None:
        self.held = held
        # From the inside out.
        self.path: list[str | int] = []

    def describe(self) -> str:
        parts = (part[:_SHOWN_KEY_CHARS] if isinstance(part, str) else part for part in self.path)
        where = "".join(f"[{part!r}]" for part in reversed(list(parts)))
        return f"it holds {self.held}" + (f" at {where}" if where else "")


class _TooDeep(Exception):
    pass


class _TooLarge(Exception):
    pass


def _not_json(what: str, problem: str) -> GraphError:
    return GraphError(
        "not_json",
        f"{what} is not JSON: {problem}. "
        "Use None, booleans, finite numbers, strings, lists, and dicts with string keys, "
        "or dataclasses, structs and models of those.",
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
            raise _NotJson("an integer of 4,300 digits or more")
        return int(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise _NotJson(str(float(value)))
        return float(value)
    if not isinstance(value, list | tuple | Mapping):
        return _plain(_untyped(value, depth), depth, room)
    if depth == MAX_VALUE_DEPTH:
        raise _TooDeep
    if isinstance(value, Mapping):
        members: dict[str, object] = {}
        for key, item in cast("Mapping[object, object]", value).items():
            name = _key(key, room)
            try:
                members[name] = _plain(item, depth + 1, room)
            except _NotJson as problem:
                problem.path.append(name)
                raise
        return members
    listed = cast("list[object]", value)
    _spend(room, len(listed) + 1)  # Its brackets and commas.
    items: list[object] = []
    try:
        for item in listed:
            items.append(_plain(item, depth + 1, room))
    except _NotJson as problem:
        problem.path.append(len(items))
        raise
    return items


def _untyped(value: Any, depth: int) -> object:
    """Take off the outermost type, in the form in which `decode_value` reads it back."""
    kind = cast("type[Any]", type(value))
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if kind is datetime.timedelta:
        return msgspec.to_builtins(value)
    if isinstance(value, UUID | Decimal | PurePath):
        return str(value)
    if isinstance(value, msgspec.Struct):
        return _struct_fields(value)
    if dataclasses.is_dataclass(kind):
        return _fields(value, (field.name for field in dataclasses.fields(kind)))
    if hasattr(kind, "__attrs_attrs__"):
        return _fields(value, (field.name for field in kind.__attrs_attrs__))
    if _is_subclass(kind, "pydantic", "BaseModel"):
        return _model_fields(value, depth)
    # `item()` leaves a long double as it is, and gives a time in nanoseconds as a bare integer.
    if _is_subclass(kind, "numpy", "generic") and value.dtype.kind in "biuf" and value.nbytes <= 8:
        return value.item()
    raise _NotJson(f"a value of type {_name_of(kind)}")


def _fields(value: object, names: Iterable[str]) -> dict[str, object]:
    found = ((name, getattr(value, name, msgspec.UNSET)) for name in names)
    return {name: item for name, item in found if item is not msgspec.UNSET}


def _struct_fields(value: msgspec.Struct) -> object:
    config = value.__struct_config__
    members: dict[str, object] = {config.tag_field: config.tag} if config.tag_field else {}
    for name, item in zip(
        value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True
    ):
        if item is not msgspec.UNSET or config.array_like:
            members[name] = item
    return list(members.values()) if config.array_like else members


def _model_fields(model: Any, depth: int) -> object:
    options = {"by_alias": False, "round_trip": True, "warnings": False}
    try:
        _refuse_lossy(model.model_dump(**options), depth)
        return model.model_dump(mode="json", **options)
    except ValueError as error:
        raise _NotJson(f"a {_name_of(model.__class__)} that pydantic refuses ({error})") from None


def _refuse_lossy(value: object, depth: int) -> None:
    """pydantic's JSON turns NaN into null, a set into a list and a secret into stars."""
    if isinstance(value, float | bytes | bytearray | set | frozenset):
        _plain(cast("object", value), depth, [0])
    elif hasattr(value, "get_secret_value"):
        raise _NotJson(f"a value of type {_name_of(type(value))}")
    elif isinstance(value, list | tuple | dict):
        if depth == MAX_VALUE_DEPTH:
            raise _TooDeep
        members: Iterable[tuple[str | int, object]] = enumerate(cast("list[object]", value))
        if isinstance(value, dict):
            items = cast("dict[object, object]", value).items()
            members = ((_key(key, [MAX_VALUE_BYTES]), item) for key, item in items)
        for place, item in members:
            try:
                _refuse_lossy(item, depth + 1)
            except _NotJson as problem:
                problem.path.append(place)
                raise


def _spend(room: list[int], size: int) -> None:
    room[0] -= size
    if room[0] < 0:
        raise _TooLarge


def _key(key: object, room: list[int]) -> str:
    if not isinstance(key, str):
        raise _NotJson(f"a key of type {_name_of(type(key))}")
    _spend(room, len(key) + 4)
    return str.__str__(key)


# Reading.


class _Unreadable(Exception):
    pass


def _build(kind: type[Any], value: Any) -> object:
    """Make the types that msgspec does not know."""
    if _mentions_model(kind):
        data = msgspec.json.encode(value)
        return _model_adapter(kind).validate_json(data, by_alias=True, by_name=True)
    if _is_subclass(kind, "pathlib", "PurePath"):
        return kind(value)
    if _is_subclass(kind, "numpy", "generic"):
        plain = cast("type[Any]", type(kind(0).item()))
        return kind(msgspec.convert(value, plain))
    if kind is object:
        return value
    raise _Unreadable(f"{_name_of(kind)} is not one of the types that can be stored")


def _mentions_model(kind: object) -> bool:
    return _is_subclass(kind, "pydantic", "BaseModel") or any(map(_mentions_model, get_args(kind)))


@lru_cache(maxsize=256)
def _model_adapter(kind: Any) -> Any:
    return sys.modules["pydantic"].TypeAdapter(kind)


def _is_subclass(kind: object, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and base in getattr(kind, "__mro__", ())


def _name_of(kind: object) -> str:
    if not isinstance(kind, type):
        return repr(kind)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
