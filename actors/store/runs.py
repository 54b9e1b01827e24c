"""The commands by which the coordinator starts runs, and records what they do."""

import msgspec

from ...eventlog import events as ev
from ...eventlog.errors import GraphError
from ...eventlog.payloads import digest_of
from ...projections.content.journal import Recorded, read_journal
from ...projections.state.apply_runs import open_steps
from ...projections.state.checks.claims import UnusableId, find_claim, require_startable
from ...projections.state.checks.journal import check_call_depth, duplicate_step
from ...projections.state.checks.refusals import revision_conflict
from ...projections.state.checks.runtime import check_reportable, is_known
from ...projections.state.deadlines import next_deadline
from . import commands as c
from .children import add_children
from .transaction import Transaction

# So that a commit stays short when very many are due at once.
_DEADLINES_AT_ONCE = 1000


def append(tx: Transaction, command: c.Append) -> None:
    tx.append(command.event, command.payload)


def start(tx: Transaction, command: c.Start) -> None:
    """A later revision is a conflict only if it broke the plan, so many updates starve nothing."""
    state = tx.state
    require_startable(state)
    if state.nodes[command.work_id].spec_position != command.spec_position:  # A redo came between.
        raise revision_conflict(state, command.revision)
    try:
        for event, payload in command.entries:
            tx.append(event, payload)
    except GraphError as refusal:
        if command.revision != state.revision and not isinstance(refusal, UnusableId):
            raise revision_conflict(state, command.revision) from None
        raise


def record_once(tx: Transaction, command: c.RecordOnce) -> None:
    state, event = tx.state, command.event
    if isinstance(event, ev.StepEnded):
        known = (
            state.journals[event.work_id].entries.get(event.name)
            if event.work_id in state.journals
            else None
        )
        is_repeat = known is not None and (known.kind, known.digest) == ("step", event.payload)
    else:
        is_repeat = is_known(state, find_claim(state, event.work_id)[1], event.event_id)
    if not is_repeat:
        tx.append(event, command.payload)


def end_attempt(tx: Transaction, command: c.EndAttempt) -> None:
    """A run that leaves a confirm step's outcome unknown neither waits nor fails for good."""
    event = command.event
    if open_steps(tx.state, event.work_id):
        if isinstance(event, ev.AttemptSuspended):
            event = ev.AttemptRearmed(event.work_id, event.attempt, "interrupted")
        elif isinstance(event, ev.RuntimeEvent) and event.facet == "failed":
            event = ev.AttemptRearmed(event.work_id, event.attempt, "failed", payload=event.payload)
    tx.append(event, command.payload)


def begin_step(tx: Transaction, command: c.BeginStep) -> bool:
    state, event = tx.state, command.event
    check_reportable(find_claim(state, event.work_id)[1], event.attempt, "report")
    journal = state.journals.get(event.work_id)
    if journal and (event.name in journal.open_steps or event.name in journal.entries):
        return event.name not in journal.entries  # Delivered twice, and perhaps resolved since.
    if command.confirm and not state.over_budget:
        tx.append(event)
    return not state.over_budget


def open_wait(tx: Transaction, command: c.OpenWait) -> Recorded | None:
    work_id, name = command.work_id, command.name
    if not _is_opened(tx, command, command.kind):
        deadline = None if command.seconds is None else tx.time + command.seconds
        event = ev.WaitOpened(
            work_id, command.attempt, name, command.kind, deadline, digest_of(command.ask)
        )
        tx.append(event, command.ask)
    wait = tx.state.journals[work_id].open_waits.get(name)
    if wait is not None and wait.deadline is not None and wait.deadline <= tx.time:
        tx.append(ev.BecameDue(work_id, name))
    return _end_of(tx, command)


def open_call(tx: Transaction, command: c.OpenCall) -> Recorded | None:
    """The first plan under a name stands."""
    if not _is_opened(tx, command, "call"):
        check_call_depth(tx.state, command.work_id)
        opened = ev.WaitOpened(command.work_id, command.attempt, command.name, "call")
        tx.append(msgspec.structs.replace(opened, children=add_children(tx, command)))
    return _end_of(tx, command)


def pass_deadlines(tx: Transaction, command: c.PassDeadlines) -> None:
    for _ in range(_DEADLINES_AT_ONCE):
        deadline = next_deadline(tx.state)
        if deadline is None or deadline[0] > tx.time:
            return
        tx.append(deadline[1])


def _is_opened(tx: Transaction, command: c.OpenWait | c.OpenCall, kind: ev.WaitKind) -> bool:
    check_reportable(find_claim(tx.state, command.work_id)[1], command.attempt, "report")
    journal = tx.state.journals.get(command.work_id)
    known = journal and (journal.open_waits.get(command.name) or journal.entries.get(command.name))
    if known and known.kind != kind:
        raise duplicate_step(command.work_id, command.name)
    return bool(known)


def _end_of(tx: Transaction, command: c.OpenWait | c.OpenCall) -> Recorded | None:
    entry = tx.state.journals[command.work_id].entries.get(command.name)
    return entry and read_journal(entry, tx.read)
