"""Running agents in this process: plain functions on threads, async ones on an event loop."""

import asyncio
import contextlib
import contextvars
import os
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

from ...eventlog.storage.reader import EventLog
from ..coordinator.messages import Inspection
from ..runtime.callers import Caller, current_caller
from ..runtime.loop import Loop, is_async
from ..runtime.workers import Workers
from .activation import Activation
from .agents import Agent, Fatal
from .protocol import OperatorRequest
from .run import Run

_RunKey = tuple[Path | None, str, str]
# A thread carries its run under this name, where a system that reopens the log can see it too.
_RUN_OF_THREAD = "graphfold_run"
_POLL_SECONDS = 0.02
_LONG_TEXT = 100_000


class _Job:
    def __init__(self, activation: Activation, log_path: Path | None, system: object) -> None:
        self.caller = Caller(system, activation.graph_id, activation.agent)
        self.activation = activation
        self.key = (log_path, activation.session_id, activation.run_id)
        self.run = Run(activation)
        self.is_cancelled = False
        self.task: asyncio.Task[Any] | None = None


class LocalExecutor:
    """None of its methods blocks or runs host code, so the coordinator calls them directly."""

    def __init__(
        self, agents: Mapping[str, Agent], loop: Loop, system: object = None, patience: float = 20.0
    ) -> None:
        """An attempt waits `patience` seconds for one that was given up on to really end."""
        self.agents = agents
        self._async_agents = {name for name, agent in agents.items() if is_async(agent.function)}
        self._loop = loop
        self._system = system
        self._patience = patience
        self._log_path: Path | None = None
        self._async_runs: set[_RunKey] = set()
        self._pid = os.getpid()
        self._threads = Workers("agent")
        self._encoder = Workers("encoder", limit=1)
        self._lock = threading.Lock()
        self._jobs: dict[str, _Job] = {}

    def attach(self, log: EventLog) -> None:
        self._log_path = log.path.resolve()

    def provision_operator(self, request: OperatorRequest) -> str | None:
        return request.session_id if request.agent in self.agents else None

    def run_claimed_intent(self, activation: Activation) -> None:
        job, function = (
            _Job(activation, self._log_path, self._system),
            self.agents[activation.agent].function,
        )
        with self._lock:
            running = self._jobs.get(activation.session_id)
            if running is not None and (running.key, running.run.attempt) == (
                job.key,
                job.run.attempt,
            ):
                return
            self._jobs[activation.session_id] = job
        try:
            if activation.agent in self._async_agents:
                self._loop.spawn(
                    partial(self._await, job, partial(function, job.run)),
                    partial(self._end, job, activation.interrupted),
                )
            else:
                self._threads.submit(partial(self._call, job, function))
        except BaseException:
            self._forget(job)
            raise

    def stop_session(self, session_id: str, reason: str | None = None) -> None:
        job = self._jobs.get(session_id)
        if job is not None:
            job.is_cancelled = True
            job.run.cancelled.set()
            if job.task is not None:
                with contextlib.suppress(RuntimeError):  # The host has closed its loop.
                    self._loop.call(job.task.cancel)

    def inspect(self, activation: Activation) -> Inspection:
        """Threads and tasks die with their process."""
        return "unknown"

    def close(self) -> None:
        for session_id in list(self._jobs):
            self.stop_session(session_id)
        self._threads.close()
        self._encoder.close()

    def _call(self, job: _Job, function: Callable[[Run], object]) -> None:
        current_caller.set(job.caller)
        thread = vars(threading.current_thread())
        try:
            for _ in self._while_predecessor_runs(job) if job.run.attempt > 1 else ():
                time.sleep(_POLL_SECONDS)
            thread[_RUN_OF_THREAD] = job.key
            try:
                output = None if job.is_cancelled else function(job.run)
            finally:
                del thread[_RUN_OF_THREAD]
            if hasattr(
                type(output), "__await__"
            ):  # Such as from a lambda around an async function.
                self._loop.spawn(
                    partial(self._await, job, lambda: output),
                    partial(self._end, job, job.activation.interrupted),
                    contextvars.copy_context(),
                )
                return
        except BaseException as error:
            self._leave_forked_child(error)
            self._end(job, partial(job.activation.fail, error))
        else:
            self._leave_forked_child(None)
            self._end(job, partial(job.activation.complete, output))

    async def _await(self, job: _Job, start: Callable[[], object]) -> None:
        current_caller.set(job.caller)
        task = job.task = asyncio.current_task()
        try:
            for _ in self._while_predecessor_runs(job) if job.run.attempt > 1 else ():
                await asyncio.sleep(_POLL_SECONDS)
            self._async_runs.add(job.key)
            try:
                output = None if job.is_cancelled else await cast("Awaitable[object]", start())
            finally:
                self._async_runs.discard(job.key)
        except BaseException as error:
            self._leave_forked_child(error)
            # A cancellation from outside, as when the host's loop shuts down, is not its fault.
            if isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling():
                self._end(job, job.activation.interrupted)
            else:
                self._end(job, partial(job.activation.fail, error))
        else:
            self._leave_forked_child(None)
            end = partial(self._end, job, partial(job.activation.complete, output))
            # Only a string is safe to encode elsewhere: other tasks may change a list or a dict.
            if isinstance(output, str) and len(output) > _LONG_TEXT:
                self._encoder.submit(end)
            else:
                end()

    def _while_predecessor_runs(self, job: _Job) -> Iterator[None]:
        """A thread cannot be killed, so it may outlive its attempt, and even its system."""
        deadline = time.monotonic() + self._patience
        while not job.is_cancelled and (
            job.key in self._async_runs
            or any(vars(thread).get(_RUN_OF_THREAD) == job.key for thread in threading.enumerate())
        ):
            if time.monotonic() > deadline:
                raise Fatal(
                    "the thread of an earlier attempt did not return and is still running, so the "
                    "work is not retried beside it. Have the agent watch run.cancelled."
                )
            yield

    def _end(self, job: _Job, report: Callable[[], None]) -> None:
        # The next attempt may come the moment that this one is reported.
        self._forget(job)
        job.caller.agent = None  # A task that it left behind has no slot to lend.
        if job.is_cancelled:
            job.activation.interrupted()
        else:
            report()

    def _forget(self, job: _Job) -> None:
        with self._lock:
            if self._jobs.get(job.activation.session_id) is job:
                del self._jobs[job.activation.session_id]

    def _leave_forked_child(self, error: BaseException | None) -> None:
        """A child that an agent forked has no actors to return to."""
        if os.getpid() != self._pid:
            code = error.code if isinstance(error, SystemExit) else error
            os._exit(code if isinstance(code, int) else int(code is not None))
