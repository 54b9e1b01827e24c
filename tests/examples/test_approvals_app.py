import json
import re
import time
from contextlib import contextmanager

import httpx
import pytest
from support import PATIENCE
from support.hosting import REPOSITORY

DRAFT = "Dear all, here is the news about tides."


@pytest.fixture
def serve(start_python):
    @contextmanager
    def serve():
        host = start_python(REPOSITORY / "examples" / "approvals_app.py", "--port", 0)
        while not (address := re.search(r"http://127\.0\.0\.1:\d+ ", host.stderr)):
            assert host.process.poll() is None, host.stderr
            time.sleep(0.02)
        with httpx.Client(base_url=address[0].strip(), timeout=PATIENCE, trust_env=False) as client:
            yield host, client

    return serve


def events_until(client, name, kind, work_id, seen=()):
    """The events after `seen`, up to the named one."""
    headers = {"Last-Event-ID": str(seen[-1]["position"])} if seen else {}
    events = []
    with client.stream("GET", f"/messages/{name}/events", headers=headers) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        lines = filter(None, response.iter_lines())
        for id_line, data_line in zip(lines, lines, strict=True):
            events.append(event := json.loads(data_line.removeprefix("data: ")))
            assert id_line == f"id: {event['position']}"
            if (event["kind"], event["work_id"]) == (kind, work_id):
                return events
    raise AssertionError(f"the stream ended before any {kind} event")


def test_drafts_approvals_and_streams_carry_on_after_kills(serve, tmp_path):
    with serve() as (host, client):
        assert client.put("/messages/m", json={"topic": "tides"}).json() == {"created": True}
        seen = events_until(client, "m", "partial", "draft")
        host.kill()

    with serve() as (host, client):
        seen += events_until(client, "m", "approval_requested", "send", seen)
        host.kill()

    with serve() as (host, client):
        assert client.put("/messages/m", json={"topic": "tides"}).json() == {"created": False}
        assert client.get("/approvals").json() == [{"name": "m", "draft": DRAFT}]
        assert client.get("/messages/m/draft").json() == DRAFT
        assert not (tmp_path / "outbox").exists()
        assert client.post("/messages/m/approve", json={"by": "reviewer"}).status_code == 204
        seen += events_until(client, "m", "completed", "send", seen)
        assert seen == events_until(client, "m", "completed", "send")
        assert client.get("/approvals").json() == []
        assert client.get("/messages/m").json() == {"draft": "completed", "send": "completed"}
    assert [event["value"]["by"] for event in seen if event["kind"] == "approved"] == ["reviewer"]
    assert [path.read_text() for path in (tmp_path / "outbox").iterdir()] == [DRAFT]


def test_refusals_a_rejection_and_ctrl_c_with_a_stream_open(serve, tmp_path):
    by = {"by": "reviewer"}
    with serve() as (host, client):
        client.put("/messages/m", json={"topic": "tides\n\ndata: forged"})
        events_until(client, "m", "approval_requested", "send")
        for response, status in [
            (client.put("/messages/m", json={"topic": "moons"}), 409),
            (client.put("/messages/" + "m" * 300, json={"topic": "moons"}), 422),
            (client.get("/messages/typo/events"), 404),
            (client.get("/messages/m/events", headers={"Last-Event-ID": "-1"}), 422),
            (client.post("/messages/typo/approve", json=by), 404),
            (client.post("/messages/m/approve", json={"by": ""}), 422),
            (client.post("/messages/m/approve", json={**by, "reason": "r" * 5000}), 422),
            (client.post("/messages/m/reject", json=by), 204),
            (client.post("/messages/m/approve", json=by), 409),
        ]:
            assert response.status_code == status, (response.request, response.text)
        with client.stream("GET", "/messages/m/events"):
            assert host.interrupt() == 0
        assert "Traceback" not in host.stderr

    with serve() as (host, client):
        assert client.get("/messages/m").json() == {"draft": "completed", "send": "stopped"}
    assert not (tmp_path / "outbox").exists()


def test_a_question_is_listed_and_answered_through_another_worker(serve):
    with serve() as (_, leader), serve() as (_, follower):
        assert [each.get("/worker").json()["is_leader"] for each in (leader, follower)] == [1, 0]
        follower.put("/messages/m", json={"topic": "tides", "audience": None})
        events_until(follower, "m", "attempt_suspended", "draft")
        asked = {"name": "m", "question": "audience", "ask": "Who is it for?"}
        assert follower.get("/questions").json() == [asked]

        for value, status in (("all", 204), ("some", 409)):
            answer = {"by": "ann", "value": value}
            assert follower.post("/messages/m/answers/audience", json=answer).status_code == status

        events_until(follower, "m", "approval_requested", "send")
        assert leader.get("/approvals").json() == [{"name": "m", "draft": DRAFT}]
        assert leader.get("/questions").json() == []
