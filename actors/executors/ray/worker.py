"""The Ray task that runs one attempt, through the same local executor as a host would use."""

import os
import pickle
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import ray

from ....eventlog.errors import GraphError
from ...protocol.run_messages import Request
from ...run.activation import Activation
from ...run.agents import Agent
from ...run.attempt import Attempt
from ...run.channel import OnDurable
from ...runtime.loop import Loop
from ...runtime.workers import run_on_a_thread
from ..local import LocalExecutor
from . import messages as m

# Ray's own annotations are too partial for strict checking.
api: Any = ray

_Hear = Callable[[Any], None]

# A run that ends sooner than this, and asks nothing, is spared the call that listens.
_QUICK_SECONDS = 0.02


def run_attempt(
    owner_name: tuple[str, str], key: m.AttemptKey, agent: str, code: bytes, content: bytes
) -> list[m.Packed]:
    """Returns the requests that the owner does not have yet. The last one is the attempt's end."""
    executor, channel = _executor_for(agent, code), _WorkerChannel()
    identity, copied = pickle.loads(content)
    try:
        owner = _owner_named(*owner_name)
        # Unlike `ray.get`, waiting on a future does not lend the task's CPUs to other tasks.
        if not owner.begin.remote(key).future().result():
            return [m.INTERRUPTED]
        executor.run_claimed_intent(Activation(Attempt(identity, copied, channel)))
        channel.is_urgent.wait(_QUICK_SECONDS)
        if not channel.has_ended:
            run_on_a_thread(partial(_listen, owner, key, channel))
        while True:
            requests, has_ended, must_stop = channel.take()
            if has_ended:
                return requests
            if must_stop:
                executor.stop_session(identity.session_id)
            if requests:
                owner.report.remote(key, requests).future().result()
    except BaseException:
        # Ray would give this process to another task while the agent still ran in it.
        os._exit(1)


@cache
def _owner_named(name: str, namespace: str) -> Any:
    """Looked up once, which costs less than a handle that travels with every task."""
    return api.get_actor(name, namespace)


@cache
def _executor_for(agent: str, code: bytes) -> LocalExecutor:
    """One for the life of the process, so that an agent keeps its clients and its event loop."""
    return LocalExecutor({agent: Agent(pickle.loads(code))}, Loop())


def _listen(owner: Any, key: m.AttemptKey, channel: "_WorkerChannel") -> None:
    """Pass the owner's replies and its stop on to the run, until the attempt ends."""
    has_stopped = False
    try:
        while (heard := owner.listen.remote(key, has_stopped).future().result()) is not None:
            answers, must_stop = heard
            if must_stop and not has_stopped:
                has_stopped = True
                channel.ask_to_stop()
            for answer in answers:
                channel.settle(answer)
    except BaseException:
        if not channel.has_ended:
            os._exit(1)  # A reply may be lost, and the run would wait for it for ever.


class _WorkerChannel:
    """A run's channel on a worker. The Ray task's own thread takes the requests to the owner."""

    def __init__(self) -> None:
        self.has_ended = False
        # Set once the run has ended, or waits for a reply.
        self.is_urgent = threading.Event()
        self._changed = threading.Condition()
        self._unsent: list[m.Packed] = []
        self._count = 0
        self._replies: dict[int, _Hear] = {}
        self._must_stop = False

    def send(self, request: Request, on_durable: OnDurable = None) -> None:
        self._put(request, None)

    def ask(self, request: Request, hear: _Hear) -> None:
        self._put(request, hear)

    def settle(self, answer: m.PassReply) -> None:
        with self._changed:
            hear = self._replies.pop(answer.number, None)
        if hear is not None and answer.error is not None:
            hear(GraphError(*answer.error))
        elif hear is not None:
            hear(pickle.loads(answer.value) if isinstance(answer.value, bytes) else answer.value)

    def ask_to_stop(self) -> None:
        with self._changed:
            self._must_stop = True
            self._changed.notify()

    def take(self) -> tuple[list[m.Packed], bool, bool]:
        """Wait for requests or a stop. Also says whether the run has ended, and must stop."""
        with self._changed:
            self._changed.wait_for(lambda: self._unsent or self._must_stop)
            taken = self._unsent, self.has_ended, self._must_stop
            self._unsent, self._must_stop = [], False
            return taken

    def _put(self, request: Request, reply: _Hear | None) -> None:
        packed = m.pack(request, reply is not None)
        with self._changed:
            if reply is not None:
                self._replies[self._count] = reply
            if not self.has_ended:
                self._unsent.append(packed)
                self._count += 1
                self.has_ended = m.is_an_end(request)
                self._changed.notify()
            if reply is not None or self.has_ended:
                self.is_urgent.set()
            # Only a thread that the agent left behind can still be waiting, to emit more.
            unanswered = list(self._replies.values()) if self.has_ended else []
            if self.has_ended:
                self._replies.clear()
        for each in unanswered:
            each(None)
