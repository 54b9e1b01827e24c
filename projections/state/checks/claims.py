"""Provisions, claims and the transitions of a claim."""

from collections.abc import Callable, Sequence

from ....eventlog import ids
from ....eventlog.errors import GraphError
from ....eventlog.events import (
    AttemptBegun,
    AttemptRearmed,
    ClaimCancelled,
    DispatchFailed,
    IntentClaimed,
    OperatorProvisioned,
    ProvisionDeferred,
)
from ....eventlog.payloads import digest, digest_of
from ...content.handoff import HOST_PROMPT, PROMPT_VERSION
from ...content.work import find_work
from ..apply import Progress
from ..explain import describe
from ..inputs import ResolvedInput, entries_of, input_edges, resolve_inputs
from ..ledger import Ledger
from ..nodes import Claim, Node
from ..phases import BEGINNABLE, CLAIMABLE, STARTABLE
from .draft import Draft, Entry, inconsistent, require_open, revision_conflict


class UnusableId(GraphError):
    """A refusal of an id that the host supplied. It is no race, so planning again will not help."""


def provision_event(
    progress: Progress, node: Node, inputs: list[ResolvedInput], session_id: str | None = None
) -> OperatorProvisioned:
    """A follow-up provisions its owner's operator only if the owner never will. It adds no edge."""
    graph_id, owner = progress.graph_id, node.operator_owner
    operator_id = ids.operator_id(graph_id, owner)
    edges = input_edges(graph_id, owner, operator_id, inputs) if owner == node.work_id else ()
    session_id = session_id or ids.session_id(graph_id, owner)
    return OperatorProvisioned(owner, operator_id, session_id, edges)


def claim_event(
    progress: Progress,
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
        ids.intent_id(progress.graph_id, node.work_id, progress.generation(node.work_id)),
        operator.operator_id,
        operator.session_id,
        turn_id,
        run_id,
        PROMPT_VERSION if stored_prompt is None else HOST_PROMPT,
        digest(prompt.encode()),
        entries_of(inputs),
        digest_of(stored_prompt),
    )


def start(draft: Draft, revision: int, entries: Sequence[Entry]) -> None:
    """The coordinator's provision, claim and begin, planned at `revision`.

    A later revision is a conflict only if it broke the plan, so many updates starve nothing.
    """
    ledger = draft.ledger
    _require_awake(ledger)
    try:
        for event, payload in entries:
            draft.append(event, payload)
    except GraphError as refusal:
        if revision != ledger.revision and not isinstance(refusal, UnusableId):
            raise revision_conflict(ledger, revision) from None
        raise


def check_provision(ledger: Ledger, event: OperatorProvisioned) -> None:
    require_open(ledger)
    owner = find_work(ledger, event.work_id)
    if event.work_id in ledger.operators:
        raise provision_conflict(event.work_id)
    if owner.spec.operator is not None or (owner.spec.each is not None and owner.is_group):
        raise inconsistent(f"work {event.work_id!r} has no operator of its own")
    if owner.status == "requested":
        _require_phase(ledger, owner, CLAIMABLE)
        inputs = resolve_inputs(ledger, owner)
    elif event.edges or event.work_id not in ledger.followed:
        raise _not_runnable(ledger, owner)
    else:
        inputs = []
    session_id = event.session_id
    if session_id.startswith(ids.SESSION_PREFIX) and session_id != ids.session_id(
        ledger.graph_id, event.work_id
    ):
        raise UnusableId(
            "provision_conflict",
            f"the session id of work {event.work_id!r} is not the derived one. "
            f"A host's own must not start with {ids.SESSION_PREFIX!r}.",
        )
    if event != provision_event(ledger, owner, inputs, session_id):
        raise GraphError(
            "provision_conflict",
            f"the operator or edges of work {event.work_id!r} do not follow from its inputs. "
            "Read them again.",
        )


def check_claim(ledger: Ledger, event: IntentClaimed, is_held: Callable[[bytes], bool]) -> None:
    require_open(ledger)
    node = find_work(ledger, event.work_id)
    if node.claim is not None:
        raise claim_conflict(event.work_id, "its intent is already claimed")
    operator = require_operator(ledger, node)
    generation = ledger.generation(node.work_id)
    if (
        event.intent_id != ids.intent_id(ledger.graph_id, node.work_id, generation)
        or event.operator_id != operator.operator_id
        or event.session_id != operator.session_id
    ):
        raise claim_conflict(event.work_id, "it names another intent or operator")
    if event.inputs != entries_of(resolve_inputs(ledger, node)):
        raise claim_conflict(event.work_id, "its inputs have changed")
    if event.prompt_version != (PROMPT_VERSION if event.payload is None else HOST_PROMPT):
        raise inconsistent(
            f"the prompt of {event.work_id!r} is neither stored nor of a known version"
        )
    first = ledger.first_use[event.operator_id]
    if (
        type(first) is IntentClaimed
        and (first.turn_id == event.turn_id or first.run_id == event.run_id)
    ) or any(map(is_held, ledger.holds_of(event))):
        raise UnusableId(
            "intent_claim_conflict",
            f"work {event.work_id!r} cannot be claimed: another claim holds its turn or run id in "
            "that session. Use ids that never repeat, also across restarts.",
        )


def check_begin(ledger: Ledger, event: AttemptBegun) -> None:
    node, claim = find_claim(ledger, event.work_id)
    _require_phase(ledger, node, BEGINNABLE)
    _require_awake(ledger)
    if event.attempt != claim.attempt + 1 or event.agent != node.spec.agent:
        raise stale_attempt(event.work_id, event.attempt)
    if claim.event.operator_id in ledger.busy:
        raise GraphError(
            "operator_busy",
            f"work {event.work_id!r} shares its operator with "
            f"{ledger.busy[claim.event.operator_id]!r}, which is running. Begin it afterwards.",
        )


def check_rearm(ledger: Ledger, event: AttemptRearmed) -> None:
    _, claim = find_claim(ledger, event.work_id)
    if claim.state != "executing" or not claim.open or event.attempt != claim.attempt:
        raise stale_attempt(event.work_id, event.attempt)


def check_cancel(ledger: Ledger, event: ClaimCancelled) -> None:
    _, claim = find_claim(ledger, event.work_id)
    if claim.state == "cancelled" or claim.terminal is not None:
        raise run_ended(event.work_id)


def check_set_aside(ledger: Ledger, event: ProvisionDeferred | DispatchFailed) -> None:
    _require_phase(ledger, find_work(ledger, event.work_id), STARTABLE)


def find_claim(ledger: Ledger, work_id: str) -> tuple[Node, Claim]:
    node = ledger.nodes.get(work_id) or find_work(ledger, work_id)
    if node.claim is None:
        raise GraphError("intent_not_found", f"work {work_id!r} has no claim. Claim it first.")
    return node, node.claim


def require_operator(ledger: Ledger, node: Node) -> OperatorProvisioned:
    """The operator of work that can be claimed now."""
    require_claimable(ledger, node)
    operator = ledger.operators.get(node.operator_owner)
    if operator is None:
        raise GraphError(
            "operator_not_provisioned",
            f"work {node.work_id!r} has no operator. Provision it first.",
        )
    return operator


def require_claimable(ledger: Ledger, node: Node) -> None:
    require_open(ledger)
    _require_phase(ledger, node, CLAIMABLE)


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


def _require_awake(ledger: Ledger) -> None:
    if ledger.paused:
        raise GraphError("graph_paused", f"graph {ledger.graph_id!r} is paused. Call graph.wake().")


def _require_phase(ledger: Ledger, node: Node, phases: tuple[int, ...]) -> None:
    if node.phase not in phases:
        raise _not_runnable(ledger, node)


def _not_runnable(ledger: Ledger, node: Node) -> GraphError:
    row = describe(ledger, node)
    why = f"deferred ({row.deferred.reason})" if row.deferred else row.state
    return GraphError(
        "work_not_runnable",
        f"work {node.work_id!r} is {why}. Start only what the readiness view lists as runnable.",
    )
