"""The example under `uvicorn --workers 3`, with requests arriving while its leader is killed.

GRAPHFOLD_LEADER_KILLS sets how often.
"""

import contextlib
import itertools
import json
import os
import random
import re
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support import PATIENCE
from support.hosting import REPOSITORY, events_of

from graphfold.actors import connect
from graphfold.actors.protocol import wire as protocol
from graphfold.actors.runtime.sockets import dial
from graphfold.projections import verify

KILLS = int(os.environ.get("GRAPHFOLD_LEADER_KILLS", "2"))
USERS = 2
TEXT = "Dear team, here is the news about {}."


def eventually(look):
    deadline = time.monotonic() + PATIENCE
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


@pytest.fixture
def server(start_python, log_path):
    app = ["--app-dir", REPOSITORY / "examples", "approvals_app:app"]
    options = ["--workers", 3, "--port", 0, "--no-access-log", "--timeout-graceful-shutdown", 5]
    # Uvicorn waits this long for a worker that starts slowly, or that is killed as it is pinged.
    env = {"APPROVALS_STATE": str(log_path), "UVICORN_TIMEOUT_WORKER_HEALTHCHECK": "15"}
    host = start_python("-m", "uvicorn", *app, *options, env=env)
    try:
        eventually(lambda: host.stderr.count("Application startup complete") == 3)
        yield host, re.search(r"http://127\.0\.0\.1:\d+", host.stderr)[0]
    finally:
        host.process.terminate()  # Unlike a kill, this ends the workers too.
        host.wait()
        (log_path.parent / "server.txt").write_text(host.stderr)


def http_client(url):
    # There is no TLS here, and loading certificates is slow.
    return httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False)


class User:
    """Sends a request again only if its own worker died under it."""

    def __init__(self, url):
        self.http = http_client(url)
        self.requests = self.cut_off = 0

    def request(self, method, path, body=None):
        """The response, and whether it is to the first try."""
        for tries in range(100):
            self.requests += 1
            try:
                return self.http.request(method, path, json=body), tries == 0
            except (httpx.NetworkError, httpx.RemoteProtocolError):
                self.cut_off += 1
        raise AssertionError(f"no worker answers {path}")

    def create(self, name):
        body = {"topic": name, "audience": None}
        response, is_first = self.request("PUT", f"/messages/{name}", body)
        assert response.status_code == 202, response.text
        assert response.json()["created"] or not is_first

    def answer_and_approve(self, name):
        path, by = f"/messages/{name}", {"by": name}
        response, _ = self.request("POST", f"{path}/answers/audience", {**by, "value": "team"})
        assert response.status_code == 204, response.text
        eventually(lambda: self.request("GET", path)[0].json()["draft"] == "completed")
        response, _ = self.request("POST", f"{path}/approve", by)
        assert response.status_code == 204, response.text


@contextlib.contextmanager
def connection_to_a_follower(url, leader):
    """A connection that is kept alive stays with its worker."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with http_client(url) as http:
            if http.get("/worker").json()["pid"] != leader:
                yield http
                return
        time.sleep(0.02)
    raise AssertionError("no follower answers")


def leader_of(log_path):
    with contextlib.closing(eventually(lambda: dial(log_path))) as channel:
        return channel.receive(protocol.Hello, protocol.MAX_HELLO_BYTES).pid


def positions_until_sent(response):
    for line in response.iter_lines():
        if line.startswith("data: "):
            event = json.loads(line.removeprefix("data: "))
            yield event["position"]
            if (event["kind"], event["work_id"]) == ("completed", "send"):
                return


@pytest.mark.timeout(180 + 30 * KILLS)
def test_nothing_is_lost_or_repeated(server, log_path, tmp_path):
    host, url = server
    chance, is_over = random.Random(15), threading.Event()
    users = [User(url) for _ in range(USERS + 1)]
    names, streamed, killed = [], {}, []

    def keep_busy(number):
        for count in itertools.takewhile(lambda _: not is_over.is_set(), itertools.count()):
            names.append(name := f"user{number}-{count}")
            users[number].create(name)
            users[number].answer_and_approve(name)

    def kill_under_a_stream(name):
        names.append(name)
        users[-1].create(name)
        leader = leader_of(log_path)
        with (
            connection_to_a_follower(url, leader) as http,
            http.stream("GET", f"/messages/{name}/events") as response,
        ):
            time.sleep(chance.random() / 10)  # So that kills fall on every stage of the others.
            os.kill(leader, signal.SIGKILL)
            killed.append(leader)
            users[-1].answer_and_approve(name)
            streamed[name] = list(positions_until_sent(response))

    with ThreadPoolExecutor(USERS) as pool:
        busy = [pool.submit(keep_busy, number) for number in range(USERS)]
        try:
            for kill in range(KILLS):
                kill_under_a_stream(f"watched-{kill}")
        finally:
            is_over.set()
    for each, user in itertools.zip_longest(busy, users):
        user.http.close()
        assert each is None or each.result() is None

    with connect(log_path) as client:
        # No wait joins a drive here, so work that a takeover forgot would stay pending.
        eventually(lambda: all(client.graph(n).work("send").state == "completed" for n in names))
        calls = re.findall(r"model call (\w+) for run (\S+)", host.stderr)
        last_call = {run_id: call for call, run_id in calls}
        for name in names:
            graph = client.graph(name)
            events = events_of(graph)
            kinds = Counter(event.kind for event in events)
            once = ("schedule_updated", "step_ended", "answered", "approved")
            assert [kinds[kind] for kind in once] == [1, 1, 1, 1], name
            [step] = [event for event in events if event.kind == "step_ended"]
            assert step.value["result"]["id"] == last_call[graph.work("draft").run_id], name
            assert (tmp_path / "outbox" / graph.output("send")).read_text() == TEXT.format(name)
            if name in streamed:
                assert streamed[name] == [event.position for event in events]
        assert len(client.graph_ids()) == len(list((tmp_path / "outbox").iterdir())) == len(names)
        position = verify(client.log).position
    assert len(killed) == len(streamed) == KILLS
    # A long run uses a process id again, but never for the very next leader.
    assert all(earlier != later for earlier, later in itertools.pairwise(killed))
    assert "Traceback" not in host.stderr
    print(
        f"\n{KILLS} kills, {len(names)} messages, {position} events, "
        f"{sum(user.requests for user in users)} requests of which "
        f"{sum(user.cut_off for user in users)} were cut off, "
        f"{len(calls) - len(names)} unfinished steps run again"
    )
