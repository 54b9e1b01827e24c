"""Runs many random agents at once in one system, kills their attempts, and plays their people."""

import asyncio
import contextlib
import contextvars
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from support import PATIENCE
from support.own_executor import ThreadExecutor

from graphfold.actors import AsyncSystem, Retry, Suspended, Work
from graphfold.actors.protocol.run_messages import Interrupted
from graphfold.eventlog import GraphError

from .grammar import NEVER, Lane, Node, Site, complete, failures_in
from .oracle import Record, faults_in

# The chance of a wait and of a retry after each leaf, and of a kill at each message.
FORCES = [(1, 0, 0), (0, 1, 0), (0, 0, 1), (0.2, 0.2, 0.2), (0, 0, 0.2), (0.1, 0.1, 0), (0, 0, 0)]


class Program:
    """An agent that a seed makes, with the trace of its run."""

    def __init__(self, seed):
        self.seed, self.rng = seed, random.Random(seed)
        *forces, self.kill_chance = self.rng.choice(FORCES)
        site = Site(self.rng, self.rng.random() < 0.7, forces)
        body = [site.draw() for _ in range(self.rng.randint(1, 2))]
        self.last = Node("wait", options={"by": "person"})
        self.root = Node("sequence", [*body, self.last]).number("n")
        self.is_async = site.is_async
        self.deployed_at = self.rng.randint(1, 4)
        self.trace, self.calls, self.lock = [], Counter(), threading.RLock()
        self.edit = self.graph = self.loop = None
        self.killed_at, self.answered = set(), set()
        self.outcome = "unfinished"
        self.on_record = lambda program, record: None

    def record(self, record):
        self.on_record(self, record)
        self.trace.append(record)

    def note(self, kind, name="", value=None, path=None):
        """What a person or the host did."""
        with self.lock:
            self.record(Record(0, kind, name, value, path))

    def since_last_call(self, *kinds):
        calls = [index for index, record in enumerate(self.trace) if record.kind == "called"]
        return [record for record in self.trace[calls[-1] :] if record.kind in kinds]

    def __str__(self):
        lines = [" ".join(map(str, record[:4])) for record in self.trace]
        return "\n".join([f"seed {self.seed}, {self.edit=}", str(self.root), *lines])


@dataclass
class Call:
    number: int
    value: str
    outcome: str = "raised"


class Attempt:
    """What the grammar needs of one attempt. Once it is killed, nothing that it does counts."""

    def __init__(self, program, run):
        self.program, self.run = program, run
        self.rng = random.Random(f"{program.seed} {run.attempt}")
        self.is_deployed = run.attempt >= program.deployed_at
        self.is_killed = False
        self.record("called")
        if program.kill_chance:
            Mortal(self)

    def record(self, kind, name="", value=None, path=None):
        with self.program.lock:
            if not self.is_killed:
                self.program.record(Record(self.run.attempt, kind, name, value, path))

    def calls(self, name):
        return self.program.calls[name]

    @contextlib.asynccontextmanager
    async def effect(self, node, path):
        with self.program.lock:
            number = self.program.calls[node.id] = self.calls(node.id) + 1
            self.record("began", node.id, "confirm" in node.options, path)
        call = Call(number, f"{node.id}#{number}")
        try:
            yield call
            call.outcome = call.value
        except (asyncio.CancelledError, Suspended):
            call.outcome = "cancelled"
            raise
        except Exception as error:
            self.record("raised", f"{node.id}.", failures_in(error))
            raise
        finally:
            self.record("ended", node.id, call.outcome)

    def answer_soon(self, name):
        program, delay = self.program, self.rng.choice([0, 0.003, 0.01])

        def answer():
            program.answers.append(asyncio.ensure_future(send(program, name)))

        if name not in program.answered:
            soon = program.loop.call_soon_threadsafe
            soon(program.loop.call_later, delay, answer, context=contextvars.Context())

    def question(self, node, ask):
        return f"{ask}?" if self.program.edit == ("other question", node.id) else ask

    async def before(self, lane, node):
        if self.program.edit == ("new step", node.id):
            await lane.do("step", "new", self.record, "began", "new", False, {})
        elif self.program.edit == ("early return", node.id):
            raise Returned

    async def play(self, is_async):
        try:
            return await Lane(self, is_async).play(self.program.root, {})
        except Returned:
            return {}
        except Exception as error:
            self.record("raised", "", failures_in(error))
            raise


class Returned(Exception):
    pass


class Mortal:
    """Stands between an attempt and the system, and cuts it off before or after a new message.

    The log then has what a kill at that instant leaves. No public name gives this point.
    """

    def __init__(self, attempt):
        self._attempt, self._inner = attempt, attempt.run._attempt
        self._channel, self._inner.channel = self._inner.channel, self
        self._lock = threading.Lock()

    def send(self, request, on_durable=None):
        is_end = type(request).__name__ in ("Report", "Unwound", "Interrupted")
        with self._lock:
            if self._passes(request, may_kill_after=not is_end):
                self._channel.send(request, on_durable)
            elif is_end:
                self._channel.send(Interrupted(), on_durable)

    def ask(self, request, hear):
        with self._lock:
            passes = self._passes(request, True)
            is_killed = self._attempt.is_killed
            if passes:
                self._channel.ask(request, (lambda _: None) if is_killed else hear)
        if is_killed:
            hear(GraphError("run_ended", "killed"))

    def _passes(self, request, may_kill_after):
        attempt, program = self._attempt, self._attempt.program
        if attempt.is_killed:
            return False
        about = getattr(request, "event", request)
        point = type(about), getattr(about, "name", None)
        if point in program.killed_at or program.edit:
            return True
        program.killed_at.add(point)
        if program.rng.random() >= program.kill_chance:
            return True
        with program.lock:
            attempt.record("killed", f"{point[0].__name__} {point[1]}")
            attempt.is_killed = True
        program.loop.call_soon_threadsafe(self._inner.progress.stop, context=contextvars.Context())
        return may_kill_after and program.rng.random() < 0.5


async def send(program, name):
    program.answered.add(name)
    with contextlib.suppress(GraphError):  # It was given up, or has its answer.
        await program.graph.send("w", name, f"answer {program.rng.random():.6f}")


async def attend(program):
    """Do what the run waits for, until it has ended or waits only at its last point."""
    graph = program.graph
    while True:
        await graph.reconcile_and_wait()
        work = await graph.work("w")
        reason = work.deferred and work.deferred.reason
        if work.state in ("completed", "failed"):
            return work
        assert reason != "path_changed", f"the guard fired on unchanged code: {work.deferred}"
        if reason == "replay_confirm_required":
            await find_out(program, work.interrupted_steps)
            continue
        nodes = {node.id: node for node in program.root.walk()}
        names = [name for name in work.unanswered if nodes[name].options["by"] != "timeout"]
        for name in names:
            program.note("shown", name)
        if others := [name for name in names if name != program.last.id]:
            for name in program.rng.sample(others, program.rng.randint(1, len(others))):
                await send(program, name)
        elif work.deferred and work.deferred.waiting_for == (program.last.id,) and names:
            if program.outcome == "unfinished":
                return work
            await send(program, program.last.id)
        else:
            await asyncio.sleep(0.01)


async def find_out(program, names):
    """A person looks at what a confirm step really did."""
    program.note("looked_into")
    for name in names:
        id = name.replace("/", ".")
        ends = [each.value for each in program.trace if (each.kind, each.name) == ("ended", id)]
        if ends and "#" in ends[-1]:
            await program.graph.resolve("w", ends[-1], step=name)
            return
    for name in names:
        program.note("confirmed", name.replace("/", "."))
    await program.graph.confirm_replay("w")


def choose_edit(program):
    """One that keeps the agent from a point that led to its last one."""
    path = [record.path for record in program.trace if record[1:3] == ("asked", program.last.id)][
        -1
    ]
    timed = {
        inner.id
        for node in program.root.walk()
        if node.kind == "timeout" and node.options["seconds"] != NEVER
        for inner in node.walk()
    }
    places = [node.id for node in program.root.walk() if node.id in path and node.id not in timed]
    return program.rng.choice(
        [
            *[("new step", program.rng.choice([*places, program.last.id]))] * 4,
            ("early return", program.rng.choice(program.root.children).id),
            ("other question", program.last.id),
        ]
    )


async def try_an_edit(program):
    """The guard must stop it before any effect, and the run goes on once it is rolled back."""
    program.edit, start = choose_edit(program), len(program.trace)
    await send(program, program.last.id)
    await program.graph.reconcile_and_wait()
    work = await program.graph.work("w")
    effects = [record for record in program.trace[start:] if record.kind == "began"]
    assert not effects, f"an edited agent had an effect: {effects}"
    assert work.deferred, f"an edit went unnoticed, and the work is {work.state}"
    assert work.deferred.reason == "path_changed", f"an edit went unnoticed: {work.deferred}"
    del program.trace[start:]
    program.edit, program.outcome = None, "edited"
    await program.graph.wake()


async def conclude(program, work):
    if work.state == "completed":
        program.note("completed", path=await program.graph.output("w"))
    else:
        assert "stands" in work.error.message, f"it failed with {work.error}"
        failures = program.since_last_call("raised")
        program.note("failed_for_good", value=[name for each in failures for name in each.value])
    program.outcome = work.state


async def run_programs(log_path, programs, own_executor=False, edits=True):
    """Gives the faults, each with its program."""
    by_graph, loop = {f"g{each.seed}": each for each in programs}, asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(10 * len(programs)))
    faults = {}

    def plain(run):
        return complete(Attempt(by_graph[run.graph_id], run).play(is_async=False))

    async def awaited(run):
        return await Attempt(by_graph[run.graph_id], run).play(is_async=True)

    async def start(program):
        program.graph, program.loop, program.answers = system.graph(f"g{program.seed}"), loop, []
        agent = "awaited" if program.is_async else "plain"
        await program.graph.schedule_update([Work("w", agent, retry=Retry(50, delay=0))])
        if (work := await attend(program)).state != "pending":
            await conclude(program, work)

    async def finish(program):
        if program.outcome == "unfinished":
            if edits:
                await try_an_edit(program)
            program.outcome = "answered"
            await conclude(program, await attend(program))
        await asyncio.gather(*program.answers)

    async def watch(phase, program):
        try:
            await phase(program)
        except (AssertionError, asyncio.CancelledError) as error:
            faults[program] = [f"{error}" or f"it hangs in {phase.__name__}"]

    agents = {"plain": plain, "awaited": awaited, "echo": lambda run: run.instruction}
    options = {"executor": ThreadExecutor(agents)} if own_executor else {"agents": agents}
    async with AsyncSystem(log_path, max_concurrency=2 * len(programs), **options) as system:
        # The guard waits for any thread that may be the agent's, so edits come once all are idle.
        for phase in (start, finish):
            tasks = {
                loop.create_task(watch(phase, each)) for each in programs if each not in faults
            }
            # However slow the machine, some program ends now and then.
            while tasks:
                done, tasks = await asyncio.wait(tasks, timeout=PATIENCE)
                for task in done:
                    task.result()
                for task in () if done else tasks:
                    task.cancel()
    found = {each: faults_in(each.trace) + faults.get(each, []) for each in programs}
    return [f"{'; '.join(each)}\n{program}" for program, each in found.items() if each]
