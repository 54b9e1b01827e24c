"""The exceptions that steer a run, and what an error that leaves an agent means for its work."""

import asyncio
import contextlib
import sys
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ...eventlog.errors import GraphError
from ...eventlog.limits import Duration, check_reason, check_seconds
from ...projections.content.failures import REDO_HINT, ErrorDetails, Failure, failure_of, leaves_of

E = TypeVar("E", bound=BaseException)

# What a step's failure can be.
_CAUGHT = (Exception, asyncio.CancelledError)


class Fatal(GraphError):
    """Raised by an agent to fail its work without a retry."""

    def __init__(self, message: object = "") -> None:
        super().__init__("fatal", str(message))
        self.args = (self.message,)


class RetryAfter(GraphError):
    """Raised by an agent to name the delay before its next attempt. This spends an attempt."""

    def __init__(self, seconds: Duration) -> None:
        self.seconds = check_seconds(seconds, "RetryAfter's seconds")
        super().__init__("retry_after", f"try again in {self.seconds:g} s")
        self.args = (self.seconds,)


class Skip(GraphError):
    """Raised by an agent to end its work as skipped, which is no failure."""

    def __init__(self, reason: str = "") -> None:
        super().__init__("skipped", check_reason(reason, "the reason for Skip"))
        self.args = (self.message,)


class Cancelled(GraphError):
    """Raised once by a step or a wait of a run that was cancelled. Clean up, and let it pass.

    The step has not run. Later steps and waits do, and the work then ends as cancelled.
    """

    def __init__(self, message: str = "the run was cancelled") -> None:
        super().__init__("cancelled", message)
        self.args = (self.message,)


class StepFailed(GraphError):
    """Raised by a step whose function raised `failure`, now or in an earlier attempt.

    It is also an instance of the original's class, with its message and those of its attributes
    that can be stored. Only the first time is the original itself its `__cause__`.
    """

    # Of a step with `replay="confirm"`, whose effect may have happened all the same.
    outcome_unknown = False

    def __init__(
        self, name: str, failure: Failure, fatal: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__("step_failed", failure.message)
        self.name = name
        self.failure = failure
        self.fatal = fatal
        self.retry_after = retry_after
        # The original's attributes may hide those above.
        self.stored: tuple[str, Failure, bool, float | None, ErrorDetails | None]
        self.stored = name, failure, fatal, retry_after, None

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(
                f"{type(self).__name__} has no {name!r} here. An error that leaves a step keeps "
                "only attributes that are plain data, so read others inside the step."
            )

    def __str__(self) -> str:
        return self.failure.message

    def __repr__(self) -> str:
        return f"<step {self.stored[0]!r} failed: {self.failure}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuilt, self.stored


class Suspended(BaseException):
    """Unwinds a run that has to wait. Let it pass: the run waits even if it is caught."""


class Again(Suspended):
    """Unwinds a run that has called `again`. `payload` is the JSON of the argument."""

    def __init__(self, arg: object, payload: bytes) -> None:
        super().__init__(arg)
        self.payload = payload


class Verdict(NamedTuple):
    """An error as the log keeps it, and what it says about a retry."""

    failure: Failure
    fatal: bool
    retry_after: float | None


def verdict_of(error: BaseException | str) -> Verdict:
    """In an exception group, any fatal error is fatal, and the longest delay counts."""
    causes = leaves_of(error)
    alone = causes[0] if len(causes) == 1 else error
    fatal, delays = False, list[float]()
    for cause in causes:
        is_fatal, delay = isinstance(cause, Fatal), None
        if isinstance(cause, StepFailed):
            is_fatal, delay = cause.stored[2:4]
        elif isinstance(cause, RetryAfter):
            delay = cause.seconds
        fatal |= is_fatal
        if delay is not None:
            delays.append(delay)
    failure = alone.failure if isinstance(alone, StepFailed) else failure_of(alone)
    return Verdict(failure, fatal, max(delays, default=None))


def standing_verdict(error: BaseException | str, name: str) -> Verdict:
    """For an error that a failure which stands has caused, and would cause again."""
    failure = verdict_of(error).failure
    is_unknown = any(isinstance(e, StepFailed) and e.outcome_unknown for e in leaves_of(error))
    message = (
        f"{failure.message} (The failure of {name!r} stands, since the run went on from it. "
        + ("Its effect may have happened all the same, so find out first. " if is_unknown else "")
        + REDO_HINT
    )
    return Verdict(Failure(failure.type, message.lstrip(), failure.traceback), True, None)


def only(kind: type[E], error: BaseException | str) -> E | None:
    """The error's first of that kind, if it holds nothing else."""
    causes = leaves_of(error)
    found = [cause for cause in causes if isinstance(cause, kind)]
    return found[0] if len(found) == len(causes) else None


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
def _subclass_of(original: type[BaseException]) -> type[StepFailed]:
    return type(original.__name__, (StepFailed, original), {"__module__": StepFailed.__module__})


def _find_class(name: str, *bases: str) -> type[BaseException] | None:
    """Imports nothing. Of several with that name, one with those bases is preferred."""
    module, _, path = name.partition(":")

    def has_bases(kind: type[BaseException]) -> bool:
        return {f"{k.__module__}:{k.__qualname__}" for k in kind.__mro__}.issuperset(bases)

    named: list[type[BaseException]] = []
    with contextlib.suppress(KeyError, TypeError):
        found: object = sys.modules[module]
        for part in path.split("."):
            found = vars(found)[part]
        if isinstance(found, type) and issubclass(found, _CAUGHT):
            if has_bases(found):
                return found
            named.append(found)
    # One that a function defined, or that came to a worker by value. The newest is the agent's.
    kinds: list[type[BaseException]] = [*_CAUGHT]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    named += [k for k in reversed(kinds) if (k.__module__, k.__qualname__) == (module, path)]
    return next(filter(has_bases, named), named[0] if named else None)
