"""Every stored event. This package is the schema of formats 1 to 3.

Events are MessagePack arrays: a tag, then every field in order. A released event never changes: a
new field needs a new tag, and a new tag a new format. A `payload` field holds the SHA-256 of the
content stored beside the event, or None if there is none.
"""

from .decisions import *
from .functions import *
from .history import *
from .parts import *
from .retention import *
from .runs import *
from .schedule import *
from .wakes import *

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
    | GraphPruned3
    | RunStarted
    | RunContinued
    | Configured
    | Inherited
    | Posted
    | Taken
    | Received
    | Labelled
    | SharedBudgetSet
    | BudgetHeld
    | BudgetReleased
    | TickSkipped
    | CancelRequested
    | CancelRaised
)
Event = _Format1 | _Format2 | _Format3


def tag_of(event: Event) -> str:
    return str(event.__struct_config__.tag)


def payload_digest(event: Event) -> bytes | None:
    return getattr(event, "payload", None)
