"""Marks in a folder, by which a test and agents in other processes wait for each other."""

import os
import time
from pathlib import Path

# Only a failing test waits this long. Workers import this module, so it does without pytest.
PATIENCE = 120


def eventually(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value


def is_alive(pid):
    try:
        return _status(pid)[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def _status(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


class Board:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def mark(self, name):
        with open(self.folder / name, "a") as file:
            file.write(f"{os.getpid()}\n")

    def blip(self, name):
        """Marks that name, but fails the first time."""
        self.mark(f"tried {name}")
        if self.count(f"tried {name}") == 1:
            raise ConnectionError(name)
        self.mark(name)

    def pids(self, name):
        """The process behind each mark of that name."""
        path = self.folder / name
        return [int(line) for line in path.read_text().split()] if path.exists() else []

    def count(self, name):
        return len(self.pids(name))

    def wait(self, name, count=1, unless=None):
        """Returns the process that made that mark, or None once the event `unless` is set."""

        def is_over():
            return self.count(name) >= count or (unless is not None and unless.is_set())

        eventually(is_over, f"mark {count} of {name!r}")
        return self.pids(name)[count - 1] if self.count(name) >= count else None
