"""Runs many random agents at once in one system, kills their attempts, and plays their people."""

import asyncio
import contextlib
import contextvars
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

from support import PATIENCE
from support.own_executor import ThreadExecutor

from graphfold.actors import AsyncHandle, AsyncSystem, Cancelled, Handle, Retry, Suspended, agent
from graphfold.actors.protocol.run_messages import Interrupted
from graphfold.eventlog import GraphError
from graphfold.eventlog.events import Inherited

from . import grammar as grammar
from .lanes import NEVER, Lane, Node, Site, complete, failures_in, leaves_of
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
        self.clean_up = Node("step", options=site.pick(confirm=[False, True])).number("undo")
        self.work_id, self.id = "awaited" if site.is_async else "plain", f"g{seed}"
        # What else happens to its run. A cancellation comes once the trace is that long.
        self.fate = self.rng.choice(["none", "again", "again", "cancel", "fork"])
        self.cancelled_at = self.rng.randint(1, 40) if self.fate == "cancel" else None
        self.deployed_at = self.rng.randint(1, 4)
        self.trace, self.calls, self.lock = [], Counter(), threading.RLock()
        self.edit = self.graph = self.loop = None
        self.killed_at, self.answered = set(), set()
        self.outcome, self.original = "unfinished", ""
        self.on_record = lambda program, record: None

    def record(self, record):
        self.on_record(self, record)
        self.trace.append(record)
        if len(self.trace) == self.cancelled_at:
            self.cancelled_at = None
            self.soon(0, lambda: self.handle.cancel())

    def soon(self, delay, act):
        def begin():
            self.answers.append(asyncio.ensure_future(act()))

        soon = self.loop.call_soon_threadsafe
        soon(self.loop.call_later, delay, begin, context=contextvars.Context())

    def node_of(self, name):
        """The id behind the name of a step in the log."""
        named = [each for each in self.trace if each.kind == "named" and each.value[0] == name]
        return named[-1].name if named else name.replace("/", ".")

    def note(self, kind, name="", value=None, path=None):
        """What a person or the host did."""
        with self.lock:
            self.record(Record(0, kind, name, value, path))

    def since_last_call(self, *kinds):
        calls = [index for index, record in enumerate(self.trace) if record.kind == "called"]
        return [record for record in self.trace[calls[-1] :] if record.kind in kinds]

    def __str__(self):
        lines = [" ".join(map(str, record[:4])) for record in self.trace if record.kind != "named"]
        return "\n".join(
            [
                f"seed {self.seed}, {self.fate}, {self.edit=}",
                str(self.original or self.root),
                *lines,
            ]
        )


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
            self.record("named", node.id, [self.run.current_step, "may_wait" in node.options])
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
        if name not in self.program.answered:
            self.program.soon(self.rng.choice([0, 0.003, 0.01]), partial(send, self.program, name))

    def post_soon(self, name, topic):
        if name not in self.program.answered:
            self.program.answered.add(name)
            self.program.soon(self.rng.choice([0, 0.003, 0.01]), partial(post, self.program, topic))

    def topic_of(self, node):
        return f"g{self.program.seed} {node.id}"

    def question(self, node, ask):
        return f"{ask}?" if self.program.edit == ("other question", node.id) else ask

    async def before(self, lane, node):
        if self.program.edit == ("new step", node.id):
            await lane.do("step", "new", self.record, "began", "new", False, {})
        elif self.program.edit == ("early return", node.id):
            raise Returned

    async def play(self, is_async):
        try:
            path = await self._play_or_clean_up(Lane(self, is_async))
        except Returned:
            path = {}
        except Exception as error:
            self.record("raised", "", failures_in(error))
            raise
        return self.run.again(path) if self.program.fate == "again" else path

    async def _play_or_clean_up(self, lane):
        try:
            return await lane.play(self.program.root, {})
        except Exception as error:
            if all(isinstance(each, Cancelled) for each in leaves_of(error)):
                await lane.play(self.program.clean_up, {"cancelled": True})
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
        await program.graph.send(program.work_id, name, f"answer {program.rng.random():.6f}")


async def post(program, topic):
    async with program.posting:
        if program.outcome != "ended":
            program.note("posted", topic or "", value := f"message {len(program.trace)}")
            with contextlib.suppress(GraphError):  # The run has failed.
                await (program.system.post(topic, value) if topic else program.handle.post(value))


async def attend(program):
    """Do what the run waits for, until it has ended or waits only at its last point."""
    graph = program.graph
    while True:
        await graph.reconcile_and_wait()
        work = await graph.work(program.work_id)
        reason = work.deferred and work.deferred.reason
        if work.state in ("completed", "failed", "stopped"):
            return work
        assert reason != "path_changed", f"the guard fired on unchanged code: {work.deferred}"
        if reason == "replay_confirm_required":
            await find_out(program, work.interrupted_steps)
            continue
        nodes = {node.id: node for node in program.root.walk()}
        ids = {name: program.node_of(name) for name in work.unanswered}
        names = [name for name in ids if nodes[ids[name]].options["by"] != "timeout"]
        for name in names:
            program.note("shown", ids[name])
        if others := [name for name in names if name != program.last.id]:
            for name in program.rng.sample(others, program.rng.randint(1, len(others))):
                await send(program, name)
        elif work.deferred and work.deferred.waiting_for == (program.last.id,) and names:
            if program.outcome == "unfinished":
                return work
            await send(program, program.last.id)
        elif reason == "message_awaited":
            receive = program.rng.choice(work.deferred.waiting_for).rpartition("#")[0]
            await post(program, receive.partition(":")[2] or None)
        else:
            await asyncio.sleep(0.01)


async def find_out(program, names):
    """A person looks at what a confirm step really did."""
    program.note("looked_into")
    for name in names:
        id = program.node_of(name)
        ends = [each.value for each in program.trace if (each.kind, each.name) == ("ended", id)]
        if ends and "#" in ends[-1]:
            await program.graph.resolve(program.work_id, ends[-1], step=name)
            return
    for name in names:
        program.note("confirmed", program.node_of(name))
    await program.graph.confirm_replay(program.work_id)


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
    while (work := await program.graph.work(program.work_id)).state == "running":
        await program.graph.reconcile_and_wait()  # A late answer has woken it again.
    effects = [record for record in program.trace[start:] if record.kind == "began"]
    assert not effects, f"an edited agent had an effect: {effects}"
    assert work.deferred, f"an edit went unnoticed, and the work is {work.state}"
    assert work.deferred.reason == "path_changed", f"an edit went unnoticed: {work.deferred}"
    del program.trace[start:]
    program.edit, program.outcome = None, "edited"
    await program.graph.wake()


async def conclude(program, work):
    async with program.posting:
        program.outcome = "ended"
    if work.state == "stopped":
        program.note("stopped", value=any(each.kind == "called" for each in program.trace))
    elif work.state == "failed":
        assert "stands" in work.error.message, f"it failed with {work.error}"
        failures = program.since_last_call("raised")
        program.note("failed_for_good", value=[name for each in failures for name in each.value])
    elif program.fate == "again":
        await program.handle.send("drain")
        path, left = await program.handle.result()
        program.note("completed", path=path)
        program.note("drained", value=left, path=path)
    else:
        program.note("completed", path=await program.handle.result())
    program.outcome = work.state


async def drain(program, lane):
    """The run's next graph takes the messages that the first has left."""
    await lane.do("wait", "drain")
    left = {each.name: [] for each in program.trace if each.kind == "posted"}
    for topic, messages in left.items():
        with contextlib.suppress(TimeoutError):
            while True:
                messages.append(await lane.do("receive", topic or None, timeout=0))
    return [lane.attempt.run.args, left]


async def fork_of(program):
    """It has the outcomes of the steps before the one that it is forked from."""
    fork = Program(program.seed)
    fork.id, fork.deployed_at, fork.fate = f"{program.id} fork", 0, "none"
    fork.calls.update(program.calls)
    fork.outcome, fork.original = "answered", program
    steps = (await program.graph.work(program.work_id)).steps
    return fork, program.rng.choice([*steps, program.last.id])


async def run_programs(log_path, programs, own_executor=False, edits=True):
    """Gives the faults, each with its program. Without `edits`, runs have no other fate either."""
    by_id, loop = {each.id: each for each in programs}, asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(10 * len(programs)))
    faults = {}

    async def play(run, is_async):
        program = by_id[run.graph_id.partition("~")[0]]
        if run.args is not None:
            return await drain(program, Lane(SimpleNamespace(run=run), is_async))
        return await Attempt(program, run).play(is_async)

    @agent(retry=Retry(50, delay=0))
    def plain(run, path=None):
        return complete(play(run, is_async=False))

    @agent(retry=Retry(50, delay=0))
    async def awaited(run, path=None):
        return await play(run, is_async=True)

    def place(program):
        program.system, program.graph, program.loop = system, system.graph(program.id), loop
        program.answers, program.posting = [], asyncio.Lock()
        program.handle = AsyncHandle(Handle(system._backend, program.id, lambda _: None))
        by_id[program.id] = program

    async def start(program):
        place(program)
        if not edits:
            program.fate, program.cancelled_at = "none", None
        await system.start(agents[program.work_id], id=program.id)
        if (work := await attend(program)).state != "pending":
            await conclude(program, work)

    async def finish(program):
        if program.outcome == "unfinished":
            if edits and program.fate != "cancel":
                await try_an_edit(program)
            program.outcome = "answered"
            await conclude(program, await attend(program))
        await asyncio.gather(*program.answers)

    async def fork(program):
        if (program.fate, program.outcome) != ("fork", "completed"):
            return
        copy, step = await fork_of(program)
        place(copy)
        await program.handle.fork(step, id=copy.id)
        frames = (frame for page in system.log.frame_pages(copy.id) for frame in page)
        kept = [each for frame in frames for each in frame.events if isinstance(each, Inherited)]
        got = {each.name: each.value for each in program.trace if each.kind.startswith("got")}
        ids = [
            program.node_of(each.name) for each in kept if each.kind not in ("patch", "given_up")
        ]
        with copy.lock:
            copy.trace[:0] = [Record(0, "inherited", id, got[id]) for id in ids if id in got]
        try:
            await conclude(copy, await attend(copy))
        except AssertionError as error:
            faults[copy] = [f"forked from {step}, {error}"]
        await asyncio.gather(*copy.answers)

    async def watch(phase, program):
        try:
            await phase(program)
        except (AssertionError, asyncio.CancelledError) as error:
            faults[program] = [f"{error}" or f"it hangs in {phase.__name__}"]

    agents = {"plain": plain, "awaited": awaited, "echo": lambda run: run.instruction}
    options = {"executor": ThreadExecutor(agents)} if own_executor else {"agents": agents}
    async with AsyncSystem(log_path, max_concurrency=2 * len(programs), **options) as system:
        # The guard waits for any thread that may be the agent's, so edits come once all are idle.
        for phase in (start, finish, fork):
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
    found = {each: faults_in(each.trace) + faults.get(each, []) for each in by_id.values()}
    return [f"{'; '.join(each)}\n{program}" for program, each in found.items() if each]
