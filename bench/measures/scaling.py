"""Whether an item costs the same in a large graph as in a small one."""

from ..results import Row, Section, Target, median_row, ratio_row
from ..runner import Runner, Samples
from ..settings import Settings
from .entrants import GRAPHFOLD, log_left_by
from .fold import fold_trial

TARGET = Target("at most", 1.3)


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
        "Cost per item as a graph grows",
        [
            *_growth("fan-out", fan_outs, "steps_per_second"),
            *_growth("fold", folds, "items_per_second"),
            *_growth("chain", chains, "steps_per_second"),
        ],
    )


def _growth(name: str, samples_by_size: dict[str, Samples], rate: str) -> list[Row]:
    costs = [
        median_row(f"{name} of {size}", [1e6 / value for value in samples.values(rate)], "µs/item")
        for size, samples in samples_by_size.items()
    ]
    small, large = (row.value for row in costs if row.value is not None)
    return [*costs, ratio_row(f"{name}, growth", large, small, TARGET)]
