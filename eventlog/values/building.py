"""Builds a value from plain data, part by part, as its type says.

This does what msgspec and pydantic cannot: notes, zones, any union and any enum. Scalars, and
models that are not stored exactly, are still left to them.
"""

import datetime
import enum
import types
from collections import abc
from collections.abc import Callable, Hashable
from functools import partial
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from .annotations import (
    Field,
    adapter_for,
    declared_fields,
    is_named_tuple,
    is_typed_dict,
    key_of,
    mentions_model,
    unwrapped,
)
from .notes import apply_notes, models_in, notes_of
from .parts import (
    Misfit,
    class_of,
    has_own_schema,
    is_model,
    is_record,
    is_root_model,
    is_subclass,
    name_of,
)
from .shapes import (
    Build,
    Refusal,
    build_best_fit,
    build_choice,
    build_collection,
    build_mapping,
    build_part,
    build_row,
    build_time,
    expect,
    name_in_notes,
)

_COLLECTIONS: dict[Any, Any] = {
    **dict.fromkeys([list, abc.Sequence, abc.MutableSequence, abc.Collection], list),
    **dict.fromkeys([set, abc.Set, abc.MutableSet], set),
    frozenset: frozenset,
    tuple: tuple,
}
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)


class Unreadable(Exception):
    """No data could be read as this type."""


class Builders:
    """Makes the function that builds a type, and those of its parts."""

    def __init__(self, *, is_in_model: bool = False) -> None:
        self._is_in_model = is_in_model
        self._made: dict[Hashable, tuple[Build, object]] = {}
        self.has_met_record = self.has_met_iterable = False
        # Bytes, or an enum of other values than strings and integers.
        self.has_met_what_pydantic_misreads = False

    def of(self, kind: Any) -> Build:
        key = key_of(kind)
        if key not in self._made:
            # A type may hold itself.
            self._made[key] = (lambda data: self._made[key][0](data)), kind
            try:
                self._made[key] = self._make(unwrapped(kind)), kind
            except (TypeError, NameError, Unreadable) as error:
                self._made[key] = Refusal(str(error)), kind
        return self._made[key][0]

    def needed(self, kind: Any) -> Build:
        build = self.of(kind)
        if isinstance(build, Refusal):
            raise Unreadable(build.problem)
        return build

    def _make(self, kind: Any) -> Build:
        origin: Any = get_origin(kind) or kind
        arguments = get_args(kind)
        if origin is Annotated:
            return self._annotated(kind)
        if origin is Union or origin is types.UnionType:
            return self._union(arguments)
        if origin is Literal:
            return partial(build_choice, arguments, None)
        if not issubclass(class_of(origin), type):
            return self._scalar(kind)
        self.has_met_what_pydantic_misreads |= _is_misread_by_pydantic(origin)
        if enum.Enum in origin.__mro__:
            return partial(build_choice, list(origin.__members__.values()), origin)
        if origin is tuple and arguments and arguments[-1] is not ...:
            return partial(build_row, [self.needed(each) for each in arguments])
        if origin is abc.Iterable and not self._is_in_model:  # As in OpenAI's TypedDicts.
            self.has_met_iterable, origin = True, list
        if origin in _COLLECTIONS:
            return partial(
                build_collection, _COLLECTIONS[origin], self.needed((*arguments, Any)[0])
            )
        if origin in _MAPPINGS:
            return partial(build_mapping, *map(self.needed, arguments or (Any, Any)))
        self.has_met_record |= is_record(origin)
        if is_model(origin):
            return _ModelBuilder(origin)
        if is_record(origin) or is_typed_dict(origin) or is_named_tuple(origin):
            fields = declared_fields(kind)
            builds = [(self.needed if f.is_required else self.of)(f.annotation) for f in fields]
            return _RecordBuilder(origin, list(zip(fields, builds, strict=True)))
        if origin is datetime.datetime or origin is datetime.time:
            return partial(build_time, origin)
        return self._scalar(kind)

    def _scalar(self, kind: Any) -> Build:
        is_custom = isinstance(msgspec.inspect.type_info(kind), msgspec.inspect.CustomType)
        if not is_custom or kind is object or _is_path(kind) or _is_numpys(kind):
            decode = msgspec.json.Decoder(kind, dec_hook=build_custom).decode
            return lambda data: decode(msgspec.json.encode(data))
        if self._is_in_model or has_own_schema(kind):
            return partial(_validated, adapter_for(kind))
        raise Unreadable(f"{name_of(kind)} is not one of the types that can be stored")

    def _annotated(self, kind: Any) -> Build:
        inner, *extras = get_args(kind)
        build = self.needed(inner)
        if mentions_model(inner) and not self._is_in_model:
            validate = adapter_for(kind).validate_python
            return lambda data: validate(build(data))
        limits = [extra for extra in extras if isinstance(extra, msgspec.Meta)]
        if not limits:
            return build

        def build_within_limits(data: Any) -> object:
            value = build(data)
            return msgspec.convert(value, Annotated[class_of(value), *limits])

        return build_within_limits

    def _union(self, arguments: tuple[Any, ...]) -> Build:
        members = [(name_in_notes(each), self.of(each)) for each in arguments]
        values = [each for each in arguments if each is not types.NoneType]
        if all(isinstance(self.of(each), Refusal) for each in values):
            self.needed(values[0])
        if len(values) == 1:
            build = self.of(values[0])
            return lambda data: None if data is None else build(data)
        return partial(build_best_fit, members)


class _RecordBuilder:
    def __init__(self, kind: Any, fields: list[tuple[Field, Build]]) -> None:
        self._kind = kind
        self._fields = fields

    def __call__(self, data: Any) -> object:
        kind, is_exact = self._kind, _is_exactly(self._kind, data)
        if notes_of(data).get("exact") and has_own_schema(kind):
            return _validated(adapter_for(kind), data)
        if is_typed_dict(kind):
            return self._values(data)
        if is_named_tuple(kind):
            return kind(**self._values(self._by_name(data)))
        put: Callable[[Any, str, Any], None]
        if msgspec.Struct in kind.__mro__:
            values = self._values(self._struct_members(data))
            record: Any = kind(**values)
            put = msgspec.structs.force_setattr
        else:
            values = self._values(data)
            record, put = self._instance(values), object.__setattr__
        if is_exact:  # Undo what __post_init__ has now done twice.
            for name, value in values.items():
                put(record, name, value)
        return record

    def _values(self, data: Any) -> dict[str, Any]:
        expect(dict, data)
        values: dict[str, Any] = {}
        for field, build in self._fields:
            if field.stored_name in data:
                values[field.name] = build_part(build, data[field.stored_name], field.stored_name)
            elif field.is_required:
                raise Misfit(f"Object missing required field `{field.stored_name}`")
        return values

    def _by_name(self, data: Any, *first: str) -> dict[str, Any]:
        expect(list, data)
        names = [*first, *(field.stored_name for field, _ in self._fields)]
        if len(data) > len(names):
            raise Misfit(f"Expected `array` of at most length {len(names)}")
        return dict(zip(names, data, strict=False))

    def _struct_members(self, data: Any) -> Any:
        config = self._kind.__struct_config__
        tags = [config.tag_field] if config.tag_field else []
        members = self._by_name(data, *tags) if config.array_like else expect(dict, data)
        if members.get(config.tag_field, config.tag) != config.tag:
            raise Misfit(f"Expected the tag {config.tag!r}")
        unknown = members.keys() - {*tags, *self._kind.__struct_encode_fields__}
        if unknown and config.forbid_unknown_fields:
            raise Misfit(f"Object contains unknown field `{min(unknown)}`")
        return members

    def _instance(self, values: dict[str, Any]) -> Any:
        """Without `__init__`, as msgspec does it."""
        record: Any = object.__new__(self._kind)
        for field, _ in self._fields:
            if field.name in values:
                object.__setattr__(record, field.name, values[field.name])
            elif field.make_default is not None:
                object.__setattr__(record, field.name, field.make_default(record))
        for attribute in getattr(self._kind, "__attrs_attrs__", ()):
            if attribute.validator is not None:
                attribute.validator(record, attribute, getattr(record, attribute.name))
        for hook in ("__post_init__", "__attrs_post_init__"):
            if hasattr(record, hook):
                getattr(record, hook)()
        return record


class _ModelBuilder:
    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._adapter = adapter_for(kind)
        self._builds: dict[str, Build] | None = None
        # The OpenAI SDK, and others made the same way, take what a server sends unchecked.
        self._is_unchecked = any(
            base.__name__ == "BaseModel"
            and "construct" in base.__dict__
            and "to_dict" in base.__dict__
            for base in kind.__mro__
        )

    def __call__(self, data: Any) -> object:
        if is_root_model(self._kind):
            return self._root(data)
        if not notes_of(data).get("exact"):
            return _validated(self._adapter, data)
        is_same_class = _is_exactly(self._kind, data)
        unset = notes_of(data).get("unset", ())
        values: dict[str, Any] = dict(data)
        for name, build in self._field_builds().items():
            if name in data:
                try:
                    values[name] = build_part(build, data[name], name)
                except Misfit:
                    # pydantic does not check a default either.
                    if is_same_class and not self._is_unchecked and name not in unset:
                        raise
        if is_same_class:
            model = self._restored(values)
        else:
            model = self._adapter.validate_python(values, by_alias=True, by_name=True)
        apply_notes(model, notes_of(data))
        return model

    def _field_builds(self) -> dict[str, Build]:
        """Few values need these, and a reply type may have hundreds of classes below it."""
        if self._builds is None:
            builders = Builders(is_in_model=True)
            fields = self._kind.__pydantic_fields__
            self._builds = {name: builders.of(field.annotation) for name, field in fields.items()}
        return self._builds

    def _root(self, data: Any) -> object:
        try:
            return self._adapter.validate_python(self._field_builds()["root"](data))
        except (Misfit, ValueError):
            return _validated(self._adapter, data)

    def _restored(self, values: dict[str, Any]) -> Any:
        """As `model_construct`, which would take one field's name for another's alias."""
        kind = self._kind
        held: dict[str, Any] = {}
        for name, field in kind.__pydantic_fields__.items():
            if name in values:
                held[name] = values[name]
            elif field.is_required():
                raise Misfit(f"Object missing required field `{name}`")
            else:
                held[name] = field.get_default(call_default_factory=True, validated_data=held)
        extra = {name: value for name, value in values.items() if name not in held}
        takes_extra = kind.model_config.get("extra") == "allow"
        model: Any = object.__new__(kind)
        put = partial(object.__setattr__, model)
        put("__dict__", dict(held))
        put("__pydantic_extra__", extra if takes_extra else None)
        put("__pydantic_fields_set__", {name for name in values if takes_extra or name in held})
        put("__pydantic_private__", None)
        if kind.__pydantic_post_init__:
            model.model_post_init(None)
            model.__dict__.update(held)
        return model


def build_custom(kind: Any, data: Any) -> object:
    """The hook for the types that msgspec does not know."""
    if mentions_model(kind) or has_own_schema(kind):
        return _validated(adapter_for(kind), data)
    if _is_path(kind):
        return kind(data)
    if _is_numpys(kind):
        return kind(msgspec.convert(data, class_of(kind(0).item())))
    if kind is object:
        return data
    raise TypeError(f"{name_of(kind)} is not one of the types that can be stored")


def _is_misread_by_pydantic(kind: Any) -> bool:
    if enum.Enum in kind.__mro__:
        return any(not isinstance(member.value, str | int) for member in kind)
    return kind in (bytes, bytearray)


def _is_path(kind: object) -> bool:
    return is_subclass(kind, "pathlib", "PurePath")


def _is_numpys(kind: object) -> bool:
    return is_subclass(kind, "numpy", "generic")


def _validated(adapter: Any, data: Any) -> object:
    value = adapter.validate_json(msgspec.json.encode(data), by_alias=True, by_name=True)
    for model, stored in models_in(value, data):
        apply_notes(model, notes_of(stored))
    return value


def _is_exactly(kind: Any, data: object) -> bool:
    notes = notes_of(data)
    return notes.get("exact", False) and notes.get("name") == name_in_notes(kind)
