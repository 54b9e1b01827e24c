"""The registry of measures.

A measure chooses trials, has the runner run them and turns their figures into rows. To add one,
write its probe and its function, and name the function here.
"""

from collections.abc import Callable

from ..results import Section
from ..runner import Runner
from ..settings import Settings
from . import disk, fold, memory, opening, races, scaling, workflows

Measure = Callable[[Runner, Settings], Section]

STANDARD: dict[str, Measure] = {
    "fold": fold.measure,
    "chain": races.chain,
    "fan-out": races.fan_out,
    "uneven": races.uneven,
    "scaling": scaling.measure,
    "open": opening.measure,
    "memory": memory.measure,
    "disk": disk.measure,
}
# These are slow or need something more from the user, so a plain run leaves them out.
ON_REQUEST: dict[str, Measure] = {
    "busy-host": races.busy_host,
    "workflows": workflows.measure,
}
MEASURES = STANDARD | ON_REQUEST


def default_measures(settings: Settings) -> list[str]:
    names = ["fold"] if settings.log is not None else list(STANDARD)
    return names if settings.workflows is None else [*names, "workflows"]
