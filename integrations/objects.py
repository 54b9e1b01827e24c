"""Users' objects as JSON, where no `type=` is at hand, and the changes that a step made to them.

A class is found among those already imported, and no constructor of a user's is called.
"""

import dataclasses
import inspect
import math
import sys
import sysconfig
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, NamedTuple, cast
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, TypeAdapter

# The keys, positions and attributes that lead to a part of an object.
Path = tuple[Any, ...]

_PLAIN = (type(None), bool, int, float, str)
_MAPPINGS: tuple[Any, ...] = (dict, OrderedDict, Counter)
_COLLECTIONS: tuple[Any, ...] = (list, tuple, set, frozenset, deque)
_LIBRARIES = tuple(sysconfig.get_paths()[each] for each in ("stdlib", "purelib", "platlib"))


class Unstorable(Exception):
    pass


class _Held(NamedTuple):
    holder: Any
    path: Path
    parts: dict[Any, Any]
    # Under a name with an underscore, or in a library's object, where connections are cached.
    is_internal: bool


class Changes:
    """Those made to one object, such as `deps`, for one attempt."""

    def __init__(self, root: object, attempt: object) -> None:
        self.root = root
        self.steps_in_flight = 0
        self._attempt = weakref.ref(attempt)
        self._before: dict[int, _Held] = {}

    def begin_step(self) -> None:
        """What changed outside steps is left out, since a replay changes that again by itself."""
        if not self.steps_in_flight:
            self._remember()
        self.steps_in_flight += 1

    def has_any(self) -> bool:
        return any(any(_differences(held)) for held in self._before.values())

    def take(self) -> list[Any]:
        """What has changed since the last call, or since the step began."""
        places: dict[int, Path] | None = None
        found: list[Any] = []
        for held in self._before.values():
            for key, part, is_gone in _differences(held):
                places = self._places() if places is None else places
                try:
                    change = [dump(held.path), dump(key)]
                    found.append(change if is_gone else [*change, dump(part, places)])
                except Unstorable as error:
                    if not (held.is_internal or _is_private(held.holder, key)):
                        where = ".".join(map(str, (*held.path, key)))
                        raise Unstorable(f"{error} in {where!r}") from None
                _note_changed(held.holder, self._attempt)
        if places is not None:
            self._remember()
            _drop_unused()
        return found

    def apply(self, changes: list[Any]) -> None:
        """Makes them again. Their paths are those from before any of them."""
        loaded = [[load(each, self.root) for each in change] for change in changes]
        for holder, (_, key, *part) in [(_at(self.root, each[0]), each) for each in loaded]:
            # What an earlier attempt changed in this very object is still there, or was changed on.
            changed = _changed.get(id(holder))
            if changed is None or changed[1]() is self._attempt():
                _put(holder, key, part)
        self._remember()

    def _remember(self) -> None:
        self._before = {id(held.holder): held for held in _walk(self.root)}

    def _places(self) -> dict[int, Path]:
        """Where each object was, so that one which is only moved stays the same object."""
        return {
            id(part): (*held.path, key)
            for held in reversed(self._before.values())
            for key, part in held.parts.items()
            if type(part).__hash__ in (None, object.__hash__) and part is not None
        }


def outline(value: object) -> list[str]:
    """The texts, whole numbers and ids in it. Times are left out, since they differ by attempt."""
    return sorted(
        f"{held.path!r} {key!r} {part!r}"
        for held in _walk([value])
        for key, part in held.parts.items()
        if isinstance(part, str | int | UUID | Decimal | Enum | PurePath)
        or isinstance(held.holder, set | frozenset)
    )


def is_frozen(value: object) -> bool:
    """Whether nothing in it can change, but for the inside of a library's objects."""
    return all(
        isinstance(held.holder, tuple | frozenset)
        or getattr(getattr(held.holder, "__dataclass_params__", None), "frozen", False)
        or getattr(held.holder, "model_config", {}).get("frozen", False)
        for held in _walk(value)
    )


def dump(value: Any, places: dict[int, Path] | None = None) -> Any:
    try:
        return _dump(value, places or {})
    except RecursionError:
        raise Unstorable(f"a {type(value).__name__} that holds itself") from None


def load(stored: Any, root: object = None) -> Any:
    if not isinstance(stored, dict):
        return stored
    ((name, data),) = cast("dict[str, Any]", stored).items()
    if name == "at":
        return _at(root, load(data))
    kind: Any = _find_class(name)
    if kind in (float, bytes):
        return float(data) if kind is float else bytes.fromhex(data)
    if kind is datetime:
        time = datetime.fromisoformat(data[0])
        return time.astimezone(ZoneInfo(data[1])) if data[1] else time
    if kind in _MAPPINGS:
        return kind({load(key, root): load(part, root) for key, part in data})
    if kind in _COLLECTIONS or _is_named_tuple(kind):
        return getattr(kind, "_make", kind)(load(part, root) for part in data)
    if not _is_record(kind):
        return TypeAdapter[Any](kind).validate_json(data)
    record, state = kind.__new__(kind), load(data, root)
    if isinstance(record, BaseModel):
        record.__setstate__(state)
    else:
        for key, part in state.items():
            object.__setattr__(record, key, part)
    return record


def _dump(value: Any, places: dict[int, Path]) -> Any:
    kind: Any = value.__class__
    name = f"{kind.__module__}:{kind.__qualname__}"
    if kind in _PLAIN:
        return {name: repr(value)} if kind is float and not math.isfinite(value) else value
    if id(value) in places:
        return {"at": _dump(places[id(value)], {})}
    if kind is bytes:
        return {name: value.hex()}
    if kind is datetime:
        return {name: [value.isoformat(), getattr(value.tzinfo, "key", None)]}
    if kind in _MAPPINGS:
        return {name: [[_dump(key, places), _dump(part, places)] for key, part in value.items()]}
    if (kind in _COLLECTIONS or _is_named_tuple(kind)) and not getattr(value, "maxlen", None):
        return {name: [_dump(part, places) for part in value]}
    if _is_record(kind):
        state = value.__getstate__() if isinstance(value, BaseModel) else _attributes(value)
        return {name: _dump(state, places)}
    with suppress(Exception):
        adapter = TypeAdapter[Any](kind)
        text = adapter.dump_json(value).decode()
        if adapter.validate_json(text) == value:
            return {name: text}
    raise Unstorable(f"a {kind.__name__}")


def _walk(root: object) -> Iterator[_Held]:
    home = type(root).__module__.partition(".")[0]
    left, seen = deque[tuple[Any, Path, bool]]([(root, (), False)]), set[int]()
    while left:
        value, path, is_internal = left.popleft()
        kind = cast("type[Any]", type(value))
        if id(value) in seen:
            continue
        seen.add(id(value))
        if not (_is_container(value) or _is_record(kind)):
            # An application that is installed has classes that look like a library's.
            if kind.__module__.partition(".")[0] != home or home in sys.stdlib_module_names:
                continue
            is_internal = True
        parts = _parts(value)
        yield _Held(value, path, parts, is_internal)
        left += [
            (part, (*path, key), is_internal or _is_private(value, key))
            for key, part in parts.items()
            if type(part) not in _PLAIN
        ]


def _parts(value: Any) -> dict[Any, Any]:
    kind = cast("type[Any]", type(value))
    if issubclass(kind, dict):
        return dict(value)
    if issubclass(kind, _COLLECTIONS):
        return dict.fromkeys(value) if hasattr(kind, "union") else dict(enumerate(list(value)))
    is_users = _is_users(kind)
    return {k: part for k, part in _attributes(value).items() if is_users or k[0] != "_"}


def _attributes(value: Any) -> dict[str, Any]:
    found: dict[str, Any] = dict(getattr(value, "__dict__", {}))
    if isinstance(value, BaseModel):
        return found | (value.__pydantic_extra__ or {}) | (value.__pydantic_private__ or {})
    for kind in inspect.getmro(value.__class__):
        for name, slot in vars(kind).items():
            if inspect.ismemberdescriptor(slot) and not name.endswith("__"):
                with suppress(AttributeError):
                    found[name] = slot.__get__(value)
    found.pop("__orig_class__", None)
    return found


def _differences(held: _Held) -> Iterator[tuple[Any, Any, bool]]:
    """Each key with its new part, and whether it is gone. A list's part is all from there on."""
    before, now = held.parts, _parts(held.holder)
    keys = [key for key, part in now.items() if key not in before or not _is(before[key], part)]
    gone = [key for key in before if key not in now]
    if not isinstance(held.holder, list | deque):
        yield from ((key, now[key], False) for key in keys)
        yield from ((key, None, True) for key in gone)
    elif keys or gone:
        start = min(keys + gone)
        yield start, [*now.values()][start:], False


def _is(before: object, now: object) -> bool:
    return before is now or (type(before) is type(now) and type(now) in _PLAIN and before == now)


def _at(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key] if _is_container(value) else getattr(value, key)
    return value


def _is_container(value: object) -> bool:
    return isinstance(value, (dict, *_COLLECTIONS))


def _put(holder: Any, key: Any, part: list[Any]) -> None:
    """With no part, the key is removed."""
    kind = cast("type[Any]", type(holder))
    if issubclass(kind, list | deque):
        while len(holder) > key:
            holder.pop()
        holder.extend(part[0])
    elif issubclass(kind, set):
        (holder.add if part else holder.discard)(key)
    elif issubclass(kind, dict):
        holder.__setitem__(key, *part) if part else holder.pop(key, None)
    elif not part:
        delattr(holder, key)
    elif isinstance(holder, BaseModel) and key not in vars(holder):
        setattr(holder, key, *part)
    else:
        object.__setattr__(holder, key, *part)
        getattr(holder, "__pydantic_fields_set__", set[str]()).add(key)


def _is_private(holder: object, key: Any) -> bool:
    return not _is_container(holder) and key.startswith("_")


def _is_named_tuple(kind: type[Any]) -> bool:
    return hasattr(kind, "_make") and issubclass(kind, tuple)


@lru_cache(maxsize=1024)
def _is_record(kind: type[Any]) -> bool:
    """Whether its attributes are all that there is to it."""
    if kind is SimpleNamespace or dataclasses.is_dataclass(kind) or issubclass(kind, BaseModel):
        return True
    bases = [each for each in kind.__mro__[:-1] if each.__module__ not in ("abc", "typing")]
    return bool(bases) and all(map(_is_users, bases))


@lru_cache(maxsize=1024)
def _is_users(kind: type[Any]) -> bool:
    package = kind.__module__.partition(".")[0]
    if package == "__main__":
        return True
    if package == "graphfold" or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return not (file.startswith(_LIBRARIES) or "site-packages" in file)


def _find_class(name: str) -> type[Any]:
    module, _, path = name.partition(":")
    with suppress(KeyError):
        found: object = sys.modules[module]
        for part in path.split("."):
            found = vars(found)[part]
        return _as_class(found, name)
    # One that a function defined, or a generic model. The newest is the agent's.
    kinds: list[type[Any]] = [object]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    for kind in reversed(kinds):
        if kind.__qualname__ == path and kind.__module__ == module:
            return kind
    return _as_class(None, name)


def _as_class(found: object, name: str) -> type[Any]:
    if not isinstance(found, type):
        raise ImportError(f"A step stored a {name}, and no such class is imported. Import it.")
    return found


# By id: each object that a step has changed in this process, and the attempt that first did.
_changed: dict[int, tuple[object, "weakref.ref[Any]"]] = {}


def _note_changed(holder: object, attempt: "weakref.ref[Any]") -> None:
    key = id(holder)
    if key not in _changed:
        with suppress(TypeError):
            holder = weakref.ref(holder, lambda _: _changed.pop(key, None))
        _changed[key] = holder, attempt


def _drop_unused() -> None:
    """A list or a dict has no weak references, so it is kept until nothing else refers to it."""
    for key, row in _changed.copy().items():
        if type(row[0]) is not weakref.ref and sys.getrefcount(row[0]) <= 2:
            _changed.pop(key, None)
