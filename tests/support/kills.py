"""A host that a test can kill with SIGKILL in the middle of a story, and then goes on with."""

import os
import signal
import traceback
import warnings
from contextlib import nullcontext

from support import PATIENCE
from support.hosting import Clock, drive

from graphfold.actors import Skip, System
from graphfold.projections import replay
from graphfold.projections.verify.log import verify


def _emit(run):
    for key, value in run.args.items():
        run.emit(value, key=key)


def _fail(run):
    raise ValueError(run.args or "broken")


def _skip(run):
    raise Skip(run.args or "not needed")


def _read(run):
    return {name: dict(v) if hasattr(v, "keys") else v for name, v in run.inputs.items()}


COMMON_AGENTS = {
    "give": lambda run: run.args,
    "item": lambda run: run.item,
    "read": _read,
    "failures": lambda run: {name: str(error) for name, error in run.failures.items()},
    "ask": lambda run: run.wait("q", run.args),
    "emit": _emit,
    "fail": _fail,
    "skip": _skip,
}


class KillableHost:
    """One slot by default, so that a kill cuts short only the run that it names.

    The life that is killed is a fork, so that it can use a test's own functions.
    """

    def __init__(self, path):
        self.clock = Clock()
        self.system = None
        self._path, self._trace = path, path.with_name("trace")
        self._trace.touch()
        self._traced = 0
        self._fatal_mark = None

    def open(self, max_concurrency=1, **agents):
        self._agents, self._slots = COMMON_AGENTS | agents, max_concurrency
        self.restart()

    @property
    def graph(self):
        return self.system.graph("g")

    def drive(self, *work):
        return drive(self.graph, *work)

    def states(self):
        return {row.work_id: row.state for row in self.graph.view().readiness.work}

    def mark(self, label):
        """Leave a trace that outlives a kill. An attempt leaves its work id, a step its name."""
        with self._trace.open("a", encoding="utf-8") as trace:
            trace.write(f"{label}\n")
        if label == self._fatal_mark:
            os.kill(os.getpid(), signal.SIGKILL)

    def ran(self):
        """The marks since the last call."""
        marks = self._trace.read_text(encoding="utf-8").splitlines()[self._traced :]
        self._traced += len(marks)
        return marks

    def killed(self, action, at=None):
        """Call `action(graph)` in another process, which dies at that mark, or else right after."""
        self.system.close(grace=0)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if child == 0:
            self._live_until_killed(action, at)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        self.restart()
        assert status == -signal.SIGKILL, f"the host was to be killed at {at!r}, but gave {status}"

    def add_and_die(self, *work, at=None):
        self.killed(lambda graph: graph.schedule_update(work), at)

    def restart(self):
        if self.system is not None:
            self.system.close(grace=0)
        self.system = System(
            self._path, self._agents, max_concurrency=self._slots, clock=self.clock
        )
        self.system.wrap_runs(self._marking)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        """Whatever the story was, the log must verify, and replay to the live views."""
        if self.system is not None:
            try:
                verify(self.system.log)
                for graph_id in self.system.graph_ids():
                    view = self.system.graph(graph_id).view()
                    assert replay(self.system.log, graph_id, view.position) == view
            finally:
                self.system.close(grace=0)

    def _marking(self, run, step):
        return nullcontext(self.mark(step or run.work_id))

    def _live_until_killed(self, action, at):
        try:
            self._fatal_mark, self.system = at, None
            self.restart()
            action(self.graph)
            if at is None:
                os.kill(os.getpid(), signal.SIGKILL)
            self.graph.reconcile_and_wait(PATIENCE)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
