"""One attempt, as an executor sees it: what to run, and how to report."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Generator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from ...eventlog.limits import check_number, check_optional_id
from ...projections.content.failures import Failure
from ...projections.content.reports import TERMINAL_EVENT_ID, Report, encode_report
from ..coordinator import run_requests as requests
from .channel import Channel, OnDurable
from .content import Content, Identity
from .durable import DurableCalls
from .errors import skip_in, verdict_of
from .progress import AttemptProgress
from .steps import Steps

if TYPE_CHECKING:
    from .run import Run


class Attempt:
    """What our own executors use of an activation, beyond its public interface."""

    def __init__(
        self, identity: Identity, content: Content, channel: Channel, event_prefix: str = ""
    ) -> None:
        self.identity = identity
        self.content = content
        self.channel = channel
        self.progress = AttemptProgress(identity.work_id)
        self.before_end: Callable[[], None] | None = None
        self._event_prefix = event_prefix
        self._made_steps: list[Steps] = []
        self._called_at: float | None = None
        self._took: float | None = None

    @property
    def steps(self) -> Steps:
        """Made on first use, since many runs only return. Of two that race, the first stands."""
        if not self._made_steps:
            prefix = f"{self._event_prefix}{self.identity.attempt}."
            self._made_steps.append(Steps(self.progress, self.content, self.channel, prefix))
        return self._made_steps[0]

    def mark_called(self) -> None:
        """The work's timeout counts from the first such call."""
        if self.identity.timeout is not None and self._called_at is None:
            self._called_at = time.monotonic()
            self.channel.send(requests.AgentCalled())

    def mark_returned(self) -> None:
        if self._called_at is not None and self._took is None:
            self._took = time.monotonic() - self._called_at

    def end(self, outcome: Report | None, on_durable: OnDurable) -> None:
        """Report the end once no step is in flight. None is an unknown outcome."""
        self.progress.end(partial(self._send_end, outcome, on_durable))

    def _send_end(self, outcome: Report | None, on_durable: OnDurable) -> None:
        progress, before_end, self.before_end = self.progress, self.before_end, None
        if before_end is not None:
            before_end()
        if outcome is None:
            request = requests.Interrupted()
        elif progress.waits_for:
            request = requests.Suspended(tuple(progress.waits_for), self._took)
        elif self._took is None:
            request = outcome
        else:
            request = msgspec.structs.replace(outcome, took=self._took)
        self.channel.send(request, on_durable)


class Activation(DurableCalls):
    """Content is read from the log when it is asked for. Only the first report of an end counts.

    A wait that is not over raises `Suspended`. After that, `complete` and `fail` both report that
    the run waits, so an executor catches `BaseException` and passes it to `fail`.
    """

    def __init__(self, attempt: Attempt) -> None:
        identity = attempt.identity
        self.graph_id = identity.graph_id
        self.work_id = identity.work_id
        self.agent = identity.agent
        self.operator_id = identity.operator_id
        self.session_id = identity.session_id
        self.intent_id = identity.intent_id
        self.turn_id = identity.turn_id
        self.run_id = identity.run_id
        self.attempt = identity.attempt
        self._attempt = attempt

    @property
    def _steps(self) -> Steps:
        return self._attempt.steps

    @property
    def instruction(self) -> str:
        return self._attempt.content.instruction

    @property
    def args(self) -> Any:
        return self._attempt.content.args

    @property
    def key(self) -> str | None:
        return self._attempt.content.key

    @property
    def item(self) -> Any:
        return self._attempt.content.item

    @property
    def inputs(self) -> Mapping[str, Any]:
        return self._attempt.content.inputs

    @property
    def failures(self) -> dict[str, Failure]:
        return self._attempt.content.failures

    @property
    def prompt(self) -> str:
        return self._attempt.content.prompt

    @contextlib.contextmanager
    def running(self) -> "Generator[Run]":
        """Give the `Run` to call an agent with, and report whatever the block raises.

        Inside the block it is `current_run()`. Call `complete` with the agent's output.
        """
        from .run import Run, run_scope  # That module builds on this one.

        run = Run(self)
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
        event_id = f"key:{key}" if key is not None else self._event_id(event_id)
        what = f"the value that {self.work_id!r} emitted"
        facet = "partial" if partial else "emitted"
        report = encode_report(event_id, facet, value, key, what)
        if report.key is not None:
            self._steps.note_key(report.key)
        return self._steps.stream.put(report)

    def note(self, value: object, *, event_id: str | None = None) -> Awaitable[None]:
        """Send a value that is never routed. It becomes durable as an emitted one does."""
        what = f"the note of {self.work_id!r}"
        report = encode_report(self._event_id(event_id), "noted", value, None, what)
        return self._steps.stream.put(report)

    def complete(self, output: object = None, *, on_durable: OnDurable = None) -> None:
        """`on_durable` is called once the log has the outcome, or has refused it as late."""
        self._attempt.mark_returned()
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
        retry_after: float | None = None,
        on_durable: OnDurable = None,
    ) -> None:
        """A `Fatal` or a `RetryAfter` sets the matching argument by itself, and a `Skip` skips."""
        self._attempt.mark_returned()
        if (skip := skip_in(error)) is not None:
            self._attempt.end(encode_report(TERMINAL_EVENT_ID, "skipped", skip.message), on_durable)
            return
        verdict = verdict_of(error)
        if verdict.retry_after is not None:
            retry_after = verdict.retry_after
        elif retry_after is not None:
            retry_after = check_number(retry_after, "retry_after")
        report = encode_report(TERMINAL_EVENT_ID, "failed", verdict.failure)
        fatal = fatal or verdict.fatal
        report = msgspec.structs.replace(report, fatal=fatal, retry_after=retry_after)
        self._attempt.end(report, on_durable)

    def interrupted(self, *, on_durable: OnDurable = None) -> None:
        """The attempt is over, with an unknown outcome: it was stopped, or its worker was lost."""
        self._attempt.end(None, on_durable)

    def _event_id(self, given: str | None) -> str:
        return check_optional_id(given, "the event id") or next(self._steps.event_ids)

    def __repr__(self) -> str:
        return f"<attempt {self.attempt} of {self.work_id!r} in graph {self.graph_id!r}>"


def attempt_of(activation: Activation) -> Attempt:
    return activation._attempt  # pyright: ignore[reportPrivateUsage]
