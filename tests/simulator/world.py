"""One seed's run: steps in a random order under faults, then calm until all has settled."""

import contextlib
import itertools
import random
from collections import Counter
from dataclasses import replace

from graphfold.eventlog.events import tag_of

from . import settled
from .executor import Executor
from .host import Host
from .memory_log import MemoryLog
from .oracle import Oracle
from .people import People
from .scenario import choose_scenario
from .store import Crash
from .violations import Violation

_MAX_CALM_STEPS = 20_000
# Confirm work whose child has failed raises again after each confirmation.
_HOPELESS_FAILURES = 4


class World:
    """`fixed` overrides parts of the scenario. Replaying every commit changes only the speed."""

    def __init__(self, seed, replays_every_commit=False, trace=None, **fixed):
        self.rng = random.Random(seed)
        self.scenario = replace(choose_scenario(self.rng), **fixed)
        self.trace = trace
        self.now = 0.0
        self.is_calm = self.clock_has_stepped = False
        self.lives = 0
        # Every commit that has events of this graph fails.
        self.graph_without_room = None
        # How often each kind of thing happened.
        self.tally = Counter()
        self.log = MemoryLog()
        self.oracle = Oracle(self)
        self.executor = Executor(self)
        self.people = People(self)
        self.host = Host(self)
        self._replays_every_commit = replays_every_commit
        self._clock_offset = 1000.0
        self._serials = itertools.count(1)

    def run(self):
        if self.trace is not None:
            self.trace.note(str(self.scenario))
        for graph in self.oracle.graphs.values():
            self.people.add(graph)
        try:
            for _ in range(self.scenario.steps):
                with self._restarting():
                    self._step_under_faults()
            self._check_replay()
            self.settle()
        finally:
            self.executor.discard_runs()
        return self

    def settle(self):
        """First with no help beyond `recover`, then with every decision that people owe."""
        self.note("calm")
        self.is_calm, self.graph_without_room = True, None
        if not self.host.has_recovered:
            self.host.recover()
        self.run_until_rest()
        before = None
        while before != (self.log.position, self.lives):
            before = self.log.position, self.lives
            self._help()
            self.run_until_rest()
        settled.check_at_rest(self, was_helped=True)
        self._check_replay()

    def clock(self):
        return self.now + self._clock_offset

    def new_id(self):
        return f"id{next(self._serials)}"

    def chance(self, name):
        return self.rng.random() < self.scenario.chances[name]

    def fault(self, name):
        if self.is_calm or not self.chance(name):
            return False
        self.note(name)
        return True

    def some_of(self, mailbox):
        """How many waiting messages an actor takes before others get a turn."""
        if len(mailbox) < 2 or self.rng.random() < 0.6:
            return len(mailbox)
        return self.rng.randint(1, len(mailbox))

    def note(self, kind, *details):
        self.tally[kind] += 1
        if self.trace is not None:
            self.trace.note(kind, *details)

    def note_event(self, graph_id, position, event):
        self.tally[tag_of(event)] += 1
        if self.trace is not None:
            self.trace.committed(graph_id, position, event)

    def after_commit(self, frames):
        if self._replays_every_commit:
            for graph_id in dict.fromkeys(frame.graph_id for frame in frames):
                settled.check_replay(self, graph_id)

    def on_result(self, graph_id, result):
        self.note(f"status_{result.status}", graph_id)
        settled.check_result(self, self.oracle.graphs[graph_id], result)

    def _step_under_faults(self):
        scenario, draw = self.scenario, self.rng.random()
        if draw < scenario.action_rate:
            self.people.act()
        elif draw > 1 - scenario.fault_rate and scenario.faults:
            self._inject(self.rng.choice(scenario.faults))
        elif self.chance("time_passes"):
            self.advance(self.now + self.rng.choice((0.1, 0.5, 1.0, 2.5)))
        elif not self._step() and (self.rng.random() < 0.3 or not self._skip_ahead()):
            self.people.act()

    def _inject(self, fault):
        if fault == "crash":
            raise Crash("between steps")
        if fault == "evict":
            self.host.store.evict()
        elif fault == "no_room":
            is_lifted = self.graph_without_room is not None
            self.graph_without_room = None if is_lifted else self.scenario.graph_ids[-1]
            self.note("no_room", self.graph_without_room)
        elif fault == "step_clock":
            self.clock_has_stepped = True
            self._clock_offset += self.rng.choice((-100.0, -1.0, 1.0, 100.0))
            self.note("clock_step", self.clock())
        elif not self.host.is_closing:
            self.host.close(grace=self.rng.choice((0.0, 1.0, 5.0)))

    def _step(self):
        host = self.host
        if host.is_closed:
            host.store.drain()
            while host.ordered:
                host.ordered.popleft()()
            self.restart()
            return True
        steps = host.possible_steps()
        if self.executor.running:
            steps += self.executor.possible_steps()
        if steps:
            steps[int(self.rng.random() * len(steps))]()
        return bool(steps)

    def _skip_ahead(self):
        dues = [due for due in (self.host.next_due(), self.executor.next_due()) if due is not None]
        if self.host.has_recovered and dues:
            settled.check_no_delay(self)
        elif self.host.has_recovered:
            settled.check_at_rest(self, was_helped=False)
        if dues:
            self.advance(min(dues))
        return bool(dues)

    def advance(self, now):
        self.now = now
        if self.trace is not None:
            self.trace.now = now

    @contextlib.contextmanager
    def _restarting(self):
        try:
            yield
        except Crash as crash:
            self.note(f"crash {crash}")
            self.restart()

    def restart(self):
        self.note("restart")
        self.lives += 1
        self.executor.lose_host()
        self.oracle.on_restart()
        self.advance(self.now + self.rng.choice((0.0, 0.2, 5.0)))
        self.host = Host(self)
        if not self.fault("forgets_recover"):
            self.host.recover()

    def run_until_rest(self):
        self.run_until(lambda: False)

    def run_until(self, is_enough):
        for _ in range(_MAX_CALM_STEPS):
            with self._restarting():
                if is_enough() or not (self._step() or self._skip_ahead()):
                    return
        raise Violation("settles", f"still busy {_MAX_CALM_STEPS} steps after the last fault")

    def _help(self):
        for graph in self.oracle.graphs.values():
            if graph.paused:
                self.people.wake(graph)
            for work in graph.work.values():
                state = graph.state(work)
                if state == "needs_confirm" and work.intent.failures >= _HOPELESS_FAILURES:
                    self.people.decide_on(graph, "resolve", work)
                elif state in ("needs_approval", "needs_confirm", "path_changed"):
                    kind = "approve" if state == "needs_approval" else "confirm"
                    self.people.decide_on(graph, kind, work)
                elif state == "asking":
                    asked = [name for name in work.open("answer") if name in work.intent.awaited]
                    self.people.answer(graph, work, asked[0])
            if graph.over_budget_since:
                self.people.set_budget(graph, None)
            self.people.wait(graph)

    def _check_replay(self):
        for graph_id in self.host.store.loaded:
            settled.check_replay(self, graph_id)
