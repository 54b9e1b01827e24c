"""The lookups table as a transaction sees it: what is committed, and its own changes."""

import heapq
from collections.abc import Iterator
from typing import Protocol

import msgspec

from ...eventlog.events import StepEnded3
from ...eventlog.lookups import PREFIX_BYTES, Counts, add_counts
from ...eventlog.storage.writer import Segment
from ...projections.content.failures import ReadPayload
from ...projections.listing import Listing, listed_counts, listing_of, receiver_counts
from ...projections.state.deferrals import summarize
from ...projections.state.graph import GraphState


class CommittedCounts(Protocol):
    def count(self, key: bytes, /) -> int: ...

    def counts(self, prefix: bytes, /, backwards: bool = False) -> Iterator[tuple[bytes, int]]: ...


class _Written(msgspec.Struct, gc=False):
    """What the table has of how a graph stands."""

    listing: tuple[Listing | None, object]
    listed: Counts
    receivers: dict[str, Counts]
    # The graph's summary, if its last frame only ended steps.
    after_steps: int | None = None


class Lookups:
    def __init__(self, log: CommittedCounts, read: ReadPayload) -> None:
        self._log = log
        self._read = read
        self._by_prefix: dict[bytes, Counts] = {}
        # What the current command's events have counted, in case it is refused.
        self.of_command: Counts = {}

    @property
    def changes(self) -> Counts:
        return {key: n for counts in self._by_prefix.values() for key, n in counts.items()}

    def count(self, key: bytes) -> int:
        return self._log.count(key) + self._by_prefix.get(key[:PREFIX_BYTES], {}).get(key, 0)

    def keys(self, prefix: bytes, backwards: bool = False) -> Iterator[bytes]:
        """For kinds whose keys each belong to one graph."""
        changes = self._by_prefix.get(prefix, {}).copy()
        stored = (key for key, _ in self._log.counts(prefix, backwards) if key not in changes)
        added = sorted((key for key, count in changes.items() if count > 0), reverse=backwards)
        return iter(heapq.merge(stored, added, reverse=backwards))

    def add(self, counts: Counts, sign: int = 1) -> None:
        for row in counts.items():
            add_counts(self._by_prefix.setdefault(row[0][:PREFIX_BYTES], {}), (row,), sign)

    def begin(self, state: GraphState) -> None:
        """Before the first event that the store gives a graph which it has loaded."""
        listing = listing_of(state, summarize(state))
        receivers = state.mail.receivers if state.mail else ()
        state.written = _Written(
            (listing, state.shared_budget),
            listed_counts(state, listing, self._read),
            {work_id: receiver_counts(state, work_id) for work_id in receivers},
        )
        state.counted.clear()

    def take_counted(self, state: GraphState) -> None:
        self.add(state.counted)
        add_counts(self.of_command, state.counted.items())
        state.counted.clear()

    def summarize(self, state: GraphState, segment: Segment) -> None:
        """One step's end after another changes no summary, which saves a step a twentieth."""
        written: _Written = state.written
        event, *others = segment.events
        is_step = type(event) is StepEnded3 and not (others or event.spent or event.failed)
        if is_step and written.after_steps is not None:
            segment.summary = written.after_steps
        else:
            segment.summary = summarize(state)
            self.list_graph(state, segment.summary)
            written.after_steps = segment.summary if is_step else None

    def list_graph(self, state: GraphState, summary: int) -> None:
        written: _Written = state.written
        written.after_steps = None
        listing = listing_of(state, summary)
        if written.listing != (listing, state.shared_budget):
            listed = listed_counts(state, listing, self._read)
            self.add(dict(written.listed.items() - listed.items()), -1)
            self.add(dict(listed.items() - written.listed.items()))
            written.listing, written.listed = (listing, state.shared_budget), listed

    def list_receivers(self, state: GraphState, work_id: str) -> bool:
        """Whether the work has one that is new."""
        written: _Written = state.written
        before, now = written.receivers.pop(work_id, {}), receiver_counts(state, work_id)
        self.add(before, -1)
        self.add(now)
        if now:
            written.receivers[work_id] = now
        return not now.keys() <= before.keys()
