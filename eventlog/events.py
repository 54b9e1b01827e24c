"""Every stored event. This file is the schema of formats 1 to 3.

Events are MessagePack arrays: a tag, then every field in order. A released event never changes: a
new field needs a new tag, and a new tag a new format. A `payload` field holds the SHA-256 of the
content stored beside the event, or None if there is none.
"""

from collections.abc import Sequence
from typing import ClassVar, Literal, get_args

import msgspec

Join = Literal["all_completed", "all_settled"]
ReplayPolicy = Literal["safe", "confirm"]
Terminal = Literal["completed", "failed", "cancelled", "skipped"]
Facet = Literal["emitted", "partial", "noted", "completed", "failed", "cancelled", "skipped"]
InputRole = Literal["result", "join", "member", "failure", "item", "record", "group"]
WaitKind = Literal["answer", "sleep", "call"]
RearmCause = Literal[
    "failed", "timeout", "lost", "interrupted", "undispatched", "outcome_unknown", "copied"
]
Asker = Literal["agent", "task", "thread", "maybe_inner", "unknown"]
PathChange = Literal["new_step", "returned", "not_given_up", "other_question"]
WakeOutcome = Literal["waiting_permission", "delivered", "superseded", "retryable_failed"]

TERMINALS = ("completed", "failed", "cancelled", "skipped")
RECORD_FACETS = ("emitted", *TERMINALS)


class Stored(
    msgspec.Struct,
    frozen=True,
    gc=False,
    array_like=True,
    forbid_unknown_fields=True,
):
    pass


class RetryPolicy(Stored, frozen=True):
    attempts: int
    delay: float
    factor: float
    max_delay: float

    def delay_after(self, earlier_failures: int) -> float:
        try:
            return min(self.delay * self.factor**earlier_failures, self.max_delay)
        except OverflowError:
            return self.max_delay if self.delay else 0.0


class Source(Stored, frozen=True):
    """Where a schedule update came from. Its session, run and tool call make it idempotent."""

    session_id: str
    run_id: str
    turn_id: str
    tool_call_id: str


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


class Shared(Stored, frozen=True):
    """Names the payload of a `content_added` or `schema_added` event."""

    position: int
    digest: bytes


class Amount(Stored, frozen=True):
    name: str
    value: float


class Origin(Stored, frozen=True):
    """Where a run asked for a step or a wait.

    `within` names the steps around it, outermost first. `asker` is "agent" for the task or thread
    of the agent, or of the step around it, and "maybe_inner" for a thread that a step may have
    started. `offset` is the seconds since the attempt began, and `seen` the place in the history
    of the latest outcome that had been handed back.
    """

    within: tuple[str, ...] = ()
    asker: Asker = "unknown"
    offset: float = 0.0
    seen: int = 0


class WorkAdded(Stored, frozen=True, tag="work_added"):
    """Takes effect with the `schedule_updated` that follows. The payload is [instruction, args]."""

    work_id: str
    agent: str
    after: tuple[str, ...] = ()
    payload: bytes | None = None
    # The digest that the payload would have with sorted keys, if that differs.
    sorted_payload: bytes | None = None
    retry: RetryPolicy | None = None
    timeout: float | None = None
    join: Join = "all_completed"
    replay: ReplayPolicy = "safe"
    approval: bool = False
    each: str | None = None
    # The work that owns the operator of a follow-up.
    operator: str | None = None
    replaces: str | None = None
    input_ids: tuple[str, ...] = ()

    # What format 2's fields are for work that lacks them.
    version: ClassVar[int] = 1
    not_before: ClassVar[float | None] = None
    priority: ClassVar[int] = 0
    flatten: ClassVar[bool] = False
    parent: ClassVar[str | None] = None
    call: ClassVar[str | None] = None
    shared_instruction: ClassVar[Shared | None] = None
    shared_args: ClassVar[Shared | None] = None


class WorkAdded2(WorkAdded, frozen=True, tag="work_added_2"):
    """Work with format 2's fields, and under its rules for `each`, `all_settled` and `replaces`.

    A shared part is empty in the payload. `sorted_payload` then covers the content as it was given.
    """

    version: ClassVar[int] = 2
    not_before: float | None = None  # pyright: ignore
    priority: int = 0  # pyright: ignore
    flatten: bool = False  # pyright: ignore
    # The work that added it, and the name of that `run.call`.
    parent: str | None = None  # pyright: ignore
    call: str | None = None  # pyright: ignore
    shared_instruction: Shared | None = None  # pyright: ignore
    shared_args: Shared | None = None  # pyright: ignore


class ContentAdded(Stored, frozen=True, tag="content_added"):
    """A long instruction or args, stored once for all of the graph's work that has it."""

    payload: bytes


class WorkStopped(Stored, frozen=True, tag="work_stopped"):
    """Takes effect with the `schedule_updated` that follows."""

    work_id: str
    reason: str
    # The work whose stop or replacement spread to this one.
    cause: str | None = None


class Finished(Stored, frozen=True):
    result_ids: tuple[str, ...]
    record_ids: tuple[str, ...]
    reason: str


class ScheduleUpdated(Stored, frozen=True, tag="schedule_updated"):
    revision: int
    update_id: str
    fingerprint: str
    source: Source
    finish: Finished | None = None
    by: str | None = None
    reason: str = ""


class ItemAdded(Stored, frozen=True, tag="item_added"):
    """A keyed record became an item of `each` work."""

    work_id: str
    group_id: str
    key: str
    record_id: str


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


class ApprovalRequested(Stored, frozen=True, tag="approval_requested"):
    work_id: str


class Decision(Stored, frozen=True):
    """A person's decision on one work item."""

    work_id: str
    by: str | None = None
    reason: str = ""


class Approved(Decision, frozen=True, tag="approved"):
    pass


class Rejected(Decision, frozen=True, tag="rejected"):
    """Followed by the update that stops the work."""


class ReplayConfirmed(Decision, frozen=True, tag="replay_confirmed"):
    pass


class Retried(Decision, frozen=True, tag="retried"):
    pass


class Resolved(Decision, frozen=True, tag="resolved"):
    """Followed by the terminal that the person gave."""


class GraphPaused(Stored, frozen=True, tag="graph_paused"):
    by: str | None = None
    reason: str = ""


class GraphWoken(Stored, frozen=True, tag="graph_woken"):
    by: str | None = None
    reason: str = ""


class WakeClaimed(Stored, frozen=True, tag="wake_claimed"):
    wake_id: str
    root_session_id: str
    reason: str


class WakeAttemptBegun(Stored, frozen=True, tag="wake_attempt_begun"):
    wake_id: str
    attempt_id: str


class WakeAttemptCompleted(Stored, frozen=True, tag="wake_attempt_completed"):
    """`covers` is the position of the turn's view. The payload is the error of a failed turn."""

    wake_id: str
    attempt_id: str
    outcome: WakeOutcome
    covers: int = 0
    payload: bytes | None = None


class WakeExhausted(Stored, frozen=True, tag="wake_exhausted"):
    wake_id: str
    reason: str


class WakeSuperseded(Stored, frozen=True, tag="wake_superseded"):
    wake_id: str
    reason: str


class StepBegun(Stored, frozen=True, tag="step_begun"):
    """A step with replay="confirm" may start."""

    work_id: str
    attempt: int
    name: str

    origin: ClassVar[Origin | None] = None
    confirm: ClassVar[bool] = True


class StepBegun3(StepBegun, frozen=True, tag="step_begun_3"):
    """Without `confirm` it is logged late, and only for a step that a stop cut short."""

    origin: Origin | None = None  # pyright: ignore
    confirm: bool = True  # pyright: ignore


class StepHeld(StepBegun3, frozen=True, tag="step_held"):
    """A confirm step does not start, since the log is a copy and the original may have run it."""


class StepEnded(Stored, frozen=True, tag="step_ended"):
    """The payload is the step's result, or its error."""

    work_id: str
    attempt: int
    name: str
    payload: bytes | None = None
    spent: tuple[Amount, ...] = ()
    failed: bool = False
    # What the error says about being retried.
    fatal: bool = False
    retry_after: float | None = None
    # Emitted while it ran, so a redo that keeps the step keeps their items.
    keys: tuple[str, ...] = ()

    origin: ClassVar[Origin | None] = None
    took: ClassVar[float | None] = None
    tries: ClassVar[int] = 1
    next_try: ClassVar[float | None] = None
    outcome_unknown: ClassVar[bool] = False
    stands: ClassVar[bool] = False


class StepEnded3(StepEnded, frozen=True, tag="step_ended_3"):
    """One try, which `took` that many seconds. With `next_try`, a time, another one follows.

    A failure has an unknown outcome if it may have followed the effect of a confirm step.
    """

    origin: Origin | None = None  # pyright: ignore
    took: float | None = None  # pyright: ignore
    tries: int = 1  # pyright: ignore
    next_try: float | None = None  # pyright: ignore
    outcome_unknown: bool = False  # pyright: ignore
    stands: bool = False  # pyright: ignore


class StepResolved(Stored, frozen=True, tag="step_resolved"):
    """A person gave the outcome of a step that was cut short. The payload is as for its end."""

    work_id: str
    name: str
    payload: bytes | None = None
    failed: bool = False
    by: str | None = None
    reason: str = ""


class WaitOpened(Stored, frozen=True, tag="wait_opened"):
    """A run asked for an answer, a sleep or its children. The payload is what people are asked."""

    work_id: str
    attempt: int
    name: str
    kind: WaitKind
    deadline: float | None = None
    payload: bytes | None = None
    children: tuple[str, ...] = ()

    origin: ClassVar[Origin | None] = None
    schema: ClassVar[Shared | None] = None


class WaitOpened3(WaitOpened, frozen=True, tag="wait_opened_3"):
    """`schema` is the work's latest `schema_added`, if an answer must fit that."""

    origin: Origin | None = None  # pyright: ignore
    schema: Shared | None = None  # pyright: ignore


class SchemaAdded(Stored, frozen=True, tag="schema_added"):
    """The JSON Schema of the work's next typed questions. It is content, as it may list choices."""

    work_id: str
    payload: bytes


class RunChoice(Stored, frozen=True):
    """What an agent did about the step, wait or patch of that name. Later attempts do the same."""

    work_id: str
    attempt: int
    name: str


class GaveUp(RunChoice, frozen=True, tag="gave_up"):
    """The agent cancelled it at its origin's `offset`, when it had `seen` that outcome last."""

    origin: Origin
    seen: int


class FailureStands(RunChoice, frozen=True, tag="failure_stands"):
    """The agent went on from its failure, so no retry runs it again."""


class Patched(RunChoice, frozen=True, tag="patched"):
    """`run.patched` is true from that call of it on, counted from 1."""

    from_call: int


class AnswerSetAside(RunChoice, frozen=True, tag="answer_set_aside"):
    """The answer at that position does not fit, so the question is open. The payload says why."""

    answered_at: int
    payload: bytes | None = None


class PathChanged(Stored, frozen=True, tag="path_changed"):
    """An attempt ended, as it did not retrace what is `recorded` under that name.

    `wanted` is the new step that it asked for, if any. The payload is what it would now ask.
    """

    work_id: str
    attempt: int
    change: PathChange
    recorded: str
    wanted: str | None = None
    payload: bytes | None = None


class Retracted(Stored, frozen=True, tag="retracted"):
    """The partial events at these positions no longer count."""

    work_id: str
    positions: tuple[int, ...]


class AttemptSuspended(Stored, frozen=True, tag="attempt_suspended"):
    """An attempt ended to wait. The work goes on once one of `names` is not an open wait."""

    work_id: str
    attempt: int
    names: tuple[str, ...]


class Answered(Stored, frozen=True, tag="answered"):
    """The payload is the value that was sent."""

    work_id: str
    name: str
    payload: bytes | None = None
    by: str | None = None
    reason: str = ""


class BecameDue(Stored, frozen=True, tag="became_due"):
    """The deadline of that wait has passed or, with no name, the work's `not_before`."""

    work_id: str
    name: str | None = None


class Spent(Stored, frozen=True, tag="spent"):
    """Spending outside a step."""

    work_id: str
    attempt: int
    event_id: str
    amounts: tuple[Amount, ...]


class BudgetSet(Stored, frozen=True, tag="budget_set"):
    """All of the graph's limits from here on."""

    limits: tuple[Amount, ...]
    by: str | None = None
    reason: str = ""


class Redone(Stored, frozen=True, tag="redone"):
    """Ended work runs again, with this retry and timeout.

    The payload is its new [instruction, args], if either changed.
    """

    work_id: str
    payload: bytes | None = None
    retry: RetryPolicy | None = None
    timeout: float | None = None
    from_step: str | None = None
    downstream: bool = True
    by: str | None = None
    reason: str = ""


class Reopened(Stored, frozen=True, tag="reopened"):
    """What the work read has changed, through a redo or a new source, so it runs again."""

    work_id: str


class ContentErased(Stored, frozen=True, tag="content_erased"):
    """The payloads at these positions were erased: the work's or, with no work, the graph's."""

    work_id: str | None
    positions: tuple[int, ...]
    by: str | None = None
    reason: str = ""


class Copied(Stored, frozen=True, tag="copied"):
    """The log is a copy, and this work may have gone further in the original.

    With no `work_ids` it is a graph's first event in the copy, and means all that has not ended
    well. With them, it follows the update by which such work, or the supervisor, added those.
    """

    work_ids: tuple[str, ...] = ()


class Span(Stored, frozen=True):
    """Consecutive positions of a pruned graph, and the hash of the frame before them.

    That hash is left out if the frame before was pruned earlier.
    """

    position: int
    count: int
    previous_hash: bytes | None


class GraphPruned(Stored, frozen=True, tag="graph_pruned"):
    """A graph's last event, alone in its frame, and all that stays of it.

    `digest` is the SHA-256 of the hashes of its frames, in order.
    """

    spans: tuple[Span, ...]
    digest: bytes
    by: str | None = None
    reason: str = ""


WakeEvent = WakeClaimed | WakeAttemptBegun | WakeAttemptCompleted | WakeExhausted | WakeSuperseded

_Format1 = (
    WorkAdded
    | WorkStopped
    | ScheduleUpdated
    | ItemAdded
    | OperatorProvisioned
    | IntentClaimed
    | AttemptBegun
    | AttemptRearmed
    | RuntimeEvent
    | ClaimCancelled
    | ProvisionDeferred
    | DispatchFailed
    | LimitReached
    | ApprovalRequested
    | Approved
    | Rejected
    | ReplayConfirmed
    | Retried
    | Resolved
    | GraphPaused
    | GraphWoken
    | WakeEvent
)
_Format2 = (
    WorkAdded2
    | ContentAdded
    | StepBegun
    | StepEnded
    | StepResolved
    | WaitOpened
    | AttemptSuspended
    | Answered
    | BecameDue
    | Spent
    | BudgetSet
    | Redone
    | Reopened
    | ContentErased
    | GraphPruned
)
Choice = GaveUp | FailureStands | Patched | AnswerSetAside
_Format3 = (
    StepBegun3
    | StepEnded3
    | WaitOpened3
    | SchemaAdded
    | Choice
    | PathChanged
    | Retracted
    | Copied
    | StepHeld
)
Event = _Format1 | _Format2 | _Format3

_FORMAT_OF_TYPE: dict[type, int] = {
    kind: number
    for number, kinds in enumerate((_Format1, _Format2, _Format3), 1)
    for kind in get_args(kinds)
}


def format_of(events: Sequence[Event]) -> int:
    """The lowest log format that can hold the events."""
    return max(map(_format_of, events), default=1)


def _format_of(event: Event) -> int:
    if type(event) is RuntimeEvent:
        if event.facet == "partial" and event.key is not None:
            return 3
        return 2 if event.facet == "skipped" else 1
    if type(event) is AttemptRearmed and event.cause in ("outcome_unknown", "copied"):
        return 3
    return _FORMAT_OF_TYPE[type(event)]


def tag_of(event: Event) -> str:
    return str(event.__struct_config__.tag)


def payload_digest(event: Event) -> bytes | None:
    return getattr(event, "payload", None)
