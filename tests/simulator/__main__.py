"""Run many seeds of the simulator on all cores, or print every step of one."""

import argparse
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from .seeds import COMMAND, run_seeds, watchdog
from .trace import Trace
from .world import World

_CHUNK = 100
_SHOWN_PER_RULE = 3


def main():
    parser = argparse.ArgumentParser(prog=COMMAND, description=__doc__)
    parser.add_argument("--seeds", type=int, default=100_000, help="how many (default: 100000)")
    parser.add_argument("--first", type=int, default=0, help="the first seed (default: 0)")
    parser.add_argument("--jobs", type=int, help="processes (default: one per core)")
    parser.add_argument(
        "--every-commit",
        action="store_true",
        help="compare replay with live after every commit, not twice a seed",
    )
    parser.add_argument("--trace", type=int, metavar="SEED", help="print every step of one seed")
    options = parser.parse_args()
    if options.seeds < 1 or (options.jobs is not None and options.jobs < 1):
        parser.error("--seeds and --jobs must be at least 1")
    if options.trace is not None:
        with watchdog():
            World(options.trace, replays_every_commit=True, trace=Trace(print)).run()
        print(f"seed {options.trace} passed")
        return 0
    seeds = range(options.first, options.first + options.seeds)
    return soak(seeds, options.jobs, options.every_commit)


def soak(seeds, jobs, replays_every_commit):
    chunks = [seeds[start : start + _CHUNK] for start in range(0, len(seeds), _CHUNK)]
    run_chunk = partial(run_seeds, replays_every_commit=replays_every_commit)
    started, done, broken = time.monotonic(), 0, Counter()
    with ProcessPoolExecutor(jobs) as pool:
        for chunk, failures in zip(chunks, pool.map(run_chunk, chunks), strict=True):
            for failure in failures:
                broken[failure.rule] += 1
                if broken[failure.rule] <= _SHOWN_PER_RULE:
                    print(failure, flush=True)
            done += len(chunk)
            if done % 1_000 == 0 or done == len(seeds):
                elapsed = time.monotonic() - started
                print(f"{done:,} seeds, {broken.total():,} failed, {elapsed:.0f} s", flush=True)
    for rule, count in broken.most_common():
        print(f"  {rule}: {count:,}")
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
