"""What a run sends down its channel, besides reports, and what comes back.

The system takes one run's messages in the order in which they were sent. A reply is the value named
here, or a GraphError. It comes once all that the run sent before is durable.
"""

from typing import Literal

import msgspec

from ...eventlog.events import Choice, Origin, PathChanged, WorkAdded, WorkAdded2
from ...projections.content.journal import Recorded
from ...projections.content.reports import Report


class _Request(msgspec.Struct, frozen=True, gc=False):
    pass


class AgentCalled(_Request, frozen=True):
    """The attempt's timeout counts from here. Only work with a timeout needs it."""


class Interrupted(_Request, frozen=True):
    """Ends the attempt with an unknown outcome."""


class Suspended(_Request, frozen=True):
    """Ends the attempt. The work goes on once one of these waits ends, or the budget allows."""

    names: tuple[str, ...]
    took: float | None = None


class ChangedPath(_Request, frozen=True):
    """Ends the attempt, which did not retrace the run's history."""

    event: PathChanged
    payload: bytes | None = None
    took: float | None = None


class Choose(_Request, frozen=True):
    """Logs a choice that later attempts must make too."""

    event: Choice
    payload: bytes | None = None


class BeginStep(_Request, frozen=True):
    """The reply is True, or False if the budget is spent.

    Only a step with `confirm`, or one in a graph that has a budget, needs to ask.
    """

    name: str
    confirm: bool
    origin: Origin | None = None


class CutShort(_Request, frozen=True):
    """Names a step that was running when the run was told to stop."""

    name: str
    origin: Origin


class EndStep(_Request, frozen=True):
    """Stores one try's result, or its error, with what it spent and the keys that it emitted.

    With a `delay`, another try follows. Otherwise the reply has the step's order, and no payload.
    """

    name: str
    result: Recorded
    spent: dict[str, float]
    keys: tuple[str, ...] = ()
    origin: Origin | None = None
    took: float | None = None
    tries: int = 1
    delay: float | None = None
    stands: bool = False


class Spend(_Request, frozen=True):
    """Spending outside a step. An `event_id` that the run has used before is dropped."""

    event_id: str
    amounts: dict[str, float]


class OpenWait(_Request, frozen=True):
    """The reply is the `Recorded` end of the wait, or None if it is open.

    `seconds` count from the first time that the wait is opened.
    """

    name: str
    kind: Literal["answer", "sleep"]
    ask: bytes | None
    seconds: float | None
    origin: Origin | None = None
    schema: bytes | None = None


class OpenCall(_Request, frozen=True):
    """Adds child work. The reply is as for `OpenWait`, and its value a dict of outputs by id.

    The ids are the agent's own, and `payloads` has each one's instruction and args.
    """

    name: str
    added: list[WorkAdded | WorkAdded2]
    payloads: dict[str, bytes]
    origin: Origin | None = None


class Watch(_Request, frozen=True):
    """The reply comes once that wait, or that step's delay, is over. A wait's is its end.

    Outcomes come in the order of the run's history, whether through this or through `EndStep`.
    """

    name: str


class ReadSteps(_Request, frozen=True):
    """The reply is the journal as it is now, and the outcomes within that step by their order."""

    name: str


End = Interrupted | Suspended | ChangedPath
Progress = BeginStep | CutShort | EndStep | Choose | Spend | OpenWait | OpenCall | Watch | ReadSteps
Request = Report | AgentCalled | End | Progress
