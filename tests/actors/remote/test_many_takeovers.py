"""Leaders are killed at random moments, and some followers while they take over.

Workers are forked, so a kill costs little. GRAPHFOLD_TAKEOVERS sets how many there are.
"""

import os
from collections import Counter

import pytest
from support.hosting import drive, events_of

from graphfold.projections import verify

KILLS = int(os.environ.get("GRAPHFOLD_TAKEOVERS", "8"))

HOST = """
import contextlib, itertools, random, traceback
from pathlib import Path
from graphfold.actors.protocol import wire as protocol
from graphfold.actors.runtime.sockets import dial

def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\\n")

def step(run, name):
    say("called", run.graph_id, name, os.getpid())
    return os.getpid()

def agent(run):
    return [run.step(name, step, run, name) for name in "ab"]

def work(number):
    system = System(LOG, {"agent": agent}, shared=True)
    for count in itertools.count():
        graph = system.graph(f"{number}-{count}")
        assert graph.schedule_update([Work("w", "agent", approval=True)], key="k").created
        graph.approve("w")
        assert graph.reconcile_and_wait().status == "reconciled"
        graph.redo("w", from_step="b")  # Unlike the others, this would apply twice.
        say("acknowledged", graph.id)
        os.write(progress_in, b".")

def start(number):
    if pid := os.fork():
        return pid
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0))).start()
    try:
        work(number)
    finally:
        traceback.print_exc()
        os._exit(1)

def leader():
    while True:
        if channel := dial(Path(LOG)):
            with contextlib.closing(channel):
                return channel.receive(protocol.Hello, protocol.MAX_HELLO_BYTES).pid
        time.sleep(0.005)

def kill(pid):
    os.kill(pid, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
    workers.remove(pid)

progress_out, progress_in = os.pipe()
chance, numbers = random.Random(15), itertools.count()
workers = [start(next(numbers)) for _ in range(3)]
for _ in range(int(sys.argv[2])):
    pid = leader()
    os.read(progress_out, 1000)
    time.sleep(chance.random() * 0.05)
    kill(pid)
    if chance.random() < 0.2:
        time.sleep(chance.random() * 0.02)
        kill(chance.choice(workers))
    workers += [start(next(numbers)) for _ in range(3 - len(workers))]
for pid in list(workers):
    kill(pid)
"""


@pytest.mark.timeout(180 + 2 * KILLS)
def test_each_call_and_each_step_takes_effect_once(start_host, open_system):
    host = start_host(HOST, KILLS)
    lines = [line.split() for line in host.output().splitlines()]
    assert host.stderr == ""
    acknowledged = {line[1] for line in lines if line[0] == "acknowledged"}
    last_caller = {line[1]: int(line[3]) for line in lines if line[::2] == ["called", "a"]}

    system = open_system({"agent": lambda run: [run.step(name, int) for name in "ab"]})

    assert len(acknowledged) >= KILLS
    assert acknowledged <= set(system.graph_ids())
    for graph_id in system.graph_ids():
        graph = system.graph(graph_id)
        kinds = Counter(event.kind for event in events_of(graph))
        assert max(kinds[kind] for kind in ("schedule_updated", "approved", "redone")) == 1
        if graph_id in acknowledged:
            assert kinds["redone"] == 1
            graph.approve("w")  # A redo asks again.
            assert drive(graph).status == "reconciled"
            assert graph.output("w")[0] == last_caller[graph_id]
    position = verify(system.log).position
    print(f"\n{KILLS} leaders killed, {len(acknowledged)} rounds acknowledged, {position} events")
