"""What a run sends down its channel, and what comes back.

Most of it is commands, which the coordinator hands to the store as they are. The system takes one
run's messages in the order in which they were sent. A reply is the value named here, or a
GraphError. It comes once all that the run sent before is durable. The reply to an `Append` that
ends a step has that step's order, and no payload.
"""

import msgspec

from ...eventlog.events import AttemptSuspended, PathChanged
from ...projections.content.reports import Report
from .commands import Append, BeginStep, OpenWait
from .limits import Limit


class AgentCalled(msgspec.Struct, frozen=True, gc=False):
    """The attempt's timeout counts from here. Only work with a timeout needs it."""


class Interrupted(msgspec.Struct, frozen=True, gc=False):
    """Ends the attempt with an unknown outcome."""


class Unwound(msgspec.Struct, frozen=True, gc=False):
    """Ends the attempt, which waits, or did not retrace the run's history."""

    event: AttemptSuspended | PathChanged
    payload: bytes | None = None
    took: float | None = None


class Watch(msgspec.Struct, frozen=True, gc=False):
    """The reply comes once that wait, or that step's delay, is over. A wait's is its end.

    Outcomes come in the order of the run's history, whether through this or an `Append`.
    """

    name: str


class ReadSteps(msgspec.Struct, frozen=True, gc=False):
    """The reply is the journal as it is now, and the outcomes within that step by their order."""

    name: str


class AskPermit(msgspec.Struct, frozen=True, gc=False):
    """The reply comes once the step may be called under its limits, or is False for a cancel.

    A run that may outlive its host then asks again with `is_held`, which gets no early reply.
    """

    number: int
    name: str
    within: tuple[str, ...]
    limits: tuple[Limit, ...]
    is_remote: bool
    may_cancel: bool = False
    is_held: bool = False


class ReturnPermit(msgspec.Struct, frozen=True, gc=False):
    """The call has ended, or is no longer wanted."""

    number: int


End = Interrupted | Unwound
Request = (
    Report
    | AgentCalled
    | End
    | Append
    | BeginStep
    | OpenWait
    | Watch
    | ReadSteps
    | AskPermit
    | ReturnPermit
)
