"""What passes between a host, its keeper and the workers of a Ray cluster."""

from typing import Any, NamedTuple

import msgspec

from ....projections.content.failures import Failure
from ....projections.content.reports import TERMINAL_EVENT_ID, Report, encode_report

# The last report of an attempt whose outcome is unknown.
INTERRUPTED = encode_report(TERMINAL_EVENT_ID, "cancelled")

_BYTES_PER_WEIGHT = 16 * 1024


class AttemptKey(NamedTuple):
    graph_id: str
    work_id: str
    run_id: str
    attempt: int


class RemoteAgent(msgspec.Struct, frozen=True):
    """A pickled function, and the options of the Ray task that runs it."""

    name: str
    code: bytes
    options: dict[str, Any]


class Content(msgspec.Struct, frozen=True):
    """All that a run may read. It travels whole, so that the run can go on without its host."""

    session_id: str
    instruction: str
    args: Any
    key: str | None
    item: Any
    inputs: dict[str, Any]
    failures: dict[str, Failure]
    prompt: str


class Start(msgspec.Struct, frozen=True):
    """`content` stays pickled until it reaches the worker."""

    key: AttemptKey
    agent: str
    content: bytes


class Follow(msgspec.Struct, frozen=True):
    """Send this host all of the attempt's reports, from the first."""

    key: AttemptKey


class Halt(msgspec.Struct, frozen=True):
    """Tell the attempt to stop, and kill its worker if it has not after that many seconds."""

    key: AttemptKey
    kill_after: float


class Release(msgspec.Struct, frozen=True):
    """The log has no more use for the attempt. If it still runs, its worker is killed."""

    key: AttemptKey


class Retire(msgspec.Struct, frozen=True):
    """Exit once nothing is held."""


class Leave(msgspec.Struct, frozen=True):
    """This host wants no more news."""


Order = Start | Follow | Halt | Release | Retire | Leave
News = list[tuple[AttemptKey, Report]]


def weight_of(report: Report) -> int:
    """A measure for windows and pages that counts both reports and their bytes."""
    return 1 + len(report.payload or b"") // _BYTES_PER_WEIGHT
