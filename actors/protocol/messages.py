"""What the coordinator hears, and what it asks for.

A `waiter` or a `receipt` is the actor's own token. The step only hands it back in an `Answer`.
"""

from collections.abc import Callable, Mapping
from typing import Literal

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.events import WorkAdded
from ...eventlog.frames import Frame
from ...projections.content.failures import Failure
from ...projections.content.values import Heads
from ...projections.state.graph import GraphState
from ...projections.state.inputs import ResolvedInput
from ...projections.state.nodes import Claim, Journal, Node
from .commands import Command
from .run_messages import Request
from .work import UpdateRequest

Inspection = Literal["running", "finished", "unknown", "cannot_tell"]


# Not gc=False: messages hold callbacks, which can lead back to the mailbox that holds them.
class _Message(msgspec.Struct, frozen=True):
    pass


class Task(_Message, frozen=True):
    """One attempt. `node` is a copy. Other threads may read only the fixed fields of `claim`."""

    ticket: int
    graph_id: str
    node: Node
    claim: Claim
    attempt: int
    inputs: list[ResolvedInput]
    # Why each input that was stopped was.
    stop_reasons: Mapping[str, str]
    # A copy of what the work has already done, if anything.
    journal: Journal | None
    # What the work's idempotency keys are made from.
    key_seed: tuple[object, ...]
    heads: Heads
    _state: GraphState
    _has_shared_budgets: Callable[[], bool]

    @property
    def spec(self) -> WorkAdded:
        return self.node.spec

    @property
    def timeout(self) -> float | None:
        return self.node.spec.timeout

    def must_ask_first(self) -> bool:
        """Whether the store may hold a step back, for a budget or a cancellation."""
        state = self._state
        if (journal := state.journals.get(self.node.work_id)) is not None and journal.cancel:
            return True
        return bool(state.budget or state.held or (state.labels and self._has_shared_budgets()))

    @property
    def may_start_again(self) -> bool:
        """Whether it is the work of a run that `start` began."""
        return self._state.run is not None and self._state.run.work_id == self.node.work_id


class Candidate(_Message, frozen=True):
    """Work that is about to be claimed."""

    ticket: int
    graph_id: str
    node: Node
    inputs: list[ResolvedInput]
    needs_operator: bool
    heads: Heads


class Preparation(_Message, frozen=True):
    """`session_id` is None for the derived one. With `erased`, its attempt fails at once."""

    ticket: int
    available: bool = True
    error: Failure | None = None
    session_id: str | None = None
    turn_id: str = ""
    run_id: str = ""
    prompt: str = ""
    stored_prompt: bytes | None = None
    erased: Failure | None = None


# From the store.


class Loaded(_Message, frozen=True):
    """A large graph comes with a state for the coordinator, already made."""

    graph_id: str
    frames: list[Frame]
    state: GraphState | None = None


class LoadFailed(_Message, frozen=True):
    graph_id: str
    error: GraphError


class Unloaded(_Message, frozen=True):
    graph_id: str


class Committed(_Message, frozen=True):
    """`results` answer the coordinator's own commands that were part of it, by their numbers."""

    frames: list[Frame]
    woken: list[str]
    results: list[tuple[int, object]]


class CommitFailed(_Message, frozen=True):
    """The commands with these numbers, all of one graph, could not be written."""

    numbers: list[int]
    error: GraphError


# From the host.


class WakeUp(_Message, frozen=True):
    """An agent that waits for another graph lends its slot, or all slots could wait for slots."""

    graph_id: str
    waiter: object = None
    # The name of the agent that waits.
    lender: str | None = None
    # The same for all waits of one run, which has only one slot to lend.
    loan: object = None
    lender_graph: str = ""


class WakeAt(_Message, frozen=True):
    """Wake the graph at that time on the host's clock, and do not load it before."""

    graph_id: str
    due: float


class StopWaiting(_Message, frozen=True):
    graph_id: str
    waiter: object


class Close(_Message, frozen=True):
    grace: float
    waiter: object


class AwaitRest(_Message, frozen=True):
    """The answer is a `Rest`, once every attempt waits for something."""

    waiter: object


class Rest(_Message, frozen=True):
    """When more is due, and by graph and work the attempts, with the steps that await a permit."""

    dues: list[float]
    waiting: dict[tuple[str, str], list[str]]


# From executors and helpers.


class Prepared(_Message, frozen=True):
    graph_id: str
    preparations: list[Preparation]


class Reported(_Message, frozen=True):
    ticket: int
    request: Request
    receipt: object = None


class Inspected(_Message, frozen=True):
    ticket: int
    inspection: Inspection


class TurnEnded(_Message, frozen=True):
    graph_id: str
    covers: int
    requests: list[UpdateRequest]
    error: Failure | None


Message = (
    Loaded
    | LoadFailed
    | Unloaded
    | Committed
    | CommitFailed
    | WakeUp
    | WakeAt
    | StopWaiting
    | Close
    | AwaitRest
    | Prepared
    | Reported
    | Inspected
    | TurnEnded
)


# Effects.


class Pin(_Message, frozen=True):
    """Load the graph and keep it in memory, or let it go again."""

    graph_id: str
    pinned: bool


class Commit(_Message, frozen=True):
    """Each command with its number and its graph."""

    commands: list[tuple[int, str, Command[object]]]


class Prepare(_Message, frozen=True):
    graph_id: str
    candidates: list[Candidate]


class Launch(_Message, frozen=True):
    task: Task


class Inspect(_Message, frozen=True):
    task: Task


class StopSession(_Message, frozen=True):
    session_id: str
    reason: str


class CallSupervisor(_Message, frozen=True):
    graph_id: str
    root_session_id: str
    wake_id: str
    attempt_id: str
    reason: str


class Warn(_Message, frozen=True):
    text: str


class Respond(_Message, frozen=True):
    """`value` may be a GraphError."""

    waiter: object
    value: object


Effect = Pin | Commit | Prepare | Launch | Inspect | StopSession | CallSupervisor | Warn | Respond
