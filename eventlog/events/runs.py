"""The events of claims and attempts, and what runs report."""

from typing import Literal

from .parts import Amount, Stored

Terminal = Literal["completed", "failed", "cancelled", "skipped"]
Facet = Literal["emitted", "partial", "noted", "completed", "failed", "cancelled", "skipped"]
InputRole = Literal["result", "join", "member", "failure", "item", "record", "group"]
RearmCause = Literal[
    "failed", "timeout", "lost", "interrupted", "undispatched", "outcome_unknown", "copied"
]
TERMINALS = ("completed", "failed", "cancelled", "skipped")
RECORD_FACETS = ("emitted", *TERMINALS)
# Logs hold only a prompt's digest, so the text of a version may never change. A new wording is a
# new version, beside the old one.
PROMPT_VERSION = 1
HOST_PROMPT = 0
# Begins the id of an event from outside any step, which is the same in every attempt.
PASSED_PREFIX = "passed:"


class InputEdge(Stored, frozen=True):
    edge_id: str
    from_operator_id: str


class Input(Stored, frozen=True):
    """One input that a claim fixes.

    result: the output of work named in `after`. join: `each` work named there, followed by a member
    for each completed item. failure: work that an all_settled join took in without an output.
    item: the record that an item of `each` work was made from. record: one of `input_ids`.
    group: a join whose members are not listed, since every item of `each` work would repeat them.
    They are those that the named work had at this claim.

    The `key` of a failure names the work that caused it, if that lies further up.
    """

    name: str
    record_id: str | None
    role: InputRole = "result"
    key: str | None = None


class OperatorProvisioned(Stored, frozen=True, tag="operator_provisioned"):
    work_id: str
    operator_id: str
    session_id: str
    edges: tuple[InputEdge, ...] = ()


class IntentClaimed(Stored, frozen=True, tag="intent_claimed"):
    """The payload is the prompt, when a host rendered it (`prompt_version` 0)."""

    work_id: str
    intent_id: str
    operator_id: str
    session_id: str
    turn_id: str
    run_id: str
    prompt_version: int
    prompt_digest: bytes
    inputs: tuple[Input, ...] = ()
    payload: bytes | None = None


class AttemptBegun(Stored, frozen=True, tag="attempt_begun"):
    work_id: str
    attempt: int
    agent: str
    version: str | None = None


class AttemptRearmed(Stored, frozen=True, tag="attempt_rearmed"):
    """An attempt ended with no terminal. The payload is its error, if it had one."""

    work_id: str
    attempt: int
    cause: RearmCause
    due: float | None = None
    delay: float = 0.0
    payload: bytes | None = None


class AttemptSuspended(Stored, frozen=True, tag="attempt_suspended"):
    """An attempt ended to wait. The work goes on once one of `names` is not an open wait."""

    work_id: str
    attempt: int
    names: tuple[str, ...]


class RuntimeEvent(Stored, frozen=True, tag="runtime_event"):
    """Something that a run reported. The payload is its value, or its error.

    The `key` of a partial event names the step that emitted it.
    """

    work_id: str
    attempt: int
    event_id: str
    facet: Facet
    record_id: str | None = None
    payload: bytes | None = None
    # UTF-8 bytes of the handoff text, so that a prompt need not read what it leaves out.
    size: int = 0
    key: str | None = None


class Retracted(Stored, frozen=True, tag="retracted"):
    """The partial events at these positions no longer count."""

    work_id: str
    positions: tuple[int, ...]


class Spent(Stored, frozen=True, tag="spent"):
    """Spending outside a step."""

    work_id: str
    attempt: int
    event_id: str
    amounts: tuple[Amount, ...]


class ClaimCancelled(Stored, frozen=True, tag="claim_cancelled"):
    work_id: str
    reason: str


class ProvisionDeferred(Stored, frozen=True, tag="provision_deferred"):
    work_id: str


class DispatchFailed(Stored, frozen=True, tag="dispatch_failed"):
    """The work could not be provisioned or rendered. The payload is the error."""

    work_id: str
    payload: bytes | None = None


class LimitReached(Stored, frozen=True, tag="limit_reached"):
    limit: int
