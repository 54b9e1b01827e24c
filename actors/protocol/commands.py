"""Everything that the store can be asked to write, as data. `decide` has the rule for each.

A command's type parameter is its result. Any command may instead be refused with a GraphError.
"""

from typing import Generic, Literal, TypeVar

import msgspec
from msgspec import UNSET, UnsetType

from ...eventlog import events as ev
from ...projections.content.journal import Recorded
from ...projections.content.reports import Report
from ...projections.schedule import ScheduleUpdate
from ...projections.state.links import CallingRun
from .rows import ClaimRow, ProvisionRow, RunEventRow, Transition, WakeRow
from .work import AnyWorkAdded, UpdateRequest

R_co = TypeVar("R_co", covariant=True)


class Command(msgspec.Struct, Generic[R_co], frozen=True, gc=False, tag=True):
    pass


class Updated(msgspec.Struct, frozen=True):
    """`retuned` is resubmitted work whose `retry` or `timeout` is not the stored one."""

    revision: int
    created: bool
    retuned: tuple[str, ...] = ()


# From a graph's handle.


class Update(Command[Updated], frozen=True):
    request: UpdateRequest


class Append(Command[None], frozen=True):
    """One event, with its content. The store's rule for it follows from its type.

    `delay` is the seconds from now to the next try of the step that the event ends.
    """

    event: ev.Event
    payload: bytes | None = None
    delay: float | None = None


class Resolve(Command[None], frozen=True):
    """`report` is the outcome of the run or, with `step`, of that step."""

    event: ev.Resolved
    report: Report
    step: str | None = None


class Redo(Command[None], frozen=True):
    """`instruction` and `args` are JSON. What is unset stays as it is."""

    work_id: str
    instruction: bytes | UnsetType = UNSET
    args: bytes | UnsetType = UNSET
    retry: ev.RetryPolicy | UnsetType | None = UNSET
    timeout: float | UnsetType | None = UNSET
    from_step: str | None = None
    downstream: bool = True
    by: str | None = None
    reason: str = ""


class SetBudget(Command[None], frozen=True):
    """A limit of None is lifted. Those that are not named stay."""

    limits: dict[str, float | None]
    by: str | None = None
    reason: str = ""


class Forget(Command[int], frozen=True):
    work_id: str | None
    by: str | None = None
    reason: str = ""


class Label(Command[None], frozen=True):
    """A value of None removes the label. Those that are not named stay."""

    labels: dict[str, str | None]


class SetSharedBudget(Command[None], frozen=True):
    digests: tuple[bytes, ...]
    per: ev.Period | None
    change: SetBudget


class ForgetTopic(Command[int], frozen=True):
    topic: str
    by: str | None = None
    reason: str = ""


# For a run. These go to its latest graph.


class StartRun(Command[bool], frozen=True):
    """False if the run exists. `arg` is JSON."""

    run: str
    work: ev.WorkAdded
    arg: bytes | None
    labels: dict[str, str] = {}
    caller: CallingRun | None = None
    traceparent: str | None = None
    # In a copy: a tick that the original may have run.
    may_have_run: bool = False


class Post(Command[bool], frozen=True):
    """False for a duplicate. For a topic, the graph is a new one that the message may need."""

    topic: str | None
    payload: bytes | None
    key_digest: bytes | None
    by: str | None = None
    reason: str = ""


class Fork(Command[None], frozen=True):
    from_step: str
    run: str
    by: str | None = None
    reason: str = ""


# From the control store. `revision` must be the current one.


class CommitUpdate(Command[ScheduleUpdate], frozen=True):
    """Unlike `Update`, it takes work for any agent."""

    request: UpdateRequest


class Provision(Command[ProvisionRow], frozen=True):
    work_id: str
    revision: int
    session_id: str | None


class ClaimIntent(Command[ClaimRow], frozen=True):
    work_id: str
    revision: int
    turn_id: str
    run_id: str
    prompt: str | None
    stored_prompt: bytes | None


class BeginIntent(Command[Transition], frozen=True):
    intent_id: str
    revision: int
    version: str | None


class CancelIntent(Command[Transition], frozen=True):
    intent_id: str
    revision: int
    reason: str


class RearmIntent(Command[Transition], frozen=True):
    intent_id: str
    revision: int


class CommitReports(Command[list[RunEventRow]], frozen=True):
    intent_id: str
    attempt: int
    reports: list[Report]


class ClaimWake(Command[WakeRow], frozen=True):
    event: ev.WakeClaimed


class BeginWake(Command[WakeRow], frozen=True):
    event: ev.WakeAttemptBegun
    max_attempts: int | None


class CompleteWake(Command[WakeRow], frozen=True):
    event: ev.WakeAttemptCompleted
    error: bytes | None


class ExhaustWake(Command[WakeRow], frozen=True):
    event: ev.WakeExhausted


class SupersedeWakes(Command[int], frozen=True):
    reason: str
    root_session_ids: frozenset[str]


# What another process may send.
HostCommand = (
    Update
    | Append
    | Resolve
    | Redo
    | SetBudget
    | Forget
    | Label
    | SetSharedBudget
    | ForgetTopic
    | StartRun
    | Post
    | Fork
    | CommitUpdate
    | Provision
    | ClaimIntent
    | BeginIntent
    | CancelIntent
    | RearmIntent
    | CommitReports
    | ClaimWake
    | BeginWake
    | CompleteWake
    | ExhaustWake
    | SupersedeWakes
)


# From a run.


class BeginStep(Command[bool | Literal["cancel"]], frozen=True):
    """False if the budget is spent, or a copy of a log holds the step.

    Only a step with `confirm`, or one that a budget or a cancellation may hold, needs to ask. The
    event is stored only with `confirm`. One that `may_cancel` is told if it is to raise instead.
    """

    event: ev.StepBegun3
    may_cancel: bool = False


class OpenWait(Command[Recorded | None], frozen=True):
    """The result is the wait's end, if it has one. `seconds` count from its first opening.

    A call has its children, under the agent's own ids, and its value is a dict of their outputs.
    """

    event: ev.WaitOpened3
    ask: bytes | None = None
    seconds: float | None = None
    schema: bytes | None = None
    children: list[AnyWorkAdded] = []
    payloads: dict[str, bytes] = {}


# From the coordinator.


class Start(Command[None], frozen=True):
    """A provision, claim and begin, each with its payload, that were planned at `revision`."""

    revision: int
    entries: list[tuple[ev.Event, bytes | None]]
    work_id: str
    # Of the instruction that the prompt was rendered from.
    spec_position: int


class StartAgain(Command[None], frozen=True):
    """The terminal of a run that called `again`, and the argument of its next graph."""

    event: ev.RuntimeEvent
    arg: bytes


class WindUp(Command[None], frozen=True):
    """Cancel the claim of withdrawn work, and once its run has ended, give the run a terminal."""

    work_id: str
    run_has_ended: bool


class Barrier(Command[None], frozen=True):
    """Writes nothing. Its result comes after those of all earlier commands."""


class PassDeadlines(Command[None], frozen=True):
    """End the waits whose time has come."""


class OpenTurn(Command[None], frozen=True):
    claimed: ev.WakeClaimed | None
    begun: ev.WakeAttemptBegun


class DeliverTurn(Command[None], frozen=True):
    """A supervisor's delivery and all of its turn's updates, or nothing."""

    delivered: ev.WakeAttemptCompleted
    requests: list[UpdateRequest]
