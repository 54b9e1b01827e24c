"""Whether idle graphs slow down a start."""

from ..results import Section, Target, median_row, ratio_row
from ..runner import Runner, Samples, Trial
from ..settings import Settings

# One run takes milliseconds, so a steady median needs more of them than usual.
REPEAT_FACTOR = 3


def measure(runner: Runner, settings: Settings) -> Section:
    graphs, events = settings.sizes.idle_graphs, settings.sizes.idle_events
    idle = idle_log(runner, graphs, events)
    empty, full = "empty log", f"{idle.median('events'):,.0f} events in {graphs:,} idle graphs"
    samples = runner.interleave(
        {
            empty: Trial.of("bench.probes.opening:open_and_run", log=None),
            full: Trial.of("bench.probes.opening:open_and_run", log=str(idle.directory)),
        },
        REPEAT_FACTOR * settings.sizes.repeats,
    )
    rows = [median_row(label, runs.values("milliseconds"), "ms") for label, runs in samples.items()]
    slowdown = ratio_row(
        "over the empty log",
        samples[full].median("milliseconds"),
        samples[empty].median("milliseconds"),
        Target("at most", 2),
    )
    return Section("Open a log and run one new item", [*rows, slowdown])


def idle_log(runner: Runner, graphs: int, events: int) -> Samples:
    return runner.once(Trial.of("bench.probes.logs:write_idle", graphs=graphs, events=events))
