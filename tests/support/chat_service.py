"""examples/chat.py under uvicorn, and a browser's side of it."""

import json
import re
import time
from contextlib import contextmanager
from typing import NamedTuple

import httpx
from support import PATIENCE
from support.hosting import REPOSITORY


class Event(NamedTuple):
    id: int
    kind: str
    value: object


def eventually(look):
    deadline = time.monotonic() + PATIENCE
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


@contextmanager
def serving(start_python, log_path, workers=1, **env):
    """Gives the server's process and its address."""
    app = ["--app-dir", REPOSITORY / "examples", "chat:app", "--workers", workers]
    options = ["--port", 0, "--no-access-log", "--timeout-graceful-shutdown", 5]
    # Uvicorn waits this long for a worker that starts slowly, or that is killed as it is pinged.
    env |= {"CHAT_STATE": str(log_path), "UVICORN_TIMEOUT_WORKER_HEALTHCHECK": "15"}
    host = start_python("-m", "uvicorn", *app, *options, env=env)

    def address():
        assert host.process.poll() is None, host.stderr
        is_ready = host.stderr.count("Application startup complete") == workers
        return is_ready and re.search(r"http://127\.0\.0\.1:\d+(?= )", host.stderr)

    try:
        yield host, eventually(address)[0]
    finally:
        host.process.terminate()  # Unlike a kill, this ends the workers too.
        host.wait()
    assert "Traceback" not in host.stderr


def http_client(url):
    # There is no TLS here, and loading certificates is slow.
    return httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False)


def events_in(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    fields = (line.partition(": ")[2] for line in response.iter_lines() if line)
    for id, kind, data in zip(fields, fields, fields, strict=True):
        yield Event(int(id), kind, json.loads(data))


def read_on(http, chat, seen, until="emitted"):
    """Adds the events after `seen` to it, up to one of that kind, and gives that one's value."""
    headers = {"Last-Event-ID": str(seen[-1].id)} if seen else {}
    with http.stream("GET", f"{chat}/events", headers=headers) as response:
        for event in events_in(response):
            seen.append(event)
            if event.kind == until:
                return event.value
    return None


def text_of(events):
    """What a browser shows of the partial text."""
    retracted = {at for e in events if e.kind == "retracted" for at in e.value["positions"]}
    return "".join(e.value for e in events if e.kind == "partial" and e.id not in retracted)
