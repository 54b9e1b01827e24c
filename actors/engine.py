"""The running actors of one system, as its graphs and its supervisor reach them."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from operator import methodcaller
from typing import Any, TypeVar, cast

from ..eventlog.errors import GraphError
from ..eventlog.identity import identity_key
from ..projections.replay import GraphView, assemble_view
from ..projections.state.graph import GraphState
from ..projections.summary import summary_of
from .backend import ASYNC_CALLS, DEFAULT_GRACE, Joined
from .coordinator.actor import CoordinatorActor, SharedCore
from .coordinator.core import Coordinator
from .coordinator.prepare import Renderer
from .coordinator.recovery import recovery
from .coordinator.state import Settings
from .executors.dispatch import Dispatcher
from .executors.executor import Executor
from .protocol import messages as m
from .protocol import wire as p
from .protocol.run_messages import AskPermit, ReturnPermit
from .run.agents import TypedAgent
from .runtime.actor import Address, send, stop
from .runtime.callers import current_caller
from .runtime.logs import logger
from .runtime.loop import Loop
from .runtime.replies import Reply
from .runtime.threads import ShortageMonitor
from .runtime.workers import Workers, run_on_a_thread
from .store.actor import Connect, ReadViews
from .store.client import StoreClient
from .ticker import Ticker
from .views import VIEW_ACTORS, Query

T = TypeVar("T")

# How many graphs may be in a supervisor call at once.
_SUPERVISOR_TURNS = 32


class Engine:
    """The `Backend` of the process that writes."""

    def __init__(
        self,
        store: StoreClient,
        settings: Settings,
        executor: Executor,
        renderer: Renderer | None,
        loop: Loop,
        call_supervisor: Callable[["Engine", m.CallSupervisor], None] | None,
        cache_events: int | None,
        typed: Mapping[str, TypedAgent[Any, Any]],
        commit_times: list[deque[float]],
    ) -> None:
        self.store = store
        self.log = store.log
        self.replies = store.replies
        self.notifier = store.notifier
        self.settings = settings
        self.loop: Any = loop
        self.calls = Workers("call", limit=ASYNC_CALLS)
        self.turns = Workers("supervisor", limit=_SUPERVISOR_TURNS)
        self.on_recover: Callable[[], object] = lambda: None
        self._close_lock = threading.Lock()
        self._is_closed = False
        self._dispatcher = Dispatcher(
            executor,
            self.log.payload,
            self.replies,
            self._report,
            settings.new_id,
            renderer,
            None if call_supervisor is None else partial(call_supervisor, self),
        )
        self._core = SharedCore(Coordinator(settings, self.log.payload))
        self.views: list[Address] = []
        with contextlib.ExitStack() as undo:  # Any of these may be refused its thread.
            undo.callback(self._dispatcher.close)
            self._monitor = ShortageMonitor()
            undo.callback(self._monitor.close)
            self.ticker = Ticker(store, typed, settings.clock)
            undo.callback(self.ticker.close)
            for view in VIEW_ACTORS:
                self.views.append(view.start(self.replies))
                undo.callback(stop, self.views[-1])
            self.coordinator = CoordinatorActor.start(
                self.replies,
                self._core,
                store.address,
                self.log.payload,
                self._dispatcher.perform,
                commit_times,
            )
            undo.pop_all()
        loop.on_lost = self._close_without_loop
        if store.replica is not None:
            store.replica.fenced.add_done_callback(lambda found: self._give_up(found.result()))
        send(
            store.address,
            Connect(
                self.coordinator,
                self.views,
                settings.agents,
                settings.max_supervisor_turns,
                cache_events,
            ),
        )

    @property
    def is_leader(self) -> bool:
        return self.replies.ended_with is None and not self.replies.in_forked_child

    def tell(self, message: m.Message) -> None:
        send(self.coordinator, message)

    def _report(self, message: m.Message) -> None:
        if not (
            type(message) is m.Reported
            and isinstance(message.request, (AskPermit, ReturnPermit))
            and self._core.settles_at_once(message.ticket, message.request)
        ):
            send(self.coordinator, message)
        elif message.receipt is not None:
            self.replies.settle(cast("Reply", message.receipt), None)

    def submit(self, request: p.Request) -> Any:
        return self.start(request).result()

    def start(self, request: p.Request) -> Reply:
        if isinstance(request, p.Summarize):
            return self.store.start_read(request.graph_id, summary_of)
        if isinstance(request, p.Recover):
            self.replies.check()
            self.on_recover()
            self.replies.settle(reply := self.replies.new(), self._recover())
            return reply
        return self.store.start(request)

    def view(self, graph_id: str, routes: bool = True) -> GraphView:
        whole = methodcaller("snapshot")
        asks = (whole, whole, methodcaller("snapshot", routes), whole)
        replies = [self.replies.new() for _ in asks]
        queries = [Query(graph_id, *each) for each in zip(asks, replies, strict=True)]
        send(self.store.address, ReadViews(graph_id, queries))
        return assemble_view(*[reply.result() for reply in replies])

    def read(self, graph_id: str, ask: Callable[[GraphState], T]) -> T:
        return self.store.read(graph_id, ask)

    def _recover(self) -> list[str]:
        found = sorted(self.log.summaries(), key=lambda row: identity_key(row[0]))
        graph_ids, messages = recovery(found, self.settings.has_supervisor)
        for message in messages:
            self.tell(message)
        self.ticker.start()
        return graph_ids

    def join(self, graph_id: str) -> Joined:
        caller = current_caller.get()
        if caller is not None and caller.system is not self.store:
            caller = None
        reply = self.replies.new()
        if caller is not None and caller.is_supervisor:  # The other graph needs turns too.
            self.turns.widen(1)
            reply.add_done_callback(lambda _: self.turns.widen(-1))
        lender_graph = caller.graph_id if caller else ""
        self.tell(m.WakeUp(graph_id, reply, caller and caller.agent, caller, lender_graph))
        return reply, partial(self._leave, graph_id, reply)

    def _leave(self, graph_id: str, reply: Reply) -> None:
        if not reply.done():
            self.tell(m.StopWaiting(graph_id, reply))
            self.replies.settle(reply, None)

    def close(self, grace: float) -> None:
        if self.replies.in_forked_child:
            return
        try:
            self.ticker.close()
            with contextlib.suppress(GraphError):  # Already closed, or broken.
                reply = self.replies.new()
                self.tell(m.Close(grace, reply))
                if unended := reply.result():
                    logger.warning("%d runs did not end in time, and count as interrupted", unended)
        finally:
            self._shut_down()

    def _close_without_loop(self) -> None:
        """Async code has nowhere to run, so the work is left for the next system."""
        with contextlib.suppress(GraphError):  # Already closed.
            closed = self.replies.new()
            self.loop.on_lost = lambda: None
            logger.warning("the host's event loop ended without close(), so the system closes")
            self.tell(m.Close(DEFAULT_GRACE, closed))
            closed.add_done_callback(lambda _: self.calls.submit(self._shut_down))

    def _give_up(self, error: GraphError) -> None:
        """Another machine runs the same work by now, so the runs here must end."""
        logger.error("%s", error)
        self.replies.end(error)
        run_on_a_thread(self._shut_down)

    def _shut_down(self) -> None:
        with self._close_lock, contextlib.ExitStack() as steps:
            if self._is_closed:
                return
            self._is_closed = True
            # In reverse order. The writer lock goes after the actors, whatever an executor raises.
            steps.callback(self._monitor.close)
            steps.callback(logger.flush)
            steps.callback(self.store.close)
            for workers in (self.calls, self.turns, self.loop, self._dispatcher, self.ticker):
                steps.callback(workers.close)
            for address in (*self.views, self.coordinator):
                steps.callback(stop, address)
            self.store.end()
