"""What the events of claims, attempts and spending do."""

import math
from decimal import Context, Decimal
from itertools import product

import msgspec

from ...eventlog import events as ev
from ...eventlog import lookups
from . import cancelling, copies, items, journal, streams
from .dependencies import open_gate, refresh
from .graph import GraphState
from .inputs import claimed_inputs
from .lifecycle import TRANSITIONS, Trigger
from .links import whole_of
from .nodes import Claim, Journal, LastRearm, Node, Ref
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
    if state.journals and node.work_id in state.journals:
        state.askers[node.work_id] = None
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
    failures, losses = (
        (claim.last_rearm.failures, claim.last_rearm.losses) if claim.last_rearm else (0, 0)
    )
    is_failure = event.cause in ("failed", "timeout", "outcome_unknown")
    is_loss = event.cause == "lost"
    if is_failure and (done := state.journals.get(node.work_id)):
        done.open_steps.update(dict.fromkeys(journal.unknown_failures(done)))
    claim.last_rearm = LastRearm(event, position, failures + is_failure, losses + is_loss)
    trigger: Trigger = "fail" if event.cause in ("failed", "undispatched") else "cut"
    if (
        open_steps(state, node.work_id)
        or (trigger == "cut" and node.spec.replay == "confirm")
        or (is_loss and claim.last_rearm.losses >= MAX_LOSSES)
    ):
        # A confirmation that came before the loss does not cover a step begun since.
        trigger = "lose_unsafe" if is_loss and not open_steps(state, node.work_id) else "cut_unsafe"
    claim.advance(trigger)
    if cancelling.is_pending(state.journals.get(node.work_id)):
        drop_retry_delay(claim)
    del state.busy[claim.event.operator_id]
    reached = [node]
    if claim.stage != "unconfirmed":
        open_steps(state, node.work_id).clear()
    if is_failure:
        journal.forget_failures(state, node, reached)
    streams.retract(state, node.work_id)
    refresh(state, reached)


def attempt_suspended(state: GraphState, event: ev.AttemptSuspended, position: int) -> None:
    node, claim = state.claimed(event.work_id)
    done = state.journal(node.work_id)
    done.awaited = event.names
    claim.advance("suspend")
    waits = [done.open_waits.get(name) for name in event.names]
    is_cancelled = done.cancel is not None and (
        (done.cancel[1] > claim.begun_position and cancelling.is_pending(done))
        or any(wait and cancelling.ends_wait(done, wait, math.inf) for wait in waits)
    )
    if is_cancelled or not (waits and all(waits)):
        claim.advance("resume")
    streams.keep(state, node.work_id, None)
    _end_without_failing(state, node, claim)


def path_changed(state: GraphState, event: ev.PathChanged, position: int) -> None:
    node, claim = state.claimed(event.work_id)
    state.journal(node.work_id).path_change = event, position
    claim.advance("change_path")
    _end_without_failing(state, node, claim)


def drop_retry_delay(claim: Claim) -> None:
    if claim.last_rearm is not None:
        past = msgspec.structs.replace(claim.last_rearm.event, due=None)
        claim.last_rearm = msgspec.structs.replace(claim.last_rearm, event=past)


def _end_without_failing(state: GraphState, node: Node, claim: Claim) -> None:
    streams.retract(state, node.work_id)
    drop_retry_delay(claim)  # Its retry has come and gone.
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
        else:
            streams.add(state, event, position, claim.event.intent_id)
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
    if state.run is not None:
        judge_budget(state)
    if facet == "failed":
        state.last_failure, state.last_error = position, (position, event.payload)
    refresh(state, [node])


def claim_cancelled(state: GraphState, event: ev.ClaimCancelled, position: int) -> None:
    node, claim = state.claimed(event.work_id)
    claim.advance("cancel")
    state.cancel_reasons[claim.event.intent_id] = event.reason
    refresh(state, [node])


def replay_confirmed(state: GraphState, event: ev.ReplayConfirmed, position: int) -> None:
    node = state.nodes[event.work_id]
    claim, done = node.claim, state.journals.get(node.work_id)
    if state.copied_work and not (claim and claim.stage == "path_changed"):
        copies.on_confirmed(state, node)
    if claim is None or not claim.allows("confirm"):  # In a copy, before anything was held.
        return
    if claim.stage == "path_changed" and done and done.path_change:
        done.accepted_until, change = done.last_order, done.path_change[0]
        if change.change == "not_given_up":
            done.given_up.pop(change.recorded, None)
    claim.advance("confirm")
    open_steps(state, node.work_id).clear()
    refresh(state, [node])


def resolved(state: GraphState, event: ev.Resolved, position: int) -> None:
    state.claimed(event.work_id)[1].advance("resolve")


def spent(state: GraphState, event: ev.Spent, position: int) -> None:
    node, claim = state.claimed(event.work_id)
    state.event_ids.setdefault(claim.event.intent_id, set()).add(event.event_id)
    add_spending(state, node, event.amounts)


def retracted(state: GraphState, event: ev.Retracted, position: int) -> None:
    left = state.retractions.pop(event.work_id)[len(event.positions) :]
    if left:
        state.retractions[event.work_id] = left


def budget_set(state: GraphState, event: ev.BudgetSet, position: int) -> None:
    state.budget = {limit.name: Decimal(repr(limit.value)) for limit in event.limits}
    judge_budget(state)


def open_steps(state: GraphState, work_id: str) -> dict[str, None]:
    """The work's steps with replay="confirm" whose outcome is not known."""
    return state.journals[work_id].open_steps if work_id in state.journals else {}


def add_spending(state: GraphState, node: Node, amounts: tuple[ev.Amount, ...]) -> None:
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
        parts = int(_SUMS.multiply(value, lookups.PARTS_PER_UNIT))
        periods = [lookups.period_of(per, state.time) for per in (None, "day", "month")]
        shares = product([(), *lookups.label_sets(state.labels)], periods)
        keys = [lookups.usage_key(*each, amount.name) for each in shares]
        lookups.add_counts(state.counted, [(key, parts) for key in keys])
    judge_budget(state)


def judge_budget(state: GraphState) -> None:
    usage = state.usage
    is_spent = any(usage.get(name, 0) >= limit for name, limit in state.budget.items())
    state.over_budget = (is_spent or state.held is not None) and not _is_cleaning_up(state)


def is_held_back(state: GraphState, work_id: str) -> bool:
    """Whether a budget keeps the work's steps from starting."""
    return state.over_budget and not (work_id in state.journals and state.journals[work_id].cancel)


def _is_cleaning_up(state: GraphState) -> bool:
    """All that a run's graph holds is that run's, so no budget holds it once that is cancelled."""
    if state.run is None or not state.journals.get(state.run.work_id, Journal()).cancel:
        return False
    nodes = (state.nodes[work_id] for work_id, done in state.journals.items() if done.cancel)
    return any(node.status == "requested" and node.terminal is None for node in nodes)
