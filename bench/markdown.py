"""Keeps the figures in a Markdown page. Each table stands between two comments that name it."""

import re
from pathlib import Path

from .results import Report, Section, format_facts

_HEAD = ("| | Median | Range | Target |", "|---|--:|--:|---|")


def write_section(page: Path, name: str, section: Section) -> None:
    lines = [f"**{section.title}**", "", *_HEAD]
    for row in section.rows:
        target = row.target_text
        if row.verdict is not None:
            target += "**missed**" if row.verdict == "missed" else row.verdict
        lines.append(f"| {row.label} | {row.value_text} {row.unit} | {row.range_text} | {target} |")
    _write_block(page, name, "\n".join(lines))


def write_machine(page: Path, report: Report) -> None:
    facts = f"Hardware: {format_facts(report.hardware)}.\n\n"
    _write_block(page, "machine", f"{facts}Versions: {format_facts(report.versions)}.")


def _write_block(page: Path, name: str, content: str) -> None:
    """Replace the block of that name, or add it at the end. The rest of the page stays."""
    start, end = f"<!-- bench: {name} -->", "<!-- end -->"
    block = f"{start}\n{content}\n{end}"
    text = page.read_text(encoding="utf-8") if page.exists() else ""
    text, found = re.subn(f"{re.escape(start)}.*?{end}", lambda _: block, text, flags=re.DOTALL)
    page.write_text(text if found else f"{text}\n{block}\n", encoding="utf-8")
