"""Four processes post to conversations that use `again`, while their leader is killed.

GRAPHFOLD_MESSAGES sets the number of messages. There is a conversation for each 100, and a kill for
each 500.
"""

import os
from collections import defaultdict

import pytest
from support import PATIENCE

from graphfold.actors import agent
from graphfold.projections import verify

MESSAGES = int(os.environ.get("GRAPHFOLD_MESSAGES", "400"))
CONVERSATIONS, KILLS = max(MESSAGES // 100, 8), max(MESSAGES // 500, 4)

HOST = """
import contextlib, random, traceback
from pathlib import Path
from graphfold.actors.protocol import wire
from graphfold.actors.runtime.sockets import dial

MESSAGES, CONVERSATIONS, KILLS = map(int, sys.argv[2:])

@agent
def talk(run, heard):
    message = run.receive()
    return heard if message == "bye" else run.again([*heard, message])

def host():
    System(LOG, [talk], shared=True).serve()

def send(sender):
    chance = random.Random(sender)
    with connect(LOG) as client:
        for number in range(MESSAGES // 4):
            handle = client.start("talk", [], id=str(chance.randrange(CONVERSATIONS)))
            assert handle.post([sender, number])
            os.write(1, f"{handle.id} {sender} {number}\\n".encode())
            os.write(progress_in, b".")

def fork(function, *arguments):
    if pid := os.fork():
        return pid
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    try:
        function(*arguments)
        os._exit(0)
    finally:
        traceback.print_exc()
        os._exit(1)

def leader():
    while not (channel := dial(Path(LOG))):
        time.sleep(0.005)
    with contextlib.closing(channel):
        return channel.receive(wire.Hello, wire.MAX_HELLO_BYTES).pid

def kill(pid):
    os.kill(pid, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
    hosts.remove(pid)

progress_out, progress_in = os.pipe()
hosts = [fork(host), fork(host)]
leader()
senders = [fork(send, sender) for sender in range(4)]
for _ in range(KILLS):
    for _ in range(MESSAGES // (KILLS + 1)):
        os.read(progress_out, 1)
    kill(leader())
    hosts.append(fork(host))
assert [os.waitpid(pid, 0)[1] for pid in senders] == [0] * 4
for pid in list(hosts):
    kill(pid)
"""


@agent
def talk(run, heard):
    message = run.receive()
    return heard if message == "bye" else run.again([*heard, message])


@pytest.mark.timeout(180 + MESSAGES // 10)
def test_each_acknowledged_message_is_taken_once_in_its_senders_order(start_host, open_system):
    host = start_host(HOST, MESSAGES, CONVERSATIONS, KILLS)
    posted = defaultdict(list)
    for line in host.output().splitlines():
        run, sender, number = line.split()
        posted[run].append([int(sender), int(number)])
    assert (sum(map(len, posted.values())), host.stderr) == (MESSAGES, "")

    system = open_system([talk])
    for run, messages in posted.items():
        system.handle(run).post("bye")
        heard = system.handle(run).result(PATIENCE)
        assert sorted(heard, key=lambda message: message[0]) == sorted(messages)
    print(f"\n{KILLS} leaders killed, {verify(system.log).position:,} events")
