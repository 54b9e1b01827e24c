"""Prints results for people."""

from collections.abc import Mapping

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .results import Row, Section, format_value

_VERDICT_STYLES = {"met": "green", "missed": "bold red", "not measured": "dim"}


def print_facts(console: Console, facts: Mapping[str, object]) -> None:
    console.print(Text(", ".join(f"{name} {value}" for name, value in facts.items())))


def print_section(console: Console, section: Section) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column(overflow="fold")
    table.add_column("median", justify="right", no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column("range", justify="right", style="dim")
    table.add_column("target")
    for row in section.rows:
        value = "-" if row.value is None else format_value(row.value)
        table.add_row(Text(row.label), value, row.unit, _range(row), _target(row))
    console.print()
    console.print(Text(section.title, style="bold"))
    console.print(table)


def _range(row: Row) -> str:
    if len(row.samples) < 2:
        return ""
    return f"{format_value(min(row.samples))} to {format_value(max(row.samples))}"


def _target(row: Row) -> Text:
    if row.target is None or row.verdict is None:
        return Text()
    wanted = f"{row.target.relation} {row.target.bound:,g}: "
    return Text.assemble(wanted, (row.verdict, _VERDICT_STYLES[row.verdict]))
