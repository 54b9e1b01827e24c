"""This checkout beside another. Each runs its own probes, and folds the log that it wrote."""

import subprocess
from pathlib import Path

from ..checks import BenchError
from ..results import Row, Section, Target, median_row, ratio_row
from ..runner import THIS_CHECKOUT, Checkout, Runner, Trial
from ..settings import Settings
from .entrants import GRAPHFOLD, log_left_by
from .fold import fold_trial

TARGET = Target("at least", 0.9)


def measure(runner: Runner, settings: Settings) -> Section:
    assert settings.against is not None
    sizes = settings.sizes
    checkouts = {"here": THIS_CHECKOUT, "there": _checkout_of(settings.against)}

    def fold(checkout: Checkout) -> Trial:
        written = runner.once(GRAPHFOLD.trial("fan_out", sizes.fold_items - 1).within(checkout))
        return fold_trial("all_views", log_left_by(written), sizes.fold_items)

    rows: list[Row] = []
    for name, unit, trial_for in (
        ("fold", "events", fold),
        ("chain", "steps", lambda _: GRAPHFOLD.trial("chain", sizes.chain_steps)),
        ("fan-out", "steps", lambda _: GRAPHFOLD.trial("fan_out", sizes.fan_out_width)),
    ):
        trials = {where: trial_for(each).within(each) for where, each in checkouts.items()}
        here, there = (
            median_row(f"{name}, {where}", runs.values(f"{unit}_per_second"), f"{unit}/s")
            for where, runs in runner.interleave(trials, sizes.repeats).items()
        )
        rows += [
            here,
            there,
            ratio_row(f"{name}, here over there", here.value, there.value, TARGET),
        ]
    return Section("This checkout against another", rows)


def _checkout_of(python: Path) -> Checkout:
    asked = subprocess.run(
        [python, "-I", "-c", "import graphfold.eventlog as package; print(package.__file__)"],
        capture_output=True,
        text=True,
    )
    root = Path(asked.stdout.strip()).resolve().parent.parent
    if asked.returncode != 0 or not (root / "bench").is_dir():
        raise BenchError(f"{python} needs a checkout of graphfold, installed with pip install -e")
    return Checkout(python, root)
