"""`Limit`, and the share of one that a graph's labels select."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.limits import check_count, check_id, check_number, invalid
from ...eventlog.lookups import label_digest, prefix
from .work import many


class _Named(msgspec.Struct, frozen=True):
    name: str


class Limit(_Named, frozen=True, kw_only=True):
    """How many may run at once, and how many may start in a minute, evenly spaced.

    All agents and steps with a limit of one name share it. With `by`, the name of a label, each
    value of that label has its own.
    """

    concurrency: int | None = None
    per_minute: float | None = None
    by: str | None = None

    def __post_init__(self) -> None:
        what = f"limit {check_id(self.name, 'the name of a limit')!r}"
        if self.concurrency is not None:
            check_count(self.concurrency, f"concurrency of {what}")
        if self.per_minute is not None:
            check_number(self.per_minute, f"per_minute of {what}", positive=True)
        elif self.concurrency is None:
            raise invalid(what, None, "concurrency, per_minute or both")
        if self.by is not None:
            check_id(self.by, f"by of {what}")


Limits = Limit | Iterable[Limit] | None


class Share(NamedTuple):
    """A limit as it holds for one value of its label. Starts are `interval` seconds apart."""

    key: bytes
    concurrency: int | None
    interval: float


def check_limits(limit: object) -> tuple[Limit, ...]:
    limits = tuple(many(limit, Limit, "limit"))
    if len(limits) > 1 and len({(each.name, each.by) for each in limits}) < len(limits):
        raise invalid("limit", limits, "each name once")
    return limits


def value_of(label: str, digests: tuple[bytes, ...]) -> bytes | None:
    start = label_digest(label)
    return next((each for each in digests if each.startswith(start)), None)


@lru_cache(maxsize=4096)
def shares_of(limits: tuple[Limit, ...], digests: tuple[bytes, ...]) -> tuple[Share, ...]:
    shares: list[Share] = []
    for limit in limits:
        value = limit.by and value_of(limit.by, digests)
        if limit.by and value is None:
            raise GraphError(
                "label_missing",
                f"limit {limit.name!r} counts by the label {limit.by!r}, which this run lacks. "
                f"Start it with labels={{{limit.by!r}: ...}}, or use graph.label and try it again.",
            )
        interval = 60 / limit.per_minute if limit.per_minute else 0.0
        shares.append(Share(prefix(b"l", limit.name, value), limit.concurrency, interval))
    return tuple(shares)
