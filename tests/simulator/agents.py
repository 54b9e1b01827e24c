"""What agents do inside a run: random scripts, played through the real rules of steps.

A script is a generator. It yields None to give others a turn, or a reply that it waits for.
"""

from typing import NamedTuple

from graphfold.actors.coordinator import run_requests as rq
from graphfold.actors.executors.errors import Fatal, Skip, StepFailed, Suspended
from graphfold.actors.executors.steps import Call
from graphfold.actors.store.requests import Retry, Work, encode_work_list
from graphfold.eventlog.errors import GraphError

from .scenario import AGENTS, MAX_WORK

QUESTIONS = ("q1", "q2")
_MAX_DEPTH = 2


class Part(NamedTuple):
    kind: str
    name: str
    catches: bool
    confirm: bool
    seconds: float | None


class StepError(Exception):
    """What a step's function raises."""


def choose_script(world, graph, work):
    rng, chance = world.rng, world.chance
    kinds = [("step", name) for name in ("s1", "s2", "s3") if chance("step")]
    kinds += [("answer", name) for name in QUESTIONS if chance("question")]
    kinds += [(kind, kind) for kind in ("sleep", "spend") if chance(kind)]
    if len(graph.work) < MAX_WORK and work.work_id.count("/") < 2 * _MAX_DEPTH:
        kinds += [("call", name) for name in ("c1", "c2") if chance("call")]
    rng.shuffle(kinds)
    return [
        Part(*named, rng.random() < 0.6, chance("confirm_step"), rng.choice((None, 0.0, 0.7, 4.0)))
        for named in kinds
    ]


class Agent:
    def __init__(self, world, run, activation, steps, script):
        self._world, self._run = world, run
        self._activation, self._steps, self._script = activation, steps, script
        self._graph = world.oracle.graphs[run.graph_id]
        self._checks = world.oracle.steps

    def play(self):
        """Returns what it raised, or None."""
        rng, parts = self._world.rng, list(self._script)
        if parts and self._world.fault("code_edited"):
            rng.shuffle(parts)
        parts.insert(rng.randint(0, len(parts)), Part("emit", "", False, False, None))
        try:
            for part in parts:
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
        if rng.random() < 0.15:
            if rng.random() < 0.3:
                self._activation.note(f"noted by {run}")
            else:
                self._activation.emit(f"emitted by {run}", partial=rng.random() < 0.5)

    def _spend(self, _part):
        self._steps.spend(self._checks.new_bill())
        yield

    def _step(self, part):
        world, run, bill = self._world, self._run, {}
        over_since = (
            self._graph.over_budget_since if world.host.has_heard_all(run.graph_id) else None
        )

        def function():
            self._checks.on_step_called(run, part, over_since)
            if world.chance("spend"):
                bill.update(self._checks.new_bill())
                self._steps.spend(bill)
            if world.rng.random() < 0.2:
                yield from self._emit(part)
            yield
            if world.fault("step_fails"):
                raise Fatal("for good") if world.rng.random() < 0.1 else StepError(repr(run))
            return some_value(world.rng, part.name)

        replay = "confirm" if part.confirm else "safe"
        try:
            operation = self._steps.step(Call(part.name, function, ()), None, replay, None)
            value = yield from _drive(operation)
        except StepFailed:
            self._checks.on_step_returned(run, part.name, "failed", None, bill)
            if not part.catches:
                raise
        else:
            self._checks.on_step_returned(run, part.name, "done", value, bill)

    def _answer(self, part):
        yield from self._wait(rq.OpenWait(part.name, "answer", b'"well?"', part.seconds))

    def _sleep(self, part):
        yield from self._wait(rq.OpenWait(part.name, "sleep", None, part.seconds or 0.0))

    def _call(self, part):
        recorded = yield from self._wait(rq.OpenCall(part.name, *encode_work_list(self._plan())))
        if recorded.outcome == "failed" and not part.catches:
            raise GraphError("child_failed", part.name)

    def _wait(self, request):
        recorded = yield from _drive(self._steps.wait(request, None))
        self._checks.on_wait_returned(self._run, request.name, recorded)
        return recorded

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
