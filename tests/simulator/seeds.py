"""Running seeds, and saying how to see a failure again."""

import contextlib
import signal
from typing import NamedTuple

from .violations import Violation
from .world import World

COMMAND = "PYTHONPATH=tests python -m simulator"
# Of processor time, so that a busy machine fails nothing. A seed needs about a hundredth of this.
_HANG_SECONDS = 5


class Failure(NamedTuple):
    seed: int
    # The check that failed, or the type of the error that the code under test raised.
    rule: str
    message: str

    def __str__(self):
        return (
            f"seed {self.seed} failed: {self.message}\n"
            f"  To see each step: {COMMAND} --trace {self.seed}"
        )


@contextlib.contextmanager
def watchdog():
    """An endless loop inside one step must fail its seed, and not hang the soak."""

    def interrupt(_signal, frame):
        raise Violation("step_returns", f"still busy in {frame.f_code.co_qualname}")

    earlier = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, _HANG_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)


def run_seeds(seeds, replays_every_commit=False, tally=None, **fixed):
    """The failures among them. `tally` gains what happened in those that passed."""
    failures = []
    for seed in seeds:
        try:
            with watchdog():
                world = World(seed, replays_every_commit, **fixed).run()
            if tally is not None:
                tally.update(world.tally)
        except Violation as violation:
            failures.append(Failure(seed, violation.rule, str(violation)))
        except Exception as error:
            failures.append(Failure(seed, type(error).__name__, repr(error)))
    return failures
