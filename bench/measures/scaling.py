"""Whether an item or a step costs the same in a large graph as in a small one."""

from ..results import Row, Section, growth_rows, median_row
from ..runner import Runner, Samples, Trial
from ..settings import Settings
from .entrants import GRAPHFOLD, GRAPHFOLD_STEPS, log_left_by
from .fold import fold_trial


def measure(runner: Runner, settings: Settings) -> Section:
    sizes, repeats = settings.sizes, settings.sizes.long_repeats
    # The join is one of the items.
    fan_outs = runner.interleave(
        {f"{n:,}": GRAPHFOLD.trial("fan_out", n - 1) for n in sizes.scaling_widths}, repeats
    )
    folds = runner.interleave(
        {
            f"{n:,}": fold_trial("all_views", log_left_by(fan_outs[f"{n:,}"]), n)
            for n in sizes.scaling_widths
        },
        repeats,
    )
    chains = runner.interleave(
        {f"{n:,}": GRAPHFOLD.trial("chain", n) for n in sizes.scaling_chain_steps}, repeats
    )
    return Section(
        "Time per item as a graph grows",
        [
            *_growth("fan-out", fan_outs, "steps_per_second"),
            *_growth("fold", folds, "items_per_second"),
            *_growth("chain", chains, "steps_per_second"),
        ],
    )


def long_run(runner: Runner, settings: Settings) -> Section:
    sizes, repeats = settings.sizes.scaling_chain_steps, settings.sizes.long_repeats
    runs = runner.interleave({f"{n:,}": GRAPHFOLD_STEPS.trial("chain", n) for n in sizes}, repeats)
    steps, label = sizes[-1], f"resuming after {sizes[-1]:,} steps"
    waiting = runner.once(Trial.of("bench.probes.resuming:write_waiting_run", steps=steps))
    resume = Trial.of("bench.probes.resuming:resume", log=str(waiting.directory), steps=steps)
    resumed = runner.interleave({label: resume}, repeats)[label]
    return Section(
        "Many durable steps in one run",
        [
            *_growth("time per step", runs, "steps_per_second"),
            median_row(label, resumed.values("milliseconds"), "ms"),
        ],
    )


def million(runner: Runner, settings: Settings) -> Section:
    """The large graph runs once, between two sets of runs of the small one."""
    items, count = settings.sizes.loaded_items, settings.sizes.huge_graph_fan_outs
    label, small = f"{items:,}", GRAPHFOLD.trial("fan_outs", 1, items - 1)
    before = runner.interleave({label: small}, settings.sizes.long_repeats)[label]
    large = runner.once(GRAPHFOLD.trial("fan_outs", count, items - 1))
    after = runner.interleave({label: small}, settings.sizes.long_repeats)[label]
    samples = {
        label: Samples(before.runs + after.runs, after.directory),
        f"{count * items:,}": large,
    }
    return Section(
        f"One graph of {count} fan-outs of {items:,} items, against one such fan-out",
        _growth("time per item", samples, "steps_per_second"),
    )


def _growth(name: str, samples_by_size: dict[str, Samples], rate: str) -> list[Row]:
    costs = {
        size: [1e6 / value for value in samples.values(rate)]
        for size, samples in samples_by_size.items()
    }
    return growth_rows(name, costs, "µs")
