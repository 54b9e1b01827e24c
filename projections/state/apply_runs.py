"""What the events of claims, attempts and steps do."""

from decimal import Context, Decimal

import msgspec

from ...eventlog import events as ev
from . import items, journal
from .dependencies import open_gate, refresh
from .graph import GraphState
from .inputs import claimed_inputs
from .lifecycle import TRANSITIONS, Trigger
from .links import whole_of
from .nodes import Claim, Entry, Node, Ref, Setback, Wait
from .phases import CLAIMED, RUNNING

# Work that dies with its process this often, with no step in between, may be what kills it.
MAX_LOSSES = 10
# Our own, so that a precision which the host has set changes no total.
_SUMS = Context(prec=40)


def operator_provisioned(state: GraphState, event: ev.OperatorProvisioned, position: int) -> None:
    state.operators[event.work_id] = event
    if state.gated:
        for follow_up in open_gate(state, event.work_id):
            refresh(state, [follow_up])


def intent_claimed(state: GraphState, event: ev.IntentClaimed, position: int) -> None:
    node = state.nodes[event.work_id]
    claim = node.claim = Claim(event, position)
    state.claims.append(claim)
    owner = node.spec.operator
    if owner is not None and state.followed[owner] is None:
        state.followed[owner] = claim
    if node.item is not None and len(event.inputs) > 1:
        claimed_inputs(state, event.inputs)  # Keeps the members that the claim does not list.
    state.limited = False
    # This and the begin change no outcome. Skipping `refresh` makes the fold a fifth faster.
    state.counts[node.phase] -= 1
    state.counts[CLAIMED] += 1
    node.phase = CLAIMED
    if state.changed is not None:
        state.changed[node.work_id] = None


def attempt_begun(state: GraphState, event: ev.AttemptBegun, position: int) -> None:
    node = state.nodes[event.work_id]
    claim = node.claim or state.claimed(event.work_id)[1]
    claim.stage = TRANSITIONS[claim.stage]["begin"]
    claim.attempt = event.attempt
    claim.begun_position = position
    claim.begun_time = state.time
    state.busy[claim.event.operator_id] = node.work_id
    if state.unavailable or state.dispatch_errors:
        state.unavailable.discard(node.work_id)
        state.dispatch_errors.pop(node.work_id, None)
    state.counts[node.phase] -= 1
    state.counts[RUNNING] += 1
    node.phase = RUNNING
    if state.changed is not None:
        state.changed[node.work_id] = None


def attempt_rearmed(state: GraphState, event: ev.AttemptRearmed, position: int) -> None:
    node, claim = state.claimed(event.work_id)
    failures, losses = (claim.setback.failures, claim.setback.losses) if claim.setback else (0, 0)
    is_failure, is_loss = event.cause in ("failed", "timeout"), event.cause == "lost"
    claim.setback = Setback(event, position, failures + is_failure, losses + is_loss)
    trigger: Trigger = "fail" if event.cause in ("failed", "undispatched") else "cut"
    if (
        open_steps(state, node.work_id)
        or (trigger == "cut" and node.spec.replay == "confirm")
        or (is_loss and claim.setback.losses >= MAX_LOSSES)
    ):
        # A confirmation that came before the loss does not cover a step begun since.
        trigger = "lose_unsafe" if is_loss and not open_steps(state, node.work_id) else "cut_unsafe"
    claim.advance(trigger)
    del state.busy[claim.event.operator_id]
    reached = [node]
    if claim.stage != "unconfirmed":
        open_steps(state, node.work_id).clear()
    if is_failure:
        journal.forget_failures(state, node, reached)
    refresh(state, reached)


def attempt_suspended(state: GraphState, event: ev.AttemptSuspended, position: int) -> None:
    node, claim = state.claimed(event.work_id)
    done = state.journal(node.work_id)
    done.awaited = event.names
    claim.advance("suspend")
    if not (event.names and all(name in done.open_waits for name in event.names)):
        claim.advance("resume")
    if claim.setback is not None:  # Its retry has come and gone.
        past = msgspec.structs.replace(claim.setback.event, due=None)
        claim.setback = msgspec.structs.replace(claim.setback, event=past)
    del state.busy[claim.event.operator_id]
    refresh(state, [node])


def runtime_event(state: GraphState, event: ev.RuntimeEvent, position: int) -> None:
    node = state.nodes[event.work_id]
    claim = node.claim or state.claimed(event.work_id)[1]
    facet = event.facet
    if event.record_id is None:
        state.event_ids.setdefault(claim.event.intent_id, set()).add(event.event_id)
        if facet == "noted":
            state.notes.setdefault(event.work_id, []).append((position, event.payload))
        return
    ref = state.records[event.record_id] = Ref(event, position, claim.event)
    if facet == "emitted":
        if event.key is not None:
            reached: list[Node] = []
            items.on_keyed_emit(state, node, event.key, ref, reached)
            refresh(state, reached)
        return
    if claim.stage != "resolving" and claim.stage != "cancelling":
        del state.busy[claim.event.operator_id]
    claim.stage = TRANSITIONS[claim.stage]["abort" if facet == "cancelled" else "end"]
    claim.terminal, claim.begun_position = ref, 0
    if facet == "failed":
        state.last_failure = position
    refresh(state, [node])


def claim_cancelled(state: GraphState, event: ev.ClaimCancelled, position: int) -> None:
    node, claim = state.claimed(event.work_id)
    claim.advance("cancel")
    state.cancel_reasons[claim.event.intent_id] = event.reason
    refresh(state, [node])


def replay_confirmed(state: GraphState, event: ev.ReplayConfirmed, position: int) -> None:
    node, claim = state.claimed(event.work_id)
    claim.advance("confirm")
    open_steps(state, node.work_id).clear()
    refresh(state, [node])


def resolved(state: GraphState, event: ev.Resolved, position: int) -> None:
    state.claimed(event.work_id)[1].advance("resolve")


def step_begun(state: GraphState, event: ev.StepBegun, position: int) -> None:
    state.journal(event.work_id).open_steps[event.name] = None


def step_ended(state: GraphState, event: ev.StepEnded, position: int) -> None:
    node, claim = state.claimed(event.work_id)
    done, outcome = state.journal(event.work_id), "failed" if event.failed else "done"
    done.entries[event.name] = Entry(
        "step", outcome, position, event.payload, event.fatal, event.retry_after, None, event.keys
    )
    done.open_steps.pop(event.name, None)
    if claim.setback is not None and claim.setback.losses:
        claim.setback = msgspec.structs.replace(claim.setback, losses=0)
    if event.spent:
        _spend(state, node, event.spent)


def step_resolved(state: GraphState, event: ev.StepResolved, position: int) -> None:
    node, claim = state.claimed(event.work_id)
    done, outcome = state.journal(event.work_id), "failed" if event.failed else "done"
    done.entries[event.name] = Entry("step", outcome, position, event.payload)
    del done.open_steps[event.name]
    if not done.open_steps:
        claim.advance("confirm")
    refresh(state, [node])


def wait_opened(state: GraphState, event: ev.WaitOpened, position: int) -> None:
    wait = Wait(
        event.work_id,
        event.name,
        event.kind,
        position,
        state.time,
        event.deadline,
        event.payload,
        event.children,
    )
    reached: list[Node] = []
    journal.open_wait(state, wait, reached)
    refresh(state, reached)


def answered(state: GraphState, event: ev.Answered, position: int) -> None:
    done, entry = state.journal(event.work_id), Entry("answer", "done", position, event.payload)
    if event.name in done.open_waits:
        _end_wait(state, done.open_waits[event.name], entry)
    else:
        done.early_answers[event.name] = entry


def became_due(state: GraphState, event: ev.BecameDue, position: int) -> None:
    if event.name is None:
        refresh(state, [state.nodes[event.work_id]])
        return
    wait = state.journals[event.work_id].open_waits[event.name]
    outcome = "done" if wait.kind == "sleep" else "timed_out"
    _end_wait(state, wait, Entry(wait.kind, outcome, position))


def spent(state: GraphState, event: ev.Spent, position: int) -> None:
    node, claim = state.claimed(event.work_id)
    state.event_ids.setdefault(claim.event.intent_id, set()).add(event.event_id)
    _spend(state, node, event.amounts)


def budget_set(state: GraphState, event: ev.BudgetSet, position: int) -> None:
    state.budget = {limit.name: Decimal(repr(limit.value)) for limit in event.limits}
    _judge_budget(state)


def open_steps(state: GraphState, work_id: str) -> dict[str, None]:
    """The work's steps with replay="confirm" that began and did not end."""
    return state.journals[work_id].open_steps if work_id in state.journals else {}


def _end_wait(state: GraphState, wait: Wait, entry: Entry) -> None:
    reached: list[Node] = []
    journal.end_wait(state, wait, entry, reached)
    refresh(state, reached)


def _spend(state: GraphState, node: Node, amounts: tuple[ev.Amount, ...]) -> None:
    """What an item or a child spends counts for its group and its parents too."""
    totals = [state.usage]
    work_id: str | None = node.work_id
    while work_id is not None:
        totals.append(state.usage_of_work.setdefault(work_id, {}))
        work_id = whole_of(state.nodes[work_id])
    for amount in amounts:
        value = Decimal(repr(amount.value))
        for total in totals:
            total[amount.name] = _SUMS.add(total.get(amount.name, 0), value)
    _judge_budget(state)


def _judge_budget(state: GraphState) -> None:
    usage = state.usage
    state.over_budget = any(usage.get(name, 0) >= limit for name, limit in state.budget.items())
