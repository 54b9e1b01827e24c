"""Writing to a log below the rules, for tests of its files."""

from graphfold.eventlog.events import DispatchFailed
from graphfold.eventlog.payloads import digest_of
from graphfold.eventlog.storage.writer import Segment


def add_event(writer, payload=None, event=None, receipts=()):
    """One commit of one event to the graph "g"."""
    position = writer.position + 1
    event = event or DispatchFailed("w", digest_of(payload))
    payloads = [(position, payload)] if payload else []
    writer.append([Segment("g", position, position - 1, 1.0, [event], payloads, [])], receipts)
