"""The record view: references to what runs committed, never their text."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

import msgspec

from ..eventlog import ids
from ..eventlog.errors import GraphError
from ..eventlog.events import IntentClaimed, RuntimeEvent, Terminal
from ..eventlog.frames import Frame
from ..eventlog.identity import identity_key


class OperatorEvent(msgspec.Struct, frozen=True, gc=False):
    """A committed runtime event as plain data, for `read_committed_projection`."""

    operator_id: str
    session_id: str
    run_id: str
    runtime_event_id: str
    seq: int
    emitted_at: float
    partial: bool = False
    terminal: Terminal | None = None


class Record(msgspec.Struct, frozen=True, gc=False):
    """`terminal` says how the activation ended, if this record ended it."""

    record_id: str
    operator_id: str
    session_id: str
    run_id: str
    runtime_event_id: str
    seq: int
    emitted_at: float
    terminal: Terminal | None
    work_id: str | None = None
    key: str | None = None
    position: int | None = None


class RecordProjection(msgspec.Struct, frozen=True, gc=False):
    records: tuple[Record, ...]
    omitted_partials: int


def read_committed_projection(graph_id: str, events: Iterable[OperatorEvent]) -> RecordProjection:
    """Fold runtime events, given in any order. A repeated event counts once."""
    records: list[Record] = []
    partials = 0
    ended: set[tuple[str, str]] = set()
    seen: set[tuple[str, str, str, str]] = set()
    for event in sorted(events, key=_run_order):
        identity = (event.operator_id, event.session_id, event.run_id, event.runtime_event_id)
        if identity in seen:
            continue
        seen.add(identity)
        if (event.session_id, event.run_id) in ended:
            raise GraphError(
                "event_after_terminal",
                f"event {event.runtime_event_id!r} follows the terminal of run {event.run_id!r}. "
                "A run has one terminal, and nothing after it.",
            )
        if event.partial:
            partials += 1
            continue
        if event.terminal is not None:
            ended.add((event.session_id, event.run_id))
        record_id = ids.record_id(graph_id, *identity)
        records.append(Record(record_id, *identity, event.seq, event.emitted_at, event.terminal))
    return RecordProjection(_in_order(records), partials)


def _run_order(event: OperatorEvent) -> tuple[int, bool, float, str]:
    return event.seq, event.terminal is not None, event.emitted_at, event.runtime_event_id


class _Run(msgspec.Struct, gc=False):
    claimed: IntentClaimed
    events: int = 0


class RecordFold:
    def __init__(self, graph_id: str) -> None:
        self._records: list[Record] = []
        # The records of the last snapshot, in their order. `_records` has those since.
        self._listed: tuple[Record, ...] = ()
        self._partials = 0
        self._runs: dict[str, _Run] = {}

    def apply(self, frames: Iterable[Frame]) -> None:
        runs = self._runs
        for frame in frames:
            position = frame.position - 1
            for event in frame.events:
                position += 1
                if type(event) is IntentClaimed:
                    runs[event.work_id] = _Run(event)
                elif type(event) is RuntimeEvent:
                    run = runs[event.work_id]
                    run.events += 1
                    if event.record_id is None:
                        self._partials += event.facet == "partial"
                        continue
                    terminal = _TERMINALS.get(event.facet)
                    if terminal is not None:
                        del runs[event.work_id]
                    claimed = run.claimed
                    record = Record(
                        event.record_id,
                        claimed.operator_id,
                        claimed.session_id,
                        claimed.run_id,
                        event.event_id,
                        run.events - 1,
                        frame.time,
                        terminal,
                        event.work_id,
                        event.key,
                        position,
                    )
                    self._records.append(record)

    def snapshot(self) -> RecordProjection:
        if self._records:
            # Times never go back, so only records as late as the new ones can change places.
            kept = bisect_left(self._listed, self._records[0].emitted_at, key=_time)
            self._listed = self._listed[:kept] + _in_order([*self._listed[kept:], *self._records])
            self._records = []
        return RecordProjection(self._listed, self._partials)


_TERMINALS: dict[str, Terminal] = {
    "completed": "completed",
    "failed": "failed",
    "cancelled": "cancelled",
    "skipped": "skipped",
}
_time = attrgetter("emitted_at")
_ORDERED_IDS = (attrgetter("operator_id"), attrgetter("run_id"))
_ascii_order = attrgetter("operator_id", "run_id", "seq", "record_id")


def _identity_order(record: Record) -> tuple[bytes, bytes, int, str]:
    operator, run = identity_key(record.operator_id), identity_key(record.run_id)
    return operator, run, record.seq, record.record_id


def _in_order(records: list[Record]) -> tuple[Record, ...]:
    """By time, and then by identity. Only ties pay for the second, which is far dearer."""
    ordered: list[Record] = []
    for _, same_time in groupby(sorted(records, key=_time), _time):
        tied = list(same_time)
        if len(tied) > 1:
            # For ASCII, Python's own order is identity order, and much cheaper.
            is_ascii = all("".join(map(get, tied)).isascii() for get in _ORDERED_IDS)
            tied.sort(key=_ascii_order if is_ascii else _identity_order)
        ordered += tied
    return tuple(ordered)
