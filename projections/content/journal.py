"""What a work item has already done, as its next attempt gets it back."""

from typing import Literal

import msgspec

Kind = Literal["step", "answer", "sleep", "call"]


class Recorded(msgspec.Struct, frozen=True, gc=False):
    """How a step, wait, sleep or call ended. `payload` is its JSON value, or its encoded error."""

    kind: Kind
    outcome: Literal["done", "failed", "timed_out"]
    payload: bytes | None = None
    # What a step's error says about being retried.
    fatal: bool = False
    retry_after: float | None = None
