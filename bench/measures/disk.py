"""What each further no-op item adds to a closed store."""

from ..results import OURS, Row, Section, Target, judged
from ..runner import Runner
from ..settings import Settings
from .entrants import CHAIN, FAN_OUT, present

TARGET = Target("under", 2000)


def measure(runner: Runner, settings: Settings) -> Section:
    rows: list[Row] = []
    for name, shape, size, entrants in (
        ("chain", "chain", settings.sizes.chain_steps, CHAIN),
        ("fan-out", "fan_out", settings.sizes.fan_out_width, FAN_OUT),
    ):
        for entrant in present(entrants, settings):
            size_on_disk = runner.once(entrant.trial(shape, size)).median("bytes_per_step")
            row = Row(f"{name}: {entrant.label}", size_on_disk, "bytes")
            rows.append(judged(row, TARGET) if entrant.system == OURS else row)
    return Section("Disk per no-op item", rows)
