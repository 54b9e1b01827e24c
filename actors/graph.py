"""A handle on one graph."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import msgspec

from ..eventlog import events as ev
from ..eventlog.errors import GraphError
from ..eventlog.limits import check_id, check_work_ref, invalid
from ..projections.content.reports import TERMINAL_EVENT_ID, encode_report
from ..projections.content.work import WorkState, look_up_output, look_up_work
from ..projections.policies import Policy, PolicyReadiness
from ..projections.replay import GraphView, judge_policies
from ..projections.state.checks import decisions
from ..projections.state.checks.draft import Draft
from ..projections.state.checks.updates import commit_update
from .coordinator.status import DriveResult
from .engine import Engine
from .runtime.replies import check_timeout
from .store.requests import Finish, Stop, Work, check_author, encode_update
from .subscriptions import Subscription


class UpdateResult(msgspec.Struct, frozen=True):
    """`created` is false when there was nothing new to store."""

    revision: int
    created: bool


class Graph:
    """Safe to share between threads. `by` and `reason` go into the log."""

    def __init__(self, engine: Engine, graph_id: str) -> None:
        self.id = check_id(graph_id, "the graph id")
        self._engine = engine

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
        """Add, stop or finish work. Returns once that is durable, and the drive follows.

        With a `key`, a repeat is a duplicate and other content a conflict. Without one, what was
        already submitted is dropped.
        """
        request = encode_update(add_work, stop, finish, key=key, by=by, reason=reason)
        command = partial(commit_update, request=request, agents=self._engine.settings.agents)
        plan = self._engine.store.write(self.id, command, wakes=True)
        return UpdateResult(plan.revision, plan.created)

    def reconcile_and_wait(self, timeout: float | None = None) -> DriveResult:
        """Join the drive until nothing runs or is due. On TimeoutError the work goes on."""
        timeout = check_timeout(timeout)
        if self._engine.loop.is_current():
            raise GraphError(
                "reentrant_wait",
                f"waiting for graph {self.id!r} here would block every async agent. "
                "Use await asyncio.to_thread(graph.reconcile_and_wait).",
            )
        reply = self._engine.join_drive(self.id)
        try:
            load = reply.result(timeout)
        except TimeoutError:
            raise still_running(self.id, timeout) from None
        finally:
            self._engine.leave_drive(self.id, reply)
        return load()

    def output(self, work_id: str) -> Any:
        """The stored result, or an error that says why there is none."""
        look_up = partial(
            look_up_output, work_id=check_work_ref(work_id), read=self._engine.log.payload
        )
        return self._engine.ask_readiness(self.id, look_up)()

    def work(self, work_id: str) -> WorkState:
        look_up = partial(
            look_up_work, work_id=check_work_ref(work_id), read=self._engine.log.payload
        )
        return self._engine.ask_readiness(self.id, look_up)()

    def view(self) -> GraphView:
        return self._engine.view(self.id)

    def readiness(self, policies: Iterable[Policy]) -> tuple[PolicyReadiness, ...]:
        """The intents that the policies would give now. They are shown, not dispatched."""
        return judge_policies(self.view(), policies)

    @property
    def is_closed(self) -> bool:
        """Whether a finish is committed."""
        return self._engine.ask_readiness(self.id, lambda progress: progress.closed)

    def subscribe(self, after: int = 0) -> Subscription:
        """The graph's committed events past that position, as they come."""
        return Subscription(self._engine.log.path, self._engine.store.notifier, self.id, after)

    def stop(self, *, by: str | None = None, reason: str = "") -> None:
        """Pause durably, and interrupt what runs. Only `wake` lifts this."""
        self._decide(partial(decisions.pause, event=ev.GraphPaused(*check_author(by, reason))))

    def wake(self, *, by: str | None = None, reason: str = "") -> None:
        """Start a drive. Also lifts a pause, and gives a spent supervisor another go."""
        event = ev.GraphWoken(*check_author(by, reason))
        max_turns = self._engine.settings.max_supervisor_turns
        self._decide(partial(decisions.wake, event=event, max_turns=max_turns))

    def approve(self, work_id: str, *, by: str | None = None, reason: str = "") -> None:
        event = ev.Approved(check_work_ref(work_id), *check_author(by, reason))
        self._decide(partial(decisions.approve, event=event))

    def reject(self, work_id: str, *, by: str | None = None, reason: str = "") -> None:
        """Refuse approval, which stops the work."""
        event = ev.Rejected(check_work_ref(work_id), *check_author(by, reason))
        self._decide(partial(decisions.reject, event=event))

    def confirm_replay(self, work_id: str, *, by: str | None = None, reason: str = "") -> None:
        """Let an interrupted run go again, under the same run id."""
        event = ev.ReplayConfirmed(check_work_ref(work_id), *check_author(by, reason))
        self._decide(partial(decisions.confirm_replay, event=event))

    def retry(self, work_id: str, *, by: str | None = None, reason: str = "") -> None:
        """Run failed work again, with a new run id and attempt budget."""
        event = ev.Retried(check_work_ref(work_id), *check_author(by, reason))
        self._decide(partial(decisions.retry, event=event))

    def resolve(
        self,
        work_id: str,
        output: object = msgspec.UNSET,
        error: BaseException | str | None = None,
        *,
        by: str | None = None,
        reason: str = "",
    ) -> None:
        """Record the true outcome of an interrupted run, without running it again."""
        event = ev.Resolved(check_work_ref(work_id), *check_author(by, reason))
        if (output is msgspec.UNSET) == (error is None):
            raise invalid(f"the outcome of {work_id!r}", error, "either output= or error=")
        if error is None:
            what = f"the output of {work_id!r}"
            report = encode_report(TERMINAL_EVENT_ID, "completed", output, what=what)
        else:
            report = encode_report(TERMINAL_EVENT_ID, "failed", error)
        self._decide(partial(decisions.resolve, event=event, report=report))

    def _decide(self, command: Callable[[Draft], None]) -> None:
        self._engine.store.write(self.id, command, wakes=True)

    def __repr__(self) -> str:
        return f"<Graph {self.id!r}>"


def still_running(graph_id: str, timeout: float | None) -> TimeoutError:
    return TimeoutError(f"graph {graph_id!r} is not idle after {timeout:g} s. Its work goes on.")
