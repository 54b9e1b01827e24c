"""The measures of a service: many short runs, messages, streams and stalls."""

import msgspec

from ..results import OURS, Row, Section, Target, growth_rows, judged, median_row, ratio_row
from ..runner import Runner, Trial
from ..settings import Settings
from .entrants import RUNS
from .races import lead, race

# Steps a run, and the lead over DBOS that is aimed at.
_LEADS = {1: 6, 10: 9}


def runs(runner: Runner, settings: Settings) -> Section:
    at_once, rows = settings.sizes.runs_at_once, list[Row]()
    for steps, target in _LEADS.items():
        found = race(
            runner, settings, RUNS, "chains", [at_once, steps], "steps_per_second", "steps/s"
        )
        found.append(lead(found, Target("at least", target)))
        of = f"of {steps} step{'s' * (steps > 1)}"
        rows += [msgspec.structs.replace(row, label=f"{row.label}, runs {of}") for row in found]
    return Section(f"{at_once:,} runs at once", rows)


def many_runs(runner: Runner, settings: Settings) -> Section:
    sizes = settings.sizes.runs_at_once, 10 * settings.sizes.runs_at_once
    trials = {f"{size:,}": RUNS[0].trial("chains", size, 1) for size in sizes}
    costs = {
        size: [1e6 / rate for rate in samples.values("steps_per_second")]
        for size, samples in runner.interleave(trials, settings.sizes.long_repeats).items()
    }
    return Section("Runs of one step, all at once", growth_rows("time per run", costs, "µs"))


def post(runner: Runner, settings: Settings) -> Section:
    sizes = {"busy": settings.sizes.runs_at_once, "posts": settings.sizes.posts}
    trials = {OURS: Trial.of("bench.probes.service:post_to_step", **sizes)}
    if "DBOS" in settings.peers:
        trials["DBOS"] = Trial.of("bench.engines.dbos:post_to_step", **sizes)
    samples = runner.interleave(trials, settings.sizes.long_repeats)
    rows = [
        median_row(f"{system}, {label}", found.values(figure), "ms")
        for system, found in samples.items()
        for figure, label in (("median", "median"), ("p99", "99th percentile"))
    ]
    peer = samples["DBOS"].median("p99") if "DBOS" in samples else None
    rows.append(ratio_row("99th percentile, over DBOS", rows[1].value, peer, Target("at most", 1)))
    return Section(f"From a post to the first step, beside {sizes['busy']:,} busy runs", rows)


def streaming(runner: Runner, settings: Settings) -> Section:
    turns = settings.sizes.chat_turns
    plain, streamed = (
        runner.once(Trial.of("bench.probes.service:chat", turns=turns, is_streamed=each))
        for each in (False, True)
    )
    rows = [
        Row("a turn, unstreamed", plain.median("bytes"), "bytes"),
        Row("a turn, streamed", streamed.median("bytes"), "bytes"),
        ratio_row(
            "streamed over unstreamed",
            streamed.median("bytes"),
            plain.median("bytes"),
            Target("at most", 2),
        ),
        judged(
            Row("until a token is seen, 99th percentile", streamed.median("p99"), "ms"),
            Target("at most", 50),
        ),
    ]
    return Section("A chat whose replies have 100 tokens, 10 ms apart", rows)


def stalls(runner: Runner, settings: Settings) -> Section:
    items = settings.sizes.scaling_widths[-1]
    (figures,) = runner.once(Trial.of("bench.probes.service:stalls", items=items)).runs
    rows = [judged(Row(name, each, "ms"), Target("at most", 100)) for name, each in figures.items()]
    return Section(f"A graph's longest step during another's operation on {items:,} items", rows)
