"""One life of the host's process: the coordinator's shell, and the threads that act for it.

As in the real actors, each mailbox is first in, first out, and a plan follows some of the backlog.
"""

from collections import deque
from functools import partial

from graphfold.actors.coordinator.core import Coordinator
from graphfold.actors.coordinator.prepare import prepare
from graphfold.actors.coordinator.recovery import recovery
from graphfold.actors.coordinator.state import Settings
from graphfold.actors.protocol import messages as m
from graphfold.eventlog import ids

from . import settled
from .scenario import AGENTS
from .store import Store


class Waiter:
    """A call of `reconcile_and_wait`."""

    def __init__(self, graph_id):
        self.graph_id = graph_id

    def __repr__(self):
        return f"<waiter of {self.graph_id}>"


class Host:
    def __init__(self, world):
        scenario = world.scenario
        self.agents = AGENTS[:-1] if world.lives and world.fault("agent_gone") else AGENTS
        self.mailbox = deque()
        self.store = Store(world, self.mailbox.append, self.agents)
        # Jobs for the one dispatch thread, and jobs that each have a thread of their own.
        self.ordered = deque()
        self.jobs = []
        self.waiters = []
        self.has_recovered = not world.lives
        self.is_closing = self.is_closed = False
        # Graph → when the coordinator last heard that its commands were not written.
        self.write_failed_at = {}
        self._world = world
        self._owes_plan = False
        # What came too late for one plan is heard before the next.
        self._left_waiting = 0
        self._due = None
        # When the coordinator last heard of its own commit, which is when it launches.
        self._replied_at = 0.0
        # A stop's grace runs from when it is decided, which may be well before the next plan.
        self._backlog_since = 0.0
        # Graph → the position up to which the coordinator has been told of it.
        self._heard = {}
        self._graph_of_command = {}
        settings = Settings(
            new_id=world.new_id,
            clock=world.clock,
            agents=self.agents,
            limits={agent: (limit,) for agent, limit in scenario.limits.items()},
            prepares_inline=scenario.executor == "local" and not scenario.has_renderer,
            max_concurrency=scenario.max_concurrency,
            max_new_activations=scenario.max_new_activations,
            has_supervisor=scenario.has_supervisor,
            max_supervisor_turns=scenario.max_supervisor_turns,
            stop_grace=scenario.stop_grace,
        )
        self._coordinator = Coordinator(settings, world.log.payload)

    def __repr__(self):
        return "<host>"

    def next_due(self):
        return self._due

    def possible_steps(self):
        world, steps = self._world, []
        if self.mailbox or self._owes_plan or (self._due is not None and self._due <= world.now):
            steps += [self._step_coordinator] * world.scenario.coordinator_speed
        if self.store.is_busy:
            steps += [self.store.step] * world.scenario.store_speed
        if self.ordered:
            steps.append(self._step_dispatch)
        if self.jobs:
            steps.append(self._step_job)
        return steps

    def recover(self):
        summaries = sorted(self._world.log.summaries.items())
        self.has_recovered = True
        self.mailbox.extend(recovery(summaries, self._world.scenario.has_supervisor)[1])

    def wait(self, graph_id, lender=None):
        self._world.note("wait", graph_id, lender)
        self.waiters.append(Waiter(graph_id))
        self.mailbox.append(m.WakeUp(graph_id, self.waiters[-1], lender))
        return self.waiters[-1]

    def give_up(self, waiter):
        self._world.note("give_up", waiter)
        self.waiters.remove(waiter)
        self.mailbox.append(m.StopWaiting(waiter.graph_id, waiter))

    def close(self, grace):
        self._world.note("close", grace)
        self.is_closing = True
        self.mailbox.append(m.Close(grace, self))

    def state(self, graph_id):
        """The coordinator's own fold of the graph, if it has one that is up to date."""
        drive = self._coordinator._drives.get(graph_id)
        return drive.state if drive is not None and self.has_heard_all(graph_id) else None

    def slots_in_use(self):
        slots = self._coordinator._context.slots
        total = self._world.scenario.max_concurrency - slots.free
        return {name: count for name, count in {"all": total, **slots.running}.items() if count}

    def has_heard_all(self, graph_id):
        return self._heard.get(graph_id) == self._world.oracle.graphs[graph_id].position

    def _step_coordinator(self):
        world = self._world
        if not self._owes_plan:
            self._backlog_since = world.now
        for _ in range(max(self._left_waiting, world.some_of(self.mailbox))):
            message = self.mailbox.popleft()
            if world.trace is not None:
                world.trace.heard(message)
            self._overhear(message)
            self._coordinator.handle(message, world.now)
        self._owes_plan, self._left_waiting = world.rng.random() < 0.1, len(self.mailbox)
        if not self._owes_plan:
            attempts = self._coordinator._context.attempts
            known = set(attempts)
            effects = self._coordinator.plan(world.now)
            for ticket, active in attempts.items():
                if ticket not in known and active.stage == "planned":
                    settled.check_priority(world, active.node.spec.priority, self._passed_over())
            for effect in effects:
                if world.trace is not None:
                    world.trace.asked(effect)
                self._perform(effect)
            self._due = self._coordinator.next_due()

    def _passed_over(self):
        """The work that the coordinator knows all about, and has neither started nor set aside."""
        for graph_id, drive in self._coordinator._drives.items():
            is_able = drive.active and not (drive.write_failed or drive.is_stale)
            if is_able and self.has_heard_all(graph_id):
                graph = self._world.oracle.graphs[graph_id]
                for name, work in graph.work.items():
                    if name not in drive.attempts and name not in drive.set_aside:
                        yield graph, work

    def _overhear(self, message):
        if isinstance(message, m.CommitFailed):
            graph_ids = {self._graph_of_command[number] for number in message.numbers}
            self._world.oracle.on_write_failed(graph_ids)
            self.write_failed_at.update(dict.fromkeys(graph_ids, self._world.now))
        elif isinstance(message, m.Loaded):
            self._heard[message.graph_id] = (
                message.frames[-1].last_position if message.frames else 0
            )
        elif isinstance(message, m.Committed):
            self._heard.update((frame.graph_id, frame.last_position) for frame in message.frames)
            if message.results:
                self._replied_at = self._world.now

    def _step_dispatch(self):
        self.ordered.popleft()()

    def _step_job(self):
        self.jobs.pop(self._world.rng.randrange(len(self.jobs)))()

    def _perform(self, effect):
        world = self._world
        if isinstance(effect, m.Commit):
            self._graph_of_command.update(command[:2] for command in effect.commands)
            self.store.mailbox.append(effect)
        elif isinstance(effect, m.Pin):
            self.store.mailbox.append(effect)
            if not effect.pinned:
                world.oracle.on_drive_ended(effect.graph_id)
        elif isinstance(effect, m.Launch):
            world.oracle.on_dispatch(effect.task, self._replied_at)
            self._on(self.ordered, partial(world.executor.launch, effect.task))
        elif isinstance(effect, m.StopSession):
            world.oracle.on_stop_sent(effect.session_id, self._backlog_since)
            self._on(self.ordered, partial(world.executor.stop_session, effect.session_id))
        elif isinstance(effect, m.Inspect):
            world.oracle.on_taken_up(effect.task)
            self._on(self.jobs, partial(world.executor.inspect, effect.task))
        elif isinstance(effect, m.Prepare):
            self.jobs.append(partial(self._prepare, effect))
        elif isinstance(effect, m.Warn):
            world.note("warning")
        elif isinstance(effect, m.CallSupervisor):
            world.people.call_supervisor(effect)
        else:
            self._answer(effect.waiter, effect.value)

    def _on(self, queue, job):
        if self._world.scenario.executor == "local":
            job()
        else:
            queue.append(job)

    def _answer(self, waiter, value):
        if waiter is self:
            self.is_closed = True
        elif callable(waiter):
            self.ordered.append(partial(waiter, value))
        elif waiter in self.waiters:
            self.waiters.remove(waiter)
            if callable(value) and self.has_heard_all(waiter.graph_id):
                self._world.on_result(waiter.graph_id, value())

    def _prepare(self, effect):
        world = self._world
        renderer = self._render if world.scenario.has_renderer else None
        preparations = [
            prepare(candidate, world.log.payload, world.new_id, self._provision, renderer)
            for candidate in effect.candidates
        ]
        self.mailbox.append(m.Prepared(effect.graph_id, preparations))

    def _provision(self, candidate):
        owner = candidate.node.operator_owner
        if self._world.fault("no_operator"):
            return None
        if self._world.scenario.executor == "surviving":
            return f"{candidate.graph_id}:{owner}"
        return ids.session_id(candidate.graph_id, owner)

    def _render(self, instruction, handoffs):
        if self._world.fault("render_fails"):
            raise ValueError("no template")
        return f"{instruction} with {len(handoffs)} inputs"
