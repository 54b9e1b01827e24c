"""Calling the host's supervisor, off the data path."""

import inspect
from collections.abc import Awaitable, Callable, Generator, Iterable
from functools import partial
from queue import SimpleQueue
from typing import Any

import msgspec

from ..eventlog.errors import GraphError
from ..eventlog.events import Source
from ..eventlog.limits import invalid
from ..projections.content.failures import failure_of
from ..projections.replay import GraphView
from .async_graph import AsyncGraph
from .coordinator.messages import CallSupervisor, TurnEnded
from .engine import Engine
from .graph import Graph, UpdateResult
from .runtime.actor import logger
from .runtime.callers import Caller, current_caller
from .runtime.replies import Reply, awaited
from .runtime.workers import is_async
from .store.requests import Finish, Stop, Work, encode_update
from .store.turns import TurnBuffer

Supervisor = Callable[[Any], object]


class _Pending:
    """An update's check. The update is buffered whether or not this is awaited."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply
        self.was_awaited = False

    def __await__(self) -> Generator[Any, None, UpdateResult]:
        self.was_awaited = True
        plan = yield from awaited(self.reply).__await__()
        return UpdateResult(plan.revision, plan.created)


class _Sitting:
    """The state of one turn, apart from what the supervisor is shown."""

    def __init__(self, engine: Engine, call: CallSupervisor) -> None:
        self.engine = engine
        self.call = call
        self.view: GraphView | None = None
        self._buffer = TurnBuffer(engine.settings.agents)
        self._checks: list[_Pending] = []
        self._is_over = False

    def submit(
        self,
        add_work: Iterable[Work],
        stop: Iterable[Stop],
        finish: Finish | None,
        key: str | None,
        by: str | None,
        reason: str,
    ) -> _Pending:
        if self._is_over:
            raise GraphError(
                "turn_ended", "this turn has ended. Use graph.schedule_update instead."
            )
        request = encode_update(
            add_work, stop, finish, key=key, by=by or "supervisor", reason=reason
        )
        call = self.call
        source = Source(call.root_session_id, call.wake_id, call.attempt_id, str(len(self._checks)))
        request = msgspec.structs.replace(request, fresh_source=source)
        reply = self.engine.store.start_read(
            call.graph_id, partial(self._buffer.add, request=request)
        )
        self._checks.append(_Pending(reply))
        return self._checks[-1]

    def end(self, error: BaseException | None) -> None:
        self._is_over = True
        for check in self._checks:
            refusal = check.reply.exception()
            if error is None and not check.was_awaited:
                error = refusal
        if error is not None:
            logger.warning("the supervisor of graph %r failed", self.call.graph_id, exc_info=error)
        covers = 0 if self.view is None else self.view.position
        failure = None if error is None else failure_of(error)
        self.engine.tell(TurnEnded(self.call.graph_id, covers, self._buffer.requests, failure))


class Turn:
    """What `supervisor(turn)` gets. `reason` is "idle" or "failed"."""

    def __init__(self, sitting: _Sitting, view: GraphView) -> None:
        self.graph = Graph(sitting.engine, view.graph_id)
        self.view = view
        self.reason = sitting.call.reason
        self._sitting = sitting

    def schedule_update(
        self,
        add_work: Iterable[Work] = (),
        stop: Iterable[Stop] = (),
        finish: Finish | None = None,
        key: str | None = None,
        *,
        by: str | None = None,
        reason: str = "",
    ) -> UpdateResult:
        """Checked at once, and committed only when the turn returns."""
        check = self._sitting.submit(add_work, stop, finish, key, by, reason)
        check.was_awaited = True
        plan = check.reply.result()
        return UpdateResult(plan.revision, plan.created)


class AsyncTurn:
    """What an `async def` supervisor gets."""

    def __init__(self, sitting: _Sitting, view: GraphView) -> None:
        self.graph = AsyncGraph(sitting.engine, view.graph_id)
        self.view = view
        self.reason = sitting.call.reason
        self._sitting = sitting

    def schedule_update(
        self,
        add_work: Iterable[Work] = (),
        stop: Iterable[Stop] = (),
        finish: Finish | None = None,
        key: str | None = None,
        *,
        by: str | None = None,
        reason: str = "",
    ) -> Awaitable[UpdateResult]:
        return self._sitting.submit(add_work, stop, finish, key, by, reason)


def call_supervisor(supervisor: Supervisor, engine: Engine, call: CallSupervisor) -> None:
    sitting = _Sitting(engine, call)
    engine.turns.submit(partial(_take_turn, supervisor, sitting))


def _take_turn(supervisor: Supervisor, sitting: _Sitting) -> None:
    engine = sitting.engine
    caller = Caller(engine.store, sitting.call.graph_id, is_supervisor=True)
    ended: SimpleQueue[BaseException | None] = SimpleQueue()

    async def await_turn(start: Callable[[], Any]) -> None:
        current_caller.set(caller)
        try:
            await start()
        except BaseException as raised:
            ended.put(raised)
        else:
            ended.put(None)

    current_caller.set(caller)
    try:
        view = sitting.view = engine.view(sitting.call.graph_id)
        if is_async(supervisor):
            engine.loop.spawn(partial(await_turn, partial(supervisor, AsyncTurn(sitting, view))))
            sitting.end(ended.get())  # This thread is the turn's place under the limit.
        elif inspect.iscoroutine(outcome := supervisor(Turn(sitting, view))):
            outcome.close()
            raise invalid(
                "the supervisor", supervisor, "the async function itself, or a partial of it"
            )
        else:
            sitting.end(None)
    except BaseException as error:
        sitting.end(error)
