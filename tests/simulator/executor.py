"""Runs as they really are, whatever the log believes. They may outlive the host."""

import contextvars
import math
from functools import partial

import msgspec

from graphfold.actors.protocol import messages as m
from graphfold.actors.protocol import run_messages as rq
from graphfold.actors.run.activation import Activation
from graphfold.actors.run.attempt import Attempt
from graphfold.actors.run.content import ContentSource, identity_of
from graphfold.actors.run.patience import Clock
from graphfold.eventlog.events import TERMINALS
from graphfold.projections.content.reports import UNDISPATCHED_EVENT_ID, Report, encode_report

from .agents import Agent, choose_script, edited, some_value

# A timer rings late, so that one which polls does not use up a seed's steps.
_LEAST_DELAY = 0.5


class Run:
    """One execution of an agent, and its channel to whichever host there is."""

    def __init__(self, world, task):
        claimed = task.claim.event
        self.graph_id, self.work_id = task.graph_id, claimed.work_id
        self.run_id, self.attempt = claimed.run_id, task.attempt
        self.session_id, self.spec = claimed.session_id, task.spec
        # How it reports to the present host, if that knows of it.
        self.ticket = task.ticket
        self.called_at = self.ended_at = None
        self.next_step_at = 0.0
        self.heeds_stop = True
        self.is_cancelled = self.is_adopted = self.is_lost = self.has_ended = False
        # What it waits for: another graph, or a reply.
        self.waiter = self.reply = None
        # Its terminal, or None if it was cut short or has to wait.
        self.outcome = None
        self.activation = self.progress = self.resume = self.unwind = None
        self.script = ()
        # Name → part, for the steps and waits that its agent has reached.
        self.asked = {}
        # Its attempt's timers, as times and callbacks.
        self.timers = []
        self._world = world
        # Requests, each with its receipt, and how many of them a reply has shown to be durable.
        self._requests = []
        self._acknowledged = 0

    def __repr__(self):
        return f"<run {self.graph_id} {self.work_id} {self.run_id} attempt {self.attempt}>"

    @property
    def must_return(self):
        return self.is_cancelled and self.heeds_stop

    @property
    def is_blocked(self):
        """Timers ring only then. A real attempt would see that its agent's thread is at work."""
        return self.reply is not None and not self.reply.done()

    def call_later(self, seconds, callback):
        self.timers.append((self._world.now + (seconds and max(seconds, _LEAST_DELAY)), callback))

    def ring(self):
        timers, self.timers, now = self.timers, [], self._world.now
        for due, callback in timers:
            callback() if due <= now else self.timers.append((due, callback))

    def next_due(self):
        if self.is_blocked:
            return min((due for due, _ in self.timers), default=math.inf)
        return self.next_step_at

    def age(self, now):
        """The seconds since its agent was called."""
        return 0.0 if self.called_at is None else now - self.called_at

    def send(self, request, on_durable=None):
        if self.has_ended:
            return
        is_terminal = isinstance(request, Report) and request.facet in TERMINALS
        if is_terminal or isinstance(request, rq.Unwound):
            request = msgspec.structs.replace(request, took=self.age(self.ended_at))
        if is_terminal or isinstance(request, rq.End):
            self.has_ended, self.outcome = True, request if is_terminal else None
        self._post(request, on_durable and (lambda _reply: on_durable()))

    def ask(self, request, hear):
        unheard = [hear]

        def receipt(value):
            if unheard:
                self._acknowledged = max(self._acknowledged, count)
                unheard.pop()(value)

        count = len(self._requests) + 1
        self._post(request, receipt)

    def adopt(self, ticket):
        """It cannot know which of its requests the earlier host committed."""
        self.ticket = ticket
        for request, receipt in self._requests[self._acknowledged :]:
            self._world.host.mailbox.append(m.Reported(ticket, request, receipt))

    def _post(self, request, receipt):
        self._requests.append((request, receipt))
        if self.ticket is not None:
            self._world.host.mailbox.append(m.Reported(self.ticket, request, receipt))


class Executor:
    def __init__(self, world):
        self.running = []
        # By graph and work id. A test may fill it in beforehand.
        self.scripts = {}
        self._world = world
        # Runs whose outcome the log has not acknowledged.
        self._kept = {}

    def possible_steps(self):
        world = self._world
        return [
            run.ring if run.is_blocked else partial(self._step, run)
            for run in self.running
            if run.next_due() <= world.now and run.waiter not in world.host.waiters
        ]

    def next_due(self):
        dues = [run.next_due() for run in self.running]
        return min((due for due in dues if self._world.now < due < math.inf), default=None)

    def lose_host(self):
        for run in (*self.running, *self._kept.values()):
            run.ticket, run.is_adopted = None, True
        if self._world.scenario.executor != "surviving":
            self.discard_runs()

    def discard_runs(self):
        """Left to the garbage collector, a step would unwind in the context of some other run."""
        while self.running:
            self.running.pop().unwind()
        self._kept.clear()

    def launch(self, task):
        world = self._world
        run = Run(world, task)
        world.oracle.on_run(run, task)
        if world.fault("launch_fails"):
            run.send(encode_report(UNDISPATCHED_EVENT_ID, "failed", f"{run} did not start"))
            return
        self.running.append(run)
        self._kept[run.run_id, run.attempt] = run
        content = ContentSource(task, world.log.payload, task.journal)
        if world.scenario.executor == "surviving":
            content = content.copy()
        # The run reports its call and its length itself, as it may change hosts.
        identity = msgspec.structs.replace(identity_of(task), timeout=None)
        clock = Clock(world.now, lambda: world.now, run.call_later)
        attempt = Attempt(identity, content, run, clock=clock)
        attempt.enter(run)
        run.activation, run.progress = Activation(attempt), attempt.progress
        run.script = self._script(run)
        context, play = contextvars.Context(), Agent(world, run, attempt.steps).play()
        run.resume, run.unwind = partial(context.run, next, play), partial(context.run, play.close)
        run.heeds_stop = not world.chance("ignores_stop")
        if world.fault("slow_dispatch"):
            run.next_step_at = world.now + world.rng.choice((0.5, 2.0, 7.0))

    def lose(self, run):
        """Its worker dies."""
        run.is_lost = True
        self._end(run, partial(run.send, rq.Interrupted()))
        run.unwind()

    def stop_session(self, session_id):
        for run in self.running:
            if run.session_id == session_id:
                run.is_cancelled = True
                run.progress.stop()
                if run.heeds_stop:
                    run.next_step_at = self._world.now

    def inspect(self, task):
        world, host = self._world, self._world.host
        run = self._kept.get((task.claim.event.run_id, task.attempt))
        if world.scenario.executor != "local" and world.fault("cannot_tell"):
            answer = "cannot_tell"
        elif run is None:
            answer = "unknown"
        else:
            answer = "finished" if run.has_ended else "running"
            adopt = partial(run.adopt, task.ticket)
            host.jobs.append(adopt) if run.has_ended else adopt()
        world.note(f"inspect_{answer}", run)
        host.jobs.append(partial(host.mailbox.append, m.Inspected(task.ticket, answer)))

    def _script(self, run):
        key, graph = (run.graph_id, run.work_id), self._world.oracle.graphs[run.graph_id]
        if key not in self.scripts:
            self.scripts[key] = choose_script(self._world, graph, graph.work[run.work_id])
        script = self.scripts[key]
        if script and self._world.fault("code_edited"):
            script = edited(self._world, script)
            self._world.oracle.history.on_edit(*key)
            if self._world.rng.random() < 0.4:  # Else it is rolled back after this attempt.
                self.scripts[key] = script
        return script

    def _call_agent(self, run):
        world, timeout = self._world, run.spec.timeout
        run.called_at = world.now
        if timeout is not None and run.ticket is not None:
            world.host.mailbox.append(m.Reported(run.ticket, rq.AgentCalled()))
        if world.chance("is_slow") and not run.must_return:
            # Only a timeout can free a graph of a run that never ends.
            longest = 60.0 if timeout is None or world.is_calm else math.inf
            run.next_step_at = world.now + world.rng.choice((0.3, 1.5, 4.0, longest))
        # Only for a later graph, or the agents themselves would deadlock.
        later = [name for name in world.scenario.graph_ids if name > run.graph_id]
        if later and not (run.is_adopted or run.is_cancelled) and world.fault("waits_for_graph"):
            world.oracle.on_slot_lent(run.spec.agent)
            run.waiter = world.host.wait(later[0], lender=run.spec.agent)

    def _step(self, run):
        if run.called_at is None:
            self._call_agent(run)
        elif self._world.fault("worker_lost"):
            self.lose(run)
        else:
            try:
                run.reply = run.resume()
            except StopIteration as returned:
                self._end(run, self._choose_end(run, returned.value))

    def _choose_end(self, run, error):
        world, rng, activation = self._world, self._world.rng, run.activation
        if run.is_cancelled and (run.ticket is None or rng.random() < 0.7):
            return activation.interrupted
        if error is not None:
            return partial(activation.fail, error.with_traceback(None))
        if not world.fault("fails"):
            return partial(activation.complete, some_value(rng, run.work_id))
        return partial(
            activation.fail,
            rng.choice((str, ValueError))(f"error of {run}"),
            fatal=rng.random() < 0.15,
            retry_after=rng.choice((None, None, None, 0.0, 3.0)),
        )

    def _end(self, run, report):
        self.running.remove(run)
        # A real clock moves on between a stop and the return that it causes.
        run.ended_at = self._world.now + 1e-9
        report(on_durable=partial(self._on_durable, run))
        self._world.note("run_ended", run, run.outcome and run.outcome.facet)

    def _on_durable(self, run):
        self._world.oracle.on_acknowledged(run)
        self._kept.pop((run.run_id, run.attempt), None)
