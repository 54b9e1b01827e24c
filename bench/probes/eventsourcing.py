"""The eventsourcing library's notification fold: read, decode, and update one dictionary."""

import time
from pathlib import Path
from uuid import UUID

from eventsourcing.application import Application
from eventsourcing.domain import Aggregate
from eventsourcing.system import NotificationLogReader

from ..checks import expect

STATES = ("provisioned", "claimed", "executing", "completed")
# The default page of 10 notifications would spend its time on queries.
PAGE_SIZE = 1000


class Item(Aggregate):
    class Moved(Aggregate.Event):
        state: str


class Items(Application[UUID]):
    log_section_size = PAGE_SIZE


def write_log(directory: Path, items: int) -> dict[str, float]:
    """Five events an item. The writing is not measured, so it takes one transaction."""
    aggregates = [Item() for _ in range(items)]
    for aggregate in aggregates:
        for state in STATES:
            aggregate.trigger_event(Item.Moved, state=state)
    application = _open(directory)
    recordings = application.save(*aggregates)
    application.close()
    return {"events": len(recordings)}


def fold(directory: Path, log: str, items: int) -> dict[str, float]:
    application = _open(Path(log))
    reader = NotificationLogReader(application.notification_log, section_size=PAGE_SIZE)
    decode = application.mapper.to_domain_event
    states: dict[UUID, str] = {}
    events = 0

    started = time.perf_counter()
    for page in reader.select(start=1):
        events += len(page)
        for notification in page:
            event = decode(notification)
            states[event.originator_id] = getattr(event, "state", "requested")
    seconds = time.perf_counter() - started

    application.close()
    expect("events folded", events, items * (1 + len(STATES)))
    expect("items completed", list(states.values()).count(STATES[-1]), items)
    return {"seconds": seconds, "events_per_second": events / seconds}


def _open(directory: Path) -> Items:
    file = directory / "eventsourcing.sqlite"
    return Items(env={"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": str(file)})
