"""Errors as the log keeps them."""

import traceback
from collections.abc import Callable
from typing import Any, Self, cast

import msgspec

from ...eventlog.limits import invalid

# Reads the payload at a position, given its digest.
ReadPayload = Callable[[int, bytes | None], bytes | None]

_MAX_PART_CHARS = 100_000


class Failure(str):
    """An error from the log. It reads as "Type: message", and has the parts as attributes."""

    type: str
    message: str
    traceback: str

    def __new__(cls, type: str, message: str = "", traceback: str = "") -> Self:
        failure = super().__new__(cls, f"{type}: {message}" if message else type)
        failure.type, failure.message, failure.traceback = type, message, traceback
        return failure

    def __getnewargs__(self) -> tuple[str, str, str]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.type, self.message, self.traceback


# Ends the message of an error that a failure which stands has caused.
REDO_HINT = "No retry runs it again: redo the work, from that step or an earlier one.)"
STOPPED = Failure("Stopped", "the work was stopped")


def failure_of(error: object) -> Failure:
    if isinstance(error, Failure):
        return Failure(*map(_storable, (error.type, error.message, error.traceback)))
    if isinstance(error, str):
        return Failure("Error", _storable(error))
    if not isinstance(error, BaseException):
        raise invalid("the error", error, "an exception or a string")
    message = _message_of(error)
    if (causes := leaves_of(error))[0] is not error:
        named = dict.fromkeys(Failure(type(each).__name__, _message_of(each)) for each in causes)
        message = f"{message}: {'; '.join(named)}"
    try:
        trace = "".join(traceback.format_exception(error))
    except BaseException:  # An exception is host code too, and its run must still end.
        frames = traceback.walk_tb(error.__traceback__)
        trace = "".join(f'  File "{f.f_code.co_filename}", line {line}\n' for f, line in frames)
    return Failure(type(error).__name__, _storable(message), _storable(trace))


def leaves_of(error: BaseException | str) -> list[BaseException | str]:
    """The errors in an exception group, such as a TaskGroup raises, or else the error itself."""
    leaves, left = list[BaseException | str](), [error]
    while left:  # A loop, since groups can be nested deeper than Python's stack.
        if isinstance(part := left.pop(), BaseExceptionGroup):
            left += reversed(cast("BaseExceptionGroup[BaseException]", part).exceptions)
        else:
            leaves.append(part)
    return leaves


def _message_of(error: object) -> str:
    try:
        return str(error)
    except BaseException:
        return "(its __str__ raised)"


class ErrorDetails(msgspec.Struct, frozen=True):
    """What it takes to raise a step's error again. `classes` begins with its own."""

    classes: list[str]
    args: list[Any]
    attributes: dict[str, Any]


class StoredError(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    type: str
    message: str
    traceback: str
    details: ErrorDetails | None = None


decode_error = msgspec.json.Decoder(StoredError).decode


def encode_failure(failure: Failure, details: ErrorDetails | None = None) -> bytes:
    error = StoredError(failure.type, failure.message, failure.traceback, details)
    return msgspec.json.encode(error)


def decode_failure(payload: bytes | None) -> Failure:
    """A cancelled run leaves no error of its own."""
    if payload is None:
        return STOPPED
    error = decode_error(payload)
    return Failure(error.type, error.message, error.traceback)


def _storable(text: str) -> str:
    """An error must always fit in the log, whatever it holds."""
    if len(text) > _MAX_PART_CHARS:
        kept = _MAX_PART_CHARS // 2 - 1
        text = f"{text[:kept]}…{text[-kept:]}"
    return text.encode(errors="backslashreplace").decode()
