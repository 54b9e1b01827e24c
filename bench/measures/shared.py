"""What sharing a log between processes costs: a takeover, and a follower's calls."""

from ..results import Section, Target, judged, median_row
from ..runner import Runner, Trial
from ..settings import Settings


def measure(runner: Runner, settings: Settings) -> Section:
    sizes = settings.sizes
    samples = runner.interleave(
        {"shared": Trial.of("bench.probes.shared:follow", calls=sizes.chain_steps // 5)},
        sizes.repeats,
    )["shared"]
    takeover = median_row(
        "from a leader's kill to the next commit", samples.values("takeover"), "ms"
    )
    rows = [judged(takeover, Target("under", 1000))]
    for call in ("write", "work", "summary"):
        own, sent = samples.values(f"leader {call}"), samples.values(f"follower {call}")
        extra = [follower - leader for leader, follower in zip(own, sent, strict=True)]
        name = "a write" if call == "write" else f"{call}()"
        rows += [
            median_row(f"{name} in the leader", own, "ms"),
            judged(median_row(f"{name} in a follower, more", extra, "ms"), Target("at most", 1)),
        ]
    return Section("Several processes on one log", rows)
