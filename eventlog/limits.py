"""Limits on what may be written, and the checks that enforce them."""

import re
import reprlib
from collections.abc import Mapping
from datetime import datetime, timedelta
from decimal import Decimal
from numbers import Real
from typing import TypeVar

from .errors import GraphError

Choice = TypeVar("Choice", bound=str)
Duration = float | timedelta

MAX_ID_CHARS = 256
MAX_KEY_CHARS = 8_192
# The id of an item or a child holds those of all that it is part of.
MAX_WORK_REF_CHARS = 1 << 20
MAX_JOURNAL_NAMES = 250_000
MAX_CALL_DEPTH = 200
MAX_EARLY_ANSWERS = 1_000
MAX_BACKLOG = 100_000
MAX_LABELS = 16
MAX_REASON_CHARS = 4_000
MAX_VALUE_BYTES = 16 * 1024 * 1024
MAX_VALUE_DEPTH = 128
MAX_WORK_PER_UPDATE = 100_000
MAX_INPUTS = 100_000
MAX_CALL_BYTES = 128 << 20
# A whole call, saved as UTF-16.
MAX_WORK_FILE_BYTES = 2 * MAX_CALL_BYTES
# An instruction and args at their limit fit, with each character escaped to six.
MAX_LINE_BYTES = 16 * MAX_VALUE_BYTES
MAX_SAFE_INTEGER = 2**53 - 1

_NOT_IN_AN_ID = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def check_id(value: object, what: str, max_chars: int = MAX_ID_CHARS) -> str:
    if type(value) is str and 0 < len(value) <= max_chars and value.isprintable():
        return value
    if not isinstance(value, str):
        problem = f"is of type {type(value).__name__}"
    elif not 0 < len(value) <= max_chars:
        problem = f"has {len(value)} characters"
    elif _NOT_IN_AN_ID.search(value):
        problem = "holds a control character or a lone surrogate"
    else:
        return str.__str__(value)  # A subclass, such as an enum member, cannot be encoded.
    raise GraphError(
        "invalid_id",
        f"{what} {_shown(value)} {problem}. "
        f"Use a string of 1 to {max_chars:,} printable characters.",
    )


def check_work_ref(value: object, what: str = "the work id") -> str:
    """The id of existing work. That of an item or a child is longer than a host's own."""
    return check_id(value, what, MAX_WORK_REF_CHARS)


def check_optional_id(value: object, what: str) -> str | None:
    return None if value is None else check_id(value, what)


def check_reason(value: object, what: str = "the reason") -> str:
    if not isinstance(value, str):
        problem = f"is of type {type(value).__name__}"
    elif len(value) > MAX_REASON_CHARS:
        problem = f"has {len(value):,} characters"
    elif _SURROGATE.search(value):
        problem = "holds a lone surrogate"
    else:
        return str.__str__(value)
    raise GraphError(
        "invalid_reason", f"{what} {problem}. Use text of at most {MAX_REASON_CHARS:,} characters."
    )


def check_count(value: object, what: str, least: int = 1) -> int:
    if type(value) is not int or not least <= value <= MAX_SAFE_INTEGER:
        raise invalid(what, value, f"an integer from {least} to 2^53 - 1")
    return value


def check_number(value: object, what: str, *, positive: bool = False) -> float:
    if isinstance(value, (float, int)) and type(value) is not bool:
        above_least = value > 0 if positive else value >= 0
        if above_least and value <= MAX_SAFE_INTEGER:  # NaN fails both comparisons.
            return float(value)
    raise invalid(what, value, f"a finite number {'above 0' if positive else 'from 0 up'}")


def check_seconds(value: object, what: str, *, positive: bool = False) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    return check_number(seconds, what, positive=positive)


def check_time(value: object, what: str) -> float:
    if not isinstance(value, datetime):
        return check_number(value, what)
    if value.utcoffset() is None:
        raise invalid(what, str(value), "a time with a time zone, or seconds since 1970")
    return max(value.timestamp(), 0.0)


def check_amounts(amounts: Mapping[str, object]) -> dict[str, float]:
    """Spending or limits, by name."""
    return {
        check_id(name, "the name of an amount"): check_number(
            float(value)
            if not isinstance(value, int) and isinstance(value, Decimal | Real)
            else value,
            f"the amount {name!r}",
        )
        for name, value in amounts.items()
    }


def check_choice(value: object, what: str, choices: tuple[Choice, ...]) -> Choice:
    if not isinstance(value, str) or value not in choices:
        raise invalid(what, value, "one of " + ", ".join(map(repr, choices)))
    return choices[choices.index(value)]


def invalid(what: str, value: object, wanted: str) -> GraphError:
    return GraphError("invalid_argument", f"{what} is {_shown(value)}. Pass {wanted}.")


def message_too_large(what: str, limit: int, remedy: str = "Split it up.") -> GraphError:
    problem = f"{what} is over the limit of {limit:,} bytes between processes"
    return GraphError("message_too_large", f"{problem}. {remedy}")


def out_of_memory(who: str, what: str) -> GraphError:
    return GraphError(
        "out_of_memory",
        f"{who} has too little memory for {what}. "
        "Split it up, or raise that process's memory limit (ulimit -v).",
    )


def _shown(value: object) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:
        return "a huge integer"
