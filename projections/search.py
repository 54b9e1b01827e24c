"""Reading the lookups table: searches, totals and spending by label. None loads a graph."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from itertools import chain, cycle, islice
from typing import NamedTuple, cast, get_args

import msgspec

from ..eventlog import events as ev
from ..eventlog import lookups
from ..eventlog.errors import Erased, GraphError, Pruned
from ..eventlog.limits import check_choice, check_count, check_id, check_time, invalid
from ..eventlog.lookups import FOUND, key_of, numbers_of, prefix
from ..eventlog.payloads import decode_value
from ..eventlog.storage.erasure import pruned_error
from ..eventlog.storage.index import DEFERRED_REASONS
from ..eventlog.storage.locks import DATA_FILE
from ..eventlog.storage.reader import EventLog
from .listing import RUN_STATES, RunState

_PERIODS: tuple[ev.Period, ...] = get_args(ev.Period)
_NEWEST = (1 << 63) - 1
# Up to so many events are read, to spare a search by time a look at each older graph.
_SHORT_END = 100_000


class Found(msgspec.Struct, frozen=True):
    """`id` is the run's, or that of a graph that is no run. `updated` is in seconds since 1970."""

    id: str
    labels: dict[str, str]
    state: RunState
    updated: float
    graph_id: str


class FoundPage(msgspec.Struct, frozen=True):
    """`next_cursor` is None on the last page."""

    items: list[Found]
    next_cursor: str | None


class Stats(msgspec.Struct, frozen=True):
    """Runs and graphs by state, and by why they wait. What does not occur reads 0.

    `oldest_due` is for how many seconds some work could have run and has not.
    """

    counts: dict[str, int]
    waiting: dict[str, int]
    oldest_due: float
    log_bytes: int


class Filters(NamedTuple):
    labels: Mapping[str, str] | None = None
    state: str | None = None
    agent: str | None = None
    waiting: str | None = None
    # The type of the latest error, of those that have failed.
    error: str | None = None
    # With an event from then on.
    since: float | datetime | None = None


class Latest(NamedTuple):
    """Where a run is now."""

    graph_id: str
    work_id: str
    state: RunState


def check_labels(labels: object) -> dict[str, str]:
    if not isinstance(labels, Mapping | None):
        raise invalid("labels", labels, 'a dict of text, such as {"tenant": "acme"}')
    return {
        check_id(name, "the name of a label"): check_id(value, f"the label {name!r}")
        for name, value in cast("Mapping[object, object]", labels or {}).items()
    }


def budget_labels(labels: object) -> tuple[bytes, ...]:
    checked = check_labels(labels)
    if not 0 < len(checked) <= lookups.MAX_BUDGET_LABELS:
        raise invalid("labels", labels, "one label or two, for a budget or a total")
    return lookups.label_digests(checked)


def check_period(per: object) -> ev.Period | None:
    return None if per is None else cast("ev.Period", check_choice(per, "per", _PERIODS))


def find(log: EventLog, filters: Filters, cursor: str | None = None, limit: int = 100) -> FoundPage:
    """Those that match all that is given, the latest to start first."""
    labels, state, agent, waiting, error, since = filters
    terms: list[tuple[object, ...]] = [
        ("label", each) for each in lookups.label_digests(check_labels(labels))
    ]
    if state is not None:
        terms.append(("state", check_choice(state, "state", RUN_STATES)))
    if waiting is not None:
        terms.append(("waiting", check_choice(waiting, "waiting", DEFERRED_REASONS)))
    for what, name in (("agent", agent), ("error", error)):
        if name is not None:
            terms.append((what, check_id(name, what)))
    if cursor is not None and not (type(cursor) is str and cursor.isdecimal() and len(cursor) < 19):
        raise invalid("cursor", cursor, "the next_cursor of the page before, or None")
    limit, first = check_count(limit, "limit"), 0 if since is None else _position_at(log, since)
    rows = (
        (position, found)
        for position in _candidates(log, terms or [()], int(cursor or _NEWEST), first)
        if (found := _found(log, position, first)) is not None
    )
    page = list(islice(rows, limit + 1))
    return FoundPage(
        [row[1] for row in page[:limit]], str(page[limit][0]) if page[limit:] else None
    )


def matches(log: EventLog, terms: list[tuple[object, ...]], latest: int = _NEWEST) -> Iterator[int]:
    """The first positions of the graphs with all terms. Each term skips what another lacks."""
    _require_lookups(log)
    agreeing = 0
    for start in cycle([prefix(FOUND, *term) for term in terms]):
        row = next(log.counts(start, backwards=True, start=key_of(start, latest + 1)), None)
        if row is None:
            return
        position = numbers_of(row[0])[0]
        agreeing, latest = agreeing + 1 if position == latest else 1, position
        if agreeing == len(terms):
            yield position
            agreeing, latest = 0, position - 1


def stats(log: EventLog, now: float) -> Stats:
    _require_lookups(log)
    counts, waiting = (
        +Counter({name: log.count(prefix(lookups.TOTAL, what, name)) for name in names})
        for what, names in (("state", RUN_STATES), ("waiting", DEFERRED_REASONS))
    )
    due = next(log.counts(prefix(lookups.DUE)), None)
    age = 0.0 if due is None else max(now - numbers_of(due[0])[0], 0.0)
    return Stats(counts, waiting, age, (log.path / DATA_FILE).stat().st_size)


def usage(log: EventLog, labels: object, per: object, now: float) -> dict[str, float]:
    period = lookups.period_of(check_period(per), now)
    start = lookups.usage_key(() if labels == {} else budget_labels(labels), period, "")
    _require_lookups(log)
    totals = {key[len(start) :].decode(errors="ignore"): n for key, n in log.counts(start)}
    unit = lookups.PARTS_PER_UNIT
    return {name: n / unit if n % unit else n // unit for name, n in totals.items()}


def has_budgets(log: EventLog) -> bool:
    return next(log.counts(lookups.BUDGET), None) is not None


def latest_of(log: EventLog, run: str) -> Latest:
    _require_lookups(log)
    earlier = 0
    while row := next(log.counts(prefix(lookups.RUN, run), backwards=True), None):
        position, start = numbers_of(row[0])[0], prefix(lookups.GRAPH)
        listed = next(log.counts(start, backwards=True, start=key_of(start, position)), None)
        frame = log.frame_at(position)
        if listed and numbers_of(listed[0])[2] == position and frame.last_position >= position:
            started = cast("ev.RunStarted", frame.events[position - frame.position])
            return Latest(frame.graph_id, started.work_id, RUN_STATES[numbers_of(listed[0])[3]])
        if position == earlier:  # Its latest graph was pruned. Otherwise it has just gone on.
            break
        earlier = position
    if pruned_at := log.pruned_at(run):
        raise pruned_error(log.frame_at(pruned_at))
    raise GraphError("run_not_found", f"the log has no run {run!r}. Check the id, or start it.")


def graph_at(log: EventLog, run: str, position: int) -> tuple[str, int | None]:
    """The run's graph at that position or else its first, and where the one after it starts."""
    start = prefix(lookups.RUN, run)
    before = islice(log.counts(start, backwards=True, start=key_of(start, position + 1)), 1)
    rows = islice(chain(before, log.counts(start, start=key_of(start, position + 1))), 2)
    first, following, *_ = [*(numbers_of(key)[0] for key, _ in rows), None, None]
    return run if first is None else log.frame_at(first).graph_id, following


def _require_lookups(log: EventLog) -> None:
    if not log.has_lookups():
        raise GraphError(
            "index_outdated",
            f"the log at {log.path} is of an earlier release, and cannot be searched yet. "
            "Open it once with System or connect, which adds what searches need.",
        )


def _candidates(
    log: EventLog, terms: list[tuple[object, ...]], latest: int, first: int
) -> Iterator[int]:
    """Of the graphs that began before `first`, the log's end names those that were updated."""
    for position in matches(log, terms, latest):
        if position < first and log.position - first < _SHORT_END:
            updated = {f.graph_id for f in log.frames(None, first - 1) if 0 < f.prior < first}
            for each in sorted((_first_position(log, one) for one in updated), reverse=True):
                keys = (key_of(prefix(FOUND, *term), each) for term in terms)
                if each <= position and all(map(log.count, keys)):
                    yield each
            return
        yield position


def _first_position(log: EventLog, graph_id: str) -> int:
    with suppress(Pruned):
        for frame in log.frames(graph_id):
            for position, event in enumerate(frame.events, frame.position):
                if isinstance(event, ev.ScheduleUpdated):
                    return position
    return 0


def _found(log: EventLog, position: int, updated_from: int) -> Found | None:
    """None if it was not updated since then, or has just gone."""
    row = next(log.counts(key_of(prefix(lookups.GRAPH), position)), None)
    if row is None:
        return None
    graph_id = log.frame_at(position).graph_id
    if (last := log.last_frame_position(graph_id)) < updated_from:
        return None
    _, labels_at, run_at, state = numbers_of(row[0])
    labels, started = dict[str, str](), run_at and _event_at(log, run_at)
    with suppress(Erased, Pruned):
        if labels_at:
            labels = decode_value(
                log.payload(labels_at, ev.payload_digest(_event_at(log, labels_at)))
            )
    name = started.run if isinstance(started, ev.RunStarted) else graph_id
    found = Found(name, labels or {}, RUN_STATES[state], log.frame_at(last).time, graph_id)
    # Otherwise a prune came between the reads, and some of them met another graph's frame.
    return found if log.count(key_of(prefix(FOUND), position)) else None


def _event_at(log: EventLog, position: int) -> ev.Event:
    frame = log.frame_at(position)
    return frame.events[min(position - frame.position, len(frame.events) - 1)]


def _position_at(log: EventLog, since: object) -> int:
    """Of the first frame from that time on."""
    time, first = check_time(since, "since"), next(log.frames(), None)
    positions = range(first.position if first else 1, log.position + 1)
    return positions.start + bisect_left(positions, time, key=lambda at: log.frame_at(at).time)
