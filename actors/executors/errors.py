"""The exceptions that steer a run, and what an error that leaves an agent means for its work."""

from typing import NamedTuple

from ...eventlog.errors import GraphError
from ...eventlog.limits import check_number, check_reason
from ...projections.content.failures import Failure, failure_of, leaves_of


class Fatal(GraphError):
    """Raised by an agent to fail its work without a retry."""

    def __init__(self, message: object = "") -> None:
        super().__init__("fatal", str(message))
        self.args = (self.message,)


class RetryAfter(GraphError):
    """Raised by an agent to name the delay before its next attempt. This spends an attempt."""

    def __init__(self, seconds: float) -> None:
        self.seconds = check_number(seconds, "RetryAfter's seconds")
        super().__init__("retry_after", f"try again in {self.seconds:g} s")
        self.args = (self.seconds,)


class Skip(GraphError):
    """Raised by an agent to end its work as skipped, which is no failure."""

    def __init__(self, reason: str = "") -> None:
        super().__init__("skipped", check_reason(reason, "the reason for Skip"))
        self.args = (self.message,)


class StepFailed(GraphError):
    """Raised by a step whose function raised `failure`, now or in an earlier attempt.

    Only the first time is the original exception its `__cause__`.
    """

    def __init__(
        self, name: str, failure: Failure, fatal: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__("step_failed", f"step {name!r} failed: {failure}")
        self.name = name
        self.failure = failure
        self.fatal = fatal
        self.retry_after = retry_after
        self.args = (name, failure, fatal, retry_after)


class Suspended(BaseException):
    """Unwinds a run that has to wait. Let it pass: the run waits even if it is caught."""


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
        fatal |= isinstance(cause, Fatal) or (isinstance(cause, StepFailed) and cause.fatal)
        if isinstance(cause, RetryAfter):
            delays.append(cause.seconds)
        elif isinstance(cause, StepFailed) and cause.retry_after is not None:
            delays.append(cause.retry_after)
    failure = alone.failure if isinstance(alone, StepFailed) else failure_of(alone)
    return Verdict(failure, fatal, max(delays, default=None))


def skip_in(error: BaseException | str) -> Skip | None:
    """The error's Skip, if it holds nothing else."""
    causes = leaves_of(error)
    skips = [cause for cause in causes if isinstance(cause, Skip)]
    return skips[0] if len(skips) == len(causes) else None
