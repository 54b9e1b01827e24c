"""Telling calls of a `@step` apart by arguments of any kind, in the same way in every attempt."""

import contextlib
import dis
import inspect
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, cast
from uuid import UUID

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.payloads import decode_value, digest, encode_value
from .content import Content

_DEPTH = 4


class Describer:
    """Gives plain data for values. Of a client or the like, which changes, only its names count.

    With a `memo` it gives all of each object instead, as that was when it first saw it.
    """

    def __init__(self, memo: dict[int, tuple[object, object]] | None = None) -> None:
        self._memo = memo

    def arguments(self, given: Mapping[str, object], depth: int = _DEPTH) -> dict[str, object]:
        return {
            name: self._object(value, depth, True) if name == "self" else self.value(value, depth)
            for name, value in given.items()
        }

    def value(self, value: Any, depth: int = _DEPTH) -> object:
        with contextlib.suppress(GraphError):
            return decode_value(encode_value(value, "an argument"))
        if depth and isinstance(value, Mapping | set | frozenset):
            rows = cast("Any", value.items() if isinstance(value, Mapping) else value)
            return sorted(as_text(self.value(row, depth - 1)) for row in rows)
        if depth and isinstance(value, list | tuple):
            return [self.value(each, depth - 1) for each in cast("Any", value)]
        if depth and isinstance(value, bytes | bytearray | float | complex | range):
            return repr(value)
        if depth and hasattr(value, "__qualname__"):  # A function or a class.
            return [value.__qualname__, self._object(value, depth, True)]
        if depth and hasattr(value, "tobytes"):  # An array or an image.
            return value.tobytes().hex()
        methods = inspect.getmembers_static(cast("object", value), inspect.isroutine)
        return self._object(value, depth, any(name[0] != "_" for name, _ in methods))

    def _object(self, value: object, depth: int, has_methods: bool) -> object:
        memo, kind = self._memo, f"<{type(value).__name__}>"
        if isinstance(value, Content):  # The run, whose ids differ after a retry and in a fork.
            return kind
        if memo is not None and id(value) in memo:
            return memo[id(value)][1]
        kept = {
            name: self._field(each, depth - 1)
            for name, each in (_fields(value) if depth else {}).items()
            if memo is not None
            or (name[0] != "_" and (not has_methods or _is_name(value, name, each)))
        }
        described = [kind, kept] if kept else kind
        return described if memo is None else memo.setdefault(id(value), (value, described))[1]

    def _field(self, value: object, depth: int) -> object:
        """Two closures may share a list that grows."""
        if self._memo is None or not isinstance(value, list | dict | set):
            return self.value(value, depth)
        held = cast("object", value)
        if id(held) not in self._memo:
            self._memo[id(held)] = held, self.value(held, depth)
        return self._memo[id(held)][1]


class LookAlikes:
    """The calls of one attempt that no name can tell apart."""

    def __init__(self) -> None:
        self._whole = Describer({})
        self._first: dict[object, bytes] = {}

    def describe(self, where: object, function: Any, given: Mapping[str, object]) -> object:
        """Refuses a call that looks like an earlier one of that place, and yet is another."""
        described = Describer().arguments(given)
        whole = digest(
            as_text([self._whole.value(function), self._whole.arguments(given)]).encode()
        )
        if self._first.setdefault((where, digest(as_text(described).encode())), whole) != whole:
            raise GraphError(
                "ambiguous_step",
                f"two calls of {getattr(function, '__name__', function)!r} from other tasks or "
                "threads differ only in what cannot go into their names, such as a closure or a "
                "private field, so their results could swap. Pass what tells them apart as a plain "
                "argument, or name them with run.step.",
            )
        return described


def as_text(described: object) -> str:
    return msgspec.json.encode(described, order="sorted").decode()


def _fields(value: object) -> dict[str, object]:
    """Those of a function are what it has closed over, and its object if it is bound to one."""
    if inspect.isroutine(value) or isinstance(value, type):
        held: dict[str, object] = {"_self": getattr(value, "__self__", None)}
        held["_defaults"] = getattr(value, "__defaults__", None)
        for place, cell in enumerate(getattr(value, "__closure__", None) or ()):
            with contextlib.suppress(ValueError):  # It is still empty.
                held[f"_{place}"] = cell.cell_contents
        return held
    slots = inspect.getmembers_static(type(value), inspect.ismemberdescriptor)
    held = {name: getattr(value, name, None) for name, _ in slots if name[:2] != "__"}
    return held | getattr(value, "__dict__", {}).copy() if not inspect.ismodule(value) else {}


def _is_name(owner: object, field: str, value: object) -> bool:
    """Text, a UUID, or a number that is called an id or cannot change. Not what methods set."""
    if field in _set_by_methods(type(owner)):
        return False
    if not isinstance(value, int | float):
        return isinstance(value, str | UUID)
    options = (getattr(type(owner), n, None) for n in ("__dataclass_params__", "__struct_config__"))
    is_frozen = any(getattr(each, "frozen", False) for each in options)
    return is_frozen or field.rpartition("_")[2] in ("id", "pk")


@lru_cache(maxsize=256)
def _set_by_methods(kind: type) -> set[str]:
    """Such as a token. A replay skips the step that set it."""
    return {
        each.argval
        for base in kind.__mro__
        for name, method in vars(base).items()
        if inspect.isfunction(method) and "init" not in name.split("_") and name[:2] != "__"
        if (code := getattr(inspect.unwrap(method), "__code__", None))
        for each in dis.get_instructions(code)
        if each.opname == "STORE_ATTR"
    }
