"""One attempt, as an executor sees it: what to run, and how to report."""

import contextlib
from collections.abc import Awaitable, Generator

import msgspec

from ...eventlog.limits import Duration, check_seconds
from ...projections.content.reports import TERMINAL_EVENT_ID, Report, encode_report
from .attempt import Attempt
from .channel import OnDurable
from .durable import DurableCalls
from .errors import Again, Cancelled, Skip, only, standing_verdict, verdict_of
from .run import Run, run_scope


class Activation(DurableCalls):
    """Content is read from the log when it is asked for. Only the first report of an end counts.

    A wait that is not over raises `Suspended`. After that, `complete` and `fail` both report that
    the run waits, so an executor catches `BaseException` and passes it to `fail`.
    """

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        identity = attempt.identity
        self.operator_id, self.session_id = identity.operator_id, identity.session_id
        self.intent_id, self.turn_id = identity.intent_id, identity.turn_id

    @contextlib.contextmanager
    def running(self) -> Generator[Run]:
        """Give the `Run` to call an agent with, and report whatever the block raises.

        Inside the block it is `current_run()`. Call `complete` with the agent's output.
        """
        run = Run(self._attempt)
        self._attempt.enter(run)
        self._attempt.mark_called()
        try:
            with run_scope(run, None):
                yield run
        except BaseException as error:
            self.fail(error)

    def emit(
        self,
        value: object,
        key: str | None = None,
        partial: bool = False,
        *,
        event_id: str | None = None,
    ) -> Awaitable[None]:
        """Send a record, or a partial event. An `event_id` that the run has seen is dropped.

        It is not durable on return, but by the time that a later step or the run's end is.
        """
        facet = "partial" if partial else "emitted"
        return self._attempt.reporter.report(facet, value, key, event_id)

    def note(self, value: object, *, event_id: str | None = None) -> Awaitable[None]:
        """Send a value that is never routed. It becomes durable as an emitted one does."""
        return self._attempt.reporter.report("noted", value, None, event_id)

    def complete(self, output: object = None, *, on_durable: OnDurable = None) -> None:
        """`on_durable` is called once the log has the outcome, or has refused it as late."""
        self._attempt.mark_returned()
        self._attempt.close(None)
        try:
            what = f"the output of {self.work_id!r}"
            report = encode_report(TERMINAL_EVENT_ID, "completed", output, None, what)
        except BaseException as error:
            # The work itself is done, so another attempt would only repeat it.
            self.fail(error, fatal=True, on_durable=on_durable)
        else:
            self._attempt.end(report, on_durable)

    def fail(
        self,
        error: BaseException | str,
        *,
        fatal: bool = False,
        retry_after: Duration | None = None,
        on_durable: OnDurable = None,
    ) -> None:
        """A `Fatal` or a `RetryAfter` sets the matching argument by itself, and a `Skip` skips."""
        self._attempt.mark_returned()
        if (report := _as_a_return(error)) is not None:
            self._attempt.close(None)
            self._attempt.end(report, on_durable)
            return
        standing = self._attempt.close(error) if isinstance(error, BaseException) else None
        verdict = verdict_of(error) if standing is None else standing_verdict(error, standing)
        delay = verdict.retry_after
        if delay is None and retry_after is not None:
            delay = check_seconds(retry_after, "retry_after")
        report = encode_report(TERMINAL_EVENT_ID, "failed", verdict.failure)
        fatal = fatal or verdict.fatal
        report = msgspec.structs.replace(report, fatal=fatal, retry_after=delay)
        self._attempt.end(report, on_durable)

    def interrupted(self, *, on_durable: OnDurable = None) -> None:
        """The attempt is over, with an unknown outcome: it was stopped, or its worker was lost."""
        self._attempt.end(None, on_durable)

    def __repr__(self) -> str:
        return f"<attempt {self.attempt} of {self.work_id!r} in graph {self.graph_id!r}>"


def _as_a_return(error: BaseException | str) -> Report | None:
    """The end that it stands for, if it is no failure."""
    if (again := only(Again, error)) is not None:
        report = encode_report(TERMINAL_EVENT_ID, "completed")
        return msgspec.structs.replace(report, again=again.payload)
    if only(Cancelled, error) is not None:
        return encode_report(TERMINAL_EVENT_ID, "cancelled")
    skip = only(Skip, error)
    return skip and encode_report(TERMINAL_EVENT_ID, "skipped", skip.message)
