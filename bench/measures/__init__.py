"""The registry of measures.

A measure chooses trials, has the runner run them and turns their figures into rows. To add one,
write its probe and its function, and name the function here.
"""

from collections.abc import Callable, Iterable

from ..results import Section
from ..runner import Runner
from ..settings import Settings
from . import (
    against,
    conversations,
    cores,
    disk,
    fleet,
    fold,
    memory,
    opening,
    races,
    replica,
    scaling,
    service,
    shared,
    workflows,
)
from .shapes import SHAPES

Measure = Callable[[Runner, Settings], Section]

BESIDE_PEERS: dict[str, Measure] = {
    "runs": service.runs,
    "fold": fold.measure,
    "chain": races.chain,
    "fan-out": races.fan_out,
    "steps": races.steps,
    "uneven": races.uneven,
    "disk": disk.measure,
}
STANDARD: dict[str, Measure] = {
    **BESIDE_PEERS,
    "long-run": scaling.long_run,
    "many-runs": service.many_runs,
    "streaming": service.streaming,
    **SHAPES,
    "shared": shared.measure,
}
SLOW: dict[str, Measure] = {
    "post": service.post,
    "stalls": service.stalls,
    "conversations": conversations.measure,
    "fleet": fleet.measure,
    "cores": cores.measure,
    "fold-stages": fold.stages,
    "scaling": scaling.measure,
    "open": opening.measure,
    "busy-host": races.busy_host,
    "million": scaling.million,
    "replica": replica.measure,
}
# These time nothing, so they can share the machine with other work.
HEAP: dict[str, Measure] = {"memory": memory.measure, "million-heap": memory.million}
# Each of these needs the option of the same name.
WITH_OPTION: dict[str, Measure] = {
    "log": fold.users_log,
    "workflows": workflows.measure,
    "against": against.measure,
}
MEASURES = STANDARD | SLOW | HEAP | WITH_OPTION
GROUPS: dict[str, Iterable[str]] = {
    "standard": STANDARD,
    "peers": BESIDE_PEERS,
    "shapes": SHAPES,
    "slow": SLOW,
    "heap": HEAP,
}


def choose(names: Iterable[str], settings: Settings) -> list[str]:
    """The measures that these names and the options ask for, or else the standard ones."""
    chosen = [measure for name in names for measure in GROUPS.get(name, [name])]
    chosen += [name for name in WITH_OPTION if getattr(settings, name) is not None]
    return list(dict.fromkeys(chosen or STANDARD))
