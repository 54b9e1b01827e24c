"""What a typed value is made of, and how a fault in one names its place.

pydantic and numpy are not imported here: whoever holds one of their values has imported them.
"""

import dataclasses
import sys
from typing import Any

import msgspec

_SHOWN_KEY_CHARS = 40
_SHOWN_CHARS = 400


class Fault(Exception):
    """What is wrong with one part of a value."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        self.problem = problem
        self.remedy = remedy
        # From the inside out.
        self.path: list[str | int] = []

    def at(self, place: str | int) -> "Fault":
        self.path.append(place)
        return self

    def __str__(self) -> str:
        parts = (part[:_SHOWN_KEY_CHARS] if isinstance(part, str) else part for part in self.path)
        where = "".join(f"[{part!r}]" for part in reversed(list(parts)))
        return brief(self.problem) + (f" at {brief(where)}" if where else "")


class NotJson(Fault):
    pass


class Changed(Fault):
    pass


class Misfit(Fault):
    pass


def misfit_from(error: Any) -> Misfit:
    """pydantic's own message takes many lines, and may begin with a whole schema."""
    if not is_subclass(class_of(error), "pydantic_core", "ValidationError"):
        return Misfit(str(error))
    first, *others = error.errors(include_url=False, include_input=False)
    misfit = Misfit(first["msg"] + (f" (the first of {len(others) + 1} faults)" if others else ""))
    misfit.path = list(reversed(first["loc"]))
    return misfit


def brief(text: str) -> str:
    """A library's message may quote a key or a value of any length."""
    half = _SHOWN_CHARS // 2
    return text if len(text) <= _SHOWN_CHARS else f"{text[:half]}...{text[-half:]}"


def name_of(kind: object) -> str:
    if not isinstance(kind, type):
        return brief(repr(kind))
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def class_of(value: object) -> Any:
    return type(value)


def is_subclass(kind: object, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and base in getattr(kind, "__mro__", ())


def is_model(kind: object) -> bool:
    return is_subclass(kind, "pydantic.main", "BaseModel")


def is_root_model(kind: object) -> bool:
    return getattr(kind, "__pydantic_root_model__", False)


def is_record(kind: Any) -> bool:
    """Whether it is a class with named fields."""
    return issubclass(class_of(kind), type) and (
        hasattr(kind, "__dataclass_fields__")
        or hasattr(kind, "__attrs_attrs__")
        or is_model(kind)
        or issubclass(kind, msgspec.Struct)
    )


def has_own_schema(kind: object) -> bool:
    """Whether a class that is no model tells pydantic how to write and read it."""
    return hasattr(kind, "__get_pydantic_core_schema__") and not is_model(kind)


def without_arguments(kind: Any) -> Any:
    """pydantic makes `Page[int]` a subclass of `Page`, but holds their values to be equal."""
    return getattr(kind, "__pydantic_generic_metadata__", {}).get("origin") or kind


def fields_of(record: Any) -> dict[str, Any]:
    """The fields that have a value, by name, with a model's extra ones."""
    kind = class_of(record)
    if is_model(kind):
        held: dict[str, Any] = record.__dict__
        declared = {name: held[name] for name in kind.__pydantic_fields__ if name in held}
        return declared | (record.__pydantic_extra__ or {})
    if isinstance(record, msgspec.Struct):
        names = record.__struct_fields__
    elif dataclasses.is_dataclass(record):
        names = [field.name for field in dataclasses.fields(record)]
    else:
        names = [field.name for field in kind.__attrs_attrs__]
    found = ((name, getattr(record, name, msgspec.UNSET)) for name in names)
    return {name: item for name, item in found if item is not msgspec.UNSET}
