"""One attempt, as an executor sees it: what to run, and how to report."""

import asyncio
import contextlib
import itertools
import threading
from collections.abc import Awaitable, Callable, Generator, Mapping
from typing import Any, cast

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.limits import check_number, check_optional_id
from ...projections.content.failures import Failure, ReadPayload
from ...projections.content.reports import TERMINAL_EVENT_ID, Report, encode_report
from ...projections.content.values import (
    failures_of,
    instruction_and_args,
    instruction_of,
    outputs_of,
    prompt_of,
    value_of,
)
from ..coordinator.messages import Reported, Task
from ..runtime.replies import Replies, Reply, awaited
from .agents import Fatal, RetryAfter

# An emitter may be about two windows ahead of the log.
_WINDOW_EVENTS = 256
_BYTES_PER_EVENT = 16 * 1024

OnDurable = Callable[[], object] | None


class Channel(msgspec.Struct, frozen=True):
    """An activation's way to the log and to the coordinator."""

    read: ReadPayload
    send: Callable[[Reported], None]
    replies: Replies


class Credit:
    """Awaiting it waits until the log has caught up. The value is on its way either way."""

    def __init__(self, reply: Reply | None = None) -> None:
        self._reply = reply

    def __await__(self) -> Generator[Any, None, None]:
        if self._reply is not None:
            with contextlib.suppress(GraphError):  # The system has ended, and the run is cancelled.
                yield from awaited(self._reply).__await__()


_NO_WAIT = Credit()


class Activation:
    """Content is read from the log when it is asked for. Only the first report of an end counts."""

    def __init__(self, task: Task, channel: Channel, event_prefix: str = "") -> None:
        claimed = task.claim.event
        self.graph_id = task.graph_id
        self.work_id = claimed.work_id
        self.agent = task.node.spec.agent
        self.operator_id = claimed.operator_id
        self.session_id = claimed.session_id
        self.intent_id = claimed.intent_id
        self.turn_id = claimed.turn_id
        self.run_id = claimed.run_id
        self.attempt = task.attempt
        self._task = task
        self._channel = channel
        self._event_prefix = event_prefix
        self._serials = itertools.count(1)
        self._window_lock = threading.Lock()
        self._window = 0
        self._last_window: Reply | None = None

    @property
    def instruction(self) -> str:
        return instruction_of(self._task.node, self._channel.read)

    @property
    def args(self) -> Any:
        return instruction_and_args(self._task.node, self._channel.read)[1]

    @property
    def key(self) -> str | None:
        item = self._task.node.item
        return None if item is None else item.key

    @property
    def item(self) -> Any:
        item = self._task.node.item
        return None if item is None else value_of(item.source, self._channel.read)

    @property
    def inputs(self) -> Mapping[str, Any]:
        return outputs_of(self._task.inputs, self._channel.read)

    @property
    def failures(self) -> dict[str, Failure]:
        return failures_of(self._task.inputs, self._channel.read)

    @property
    def prompt(self) -> str:
        task = self._task
        return prompt_of(task.node, task.claim, task.inputs, self._channel.read)

    def emit(
        self,
        value: object,
        key: str | None = None,
        partial: bool = False,
        *,
        event_id: str | None = None,
    ) -> Awaitable[None]:
        """Commit a record, or a partial event. An `event_id` that the run has seen is dropped."""
        event_id = f"key:{key}" if key is not None else self._event_id(event_id)
        what = f"the value that {self.work_id!r} emitted"
        return self._stream(
            encode_report(event_id, "partial" if partial else "emitted", value, key, what)
        )

    def note(self, value: object, *, event_id: str | None = None) -> Awaitable[None]:
        what = f"the note of {self.work_id!r}"
        return self._stream(encode_report(self._event_id(event_id), "noted", value, None, what))

    def complete(self, output: object = None, *, on_durable: OnDurable = None) -> None:
        """`on_durable` is called once the log has the outcome, or has refused it as late."""
        try:
            what = f"the output of {self.work_id!r}"
            report = encode_report(TERMINAL_EVENT_ID, "completed", output, None, what)
        except BaseException as error:
            # The work itself is done, so another attempt would only repeat it.
            self.fail(error, fatal=True, on_durable=on_durable)
        else:
            self._channel.send(Reported(self._task.ticket, report, on_durable))

    def fail(
        self,
        error: BaseException | str,
        *,
        fatal: bool = False,
        retry_after: float | None = None,
        on_durable: OnDurable = None,
    ) -> None:
        """A `Fatal` or a `RetryAfter` sets the matching argument by itself."""
        causes = _leaves(error)
        if len(causes) == 1:
            error = causes[0]
        report = encode_report(TERMINAL_EVENT_ID, "failed", error)
        if isinstance(error, RetryAfter):
            retry_after = error.seconds
        elif retry_after is not None:
            retry_after = check_number(retry_after, "retry_after")
        fatal = fatal or any(isinstance(cause, Fatal) for cause in causes)
        report = msgspec.structs.replace(report, fatal=fatal, retry_after=retry_after)
        self._channel.send(Reported(self._task.ticket, report, on_durable))

    def interrupted(self, *, on_durable: OnDurable = None) -> None:
        """The attempt is over, with an unknown outcome: it was stopped, or its worker was lost."""
        self._channel.send(Reported(self._task.ticket, None, on_durable))

    def _event_id(self, given: str | None) -> str:
        checked = check_optional_id(given, "the event id")
        return checked or f"{self._event_prefix}{self.attempt}.{next(self._serials)}"

    def _stream(self, report: Report) -> Credit:
        channel, receipt, earlier = self._channel, None, None
        with self._window_lock:
            self._window += 1 + len(report.payload or b"") // _BYTES_PER_EVENT
            if self._window >= _WINDOW_EVENTS:
                with contextlib.suppress(GraphError):
                    receipt = channel.replies.new()
                self._window, earlier, self._last_window = 0, self._last_window, receipt
            channel.send(Reported(self._task.ticket, report, receipt))
        if earlier is None:
            return _NO_WAIT
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            earlier.exception()
        return Credit(earlier)

    def __repr__(self) -> str:
        return f"<attempt {self.attempt} of {self.work_id!r} in graph {self.graph_id!r}>"


def _leaves(error: BaseException | str) -> list[BaseException | str]:
    """A TaskGroup wraps whatever its tasks raise."""
    if isinstance(error, BaseExceptionGroup):
        parts = cast("BaseExceptionGroup[BaseException]", error).exceptions
        return [leaf for part in parts for leaf in _leaves(part)]
    return [error]
