"""Whether a step, a wait, an answer or a deadline may come next."""

import math

from ....eventlog import events as ev
from ....eventlog.errors import GraphError
from ....eventlog.limits import MAX_CALL_DEPTH, MAX_EARLY_ANSWERS, MAX_JOURNAL_NAMES
from .. import cancelling
from ..apply_runs import is_held_back, open_steps
from ..copies import may_have_gone_on
from ..deadlines import deadline_of
from ..graph import GraphState, find_work
from ..lifecycle import Trigger
from ..links import whole_of
from ..nodes import Journal, Node
from ..phases import MEANINGS, STOPPING, UNCLAIMED
from .claims import find_claim, stale_attempt
from .refusals import inconsistent, require_open, wrong_state
from .runtime import check_reportable

_NO_JOURNAL = Journal()


def check_step_begun(state: GraphState, event: ev.StepBegun) -> None:
    _check_new_name(state, event, "report" if event.confirm else "note")
    is_open = event.name in open_steps(state, event.work_id)
    if event.confirm and (is_open or is_held_back(state, event.work_id)):
        raise inconsistent(f"step {event.name!r} of {event.work_id!r} begins twice, or over budget")
    must_be_held = event.confirm and may_have_gone_on(state, state.nodes[event.work_id])
    if must_be_held != isinstance(event, ev.StepHeld):
        raise inconsistent(f"step {event.name!r} ignores whether an original log may have run it")


def check_step_ended(state: GraphState, event: ev.StepEnded) -> None:
    _check_new_name(state, event, "note")
    begun = state.journals.get(event.work_id, _NO_JOURNAL).begun.get(event.name)
    if type(event) is ev.StepEnded3 and event.tries != (begun.tries if begun else 0) + 1:
        raise inconsistent(f"step {event.name!r} of {event.work_id!r} miscounts its tries")
    if event.outcome_unknown and begun is None:
        raise inconsistent(f"step {event.name!r} of {event.work_id!r} is no confirm step")
    if not (0 <= (event.took or 0) < math.inf and 0 <= (event.next_try or 0) < math.inf):
        raise inconsistent(f"step {event.name!r} of {event.work_id!r} has an impossible time")
    is_over = event.outcome_unknown or event.stands
    if (event.next_try is not None and (is_over or event.fatal or not event.failed)) or (
        is_over and not event.failed
    ):
        raise inconsistent(f"step {event.name!r} of {event.work_id!r} ends in two ways at once")


def check_choice(state: GraphState, event: ev.Choice) -> None:
    check_reportable(find_claim(state, event.work_id)[1], event.attempt, "note")
    if not is_open_choice(state, event):
        raise inconsistent(f"the {ev.tag_of(event)} event of {event.name!r} does not apply to it")


def is_open_choice(state: GraphState, event: ev.Choice) -> bool:
    """Whether there is such a choice to make, and it has not been made."""
    journal, name = state.journals.get(event.work_id, _NO_JOURNAL), event.name
    entry = journal.entries.get(name) or journal.retriable.get(name)
    if isinstance(event, ev.Patched):
        return name not in journal.patches and event.from_call > 0
    if name in journal.given_up or (name in journal.standing and name not in journal.cancelled):
        return False
    if isinstance(event, ev.GaveUp):
        return _is_within(journal, event.origin) and 0 <= event.seen <= journal.last_order
    if entry is None:
        return False
    if isinstance(event, ev.FailureStands):
        return entry.outcome == "failed" and name not in journal.standing
    is_given = entry.kind in ("answer", "message") or entry.is_resolved
    return is_given and (entry.outcome, entry.position) == ("done", event.answered_at)


def check_cancel_request(state: GraphState, event: ev.CancelRequested) -> None:
    node = find_work(state, event.work_id)
    if node.is_group or not may_be_cancelled(state, node):
        raise inconsistent(f"{event.work_id!r} is cancelled twice, or after its end")


def may_be_cancelled(state: GraphState, node: Node) -> bool:
    has_ended = MEANINGS[node.phase].moved_by == "nothing" or node.phase == STOPPING
    return not (has_ended or node.terminal or state.journals.get(node.work_id, _NO_JOURNAL).cancel)


def check_cancel_raised(state: GraphState, event: ev.CancelRaised) -> None:
    if not may_raise_cancel(state, event):
        raise inconsistent(f"{event.name!r} of {event.work_id!r} has no cancellation to raise")


def may_raise_cancel(state: GraphState, event: ev.CancelRaised) -> bool:
    claim, name = find_claim(state, event.work_id)[1], event.name
    check_reportable(claim, event.attempt, "report")
    journal = state.journals.get(event.work_id, _NO_JOURNAL)
    if name in journal.open_waits and name not in journal.begun:
        return cancelling.ends_wait(journal, journal.open_waits[name], claim.begun_position)
    is_over = name in journal.entries or name in journal.given_up or name in journal.open_steps
    return cancelling.is_pending(journal) and not is_over and _is_within(journal, event.origin)


def check_path_change(state: GraphState, event: ev.PathChanged) -> None:
    check_suspension(state, event)
    journal = state.journals.get(event.work_id, _NO_JOURNAL)
    entry, change = journal.entries.get(event.recorded), event.change
    if not (
        journal.has(event.recorded)
        and (event.wanted is not None) == (change == "new_step")
        and (event.payload is None or change == "other_question")
        and (change != "not_given_up" or event.recorded in journal.given_up)
        and (change != "other_question" or (entry is not None and entry.kind == "answer"))
    ):
        raise inconsistent(
            f"the history of {event.work_id!r} has no such {event.recorded!r} to retrace"
        )


def check_schema(state: GraphState, event: ev.SchemaAdded) -> None:
    claim = find_claim(state, event.work_id)[1]
    check_reportable(claim, claim.attempt, "report")


def check_retraction(state: GraphState, event: ev.Retracted) -> None:
    owed = state.retractions.get(event.work_id, [])[: len(event.positions)]
    if not owed or tuple(owed) != event.positions:
        raise inconsistent(f"partial events of {event.work_id!r} that count are retracted")


def check_wait_opened(state: GraphState, event: ev.WaitOpened) -> None:
    _check_new_name(state, event, "report")
    if (
        (event.kind == "sleep" and event.deadline is None)
        or (event.children and event.kind != "call")
        or (event.topic is not None and event.kind != "message")
        or event.schema not in (None, state.journals.get(event.work_id, _NO_JOURNAL).schema)
    ):
        raise inconsistent(f"the wait {event.name!r} of {event.work_id!r} is not of its kind")
    for child_id in event.children:
        if find_work(state, child_id).spec.parent != event.work_id or child_id in state.call_of:
            raise inconsistent(f"{child_id!r} is no new child of {event.work_id!r}")
    if event.children:
        check_call_depth(state, event.work_id)


def check_call_depth(state: GraphState, work_id: str) -> None:
    depth, node = 1, state.nodes[work_id]
    while (whole := whole_of(node)) is not None:
        depth += node.item is None
        node = state.nodes[whole]
    if depth > MAX_CALL_DEPTH:
        raise GraphError(
            "call_too_deep",
            f"calls under work {node.work_id!r} are nested more than {MAX_CALL_DEPTH} deep. "
            "Check that the recursion ends, or loop over calls in one run.",
        )


def check_suspension(state: GraphState, event: ev.AttemptSuspended | ev.PathChanged) -> None:
    _, claim = find_claim(state, event.work_id)
    if not claim.allows("suspend") or event.attempt != claim.attempt:
        raise stale_attempt(event.work_id, event.attempt)
    if open_steps(state, event.work_id):
        raise inconsistent(f"{event.work_id!r} waits with a confirm step's outcome unknown")


def check_answer(state: GraphState, event: ev.Answered) -> None:
    node, name = find_work(state, event.work_id), event.name
    if node.is_group:
        raise wrong_state(state, node, "invalid_work", f"its items, {node.work_id}/<key>")
    journal = state.journals.get(event.work_id, _NO_JOURNAL)
    known = journal.entries.get(name) or journal.early_answers.get(name)
    if known is not None and known.outcome == "timed_out":
        raise answer_too_late(event)
    if name in journal.given_up:
        raise answer_too_late(event, "was given up by its agent")
    if name in journal.cancelled:
        raise answer_too_late(event, "was cancelled")
    taken_by = known or journal.open_waits.get(name)
    if taken_by is not None and taken_by.kind != "answer":
        raise GraphError(
            "answer_conflict",
            f"{name!r} is a {taken_by.kind} of work {event.work_id!r}, and takes no answer. "
            "graph.questions() lists the names that do.",
        )
    if known is not None:
        raise GraphError(
            "answer_conflict",
            f"{name!r} of work {event.work_id!r} already has another answer. "
            "To change it, let the work end, then redo it from that name.",
        )
    if MEANINGS[node.phase].moved_by == "nothing" or node.phase == STOPPING or node.terminal:
        raise wrong_state(state, node, "work_ended", "work that has not ended")
    if node.phase in UNCLAIMED:
        require_open(state)
    if taken_by is None and len(journal.early_answers) >= MAX_EARLY_ANSWERS:
        raise GraphError(
            "too_many_answers",
            f"work {event.work_id!r} has {MAX_EARLY_ANSWERS:,} answers that it has not asked for. "
            "Check the names against graph.questions(), or send the rest later.",
        )


def check_due(state: GraphState, event: ev.BecameDue, time: float) -> None:
    due = deadline_of(state, find_work(state, event.work_id), event.name)
    if due is None or due > time:
        raise inconsistent(f"nothing of {event.work_id!r} is due")


def answer_too_late(event: ev.Answered, why: str = "has timed out") -> GraphError:
    return GraphError(
        "answer_too_late",
        f"the wait {event.name!r} of work {event.work_id!r} {why}, and takes no answer. "
        "To ask again, let the work end, then redo it from that name.",
    )


def duplicate_step(work_id: str, name: str) -> GraphError:
    return GraphError(
        "duplicate_step",
        f"work {work_id!r} has already used the name {name!r}. "
        "Put the turn or the call's id in it.",
    )


def _check_new_name(
    state: GraphState, event: ev.StepBegun | ev.StepEnded | ev.WaitOpened, trigger: Trigger
) -> None:
    check_reportable(find_claim(state, event.work_id)[1], event.attempt, trigger)
    journal = state.journals.get(event.work_id, _NO_JOURNAL)
    if event.name in journal.entries or event.name in journal.open_waits:
        raise duplicate_step(event.work_id, event.name)
    if event.origin is not None and not _is_within(journal, event.origin):
        raise inconsistent(f"{event.name!r} of {event.work_id!r} comes from outside its history")
    if trigger == "report" and event.name in journal.given_up:
        raise inconsistent(f"{event.name!r} of {event.work_id!r} begins after it was given up")
    if len(journal.entries) + len(journal.open_waits) >= MAX_JOURNAL_NAMES:
        raise GraphError(
            "too_many_steps",
            f"work {event.work_id!r} has {MAX_JOURNAL_NAMES:,} steps and waits, the limit. "
            "Move some into children with run.call.",
        )


def _is_within(journal: Journal, origin: ev.Origin) -> bool:
    return 0 <= origin.offset < math.inf and 0 <= origin.seen <= journal.last_order
