"""What many runs and tenants cost: searches, budgets, limits, a backlog and a bulk retry."""

from ..probes.fleet import LOG_FOLDER
from ..results import Section, Target, growth_rows, judged, median_row
from ..runner import Runner, Trial
from ..settings import Settings


def measure(runner: Runner, settings: Settings) -> Section:
    sizes, few = settings.sizes, settings.sizes.small_graphs
    logs = {f"{runs:,} runs": labelled_log(runner, runs) for runs in (few, 10 * few)}
    reads = runner.interleave(
        {at: _trial("read", log=log) for at, log in logs.items()}, sizes.repeats
    )
    rows = [
        row
        for name in next(iter(reads.values())).runs[0]
        for row in growth_rows(name, {at: each.values(name) for at, each in reads.items()}, "ms")
    ]

    trial = _trial("limited_steps", steps=2 * sizes.chain_steps)
    steps = runner.interleave({"steps": trial}, sizes.repeats)["steps"]
    ratios = [each["limited"] / each["plain"] for each in steps.runs]
    rows += [
        median_row("a step", steps.values("plain"), "µs"),
        judged(median_row("with labels and a limit", ratios, "x"), Target("at most", 1.15)),
    ]

    trials = {f"{runs:,} queued": _trial("backlog", runs=runs) for runs in (few // 10, few)}
    queued = runner.interleave(trials, sizes.long_repeats)
    costs = {at: each.values("milliseconds") for at, each in queued.items()}
    turns = median_row(
        "turns that another tenant waits", queued[list(trials)[1]].values("turns"), ""
    )
    rows += [*growth_rows("a run of a backlog", costs, "ms"), judged(turns, Target("at most", 1))]

    trial = _trial("retry_in_bulk", log=list(logs.values())[1])
    bulk = runner.interleave({"bulk": trial}, sizes.long_repeats)["bulk"]
    label = f"another graph's longest step while {bulk.median('runs'):,.0f} are retried"
    stall = judged(median_row(label, bulk.values("stall"), "ms"), Target("at most", 100))
    return Section("A fleet of labelled runs", [*rows, stall])


def labelled_log(runner: Runner, runs: int) -> str:
    return str(runner.once(_trial("write_runs", runs=runs)).directory / LOG_FOLDER)


def _trial(probe: str, **arguments: object) -> Trial:
    return Trial.of(f"bench.probes.fleet:{probe}", **arguments)
