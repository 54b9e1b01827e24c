"""Turns a value into plain JSON data, and refuses what an encoder would silently change."""

import base64
import datetime
import enum
import math
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from pathlib import PurePath
from typing import Any, cast
from uuid import UUID

import msgspec

from ..limits import MAX_VALUE_BYTES, MAX_VALUE_DEPTH
from .annotations import adapter_for
from .notes import NOTES_KEY, Notes, model_notes, models_in, write_time
from .parts import (
    Changed,
    Fault,
    NotJson,
    class_of,
    fields_of,
    has_own_schema,
    is_model,
    is_record,
    is_root_model,
    is_subclass,
    name_of,
    without_arguments,
)

# Python refuses to read back an integer with more digits than this.
_INTEGER_BOUND = 10**4299
_SMALL_INTEGER = 10**9

KEEP_EXCLUDED = "Remove exclude=True from the field, or return the model without it."


class TooDeep(Exception):
    pass


class TooLarge(Exception):
    pass


class ValueWriter:
    """Writes one value. These defaults are kept in the class, so that making one costs little."""

    # Counts down bytes that are sure to be needed, so that a huge value is refused early.
    room = MAX_VALUE_BYTES
    # With a type to read them by, bytes, sets and other keys than strings can be stored too.
    is_typed = False
    # Write each record field by field, with its name, and not as its library would.
    is_exact = False
    _is_in_model = False

    def plain(self, value: Any, depth: int) -> Any:
        kind: Any = type(value)  # pyright: ignore[reportUnknownVariableType]
        if kind is str:
            self.room -= len(value)
            if self.room < 0:
                raise TooLarge
            return value
        if value is None or kind is bool:
            return value
        if kind is int:
            if not -_SMALL_INTEGER < value < _SMALL_INTEGER:
                if not -_INTEGER_BOUND < value < _INTEGER_BOUND:
                    raise NotJson("an integer of 4,300 digits or more")
                self._spend(value.bit_length() * 3 // 10 - 1)
            return value
        if kind is float:
            if not math.isfinite(value):
                raise NotJson(str(value))
            return value
        if kind is dict:
            return self._members(value, depth)
        if kind is list or kind is tuple:
            return self._items(value, depth)
        return self._other(value, depth)

    def record(self, value: Any, depth: int) -> Any:
        kind = class_of(value)
        if is_model(kind):
            return self._model(value, depth)
        if isinstance(value, msgspec.Struct):
            fields = _struct_fields(value)
            if value.__struct_config__.array_like:
                return self._items(list(fields.values()), depth)
        elif self.is_exact and has_own_schema(kind):
            fields = _dumped(value)
        else:
            fields = fields_of(value)
        data = self.plain(fields, depth)
        if self.is_exact and class_of(data) is dict:
            data[NOTES_KEY] = Notes(name=kind.__name__, exact=True)
        return data

    def _spend(self, size: int) -> None:
        self.room -= size
        if self.room < 0:
            raise TooLarge

    def _members(self, value: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        if depth == MAX_VALUE_DEPTH:
            raise TooDeep
        members: dict[str, Any] = {}
        for key, item in value.items():
            name = key if type(key) is str else self._key(key, depth)
            self.room -= len(name) + 4
            if self.room < 0:
                raise TooLarge
            try:
                members[name] = self.plain(item, depth + 1)
            except Fault as fault:
                raise fault.at(name) from None
        if NOTES_KEY in members:
            raise NotJson(f"the reserved key {NOTES_KEY!r}", "Use another key.")
        return members

    def _items(self, value: Any, depth: int) -> list[Any]:
        if depth == MAX_VALUE_DEPTH:
            raise TooDeep
        self._spend(len(value) + 1)  # Its brackets and commas.
        items: list[Any] = []
        try:
            for item in value:
                items.append(self.plain(item, depth + 1))
        except Fault as fault:
            raise fault.at(len(items)) from None
        return items

    def _key(self, key: object, depth: int) -> str:
        if isinstance(key, str):
            return str.__str__(key)
        if not self.is_typed:
            raise NotJson(f"a key of type {name_of(type(key))}")
        room, data = self.room, self.plain(key, depth + 1)
        self.room = room  # The caller counts it.
        return data if isinstance(data, str) else msgspec.json.encode(data).decode()

    def _other(self, value: Any, depth: int) -> Any:
        kind = class_of(value)
        for base, as_base in _SCALAR_BASES:
            if issubclass(kind, base):
                return self.plain(as_base(value), depth)
        if issubclass(kind, enum.Enum):
            return self.plain(stored_form(value), depth)
        if issubclass(kind, list | tuple):
            return self._items(value, depth)
        if issubclass(kind, Mapping):
            return self._members(value, depth)
        if is_record(kind):
            return self.record(value, depth)
        if self.is_typed and issubclass(kind, set | frozenset):
            return sorted(self._items(value, depth), key=msgspec.json.encode)
        return self.plain(self._scalar(value), depth)

    def _scalar(self, value: Any) -> object:
        kind = class_of(value)
        if isinstance(value, datetime.datetime | datetime.time):
            return write_time(value)
        if isinstance(value, datetime.date):
            return value.isoformat()
        if kind is datetime.timedelta:
            return msgspec.to_builtins(value)
        if isinstance(value, UUID | Decimal | PurePath):
            return str(value)
        if is_numpy_number(value):
            return value.item()
        if self.is_typed and isinstance(value, bytes | bytearray):
            if len(value) > self.room:
                raise TooLarge
            return base64.b64encode(value).decode()
        is_pydantics = self._is_in_model or (self.is_typed and has_own_schema(kind))
        if is_pydantics and not isinstance(value, _NEED_A_TYPE) and not _is_secret(value):
            return _dumped(value)
        raise NotJson(f"a value of type {name_of(kind)}")

    def _model(self, model: Any, depth: int) -> Any:
        kind = class_of(model)
        # A serializer may be there to hide something, so it is never passed by.
        if self.is_exact and not _has_serializer(kind):
            data, notes = self._model_fields(model, depth), Notes(exact=True) | model_notes(model)
        else:
            self._refuse_lossy(_dumped(model, "python"), depth)
            data, notes = self.plain(_dumped(model), depth), Notes()
            for inner, stored in models_in(model, data):
                if found := model_notes(inner):
                    stored[NOTES_KEY] = found
        if class_of(data) is dict and not is_root_model(kind):
            name = without_arguments(kind).__name__
            data[NOTES_KEY] = {"name": name, **notes, **data.get(NOTES_KEY, {})}
        return data

    def _model_fields(self, model: Any, depth: int) -> Any:
        fields = fields_of(model)
        for name, field in class_of(model).__pydantic_fields__.items():
            if field.exclude:
                if field.is_required():
                    raise Changed("an excluded field would be lost", KEEP_EXCLUDED).at(name)
                fields.pop(name, None)
        was_in_model, self._is_in_model = self._is_in_model, True
        try:
            return self.plain(model.root if is_root_model(class_of(model)) else fields, depth)
        finally:
            self._is_in_model = was_in_model

    def _refuse_lossy(self, value: Any, depth: int) -> None:
        """pydantic's JSON turns NaN into null, a set into a list and a secret into stars."""
        kind = class_of(value)
        if issubclass(kind, float):
            self.plain(value, depth)
        elif _is_secret(value) or (issubclass(kind, _NEED_A_TYPE) and not self.is_typed):
            raise NotJson(f"a value of type {name_of(class_of(value))}")
        elif issubclass(kind, list | tuple | dict | set | frozenset):
            if depth == MAX_VALUE_DEPTH:
                raise TooDeep
            members: Iterable[tuple[str | int, Any]] = enumerate(cast("list[Any]", value))
            if issubclass(kind, dict):
                members = ((self._key(key, depth), value[key]) for key in value)
            for place, item in members:
                try:
                    self._refuse_lossy(item, depth + 1)
                except Fault as fault:
                    raise fault.at(place) from None


_SCALAR_BASES: tuple[tuple[Any, Callable[[Any], object]], ...] = (
    (str, str.__str__),
    (int, int),
    (float, float),
)
_NEED_A_TYPE = (bytes, bytearray, set, frozenset)


def stored_form(member: enum.Enum) -> Any:
    """Its value, or its name where the value is not JSON."""
    try:
        return ValueWriter().plain(member.value, 0)
    except (Fault, TooDeep):
        return member.name


def is_numpy_number(value: Any) -> bool:
    # `item()` leaves a long double as it is, and gives a time in nanoseconds as a bare integer.
    is_numpys = is_subclass(class_of(value), "numpy", "generic")
    return is_numpys and value.dtype.kind in "biuf" and value.nbytes <= 8


def _is_secret(value: object) -> bool:
    return hasattr(value, "get_secret_value")


def _struct_fields(value: msgspec.Struct) -> dict[str, object]:
    config = value.__struct_config__
    members: dict[str, object] = {config.tag_field: config.tag} if config.tag_field else {}
    for name, item in zip(
        value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True
    ):
        if item is not msgspec.UNSET or config.array_like:
            members[name] = item
    return members


def _dumped(value: Any, mode: str = "json") -> Any:
    kind = class_of(value)
    options = {"mode": mode, "by_alias": False, "round_trip": True, "warnings": False}
    try:
        if is_model(kind):
            return value.model_dump(**options)
        return adapter_for(kind).dump_python(value, **options)
    except (ValueError, TypeError) as error:
        raise NotJson(f"a {name_of(kind)} that pydantic refuses ({error})") from None


def _has_serializer(kind: Any) -> bool:
    decorators = kind.__pydantic_decorators__
    if decorators.field_serializers or decorators.model_serializers:
        return True
    fields = cast("dict[str, Any]", kind.__pydantic_fields__).values()
    return any(
        getattr(field, "exclude_if", None)
        or "Serializer(" in repr((field.annotation, field.metadata))
        for field in fields
    )
