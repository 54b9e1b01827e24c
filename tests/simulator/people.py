"""What hosts, reviewers and the supervisor ask for. Some of it is stale or wrong, as in life."""

import itertools
from functools import partial

import msgspec

from graphfold.actors.protocol import commands as c
from graphfold.actors.protocol import messages as m
from graphfold.actors.protocol.work import Finish, Retry, Stop, Work, encode_update
from graphfold.actors.store.core import Write
from graphfold.actors.store.turns import TurnBuffer
from graphfold.eventlog import events as ev
from graphfold.eventlog.errors import GraphError
from graphfold.eventlog.payloads import digest
from graphfold.projections.content.failures import Failure
from graphfold.projections.content.reports import TERMINAL_EVENT_ID, encode_report

from .agents import QUESTIONS
from .history import WRONG_ANSWER
from .scenario import AGENTS, MAX_WORK
from .store import Read


class People:
    def __init__(self, world):
        self._world = world
        self._rng = world.rng
        self._serials = itertools.count(1)
        self._sent = []
        # The requests of the supervisor's next turns, where a test fixes them.
        self.planned_turns = []

    def act(self):
        world = self._world
        graph = world.oracle.graphs[self._rng.choice(world.scenario.graph_ids)]
        if graph.paused and self._rng.random() < 0.5:
            self.wake(graph)
        else:
            getattr(self, self._rng.choice(world.scenario.actions))(graph)

    def add(self, graph):
        if len(graph.work) < MAX_WORK:
            added = self._new_work(graph)
            self.update(graph, added, self._stops(graph, 0.15, [work.work_id for work in added]))

    def stop(self, graph):
        if graph.work:
            self.update(graph, stop=self._stops(graph, 1.0))

    def finish(self, graph):
        if self._rng.random() < 0.25:
            self.update(graph, stop=self._stops(graph, 0.3), finish=self._finish(graph))

    def repeat(self, _graph):
        """As a script does that is run again."""
        if self._sent:
            self._submit(*self._rng.choice(self._sent))

    def pause(self, graph):
        self._write(graph, "pause", c.Append(ev.GraphPaused()))

    def wake(self, graph):
        self._write(graph, "wake", c.Append(ev.GraphWoken()))

    def wait(self, graph):
        self._world.host.wait(graph.graph_id)

    def give_up(self, graph):
        host = self._world.host
        if host.waiters:
            host.give_up(self._rng.choice(host.waiters))
        else:
            self.wait(graph)

    def send(self, graph):
        """Mostly to an open question. Else ahead of time, once more, or too late."""
        asked = [(work, name) for work in graph.work.values() for name in work.open("answer")]
        if graph.work and (not asked or self._rng.random() < 0.4):
            asked = [(work, name) for work in graph.work.values() for name in QUESTIONS]
        if asked:
            self.answer(graph, *self._rng.choice(asked))

    def answer(self, graph, work, name):
        payload = self._rng.choice((b'"yes"', b'"no"'))
        if self._world.fault("wrong_answer"):
            payload = WRONG_ANSWER
        event = ev.Answered(work.work_id, name, digest(payload))
        checks = self._world.oracle.steps
        self._write(
            graph,
            event,
            c.Append(event, payload),
            lambda _: checks.on_answer_accepted(graph, event),
        )

    def budget(self, graph):
        room = self._rng.choice((None, 0.0, 1.0, 2.0, 4.0))
        self.set_budget(graph, None if room is None else graph.usage["usd"] + room)

    def set_budget(self, graph, usd):
        self._write(graph, f"budget {usd}", c.SetBudget({"usd": usd}))

    def redo(self, graph):
        rng = self._rng
        ended = [work for work in graph.work.values() if graph.outcome(work.work_id)]
        ended += [work for work in graph.work.values() if graph.state(work) == "path_changed"] * 3
        among = ended if rng.random() < 0.9 else list(graph.work.values())
        if among:
            work, options = rng.choice(among), {"downstream": rng.random() < 0.85}
            if (names := [*work.named, *work.begun, *work.retriable]) and rng.random() < 0.5:
                options["from_step"] = rng.choice(names)
            if rng.random() < 0.3:
                options["instruction"] = b'"once more"'
            if rng.random() < 0.1:
                options["timeout"] = rng.choice((None, 2.0))
            self.redo_work(graph, work.work_id, **options)

    def redo_work(self, graph, work_id, **options):
        self._write(graph, f"redo {work_id} {options}", c.Redo(work_id, **options))

    def replace_source(self, graph):
        sources = [work.spec.each for work in graph.work.values() if work.items is not None]
        if sources and len(graph.work) < 2 * MAX_WORK:
            source = graph.latest(self._rng.choice(sources))
            work_id, each = f"w{next(self._serials)}", source.items is not None and source.spec.each
            self.update(graph, [Work(work_id, "fast", replaces=source.work_id, each=each or None)])

    def decide(self, graph):
        options = []
        for work in graph.work.values():
            state = graph.state(work)
            if state == "needs_approval":
                options += [(kind, work) for kind in ("approve", "approve", "approve", "reject")]
            elif state == "failed":
                options += [("retry", work)] * 2
            elif state in ("needs_confirm", "running", "path_changed"):
                options += [("confirm", work), ("resolve", work)]
        if graph.work and (not options or self._rng.random() < 0.1):
            kind = self._rng.choice(("approve", "reject", "retry", "confirm", "resolve"))
            options = [(kind, self._rng.choice(list(graph.work.values())))]
        if options:
            self.decide_on(graph, *self._rng.choice(options))

    def decide_on(self, graph, kind, work):
        if kind == "resolve":
            facet = self._rng.choice(("completed", "failed"))
            report = encode_report(TERMINAL_EVENT_ID, facet, "as a reviewer found it")
            step = self._rng.choice([None, *work.open_steps, *work.open_steps])
            command = c.Resolve(ev.Resolved(work.work_id), report, step)
        else:
            events = {
                "approve": ev.Approved,
                "reject": ev.Rejected,
                "retry": ev.Retried,
                "confirm": ev.ReplayConfirmed,
            }
            command = c.Append(events[kind](work.work_id))
        self._write(graph, f"{kind} {work.work_id}", command)

    def call_supervisor(self, call):
        world, host = self._world, self._world.host
        graph, buffer = world.oracle.graphs[call.graph_id], TurnBuffer(host.agents)
        planned = self.planned_turns.pop(0) if self.planned_turns else []
        world.oracle.on_turn_begun(call)

        def read(ask):
            host.jobs.append(partial(host.store.mailbox.append, Read(call.graph_id, ask)))

        def go_on(covers):
            if planned:
                read(partial(submit, covers, planned.pop(0)))
            elif world.is_calm or len(graph.work) >= MAX_WORK or self._rng.random() < 0.5:
                host.jobs.append(partial(end, covers))
            else:
                read(partial(submit, covers, self._turn_request(graph, call, buffer.requests)))

        def submit(covers, request, state):
            try:
                buffer.add(state, request)
            except GraphError as refusal:
                world.note(f"turn refused: {refusal.reason}")
            go_on(covers)

        def end(covers):
            error = Failure("ValueError", "bad answer") if world.fault("turn_fails") else None
            world.oracle.on_turn_ended(call, buffer.requests, error)
            host.mailbox.append(m.TurnEnded(call.graph_id, covers, buffer.requests, error))

        read(lambda state: go_on(state.position))

    def _turn_request(self, graph, call, earlier):
        buffered = [work.work_id for request in earlier for work in request.added]
        if self._rng.random() < 0.1:
            request = encode_update(finish=self._finish(graph))
        else:
            added = self._new_work(graph, buffered, most=2)
            request = self._encode(added, self._stops(graph, 0.3, buffered))
        serial = str(next(self._serials))
        source = ev.Source(call.root_session_id, call.wake_id, call.attempt_id, serial)
        return msgspec.structs.replace(request, fresh_source=source)

    def _new_work(self, graph, buffered=(), most=4):
        rng, chance = self._rng, self._world.chance
        names, added, groups = [*graph.work, *buffered], [], []
        for _ in range(rng.randint(1, most)):
            work_id, options = f"w{next(self._serials)}", {}
            if names:
                options["after"] = rng.sample(names, min(len(names), rng.choice((0, 1, 1, 2, 3))))
                if chance("each"):
                    options["each"] = rng.choice(names[-3:])
                    del options["after"][rng.random() < 0.3 :]
                    source = graph.work.get(options["each"])
                    is_each = source.items is not None if source else options["each"] in groups
                    options["flatten"] = is_each and chance("flatten")
                    groups.append(work_id)
                elif chance("follow_up"):
                    options["operator"] = rng.choice(names)
                if chance("replaces"):
                    options["replaces"] = rng.choice(names)
                    # Naming what it replaces is a cycle, which few updates should spend a step on.
                    if rng.random() < 0.8:
                        options["after"] = []
            if graph.records and chance("input_ids"):
                options["input_ids"] = [rng.choice(list(graph.records))]
            if chance("not_before"):
                options["not_before"] = self._world.clock() + rng.choice((-1.0, 0.6, 5.0))
            if chance("priority"):
                options["priority"] = rng.choice((-1, 1, 2))
            if chance("retry"):
                options["retry"] = Retry(rng.choice((2, 3)), delay=rng.choice((0.0, 1.0)))
            added.append(
                Work(
                    work_id,
                    agent=rng.choice(AGENTS),
                    instruction=rng.choice(("", f"do {work_id}")),
                    join="all_settled" if chance("all_settled") else "all_completed",
                    timeout=rng.choice((1.0, 3.0)) if chance("timeout") else None,
                    approval=chance("approval"),
                    replay="confirm" if chance("confirm") else "safe",
                    **options,
                )
            )
            names.append(work_id)
        if rng.random() < 0.3:
            rng.shuffle(added)
        return added

    def _stops(self, graph, chance, also=()):
        rng = self._rng
        if "stop" not in self._world.scenario.actions or rng.random() >= chance:
            return []
        running = [name for name, work in graph.work.items() if work.intent and work.intent.is_open]
        names = running if running and rng.random() < 0.5 else [*graph.work, *also]
        return [Stop(rng.choice(names), "not needed", cascade=rng.random() < 0.4)] if names else []

    def _finish(self, graph):
        names = [*graph.records, *graph.work]
        return Finish(self._rng.sample(names, min(len(names), 1)), "enough")

    def update(self, graph, add_work=(), stop=(), finish=None):
        key = f"key{next(self._serials)}" if self._rng.random() < 0.3 else None
        self._sent.append((graph, self._encode(add_work, stop, finish, key=key)))
        self._submit(*self._sent[-1])

    def _encode(self, *parts, **options):
        request = encode_update(*parts, **options)
        if not self._world.scenario.adds_format_1:
            return request
        fields = len(ev.WorkAdded.__struct_fields__)
        added = [ev.WorkAdded(*msgspec.structs.astuple(work)[:fields]) for work in request.added]
        return msgspec.structs.replace(request, added=added)

    def _submit(self, graph, request):
        command = c.Update(request)
        known = [*graph.work], graph.position
        on_accepted = partial(self._world.oracle.on_update_accepted, graph, request, *known)
        self._write(graph, request, command, on_accepted)

    def _write(self, graph, what, command, on_accepted=None):
        world = self._world

        def on_reply(result):
            if isinstance(result, GraphError):
                world.note("refusal", result.reason)
            elif on_accepted is not None:
                on_accepted(result[0])

        world.note("command", graph.graph_id, what)
        world.host.store.mailbox.append(Write([graph.graph_id], command, on_reply, wakes=True))
