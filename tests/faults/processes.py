"""Running a function in a real process of its own, and talking to it in lines of JSON."""

import contextlib
import inspect
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent.parent
# Only a failing test waits this long.
PATIENCE = 60


def say(*message):
    """From a child. One short write, so it is whole even if the process is killed right after."""
    os.write(1, json.dumps(message).encode() + b"\n")


def await_parent():
    """From a child. Returns at the parent's `proceed`, or once the parent has let go of it."""
    sys.stdin.readline()


class Child:
    """Calls `function(*args)`, which must be at the top of its module. Paths arrive as strings."""

    def __init__(self, function, *args):
        source = Path(inspect.getfile(function))
        call = (
            f"import json, sys, {source.stem}; "
            f"{source.stem}.{function.__name__}(*json.loads(sys.argv[1]))"
        )
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", call, json.dumps(args, default=str)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,
            env={**os.environ, "PYTHONPATH": os.pathsep.join([str(source.parent), str(TESTS)])},
        )

    def __iter__(self):
        return map(json.loads, self.process.stdout)

    def hear(self):
        line = self.process.stdout.readline()
        assert line, f"the child ended with status {self.process.wait()}"
        return json.loads(line)

    def proceed(self):
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def finish(self):
        """All that it still says. It must end well."""
        self.process.stdin.close()
        said = list(self)
        assert self.process.wait(PATIENCE) == 0
        return said

    def __enter__(self):
        return self

    def __exit__(self, kind, *exc_info):
        if kind is not None:  # A failed test must not leave behind what the child forked.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.kill()
        self.process.stdin.close()
        self.process.stdout.close()


def run_child(function, *args):
    """Its assertions are the test's: a failing one shows under the captured stderr."""
    with Child(function, *args) as child:
        return child.finish()
