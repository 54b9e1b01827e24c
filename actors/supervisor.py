"""Calling the host's supervisor, off the data path."""

from collections.abc import Callable, Generator, Iterable
from contextvars import copy_context
from functools import partial, wraps
from queue import SimpleQueue
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakSet

import msgspec

from ..eventlog.errors import GraphError
from ..eventlog.events import Source
from ..eventlog.storage.reader import EventLog
from ..projections.content.failures import failure_of
from ..projections.replay import GraphView, replay
from .async_graph import AsyncGraph
from .engine import Engine
from .graph import Graph, UpdateResult
from .protocol.messages import CallSupervisor, TurnEnded
from .protocol.work import Finish, Permission, Stop, Work, encode_update
from .runtime.callers import Caller, current_caller, running_run
from .runtime.logs import logger
from .runtime.loop import is_async
from .runtime.replies import Reply, awaited
from .store.turns import TurnBuffer

P = ParamSpec("P")
T = TypeVar("T")
Supervisor = Callable[[Any], object]

# The systems whose supervisor read `turn.view` in its latest turn.
_view_readers: WeakSet[Engine] = WeakSet()


class _PendingUpdate:
    """An update's check. The update is buffered whether or not this is awaited."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply
        self.was_awaited = False

    def wait(self) -> UpdateResult:
        self.was_awaited = True
        plan = self.reply.result()
        return UpdateResult(plan.revision, plan.created)

    def __await__(self) -> Generator[Any, None, UpdateResult]:
        self.was_awaited = True
        plan = yield from awaited(self.reply).__await__()
        return UpdateResult(plan.revision, plan.created)


class _TurnState:
    """The state of one turn, apart from what the supervisor is shown."""

    def __init__(self, engine: Engine, call: CallSupervisor) -> None:
        self.engine = engine
        self.call = call
        self._position = 0
        self._view: GraphView | None = None
        self._buffer = TurnBuffer(engine.settings.agents)
        self._checks: list[_PendingUpdate] = []
        self._is_over = False

    def begin(self) -> None:
        """Fix the turn's position.

        A supervisor that read its last turn's view gets this one built ahead: that blocks no event
        loop, and needs no replay if the graph moves on.
        """
        engine, graph_id = self.engine, self.call.graph_id
        if engine in _view_readers:
            _view_readers.discard(engine)
            self._view = _view_that_fits(partial(engine.view, graph_id))
            self._position = self._view.position
        else:
            self._position = engine.read(graph_id, lambda graph: graph.position)

    def read_view(self) -> GraphView:
        _view_readers.add(self.engine)
        if self._view is None:
            self._view = self._live_view() or self._replayed_view()
        return self._view

    def _live_view(self) -> GraphView | None:
        engine, graph_id = self.engine, self.call.graph_id
        try:
            if engine.read(graph_id, lambda graph: graph.position) != self._position:
                return None
            view = _view_that_fits(partial(engine.view, graph_id))
        except GraphError:
            if engine.replies.ended_with is None:
                raise
            return None
        return view if view.position == self._position else None

    def _replayed_view(self) -> GraphView:
        with EventLog.open(self.engine.log.path, readonly=True) as log:
            return _view_that_fits(partial(replay, log, self.call.graph_id, self._position))

    def submit(
        self,
        add_work: Iterable[Work] = (),
        stop: Iterable[Stop] = (),
        finish: Finish | None = None,
        key: str | None = None,
        *,
        by: str | None = None,
        reason: str = "",
        permission: Permission | None = None,
    ) -> _PendingUpdate:
        """Checked at once, and committed only when the turn returns."""
        if self._is_over:
            raise GraphError(
                "turn_ended", "this turn has ended. Use graph.schedule_update instead."
            )
        request = encode_update(
            add_work,
            stop,
            finish,
            key=key,
            by=by or "supervisor",
            reason=reason,
            permission=permission,
        )
        call = self.call
        source = Source(call.root_session_id, call.wake_id, call.attempt_id, str(len(self._checks)))
        request = msgspec.structs.replace(request, fresh_source=source)
        reply = self.engine.store.start_read(
            call.graph_id, partial(self._buffer.add, request=request)
        )
        self._checks.append(_PendingUpdate(reply))
        return self._checks[-1]

    def end(self, error: BaseException | None) -> None:
        self._is_over = True
        for check in self._checks:
            refusal = check.reply.exception()
            if error is None and not check.was_awaited:
                error = refusal
        if error is not None:
            logger.warning("the supervisor of graph %r failed", self.call.graph_id, exc_info=error)
        failure = None if error is None else failure_of(error)
        self.engine.tell(
            TurnEnded(self.call.graph_id, self._position, self._buffer.requests, failure)
        )


def _identity(value: T) -> T:
    return value


def _finished(
    submit: Callable[Concatenate[_TurnState, P], _PendingUpdate],
    finish: Callable[[_PendingUpdate], T],
) -> "Callable[Concatenate[_BaseTurn, P], T]":
    @wraps(submit)
    def method(self: _BaseTurn, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(submit(self._state, *args, **kwargs))  # pyright: ignore[reportPrivateUsage]

    return method


class _BaseTurn:
    def __init__(self, state: _TurnState) -> None:
        self.reason = state.call.reason
        self._state = state

    @property
    def view(self) -> GraphView:
        """The graph as it stood when the turn began. It is built when it is first read."""
        return self._state.read_view()


class Turn(_BaseTurn):
    """What `supervisor(turn)` gets. `reason` is "idle" or "failed"."""

    @property
    def graph(self) -> Graph:
        return Graph(self._state.engine, self._state.call.graph_id)

    schedule_update = _finished(_TurnState.submit, _PendingUpdate.wait)


class AsyncTurn(_BaseTurn):
    """What an `async def` supervisor gets."""

    @property
    def graph(self) -> AsyncGraph:
        return AsyncGraph(self._state.engine, self._state.call.graph_id)

    schedule_update = _finished(_TurnState.submit, _identity)


def call_supervisor(supervisor: Supervisor, engine: Engine, call: CallSupervisor) -> None:
    state = _TurnState(engine, call)
    engine.turns.submit(partial(_take_turn, supervisor, state))


def _take_turn(supervisor: Supervisor, state: _TurnState) -> None:
    engine = state.engine
    caller = Caller(engine.store, state.call.graph_id, is_supervisor=True)
    ended: SimpleQueue[BaseException | None] = SimpleQueue()

    async def await_turn(start: Callable[[], Any]) -> None:
        try:
            await start()
        except BaseException as raised:
            ended.put(raised)
        else:
            ended.put(None)

    current_caller.set(caller)
    running_run.set(None)  # An agent may have opened this system.
    try:
        state.begin()
        if is_async(supervisor):
            start = partial(supervisor, AsyncTurn(state))
        else:
            turn: Any = Turn(state)
            outcome = supervisor(turn)
            if not hasattr(type(outcome), "__await__"):
                state.end(None)
                return
            # A wrapper around an async function, whose body has yet to look at its turn.
            turn.__class__ = AsyncTurn
            start = partial(_identity, outcome)
        engine.loop.spawn(partial(await_turn, start), partial(ended.put, None), copy_context())
        error = ended.get()  # This thread is the turn's place under the limit.
    except BaseException as raised:
        state.end(raised)
        return
    if engine.loop.has_ended:
        engine.loop.on_lost()  # No failure of the supervisor's: the next system calls it again.
    else:
        state.end(error)


def _view_that_fits(build: Callable[..., GraphView]) -> GraphView:
    """A graph with too many routes is shown without them, or its supervisor could never run."""
    try:
        return build(routes=True)
    except GraphError as error:
        if error.reason != "view_too_large":
            raise
    return build(routes=False)
