"""Which engines run each shape of work, and the trials that run them."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from ..probes.run import STORE_FOLDER
from ..results import OURS
from ..runner import Runner, Samples, Trial
from ..settings import Settings

# The arguments that make a small workload of each shape.
_WARM_UP_SIZES = {
    "chain": [3],
    "chains": [2, 1],
    "fan_out": [3],
    "fan_outs": [1, 3],
    "uneven_chains": [2, 1],
}


class Entrant(msgspec.Struct, frozen=True):
    system: str
    engine: str
    variant: str = ""

    @property
    def label(self) -> str:
        return f"{self.system}, {self.variant}" if self.variant else self.system

    def trial(
        self,
        shape: str,
        *size: object,
        warm_up_size: list[object] | None = None,
        probe: str = "run_workload",
    ) -> Trial:
        return Trial.of(
            f"bench.probes.run:{probe}",
            engine=f"bench.engines.{self.engine}",
            shape=shape,
            size=size,
            warm_up_size=warm_up_size or _WARM_UP_SIZES[shape],
        )


GRAPHFOLD = Entrant(OURS, "graphfold:run")
GRAPHFOLD_STEPS = Entrant(OURS, "graphfold:steps")
STEPS = (GRAPHFOLD_STEPS, Entrant("DBOS", "dbos:chains"))
RUNS = (Entrant(OURS, "graphfold:runs"), Entrant("DBOS", "dbos:chains"))
CHAIN = (
    GRAPHFOLD,
    Entrant("LangGraph", "langgraph:self_loop", "self-loop"),
    Entrant("LangGraph", "langgraph:chain_of_nodes", "a node a step"),
    Entrant("DBOS", "dbos:chains"),
)
FAN_OUT = (
    GRAPHFOLD,
    Entrant("LangGraph", "langgraph:fan_out"),
    Entrant("DBOS", "dbos:fan_out"),
)
UNEVEN = (
    GRAPHFOLD,
    Entrant("LangGraph", "langgraph:chains_as_subgraphs"),
    Entrant("DBOS", "dbos:chains"),
)


def present(entrants: Iterable[Entrant], settings: Settings) -> list[Entrant]:
    return [entrant for entrant in entrants if entrant.system in settings.peers | {OURS}]


def log_left_by(samples: Samples) -> Path:
    """The log that graphfold wrote in the last run of a workload trial."""
    return samples.directory / STORE_FOLDER


def fan_out_log(runner: Runner, items: int) -> Path:
    """The log of a finished fan-out. Its join is one of the items."""
    return log_left_by(runner.once(GRAPHFOLD.trial("fan_out", items - 1)))
