"""This checkout beside another. Each runs its own probes, and folds the log that it wrote."""

import subprocess
from pathlib import Path

from ..checks import BenchError
from ..results import Row, Section, Target, median_row, ratio_row
from ..runner import THIS_CHECKOUT, Checkout, Runner, Trial
from ..settings import Settings
from .entrants import GRAPHFOLD, GRAPHFOLD_STEPS, log_left_by
from .fold import fold_trial

# A probe's figure, its unit, and the target for the ratio.
EVENTS = "events_per_second", "events/s", Target("at least", 0.9)
STEPS = "steps_per_second", "steps/s", Target("at least", 0.9)
TIME = "milliseconds", "ms", Target("at most", 1.1)


def measure(runner: Runner, settings: Settings) -> Section:
    assert settings.against is not None
    sizes = settings.sizes
    checkouts = {"here": THIS_CHECKOUT, "there": _checkout_of(settings.against)}

    def fold(checkout: Checkout) -> Trial:
        written = runner.once(GRAPHFOLD.trial("fan_out", sizes.fold_items - 1).within(checkout))
        return fold_trial("all_views", log_left_by(written), sizes.fold_items)

    def resume(checkout: Checkout) -> Trial:
        steps = sizes.scaling_chain_steps[-1]
        writing = Trial.of("bench.probes.resuming:write_waiting_run", steps=steps)
        log = runner.once(writing.within(checkout)).directory
        return Trial.of("bench.probes.resuming:resume", log=str(log), steps=steps)

    rows: list[Row] = []
    for name, (figure, unit, target), trial_for in (
        ("fold", EVENTS, fold),
        ("chain", STEPS, lambda _: GRAPHFOLD.trial("chain", sizes.chain_steps)),
        ("fan-out", STEPS, lambda _: GRAPHFOLD.trial("fan_out", sizes.fan_out_width)),
        ("durable steps", STEPS, lambda _: GRAPHFOLD_STEPS.trial("chain", sizes.chain_steps)),
        ("resuming", TIME, resume),
    ):
        trials = {where: trial_for(each).within(each) for where, each in checkouts.items()}
        here, there = (
            median_row(f"{name}, {where}", runs.values(figure), unit)
            for where, runs in runner.interleave(trials, sizes.repeats).items()
        )
        rows += [
            here,
            there,
            ratio_row(f"{name}, here over there", here.value, there.value, target),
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
