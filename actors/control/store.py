"""The store actor as a public object, for hosts that decide for themselves what runs when."""

import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Self, TypeVar, cast, get_args

import msgspec

from ...eventlog import events as ev
from ...eventlog.limits import (
    check_choice,
    check_count,
    check_id,
    check_optional_id,
    check_reason,
    check_work_ref,
    invalid,
)
from ...eventlog.payloads import digest_of
from ...eventlog.storage import index
from ...eventlog.storage.reader import EventLog
from ...projections.content.failures import encode_failure, failure_of
from ...projections.content.reports import encode_report
from ...projections.schedule import ScheduleUpdate
from ...projections.state.graph import GraphState
from ..backend import Store, write
from ..coordinator.prepare import encode_prompt, fresh_ids
from ..protocol import commands as c
from ..protocol.decisions import encode_resolve
from ..protocol.rows import (
    ClaimRow,
    ProvisionRow,
    RunEvent,
    RunEventRow,
    Transition,
    WakeRow,
    with_errors,
)
from ..protocol.wire import Submit
from ..protocol.work import Finish, Stop, Work, check_author, encode_update, many
from ..store.client import check_callable, random_ids
from ..store.opening import open_unshared
from . import reads

T = TypeVar("T")


class ControlStore:
    """Every method is one transaction. A duplicate returns the stored row and writes nothing.

    `expected_revision` must be the schedule's current revision.
    """

    def __init__(
        self,
        client: Store,
        new_id: Callable[[], str],
        version: str | None,
        close: Callable[[], None],
    ) -> None:
        self.log: EventLog = client.log
        self._client = client
        self._new_id = new_id
        self._version = version
        self._close = close

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        *,
        new_id: Callable[[], str] | None = None,
        clock: Callable[[], float] | None = None,
        version: str | None = None,
    ) -> Self:
        """Open or create a log with the store actor alone."""
        new_id = check_callable(new_id or random_ids(), "new_id")
        version = check_optional_id(version, "version")
        client = open_unshared(path, clock or time.time)
        return cls(client, new_id, version, client.close)

    def close(self) -> None:
        """A system's store closes the whole system."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def commit_schedule_update(
        self,
        graph_id: str,
        add_work: Iterable[Work] = (),
        stop: Iterable[Stop] = (),
        finish: Finish | None = None,
        *,
        source: ev.Source | None = None,
        key: str | None = None,
        update_id: str | None = None,
        by: str | None = None,
        reason: str = "",
    ) -> ScheduleUpdate:
        """With no source, key or id, what was already submitted is dropped, perhaps all of it."""
        request = encode_update(
            add_work,
            stop,
            finish,
            key=key,
            source=source,
            update_id=update_id,
            by=by,
            reason=reason,
        )
        return self._write(graph_id, c.CommitUpdate(request))

    def provision_operator(
        self, graph_id: str, work_id: str, expected_revision: int, *, session_id: str | None = None
    ) -> ProvisionRow:
        """Give runnable work its operator, in a session of the host's own or in the derived one."""
        command = c.Provision(
            work_id=check_work_ref(work_id),
            revision=_revision(expected_revision),
            session_id=check_optional_id(session_id, "the session id"),
        )
        return self._write(graph_id, command)

    def claim_intent_at_schedule_revision(
        self,
        graph_id: str,
        work_id: str,
        expected_revision: int,
        *,
        turn_id: str | None = None,
        run_id: str | None = None,
        prompt: str | None = None,
    ) -> ClaimRow:
        """Claim the work's current intent, which fixes its inputs, its prompt and its ids."""
        fresh_turn_id, fresh_run_id = fresh_ids(self._new_id)
        command = c.ClaimIntent(
            work_id=check_work_ref(work_id),
            revision=_revision(expected_revision),
            turn_id=check_optional_id(turn_id, "the turn id") or fresh_turn_id,
            run_id=check_optional_id(run_id, "the run id") or fresh_run_id,
            prompt=prompt,
            stored_prompt=None if prompt is None else encode_prompt(prompt),
        )
        return self._write(graph_id, command)

    def begin_intent_execution(
        self, graph_id: str, intent_id: str, expected_revision: int
    ) -> Transition:
        """claimed → executing. Run the attempt only if `changed` is true."""
        command = c.BeginIntent(*_intent(intent_id, expected_revision), self._version)
        return self._write(graph_id, command)

    def cancel_intent_execution(
        self, graph_id: str, intent_id: str, expected_revision: int, reason: str
    ) -> Transition:
        """claimed or executing → cancelled, for good."""
        command = c.CancelIntent(*_intent(intent_id, expected_revision), check_reason(reason))
        return self._write(graph_id, command)

    def rearm_intent(self, graph_id: str, intent_id: str, expected_revision: int) -> Transition:
        """executing → claimed, for an attempt that was lost before its terminal."""
        return self._write(graph_id, c.RearmIntent(*_intent(intent_id, expected_revision)))

    def confirm_replay(
        self, graph_id: str, work_id: str, *, by: str | None = None, reason: str = ""
    ) -> None:
        """Let interrupted work with replay="confirm" begin again."""
        event = ev.ReplayConfirmed(check_work_ref(work_id), *check_author(by, reason))
        self._write(graph_id, c.Append(event))

    def resolve(
        self,
        graph_id: str,
        work_id: str,
        output: object = msgspec.UNSET,
        error: BaseException | str | None = None,
        *,
        step: str | None = None,
        by: str | None = None,
        reason: str = "",
    ) -> None:
        """Record the true outcome of an interrupted run, or of its step, without running it."""
        self._write(graph_id, encode_resolve(work_id, output, error, step, by, reason))

    def commit_runtime_events(
        self, graph_id: str, intent_id: str, attempt: int, events: Iterable[RunEvent]
    ) -> list[RunEventRow]:
        """Feed in what the current attempt reported. Idempotent by event id, and all or nothing."""
        reports = [
            encode_report(
                check_id(event.event_id, "the event id"),
                cast("ev.Facet", check_choice(event.kind, "the event's kind", get_args(ev.Facet))),
                event.value,
                event.key,
                f"the value of event {event.event_id!r}",
            )
            for event in many(events, RunEvent, "events")
        ]
        command = c.CommitReports(
            intent_id=check_id(intent_id, "the intent id"),
            attempt=check_count(attempt, "attempt"),
            reports=reports,
        )
        return self._write(graph_id, command)

    def claim_supervisor_wake(
        self,
        graph_id: str,
        wake_id: str,
        reason: str = "idle",
        *,
        root_session_id: str | None = None,
    ) -> WakeRow:
        root = check_id(
            graph_id if root_session_id is None else root_session_id, "the root session"
        )
        event = ev.WakeClaimed(check_id(wake_id, "the wake id"), root, check_reason(reason))
        return self._change_wake(graph_id, c.ClaimWake(event))

    def begin_supervisor_wake_attempt(
        self, graph_id: str, wake_id: str, attempt_id: str, *, max_attempts: int | None = None
    ) -> WakeRow:
        """`created` says whether this call acquired the wake."""
        if max_attempts is not None:
            check_count(max_attempts, "max_attempts")
        event = ev.WakeAttemptBegun(
            check_id(wake_id, "the wake id"), check_id(attempt_id, "the attempt id")
        )
        command = c.BeginWake(event, max_attempts)
        return self._change_wake(graph_id, command)

    def complete_supervisor_wake_attempt(
        self,
        graph_id: str,
        wake_id: str,
        attempt_id: str,
        outcome: ev.WakeOutcome,
        *,
        covers: int = 0,
        error: str | None = None,
    ) -> WakeRow:
        """`covers` is the position of the view that a delivered turn saw."""
        payload = (
            None if error is None else encode_failure(failure_of(check_reason(error, "the error")))
        )
        event = ev.WakeAttemptCompleted(
            check_id(wake_id, "the wake id"),
            check_id(attempt_id, "the attempt id"),
            cast("ev.WakeOutcome", check_choice(outcome, "outcome", get_args(ev.WakeOutcome))),
            check_count(covers, "covers", least=0),
            digest_of(payload),
        )
        command = c.CompleteWake(event, payload)
        return self._change_wake(graph_id, command)

    def exhaust_supervisor_wake(self, graph_id: str, wake_id: str, reason: str) -> WakeRow:
        if not check_reason(reason):
            raise invalid("the reason", reason, "1 to 4,000 characters")
        event = ev.WakeExhausted(check_id(wake_id, "the wake id"), check_reason(reason))
        return self._change_wake(graph_id, c.ExhaustWake(event))

    def supersede_supervisor_wakes(
        self,
        root_session_ids: Iterable[str],
        reason: str,
        *,
        graph_ids: Iterable[str] | None = None,
    ) -> int:
        """End the open wakes of those root sessions, and return how many there were."""
        roots = set(many(root_session_ids, str, "root_session_ids"))
        graphs = self._graphs_with_open_wakes()
        if graph_ids is not None:
            graphs = sorted(set(graphs).intersection(many(graph_ids, str, "graph_ids")))
        command = c.SupersedeWakes(check_reason(reason), frozenset(roots))
        return sum(self._client.submit(Submit(graphs, command, wakes=False)))

    def recover_supervisor_wakes(self) -> list[WakeRow]:
        """The wakes that are not final. It changes none: only their runner knows how they ended."""
        graphs = self._graphs_with_open_wakes()
        return [
            self._with_errors(row)
            for graph_id in graphs
            for row in self._read(graph_id, reads.open_wakes)
        ]

    def revision(self, graph_id: str) -> int:
        return self._read(graph_id, lambda state: state.revision)

    def get_schedule_update(self, graph_id: str, update_id: str) -> ScheduleUpdate | None:
        update_id = check_id(update_id, "the update id")
        return self._read(graph_id, partial(reads.update, update_id=update_id))

    def list_schedule_updates(self, graph_id: str) -> list[ScheduleUpdate]:
        return self._read(graph_id, reads.updates)

    def get_provision(self, graph_id: str, work_id: str) -> ProvisionRow | None:
        return self._read(graph_id, partial(reads.provision, work_id=check_work_ref(work_id)))

    def list_provisions(self, graph_id: str) -> list[ProvisionRow]:
        return self._read(graph_id, reads.provisions)

    def get_claim(self, graph_id: str, intent_id: str) -> ClaimRow | None:
        intent_id = check_id(intent_id, "the intent id")
        return self._read(graph_id, partial(reads.claim, intent_id=intent_id))

    def list_claims(self, graph_id: str) -> list[ClaimRow]:
        return self._read(graph_id, reads.claims)

    def get_supervisor_wake(self, graph_id: str, wake_id: str) -> WakeRow | None:
        wake_id = check_id(wake_id, "the wake id")
        row = self._read(graph_id, partial(reads.wake, wake_id=wake_id))
        return row and self._with_errors(row)

    def list_supervisor_wakes(self, graph_id: str) -> list[WakeRow]:
        return [self._with_errors(row) for row in self._read(graph_id, reads.wakes)]

    def _write(self, graph_id: str, command: c.Command[T]) -> T:
        return write(self._client, check_id(graph_id, "the graph id"), command, wakes=False)

    def _read(self, graph_id: str, ask: Callable[[GraphState], T]) -> T:
        return self._client.read(check_id(graph_id, "the graph id"), ask)

    def _change_wake(self, graph_id: str, command: c.Command[WakeRow]) -> WakeRow:
        return self._with_errors(self._write(graph_id, command))

    def _with_errors(self, row: WakeRow) -> WakeRow:
        if all(attempt.status in ("running", "delivered") for attempt in row.attempts):
            return row
        places = self._read(row.graph_id, partial(reads.wake_errors, wake_id=row.wake_id))
        return with_errors(row, places, self.log.payload)

    def _graphs_with_open_wakes(self) -> list[str]:
        self._client.replies.check()
        return sorted(graph_id for graph_id, bits in self.log.summaries() if bits & index.OPEN_WAKE)


def _revision(value: object) -> int:
    return check_count(value, "expected_revision", least=0)


def _intent(intent_id: object, revision: object) -> tuple[str, int]:
    return check_id(intent_id, "the intent id"), _revision(revision)
