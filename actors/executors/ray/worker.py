"""The Ray task that runs one attempt, through the same local executor as a host would use."""

import asyncio
import itertools
import os
import pickle
import threading
from collections.abc import Awaitable, Mapping
from concurrent.futures import Future
from functools import cache
from types import SimpleNamespace
from typing import Any, cast

import ray

from ....projections.content.failures import Failure
from ....projections.content.reports import TERMINAL_EVENT_ID, Report, encode_report
from ...coordinator.messages import Reported, Task
from ...runtime.loop import Loop
from ...runtime.replies import Reply
from ..activation import Activation, Channel, Credit
from ..agents import Agent
from ..local import LocalExecutor
from .messages import INTERRUPTED, AttemptKey, Content, weight_of

# Ray's own annotations are too partial for strict checking.
api: Any = ray

# A run that ends sooner than this is spared the call that listens for a stop.
_QUICK_SECONDS = 0.02
# An emitter waits once this much has not left for the keeper.
_WINDOW = 256


def run_attempt(
    keeper_name: tuple[str, str], key: AttemptKey, agent: str, code: bytes, content: bytes
) -> list[Report]:
    """Returns the reports that the keeper does not have yet. The last one is the outcome."""
    executor = _executor_for(agent, code)
    activation = _RemoteActivation(key, agent, pickle.loads(content))
    try:
        keeper = _keeper_named(*keeper_name)
        # Unlike `ray.get`, waiting on a future does not lend the task's CPUs to other tasks.
        if not keeper.begin.remote(key).future().result():
            return [INTERRUPTED]
        executor.run_claimed_intent(activation)
        return _relay(keeper, key, executor, activation)
    except BaseException:
        # Ray would give this process to another task while the agent still ran in it.
        os._exit(1)


@cache
def _keeper_named(name: str, namespace: str) -> Any:
    """Looked up once, which costs less than a handle that travels with every task."""
    return api.get_actor(name, namespace)


@cache
def _executor_for(agent: str, code: bytes) -> LocalExecutor:
    """One for the life of the process, so that an agent keeps its clients and its event loop."""
    return LocalExecutor({agent: Agent(pickle.loads(code))}, Loop())


def _relay(
    keeper: Any, key: AttemptKey, executor: LocalExecutor, activation: "_RemoteActivation"
) -> list[Report]:
    outbox = activation.outbox
    if not outbox.ended.wait(_QUICK_SECONDS):
        stop: Future[None] = keeper.await_stop.remote(key).future()
        stop.add_done_callback(lambda _: outbox.ask_to_stop())
    while True:
        reports, has_ended, must_stop = outbox.take()
        if has_ended:
            return reports
        if must_stop:
            executor.stop_session(activation.session_id)
        if reports:
            keeper.report.remote(key, reports).future().result()


class _Outbox:
    """From the agent's threads to the task's."""

    def __init__(self) -> None:
        self.ended = threading.Event()
        self._changed = threading.Condition()
        self._reports: list[Report] = []
        self._weight = 0
        self._must_stop = False
        self._taken: Reply | None = None

    def put(self, report: Report) -> Reply | None:
        """Returns what to wait for, if the window is full."""
        with self._changed:
            if self.ended.is_set():
                return None
            self._reports.append(report)
            self._weight += weight_of(report)
            if report.event_id == TERMINAL_EVENT_ID:
                self.ended.set()
            elif self._weight >= _WINDOW and self._taken is None:
                self._taken = Future()
                self._taken.set_running_or_notify_cancel()
            self._changed.notify()
            return self._taken

    def ask_to_stop(self) -> None:
        with self._changed:
            self._must_stop = True
            self._changed.notify()

    def take(self) -> tuple[list[Report], bool, bool]:
        """Waits for reports or a stop. Also says whether the run has ended, and must stop."""
        with self._changed:
            self._changed.wait_for(lambda: self._reports or self._must_stop)
            taken = self._reports, self.ended.is_set(), self._must_stop
            if self._taken is not None:
                self._taken.set_result(None)
            self._reports, self._weight, self._must_stop, self._taken = [], 0, False, None
            return taken


class _RemoteActivation(Activation):
    """An activation with no log at hand. Values are checked here, where the agent sees errors."""

    def __init__(self, key: AttemptKey, agent: str, content: Content) -> None:
        self.graph_id, self.work_id, self.run_id, self.attempt = key
        self.agent = agent
        self.session_id = content.session_id
        self.outbox = _Outbox()
        self._content = content
        self._numbers = itertools.count(1)
        # All that `complete`, `fail` and `interrupted` need, so that their rules apply unchanged.
        self._task = cast("Task", SimpleNamespace(ticket=0))
        self._channel = cast("Channel", SimpleNamespace(send=self._on_end))

    @property
    def instruction(self) -> str:
        return self._content.instruction

    @property
    def args(self) -> Any:
        return self._content.args

    @property
    def key(self) -> str | None:
        return self._content.key

    @property
    def item(self) -> Any:
        return self._content.item

    @property
    def inputs(self) -> Mapping[str, Any]:
        return self._content.inputs

    @property
    def failures(self) -> dict[str, Failure]:
        return self._content.failures

    @property
    def prompt(self) -> str:
        return self._content.prompt

    def emit(
        self,
        value: object,
        key: str | None = None,
        partial: bool = False,
        *,
        event_id: str | None = None,
    ) -> Awaitable[None]:
        facet = "partial" if partial else "emitted"
        what = f"the value that {self.work_id!r} emitted"
        return self._put(encode_report(event_id or self._next_id(), facet, value, key, what))

    def note(self, value: object, *, event_id: str | None = None) -> Awaitable[None]:
        what = f"the note of {self.work_id!r}"
        return self._put(encode_report(event_id or self._next_id(), "noted", value, None, what))

    def _on_end(self, message: Reported) -> None:
        self.outbox.put(message.report or INTERRUPTED)

    def _next_id(self) -> str:
        """Numbered here, so that a later host may feed the same reports to the log again."""
        return f"{self.attempt}.{next(self._numbers)}"

    def _put(self, report: Report) -> Credit:
        taken = self.outbox.put(report)
        if taken is not None:
            try:
                asyncio.get_running_loop()
            except RuntimeError:
                taken.result()
        return Credit(taken)
