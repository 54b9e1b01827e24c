"""Runs as they really are, whatever the log believes. They may outlive the host."""

import math
from functools import partial

import msgspec

from graphfold.actors.coordinator import messages as m
from graphfold.actors.coordinator import run_requests as rq
from graphfold.projections.content.reports import (
    TERMINAL_EVENT_ID,
    UNDISPATCHED_EVENT_ID,
    encode_report,
)


class Run:
    """One execution of an agent."""

    def __init__(self, task):
        claimed = task.claim.event
        self.graph_id, self.work_id = task.graph_id, claimed.work_id
        self.run_id, self.attempt = claimed.run_id, task.attempt
        self.session_id, self.agent = claimed.session_id, task.spec.agent
        # How it reports to the present host, if that knows of it.
        self.ticket = task.ticket
        self.timeout = task.timeout
        self.called_at = self.ended_at = None
        self.is_adopted = False
        self.to_emit = []
        self.emitted = []
        self.next_step_at = 0.0
        self.heeds_stop = True
        self.is_cancelled = self.has_ended = False
        self.waiter = None
        # None if it was cut short.
        self.outcome = None

    def age(self, now):
        """The seconds since its agent was called."""
        return 0.0 if self.called_at is None else now - self.called_at

    def __repr__(self):
        return f"<run {self.graph_id} {self.work_id} {self.run_id} attempt {self.attempt}>"


class Executor:
    def __init__(self, world):
        self.running = []
        self._world = world
        # Runs whose outcome the log has not acknowledged.
        self._kept = {}

    def possible_steps(self):
        world = self._world
        return [
            partial(self._step, run)
            for run in self.running
            if run.next_step_at <= world.now and run.waiter not in world.host.waiters
        ]

    def next_due(self):
        now = self._world.now
        return min(
            (run.next_step_at for run in self.running if now < run.next_step_at < math.inf),
            default=None,
        )

    def lose_host(self):
        if self._world.scenario.executor != "surviving":
            self.running.clear()
            self._kept.clear()
        for run in self._kept.values():
            run.ticket, run.is_adopted = None, True

    def launch(self, task):
        world, run = self._world, Run(task)
        world.oracle.on_run(run, task)
        if world.fault("launch_fails"):
            run.outcome = encode_report(UNDISPATCHED_EVENT_ID, "failed", f"{run} did not start")
            run.has_ended = True
            world.host.mailbox.append(m.Reported(task.ticket, run.outcome))
            return
        self.running.append(run)
        self._kept[run.run_id, run.attempt] = run
        run.to_emit = self._choose_emits(run)
        run.heeds_stop = not world.chance("ignores_stop")
        if world.fault("slow_dispatch"):
            run.next_step_at = world.now + world.rng.choice((0.5, 2.0, 7.0))

    def _call_agent(self, run):
        world = self._world
        run.called_at = world.now
        if run.timeout is not None and run.ticket is not None:
            world.host.mailbox.append(m.Reported(run.ticket, rq.AgentCalled()))
        if world.chance("is_slow") and not (run.is_cancelled and run.heeds_stop):
            # Only a timeout can free a graph of a run that never ends.
            longest = 60.0 if run.timeout is None else math.inf
            run.next_step_at = world.now + world.rng.choice((0.3, 1.5, 4.0, longest))
        # Only for a later graph, or the agents themselves would deadlock.
        later = [name for name in world.scenario.graph_ids if name > run.graph_id]
        if later and not (run.is_adopted or run.is_cancelled) and world.fault("waits_for_graph"):
            world.oracle.on_slot_lent(run.agent)
            run.waiter = world.host.wait(later[0], lender=run.agent)

    def stop_session(self, session_id):
        for run in self.running:
            if run.session_id == session_id:
                run.is_cancelled = True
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
            answer, run.ticket = "finished" if run.has_ended else "running", task.ticket
            # It cannot know which of them the earlier host committed.
            host.mailbox.extend(m.Reported(task.ticket, report) for report in run.emitted)
            if run.has_ended:
                host.jobs.append(partial(self._report_end, run))
        world.note(f"inspect_{answer}", run)
        host.jobs.append(partial(host.mailbox.append, m.Inspected(task.ticket, answer)))

    def _choose_emits(self, run):
        world, rng = self._world, self._world.rng
        reports = []
        if world.oracle.graphs[run.graph_id].feeds_each(run.work_id) or rng.random() < 0.1:
            for key in rng.sample("abc", rng.choice((0, 1, 2, 2, 3))):
                reports.append(encode_report(f"key:{key}", "emitted", f"{key} of {run}", key))
        if rng.random() < 0.15:
            facet = rng.choice(("emitted", "partial", "noted"))
            reports.append(encode_report(f"{run.attempt}.1", facet, f"{facet} by {run}"))
        return reports

    def _step(self, run):
        world = self._world
        if run.called_at is None:
            self._call_agent(run)
            return
        if run.to_emit and not (run.is_cancelled and run.heeds_stop):
            run.emitted.append(run.to_emit.pop())
            if run.ticket is not None:
                world.host.mailbox.append(m.Reported(run.ticket, run.emitted[-1]))
            return
        self.running.remove(run)
        run.has_ended, run.outcome = True, self._choose_outcome(run)
        # A real clock moves on between a stop and the return that it causes.
        run.ended_at = world.now + 1e-9
        world.note("run_ended", run, run.outcome and run.outcome.facet)
        if run.ticket is not None:
            self._report_end(run)

    def _choose_outcome(self, run):
        world, rng = self._world, self._world.rng
        if run.is_cancelled and (run.ticket is None or rng.random() < 0.7):
            return None
        if world.fault("worker_lost"):
            return None
        if not world.fault("fails"):
            return encode_report(TERMINAL_EVENT_ID, "completed", f"output of {run}")
        return msgspec.structs.replace(
            encode_report(TERMINAL_EVENT_ID, "failed", f"error of {run}"),
            fatal=rng.random() < 0.15,
            retry_after=rng.choice((None, None, None, 0.0, 3.0)),
        )

    def _report_end(self, run):
        receipt = partial(self._on_durable, run)
        end = rq.Interrupted()
        if run.outcome is not None:
            end = msgspec.structs.replace(run.outcome, took=run.age(run.ended_at))
        self._world.host.mailbox.append(m.Reported(run.ticket, end, receipt))

    def _on_durable(self, run, _reply):
        self._world.oracle.on_acknowledged(run)
        self._kept.pop((run.run_id, run.attempt), None)
