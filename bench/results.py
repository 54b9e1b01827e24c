"""What a run found. `--json` prints a `Report` as it stands here."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec

from .settings import Sizes

OURS = "graphfold"


class Target(msgspec.Struct, frozen=True):
    relation: Literal["at least", "at most", "under"]
    bound: float

    def is_met_by(self, value: float) -> bool:
        match self.relation:
            case "at least":
                return value >= self.bound
            case "at most":
                return value <= self.bound
            case "under":
                return value < self.bound


GROWTH = Target("at most", 1.3)


class Row(msgspec.Struct, frozen=True, omit_defaults=True):
    """One figure. `value` is None if it needs a peer that did not run.

    The rows that name a `system` are the ones that the chart sets side by side.
    """

    label: str
    value: float | None
    unit: str
    samples: Sequence[float] = ()
    system: str | None = None
    target: Target | None = None
    verdict: Literal["met", "missed", "not measured"] | None = None

    @property
    def value_text(self) -> str:
        return "-" if self.value is None else format_value(self.value)

    @property
    def range_text(self) -> str:
        if len(self.samples) < 2:
            return ""
        return f"{format_value(min(self.samples))} to {format_value(max(self.samples))}"

    @property
    def target_text(self) -> str:
        """What goes before the verdict."""
        return "" if self.target is None else f"{self.target.relation} {self.target.bound:,g}: "


class Section(msgspec.Struct, frozen=True):
    title: str
    rows: list[Row]


class Report(msgspec.Struct, frozen=True):
    sizes: Sizes
    hardware: dict[str, str | float]
    versions: dict[str, str]
    measures: dict[str, Section]


def median_row(label: str, samples: Sequence[float], unit: str, system: str | None = None) -> Row:
    return Row(label, statistics.median(samples), unit, samples, system)


def judged(row: Row, target: Target | None) -> Row:
    if target is None:
        return row
    if row.value is None:
        verdict = "not measured"
    else:
        verdict = "met" if target.is_met_by(row.value) else "missed"
    return msgspec.structs.replace(row, target=target, verdict=verdict)


def ratio_row(label: str, value: float, baseline: float | None, target: Target) -> Row:
    return judged(Row(label, None if baseline is None else value / baseline, "x"), target)


def growth_rows(
    name: str, costs_by_size: Mapping[str, Sequence[float]], unit: str, bound: Target | None = None
) -> list[Row]:
    """A cost at a smaller and a larger size, and their ratio. `bound` is for the larger."""
    small, large = (
        median_row(f"{name}, at {size}", costs, unit) for size, costs in costs_by_size.items()
    )
    growth = ratio_row(f"{name}, growth", large.value, small.value, GROWTH)
    return [small, judged(large, bound), growth]


def format_facts(facts: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in facts.items())


def format_value(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3f}" if value < 2 else f"{value:.2f}"
