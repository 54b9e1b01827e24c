"""Runs as they really are, whatever the log believes. They may outlive the host."""

import contextvars
import math
from concurrent.futures import Future
from functools import partial

import msgspec

from graphfold.actors.coordinator import messages as m
from graphfold.actors.coordinator import run_requests as rq
from graphfold.actors.executors.activation import Activation, Attempt
from graphfold.actors.executors.content import CopiedContent, LoggedContent, identity_of
from graphfold.eventlog.errors import GraphError
from graphfold.eventlog.events import TERMINALS
from graphfold.projections.content.reports import UNDISPATCHED_EVENT_ID, Report, encode_report

from .agents import Agent, choose_script, some_value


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
        self.is_cancelled = self.is_adopted = self.has_ended = False
        # What it waits for: another graph, or a reply.
        self.waiter = self.reply = None
        # Its terminal, or None if it was cut short or has to wait.
        self.outcome = None
        self.activation = self.progress = self.resume = None
        self._world = world
        # Requests, each with its receipt, that no reply has shown to be durable.
        self._unacknowledged = []

    def __repr__(self):
        return f"<run {self.graph_id} {self.work_id} {self.run_id} attempt {self.attempt}>"

    @property
    def must_return(self):
        return self.is_cancelled and self.heeds_stop

    def age(self, now):
        """The seconds since its agent was called."""
        return 0.0 if self.called_at is None else now - self.called_at

    def send(self, request, on_durable=None):
        if self.has_ended:
            return
        is_terminal = isinstance(request, Report) and request.facet in TERMINALS
        if is_terminal or isinstance(request, rq.Suspended):
            request = msgspec.structs.replace(request, took=self.age(self.ended_at))
        if is_terminal or isinstance(request, rq.Suspended | rq.Interrupted):
            self.has_ended, self.outcome = True, request if is_terminal else None
        self._post(request, on_durable and (lambda _reply: on_durable()))

    def ask(self, request):
        reply = Future()

        def receipt(value):
            if not reply.done():
                del self._unacknowledged[:count]
                is_refusal = isinstance(value, GraphError)
                (reply.set_exception if is_refusal else reply.set_result)(value)

        count = len(self._unacknowledged) + 1
        self._post(request, receipt)
        return reply

    def adopt(self, ticket):
        """It cannot know which of its requests the earlier host committed."""
        self.ticket = ticket
        for request, receipt in self._unacknowledged:
            self._world.host.mailbox.append(m.Reported(ticket, request, receipt))

    def _post(self, request, receipt):
        self._unacknowledged.append((request, receipt))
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
            partial(self._step, run)
            for run in self.running
            if run.next_step_at <= world.now
            and run.waiter not in world.host.waiters
            and (run.reply is None or run.reply.done())
        ]

    def next_due(self):
        now = self._world.now
        return min(
            (run.next_step_at for run in self.running if now < run.next_step_at < math.inf),
            default=None,
        )

    def lose_host(self):
        for run in (*self.running, *self._kept.values()):
            run.ticket, run.is_adopted = None, True
        if self._world.scenario.executor != "surviving":
            self.running.clear()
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
        content = LoggedContent(task, world.log.payload)
        if world.scenario.executor == "surviving":
            content = CopiedContent.of(content)
        # Without a timeout it reads no clock. The run reports its call and its length itself.
        attempt = Attempt(msgspec.structs.replace(identity_of(task), timeout=None), content, run)
        run.activation, run.progress = Activation(attempt), attempt.steps.progress
        script = Agent(world, run, run.activation, attempt.steps, self._script(run)).play()
        run.resume = partial(contextvars.Context().run, next, script)
        run.heeds_stop = not world.chance("ignores_stop")
        if world.fault("slow_dispatch"):
            run.next_step_at = world.now + world.rng.choice((0.5, 2.0, 7.0))

    def lose(self, run):
        """Its worker dies."""
        self._end(run, partial(run.send, rq.Interrupted()))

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
        return self.scripts[key]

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
            f"error of {run}",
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
