"""Looks into annotations. pydantic is slow to import, so that waits until it is needed."""

import dataclasses
import typing
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar, get_args, get_origin

import msgspec

from .parts import is_model

Made = TypeVar("Made")

_CACHED_TYPES = 1024


class Field(NamedTuple):
    name: str
    stored_name: str
    annotation: Any
    is_required: bool
    # Given the record, as attrs may ask for it. None where the class fills the default in.
    make_default: Callable[[Any], object] | None = None


def key_of(kind: Any) -> Hashable:
    """Annotations may be unhashable, and `A | B` equals `B | A` though it may read otherwise."""
    if type(kind) is type:
        return kind
    if arguments := get_args(kind):
        return get_origin(kind), *map(key_of, arguments)
    try:
        hash(kind)
    except TypeError:
        return id(kind)  # Whoever keeps a key keeps the annotation too.
    return kind.__class__, kind


class TypeCache(Generic[Made]):
    def __init__(self, make: Callable[[Any], Made]) -> None:
        self._make = make
        self._made: dict[Hashable, tuple[Made, object]] = {}

    def __call__(self, kind: Any) -> Made:
        key = key_of(kind)
        found = self._made.get(key)
        if found is None:
            if len(self._made) >= _CACHED_TYPES:
                self._made = {}
            found = self._made[key] = self._make(kind), kind
        return found[0]


@TypeCache
def adapter_for(kind: Any) -> Any:
    from pydantic import PydanticUserError, TypeAdapter

    try:
        adapter = TypeAdapter[Any](kind)
        adapter.rebuild()  # Raises NameError for what is not defined, which would otherwise wait.
    except PydanticUserError as error:  # Only in some versions is it a TypeError already.
        raise TypeError(error.message) from error
    return adapter


def mentions_model(kind: object) -> bool:
    return is_model(kind) or any(map(mentions_model, get_args(kind)))


def is_typed_dict(kind: object) -> bool:
    return hasattr(kind, "__required_keys__")


def is_named_tuple(kind: Any) -> bool:
    return hasattr(kind, "_fields") and tuple in getattr(kind, "__mro__", ())


def unwrapped(kind: Any) -> Any:
    """What an alias, a NewType, a type variable or a qualifier stands for."""
    origin = get_origin(kind) or kind
    if isinstance(kind, TypeVar):
        return unwrapped(kind.__bound__ or Any)
    if hasattr(kind, "__supertype__"):
        return unwrapped(kind.__supertype__)
    if origin.__class__.__name__ == "TypeAliasType":
        bound = dict(zip(origin.__type_params__, get_args(kind), strict=False))
        return unwrapped(_filled_in(origin.__value__, bound))
    if getattr(origin, "_name", None) in ("Final", "Required", "NotRequired", "ReadOnly"):
        return unwrapped((*get_args(kind), Any)[0])
    return kind


def declared_fields(kind: Any) -> list[Field]:
    """Those of a dataclass, attrs class, struct, TypedDict or NamedTuple, generic or not."""
    origin: Any = get_origin(kind) or kind
    if msgspec.Struct in origin.__mro__:
        return [
            Field(f.name, f.encode_name, f.type, f.required) for f in msgspec.structs.fields(kind)
        ]
    bound = _type_arguments(kind)
    found = typing.get_type_hints(origin, include_extras=True)
    hints = {name: _filled_in(hint, bound) for name, hint in found.items()}
    if is_typed_dict(origin):
        return [Field(n, n, hint, _is_required_key(origin, n, hint)) for n, hint in hints.items()]
    if is_named_tuple(origin):
        optional = origin._field_defaults
        return [Field(n, n, hints.get(n, Any), n not in optional) for n in origin._fields]
    if hasattr(origin, "__attrs_attrs__"):
        defaults = {f.name: _attrs_default(f.default) for f in origin.__attrs_attrs__}
    elif any(isinstance(hint, dataclasses.InitVar) for hint in hints.values()):
        raise TypeError(f"{origin.__name__} has an InitVar, which is not kept")
    else:
        defaults = {f.name: _dataclass_default(f) for f in dataclasses.fields(origin)}
    return [Field(n, n, hints.get(n, Any), make is None, make) for n, make in defaults.items()]


def _is_required_key(kind: Any, name: str, hint: Any) -> bool:
    """`__required_keys__` cannot see a qualifier inside an annotation that is a string."""
    qualifier = getattr(get_origin(hint), "_name", None)
    return qualifier == "Required" or (
        qualifier != "NotRequired" and name in kind.__required_keys__
    )


def _dataclass_default(field: Any) -> Callable[[Any], object] | None:
    if field.default_factory is not dataclasses.MISSING:
        return lambda _: field.default_factory()
    return None if field.default is dataclasses.MISSING else lambda _: field.default


def _attrs_default(default: Any) -> Callable[[Any], object] | None:
    if hasattr(default, "takes_self"):
        return default.factory if default.takes_self else lambda _: default.factory()
    return None if repr(default) == "NOTHING" else lambda _: default


def _type_arguments(kind: Any) -> dict[Any, Any]:
    origin = get_origin(kind) or kind
    own = dict(zip(getattr(origin, "__parameters__", ()), get_args(kind), strict=False))
    inherited: dict[Any, Any] = {}
    for base in getattr(origin, "__orig_bases__", ()):
        if get_origin(base) is not Generic:
            inherited |= _type_arguments(_filled_in(base, own))
    return inherited | own


def _filled_in(hint: Any, bound: dict[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return bound.get(hint, hint)
    if bound and get_args(hint) and getattr(hint, "__parameters__", ()):
        return hint[tuple(bound.get(variable, variable) for variable in hint.__parameters__)]
    return hint
