"""The commands by which the coordinator starts runs, and records what they do."""

from typing import Literal

import msgspec

from ...eventlog import events as ev
from ...eventlog.errors import GraphError
from ...eventlog.payloads import digest
from ...projections.content.journal import Recorded, read_journal
from ...projections.content.reports import TERMINAL_EVENT_ID, encode_report, runtime_event
from ...projections.state.apply_runs import is_held_back
from ...projections.state.cancelling import is_pending, was_raised
from ...projections.state.checks.claims import UnusableId, find_claim, require_startable
from ...projections.state.checks.journal import (
    check_call_depth,
    duplicate_step,
    is_open_choice,
    may_raise_cancel,
)
from ...projections.state.checks.refusals import revision_conflict
from ...projections.state.checks.runtime import check_reportable, is_repeat
from ...projections.state.copies import may_have_gone_on
from ...projections.state.deadlines import next_deadline
from ...projections.state.journal import unknown_failures
from ...projections.state.nodes import Journal
from ..protocol import commands as c
from .budgets import hold_if_spent
from .children import add_children, stop_children
from .messages import settle
from .transaction import Transaction

# So that a commit stays short when very many are due at once.
_DEADLINES_AT_ONCE = 1000


def start(tx: Transaction, command: c.Start) -> None:
    """A later revision is a conflict only if it broke the plan, so many updates starve nothing."""
    state = tx.state
    if hold_if_spent(tx) and state.over_budget:
        return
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
    if state.copied_work:
        hold_attempt(tx, command.work_id)


def hold_attempt(tx: Transaction, work_id: str) -> None:
    """In a copy, end a confirm attempt as it begins, since the original may have made it."""
    node, claim = find_claim(tx.state, work_id)
    if claim.open and node.spec.replay == "confirm" and may_have_gone_on(tx.state, node):
        tx.append(ev.AttemptRearmed(work_id, claim.attempt, "copied"))


def report(tx: Transaction, event: ev.RuntimeEvent, payload: bytes | None) -> None:
    (end_attempt if event.facet in ev.TERMINALS else record_once)(tx, event, payload)


def record_once(
    tx: Transaction,
    event: ev.RuntimeEvent | ev.StepBegun | ev.StepEnded | ev.Spent | ev.Choice,
    payload: bytes | None,
) -> None:
    """An executor may deliver these twice."""
    state = tx.state
    journal = state.journals.get(event.work_id) or Journal()
    if isinstance(event, ev.StepEnded):
        known, begun = journal.entries.get(event.name), journal.begun.get(event.name)
        is_known = (
            known is not None and (known.kind, known.digest) == ("step", event.payload)
        ) or (begun is not None and begun.tries >= event.tries)
        # An inner step that was cancelled may have raised all the same, and nobody heard of it.
        if event.next_try is not None and unknown_failures(journal, event.name):
            event = msgspec.structs.replace(event, next_try=None)
    elif isinstance(event, ev.StepBegun):
        is_known = journal.has(event.name)
    elif isinstance(event, ev.RunChoice):
        is_known = not is_open_choice(state, event)
    else:
        is_known = is_repeat(state, find_claim(state, event.work_id)[1], event.event_id)
    if not is_known:
        tx.append(event, payload)
        if isinstance(event, ev.GaveUp) and event.name in journal.calls:
            stop_children(tx, journal.calls[event.name])
        if isinstance(event, ev.StepEnded | ev.RunChoice) and event.name in journal.around_waits:
            _give_up_waits_within(tx, journal, event)


def _give_up_waits_within(
    tx: Transaction, journal: Journal, event: ev.StepEnded | ev.RunChoice
) -> None:
    """Nothing is left to take their outcomes, once that step never runs again."""
    for name, wait in list(journal.open_waits.items()):
        origin, is_delay = wait.origin, name in journal.begun
        if event.name in origin.within and not is_delay and journal.stands(name, origin):
            record_once(tx, ev.GaveUp(wait.work_id, event.attempt, name, origin, origin.seen), None)


def end_attempt(
    tx: Transaction,
    event: ev.RuntimeEvent | ev.AttemptRearmed | ev.AttemptSuspended | ev.PathChanged,
    payload: bytes | None,
) -> None:
    """A run that leaves a confirm step's outcome unknown neither waits nor fails for good."""
    if (journal := tx.state.journals.get(event.work_id)) is not None:
        whose = event.work_id, event.attempt
        if isinstance(event, ev.AttemptSuspended | ev.PathChanged) and journal.open_steps:
            is_held = tx.may_have_gone_on(tx.state.graph_id, event.work_id)
            event, payload = ev.AttemptRearmed(*whose, "copied" if is_held else "interrupted"), None
        elif (isinstance(event, ev.RuntimeEvent) and event.facet == "failed") and (
            journal.open_steps or unknown_failures(journal)
        ):
            event = ev.AttemptRearmed(*whose, "failed", payload=event.payload)
        elif isinstance(event, ev.RuntimeEvent) and event.facet != "failed" and was_raised(journal):
            end = encode_report(TERMINAL_EVENT_ID, "cancelled")  # Whatever the agent made of it.
            claim = find_claim(tx.state, event.work_id)[1]
            event, payload = runtime_event(tx.state.graph_id, claim.event, event.attempt, end), None
    tx.append(event, payload)


def begin_step(tx: Transaction, command: c.BeginStep) -> bool | Literal["cancel"]:
    state, event = tx.state, command.event
    claim = find_claim(state, event.work_id)[1]
    check_reportable(claim, event.attempt, "report")
    journal = state.journals.get(event.work_id) or Journal()
    is_held = event.confirm and tx.may_have_gone_on(state.graph_id, event.work_id)
    if event.name in journal.open_steps or event.name in journal.entries:
        # Delivered twice, and perhaps resolved since.
        return not (is_held or event.name in journal.entries)
    if command.may_cancel and is_pending(journal) and not is_held:
        # One that may have been cut short must finish, or its effect would never be undone.
        last_rearm, begun = claim.last_rearm, journal.begun.get(event.name)
        was_lost = (
            last_rearm and last_rearm.losses and last_rearm.event.attempt == event.attempt - 1
        )
        if event.confirm or not (begun.tries == 0 if begun else was_lost):
            return "cancel"
    hold_if_spent(tx)
    if is_held_back(state, event.work_id):
        return False
    if event.confirm:
        held = ev.StepHeld(event.work_id, event.attempt, event.name, event.origin)
        tx.append(held if is_held else event)
    return not is_held


def open_wait(tx: Transaction, command: c.OpenWait) -> Recorded | None:
    """The first opening under a name stands, with a call's first plan."""
    event, origin = command.event, command.event.origin or ev.Origin()
    is_opened = _is_opened(tx, event)
    cancel = ev.CancelRaised(event.work_id, event.attempt, event.name, event.kind, origin)
    if may_raise_cancel(tx.state, cancel):
        tx.append(cancel)
    elif not is_opened:
        if event.kind == "call":
            check_call_depth(tx.state, event.work_id)
            event = msgspec.structs.replace(event, children=add_children(tx, command))
        deadline = None if command.seconds is None else tx.time + command.seconds
        schema = command.schema and _store_schema(tx, event.work_id, command.schema)
        tx.append(msgspec.structs.replace(event, deadline=deadline, schema=schema), command.ask)
    state, journal = tx.state, tx.state.journals[event.work_id]
    settle(tx)  # A message that is already there beats a timeout of 0.
    tx.state = state
    wait = journal.open_waits.get(event.name)
    if wait is not None and wait.deadline is not None and wait.deadline <= tx.time:
        tx.append(ev.BecameDue(event.work_id, event.name))
    entry = journal.entries.get(event.name)
    return entry and read_journal(entry, tx.read)


def pass_deadlines(tx: Transaction, command: c.PassDeadlines) -> None:
    for _ in range(_DEADLINES_AT_ONCE):
        deadline = next_deadline(tx.state)
        if deadline is None or deadline[0] > tx.time:
            return
        tx.append(deadline[1])


def _store_schema(tx: Transaction, work_id: str, schema: bytes) -> ev.Shared | None:
    """The questions of a loop share theirs."""
    known = (tx.state.journals.get(work_id) or Journal()).schema
    if known is None or known.digest != digest(schema) or known.position in tx.state.erased:
        tx.append(ev.SchemaAdded(work_id, digest(schema)), schema)
    return tx.state.journals[work_id].schema


def _is_opened(tx: Transaction, event: ev.WaitOpened) -> bool:
    check_reportable(find_claim(tx.state, event.work_id)[1], event.attempt, "report")
    journal = tx.state.journals.get(event.work_id)
    known = journal and (journal.open_waits.get(event.name) or journal.entries.get(event.name))
    if known and known.kind != event.kind:
        raise duplicate_step(event.work_id, event.name)
    return bool(known)
