"""Times a follower's calls against its leader's, and then kills that leader.

Run as a module, this is the leader: it times one call for each name on its standard input.
"""

import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO, cast

from graphfold.actors import Graph, System, Work

from ..checks import expect
from ..engines.graphfold import AGENT, NO_OP
from ..runner import PROJECT_ROOT

# The work waits for approval, so that a write is one commit and nothing runs beside the calls.
_CALLS: dict[str, Callable[[Graph], object]] = {
    "write": lambda graph: graph.schedule_update([Work(uuid.uuid4().hex, AGENT, approval=True)]),
    "work": lambda graph: graph.work("first"),
    "summary": Graph.summary,
}


def follow(directory: Path, calls: int) -> dict[str, float]:
    """The median milliseconds of each call in each process, and those of the takeover."""
    log = directory / "log"
    times: dict[str, list[float]] = {}
    with subprocess.Popen(
        [sys.executable, "-u", "-m", __name__, log],
        cwd=PROJECT_ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as leader:
        orders, answers = cast("IO[str]", leader.stdin), cast("IO[str]", leader.stdout)
        expect("the leader's first line", answers.readline(), "leading\n")
        with System(log, NO_OP, shared=True) as system:
            graph = system.graph("g")
            # In turns, so that each read follows a write, and both meet the same disk.
            for _ in range(calls):
                for name in _CALLS:
                    print(name, file=orders, flush=True)
                    times.setdefault(f"leader {name}", []).append(float(answers.readline()))
                for name in _CALLS:
                    times.setdefault(f"follower {name}", []).append(_time(name, graph))
            expect("it leads before the kill", system.is_leader, False)

            started = time.perf_counter()
            leader.kill()
            _CALLS["write"](graph)
            takeover = 1000 * (time.perf_counter() - started)

            expect("it leads after the kill", system.is_leader, True)
            expect("items", graph.summary().counts["pending"], 2 * calls + 2)
    return {name: statistics.median(each) for name, each in times.items()} | {"takeover": takeover}


def _time(name: str, graph: Graph) -> float:
    started = time.perf_counter()
    _CALLS[name](graph)
    return 1000 * (time.perf_counter() - started)


def _lead(log: str) -> None:
    with System(log, NO_OP, shared=True) as system:
        graph = system.graph("g")
        graph.schedule_update([Work("first", AGENT, approval=True)])
        print("leading")
        for line in sys.stdin:
            print(_time(line.strip(), graph))


if __name__ == "__main__":
    _lead(sys.argv[1])
