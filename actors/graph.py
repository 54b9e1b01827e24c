"""A handle on one graph."""

from collections.abc import Iterable
from functools import partial
from typing import Any, TypeVar, overload

import msgspec
from msgspec import UNSET, UnsetType

from ..eventlog import events as ev
from ..eventlog.errors import GraphError
from ..eventlog.limits import MAX_CALL_BYTES, Duration, check_id, check_work_ref
from ..eventlog.payloads import convert_value
from ..projections.content.work import (
    Question,
    Retry,
    WorkState,
    look_up_output,
    look_up_questions,
    look_up_streamed,
    look_up_work,
    usage_of,
)
from ..projections.policies import Policy, PolicyReadiness
from ..projections.replay import GraphView, judge_policies
from ..projections.search import check_labels
from ..projections.state.links import CallingRun
from ..projections.summary import GraphSummary, WorkPage, check_page, page_of
from .backend import Backend, Joined, write
from .coordinator.status import DriveResult
from .protocol import commands as c
from .protocol.decisions import encode_budget, encode_redo, encode_resolve, encode_send
from .protocol.wire import Summarize
from .protocol.work import Finish, Permission, Stop, Work, check_author, check_flag, encode_update
from .run.run import current_run
from .runtime.callers import Caller, current_caller, current_traceparent
from .runtime.logs import logger
from .runtime.replies import check_timeout
from .store.client import StoreClient
from .subscriptions import Cursor, Subscription

T = TypeVar("T")


class UpdateResult(msgspec.Struct, frozen=True):
    """`created` is false when there was nothing new to store."""

    revision: int
    created: bool


class Graph:
    """Safe to share between threads. `by` and `reason` go into the log."""

    def __init__(self, backend: Backend, graph_id: str) -> None:
        self.id = check_id(graph_id, "the graph id")
        self._backend = backend

    def schedule_update(
        self,
        add_work: Iterable[Work] = (),
        stop: Iterable[Stop] = (),
        finish: Finish | None = None,
        key: str | None = None,
        *,
        by: str | None = None,
        reason: str = "",
        permission: Permission | None = None,
    ) -> UpdateResult:
        """Add, stop or finish work. Returns once that is durable, and the drive follows.

        With a `key`, a repeat is a duplicate and other content a conflict. Without one, what was
        already submitted is dropped.
        """
        request = encode_update(
            add_work,
            stop,
            finish,
            key=key,
            by=by,
            reason=reason,
            caller=calling_run(self._backend),
            permission=permission,
            traceparent=current_traceparent(),
            max_bytes=None if self._backend.is_leader else MAX_CALL_BYTES,
        )
        updated = self._decide(c.Update(request))
        if updated.retuned:
            logger.warning(
                "graph %r: %d resubmitted items, first %r, have another retry or timeout than the "
                "stored one, which still holds. graph.redo changes it once the work has ended.",
                self.id,
                len(updated.retuned),
                updated.retuned[0],
            )
        return UpdateResult(updated.revision, updated.created)

    def reconcile_and_wait(self, timeout: Duration | None = None) -> DriveResult:
        """Join the drive until nothing runs or is due. On TimeoutError the work goes on."""
        timeout = check_timeout(timeout)
        refuse_on_agents_loop(self._backend, f"graph {self.id!r}", "graph.reconcile_and_wait")
        reply, leave = join_drive(self._backend, self.id)
        try:
            load = reply.result(timeout)
        except TimeoutError:
            raise still_running(self.id, timeout) from None
        finally:
            leave()
        return load()

    @overload
    def output(self, work_id: str, type: type[T]) -> T: ...
    @overload
    def output(self, work_id: str, type: Any = None) -> Any: ...
    def output(self, work_id: str, type: Any = None) -> Any:
        """The stored result, or an error that says why there is none."""
        look_up = partial(
            look_up_output, work_id=check_work_ref(work_id), read=self._backend.log.payload
        )
        output = self._backend.read(self.id, look_up)()
        return convert_value(output, type, f"the output of {work_id!r}")

    def streamed(self, work_id: str) -> list[Any]:
        """The partial emits that count, in order: those of finished steps and the current try."""
        look_up = partial(
            look_up_streamed, work_id=check_work_ref(work_id), read=self._backend.log.payload
        )
        return self._backend.read(self.id, look_up)()

    def work(self, work_id: str) -> WorkState:
        look_up = partial(
            look_up_work, work_id=check_work_ref(work_id), read=self._backend.log.payload
        )
        return self._backend.read(self.id, look_up)()

    def summary(self) -> GraphSummary:
        """Totals, at a cost that does not grow with the graph."""
        return self._backend.submit(Summarize(self.id))

    def list_work(
        self, state: str | None = None, *, cursor: str | None = None, limit: int = 100
    ) -> WorkPage:
        """A page of the work, or of that in one state, in the order in which it was added."""
        page = check_page(state, cursor, limit)
        return self._backend.read(self.id, lambda graph: page_of(graph, *page))

    def view(self, routes: bool = True) -> GraphView:
        """All four views. Routes are records times edges, which can be too many to list."""
        return self._backend.view(self.id, check_flag(routes, "routes"))

    def readiness(self, policies: Iterable[Policy]) -> tuple[PolicyReadiness, ...]:
        """The intents that the policies would give now. They are shown, not dispatched."""
        return judge_policies(self.view(), policies)

    @property
    def is_closed(self) -> bool:
        """Whether a finish is committed."""
        return self._backend.read(self.id, lambda state: state.closed)

    def subscribe(self, after: int = 0) -> Subscription:
        """The graph's committed events past that position, as they come."""
        return Subscription(Cursor(self._backend.log.path, self._backend.notifier, self.id, after))

    def stop(self, *, by: str | None = None, reason: str = "") -> None:
        """Pause durably, and interrupt what runs. Only `wake` lifts this."""
        self._decide(c.Append(ev.GraphPaused(*check_author(by, reason))))

    def wake(self, *, by: str | None = None, reason: str = "") -> None:
        """Start a drive. Also lifts a pause, and gives a spent supervisor another go."""
        event = ev.GraphWoken(*check_author(by, reason))
        self._decide(c.Append(event))

    def approve(self, work_id: str, *, by: str | None = None, reason: str = "") -> None:
        event = ev.Approved(check_work_ref(work_id), *check_author(by, reason))
        self._decide(c.Append(event))

    def reject(self, work_id: str, *, by: str | None = None, reason: str = "") -> None:
        """Refuse approval, which stops the work."""
        event = ev.Rejected(check_work_ref(work_id), *check_author(by, reason))
        self._decide(c.Append(event))

    def confirm_replay(self, work_id: str, *, by: str | None = None, reason: str = "") -> None:
        """Let a run with an unknown outcome go again, or accept a run's changed path."""
        event = ev.ReplayConfirmed(check_work_ref(work_id), *check_author(by, reason))
        self._decide(c.Append(event))

    def retry(self, work_id: str, *, by: str | None = None, reason: str = "") -> None:
        """Run failed work again, with a new run id and attempt budget."""
        event = ev.Retried(check_work_ref(work_id), *check_author(by, reason))
        self._decide(c.Append(event))

    def resolve(
        self,
        work_id: str,
        output: object = msgspec.UNSET,
        error: BaseException | str | None = None,
        *,
        step: str | None = None,
        by: str | None = None,
        reason: str = "",
    ) -> None:
        """Record the true outcome of an interrupted run, or of its step, without running it."""
        self._decide(encode_resolve(work_id, output, error, step, by, reason))

    def redo(
        self,
        work_id: str,
        *,
        instruction: str | UnsetType = UNSET,
        args: object = UNSET,
        retry: Retry | UnsetType | None = UNSET,
        timeout: Duration | UnsetType | None = UNSET,
        from_step: str | None = None,
        downstream: bool = True,
        by: str | None = None,
        reason: str = "",
    ) -> None:
        """Run ended work again under a new run id, with what is given changed and all else kept.

        `from_step` keeps the steps that ended before that one. With `downstream`, whatever read the
        result runs again too, unless its inputs come out the same.
        """
        self._decide(
            encode_redo(
                work_id, instruction, args, retry, timeout, from_step, downstream, by, reason
            )
        )

    def send(
        self,
        work_id: str,
        name: str,
        value: object = None,
        *,
        by: str | None = None,
        reason: str = "",
    ) -> None:
        """Answer the work's `run.wait` of that name, also ahead of time."""
        self._decide(encode_send(work_id, name, value, by, reason))

    def questions(self) -> list[Question]:
        """The open waits, oldest first."""
        look_up = partial(look_up_questions, read=self._backend.log.payload)
        return self._backend.read(self.id, look_up)()

    def usage(self, work_id: str | None = None) -> dict[str, float]:
        """What the graph has spent, or one work with its items and children."""
        work_id = None if work_id is None else check_work_ref(work_id)
        return self._backend.read(self.id, partial(usage_of, work_id=work_id))

    def set_budget(
        self, *, by: str | None = None, reason: str = "", **limits: float | None
    ) -> None:
        """At a limit no new step or attempt starts. None lifts one, and unnamed ones stay."""
        self._decide(encode_budget(limits, by, reason))

    def label(self, /, **labels: str | None) -> None:
        """Set labels, by which `find` and budgets know the graph. None removes one."""
        check_labels({name: "-" if text is None else text for name, text in labels.items()})
        self._decide(c.Label(labels))

    def forget(self, work_id: str | None = None, *, by: str | None = None, reason: str = "") -> int:
        """Erase the content of one item, or of the whole graph. Returns how many payloads went."""
        work_id = None if work_id is None else check_work_ref(work_id)
        return self._decide(c.Forget(work_id, *check_author(by, reason)), wakes=False)

    def _decide(self, command: c.Command[T], wakes: bool = True) -> T:
        return write(self._backend, self.id, command, wakes)

    def __repr__(self) -> str:
        return f"<Graph {self.id!r}>"


def refuse_on_agents_loop(backend: Backend, what: str, method: str) -> None:
    if backend.loop is not None and backend.loop.is_current():
        raise GraphError(
            "reentrant_wait",
            f"waiting for {what} here would block every async agent. "
            f"Use await asyncio.to_thread({method}).",
        )


def calling_run(backend: Backend) -> CallingRun | None:
    run = current_run() if _caller_in(backend) else None
    return run and CallingRun(run.graph_id, run.work_id, run.run_id)


def join_drive(backend: Backend, graph_id: str) -> Joined:
    caller = _caller_in(backend)
    if caller is not None and caller.graph_id == graph_id:
        raise GraphError(
            "reentrant_wait",
            f"an agent or the supervisor of graph {graph_id!r} would wait for itself. "
            "Add the work and return, or put the work in another graph.",
        )
    return backend.join(graph_id)


def _caller_in(backend: Backend) -> Caller | None:
    """The agent or supervisor that is calling, if it runs for the same log."""
    caller = current_caller.get()
    store = caller and caller.system
    is_same_log = (
        isinstance(store, StoreClient)
        and store.replies.ended_with is None
        and store.log.path == backend.log.path
    )
    return caller if is_same_log else None


def still_running(graph_id: str, timeout: float | None) -> TimeoutError:
    return TimeoutError(f"graph {graph_id!r} is not idle after {timeout:g} s. Its work goes on.")
