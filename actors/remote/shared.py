"""The `Backend` of a shared system. It follows until it gets the writer lock, and then leads."""

import contextlib
import contextvars
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ...eventlog.errors import GraphError
from ...eventlog.limits import invalid
from ...eventlog.replica.attaching import Replica
from ...eventlog.storage.locks import file_id
from ...projections.replay import GraphView
from ...projections.state.graph import GraphState
from ..backend import DEFAULT_GRACE, Backend, Joined
from ..engine import Engine
from ..protocol import wire as p
from ..runtime.sockets import HAS_SOCKETS
from ..runtime.workers import run_on_a_thread
from ..store.client import StoreClient
from .backend import RemoteBackend
from .link import PendingCall
from .server import Server

T = TypeVar("T")

_in_this_process: "list[weakref.ref[SharedBackend]]" = []


class SharedBackend(RemoteBackend):
    """A new leader connects to itself, so its calls from before go the way of everyone else's.

    `code` is what it would run as the leader, by a name for each part.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        clock: Callable[[], float],
        start_engine: Callable[[StoreClient], Engine],
        cache_events: int | None,
        code: Mapping[str, object],
        replica: Replica | None = None,
    ) -> None:
        if not HAS_SOCKETS:
            raise invalid("shared", True, "False on a platform with no Unix sockets")
        super().__init__(path, cache_events)
        self._clock = clock
        self._start_engine = start_engine
        self._context = contextvars.copy_context()
        self._role_lock = threading.Lock()
        self._engine: Engine | None = None
        self._server: Server | None = None
        self._is_closing = False
        self._code = code
        self._replica = replica
        try:
            self._refuse_other_code()
            self._link.start(p.Ping()).result()
        except BaseException:
            self.close(0.0)
            raise

    @property
    def is_leader(self) -> bool:
        return self._engine is not None and self._engine.is_leader

    @property
    def _current(self) -> Backend:
        return self._engine or super()

    def submit(self, request: p.Request, /) -> Any:
        return self._current.submit(request)

    def read(self, graph_id: str, ask: Callable[[GraphState], T]) -> T:
        return self._current.read(graph_id, ask)

    def view(self, graph_id: str, routes: bool = True) -> GraphView:
        return self._current.view(graph_id, routes)

    def join(self, graph_id: str) -> Joined:
        return self._current.join(graph_id)

    def close(self, grace: float) -> None:
        """A leader commits for the others until its runs have had their grace."""
        if self.replies.in_forked_child:
            return
        with self._role_lock:
            self._is_closing = True
        with contextlib.ExitStack() as steps:  # In reverse order.
            steps.callback(super().close, grace)
            if self._server is not None:
                steps.callback(self._server.close)
            if self._engine is not None:
                steps.callback(self._engine.close, grace)

    def wants_to_lead(self) -> bool:
        return self._engine is None and not self._is_closing

    def write_alone(self, calls: list[PendingCall]) -> None:
        with self._role_lock:
            if self.wants_to_lead():
                self._context.copy().run(self._lead)
                return
        super().write_alone(calls)

    def _refuse_other_code(self) -> None:
        """Only the leader's runs, so the newer code of one process would be ignored in silence."""
        _in_this_process.append(weakref.ref(self, _in_this_process.remove))
        for other in filter(None, [each() for each in _in_this_process.copy()]):
            is_open = not (other._is_closing or other.replies.in_forked_child)
            if is_open and file_id(other.log.path) == file_id(self.log.path):
                for name, part in self._code.items():
                    if other._code.get(name, part) != part:
                        raise GraphError(
                            "log_locked",
                            f"this very process has a shared system open on the log at "
                            f"{self.log.path}, as when a notebook cell is run again, and its "
                            f"{name} would run instead of this one's. Call close() on it first.",
                        )

    def _lead(self) -> None:
        store = StoreClient(self.log.path, self._clock, self.notifier, self._replica)
        engine = self._start_engine(store)
        try:
            ended = engine.replies.new()
            self._server = Server(engine)
        except BaseException:
            engine.close(0.0)
            raise
        self._engine, self.loop = engine, engine.loop
        self._poller.stop_polling()
        ended.add_done_callback(lambda _: run_on_a_thread(self._step_down))
        run_on_a_thread(self._states.clear)
        if self.has_met_a_leader:
            self._server.take_over()

    def _step_down(self) -> None:
        """Actors that have failed, or lost their event loop, must not keep the others waiting."""
        if not self._is_closing and self._engine and (error := self._engine.replies.ended_with):
            self.replies.end(error)
            self.close(DEFAULT_GRACE)
