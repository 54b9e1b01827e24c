"""What agents do inside a run: random scripts, played through the real rules of steps.

A script is a generator. It yields None to give others a turn, or a reply that it waits for.
"""

import threading
from typing import NamedTuple

from graphfold.actors.protocol.commands import OpenWait
from graphfold.actors.protocol.work import Retry, Work, encode_work_list
from graphfold.actors.run.drivers import Call
from graphfold.actors.run.durable import check_options
from graphfold.actors.run.errors import Fatal, RetryAfter, Skip, StepFailed, Suspended
from graphfold.actors.run.waits import wait
from graphfold.eventlog.errors import GraphError
from graphfold.eventlog.events import WaitOpened3
from graphfold.eventlog.payloads import digest_of

from .scenario import AGENTS, MAX_WORK

QUESTIONS = ("q1", "q2")
_MAX_DEPTH = 2


class Part(NamedTuple):
    kind: str
    name: str
    catches: bool = True
    confirm: bool = False
    seconds: float | None = None
    retry: Retry | None = None
    ask: bytes = b'"well?"'


class StepError(Exception):
    """What a step's function raises."""


def choose_script(world, graph, work):
    rng, chance = world.rng, world.chance
    kinds = [("step", name) for name in ("s1", "s2", "s3") if chance("step")]
    kinds += [("answer", name) for name in QUESTIONS if chance("question")]
    kinds += [(kind, kind) for kind in ("sleep", "spend") if chance(kind)]
    kinds += [("report", facet) for facet in ("noted", "emitted", "partial") if chance("report")]
    if len(graph.work) < MAX_WORK and work.work_id.count("/") < 2 * _MAX_DEPTH:
        kinds += [("call", name) for name in ("c1", "c2") if chance("call")]
    rng.shuffle(kinds)
    return [_choose_part(world, *named) for named in kinds]


def edited(world, script):
    """The script as a deploy leaves it."""
    rng, parts = world.rng, list(script)
    index = rng.randrange(len(parts))
    match rng.choice(("reorder", "add", "add", "remove", "catch", "ask")):
        case "reorder":
            rng.shuffle(parts)
        case "add" if all(part.name != "s4" for part in parts):
            parts.insert(index, _choose_part(world, "step", "s4"))
        case "remove":
            del parts[index:]
        case "catch":
            parts = [part._replace(catches=not part.catches) for part in parts]
        case _:
            parts = [part._replace(ask=b'"and now?"') for part in parts]
    return parts


def _choose_part(world, kind, name):
    rng, retry = world.rng, None
    if kind == "step" and name != "s4" and world.chance("step_retry"):
        # A short delay is spent within the attempt, and a long one ends it.
        retry = Retry(rng.choice((2, 3)), delay=rng.choice((0.0, 0.7, 4.0)), factor=2.0)
    seconds = rng.choice((None, 0.0, 0.7, 4.0))
    return Part(kind, name, rng.random() < 0.6, world.chance("confirm_step"), seconds, retry)


class Agent:
    def __init__(self, world, run, steps):
        self._world, self._run = world, run
        self._activation, self._steps = run.activation, steps
        self._graph = world.oracle.graphs[run.graph_id]
        self._checks, self._history = world.oracle.steps, world.oracle.history

    def play(self):
        """Returns what it raised, or None."""
        rng, parts = self._world.rng, list(self._run.script)
        parts.insert(rng.randint(0, len(parts)), Part("emit", ""))
        try:
            for part in parts:
                if part.kind in ("step", "answer", "sleep", "call"):
                    self._run.asked[part.name] = part
                yield from getattr(self, f"_{part.kind}")(part)
        except (GraphError, Suspended) as error:
            return error
        return Skip("nothing to do") if self._world.fault("skips") else None

    def _emit(self, _part):
        rng, run = self._world.rng, self._run
        if self._graph.feeds_each(self._graph.work[run.work_id]) or rng.random() < 0.1:
            for key in rng.sample("abc", rng.choice((0, 1, 2, 2, 3))):
                if run.must_return:
                    return
                self._activation.emit(some_value(rng, key), key)
                yield

    def _report(self, part):
        """Outside steps, so the same in every attempt."""
        if part.name == "noted":
            self._activation.note(part.name)
        else:
            self._activation.emit(part.name, partial=part.name == "partial")
        yield

    def _spend(self, _part):
        self._activation.spend(usd=1.0)
        yield

    def _step(self, part):
        world, run, bill = self._world, self._run, {}
        over_since = (
            self._graph.over_budget_since if world.host.has_heard_all(run.graph_id) else None
        )

        def function():
            self._checks.on_step_called(run, part, over_since)
            self._history.on_step_called(run, part)
            if world.chance("spend"):
                bill.update(this_try := self._checks.new_bill())
                self._activation.spend(**this_try)
            if world.rng.random() < 0.2:
                yield from self._emit(part)
            if world.chance("report"):
                self._activation.emit(f"a word of {run}", partial=True)
            yield
            error = None
            if world.fault("step_fails"):
                errors = Fatal("for good"), RetryAfter(world.rng.choice((0.0, 3.0)))
                error = world.rng.choice((*errors, *[StepError(repr(run))] * 8))
            self._history.on_try_ended(run, part, error)
            if error is not None:
                raise error
            return some_value(world.rng, part.name)

        replay = "confirm" if part.confirm else "safe"
        options = check_options(part.name, None, replay, part.retry, None)
        try:
            operation = self._steps.step(part.name, function, (), options, threading.get_ident())
            value = yield from _drive(operation)
        except StepFailed:
            self._checks.on_step_returned(run, part.name, "failed", None, bill)
            self._history.on_failure(run, part)
            if not part.catches:
                raise
        else:
            self._checks.on_step_returned(run, part.name, "done", value, bill)

    def _answer(self, part):
        opened = self._opened(part, digest_of(part.ask))
        yield from self._wait(
            part, OpenWait(opened, part.ask, part.seconds, b'{"type":"string"}'), str
        )

    def _sleep(self, part):
        yield from self._wait(part, OpenWait(self._opened(part), None, part.seconds or 0.0))

    def _call(self, part):
        children, payloads = encode_work_list(self._plan())
        yield from self._wait(
            part, OpenWait(self._opened(part), children=children, payloads=payloads)
        )

    def _opened(self, part, asked=None):
        return WaitOpened3(*self._steps.whose, part.name, part.kind, None, asked)

    def _wait(self, part, request, type=None):
        run = self._run
        try:
            value = yield from _drive(wait(self._steps, request, type, threading.get_ident()))
        except TimeoutError:
            self._checks.on_wait_returned(run, part, "timed_out", None)
        except GraphError as error:
            if error.reason != "child_failed":
                raise
            self._checks.on_wait_returned(run, part, "failed", None)
            self._history.on_failure(run, part)
            if not part.catches:
                raise
        else:
            self._checks.on_wait_returned(run, part, "done", value)
            if part.kind == "answer":
                self._history.on_answer_taken(run, part)

    def _plan(self):
        """It differs from one attempt to the next, as a model's would."""
        rng, chance, plan = self._world.rng, self._world.chance, []
        for name in "xyz"[: rng.choice((1, 1, 1, 2, 3))]:
            earlier = [work.work_id for work in plan]
            each = earlier[-1] if earlier and chance("each") else None
            plan.append(
                Work(
                    name,
                    AGENTS[0] if rng.random() < 0.8 else AGENTS[1],
                    rng.choice(("", f"do {name}")),
                    after=[] if each else [other for other in earlier if rng.random() < 0.5],
                    each=each,
                    join="all_settled" if earlier and chance("all_settled") else "all_completed",
                    retry=Retry(2, delay=0.0) if chance("retry") else None,
                    approval=chance("approval"),
                )
            )
        return plan


def some_value(rng, name):
    """Mostly the same, so that a second run both changes results and leaves them."""
    return f"{name} {rng.choice('AAB')}"


def _drive(operation):
    resume, value = operation.send, None
    while True:
        try:
            request = resume(value)
        except StopIteration as done:
            return done.value
        try:
            if isinstance(request, Call):
                value = yield from request.function()
            else:
                yield request
                value = request.result()
            resume = operation.send
        except (GraphError, StepError) as error:
            resume, value = operation.throw, error
        except GeneratorExit:
            operation.close()
            raise
