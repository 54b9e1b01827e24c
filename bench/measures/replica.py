"""What a replica costs in time and in requests, with 20 ms added to each request."""

from ..results import Section, Target, judged, median_row, ratio_row
from ..runner import Runner, Trial
from ..settings import Settings

_PROBES = "bench.probes.replica"


def measure(runner: Runner, settings: Settings) -> Section:
    sizes = settings.sizes
    runs, steps = sizes.fan_out_width // 2, 2 * sizes.uneven_steps
    many = {"runs": runs, "steps": steps}
    races = runner.interleave(
        {
            "with": Trial.of(f"{_PROBES}:many_runs", **many, replicated=True),
            "without": Trial.of(f"{_PROBES}:many_runs", **many, replicated=False),
        },
        sizes.repeats,
    )
    lone = runner.once(Trial.of(f"{_PROBES}:lone_steps", steps=sizes.chain_steps))
    idle = runner.once(Trial.of(f"{_PROBES}:idle", seconds=7 * sizes.critical_seconds))
    events = sizes.idle_events
    restore = runner.once(Trial.of(f"{_PROBES}:restore", graphs=sizes.idle_graphs, events=events))
    speeds = [
        median_row(f"{runs} runs at once, {name} a replica", found.values("speed"), "steps/s")
        for name, found in races.items()
    ]
    bounded = [
        ("a lone step, beyond its one put", lone.values("beyond"), "ms", Target("at most", 3)),
        ("requests for 1,000 lone steps", lone.values("requests"), "", None),
        (f"requests for 1,000 steps of {runs} runs", races["with"].values("requests"), "", None),
        ("requests of an idle host in 3 s", idle.values("requests"), "", Target("at most", 1)),
        (f"restoring {events:,} events", restore.values("seconds"), "s", Target("under", 60)),
        ("its highest heap", restore.values("megabytes"), "MB", Target("under", 300)),
    ]
    kept = ratio_row(
        "speed that is kept",
        races["with"].median("speed"),
        speeds[1].value,
        Target("at least", 0.5),
    )
    rows = [judged(median_row(*row), target) for *row, target in bounded]
    return Section("With a replica", [*speeds, kept, *rows])
