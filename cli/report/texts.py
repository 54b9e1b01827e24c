"""The texts on the page, and how they share its room."""

from bisect import bisect_right
from collections.abc import Callable, Hashable
from enum import IntEnum
from functools import partial
from typing import NamedTuple, cast

import msgspec

from ...projections.content.erased import erased_note, unless_erased
from ...projections.content.failures import Failure
from ...projections.explain.wording import kind_of_value

# The page's texts share about this many characters, and each gets a part within the bounds.
TEXT_BUDGET = 8_000_000
MIN_TEXT, MAX_TEXT = 200, 10_000


class Priority(IntEnum):
    """A lower one takes all the room that it needs before a higher one gets more than the least."""

    ERROR = 0
    RESULT = 1  # Also what work was asked, and what people answered.
    PROMPT = 2
    PROGRESS = 3


class FullText(NamedTuple):
    """`about` says what the text is. `quoted` is for a value that is a string."""

    text: str
    about: str = ""
    quoted: bool = False


class Text(NamedTuple):
    """`cut` counts the characters left out between `start` and `end`. Command `rest` has them."""

    start: str
    cut: int
    end: str
    about: str
    quoted: bool
    searched: bool
    rest: int | None


class _Source(NamedTuple):
    load: Callable[[], FullText]
    priority: Priority
    searched: bool
    command: Callable[[], str]

    def content(self) -> FullText:
        content, erased = unless_erased(self.load)
        return FullText("", erased_note(erased)) if erased else cast("FullText", content)


class StringNumbers(dict[str, int]):
    """Gives each distinct string a number, so that the page holds it once."""

    def __missing__(self, text: str) -> int:
        self[text] = len(self)
        return self[text]


class Texts:
    """Texts by number. They are read last, once it is known how many share the page."""

    def __init__(self) -> None:
        self.commands = StringNumbers()
        self._numbers: dict[Hashable, int] = {}
        self._sources: list[_Source] = []

    def add(
        self,
        key: Hashable,
        priority: Priority,
        load: Callable[[], FullText],
        command: Callable[[], str],
        searched: bool = False,
    ) -> int:
        number = self._numbers.setdefault(key, len(self._sources))
        if number == len(self._sources):
            source = _Source(load, priority, searched or priority == Priority.ERROR, command)
            self._sources.append(source)
        return number

    def load(self) -> list[Text]:
        """Reads each long text twice, so that only one is ever in memory uncut."""
        lengths: dict[Priority, list[int]] = {priority: [] for priority in Priority}
        short: list[FullText | None] = []
        for source in self._sources:
            content = source.content()
            lengths[source.priority].append(len(content.text))
            short.append(content if len(content.text) <= MIN_TEXT else None)
        limits = _limits(lengths)
        return [
            self._cut(source, content or source.content(), limits[source.priority])
            for source, content in zip(self._sources, short, strict=True)
        ]

    def _cut(self, source: _Source, content: FullText, limit: int) -> Text:
        text, about, quoted = content
        if len(text) <= limit:
            return Text(text, 0, "", about, quoted, source.searched, None)
        # The end of a traceback or of an answer often matters most.
        end, rest = limit // 4, self.commands[source.command()]
        cut = len(text) - limit
        return Text(text[: limit - end], cut, text[-end:], about, quoted, source.searched, rest)


def value_content(value: object) -> FullText:
    if isinstance(value, str):
        return FullText(value, kind_of_value(value), quoted=True)
    text = "" if value is None else msgspec.json.format(msgspec.json.encode(value)).decode()
    return FullText(text, kind_of_value(value))


def error_content(failure: Failure | None) -> FullText:
    return FullText("" if failure is None else f"{failure}\n\n{failure.traceback}".rstrip())


def _limits(lengths: dict[Priority, list[int]]) -> dict[Priority, int]:
    """The most characters that a text of each priority may keep."""
    least = {priority: _size(found, MIN_TEXT) for priority, found in lengths.items()}
    spare = TEXT_BUDGET - sum(least.values())
    limits: dict[Priority, int] = {}
    for priority, found in lengths.items():
        # No number of other texts takes room from the errors.
        room = TEXT_BUDGET if priority == Priority.ERROR else spare + least[priority]
        choices = range(MIN_TEXT, MAX_TEXT + 1)
        fitting = bisect_right(choices, room, key=partial(_size, found))
        limits[priority] = choices[max(0, fitting - 1)]
        spare -= _size(found, limits[priority]) - least[priority]
    return limits


def _size(lengths: list[int], limit: int) -> int:
    return sum(min(length, limit) for length in lengths)
