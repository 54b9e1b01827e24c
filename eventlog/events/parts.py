"""The base of all that is stored, and the values that several events hold."""

import msgspec


class Stored(
    msgspec.Struct,
    frozen=True,
    gc=False,
    array_like=True,
    forbid_unknown_fields=True,
):
    pass


class RetryPolicy(Stored, frozen=True):
    attempts: int
    delay: float
    factor: float
    max_delay: float

    def delay_after(self, earlier_failures: int) -> float:
        try:
            return min(self.delay * self.factor**earlier_failures, self.max_delay)
        except OverflowError:
            return self.max_delay if self.delay else 0.0


class Shared(Stored, frozen=True):
    """Names the payload of a `content_added` or `schema_added` event."""

    position: int
    digest: bytes


class Amount(Stored, frozen=True):
    name: str
    value: float
