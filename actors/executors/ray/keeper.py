"""The keeper: a detached Ray actor that owns one host's attempts, and so outlives the host.

Each attempt is a plain Ray task, so Ray places it by its resources and reuses worker processes.
Ray kills the tasks of an owner that dies: what no living keeper holds is not running.
Any call from a host may come twice, or late, from a host that has died since.
"""

import asyncio
from collections import defaultdict
from typing import Any

from ray import exceptions

from ....projections.content.failures import Failure, failure_of
from ....projections.content.reports import TERMINAL_EVENT_ID, Report, encode_report
from ...coordinator.messages import Inspection
from . import messages as m
from .worker import api, run_attempt

# How much goes to a host at once, and how far a run may get ahead of its host.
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
        # All are kept until the release: only the log knows which of them are durable.
        self.reports: list[Report] = []
        # How many of them a host has fetched.
        self.fetched = 0
        self.caught_up = asyncio.Event()
        self.has_begun = False
        self.must_stop = asyncio.Event()
        self.has_ended = False
        self.is_released = False


class _Host:
    def __init__(self) -> None:
        self.orders_serial = 0
        self.page_serial = 0
        self.page: m.News = []
        # For each attempt that it follows, the next report to send.
        self.cursors: dict[m.AttemptKey, int] = {}
        self.behind: dict[m.AttemptKey, None] = {}
        self.has_news = asyncio.Event()
        self.has_left = False
        self.losses: m.News = []

    def tell_loss(self, key: m.AttemptKey) -> None:
        """An attempt that it follows was dropped before it heard the end."""
        self.losses.append((key, m.INTERRUPTED))
        self.has_news.set()


class Keeper:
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

    async def obey(self, host_id: str, serial: int, orders: list[m.Order]) -> None:
        host = self._hosts[host_id]
        if serial <= host.orders_serial:
            return
        host.orders_serial = serial
        for order in orders:
            if isinstance(order, m.Start):
                self._start(host, order)
            elif isinstance(order, m.Retire):
                self._is_retired = True
            elif isinstance(order, m.Leave):
                host.has_left = True
                host.has_news.set()
            elif (attempt := self._attempts.get(order.key)) is None:
                if isinstance(order, m.Follow):
                    host.tell_loss(order.key)
            elif isinstance(order, m.Follow):
                host.cursors[order.key] = 0
                self._announce(attempt)
            elif isinstance(order, m.Halt):
                self._halt(attempt, order.kill_after)
            else:
                attempt.is_released = True
                self._halt(attempt, 0.0)
                self._drop_if_done(attempt)
        self._exit_if_done()

    async def news(self, host_id: str, serial: int) -> m.News:
        """Waits for the next page. Asking for the same serial again gives the same page."""
        host = self._hosts[host_id]
        while serial > host.page_serial and not host.has_left:
            if page := self._next_page(host):
                host.page_serial, host.page = serial, page
            else:
                host.has_news.clear()
                await host.has_news.wait()
        return host.page if serial == host.page_serial else []

    async def find(self, key: m.AttemptKey) -> Inspection:
        attempt = self._attempts.get(key)
        if attempt is None:
            # A dead host's order to start it may still be on its way.
            self._denied.add(key)
            return "unknown"
        return "finished" if attempt.has_ended else "running"

    async def holdings(self) -> list[m.AttemptKey]:
        return [key for key, attempt in self._attempts.items() if not attempt.is_released]

    # Called by workers.

    async def begin(self, key: m.AttemptKey) -> bool:
        """Whether the agent may be called. Not if it was stopped while it waited for a worker."""
        attempt = self._attempts.get(key)
        if attempt is None or attempt.has_begun or attempt.must_stop.is_set():
            return False
        attempt.has_begun = True
        return True

    async def await_stop(self, key: m.AttemptKey) -> None:
        if key in self._attempts:
            await self._attempts[key].must_stop.wait()

    async def report(self, key: m.AttemptKey, reports: list[Report]) -> None:
        """Returns once the run may emit more."""
        attempt = self._attempts.get(key)
        if attempt is None or attempt.has_ended:
            return
        attempt.reports += reports
        self._announce(attempt)
        while not attempt.must_stop.is_set() and _is_far_ahead(attempt):
            attempt.caught_up.clear()
            await attempt.caught_up.wait()

    def _start(self, host: _Host, order: m.Start) -> None:
        if order.key not in self._attempts and order.key not in self._denied:
            attempt = self._attempts[order.key] = _Attempt(order.key)
            host.cursors[order.key] = 0
            watcher = asyncio.create_task(self._watch(attempt, order))
            self._watchers.add(watcher)
            watcher.add_done_callback(self._watchers.discard)

    async def _watch(self, attempt: _Attempt, order: m.Start) -> None:
        reports = [m.INTERRUPTED]
        try:
            if not attempt.has_ended:
                task, code = self._agents[order.agent]
                attempt.task = task.remote(self._name, order.key, order.agent, code, order.content)
                del order
                reports = await attempt.task
        except _CANNOT_START as error:
            reports = [_not_started(error)]
        except exceptions.RayError:
            pass  # Its worker or its node was lost, or killed.
        except Exception as error:
            reports = [_not_started(error)]
        self._end(attempt, reports)

    def _halt(self, attempt: _Attempt, kill_after: float) -> None:
        attempt.must_stop.set()
        attempt.caught_up.set()
        if attempt.has_ended:
            return
        if attempt.has_begun:
            asyncio.get_running_loop().call_later(kill_after, _kill, attempt)
        else:
            _kill(attempt)
            self._end(attempt, [m.INTERRUPTED])

    def _end(self, attempt: _Attempt, reports: list[Report]) -> None:
        if not attempt.has_ended:
            attempt.has_ended, attempt.task = True, None
            attempt.reports += reports
            attempt.must_stop.set()
            attempt.caught_up.set()
            self._announce(attempt)
            self._drop_if_done(attempt)
            # Later, as this may be one of several orders that came together.
            asyncio.get_running_loop().call_soon(self._exit_if_done)

    def _announce(self, attempt: _Attempt) -> None:
        for host in self._hosts.values():
            if attempt.key in host.cursors:
                host.behind[attempt.key] = None
                host.has_news.set()

    def _next_page(self, host: _Host) -> m.News:
        page, host.losses = host.losses, []
        weight = 0
        while host.behind and weight < _PAGE:
            key = next(iter(host.behind))
            del host.behind[key]
            attempt, cursor = self._attempts[key], host.cursors[key]
            while cursor < len(attempt.reports) and weight < _PAGE:
                page.append((key, attempt.reports[cursor]))
                weight += m.weight_of(attempt.reports[cursor])
                cursor += 1
            host.cursors[key] = attempt.fetched = cursor
            attempt.caught_up.set()
            if cursor < len(attempt.reports):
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


def _is_far_ahead(attempt: _Attempt) -> bool:
    return sum(map(m.weight_of, attempt.reports[attempt.fetched :])) > _PAGE


def _kill(attempt: _Attempt) -> None:
    if attempt.task is not None:
        api.cancel(attempt.task, force=True)


def _not_started(error: Exception) -> Report:
    cause = failure_of(getattr(error, "cause", error))
    message = (
        f"a Ray worker could not start the agent ({cause}). "
        "Install graphfold and the agent's modules on every node."
    )
    return encode_report(TERMINAL_EVENT_ID, "failed", Failure("NotStarted", message, str(error)))
