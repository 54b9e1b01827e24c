"""The events of a run's history: its steps, its waits, and what it chose about them."""

from typing import ClassVar, Literal

from .decisions import Decision
from .parts import Amount, Shared, Stored

WaitKind = Literal["answer", "sleep", "call", "message"]
Asker = Literal["agent", "task", "thread", "maybe_inner", "unknown"]
PathChange = Literal["new_step", "returned", "not_given_up", "other_question"]


class Origin(Stored, frozen=True):
    """Where a run asked for a step or a wait.

    `within` names the steps around it, outermost first. `asker` is "agent" for the task or thread
    of the agent, or of the step around it, and "maybe_inner" for a thread that a step may have
    started. `offset` is the seconds since the attempt began, and `seen` the place in the history
    of the latest outcome that had been handed back. `after` names the latest step or wait whose
    cancellation had been handed back since.
    """

    within: tuple[str, ...] = ()
    asker: Asker = "unknown"
    offset: float = 0.0
    seen: int = 0
    after: str | None = None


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
    topic: ClassVar[str | None] = None


class WaitOpened3(WaitOpened, frozen=True, tag="wait_opened_3"):
    """`schema` is the work's latest `schema_added`, if an answer must fit that."""

    origin: Origin | None = None  # pyright: ignore
    schema: Shared | None = None  # pyright: ignore
    # Where a message comes from, unless from the run's mailbox.
    topic: str | None = None  # pyright: ignore


class SchemaAdded(Stored, frozen=True, tag="schema_added"):
    """The JSON Schema of the work's next typed questions. It is content, as it may list choices."""

    work_id: str
    payload: bytes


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
    """What a person gave at that position does not fit, so the question or the step is open again.

    The payload says why.
    """

    answered_at: int
    payload: bytes | None = None


class CancelRequested(Decision, frozen=True, tag="cancel_requested"):
    """The work's pending or next step or wait is to raise `Cancelled`."""


class CancelRaised(RunChoice, frozen=True, tag="cancel_raised"):
    """That step or wait raises `Cancelled`, in this attempt and in all later ones."""

    kind: Literal["step", WaitKind]
    origin: Origin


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


Choice = GaveUp | FailureStands | Patched | AnswerSetAside
