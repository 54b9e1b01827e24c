"""The events of a supervisor's wakes."""

from typing import Literal

from .parts import Stored

WakeOutcome = Literal["waiting_permission", "delivered", "superseded", "retryable_failed"]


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


WakeEvent = WakeClaimed | WakeAttemptBegun | WakeAttemptCompleted | WakeExhausted | WakeSuperseded
