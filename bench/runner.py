"""Runs probes in turn, each in a fresh process and a fresh directory."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import msgspec

from .checks import BenchError
from .peers import without_telemetry

PROJECT_ROOT = Path(__file__).resolve().parent.parent
TRIAL_TIMEOUT_SECONDS = 7200


class Checkout(msgspec.Struct, frozen=True):
    """A copy of the project, and the interpreter that has it installed."""

    python: Path
    root: Path


THIS_CHECKOUT = Checkout(Path(sys.executable), PROJECT_ROOT)


class Trial(msgspec.Struct, frozen=True):
    """A call of a probe: its `module:function` name, and its keyword arguments as JSON."""

    probe: str
    arguments: str
    checkout: Checkout = THIS_CHECKOUT

    @classmethod
    def of(cls, probe: str, **arguments: object) -> Self:
        return cls(probe, json.dumps(arguments))

    def within(self, checkout: Checkout) -> Self:
        return msgspec.structs.replace(self, checkout=checkout)


class Samples(msgspec.Struct):
    """The figures of each run of a trial, and the directory that its last run left."""

    runs: list[dict[str, float]]
    directory: Path

    def values(self, figure: str) -> list[float]:
        return [run[figure] for run in self.runs]

    def median(self, figure: str) -> float:
        return statistics.median(self.values(figure))


class Runner:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch.resolve()
        self._latest: dict[Trial, Samples] = {}

    def interleave(self, trials: Mapping[str, Trial], repeats: int) -> dict[str, Samples]:
        """Run every trial once a round, so that a slow spell of the machine hits them all."""
        samples = {label: Samples([], self._new_directory()) for label in trials}
        order = list(trials)
        for _ in range(repeats):
            for label in order:
                directory = samples[label].directory
                shutil.rmtree(directory)
                directory.mkdir()
                samples[label].runs.append(_run_in_new_process(trials[label], directory))
            # No trial always goes first.
            order = order[1:] + order[:1]
        self._latest.update({trials[label]: samples[label] for label in trials})
        return samples

    def once(self, trial: Trial) -> Samples:
        """Reuse the runs of this trial if it has any. For fixtures, and figures with no timing."""
        if trial not in self._latest:
            self.interleave({trial.probe: trial}, repeats=1)
        return self._latest[trial]

    def _new_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))


def _run_in_new_process(trial: Trial, directory: Path) -> dict[str, float]:
    call = f"{trial.probe} {trial.arguments}"
    try:
        process = subprocess.run(
            [trial.checkout.python, "-m", "bench.worker", trial.probe, directory, trial.arguments],
            cwd=trial.checkout.root,
            env=without_telemetry(os.environ),
            capture_output=True,
            text=True,
            timeout=TRIAL_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise BenchError(f"{call} took over {TRIAL_TIMEOUT_SECONDS} s") from None
    if process.returncode != 0:
        raise BenchError(f"{call} exited with {process.returncode}:\n{process.stderr}")
    return json.loads(process.stdout)
