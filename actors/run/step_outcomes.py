"""A step's options, what a call of its function came to, and the error that the agent then sees."""

import contextlib
import sys
from functools import lru_cache
from typing import Any, NamedTuple

from ...eventlog.errors import GraphError
from ...eventlog.events import RetryPolicy
from ...eventlog.limits import check_choice, check_seconds
from ...eventlog.payloads import check_type, decode_value, encode_value
from ...projections.content.failures import (
    ErrorDetails,
    Failure,
    decode_error,
    encode_failure,
    failure_of,
    leaves_of,
)
from ...projections.content.journal import Recorded
from ..protocol.work import check_retry
from .errors import StepFailed, standing_verdict, verdict_of

_MAX_ATTRIBUTE_BYTES = 16 * 1024
# Those of built-in errors are not in `vars`.
_BUILT_IN_ATTRIBUTES = ("errno", "strerror", "filename", "filename2")
_UNICODE_ATTRIBUTES = ("encoding", "reason", "start", "end")
# Python gives these a meaning of their own wherever they are raised.
_NEVER_BASES = (StopIteration, StopAsyncIteration, BaseExceptionGroup, StepFailed)


class StepOptions(NamedTuple):
    type: Any = None
    is_confirm: bool = False
    retry: RetryPolicy | None = None
    timeout: float | None = None


_PLAIN = StepOptions()


def check_options(name: str, type: Any, replay: str, retry: object, timeout: object) -> StepOptions:
    if type is None and replay == "safe" and retry is None and timeout is None:
        return _PLAIN
    if type is not None:
        check_type(type, f"the result of step {name!r}")
    return StepOptions(
        type,
        check_choice(replay, "replay", ("safe", "confirm")) == "confirm",
        None if retry is None else check_retry(retry),
        None if timeout is None else check_seconds(timeout, "the step's timeout", positive=True),
    )


def outcome_of(
    name: str, value: object, error: Exception | None, options: StepOptions, standing: str | None
) -> tuple[Recorded, Exception | None]:
    """With the error behind a failure. `standing` names an inner failure that no try can cure."""
    if error is None:
        try:
            what = f"the result of step {name!r}"
            return Recorded("step", "done", encode_value(value, what, options.type)), None
        except Exception as refusal:
            # Its effect has happened, so another try would only repeat it.
            return Recorded("step", "failed", encode_failure(failure_of(refusal)), True), refusal
    verdict = verdict_of(error) if standing is None else standing_verdict(error, standing)
    payload = encode_failure(verdict.failure, _details_of(error))
    is_unknown = options.is_confirm and not verdict.fatal and verdict.retry_after is None
    return Recorded("step", "failed", payload, *verdict[1:], is_unknown), error


def next_delay(recorded: Recorded, options: StepOptions, tries: int) -> float | None:
    """The seconds until the next try, or None if this one was the last."""
    policy, is_final = options.retry, recorded.fatal or recorded.outcome_unknown
    if policy is None or recorded.outcome == "done" or is_final or tries >= policy.attempts:
        return None
    return policy.delay_after(tries - 1) if recorded.retry_after is None else recorded.retry_after


def failure_from(name: str, recorded: Recorded) -> StepFailed:
    """It is made from the stored form the first time too, so a replay cannot differ."""
    stored = decode_error(recorded.payload or b"")
    failure = Failure(stored.type, stored.message, stored.traceback)
    return rebuilt(name, failure, recorded.fatal, recorded.retry_after, stored.details)


def rebuilt(
    name: str,
    failure: Failure,
    fatal: bool,
    retry_after: float | None,
    details: ErrorDetails | None,
) -> StepFailed:
    """An instance of the nearest of the original's classes that is imported, and has subclasses."""
    error = StepFailed(name, failure, fatal, retry_after)
    if details is None:
        return error
    ours = vars(error).copy()
    names = details.classes
    for original in filter(None, (_find_class(*names[place:]) for place in range(len(names)))):
        with contextlib.suppress(Exception):
            error = _new(_subclass_of(original))
            break
    for attribute, value in {**ours, **details.attributes, "args": tuple(details.args)}.items():
        with contextlib.suppress(AttributeError, TypeError):  # Its class has a property for it.
            object.__setattr__(error, attribute, value)
    vars(error).update(failure=failure, stored=(name, failure, fatal, retry_after, details))
    return error


def _new(kind: type[StepFailed]) -> StepFailed:
    """Calls no constructor of the host's."""
    built_in: Any = next(each for each in kind.__mro__[3:] if each.__module__ == "builtins")
    return built_in.__new__(kind)


@lru_cache(maxsize=256)
def _subclass_of(original: type[Exception]) -> type[StepFailed]:
    return type(original.__name__, (StepFailed, original), {"__module__": StepFailed.__module__})


def _details_of(error: Exception) -> ErrorDetails | None:
    alone = leaves[0] if len(leaves := leaves_of(error)) == 1 else error
    if isinstance(alone, StepFailed):
        return alone.stored[-1]
    if not isinstance(alone, Exception):
        return None
    classes = [
        f"{each.__module__}:{each.__qualname__}"
        for each in type(alone).__mro__
        if issubclass(each, Exception)
        and not (issubclass(each, _NEVER_BASES) or issubclass(StepFailed, each))
    ]
    found = {name: value for name, value in vars(alone).items() if not name.startswith("_")}
    if isinstance(alone, OSError):
        found |= {name: getattr(alone, name) for name in _BUILT_IN_ATTRIBUTES}
    if isinstance(alone, UnicodeError):
        found |= {
            name: getattr(alone, name) for name in _UNICODE_ATTRIBUTES if hasattr(alone, name)
        }
    if isinstance(alone, GraphError):
        found.pop("reason", None)  # It stays `step_failed`.
    elif "reason" in found and not _comes_back(reason := found["reason"]):
        # Or else `step_failed` would show through.
        found["reason"] = failure_of(reason).message if isinstance(reason, Exception) else None
    args = list(alone.args)
    return ErrorDetails(
        classes,
        args if _comes_back(args) else [failure_of(alone).message],
        {name: value for name, value in found.items() if _comes_back(value)},
    )


def _comes_back(value: object) -> bool:
    try:
        payload = encode_value(value, "an error's attribute")
        stored = decode_value(payload)
        is_small = len(payload or b"") <= _MAX_ATTRIBUTE_BYTES
        return is_small and type(stored) is type(value) and bool(stored == value)
    except Exception:
        return False


def _find_class(name: str, *bases: str) -> type[Exception] | None:
    """Imports nothing. Of several with that name, one with those bases is preferred."""
    module, _, path = name.partition(":")

    def has_bases(kind: type[Exception]) -> bool:
        return {f"{k.__module__}:{k.__qualname__}" for k in kind.__mro__}.issuperset(bases)

    named: list[type[Exception]] = []
    with contextlib.suppress(KeyError, TypeError):
        found: object = sys.modules[module]
        for part in path.split("."):
            found = vars(found)[part]
        if isinstance(found, type) and issubclass(found, Exception):
            if has_bases(found):
                return found
            named.append(found)
    # One that a function defined, or that came to a worker by value. The newest is the agent's.
    kinds: list[type[Exception]] = [Exception]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    named += [k for k in reversed(kinds) if (k.__module__, k.__qualname__) == (module, path)]
    return next(filter(has_bases, named), named[0] if named else None)
