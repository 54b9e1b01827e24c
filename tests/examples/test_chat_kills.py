"""The example under `uvicorn --workers 3`, with requests arriving while its leader is killed.

GRAPHFOLD_LEADER_KILLS sets how often.
"""

import contextlib
import itertools
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support import PATIENCE
from support.chat_service import events_in, eventually, http_client, read_on, serving, text_of

from graphfold.actors import connect
from graphfold.actors.protocol import wire as protocol
from graphfold.actors.runtime.sockets import dial
from graphfold.projections import verify

KILLS = int(os.environ.get("GRAPHFOLD_LEADER_KILLS", "2"))
USERS = 2


class User:
    """Sends a request again only if its own worker died under it."""

    def __init__(self, url):
        self.http = http_client(url)
        self.requests = self.cut_off = 0

    def insist(self, call, *arguments, **options):
        for _ in range(100):
            self.requests += 1
            try:
                return call(*arguments, **options)
            except (httpx.NetworkError, httpx.RemoteProtocolError):
                self.cut_off += 1
        raise AssertionError(f"no worker answers {arguments}")

    def post(self, path, **body):
        response = self.insist(self.http.post, path, json=body)
        assert response.is_success, response.text

    def approve_and_pay(self, chat):
        """Gives the order, and every event of the chat."""
        seen = []
        order = self.insist(read_on, self.http, chat, seen)["order"]
        self.post(f"{chat}/approval", order=order, by="bo", ok=True)
        self.post("/payments", order=order, event="paid")
        for _ in range(2):
            self.insist(read_on, self.http, chat, seen)
        return order, seen


@contextlib.contextmanager
def connection_to_a_follower(url, leader):
    """A connection that is kept alive stays with its worker."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with http_client(url) as http:
            if http.get("/health").json()["pid"] != leader:
                yield http
                return
        time.sleep(0.02)
    raise AssertionError("no follower answers")


def leader_of(log_path):
    with contextlib.closing(eventually(lambda: dial(log_path))) as channel:
        return channel.receive(protocol.Hello, protocol.MAX_HELLO_BYTES).pid


@pytest.mark.timeout(180 + 30 * KILLS)
def test_nothing_is_lost_or_repeated(start_python, log_path, tmp_path):
    chance, is_over, booked, killed = random.Random(15), threading.Event(), {}, []

    def keep_busy(number):
        for count in itertools.takewhile(lambda _: not is_over.is_set(), itertools.count()):
            chat = f"/acme/chats/user{number}-{count}"
            users[number].post(chat, text="The suite.", key="1")
            booked[chat] = users[number].approve_and_pay(chat)

    def kill_under_a_stream(chat):
        users[-1].post(chat, text="The suite.", key="1")
        leader = leader_of(log_path)
        with (
            connection_to_a_follower(url, leader) as http,
            http.stream("GET", f"{chat}/events") as response,
        ):
            time.sleep(chance.random() / 10)  # So that kills fall on every stage of the others.
            os.kill(leader, signal.SIGKILL)
            killed.append(leader)
            _, seen = booked[chat] = users[-1].approve_and_pay(chat)
            assert list(itertools.islice(events_in(response), len(seen))) == seen

    with serving(start_python, log_path, workers=3) as (_, url), connect(log_path) as client:
        users = [User(url) for _ in range(USERS + 1)]
        with ThreadPoolExecutor(USERS) as pool:
            busy = [pool.submit(keep_busy, number) for number in range(USERS)]
            try:
                for kill in range(KILLS):
                    kill_under_a_stream(f"/acme/chats/watched-{kill}")
            finally:
                is_over.set()
        for each, user in itertools.zip_longest(busy, users):
            user.http.close()
            assert each is None or each.result() is None

        for chat, (order, seen) in booked.items():
            reply = f"The suite is booked and paid, as order {order}."
            awaited = [{"awaits": what, "order": order} for what in ("approval", "payment")]
            assert [e.value for e in seen if e.kind == "emitted"] == [*awaited, {"reply": reply}]
            assert text_of(seen) == reply, chat
        bookings = {path.name: path.read_text() for path in (tmp_path / "bookings").iterdir()}
        assert bookings == {order: "suite paid" for order, _ in booked.values()}
        eventually(lambda: client.stats().waiting["message_awaited"] == len(booked))
        position = verify(client.log).position
    # A long run uses a process id again, but never for the very next leader.
    assert all(earlier != later for earlier, later in itertools.pairwise(killed))
    print(
        f"\n{KILLS} kills, {len(booked)} bookings, {position} events, "
        f"{sum(user.requests for user in users)} requests of which "
        f"{sum(user.cut_off for user in users)} were cut off"
    )
