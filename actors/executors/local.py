"""Running agents in this process: plain functions on threads, async ones on an event loop."""

import asyncio
import contextlib
import contextvars
import os
import signal
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

from ...eventlog.storage.reader import EventLog
from ..protocol.messages import Inspection
from ..run.activation import Activation
from ..run.agents import Agent
from ..run.durable import attempt_of
from ..run.errors import Fatal
from ..run.run import Run, RunWrapper, run_scope
from ..runtime.callers import Caller, current_caller, running_run
from ..runtime.loop import Loop, is_async
from ..runtime.mailbox import Loan, this_thread
from ..runtime.workers import Workers
from .executor import OperatorRequest

_RunKey = tuple[str, str, str]
_POLL_SECONDS = 0.02
_LONG_TEXT = 100_000

# The runs whose code is still running. A thread cannot be killed, so it may outlive its system.
_running: dict[_RunKey, "_Job"] = {}
os.register_at_fork(after_in_child=_running.clear)


class _Job:
    def __init__(self, activation: Activation, run: Run, key: _RunKey, system: object) -> None:
        self.caller = Caller(system, activation.graph_id, activation.agent)
        self.activation = activation
        self.attempt = attempt_of(activation)
        self.key = key
        self.run = run
        self.is_cancelled = False
        # Held by whichever comes first: its thread or task, or a stop.
        self.taken = threading.Lock()
        self.task: asyncio.Task[Any] | None = None
        # The wrappers, from the agent's call to its return.
        self.scope: contextlib.AbstractContextManager[None] | None = None
        # How things stood when the agent returned.
        self.ended_cancelled = False
        self.error: BaseException | None = None

    def report(self, output: object) -> None:
        error, self.error = self.error, None
        if self.ended_cancelled:
            self.activation.interrupted()
        elif error is None:
            self.activation.complete(output)
        else:
            self.activation.fail(error)


class LocalExecutor:
    never_blocks = True
    reports_agent_calls = True

    def __init__(
        self,
        agents: Mapping[str, Agent],
        loop: Loop,
        system: object = None,
        patience: float = 20.0,
        wrappers: Sequence[RunWrapper] = (),
    ) -> None:
        """An attempt waits `patience` seconds for one that was given up on to really end."""
        self.agents = agents
        self._async_agents = {name for name, agent in agents.items() if is_async(agent.function)}
        self._loop = loop
        self._system = system
        self._patience = patience
        self._wrappers = wrappers
        self._log_path = ""
        self._pid = os.getpid()
        self._threads = Workers("agent")
        self._encoder = Workers("encoder", limit=1)
        self._lock = threading.Lock()
        self._jobs: dict[str, _Job] = {}

    def attach(self, log: EventLog) -> None:
        self._log_path = str(log.path.resolve())

    def provision_operator(self, request: OperatorRequest) -> str | None:
        return request.session_id if request.agent in self.agents else None

    def run_claimed_intent(self, activation: Activation) -> None:
        function = self.agents[activation.agent].function
        key = (self._log_path, activation.session_id, activation.run_id)
        run = Run(attempt_of(activation), tuple(self._wrappers))
        job = _Job(activation, run, key, self._system)
        with self._lock:
            known = self._jobs.get(activation.session_id)
            if known is not None and (known.key, known.run.attempt) == (key, activation.attempt):
                return
            self._jobs[activation.session_id] = job
        job.attempt.around_end = partial(self._forget, job)
        if activation.agent in self._async_agents:
            start = partial(self._start_task, job, function)
            self._loop.spawn(start, partial(self._withdraw, job))
        else:
            self._threads.submit(partial(self._start_thread, job, function))

    def stop_session(self, session_id: str, reason: str | None = None) -> None:
        job = self._jobs.get(session_id)
        if job is not None:
            job.is_cancelled = True
            job.attempt.progress.stop()
            if job.task is not None:
                self._loop.call(job.task.cancel)
            self._withdraw(job)

    def inspect(self, activation: Activation) -> Inspection:
        """Threads and tasks die with their process."""
        return "unknown"

    def close(self) -> None:
        for session_id in list(self._jobs):
            self.stop_session(session_id)
        self._threads.close()
        self._encoder.close()

    def _withdraw(self, job: _Job) -> None:
        """End a job that still waits for its thread or its loop."""
        if job.taken.acquire(blocking=False):
            job.activation.interrupted()

    def _start_thread(self, job: _Job, function: Callable[[Run], object]) -> None:
        if not job.taken.acquire(blocking=False):
            return
        this_thread.may_be_lent = True
        # A wrapper may reset a context variable only in the very context that set it.
        context = contextvars.copy_context() if self._wrappers else None
        pending = (
            self._call(job, function) if context is None else context.run(self._call, job, function)
        )
        if pending is not None:
            go_on = partial(self._await, job, pending)
            context = contextvars.copy_context() if context is None else context
            self._loop.spawn(go_on, job.activation.interrupted, context)

    def _call(self, job: _Job, function: Callable[[Run], object]) -> Awaitable[object] | None:
        """Gives what is left to await, as from a lambda around an async function."""
        try:
            if _running.setdefault(job.key, job) is not job:
                for _ in self._while_predecessor_runs(job):
                    time.sleep(_POLL_SECONDS)
            output = self._enter(job, function)
        except BaseException as error:
            self._leave(job, error)
            job.report(None)
            return None
        if hasattr(type(output), "__await__"):
            return cast("Awaitable[object]", output)
        self._leave(job, None)
        job.report(output)
        return None

    async def _start_task(self, job: _Job, function: Callable[[Run], object]) -> None:
        async def call() -> object:
            for _ in self._while_predecessor_runs(job):
                await asyncio.sleep(_POLL_SECONDS)
            pending = self._enter(job, function)
            return None if pending is None else await cast("Awaitable[object]", pending)

        if job.taken.acquire(blocking=False):
            await self._await(job, call())

    async def _await(self, job: _Job, pending: Awaitable[object]) -> None:
        task = job.task = cast("asyncio.Task[Any]", asyncio.current_task())
        if job.attempt.progress.lane is not None:  # It was called on a thread.
            job.attempt.enter(job.run)
        if job.is_cancelled:  # The stop came before there was a task to cancel.
            task.cancel()
        try:
            output = await pending
        except BaseException as error:
            self._leave(job, error)
            is_ours = job.attempt.progress.ending and isinstance(error, asyncio.CancelledError)
            if job.is_cancelled or is_ours or not self._came_from_the_host(error, task):
                job.report(None)
            else:
                self._loop.after_cancel(job.activation.interrupted)
                if not isinstance(error, Exception | asyncio.CancelledError):
                    raise
        else:
            self._leave(job, None)
            # Only a string is safe to encode elsewhere: other tasks may change a list or a dict.
            if isinstance(output, str) and len(output) > _LONG_TEXT:
                self._encoder.submit(partial(job.report, output))
            else:
                job.report(output)

    def _came_from_the_host(self, error: BaseException, task: asyncio.Task[Any]) -> bool:
        """Whether the error is the host's way of shutting down, and so no fault of the agent's."""
        if isinstance(error, asyncio.CancelledError) and task.cancelling():
            return True
        if isinstance(error, SystemExit):  # A signal's handler runs in the midst of any task.
            handler = getattr(signal.getsignal(signal.SIGTERM), "__code__", None)
            if any(f.f_code is handler for f, _ in traceback.walk_tb(error.__traceback__)):
                return True
        return self._loop.has_ended and not isinstance(error, SystemExit | KeyboardInterrupt)

    def _while_predecessor_runs(self, job: _Job) -> Iterator[None]:
        deadline = time.monotonic() + self._patience
        while not job.is_cancelled and _running.setdefault(job.key, job) is not job:
            earlier = _running.get(job.key)
            if earlier is not None and earlier.task and earlier.task.get_loop().is_closed():
                _running.pop(job.key, None)
            elif time.monotonic() > deadline:
                raise Fatal(
                    "the thread of an earlier attempt did not return and is still running, so the "
                    "work is not retried beside it. Have the agent watch run.cancelled."
                )
            yield

    def _enter(self, job: _Job, function: Callable[[Run], object]) -> object:
        if job.is_cancelled:
            return None
        current_caller.set(job.caller)
        running_run.set(job.run)
        if self._wrappers:
            scope = run_scope(job.run, None)
            scope.__enter__()
            job.scope = scope
        job.attempt.enter(job.run)
        job.attempt.mark_called()
        return function(job.run)

    def _leave(self, job: _Job, error: BaseException | None) -> None:
        """The agent has returned or raised this very moment."""
        job.attempt.mark_returned()
        job.ended_cancelled, job.error = job.is_cancelled, error
        if os.getpid() != self._pid:  # A child that an agent forked has no actors to return to.
            code = error.code if isinstance(error, SystemExit) else error
            os._exit(code if isinstance(code, int) else int(code is not None))
        if job.scope is not None:
            try:
                if error is None:
                    job.scope.__exit__(None, None, None)
                else:
                    job.scope.__exit__(type(error), error, error.__traceback__)
            except BaseException as raised:
                job.error = raised

    def _forget(self, job: _Job) -> Loan:
        """Called just before its end is sent, as the next attempt may come at once."""
        with self._lock:
            if self._jobs.get(job.activation.session_id) is job:
                del self._jobs[job.activation.session_id]
        if _running.get(job.key) is job:
            del _running[job.key]
        job.caller.agent = None  # A task that it left behind has no slot to lend.
        return Loan(until=lambda: self._jobs)  # Among many jobs, the actors' batches save more.
