"""A host's connection to one owner: orders go out in sequence, and runs' requests come back."""

import contextlib
import itertools
import os
import pickle
import threading
import time
from concurrent.futures import Future
from functools import partial
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError

from ....eventlog.errors import GraphError
from ....projections.content.journal import Recorded
from ...protocol.run_messages import Interrupted
from ...run.activation import Activation
from ...run.durable import attempt_of
from ...runtime.logs import logger
from ...runtime.workers import run_on_a_thread
from . import messages as m

_RETRY_SECONDS = 0.25
# A release is in no hurry, so it waits this long to share a call with the next start.
_RELEASE_SECONDS = 0.05
_ENDS_OF_A_SYSTEM = ("system_closed", "actor_failed")


def require_connection() -> None:
    """Most of Ray's functions would otherwise start a new cluster on this machine."""
    if not ray.is_initialized():
        raise GraphError(
            "ray_unreachable", "ray.shutdown() was called. Close the system before calling it."
        )


class OwnerConnection:
    """`ended` is set when the owner has died, or this host has left it."""

    def __init__(self, owner: Any, is_new: bool) -> None:
        self.ended = threading.Event()
        # Its value is None, or the reason why a new owner never came up.
        self.ready: Future[GraphError | None] = Future()
        self._owner = owner
        self._is_new = is_new
        self._host_id = os.urandom(8).hex()
        self._changed = threading.Condition()
        self._orders: list[m.Order] = []
        self._is_urgent = False
        self._when_sent: list[threading.Event] = []
        self._followed: dict[m.AttemptKey, Activation] = {}
        run_on_a_thread(self._send_orders)
        run_on_a_thread(self._receive_pages)

    def ask(self, method: str, *args: object, timeout: float | None) -> Any:
        require_connection()
        return getattr(self._owner, method).remote(*args).future().result(timeout)

    def follow(self, activation: Activation, order: m.StartAttempt | m.Follow) -> None:
        """From here on the attempt's end is reported, whatever becomes of the owner."""
        with self._changed:
            if not self.ended.is_set():
                self._followed[order.key] = activation
                self.send(order)
                return
        self._report_loss(activation)

    def follows(self, key: m.AttemptKey) -> bool:
        return key in self._followed

    def send(self, order: m.Order) -> None:
        with self._changed:
            self._orders.append(order)
            self._is_urgent |= not isinstance(order, m.Release)
            if self._is_urgent or len(self._orders) == 1:
                self._changed.notify()

    def flush(self, timeout: float) -> None:
        """Waits until the owner has all earlier orders, or is gone."""
        sent = threading.Event()
        with self._changed:
            if self.ended.is_set():
                return
            self._when_sent.append(sent)
            self._is_urgent = True
            self._changed.notify()
        if not sent.wait(timeout):
            raise TimeoutError

    def leave(self) -> None:
        """Stop listening. What the owner holds stays there for the next host."""
        with self._changed:
            self._followed.clear()
            self.send(m.Leave())

    def _send_orders(self) -> None:
        death: ActorDiedError | None = None
        orders: list[m.Order] = []
        waiters: list[threading.Event] = []
        try:
            for serial in itertools.count(1):
                # The first call is empty: its answer shows that the owner is up.
                self._insist("apply", self._host_id, serial, m.encode_orders(orders))
                if serial == 1:
                    self.ready.set_result(None)
                for waiter in waiters:
                    waiter.set()
                if self.ended.is_set() or any(isinstance(order, m.Leave) for order in orders):
                    break
                orders, waiters = self._take_orders()
        except ActorDiedError as error:
            death = error
        except GraphError:
            logger.exception("the connection to the Ray cluster broke")
            with self._changed:
                self._followed.clear()  # They may still be running.
        if not self.ready.done():
            self.ready.set_result(_did_not_start(death) if self._is_new else None)
        self._end(waiters)

    def _take_orders(self) -> tuple[list[m.Order], list[threading.Event]]:
        with self._changed:
            self._changed.wait_for(lambda: self._orders or self._is_urgent)
            self._changed.wait_for(lambda: self._is_urgent, _RELEASE_SECONDS)
            taken = self._orders, self._when_sent
            self._orders, self._when_sent, self._is_urgent = [], [], False
            return taken

    def _receive_pages(self) -> None:
        self.ready.result()
        try:
            for serial in itertools.count(1):
                page = self._insist("page", self._host_id, serial)
                if not page:
                    return
                for key, number, packed in page:
                    self._deliver(m.AttemptKey(*key), number, packed)
        except ActorDiedError:
            self._end([])
            # Only this thread reports losses, so that none overtakes a result that has arrived.
            with self._changed:
                lost, self._followed = self._followed, {}
            for activation in lost.values():
                self._report_loss(activation)
        except GraphError:
            logger.exception("the connection to the Ray cluster broke")

    def _deliver(self, key: m.AttemptKey, number: int, packed: m.Packed) -> None:
        """Pass a request on to the attempt's channel in this process."""
        activation = self._followed.get(key)
        if activation is None:
            return
        attempt, request = attempt_of(activation), m.unpack(packed)
        if packed[2]:
            with contextlib.suppress(GraphError):  # The system has ended: the next one will reply.
                attempt.channel.ask(request, partial(self._answer, key, number))
        elif not m.is_an_end(request):
            attempt.reporter.stream.put(request)
        else:
            with self._changed:
                self._followed.pop(key, None)
            if isinstance(request, Interrupted):
                logger.warning("%r was stopped, or lost its Ray worker", activation)
            attempt.channel.send(request, partial(self.send, m.Release(key)))

    def _answer(self, key: m.AttemptKey, number: int, value: object) -> None:
        if not isinstance(value, GraphError):
            packed = value if isinstance(value, Recorded | bool | None) else pickle.dumps(value)
            self.send(m.PassReply(key, number, packed))
        elif value.reason not in _ENDS_OF_A_SYSTEM:
            self.send(m.PassReply(key, number, error=(value.reason, value.message)))

    def _insist(self, method: str, *args: object) -> Any:
        """Only a death ends the wait: an owner that cannot be reached may still have its runs."""
        while True:
            try:
                return self.ask(method, *args, timeout=None)
            except ActorDiedError:
                raise
            except RayError as error:
                if self.ended.is_set():
                    return None
                logger.warning("the Ray cluster did not answer: %s", error)
                time.sleep(_RETRY_SECONDS)

    def _end(self, waiters: list[threading.Event]) -> None:
        with self._changed:
            self.ended.set()
            self._is_urgent = True
            self._changed.notify()
            for waiter in (*waiters, *self._when_sent):
                waiter.set()

    def _report_loss(self, activation: Activation) -> None:
        if (error := self.ready.result()) is not None:
            activation.fail(error)  # A replay would only meet it again.
        else:
            logger.warning("%r was lost with its owner on the Ray cluster", activation)
            activation.interrupted()


def _did_not_start(cause: BaseException | None) -> GraphError:
    return GraphError(
        "ray_unreachable",
        "graphfold's owner did not start on the Ray head node. "
        f"Install the same graphfold there as on this host. Ray said: {cause}",
    )
