"""Telling running attempts how their steps and waits ended, in the order of their history."""

from functools import partial

from ...eventlog.events import BecameDue
from ...projections.content.journal import Recorded, copy_journal, read_journal
from ...projections.state.checks.claims import run_ended
from ...projections.state.nodes import Journal
from ..protocol.commands import Append
from .state import ActiveAttempt, Context

# The host's clock may step, so it is read this often while a deadline is pending.
CLOCK_CHECK_SECONDS = 1.0


def watch(context: Context, active: ActiveAttempt, name: str, receipt: object) -> None:
    if active.stage == "ended":
        context.answer(receipt, run_ended(active.node.work_id))
        return
    if name in active.watches:  # From an earlier try of the step around it.
        context.answer(active.watches[name], run_ended(active.node.work_id))
    active.watches[name] = receipt
    active.drive.watching[active] = None
    context.hearing.setdefault(active, [])
    _watch_deadline(context, active, name)


def tell(context: Context, active: ActiveAttempt, steps: list[tuple[str, object]]) -> None:
    """Called once a commit is applied whole, since an answer may lie between two steps' ends."""
    journal = active.drive.state.journals.get(active.node.work_id) or Journal()
    told: list[tuple[Recorded | None, object]] = []
    for name, receipt in steps:
        entry = journal.entries.get(name)
        told.append((entry and Recorded("step", entry.outcome, order=entry.order), receipt))
    for name in [name for name in active.watches if name not in journal.open_waits]:
        entry = journal.entries.get(name)
        told.append((entry and read_journal(entry, context.read), active.watches.pop(name)))
    for recorded, receipt in sorted(told, key=lambda row: row[0].order if row[0] else 0):
        context.answer(receipt, recorded)


def steps_within(
    context: Context, active: ActiveAttempt, name: str
) -> tuple[Journal, dict[int, Recorded]]:
    journal = active.drive.state.journals.get(active.node.work_id) or Journal()
    entries = *journal.entries.values(), *journal.retriable.values()
    inner = [entry for entry in entries if name in entry.origin.within]
    return copy_journal(journal), {each.order: read_journal(each, context.read) for each in inner}


def _watch_deadline(context: Context, active: ActiveAttempt, name: str) -> None:
    """The graph's own deadlines are those of work that is not running."""
    state, work_id = active.drive.state, active.node.work_id
    journal = state.journals.get(work_id) or Journal()
    wait = journal.open_waits.get(name)
    if (
        wait is None
        or wait.deadline is None
        or name not in active.watches
        or name in journal.given_up
    ):
        return
    again = partial(_watch_deadline, context, active, name)
    remaining = wait.deadline - max(context.settings.clock(), state.time)
    if remaining <= 0:
        context.propose(active.drive, Append(BecameDue(work_id, name)))
    if not context.settings.is_clock_fake:
        remaining = min(remaining, CLOCK_CHECK_SECONDS)
    context.delay(
        max(remaining, 0.001) if remaining > 0 else CLOCK_CHECK_SECONDS, active.drive, again
    )
