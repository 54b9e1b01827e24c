"""What each screen shows. What is read from a graph is kept until that graph has moved."""

import time
from collections.abc import Callable
from functools import lru_cache
from heapq import merge
from itertools import groupby, islice
from typing import Any, TypeVar

import msgspec
from starlette.datastructures import QueryParams

from ...eventlog import EventLog, GraphError, lookups
from ...projections import search
from ...projections.content.erased import unless_erased
from ...projections.content.work import look_up_error, usage_of
from ...projections.explain.graphs import require_graph
from ...projections.explain.work_status import NEEDS_A_PERSON
from ...projections.listing import state_of
from ...projections.state.checks.decisions import can_redo
from ...projections.state.deferrals import describe, summarize
from ...projections.state.load import load_graph
from ...projections.state.nodes import Journal
from ..report.page import report_data
from ..runs import filters_of
from ..terminal import clip
from .cards import cards_of
from .transcript import MAX_SAID, said_in

T = TypeVar("T")
PAGE, INBOX_PAGE, DAYS, TURNS, MAX_CHOICES = 50, 20, 14, 10, 500
# A row of a list says why its graph waits only if that takes no more frames than this to read.
SMALL_GRAPH = 500


def needs(log: EventLog) -> int:
    return sum(log.count(lookups.prefix(lookups.TOTAL, "waiting", each)) for each in NEEDS_A_PERSON)


def overview(log: EventLog, query: QueryParams) -> object:
    now, recent = time.time(), search.find(log, search.Filters(), limit=PAGE).items
    labels = list(dict.fromkeys(pair for found in recent for pair in found.labels.items()))[:PAGE]
    days = [now - 86_400 * back for back in reversed(range(DAYS))]
    failed = search.find(log, search.Filters(state="failed"), limit=5).items
    return {
        "stats": search.stats(log, now),
        "spent": {per or "ever": _spent(log, per, now) for per in ("day", "month", None)},
        "days": [(lookups.period_of("day", day), _spent(log, "day", day)) for day in days],
        "byLabel": [(*pair, search.usage(log, dict([pair]), "month", now)) for pair in labels],
        "recent": [_row(log, found) for found in recent[:5]],
        "failed": [_row(log, found) for found in failed],
    }


def runs(log: EventLog, query: QueryParams) -> object:
    """`pin` keeps later runs out, so that the rows stay where they are."""
    filters, cursor = filters_in(query), query.get("cursor")
    page = search.find(log, filters, cursor or query.get("pin"), PAGE)
    newest = search.find(log, filters, None, PAGE).items if "pin" in query and not cursor else []
    newer = [_row(log, found) for found in newest if found not in page.items]
    return {"rows": [_row(log, f) for f in page.items], "newer": newer, "next": page.next_cursor}


def inbox(log: EventLog, query: QueryParams) -> object:
    """The earliest runs first, so new ones come below. All up to `until` are on the page."""
    after, until = (msgspec.convert(query.get(n, 0), int, strict=False) for n in ("after", "until"))
    starts = [
        lookups.prefix(lookups.FOUND, "waiting", reason)
        for reason in NEEDS_A_PERSON
        if query.get("reason", reason) == reason
    ]
    rows = (log.counts(each, start=lookups.key_of(each, abs(after) % 2**63 + 1)) for each in starts)
    cards, last, more = list[dict[str, Any]](), after, False
    for position, _ in groupby(merge(*((lookups.numbers_of(k)[0] for k, _ in r) for r in rows))):
        if more := len(cards) >= INBOX_PAGE * (1 if position > until else 10):
            break
        found, last = _current(_cards, log, log.frame_at(position).graph_id), position
        cards += [card for card in found if query.get("reason", card["reason"]) == card["reason"]]
    waiting = search.stats(log, 0).waiting
    return {"cards": cards, "last": last, "more": more, "waiting": waiting}


def run(log: EventLog, query: QueryParams) -> object:
    """By `id` it follows a run from graph to graph, and by `graph` it stays.

    `report` names an earlier graph, whose report is still being read.
    """
    graph_id = query.get("graph") or query.get("id", "")
    if "graph" not in query and next(log.counts(lookups.prefix(lookups.RUN, graph_id)), None):
        graph_id = search.latest_of(log, graph_id).graph_id
    require_graph(log, graph_id)
    view = _current(_graph, log, graph_id)
    start = lookups.prefix(lookups.RUN, view["run"])
    keys = log.counts(start, backwards=True, start=lookups.key_of(start, view["startedAt"]))
    earlier = [log.frame_at(lookups.numbers_of(key)[0]).graph_id for key, _ in islice(keys, TURNS)]
    said = [each for one in (*earlier[::-1], graph_id) for each in _current(_said, log, one)]
    report = _current(_graph, log, query.get("report", graph_id))["report"]
    cards = _current(_cards, log, graph_id)
    return view | {"said": said[-MAX_SAID:], "cards": cards, "report": report}


SCREENS = {screen.__name__: screen for screen in (overview, runs, inbox, run)}


def filters_in(query: QueryParams) -> search.Filters:
    others = {name: query.get(name) or None for name in search.Filters._fields[1:]}
    return filters_of(query.getlist("label"), **others)


def _current(read: Callable[[EventLog, str, bytes], T], log: EventLog, graph_id: str) -> T:
    return read(log, graph_id, log.hash_before(log.last_frame_position(graph_id) + 1))


def _spent(log: EventLog, per: str | None, now: float) -> dict[str, float]:
    start = lookups.usage_key((), lookups.period_of(per, now), "")
    unit = lookups.PARTS_PER_UNIT
    return {key[len(start) :].decode(errors="ignore"): n / unit for key, n in log.counts(start)}


def _row(log: EventLog, found: search.Found) -> dict[str, object]:
    return msgspec.structs.asdict(found) | _current(_gist, log, found.graph_id)


@lru_cache(1024)
def _gist(log: EventLog, graph_id: str, _: bytes) -> dict[str, object]:
    if next(islice(log.frames(graph_id), SMALL_GRAPH, None), None):
        return {}
    state = load_graph(log, graph_id)
    nodes = state.incomplete.values()
    waits = (row.deferred.reason for node in nodes if (row := describe(state, node)).deferred)
    errors = (unless_erased(look_up_error(state, node, log.payload))[0] for node in nodes)
    return {
        "agents": sorted(state.agents)[:3],
        "reason": "paused" if state.paused else min(waits, key=_is_routine, default=None),
        "error": clip(str(next(filter(None, errors), "")), 200),
        "usage": usage_of(state),
    }


def _is_routine(reason: str) -> bool:
    return reason not in NEEDS_A_PERSON


@lru_cache(256)
def _cards(log: EventLog, graph_id: str, _: bytes) -> list[dict[str, Any]]:
    return cards_of(log, load_graph(log, graph_id))


@lru_cache(8)
def _graph(log: EventLog, graph_id: str, _: bytes) -> dict[str, Any]:
    state = load_graph(log, graph_id)
    if not state.revision:
        raise GraphError("graph_not_found", f"graph {graph_id!r} has no work.")
    nodes = [node for node in state.nodes.values() if state.run or can_redo(state, node)]
    work = [
        {
            "id": node.work_id,
            "state": describe(state, node).state,
            "canRedo": can_redo(state, node) and not (state.closed or state.next_graph),
            "steps": _steps(state.journals.get(node.work_id) or Journal()),
        }
        for node in sorted(nodes, key=lambda n: n.work_id not in state.incomplete)[:MAX_CHOICES]
    ]
    return _gist(log, graph_id, _) | {
        "graph": graph_id,
        "run": state.run and state.run.run,
        "agent": state.run and state.run.work_id,
        "startedAt": state.run_position,
        "state": "completed" if state.next_graph else state_of(state, summarize(state)),
        "isLatest": state.next_graph is None,
        "paused": state.paused,
        "work": work,
        "report": msgspec.Raw(msgspec.json.encode(report_data(log, graph_id))),
    }


def _steps(journal: Journal) -> list[str]:
    names = [*journal.entries, *journal.retriable, *journal.open_waits]
    return list(dict.fromkeys(names))[-MAX_CHOICES:]


@lru_cache(64)
def _said(log: EventLog, graph_id: str, _: bytes) -> list[tuple[int, str, str]]:
    return said_in(log, load_graph(log, graph_id))
