"""examples/chat.py as a real process."""

import sys
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
from support.chat_server import tool_results
from support.chat_service import eventually, http_client, read_on, serving, text_of
from support.hosting import REPOSITORY

from graphfold.actors import FakeClock, connect
from graphfold.projections import verify

ANN, BEN = "/acme/chats/ann", "/acme/chats/ben"
OFFER = "We have a single, a double and a suite. Which shall I book for you?"


@pytest.fixture
def serve(start_python, log_path):
    @contextmanager
    def serve(**env):
        with serving(start_python, log_path, **env) as (host, url), http_client(url) as http:
            yield host, http

    return serve


@pytest.fixture
def bookings(tmp_path):
    return lambda: {path.name: path.read_text() for path in (tmp_path / "bookings").iterdir()}


def test_a_reply_a_booking_and_a_cancellation_outlast_kills(serve, bookings, log_path):
    ann, ben = [], []
    with serve() as (host, http):
        http.post(BEN, json={"text": "A double, please."})
        held = read_on(http, BEN, ben)["order"]
        assert http.post(ANN, json={"text": "Hello", "key": "1"}).json() == {"is_new": True}
        read_on(http, ANN, ann, "partial")
        host.kill()

    with serve() as (host, http):
        assert http.post(ANN, json={"text": "Hello", "key": "1"}).json() == {"is_new": False}
        assert (read_on(http, ANN, ann), text_of(ann)) == ({"reply": OFFER}, OFFER)
        http.post(ANN, json={"text": "The suite."})
        order = read_on(http, ANN, ann)["order"]
        asked = {"chat": "ann", "order": order, "room": "suite", "price": 400}
        assert eventually(lambda: http.get("/acme/approvals").json()) == [asked]
        assert http.get("/globex/approvals").json() == []
        assert bookings() == {order: "suite held", held: "double held"}
        for _ in range(2):  # Early, and twice.
            assert http.post("/payments", json={"order": order, "event": "e"}).status_code == 204
        assert http.delete(BEN).status_code == 202
        host.kill()

    with serve() as (host, http):
        http.post(f"{ANN}/approval", json={"order": order, "by": "bo", "ok": True})
        assert read_on(http, ANN, ann) == {"awaits": "payment", "order": order}
        assert read_on(http, ANN, ann)["reply"].startswith("The suite is booked and paid")
        assert read_on(http, BEN, ben) is None
        assert bookings() == {order: "suite paid", held: "double freed"}
        afresh = []
        for _ in range(4):
            read_on(http, ANN, afresh)
        assert afresh == ann
        for response, status in [
            (http.post(BEN, json={"text": "Hello?"}), 409),
            (http.get("/globex/chats/ann/events"), 404),
            (http.post("/other/chats/ann", json={"text": "Hello"}), 422),
            (http.post(ANN + "n" * 300, json={"text": "Hello"}), 422),
            (http.get(f"{ANN}/events", headers={"Last-Event-ID": "-1"}), 422),
        ]:
            assert response.status_code == status, (response.request, response.text)
    with connect(log_path) as client:
        assert (client.handle("acme.ben").state(), verify(client.log).graphs > 2) == (
            "cancelled",
            True,
        )


def test_it_talks_to_an_endpoint_that_fails_and_calls_tools_badly(serve, chat, bookings):
    calls = [("book", {"room": "attic"}), ("book", {"room": "suite"})]
    replies, seen = [429, calls, "Sorry,\n\ndata: no.", 401, "Hello again."], []
    chat.reply = lambda request: replies.pop(0)
    with serve(CHAT_MODEL="mock") as (_, http):
        http.post(ANN, json={"text": "Any room."})
        order = read_on(http, ANN, seen)["order"]
        http.post(f"{ANN}/approval", json={"order": order, "by": "bo", "ok": False})
        assert read_on(http, ANN, seen)["reply"] == text_of(seen) == "Sorry,\n\ndata: no."
        for text, reply in [("Well?", "Something went wrong"), ("And now?", "Hello again.")]:
            http.post(ANN, json={"text": text})
            assert read_on(http, ANN, seen)["reply"].startswith(reply)
        assert http.get("/acme/usage").json() == {"tokens": 36}
    assert [text[:13] for text in tool_results(chat.requests[2])] == [
        "There is no s",
        "The manager d",
    ]
    assert set(chat.requests[2]["messages"][2]["tool_calls"][0]) == {"id", "type", "function"}
    assert (len(chat.requests[-1]["messages"]), bookings()) == (6, {order: "suite freed"})


def test_a_budget_holds_one_tenant_and_nights_prune_old_turns(open_system, log_path, monkeypatch):
    monkeypatch.chdir(log_path.parent)
    monkeypatch.setenv("CHAT_STATE", str(log_path))
    monkeypatch.syspath_prepend(REPOSITORY / "examples")
    monkeypatch.delitem(sys.modules, "chat", raising=False)
    import chat as example

    clock = FakeClock(datetime(2030, 1, 15, tzinfo=UTC))
    system = open_system(example.AGENTS, clock=clock, shared=True)
    system.set_budget({"tenant": "globex"}, per="month", tokens=1)
    system.recover()
    chats = {t: system.start(example.chat, labels={"tenant": t}) for t in ("acme", "globex")}
    for handle in chats.values():
        handle.post("A single.")
    clock.advance(timedelta(hours=2))
    held = system.find(waiting="budget_exhausted").items
    assert [each.id for each in held] == [chats["globex"].id]
    assert {path.read_text() for path in (log_path.parent / "bookings").iterdir()} == {
        "single freed"
    }
    clock.advance(timedelta(days=32))
    nights = [system.handle(each.id).result() for each in system.find(agent="nightly").items]
    assert (nights[0] > 0, nights[-1]) == (True, 0)
    assert system.usage({"tenant": "globex"}, per="month")["tokens"] > 0
    assert chats["acme"].post("Hello")
