"""Clients that are slow, dead, wrong or not allowed harm neither the leader nor the others."""

import asyncio
import contextlib
import os
import random
import socket
import stat
import tempfile
from pathlib import Path

import pytest
from support import PATIENCE
from support.hosting import drive, until_cancelled

from graphfold.actors import System, Work, connect, connect_async
from graphfold.actors.protocol import wire as p
from graphfold.actors.protocol.commands import Update
from graphfold.actors.protocol.work import encode_update
from graphfold.actors.remote import server
from graphfold.actors.runtime.sockets import dial
from graphfold.eventlog import GraphError
from graphfold.projections import verify

AGENTS = {"echo": lambda run: run.args}
HELLO = p.pack(p.Hello(p.PROTOCOL, 0))
NOBODY = 65534


@pytest.fixture
def log_path():
    """Short enough for a plain socket to reach."""
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        yield Path(directory, "log")


@pytest.fixture
def leader(open_system):
    return open_system(AGENTS, shared=True)


def framed(data):
    return len(data).to_bytes(4) + data


def write_of(work_id):
    command = Update(encode_update([Work(work_id, "echo", args="x" * 50)]))
    return p.pack(p.Numbered(0, p.Submit(["unruly"], command, True, p.new_receipt())))


@contextlib.contextmanager
def raw(log_path):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(log_path / "leader.sock"))
        client.settimeout(PATIENCE)
        yield client


def check_it_serves(leader, log_path):
    with connect(log_path) as client:
        assert drive(client.graph("g"), Work("a", "echo")).status == "reconciled"
    assert leader.is_leader
    verify(leader.log)


def test_garbage_ends_only_its_own_connection(leader, log_path):
    chance = random.Random(1)
    cut = [write_of("w")[: chance.randrange(len(write_of("w")))] for _ in range(30)]
    after_hello = [*map(framed, cut), framed(b""), framed(HELLO), b"\x7f\xff\xff\xff"]
    after_hello.append(framed(p.pack(p.Response(0, chance.randbytes(100)))))
    for garbage in [b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 12, b"\x80" * 12] + [
        framed(HELLO) + data for data in after_hello
    ]:
        with raw(log_path) as client, contextlib.suppress(ConnectionError):
            client.sendall(garbage)
            while client.recv(1000):  # Until the leader hangs up.
                pass

    assert leader.log.position == 0
    check_it_serves(leader, log_path)


def test_clients_that_stall_or_never_read_hold_up_nobody(leader, log_path):
    question = framed(p.pack(p.Numbered(0, p.Summarize("g"))))
    with raw(log_path), raw(log_path) as halfway, raw(log_path) as deaf:
        halfway.sendall(framed(HELLO) + framed(write_of("w"))[:40])
        deaf.sendall(framed(HELLO))
        deaf.settimeout(0.3)
        with pytest.raises(TimeoutError):  # The leader stops reading, and so keeps no backlog.
            while True:
                deaf.sendall(question * 100)

        check_it_serves(leader, log_path)
        leader.close()


def test_a_write_outlives_the_client_that_sent_it(leader, log_path):
    with leader.graph("unruly").subscribe() as events:
        with raw(log_path) as client:
            client.recv(1000)
            client.sendall(framed(HELLO) + framed(write_of("w")))
        assert events.get(PATIENCE).work_id == "w"
    check_it_serves(leader, log_path)


def test_a_call_that_is_too_large_is_refused_before_it_is_sent(leader, log_path, monkeypatch):
    monkeypatch.setattr(p, "MAX_REQUEST_BYTES", 10_000)
    with connect(log_path) as client:
        with pytest.raises(GraphError, match="over the limit of 10,000") as refusal:
            client.graph("g").schedule_update([Work("a", "echo", "x" * 10_000)])
        assert refusal.value.reason == "message_too_large"
        assert client.graph("g").schedule_update([Work("a", "echo", "x" * 9_000)]).created


def test_a_client_too_many_is_told_so(leader, log_path, monkeypatch):
    monkeypatch.setattr(server, "MAX_CLIENTS", 2)
    with connect(log_path) as first, connect(log_path) as second:
        first.graph("g").wake()
        with pytest.raises(GraphError) as refusal:
            second.graph("g").wake()
    assert refusal.value.reason == "too_many_clients"


def test_another_release_is_named(start_host, log_path):
    host = start_host("""
        from graphfold.actors.protocol import wire as protocol
        protocol.PROTOCOL += 1
        system = System(LOG, shared=True)
        print("leading")
        sys.stdin.read()
    """)
    assert host.line() == "leading"

    with connect(log_path) as client:
        for call in (client.graph("g").stop, lambda: System(log_path, shared=True)):
            with pytest.raises(GraphError, match=f"process {host.process.pid}") as refusal:
                call()
            assert refusal.value.reason == "release_mismatch"
        assert client.log.position == 0


def test_the_socket_has_the_access_of_the_logs_file(open_system, log_path):
    previous = os.umask(0)
    try:
        open_system(shared=True)
    finally:
        os.umask(previous)
    assert stat.S_IMODE((log_path / "leader.sock").stat().st_mode) == 0o600

    (log_path / "data.mdb").chmod(0o664)
    open_system(shared=True)

    assert stat.S_IMODE((log_path / "leader.sock").stat().st_mode) == 0o664


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_user_who_may_only_read_the_log_cannot_connect(open_system, log_path, start_host):
    open_system().close()
    for path, mode in ((log_path.parent, 0o755), (log_path, 0o755), (log_path / "data.mdb", 0o644)):
        path.chmod(mode)
    open_system(shared=True)
    dial(log_path).close()

    host = start_host(f"""
        from pathlib import Path
        from graphfold.actors.runtime.sockets import dial
        os.setgroups([]); os.setgid({NOBODY}); os.setuid({NOBODY})
        open(LOG + "/data.mdb").close()
        try:
            dial(Path(LOG))
        except PermissionError:
            print("refused")
    """)

    assert host.output() == "refused\n"


def test_a_wait_too_many_is_refused_and_one_that_was_given_up_makes_room(
    open_system, log_path, monkeypatch
):
    monkeypatch.setattr(server, "MAX_OPEN_WAITS", 1)
    open_system({"hold": until_cancelled}, shared=True)

    async def main():
        async with connect_async(log_path) as client:
            graph = client.graph("g")
            await graph.schedule_update([Work("a", "hold")])
            for _ in range(2):
                waits = [graph.reconcile_and_wait(timeout) for timeout in (0.05, PATIENCE)]
                first, second = await asyncio.gather(*waits, return_exceptions=True)
                assert (type(first), second.reason) == (TimeoutError, "too_many_waits")

    asyncio.run(main())
