"""Finds where a value that was read back differs from its original. `==` misses too much."""

import datetime
import enum
from collections.abc import Mapping
from decimal import Decimal
from functools import cached_property
from typing import Any

import msgspec

from .parts import (
    Changed,
    class_of,
    fields_of,
    is_model,
    is_record,
    name_of,
    without_arguments,
)
from .writing import KEEP_EXCLUDED, is_numpy_number

_JSON_SCALARS = (str, int, float, bool, type(None))
_NAME_THE_CLASS = "Name its own class in the annotation, in a union if it may be one of several."
_MAKE_IT_A_FIELD = "Make it a field, or derive it from the fields."
_KEEP_THE_VALUE = "Let no serializer or validator change it, or return plain data."


class Comparison:
    """Plain data that is not inside a record may be converted: that is what its type is for."""

    def __init__(self, *, has_open_types: bool = False) -> None:
        # A generic class does not say what it holds, so a part may come back as plain data.
        self._has_open_types = has_open_types
        self._seen: dict[tuple[int, int], object] = {}
        self.open_parts: list[tuple[object, object]] = []
        self.has_made_records = False

    def check(self, given: Any, back: Any, *, may_convert: bool) -> None:
        """Raises `Changed`."""
        if given is back:
            return
        if is_numpy_number(given) and class_of(back) is not class_of(given):
            given = given.item()
        kind, other = class_of(given), class_of(back)
        if kind in _JSON_SCALARS:
            if kind is other and given == back:
                return
            # An int in a float field, or a string in that of a StrEnum, is as good as the same.
            if may_convert or (bool not in (kind, other) and _is_equal(given, back)):
                return
        elif may_convert and issubclass(kind, Mapping) and is_record(other):
            self.has_made_records = True
            self._converted_fields(given, back)
            return
        elif may_convert and kind in (list, tuple) and other not in (list, tuple):
            self._converted_items(given, back)
            return
        if not self._is_same_class(kind, other, may_convert):
            if self._has_open_types and other in (*_JSON_SCALARS, list, dict):
                self.open_parts.append((given, back))
                return
            classes = name_of(class_of(given)), name_of(other)
            raise Changed("a {} would come back as a {}".format(*classes), _NAME_THE_CLASS)
        if kind in _JSON_SCALARS or issubclass(kind, enum.Enum | type):
            raise _other_value()
        if (id(given), id(back)) not in self._seen:  # Private state may hold its owner.
            self._seen[id(given), id(back)] = given, back
            self._contents(given, back, may_convert)

    def _is_same_class(self, kind: Any, other: Any, may_convert: bool) -> bool:
        if kind is other or (other is dict and issubclass(kind, Mapping)):
            return True
        if may_convert and kind in (list, tuple):
            return True
        return without_arguments(kind) is without_arguments(other)

    def _contents(self, given: Any, back: Any, may_convert: bool) -> None:
        kind = class_of(given)
        if issubclass(kind, Mapping):
            self._members(given, back, may_convert)
        elif issubclass(kind, list | tuple):
            if len(given) != len(back) and not may_convert:
                raise _other_value()
            for place, (item, other) in enumerate(zip(given, back, strict=False)):
                self._part(place, item, other, may_convert)
        elif issubclass(kind, set | frozenset):
            twins = {item: item for item in back}
            if given != back:
                raise _other_value()
            for item in given:
                self.check(item, twins[item], may_convert=False)
        elif issubclass(kind, datetime.datetime | datetime.time):
            if _time_parts(given) != _time_parts(back):
                raise Changed(
                    "a time would come back as another, or in another zone", _KEEP_THE_VALUE
                )
        elif is_record(kind) or kind.__eq__ is object.__eq__:
            self._state(given, back)
        elif not (str(given) == str(back) if kind is Decimal else _is_equal(given, back)):
            raise _other_value()

    def _part(self, place: str | int, given: object, back: object, may_convert: bool) -> None:
        try:
            self.check(given, back, may_convert=may_convert)
        except Changed as change:
            raise change.at(place) from None

    def _members(self, given: Any, back: Any, may_convert: bool) -> None:
        if len(given) != len(back) and not (may_convert and all(type(k) is str for k in given)):
            raise Changed("a dict would come back with other keys", _NAME_THE_CLASS)
        twins = {key: key for key in back}
        # A TypedDict may drop keys or order them anew. Keys that are converted keep their order.
        in_order = list(back) if len(given) == len(back) else None
        for number, (key, item) in enumerate(given.items()):
            if key in twins or in_order is not None:
                twin = twins[key] if in_order is None or key in twins else in_order[number]
                place = key if isinstance(key, str) else str(key)
                self._part(place, key, twin, may_convert and type(key) is str)
                self._part(place, item, back[twin], may_convert)

    def _converted_fields(self, given: Any, record: Any) -> None:
        kind, fields = class_of(record), fields_of(record)
        names = {name: name for name in fields}
        if is_model(kind):
            declared = kind.__pydantic_fields__.items()
            names |= {field.alias: name for name, field in declared if field.alias}
        elif isinstance(record, msgspec.Struct):
            names = dict(
                zip(record.__struct_encode_fields__, record.__struct_fields__, strict=True)
            )
        for key, item in given.items():
            if names.get(key) in fields:
                self._part(key, item, fields[names[key]], True)

    def _converted_items(self, given: Any, back: Any) -> None:
        if issubclass(class_of(back), tuple):
            self._contents(given, back, True)
        elif issubclass(class_of(back), set | frozenset):
            twins = {item: item for item in back}
            for place, item in enumerate(given):
                if class_of(item) not in (*_JSON_SCALARS, list, tuple, dict):
                    twin = twins.get(item) if class_of(item).__hash__ else None
                    self._part(place, item, twin, False)

    def _state(self, given: Any, back: Any) -> None:
        kind = class_of(given)
        ours, theirs = _state_of(given), _state_of(back)
        for name in ours | theirs:
            try:
                if name not in ours or name not in theirs:
                    raise Changed(f"an attribute would be {'lost' if name in ours else 'added'}")
                self.check(ours[name], theirs[name], may_convert=False)
            except Changed as change:
                if not is_record(kind) or name not in fields_of(given):
                    change.remedy = _MAKE_IT_A_FIELD
                elif is_model(kind) and getattr(kind.model_fields.get(name), "exclude", False):
                    change.problem, change.remedy = "an excluded field would be lost", KEEP_EXCLUDED
                change.remedy = change.remedy or _KEEP_THE_VALUE
                raise change.at(name) from None
        if is_model(kind) and (names := given.model_fields_set ^ back.model_fields_set):
            problem = "whether a field was set would be lost"
            raise Changed(problem, "Leave it in the model's JSON, under its name.").at(min(names))


def _other_value() -> Changed:
    return Changed("a part would come back with another value", _KEEP_THE_VALUE)


def _is_equal(given: object, back: object) -> bool:
    try:
        return bool(given == back)
    except ValueError:  # Arrays compare item by item.
        return repr(given) == repr(back)


def _time_parts(moment: datetime.datetime | datetime.time) -> object:
    """Each library has its own class for a fixed offset."""
    zone = moment.tzinfo
    is_fixed = zone is None or zone.utcoffset(None) is not None
    rules = getattr(zone, "key", None) or (None if is_fixed else zone)
    return moment.replace(tzinfo=None), moment.utcoffset(), moment.fold, rules


def _state_of(value: Any) -> dict[str, Any]:
    """Its fields and all else that it holds, but for what it only caches or says not to keep."""
    kind = class_of(value)
    held: Any = getattr(value, "__dict__", {})
    if is_model(kind):
        held = held | (value.__pydantic_private__ or {})
    elif held and class_of(declared := value.__getstate__()) is dict:
        held = declared
    state = {
        name: item
        for name, item in held.items()
        if name != "__orig_class__" and not isinstance(getattr(kind, name, None), cached_property)
    }
    return fields_of(value) | state if is_record(kind) else state
