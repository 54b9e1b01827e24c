"""How fast a log becomes the four views."""

from pathlib import Path

from ..results import OURS, Row, Section, Target, median_row, ratio_row
from ..runner import Runner, Samples, Trial
from ..settings import Settings
from .entrants import GRAPHFOLD, log_left_by

VIEWS = ("schedule", "records", "routes", "readiness")
ALL_VIEWS = "graphfold, all four views"
FLOOR = "decode floor: scan and decode alone"
CHECKED_READ = "scan, hash check and decode"
LIVE = "through the live actors"
CHAIN_LOG = "all four views, on a chain's log"
PEER = "eventsourcing"


def measure(runner: Runner, settings: Settings) -> Section:
    if settings.log is not None:
        return _measure_users_log(runner, settings, settings.log)

    items = settings.sizes.fold_items
    log = log_left_by(runner.once(GRAPHFOLD.trial("fan_out", items - 1)))
    # A chain commits every step, so its frames are the smallest that a log can have.
    chain_log = log_left_by(runner.once(GRAPHFOLD.trial("chain", items)))
    trials = _read_only_trials(log, items) | {
        LIVE: fold_trial("through_live_actors", log, items),
        CHAIN_LOG: fold_trial("all_views", chain_log, items),
    }
    if PEER in settings.peers:
        written = runner.once(Trial.of("bench.probes.eventsourcing:write_log", items=items))
        trials[PEER] = Trial.of(
            "bench.probes.eventsourcing:fold", log=str(written.directory), items=items
        )
    samples = runner.interleave(trials, settings.sizes.repeats)

    lead = ratio_row(
        f"all four views over {PEER}",
        samples[ALL_VIEWS].median("events_per_second"),
        samples[PEER].median("events_per_second") if PEER in samples else None,
        Target("at least", 3),
    )
    return Section(f"Fold of a fan-out of {items:,} items with a join", [*_rows(samples), lead])


def fold_trial(probe: str, log: Path, no_op_items: int | None, **arguments: object) -> Trial:
    return Trial.of(
        f"bench.probes.fold:{probe}", log=str(log), no_op_items=no_op_items, **arguments
    )


def _measure_users_log(runner: Runner, settings: Settings, log: Path) -> Section:
    """The live actors are left out, since they would open the log for writing."""
    samples = runner.interleave(_read_only_trials(log, None), settings.sizes.repeats)
    events = samples[ALL_VIEWS].median("events")
    return Section(f"Fold of your log of {events:,.0f} events", _rows(samples))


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


def _rows(samples: dict[str, Samples]) -> list[Row]:
    systems = {ALL_VIEWS: OURS, PEER: PEER}
    ours = samples[ALL_VIEWS]
    share = ours.median("events_per_second") / samples[FLOOR].median("events_per_second")
    return [
        *(
            median_row(label, runs.values("events_per_second"), "events/s", systems.get(label))
            for label, runs in samples.items()
        ),
        median_row("all four views, in work items", ours.values("items_per_second"), "items/s"),
        Row("all four views, share of the floor", 100 * share, "%"),
    ]
