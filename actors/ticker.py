"""Starting agents at the ticks of their cron expressions.

A tick has a graph whose id is made from it: a run, or the record that it was skipped. Not even a
prune frees an id, so no tick comes twice.
"""

import math
import threading
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec

from ..eventlog.errors import GraphError
from ..eventlog.events import TickSkipped
from ..eventlog.limits import MAX_ID_CHARS
from ..eventlog.payloads import digest
from ..projections.search import Filters, find
from .coordinator.outcomes import CLOCK_CHECK_SECONDS
from .protocol import commands as c
from .protocol.wire import Submit
from .run.agents import TypedAgent
from .runtime.cron import CRON_LABEL, Cron
from .runtime.logs import logger
from .runtime.timers import Alarm
from .store.client import StoreClient


class Ticker:
    def __init__(
        self,
        store: StoreClient,
        agents: Mapping[str, TypedAgent[Any, Any]],
        clock: Callable[[], float],
    ) -> None:
        self._store, self._clock = store, clock
        self._crons = {name: (each, each.cron) for name, each in agents.items() if each.cron}
        self._due: dict[str, float] = {}
        self._started_at = math.inf
        self._lock = threading.Lock()
        self._alarm = Alarm(self._ring) if self._crons else None

    def start(self) -> None:
        with self._lock:
            self._started_at = min(self._started_at, self._clock())
            self._due = dict.fromkeys(self._crons, 0.0) | self._due
        self._ring()

    def close(self) -> None:
        with self._lock:
            self._crons, self._due = {}, {}
        if self._alarm is not None:
            self._alarm.close()

    def run_due(self) -> float | None:
        """Returns when more is due."""
        with self._lock:
            now = self._clock()
            for name in [name for name, due in self._due.items() if due <= now]:
                agent, cron = self._crons[name]
                latest, following = cron.around(now)
                try:
                    self._tick(name, agent, cron, latest)
                    self._due[name] = following.timestamp()
                except GraphError as error:
                    logger.error("the tick of agent %r at %s failed: %s", name, latest, error)
                    self._due[name] = min(now + 10 * CLOCK_CHECK_SECONDS, following.timestamp())
            return min(self._due.values(), default=None)

    def _ring(self) -> None:
        if (due := self.run_due()) is not None and self._alarm is not None:
            self._alarm.ring_by(time.monotonic() + min(due - self._clock(), CLOCK_CHECK_SECONDS))

    def _tick(self, name: str, agent: TypedAgent[Any, Any], cron: Cron, tick: datetime) -> None:
        store, stem, labels = self._store, name[: MAX_ID_CHARS - 30], {CRON_LABEL: name}
        times = tick.astimezone(UTC), datetime.fromtimestamp(self._clock(), UTC)
        tick_id, now_id = (f"{stem}@{each:%Y-%m-%dT%H:%M:%SZ}" for each in times)
        schedule_id = f"{stem}@{digest(msgspec.json.encode(cron)).hex()[:12]}"
        # A new schedule has missed nothing. Its own graph says that it has begun.
        skips = [] if self._has(schedule_id) else [schedule_id]
        if not self._has(tick_id):
            page = find(store.log, filters := Filters(labels, agent=name), limit=1)
            # A fork has the label too, and is no tick.
            while not (last := [each for each in page.items if each.id.startswith(f"{stem}@")]):
                if page.next_cursor is None:
                    break
                page = find(store.log, filters, page.next_cursor, limit=1)
            skips += [each.graph_id for each in last if each.state in ("running", "waiting")]
            # After a rollback: another schedule has run since, so this tick was not missed.
            if skips or any(tick_id < each.id <= now_id for each in last):
                skips.insert(0, tick_id)
            else:
                work = msgspec.structs.replace(agent.work, work_id=name, agent=name)
                arg, may_have_run = agent.encode_tick(tick), self._is_originals(tick.timestamp())
                start = c.StartRun(tick_id, work, arg, labels, may_have_run=may_have_run)
                store.submit(Submit([tick_id], start, wakes=True))
        if skips:
            store.submit(Submit(skips, c.Append(TickSkipped(tick.timestamp())), wakes=False))

    def _is_originals(self, tick: float) -> bool:
        """Whether the log is a copy, and was not yet in use at that time."""
        log = self._store.log
        if not log.copied_at or tick > self._started_at:
            return False
        first = next(log.frames(None, log.copied_at), None)
        return first is None or tick <= first.time

    def _has(self, graph_id: str) -> bool:
        log = self._store.log
        return bool(log.pruned_at(graph_id) or log.last_frame_position(graph_id))
