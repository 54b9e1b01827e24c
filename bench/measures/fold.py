"""How fast a log becomes the four views."""

from pathlib import Path

from ..results import OURS, Row, Section, Target, median_row, ratio_row
from ..runner import Runner, Samples, Trial
from ..settings import Settings
from .entrants import GRAPHFOLD, fan_out_log, log_left_by

VIEWS = ("schedule", "records", "routes", "readiness")
ALL_VIEWS = "all four views"
FLOOR = "decode floor: scan and decode alone"
CHECKED_READ = "scan, hash check and decode"
LIVE = "through the live actors"
PEER = "eventsourcing"
RATE = "events_per_second"
SHORT_CHAIN_STEPS = 10


def measure(runner: Runner, settings: Settings) -> Section:
    items, chains = settings.sizes.fold_items, settings.sizes.short_chains
    # A chain commits every step, so its frames are the smallest that a log can have.
    chain_log = log_left_by(runner.once(GRAPHFOLD.trial("chain", items)))
    chains_log = runner.once(
        Trial.of("bench.probes.logs:write_chains", graphs=chains, steps=SHORT_CHAIN_STEPS)
    ).directory
    runs_log = runner.once(
        Trial.of("bench.probes.service:write_runs", runs=chains, steps=SHORT_CHAIN_STEPS)
    ).directory
    logs = {
        f"a fan-out of {items:,}": (fan_out_log(runner, items), items, 3.5),
        f"a chain of {items:,}": (chain_log, items, 3.5),
        f"{chains:,} chains of {SHORT_CHAIN_STEPS}": (chains_log, SHORT_CHAIN_STEPS, 3.5),
        f"{chains:,} runs of {SHORT_CHAIN_STEPS} steps": (runs_log, None, 3.5),
    }
    trials = {name: fold_trial("all_views", log, size) for name, (log, size, _) in logs.items()}
    if PEER in settings.peers:
        written = runner.once(Trial.of("bench.probes.eventsourcing:write_log", items=items))
        trials[PEER] = Trial.of(
            "bench.probes.eventsourcing:fold", log=str(written.directory), items=items
        )
    samples = runner.interleave(trials, settings.sizes.repeats)

    rows = [
        median_row(f"{OURS}, {name}", samples[name].values(RATE), "events/s", OURS) for name in logs
    ]
    peer_rate = None
    if PEER in samples:
        rows.append(median_row(PEER, samples[PEER].values(RATE), "events/s", PEER))
        peer_rate = rows[-1].value
    rows += [
        ratio_row(
            f"{name}, over {PEER}", samples[name].median(RATE), peer_rate, Target("at least", lead)
        )
        for name, (_, _, lead) in logs.items()
    ]
    return Section("Fold of a log into all four views", rows)


def stages(runner: Runner, settings: Settings) -> Section:
    items = settings.sizes.fold_items
    log = fan_out_log(runner, items)
    trials = _read_only_trials(log, items) | {LIVE: fold_trial("through_live_actors", log, items)}
    samples = runner.interleave(trials, settings.sizes.repeats)
    return Section(f"Stages of the fold of a fan-out of {items:,}", _stage_rows(samples))


def users_log(runner: Runner, settings: Settings) -> Section:
    """The live actors are left out, since they would open the log for writing."""
    assert settings.log is not None
    samples = runner.interleave(_read_only_trials(settings.log, None), settings.sizes.repeats)
    events = samples[ALL_VIEWS].median("events")
    return Section(f"Fold of your log of {events:,.0f} events", _stage_rows(samples))


def fold_trial(probe: str, log: Path, no_op_items: int | None, **arguments: object) -> Trial:
    return Trial.of(
        f"bench.probes.fold:{probe}", log=str(log), no_op_items=no_op_items, **arguments
    )


def _read_only_trials(log: Path, no_op_items: int | None) -> dict[str, Trial]:
    return {
        ALL_VIEWS: fold_trial("all_views", log, no_op_items),
        **{
            f"{view} alone, from decoded frames": fold_trial(
                "one_view", log, no_op_items, view=view
            )
            for view in VIEWS
        },
        FLOOR: fold_trial("decode_floor", log, no_op_items),
        CHECKED_READ: fold_trial("checked_read", log, no_op_items),
    }


def _stage_rows(samples: dict[str, Samples]) -> list[Row]:
    ours = samples[ALL_VIEWS]
    share = ours.median(RATE) / samples[FLOOR].median(RATE)
    return [
        *(median_row(label, runs.values(RATE), "events/s") for label, runs in samples.items()),
        median_row("all four views, in work items", ours.values("items_per_second"), "items/s"),
        Row("all four views, share of the floor", 100 * share, "%"),
    ]
