"""How the error of a step's function is stored."""

from ...eventlog.errors import GraphError
from ...eventlog.payloads import decode_value, encode_value
from ...projections.content.failures import (
    ErrorDetails,
    Failure,
    decode_error,
    encode_failure,
    failure_of,
    leaves_of,
)
from ...projections.content.journal import Recorded
from .errors import Cancelled, Skip, StepFailed, only, rebuilt, standing_verdict, verdict_of

_MAX_ATTRIBUTE_BYTES = 16 * 1024
# Those of built-in errors are not in `vars`.
_BUILT_IN_ATTRIBUTES = ("errno", "strerror", "filename", "filename2")
_UNICODE_ATTRIBUTES = ("encoding", "reason", "start", "end")
# Python gives these a meaning of their own wherever they are raised.
_NEVER_BASES = (StopIteration, StopAsyncIteration, BaseExceptionGroup, StepFailed)


def failure_of_try(error: BaseException, is_confirm: bool, standing: str | None) -> Recorded:
    """`standing` names an inner failure that no try can cure."""
    verdict = verdict_of(error) if standing is None else standing_verdict(error, standing)
    if steering := only(Skip, error) or only(Cancelled, error):  # There is nothing to try again.
        error, verdict = steering, verdict_of(steering)._replace(fatal=True)
    payload = encode_failure(verdict.failure, _details_of(error))
    is_unknown = is_confirm and not verdict.fatal and verdict.retry_after is None
    return Recorded("step", "failed", payload, *verdict[1:], is_unknown)


def refused_value(refusal: Exception) -> Recorded:
    """The step's effect has happened, so another try would only repeat it."""
    return Recorded("step", "failed", encode_failure(failure_of(refusal)), fatal=True)


def failure_from(name: str, recorded: Recorded) -> StepFailed:
    """It is made from the stored form the first time too, so a replay cannot differ."""
    stored = decode_error(recorded.payload or b"")
    failure = Failure(stored.type, stored.message, stored.traceback)
    return rebuilt(name, failure, recorded.fatal, recorded.retry_after, stored.details)


def _details_of(error: BaseException) -> ErrorDetails | None:
    alone = leaves[0] if len(leaves := leaves_of(error)) == 1 else error
    if isinstance(alone, StepFailed):
        return alone.stored[-1]
    if not isinstance(alone, BaseException):
        return None
    classes = [
        f"{each.__module__}:{each.__qualname__}"
        for each in type(alone).__mro__
        if issubclass(each, BaseException)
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
