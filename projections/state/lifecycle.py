"""The life of a claim and its attempts, as one table. The checks and the fold both read it."""

from typing import Literal

ClaimState = Literal["claimed", "executing", "cancelled"]
Stage = Literal[
    "claimed",  # No attempt has begun.
    "running",
    "rearmed",  # The last attempt failed, or its wait is over. The next may begin.
    "cut_short",  # The last attempt has an unknown outcome. The next may begin.
    "unconfirmed",  # The same, but a person must decide first.
    "suspended",  # The last attempt ended to wait for an answer, a time or its children.
    "path_changed",  # The last attempt did not retrace the run's history. The next may.
    "confirmed",  # Running when an earlier host died, and a person has decided on it since.
    "resolving",  # The terminal that a person gave comes next.
    "stopping",  # Cancelled, with its attempt still open.
    "cancelling",  # Cancelled between attempts. Its terminal is yet to come.
    "ended",
    "decided",  # Ended after a person's decision on an open attempt.
    "resolved",  # Ended by a person between attempts.
    "cancelled",
    "withdrawn",  # Cancelled before any attempt.
]
Trigger = Literal[
    "begin",
    "report",  # An emit, or the start of a step or a wait.
    "note",  # What is worth keeping even from a stopped run: a note, spending, a step's result.
    "end",  # The run completed, failed for good, or skipped.
    "abort",  # The terminal of a cancelled run.
    "fail",  # The attempt is over, and what it did is known.
    "cut",  # It was cut short, and is safe to repeat.
    "cut_unsafe",  # It was cut short, and is not.
    "lose_unsafe",  # The same, by the death of its process.
    "suspend",
    "resume",
    "change_path",
    "confirm",
    "resolve",
    "cancel",
]

_OPEN_ATTEMPT: dict[Trigger, Stage] = {
    "fail": "rearmed",
    "cut": "cut_short",
    "cut_unsafe": "unconfirmed",
    "suspend": "suspended",
    "change_path": "path_changed",
    "confirm": "confirmed",
    "resolve": "confirmed",
    "cancel": "stopping",
}

TRANSITIONS: dict[Stage, dict[Trigger, Stage]] = {
    "claimed": {"begin": "running", "cancel": "withdrawn"},
    "running": {
        "report": "running",
        "note": "running",
        "end": "ended",
        "abort": "ended",
        "lose_unsafe": "unconfirmed",
        **_OPEN_ATTEMPT,
    },
    "rearmed": {"begin": "running", "cancel": "cancelling"},
    "cut_short": {"begin": "running", "resolve": "resolving", "cancel": "cancelling"},
    "unconfirmed": {"confirm": "cut_short", "resolve": "resolving", "cancel": "cancelling"},
    "suspended": {"resume": "rearmed", "cancel": "cancelling"},
    "path_changed": {"begin": "running", "confirm": "rearmed", "cancel": "cancelling"},
    "confirmed": {
        "report": "confirmed",
        "note": "confirmed",
        "end": "decided",
        "abort": "decided",
        "lose_unsafe": "cut_short",
        **_OPEN_ATTEMPT,
    },
    "resolving": {"end": "resolved"},
    "stopping": {"note": "stopping", "abort": "cancelled"},
    "cancelling": {"abort": "cancelled"},
    "ended": {},
    "decided": {},
    "resolved": {},
    "cancelled": {},
    "withdrawn": {},
}

# An attempt has begun, and its end is not in the log.
OPEN_STAGES = frozenset[Stage]({"running", "confirmed", "stopping"})
CANCELLED_STAGES = frozenset[Stage]({"stopping", "cancelling", "cancelled", "withdrawn"})
_EXECUTING_STAGES = frozenset[Stage]({"running", "confirmed", "ended", "decided"})


def claim_state(stage: Stage) -> ClaimState:
    """The stage as the control store shows it."""
    if stage in CANCELLED_STAGES:
        return "cancelled"
    return "executing" if stage in _EXECUTING_STAGES else "claimed"
