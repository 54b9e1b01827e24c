"""All printing goes through here, so that users' text is never taken for markup or a control."""

import os
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from rich.cells import cell_len

from ..eventlog.jsonlines import UNSAFE_CHARACTERS, json_text
from ..projections.explain.wording import plural as plural

# Importing these takes longer than most commands do, and only a terminal needs them.
if TYPE_CHECKING:
    from rich.console import Console

# Text, or text and its style.
Part = str | tuple[str, str]

STATE_STYLES = {
    "pending": "yellow",
    "running": "cyan",
    "completed": "green",
    "failed": "red",
    "stopped": "magenta",
    "superseded": "dim",
    "skipped": "dim",
}
# One long id does not push a whole table off the screen.
_WIDEST_COLUMN = 48
# By these, rich may take a pipe for a terminal.
_MAY_BE_FORCED = "FORCE_COLOR" in os.environ or "TTY_COMPATIBLE" in os.environ


def visible(text: str) -> str:
    return UNSAFE_CHARACTERS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def clip(text: str, limit: int | None) -> str:
    if limit is None or len(text) <= limit:
        return text
    return f"{text[:limit]}… (+{len(text) - limit:,} characters)"


def state(name: str) -> Part:
    return name, STATE_STYLES.get(name, "")


def line(*parts: Part) -> None:
    pieces = [(visible(text), style) for text, style in map(_styled, parts)]
    if (sys.stdout.isatty() or _MAY_BE_FORCED) and _console().is_terminal:
        from rich.text import Text

        _console().print(Text.assemble(*pieces), soft_wrap=True)
    else:
        sys.stdout.write("".join([text for text, _ in pieces]).rstrip(" ") + "\n")


def heading(title: str, *rest: Part) -> None:
    line()
    line((title, "bold"), *rest)


def quote(text: str, indent: str = "  ") -> None:
    """Every line gets a margin, so that the text cannot pass for our own."""
    for text_line in text.split("\n"):
        line((f"{indent}| ", "dim"), text_line)


def table(header: Sequence[str], rows: Iterable[Sequence[Part]]) -> None:
    """Cells are never cut or wrapped: an id must survive a copy, and a row a grep."""
    cells = [[(visible(text), style) for text, style in map(_styled, row)] for row in rows]
    if not cells:
        return
    if header:
        cells.insert(0, [(title, "dim") for title in header])
    widths = [
        min(_WIDEST_COLUMN, max(cell_len(text) for text, _ in column))
        for column in zip(*cells, strict=True)
    ]
    widths[-1] = 0
    for row in cells:
        line(
            *[
                (f"  {text}{' ' * (width - cell_len(text))}", style)
                for (text, style), width in zip(row, widths, strict=True)
            ]
        )


def left_out(what: str) -> None:
    line((f"  … and {what}", "dim"))


def json_line(value: object) -> None:
    """Always UTF-8, whatever the terminal's encoding."""
    sys.stdout.buffer.write(json_text(value).encode() + b"\n")


def error(message: str) -> None:
    sys.stderr.write(f"graphfold: {visible(message)}\n")


@contextmanager
def progress_bar(label: str, *, wanted: bool = True) -> Generator[Callable[[int, int], None]]:
    """Yields a function of (done, total). The bar is drawn on standard error, if a terminal."""
    if not (wanted and sys.stderr.isatty()):
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@cache
def _console() -> "Console":
    from rich.console import Console

    return Console()


def _styled(part: Part) -> tuple[str, str]:
    return (part, "") if isinstance(part, str) else part
