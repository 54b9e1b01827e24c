"""Whether cost follows change: each shape at a size, and at ten times that."""

from collections.abc import Callable

import msgspec

from ..results import Row, Section, Target, growth_rows, judged, median_row
from ..runner import Runner, Trial
from ..settings import Settings
from .disk import TARGET as DISK_TARGET
from .entrants import fan_out_log


class Figure(msgspec.Struct, frozen=True):
    """One of a probe's figures. `target` is for its value at the larger size."""

    key: str
    label: str
    unit: str
    is_per_item: bool = False
    target: Target | None = None


class Shape(msgspec.Struct, frozen=True):
    """`log` gives the folder of a log of some size, for a probe that starts from one."""

    title: str
    probe: str
    size: int
    figures: list[Figure]
    log: Callable[[Runner, int], str] | None = None

    def __call__(self, runner: Runner, settings: Settings) -> Section:
        smaller = max(round(self.size * settings.sizes.shape_scale), 2)
        trials = {f"{size:,}": self._trial(runner, size) for size in (smaller, 10 * smaller)}
        samples = runner.interleave(trials, settings.sizes.long_repeats)
        rows: list[Row] = []
        for figure in self.figures:
            values = {size: runs.values(figure.key) for size, runs in samples.items()}
            if figure.is_per_item:
                rows += growth_rows(figure.label, values, figure.unit, figure.target)
            else:
                small, large = (
                    median_row(f"{figure.label}, at {size}", found, figure.unit)
                    for size, found in values.items()
                )
                rows += [small, judged(large, figure.target)]
        return Section(self.title, rows)

    def _trial(self, runner: Runner, size: int) -> Trial:
        log = {} if self.log is None else {"log": self.log(runner, size)}
        return Trial.of(f"bench.probes.shapes:{self.probe}", size=size, **log)


def _written_by(probe: str) -> Callable[[Runner, int], str]:
    return lambda runner, size: str(
        runner.once(Trial.of(f"bench.probes.{probe}", size=size)).directory
    )


def _cpu_per(what: str, key: str = "cpu") -> Figure:
    return Figure(key, f"CPU per {what}", "µs", is_per_item=True)


SHAPES = {
    "supervisor": Shape(
        "A supervisor that adds two items a turn", "supervisor", 300, [_cpu_per("item")]
    ),
    "view-again": Shape(
        "view() again, after one more item",
        "view_again",
        1_000,
        [
            _cpu_per("item"),
            Figure("first_ms", "CPU of the first view", "ms"),
            Figure("again_ms", "CPU of a later view", "ms"),
        ],
    ),
    "each-after-join": Shape(
        "Work for each emit, after a join of as many items",
        "each_after_join",
        200,
        [_cpu_per("item"), Figure("bytes", "disk per item", "bytes", is_per_item=True)],
    ),
    "replacements": Shape(
        "A chain of replacements",
        "replacements",
        150,
        [_cpu_per("replacement"), _cpu_per("item to load it", "load_cpu")],
    ),
    "large-output": Shape(
        "Dependents of one output, which has 1 KB for each of them",
        "large_output",
        200,
        [_cpu_per("dependent")],
    ),
    "shared-content": Shape(
        "Items that share 100 KB of instruction and args",
        "shared_content",
        500,
        [_cpu_per("item"), Figure("bytes", "disk per item", "bytes", True, DISK_TARGET)],
    ),
    "long-chat": Shape(
        "One more turn of a long chat, among 130 other graphs",
        "long_chat",
        1_000,
        [_cpu_per("turn")],
        _written_by("shapes:write_chat"),
    ),
    "recover": Shape(
        "recover() with graphs that wait for people, then a new graph",
        "recover_waiting",
        2_000,
        [_cpu_per("waiting graph"), Figure("ms", "until the new graph has run", "ms")],
        _written_by("logs:write_waiting"),
    ),
    "cold-load": Shape(
        "Loading a finished fan-out beside a running graph",
        "cold_load",
        10_000,
        [
            _cpu_per("item"),
            Figure("stall", "the other graph's stall", "ms", target=Target("at most", 100)),
            Figure("view_stall", "its stall during the first view", "ms"),
        ],
        lambda runner, size: str(fan_out_log(runner, size)),
    ),
    "cascade": Shape(
        "Stopping a tree of work from its root, beside a running graph",
        "cascade",
        10_000,
        [
            _cpu_per("item"),
            Figure("over_adding", "CPU over that of adding it", "x", target=Target("at most", 1)),
            Figure("stall", "the other graph's stall", "ms"),
            Figure("adding_stall", "its stall while the tree was added", "ms"),
        ],
    ),
}
