"""A cancellation: which step or wait raises it. It is then a failure that stands, with no error."""

from .nodes import Entry, Journal, Wait


def was_raised(journal: Journal) -> bool:
    """It counts only where the agent has not given up what was to raise it."""
    entries = ((name, journal.entries[name]) for name in journal.cancelled)
    return any(journal.given_up.keys().isdisjoint((n, *e.origin.within)) for n, e in entries)


def is_pending(journal: Journal | None) -> bool:
    return journal is not None and journal.cancel is not None and not was_raised(journal)


def ends_wait(journal: Journal, wait: Wait, attempt_began: int | float) -> bool:
    """Whether an attempt that began at that position gets `Cancelled` from the open wait.

    Once is enough, unless the run would go on waiting for what it wanted before it was cancelled.
    A call ends with its children, which are cancelled themselves.
    """
    if journal.cancel is None or wait.kind == "call" or wait.name in journal.begun:
        return False
    is_left_over = wait.position < journal.cancel[1]
    is_left_over = is_left_over and all(at < attempt_began for at in journal.cancelled.values())
    return wait.name not in journal.given_up and (is_left_over or not was_raised(journal))


def mark(journal: Journal, name: str, entry: Entry, position: int) -> Entry:
    journal.cancelled[name] = position
    journal.standing.add(name)
    return Entry(entry.kind, "failed", entry.position, None, entry.order, entry.origin)
