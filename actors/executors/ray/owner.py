"""The owner: a detached Ray actor that owns one host's attempts, and so outlives the host.

Each attempt is a plain Ray task, so Ray places it by its resources and reuses worker processes.
Ray kills the tasks of an owner that dies: what no living owner holds is not running.
Any call from a host may come twice, or late, from a host that has died since.

To adopt its runs, the next host unpickles this class, and so needs its module, its methods and the
types in their signatures under the same names.
"""

import asyncio
from collections import defaultdict
from typing import Any

from ray import exceptions

from ....projections.content.failures import Failure, failure_of
from ....projections.content.reports import TERMINAL_EVENT_ID, encode_report
from ...protocol.messages import Inspection
from . import messages as m
from .worker import api, run_attempt

# How much goes to a host at once.
_PAGE = 1024

# These come before the agent is called, and would come again at every replay.
_CANNOT_START = (
    exceptions.RayTaskError,
    exceptions.RuntimeEnvSetupError,
    exceptions.TaskUnschedulableError,
)


def task_for(agent: m.RemoteAgent) -> Any:
    """Ray's own retries are off: the log decides what runs again."""
    return api.remote(**agent.options, name=agent.name, max_retries=0)(run_attempt)


class _Attempt:
    def __init__(self, key: m.AttemptKey) -> None:
        self.key = key
        self.task: Any = None
        # By number. Each is kept until it is known to be durable, for a next host to send again.
        self.requests: list[m.Packed | None] = []
        self.durable_up_to = 0
        # Replies that its worker has yet to fetch.
        self.answers: list[m.PassReply] = []
        self.changed = asyncio.Event()
        self.has_begun = False
        self.must_stop = False
        self.has_ended = False
        self.is_released = False

    def answer(self, answer: m.PassReply) -> None:
        """A reply says that what came before is durable. Other questions keep their own turn."""
        self.requests[answer.number] = None
        while answer.error is None and self.durable_up_to < answer.number:
            request = self.requests[self.durable_up_to]
            if request is not None and not request[2]:
                self.requests[self.durable_up_to] = None
            self.durable_up_to += 1
        self.answers.append(answer)
        self.changed.set()


class _Host:
    def __init__(self) -> None:
        self.orders_serial = 0
        self.page_serial = 0
        self.page: m.Page = []
        # For each attempt that it follows, the number of the next request to send.
        self.cursors: dict[m.AttemptKey, int] = {}
        self.behind: dict[m.AttemptKey, None] = {}
        self.has_page = asyncio.Event()
        self.has_left = False
        self.losses: m.Page = []

    def tell_loss(self, key: m.AttemptKey) -> None:
        """An attempt that it follows was dropped before it heard the end."""
        self.losses.append((key[:], 0, m.INTERRUPTED))
        self.has_page.set()


class AttemptOwner:
    """Ray runs all of its methods on one event loop."""

    def __init__(self, name: str, namespace: str, agents: list[m.RemoteAgent]) -> None:
        self._name = name, namespace
        self._agents = {agent.name: (task_for(agent), agent.code) for agent in agents}
        self._handle: Any = api.get_runtime_context().current_actor
        self._attempts: dict[m.AttemptKey, _Attempt] = {}
        self._hosts: defaultdict[str, _Host] = defaultdict(_Host)
        self._denied: set[m.AttemptKey] = set()
        self._watchers: set[asyncio.Task[None]] = set()
        self._is_retired = False

    # Called by hosts.

    async def apply(self, host_id: str, serial: int, orders: bytes) -> None:
        host = self._hosts[host_id]
        if serial <= host.orders_serial:
            return
        host.orders_serial = serial
        for order in m.decode_orders(orders):
            if isinstance(order, m.StartAttempt):
                self._start(host, order)
            elif isinstance(order, m.Retire):
                self._is_retired = True
            elif isinstance(order, m.Leave):
                host.has_left = True
                host.has_page.set()
            elif (attempt := self._attempts.get(order.key)) is None:
                if isinstance(order, m.Follow):
                    host.tell_loss(order.key)
            elif isinstance(order, m.Follow):
                host.cursors[order.key] = 0
                self._announce(attempt)
            elif isinstance(order, m.PassReply):
                attempt.answer(order)
            elif isinstance(order, m.StopAttempt):
                self._stop(attempt, order.kill_after)
            else:
                attempt.is_released = True
                self._stop(attempt, 0.0)
                self._drop_if_done(attempt)
        self._exit_if_done()

    async def page(self, host_id: str, serial: int) -> m.Page:
        """Waits for the next page. Asking for the same serial again gives the same page."""
        host = self._hosts[host_id]
        while serial > host.page_serial and not host.has_left:
            if page := self._next_page(host):
                host.page_serial, host.page = serial, page
            else:
                host.has_page.clear()
                await host.has_page.wait()
        return host.page if serial == host.page_serial else []

    async def find(self, key: m.AttemptKey) -> Inspection:
        attempt = self._attempts.get(key)
        if attempt is None:
            # A dead host's order to start it may still be on its way.
            self._denied.add(key)
            return "unknown"
        return "finished" if attempt.has_ended else "running"

    async def holdings(self) -> list[tuple[str, str, str, int]]:
        return [key[:] for key, attempt in self._attempts.items() if not attempt.is_released]

    # Called by workers.

    async def begin(self, key: m.AttemptKey) -> bool:
        """Whether the agent may be called. Not if it was stopped while it waited for a worker."""
        attempt = self._attempts.get(key)
        if attempt is None or attempt.has_begun or attempt.must_stop:
            return False
        attempt.has_begun = True
        return True

    async def listen(
        self, key: m.AttemptKey, has_stopped: bool
    ) -> tuple[list[m.PassReply], bool] | None:
        """Waits for replies, or for a stop that the worker has not heard of. None after the end."""
        while (attempt := self._attempts.get(key)) is not None and not attempt.has_ended:
            if attempt.answers or attempt.must_stop != has_stopped:
                answers, attempt.answers = attempt.answers, []
                return answers, attempt.must_stop
            attempt.changed.clear()
            await attempt.changed.wait()
        return None

    async def report(self, key: m.AttemptKey, requests: list[m.Packed]) -> None:
        attempt = self._attempts.get(key)
        if attempt is not None and not attempt.has_ended:
            attempt.requests += requests
            self._announce(attempt)

    def _start(self, host: _Host, order: m.StartAttempt) -> None:
        if order.key not in self._attempts and order.key not in self._denied:
            attempt = self._attempts[order.key] = _Attempt(order.key)
            host.cursors[order.key] = 0
            watcher = asyncio.create_task(self._watch(attempt, order))
            self._watchers.add(watcher)
            watcher.add_done_callback(self._watchers.discard)

    async def _watch(self, attempt: _Attempt, order: m.StartAttempt) -> None:
        last = [m.INTERRUPTED]
        try:
            if not attempt.has_ended:
                task, code = self._agents[order.agent]
                attempt.task = task.remote(self._name, order.key, order.agent, code, order.content)
                del order
                last = await attempt.task
        except _CANNOT_START as error:
            last = [_not_started(error)]
        except exceptions.RayError:
            pass  # Its worker or its node was lost, or killed.
        except Exception as error:
            last = [_not_started(error)]
        self._end(attempt, last)

    def _stop(self, attempt: _Attempt, kill_after: float) -> None:
        attempt.must_stop = True
        attempt.changed.set()
        if attempt.has_ended:
            return
        if attempt.has_begun:
            asyncio.get_running_loop().call_later(kill_after, _kill, attempt)
        else:
            _kill(attempt)
            self._end(attempt, [m.INTERRUPTED])

    def _end(self, attempt: _Attempt, last: list[m.Packed]) -> None:
        if not attempt.has_ended:
            attempt.has_ended, attempt.task = True, None
            attempt.requests += last
            attempt.must_stop = True
            attempt.changed.set()
            self._announce(attempt)
            self._drop_if_done(attempt)
            # Later, as this may be one of several orders that came together.
            asyncio.get_running_loop().call_soon(self._exit_if_done)

    def _announce(self, attempt: _Attempt) -> None:
        for host in self._hosts.values():
            if attempt.key in host.cursors:
                host.behind[attempt.key] = None
                host.has_page.set()

    def _next_page(self, host: _Host) -> m.Page:
        page, host.losses = host.losses, []
        weight = 0
        while host.behind and weight < _PAGE:
            key = next(iter(host.behind))
            del host.behind[key]
            attempt, cursor = self._attempts[key], host.cursors[key]
            while cursor < len(attempt.requests) and weight < _PAGE:
                if (request := attempt.requests[cursor]) is not None:
                    page.append((key[:], cursor, request))
                    weight += m.weight_of(request)
                cursor += 1
            host.cursors[key] = cursor
            if cursor < len(attempt.requests):
                host.behind[key] = None  # At the back, so that the others get their turn.
        return page

    def _drop_if_done(self, attempt: _Attempt) -> None:
        if attempt.is_released and attempt.has_ended:
            self._attempts.pop(attempt.key, None)
            for host in self._hosts.values():
                host.cursors.pop(attempt.key, None)
                if attempt.key in host.behind:
                    del host.behind[attempt.key]
                    host.tell_loss(attempt.key)

    def _exit_if_done(self) -> None:
        if self._is_retired and not self._attempts:
            api.kill(self._handle)


def _kill(attempt: _Attempt) -> None:
    if attempt.task is not None:
        api.cancel(attempt.task, force=True)


def _not_started(error: Exception) -> m.Packed:
    cause = failure_of(getattr(error, "cause", error))
    message = (
        f"a Ray worker could not start the agent ({cause}). "
        "Install graphfold and the agent's modules on every node."
    )
    failure = Failure("NotStarted", message, str(error))
    return m.pack(encode_report(TERMINAL_EVENT_ID, "failed", failure))
