"""Prints results for people."""

from collections.abc import Mapping

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .results import Row, Section, format_facts

_VERDICT_STYLES = {"met": "green", "missed": "bold red", "not measured": "dim"}


def print_facts(console: Console, facts: Mapping[str, object]) -> None:
    console.print(Text(format_facts(facts)))


def print_section(console: Console, section: Section) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column(overflow="fold")
    table.add_column("median", justify="right", no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column("range", justify="right", style="dim")
    table.add_column("target")
    for row in section.rows:
        table.add_row(Text(row.label), row.value_text, row.unit, row.range_text, _target(row))
    console.print()
    console.print(Text(section.title, style="bold"))
    console.print(table)


def _target(row: Row) -> Text:
    if row.verdict is None:
        return Text()
    return Text.assemble(row.target_text, (row.verdict, _VERDICT_STYLES[row.verdict]))
