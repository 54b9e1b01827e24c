"""Times, counts and values in the words that the commands and the report share."""

from collections.abc import Mapping, Sequence, Sized
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Literal, cast

_NAMES_LISTED = 3
_EPOCH = datetime.fromtimestamp(0, UTC)


def utc(time: float) -> str:
    try:
        moment = _EPOCH + timedelta(seconds=time)
    except (OverflowError, ValueError):  # A retry can be due after the year 9999.
        return f"{time:g} s after 1970"
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def joined(*parts: str | Literal[False] | None) -> str:
    """The parts that are not empty, on one line."""
    return " · ".join(part for part in parts if part)


def amounts(named: Mapping[str, float], limits: Mapping[str, float] | None = None) -> str:
    """Such as "usd 0.4 of 5, tokens 900"."""
    limits = limits or {}
    return ", ".join(
        f"{name} {Decimal(str(named.get(name, 0))):,f}"
        + (f" of {Decimal(str(limits[name])):,f}" if name in limits else "")
        for name in {**named, **limits}
    )


def some_names(names: Sequence[str]) -> str:
    listed, more = ", ".join(names[:_NAMES_LISTED]), len(names) - _NAMES_LISTED
    return f"{listed} and {more:,} more" if more > 0 else listed


def kind_of_value(value: object) -> str:
    """Tells apart the values that print alike, such as None and "", or 123 and "123"."""
    if value is None:
        return "None, no value"
    if isinstance(value, bool):
        return "a boolean"
    if isinstance(value, int | float):
        return "a number"
    if isinstance(value, str):
        blank = ", all white space" if value.isspace() else ""
        return f"text of {plural(len(value), 'character')}{blank}" if value else "empty text"
    kind, part = ("a list", "value") if isinstance(value, list) else ("an object", "key")
    return f"{kind} of {plural(len(cast('Sized', value)), part)}"
