"""A host that keeps its programs' traces in a file, and kills itself after so many new effects."""

import asyncio
import itertools
import json
import os
import signal
import sys
from pathlib import Path

from .hosting import Program, run_programs
from .oracle import Record


def restored(seeds, path):
    """The programs, as the hosts that were killed left them."""
    programs = {seed: Program(seed) for seed in seeds}
    for line in path.read_text().splitlines() if path.exists() else ():
        seed, *fields = json.loads(line)
        programs[seed].trace.append(record := Record(*fields))
        programs[seed].calls[record.name] += record.kind == "began"
    for program in programs.values():
        program.kill_chance = 0
        if attempt := max((record.attempt for record in program.trace), default=0):
            program.trace.append(Record(attempt, "killed"))
    return list(programs.values())


def main(log_path, path, first, last, effects):
    programs = restored(range(int(first), int(last)), Path(path))
    file, count = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), itertools.count(1)

    def keep(program, record):
        os.write(file, f"{json.dumps([program.seed, *record])}\n".encode())
        if record.kind == "began" and next(count) == int(effects):
            os.kill(os.getpid(), signal.SIGKILL)

    for program in programs:
        if program.trace:
            keep(program, program.trace[-1])
        program.on_record = keep
    sys.exit(f"it was not killed: {asyncio.run(run_programs(log_path, programs, edits=False))}")


if __name__ == "__main__":
    main(*sys.argv[1:])
