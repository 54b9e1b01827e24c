"""What more processes gain on a log of many graphs."""

import os

from ..results import Row, Section, Target, median_row, ratio_row
from ..runner import Runner, Trial
from ..settings import Settings
from .opening import idle_log

JOBS = 2
TARGET = Target("at least", 1.7)


def measure(runner: Runner, settings: Settings) -> Section:
    sizes = settings.sizes
    written = idle_log(runner, sizes.shared_out_graphs, sizes.shared_out_events)
    rows: list[Row] = []
    rates: dict[str, float] = {}
    for probe in ("fold", "verify"):
        trials = {
            f"{probe}, {processes}": Trial.of(
                f"bench.probes.cores:{probe}", log=str(written.directory), jobs=jobs
            )
            for processes, jobs in (("one process", 1), (f"{JOBS} processes", JOBS))
        }
        one, many = (
            median_row(label, runs.values("events_per_second"), "events/s")
            for label, runs in runner.interleave(trials, sizes.long_repeats).items()
        )
        rows += [one, many, ratio_row(f"{probe}, gain", many.value, one.value, TARGET)]
        rates[probe] = many.value
    share = Target("at least", 0.5)
    rows.append(ratio_row("verify, over the fold", rates["verify"], rates["fold"], share))
    log = f"{written.median('events'):,.0f} events in {sizes.shared_out_graphs:,} graphs"
    return Section(f"Fold and verify of {log}, on {os.cpu_count()} cores", rows)
