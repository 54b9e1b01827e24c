"""What an agent is called with."""

import contextlib
import threading
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from typing import Any, NoReturn, cast

from ...eventlog.errors import GraphError
from ...eventlog.payloads import encode_value
from ..runtime.callers import running_run
from .attempt import Attempt
from .durable import DurableCalls
from .errors import Again, Fatal
from .fake import FakeChannel, fake_attempt

# Gives a context to enter around a run's agent or, with a step's name, around that step's function.
RunWrapper = Callable[["Run", str | None], contextlib.AbstractContextManager[object]]


_NOTHING = contextlib.nullcontext()


class Run(DurableCalls):
    """`run_id` is the same in every attempt. `idempotency_key` also outlasts a `graph.retry`."""

    # Set by `@agent`.
    _argument_type: Any = None
    _has_default = False

    def __init__(self, attempt: Attempt, wrappers: Sequence[RunWrapper] = ()) -> None:
        super().__init__(attempt)
        self._wrappers = wrappers

    @classmethod
    def fake(
        cls,
        *,
        instruction: str = "",
        args: object = None,
        inputs: Mapping[str, object] | None = None,
        item: object = None,
        answers: Mapping[str, object] | None = None,
        messages: Sequence[object] | Mapping[str | None, Sequence[object]] = (),
        cancel_at: str | None = None,
    ) -> "Run":
        """A run with no log, for a unit test of an agent.

        Steps just call, and sleeps return at once. A wait reads `answers`, and times out if it has
        a timeout and no answer. A call reads its children's outputs there, as a dict by id.
        A receive takes from `messages`: those of the mailbox, or lists by topic. `again` raises
        `Suspended`, whose `args[0]` is its argument. What is named `cancel_at` raises `Cancelled`.
        """
        channel = FakeChannel(answers or {}, messages, cancel_at)
        return cls(fake_attempt(instruction, args, inputs or {}, item, channel))

    def _step_scope(self, name: str) -> contextlib.AbstractContextManager[object]:
        is_current = not self._wrappers and running_run.get() is self
        return _NOTHING if is_current else run_scope(self, name)

    @property
    def cancelled(self) -> threading.Event:
        """Set when the run should stop: on a stop, a timeout, a pause or a close."""
        return self._attempt.progress.cancelled

    def emit(self, value: object, key: str | None = None, partial: bool = False) -> Awaitable[None]:
        """Send a value to the log before the run ends. With a `key`, it feeds `each` work.

        It is not durable on return, awaited or not. It is once a later step has returned, before
        the run's end is, and before any other work or subscriber sees it.

        A thread waits here if the log falls behind. An async agent awaits the result for that.
        """
        return self._attempt.reporter.report("partial" if partial else "emitted", value, key)

    def stream_text(self, text: str) -> Awaitable[None]:
        """A partial emit of text. Within a step, pieces that follow within 40 ms are joined."""
        return self._attempt.reporter.stream_text(text)

    def note(self, value: object) -> Awaitable[None]:
        """Log a value that is never routed. It becomes durable as an emitted one does."""
        return self._attempt.reporter.report("noted", value)

    def again(self, arg: object = None) -> NoReturn:
        """End as a return does, and start the agent afresh with that argument, in a new graph.

        The handle, labels, budget and untaken messages carry over. The history does not.
        """
        if (step := self.current_step) is not None:
            problem = f"run.again() is inside step {step!r}. Return from the step first."
            raise GraphError("wait_inside_step", problem)
        if not self._attempt.identity.may_start_again:
            raise Fatal(
                f"run.again() needs a run that system.start began. {self.work_id!r} is none."
            )
        kind = None if arg is None and self._has_default else self._argument_type
        payload = encode_value(arg, "the argument of run.again()", kind)
        raise Again(arg, payload or b"null")

    def __repr__(self) -> str:
        return f"<Run: attempt {self.attempt} of {self.work_id!r} in graph {self.graph_id!r}>"


def current_run() -> Run | None:
    """The run that this thread or task belongs to. It is kept in a context variable."""
    return cast("Run | None", running_run.get())


@contextlib.contextmanager
def run_scope(run: Run, step: str | None) -> Generator[None]:
    """Make the run current, inside its wrappers. They cannot swallow an exception."""
    outer, error = running_run.get(), None
    running_run.set(run)
    try:
        with contextlib.ExitStack() as stack:
            for wrapper in run._wrappers:  # pyright: ignore[reportPrivateUsage]
                stack.enter_context(wrapper(run, step))
            try:
                yield
            except BaseException as raised:
                error = raised
                raise
        if error is not None:
            raise error
    finally:
        running_run.set(outer)
