"""Recorded workflows, run by agents that sleep for each task's scaled time."""

from ..checks import BenchError
from ..results import Section, Target, judged, median_row
from ..runner import Runner
from ..settings import Settings
from ..workloads import recorded_workflow
from .entrants import GRAPHFOLD

TARGET = Target("at most", 1.1)
WARM_UP_SECONDS = 0.01


def measure(runner: Runner, settings: Settings) -> Section:
    files = sorted(settings.workflows.glob("*.jsonl")) if settings.workflows else []
    if not files:
        raise BenchError("the folder given as --workflows holds no *.jsonl file")
    seconds = settings.sizes.critical_seconds
    trials = {
        f"{file.stem}, {len(recorded_workflow(str(file), seconds)):,} tasks": GRAPHFOLD.trial(
            "recorded_workflow", str(file), seconds, warm_up_size=[str(file), WARM_UP_SECONDS]
        )
        for file in files
    }
    samples = runner.interleave(trials, settings.sizes.long_repeats)
    return Section(
        f"Recorded workflows: time over a critical path of {seconds:g} s",
        [
            judged(median_row(label, runs.values("over_critical_path"), "x"), TARGET)
            for label, runs in samples.items()
        ],
    )
