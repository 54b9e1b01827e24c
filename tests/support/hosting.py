"""Host processes, and ways to read what a graph logged."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support import PATIENCE

REPOSITORY = Path(__file__).parents[2]


class Host:
    """A Python process whose stdout a test reads line by line."""

    def __init__(self, arguments, cwd, env=None):
        self._stderr = tempfile.TemporaryFile("a+", dir=cwd)  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-u", *map(str, arguments)],
            cwd=cwd,
            env={**os.environ, **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            text=True,
            # A background job ignores SIGINT, and so would its children.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    @property
    def stderr(self):
        self._stderr.seek(0)
        return self._stderr.read()

    def line(self):
        line = self.process.stdout.readline()
        assert line, f"the host ended early:\n{self.stderr}"
        return line.rstrip("\n")

    def wait(self):
        return self.process.wait(PATIENCE)

    def output(self):
        """The rest of stdout, from a host that must succeed."""
        text = self.process.stdout.read()
        assert self.wait() == 0, self.stderr
        return text

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)
        return self.wait()

    def kill(self):
        self.process.kill()
        self.wait()


class Clock:
    """The real time, plus what a test has skipped."""

    def __init__(self, skipped=0.0):
        self.skipped = skipped

    def __call__(self):
        return time.time() + self.skipped


def events_of(graph, kind=None, work_id=None):
    """What the graph has committed so far."""
    last, events = graph.view().position, []
    with graph.subscribe() as subscription:
        while last and (not events or events[-1].position < last):
            events.append(subscription.get(PATIENCE))
    return [e for e in events if kind in (None, e.kind) and work_id in (None, e.work_id)]


def drive(graph, *work):
    if work:
        graph.schedule_update(add_work=work)
    return graph.reconcile_and_wait(PATIENCE)


def reasons(result):
    return {work_id: deferred.reason for work_id, deferred in result.deferred.items()}


def until_cancelled(run):
    """An agent that notes that it has started, and returns once it is told to stop."""
    run.note(f"started {run.attempt}")
    run.cancelled.wait(PATIENCE)
    return "cut short"
