"""The same work on graphfold and on its peers."""

from collections.abc import Sequence

from ..results import Row, Section, Target, judged, median_row, ratio_row
from ..runner import Runner
from ..settings import Settings
from .entrants import CHAIN, FAN_OUT, STEPS, UNEVEN, Entrant, present


def chain(runner: Runner, settings: Settings) -> Section:
    items = settings.sizes.chain_steps
    rows = race(runner, settings, CHAIN, "chain", [items], "steps_per_second", "steps/s")
    return Section(f"Chain of {items:,} no-op items", [*rows, lead(rows, Target("at least", 1))])


def steps(runner: Runner, settings: Settings) -> Section:
    count = settings.sizes.chain_steps
    rows = race(runner, settings, STEPS, "chain", [count], "steps_per_second", "steps/s")
    return Section(
        f"{count:,} durable steps in one run", [*rows, lead(rows, Target("at least", 3))]
    )


def busy_host(runner: Runner, settings: Settings) -> Section:
    items = max(settings.sizes.chain_steps // 50, 5)
    probe = "run_beside_busy_thread"
    rows = race(runner, settings, CHAIN, "chain", [items], "steps_per_second", "steps/s", probe)
    return Section(f"Chain of {items:,} no-op items beside a CPU-bound thread", rows)


def fan_out(runner: Runner, settings: Settings) -> Section:
    width = settings.sizes.fan_out_width
    rows = race(runner, settings, FAN_OUT, "fan_out", [width], "steps_per_second", "steps/s")
    return Section(f"Fan-out of {width:,} with a join", [*rows, lead(rows, Target("at least", 5))])


def uneven(runner: Runner, settings: Settings) -> Section:
    chains, items = settings.sizes.uneven_chains, settings.sizes.uneven_steps
    ours, *peers = race(
        runner,
        settings,
        UNEVEN,
        "uneven_chains",
        [chains, items],
        "over_critical_path",
        "x",
        repeats=settings.sizes.long_repeats,
    )
    return Section(
        f"{chains} chains of {items} items of 5 to 100 ms, over critical path (less is better)",
        [judged(ours, Target("at most", 1.08)), *peers],
    )


def race(
    runner: Runner,
    settings: Settings,
    entrants: Sequence[Entrant],
    shape: str,
    size: list[int],
    figure: str,
    unit: str,
    probe: str = "run_workload",
    repeats: int | None = None,
) -> list[Row]:
    """A row for each entrant that is present, graphfold's first."""
    entrants = present(entrants, settings)
    trials = {entrant.label: entrant.trial(shape, *size, probe=probe) for entrant in entrants}
    samples = runner.interleave(trials, repeats or settings.sizes.repeats)
    return [
        median_row(entrant.label, samples[entrant.label].values(figure), unit, entrant.system)
        for entrant in entrants
    ]


def lead(rows: list[Row], target: Target) -> Row:
    ours, *peers = [row.value for row in rows if row.value is not None]
    return ratio_row("over the fastest peer", ours, max(peers, default=None), target)
