"""Two shared hosts and a client mix all features on one log, and are killed at random moments.

A feature adds a function to `OPERATIONS`. GRAPHFOLD_SHARED_KILLS sets the number of kills.
"""

import contextlib
import itertools
import json
import os
import random
import re
import select
import shutil
import signal
import threading
import time
import traceback
from collections import Counter

import pytest
from faults.processes import PATIENCE, Child, await_parent
from faults.soak_agents import AGENTS, join_the_witness, tell
from support.audit import cli
from support.data_files import faults_in, is_short
from support.erasure import files_with
from support.hosting import drive

from graphfold.actors import System, Work, connect
from graphfold.actors.remote.hostless import compact_log
from graphfold.eventlog import EventLog, GraphError
from graphfold.eventlog.transfer import backup
from graphfold.projections import verify
from graphfold.projections.reindex import index_segments

KILLS = int(os.environ.get("GRAPHFOLD_SHARED_KILLS", "6"))
ROLES = ("host-a", "host-b", "client")
THREADS = 3
BUDGET = 2


class Caller:
    """One operation's means. Its work has the id `w`, and in the end gives `text`."""

    def __init__(self, client, name, folder):
        self.client, self.name, self.folder = client, name, folder
        self.graph = client.graph(name)
        self.chance = random.Random(name)
        self.text = text_of(name)
        self._numbers = itertools.count()

    def write(self, method, *arguments, **options):
        """Its `by` is unique, and must be in the log exactly once if the call returns."""
        by = f"call/{self.name}/{next(self._numbers)}"
        result = method(*arguments, by=by, **options)
        tell("acknowledged", by)
        return result

    def add(self, agent, args=None):
        self.write(self.graph.schedule_update, [Work("w", agent, self.text, args=args)])

    def answer(self, value):
        self.write(self.graph.send, "w", "question", value)

    def drive(self, status):
        result = self.graph.reconcile_and_wait()
        assert result.status == status, result
        return result

    def finish(self):
        self.drive("reconciled")
        assert self.graph.output("w") == self.text


def text_of(graph_id):
    chance = random.Random(graph_id)
    return chance.randbytes(round(5000 ** chance.random())).hex()


def run_steps(caller):
    caller.add("stepping")
    caller.finish()


def answer(caller):
    caller.add("asking")
    if caller.chance.random() < 0.7:
        caller.drive("waiting")
    caller.answer(caller.text)
    caller.finish()


def stream_and_retry_a_step(caller):
    caller.add("streaming")
    caller.finish()
    assert caller.graph.streamed("w") == [caller.text]


def time_a_step_out(caller):
    caller.add("timing_out")
    caller.answer(caller.text)
    caller.finish()


def give_up(caller):
    caller.add("racing")
    caller.drive("waiting")
    assert [question.name for question in caller.graph.questions()] == ["question"]
    caller.answer(caller.text)
    caller.finish()


def set_an_answer_aside(caller):
    caller.add("typed")
    caller.answer(["no text"])
    caller.drive("waiting")
    assert caller.graph.questions()[0].rejected
    caller.answer(caller.text)
    caller.finish()


def change_the_path(caller):
    caller.add("changing", deployed := os.path.join(caller.folder, f"{caller.name}.deployed"))
    caller.drive("waiting")
    os.mknod(deployed)
    caller.answer(caller.text)
    while True:
        assert caller.drive("waiting").deferred["w"].reason == "path_changed"
        try:
            caller.write(caller.graph.confirm_replay, "w")
            break
        except GraphError as error:  # A takeover is trying it again just now.
            if error.reason != "work_not_interrupted":
                raise
    caller.finish()


def call_children(caller):
    caller.add("calling")
    caller.finish()


def redo(caller):
    run_steps(caller)
    caller.write(caller.graph.redo, "w", args=1, from_step="later-0")
    caller.finish()
    assert caller.graph.usage() == {"usd": 7}


def exhaust_a_budget(caller):
    caller.write(caller.graph.set_budget, usd=BUDGET)
    caller.add("stepping")
    caller.drive("waiting")
    assert caller.graph.usage() == {"usd": BUDGET}
    caller.write(caller.graph.set_budget, usd=None)
    caller.finish()


def pause(caller):
    caller.add(caller.chance.choice(["stepping", "calling"]))
    caller.write(caller.graph.stop)
    caller.drive("cancelled")
    caller.write(caller.graph.wake)
    caller.finish()


def forget(caller):
    caller.chance.choice([run_steps, call_children])(caller)
    assert caller.write(caller.graph.forget, caller.chance.choice(["w", None])) > 0
    assert caller.graph.work("w").erased


def compact(caller):
    """Beside whichever host leads, or alone between two of them."""
    secret = f"the secret of {caller.name}."
    caller.write(caller.graph.schedule_update, [Work("w", "stepping", secret)])
    caller.drive("reconciled")
    caller.write(caller.graph.forget)
    tell("forgotten", secret)
    path = caller.client.log.path
    compact_log(path)
    assert secret.encode() not in (path / "data.mdb").read_bytes()


def back_up(caller):
    copy = os.path.join(caller.folder, f"{caller.name}.copy")
    tip = backup.back_up(caller.client.log, copy, index_segments)
    with EventLog.open(copy, readonly=True) as log:
        assert (verify(log).head, log.copied_at) == (tip.head, tip.position)
    shutil.rmtree(copy)


def prune(caller):
    """It may take a graph from under another operation. The archive keeps the evidence."""
    idle_before = time.time() - caller.chance.choice([0, 0.2, 1])
    archive = os.path.join(caller.folder, f"{caller.name}.archive")
    for graph_id in caller.client.prune(idle_before, archive=archive):
        tell("pruned", graph_id)


# With each one's weight.
OPERATIONS = {
    run_steps: 2,
    answer: 2,
    stream_and_retry_a_step: 1,
    time_a_step_out: 1,
    give_up: 1,
    set_an_answer_aside: 1,
    change_the_path: 1,
    call_children: 2,
    redo: 2,
    exhaust_a_budget: 2,
    pause: 2,
    forget: 2,
    compact: 0.5,
    back_up: 0.3,
    prune: 1,
}


def operate(client, name, folder):
    chance = random.Random(name)
    for number in itertools.count():
        (operation,) = chance.choices(list(OPERATIONS), list(OPERATIONS.values()))
        caller = Caller(client, f"{name}-{number}-{operation.__name__}", folder)
        tell("began", caller.name)
        try:
            operation(caller)
        except GraphError as error:
            if error.reason != "graph_pruned" or caller.name not in str(error):
                raise
            tell("pruned", caller.name)
        tell("ended", caller.name, operation.__name__)


def take_part(folder, role, number):
    join_the_witness(folder)

    def fail(raised):
        traceback.print_exception(raised.exc_value)
        tell("failed", repr(raised.exc_value)[:500])

    threading.excepthook = fail
    path = os.path.join(folder, "log")
    client = connect(path) if role == "client" else System(path, AGENTS, shared=True)
    if role != "client":
        client.recover()
    tell("opened")
    for thread in range(THREADS):
        arguments = (client, f"{role}-{number}-{thread}", folder)
        threading.Thread(target=operate, args=arguments, daemon=True).start()
    await_parent()


class Witness:
    """Starts and kills the processes, and checks what they tell as it comes."""

    def __init__(self, folder):
        self.folder, self.path = folder, folder / "log"
        self.children, self.opened = {}, set()
        self.under_way, self.has_finished = {}, False
        self.receipts, self.acknowledged, self.pruned = {}, set(), set()
        self.forgotten = []
        self.ended, self.figures = Counter(), Counter()
        self._numbers, self._unread = itertools.count(), b""
        os.mkfifo(folder / "pipe")
        self._pipe = os.open(folder / "pipe", os.O_RDWR)

    def close(self):
        for child in self.children.values():
            with child:
                child.kill()
        os.close(self._pipe)

    def start_missing(self):
        for role in ROLES:
            if role not in self.children:
                self.children[role] = Child(take_part, self.folder, role, next(self._numbers))
        pids = {child.process.pid for child in self.children.values()}
        self.listen_until(lambda: pids <= self.opened, "an opening")

    def kill(self, role):
        with self.children.pop(role) as child:
            child.kill()
            assert child.process.returncode == -signal.SIGKILL
        self.opened.discard(child.process.pid)
        while self._listen(0):
            pass
        for name in [name for name, pid in self.under_way.items() if pid == child.process.pid]:
            del self.under_way[name]
            self.figures["operations cut short"] += 1
        self.figures["kills"] += 1

    def kill_all(self):
        for role in list(self.children):
            self.kill(role)

    def await_operations(self, count):
        goal = self.ended.total() + count
        self.listen_until(lambda: self.ended.total() >= goal, "every operation")

    def await_those_under_way(self):
        """Or the next kill could hide a call that hangs."""
        names = set(self.under_way)
        self.listen_until(lambda: names.isdisjoint(self.under_way), f"one of {names}")

    def finish_what_was_left(self):
        self.children["last host"] = child = Child(finish_what_was_left, self.folder)
        self.listen_until(lambda: self.has_finished, "the last host")
        child.finish()

    def listen_for(self, seconds):
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self._listen(left)

    def listen_until(self, is_done, what):
        deadline = time.monotonic() + PATIENCE
        while not is_done():
            if time.monotonic() > deadline:
                for child in self.children.values():
                    child.process.send_signal(signal.SIGUSR1)
                self._listen(1)
                pytest.fail(f"{what} hangs. Under way: {self.under_way}")
            for role, child in self.children.items():
                assert child.process.poll() is None, f"{role} ended by itself"
            self._listen(1)

    def _listen(self, timeout):
        if not select.select([self._pipe], [], [], timeout)[0]:
            return False
        *lines, self._unread = (self._unread + os.read(self._pipe, 1 << 16)).split(b"\n")
        for line in lines:
            self._hear(*json.loads(line))
        return True

    def _hear(self, pid, *message):
        match message:
            case ["opened"]:
                self.opened.add(pid)
            case ["all finished"]:
                self.has_finished = True
            case ["began", name]:
                self.under_way[name] = pid
            case ["ended", name, operation]:
                del self.under_way[name]
                self.ended[operation] += 1
                if operation == "prune":
                    EventLog.open(self.path, readonly=True).close()
                    self.figures["openings of a short file"] += is_short(self.path)
            case ["called", key]:
                assert key not in self.receipts, f"the finished step {key} ran again"
            case ["finished", key, receipt]:
                assert self.receipts.setdefault(key, receipt) == receipt, f"{key} has changed"
            case ["acknowledged", by]:
                self.acknowledged.add(by)
            case ["forgotten", secret]:
                self.forgotten.append(secret)
            case ["pruned", graph_id]:
                self.pruned.add(graph_id)
            case _:
                pytest.fail(f"process {pid}: {message}")


def finish_what_was_left(folder):
    """Whatever a killed caller left behind can still be brought to its end."""
    join_the_witness(folder)
    with System(os.path.join(folder, "log"), AGENTS) as system:
        for graph in map(system.graph, system.graph_ids()):
            if not graph.list_work().work or graph.work("w").erased:
                continue
            if graph.id.endswith("compact"):
                drive(graph)
                continue
            graph.wake()
            graph.set_budget(usd=None)
            drive(graph)
            for question in graph.questions():
                graph.send(question.work_id, question.name, text_of(graph.id))
            if any(each.reason == "path_changed" for each in drive(graph).deferred.values()):
                graph.confirm_replay("w")
            assert drive(graph).status == "reconciled", graph.id
            assert graph.output("w") == text_of(graph.id)
    tell("all finished")
    await_parent()


def calls_in(file):
    return Counter(re.findall(r'"(call/[^"]+)"', file.read_text()))


def last_frames(file):
    lines = map(json.loads, file.read_bytes().splitlines())
    return {line["graph_id"]: line for line in lines if line["type"] == "frame"}


def check_the_end(witness):
    cli("export", witness.path, "-o", export := witness.folder / "export")
    with EventLog.open(witness.path, readonly=True) as log:
        left = set(log.graph_ids())
        tombstones = {name: each for name, each in last_frames(export).items() if name not in left}
        archives = list(witness.folder.glob("*.archive"))
        found = verify(log, archives=archives)
    assert (found.unproved_graphs, found.compaction_owed) == (0, False)
    assert not [secret for secret in witness.forgotten if files_with(witness.path, secret)]
    assert witness.pruned and witness.pruned <= tombstones.keys()
    stored = Counter()
    for file in [export, *archives]:
        stored |= calls_in(file)  # A prune that was killed or outrun has archived a graph too.
    assert witness.acknowledged - stored.keys() == set()
    assert [by for by, count in stored.items() if count > 1] == []
    return found


@pytest.mark.timeout(180 + 5 * KILLS)
def test_nothing_is_lost_repeated_stuck_or_refused(tmp_path):
    chance = random.Random(23)
    with contextlib.closing(Witness(tmp_path)) as witness:
        while witness.figures["kills"] < KILLS or len(witness.ended) < len(OPERATIONS):
            witness.start_missing()
            witness.await_operations(chance.randint(1, 40))
            for role in chance.sample(ROLES, chance.choice([1, 1, 1, 2, 2, 3])):
                witness.listen_for(chance.random() * 0.03)
                witness.kill(role)
            if not witness.children:
                assert faults_in(witness.path) == []
                cli(chance.choice(["verify", "compact"]), witness.path)
            elif witness.children.keys() == {"client"}:
                witness.start_missing()  # Its drives wait for a host.
            witness.await_those_under_way()
        witness.kill_all()
        assert faults_in(witness.path) == []
        witness.finish_what_was_left()
    found = check_the_end(witness)
    print(
        f"\n{dict(witness.figures)}\nended: {dict(witness.ended)}\n{len(witness.receipts)} steps, "
        f"{len(witness.acknowledged)} acknowledged writes, {found.pruned_graphs} pruned graphs, "
        f"{found.position} events"
    )
