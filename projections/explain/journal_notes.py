"""What a run's history holds that decides its later attempts, in a few words each."""

from collections.abc import Collection, Iterator

from ..state.nodes import Journal, Node, Wait
from .answers import takes_no_more_answers
from .wording import plural, utc

# Past this many of a kind they are only counted, since the report asks after every event.
_NAMED = 3


def notes_on(node: Node, journal: Journal, explained: Collection[str]) -> Iterator[str]:
    """`explained` names the waits that the work's status tells of already."""
    for name in _few(journal.cancelled):
        yield f"{name} raised Cancelled"
    standing = journal.standing - journal.cancelled.keys()
    for name in _few(standing):
        yield f"the failure of {name} stands, so no retry runs it again"
    yield from _many(standing, "failures stand, so no retry runs them again")
    for name in _few(journal.given_up):
        entry = journal.entries.get(name)
        late = entry and {"step": "late result", "answer": "answer"}.get(entry.kind)
        yield f"{name} was given up" + (f", and its {late} is kept but not used" if late else "")
    yield from _many(journal.given_up, "steps and waits were given up")
    for name in _few(journal.patches):
        yield f"patch {name} applies from its call {journal.patches[name][1]} on"
    yield from _many(journal.patches, "patches apply")
    fate = "never taken" if takes_no_more_answers(node) else "not asked for yet"
    for name in _few(journal.early_answers):
        yield f"the early answer to {name} was {fate}"
    yield from _many(journal.early_answers, f"early answers were {fate}")
    if node.claim is not None and node.terminal is None:
        for name, wait in journal.open_waits.items() if journal.begun else ():
            if name in journal.begun and name not in explained and name not in journal.given_up:
                yield between_tries(journal, wait)


def between_tries(journal: Journal, delay: Wait) -> str:
    tries = plural(journal.begun[delay.name].tries, "time")
    return f"step {delay.name} has failed {tries}, and is tried again at {utc(delay.deadline or 0)}"


def _few(names: Collection[str]) -> list[str]:
    return sorted(names) if len(names) <= _NAMED else []


def _many(names: Collection[str], words: str) -> list[str]:
    return [f"{len(names):,} {words}"] if len(names) > _NAMED else []
