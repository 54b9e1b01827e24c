"""Provisions, claims and the transitions of a claim."""

from collections.abc import Callable

from ....eventlog import ids
from ....eventlog.errors import GraphError
from ....eventlog.events import (
    HOST_PROMPT,
    PROMPT_VERSION,
    AttemptBegun,
    AttemptRearmed,
    ClaimCancelled,
    Copied,
    DispatchFailed,
    IntentClaimed,
    OperatorProvisioned,
    ProvisionDeferred,
)
from ....eventlog.payloads import digest, digest_of
from ....eventlog.storage.index import hold_key
from ..copies import may_have_gone_on
from ..deferrals import describe
from ..graph import GraphState, find_work
from ..inputs import ResolvedInput, entries_of, input_edges, resolve_inputs
from ..nodes import Claim, Node
from ..phases import BEGINNABLE, CLAIMABLE, STARTABLE
from .refusals import inconsistent, require_open


class UnusableId(GraphError):
    """A refusal of an id that the host supplied. It is no race, so planning again will not help."""


def provision_event(
    state: GraphState, node: Node, inputs: list[ResolvedInput], session_id: str | None = None
) -> OperatorProvisioned:
    """A follow-up provisions its owner's operator only if the owner never will. It adds no edge."""
    graph_id, owner = state.graph_id, node.operator_owner
    operator_id = ids.operator_id(graph_id, owner)
    edges = input_edges(graph_id, owner, operator_id, inputs) if owner == node.work_id else ()
    session_id = session_id or ids.session_id(graph_id, owner)
    return OperatorProvisioned(owner, operator_id, session_id, edges)


def claim_event(
    state: GraphState,
    node: Node,
    operator: OperatorProvisioned,
    inputs: list[ResolvedInput],
    turn_id: str,
    run_id: str,
    prompt: str,
    stored_prompt: bytes | None,
) -> IntentClaimed:
    return IntentClaimed(
        node.work_id,
        ids.intent_id(state.graph_id, node.work_id, state.generation(node.work_id)),
        operator.operator_id,
        operator.session_id,
        turn_id,
        run_id,
        PROMPT_VERSION if stored_prompt is None else HOST_PROMPT,
        digest(prompt.encode()),
        entries_of(inputs),
        digest_of(stored_prompt),
    )


def check_provision(state: GraphState, event: OperatorProvisioned) -> None:
    require_open(state)
    owner = find_work(state, event.work_id)
    if event.work_id in state.operators:
        raise provision_conflict(event.work_id)
    if owner.spec.operator is not None or (owner.spec.each is not None and owner.is_group):
        raise inconsistent(f"work {event.work_id!r} has no operator of its own")
    if owner.may_run:
        _require_phase(state, owner, CLAIMABLE)
        inputs = resolve_inputs(state, owner)
    elif event.edges or event.work_id not in state.followed:
        raise _not_runnable(state, owner)
    else:
        inputs = []
    session_id = event.session_id
    if session_id.startswith(ids.SESSION_PREFIX) and session_id != ids.session_id(
        state.graph_id, event.work_id
    ):
        raise UnusableId(
            "provision_conflict",
            f"the session id of work {event.work_id!r} is not the derived one. "
            f"A host's own must not start with {ids.SESSION_PREFIX!r}.",
        )
    if event != provision_event(state, owner, inputs, session_id):
        raise GraphError(
            "provision_conflict",
            f"the operator or edges of work {event.work_id!r} do not follow from its inputs. "
            "Read them again.",
        )


def check_claim(state: GraphState, event: IntentClaimed, is_held: Callable[[bytes], bool]) -> None:
    require_open(state)
    node = state.nodes.get(event.work_id) or find_work(state, event.work_id)
    if node.claim is not None:
        raise claim_conflict(event.work_id, "its intent is already claimed")
    operator = require_operator(state, node)
    generation = state.generation(node.work_id)
    if (
        event.intent_id != ids.intent_id(state.graph_id, node.work_id, generation)
        or event.operator_id != operator.operator_id
        or event.session_id != operator.session_id
    ):
        raise claim_conflict(event.work_id, "it names another intent or operator")
    if event.inputs != entries_of(resolve_inputs(state, node)):
        raise claim_conflict(event.work_id, "its inputs have changed")
    if event.prompt_version != (PROMPT_VERSION if event.payload is None else HOST_PROMPT):
        raise inconsistent(
            f"the prompt of {event.work_id!r} is neither stored nor of a known version"
        )
    first = _first_claim(state, node)
    repeats_first = first and (first.turn_id == event.turn_id or first.run_id == event.run_id)
    if repeats_first or any(map(is_held, _holds(event, first))):
        raise UnusableId(
            "intent_claim_conflict",
            f"work {event.work_id!r} cannot be claimed: another claim holds its turn or run id in "
            "that session. Use ids that never repeat, also across restarts.",
        )


def holds_of(state: GraphState, event: object) -> list[bytes]:
    """The turn and run ids that an event, not yet applied, adds to the log-wide index.

    The first claim on a derived session needs none: no other graph can have that session.
    """
    if type(event) is not IntentClaimed:
        return []
    return _holds(event, _first_claim(state, state.nodes[event.work_id]))


def _holds(event: IntentClaimed, first: IntentClaimed | None) -> list[bytes]:
    session = event.session_id
    if first is None and session.startswith(ids.SESSION_PREFIX):
        return []
    return [hold_key(session, "turn", event.turn_id), hold_key(session, "run", event.run_id)]


def _first_claim(state: GraphState, node: Node) -> IntentClaimed | None:
    """The earliest claim on the work's operator."""
    owner = node.spec.operator or node.work_id
    own = state.past_claims[owner][0] if owner in state.past_claims else state.nodes[owner].claim
    follow_up = state.followed.get(owner)
    if own is None or (follow_up is not None and follow_up.position < own.position):
        return follow_up and follow_up.event
    return own.event


def check_begin(state: GraphState, event: AttemptBegun) -> None:
    node, claim = find_claim(state, event.work_id)
    _require_phase(state, node, BEGINNABLE)
    require_startable(state)
    if event.attempt != claim.attempt + 1 or event.agent != node.spec.agent:
        raise stale_attempt(event.work_id, event.attempt)
    if claim.event.operator_id in state.busy:
        raise GraphError(
            "operator_busy",
            f"work {event.work_id!r} shares its operator with "
            f"{state.busy[claim.event.operator_id]!r}, which is running. Begin it afterwards.",
        )


def check_rearm(state: GraphState, event: AttemptRearmed) -> None:
    node, claim = find_claim(state, event.work_id)
    if not claim.allows("fail") or event.attempt != claim.attempt:
        raise stale_attempt(event.work_id, event.attempt)
    if event.cause == "outcome_unknown" and node.spec.replay != "confirm":
        raise inconsistent(f"work {event.work_id!r} is safe to repeat, whatever its outcome")
    if event.cause == "copied" and not may_have_gone_on(state, node):
        raise inconsistent(f"work {event.work_id!r} is held, and no copy of the log calls for it")


def check_copied(state: GraphState, event: Copied) -> None:
    for work_id in event.work_ids:
        find_work(state, work_id)


def check_cancel(state: GraphState, event: ClaimCancelled) -> None:
    _, claim = find_claim(state, event.work_id)
    if not claim.allows("cancel"):
        raise run_ended(event.work_id)


def check_set_aside(state: GraphState, event: ProvisionDeferred | DispatchFailed) -> None:
    _require_phase(state, find_work(state, event.work_id), STARTABLE)


def find_claim(state: GraphState, work_id: str) -> tuple[Node, Claim]:
    node = state.nodes.get(work_id) or find_work(state, work_id)
    if node.claim is None:
        raise GraphError("intent_not_found", f"work {work_id!r} has no claim. Claim it first.")
    return node, node.claim


def require_operator(state: GraphState, node: Node) -> OperatorProvisioned:
    """The operator of work that can be claimed now."""
    if state.closed or node.phase not in CLAIMABLE:
        require_claimable(state, node)
    operator = state.operators.get(node.spec.operator or node.work_id)
    if operator is None:
        raise GraphError(
            "operator_not_provisioned",
            f"work {node.work_id!r} has no operator. Provision it first.",
        )
    return operator


def require_claimable(state: GraphState, node: Node) -> None:
    require_open(state)
    _require_phase(state, node, CLAIMABLE)


def provision_conflict(work_id: str) -> GraphError:
    return GraphError(
        "provision_conflict",
        f"work {work_id!r} already has an operator, in another session. Use the stored one.",
    )


def claim_conflict(work_id: str, problem: str) -> GraphError:
    return GraphError(
        "intent_claim_conflict",
        f"work {work_id!r} cannot be claimed: {problem}. Read it again.",
    )


def stale_attempt(work_id: str, attempt: int) -> GraphError:
    return GraphError(
        "stale_attempt",
        f"attempt {attempt} of work {work_id!r} is not the current one. Discard what it reports.",
    )


def run_ended(work_id: str) -> GraphError:
    return GraphError(
        "run_ended",
        f"the run of work {work_id!r} has ended or was cancelled. Discard what it reports.",
    )


def require_startable(state: GraphState) -> None:
    if state.paused:
        raise GraphError("graph_paused", f"graph {state.graph_id!r} is paused. Call graph.wake().")
    if state.over_budget:
        raise GraphError(
            "budget_exhausted",
            f"graph {state.graph_id!r} has spent its budget. Raise it with graph.set_budget.",
        )


def _require_phase(state: GraphState, node: Node, phases: tuple[int, ...]) -> None:
    if node.phase not in phases:
        raise _not_runnable(state, node)


def _not_runnable(state: GraphState, node: Node) -> GraphError:
    row = describe(state, node)
    why = f"deferred ({row.deferred.reason})" if row.deferred else row.state
    return GraphError(
        "work_not_runnable",
        f"work {node.work_id!r} is {why}. Start only what the readiness view lists as runnable.",
    )
