"""What the console's server refuses, and how the command starts and ends."""

import json
import socket
import threading

from support import PATIENCE
from support.console import started

from graphfold.actors import Retry, Work
from graphfold.cli.console.server import MAX_BODY_BYTES


def answer(system, **changes):
    action = {"verb": "send", "graph": "r", "work": "asking", "name": "reply", "value": "1"}
    return action | {"by": "ann", "seen": system.log.position} | changes


def test_only_its_own_page_with_the_token_is_answered(system, console):
    run = started(system, "asking", "a secret", id="r")
    assert console.request(f"/?token={console.token}", Authorization=None)[0] == 200
    cookie = console.response.getheader("Set-Cookie").partition(";")[0]
    assert console.token not in cookie
    assert console.response.getheader("Referrer-Policy") == "no-referrer"
    assert "frame-ancestors 'none'" in console.response.getheader("Content-Security-Policy")
    assert console.request("/inbox", Authorization=None, Cookie=cookie)[0] == 200

    for path in (
        "/",
        "/inbox",
        "/?token=wrong",
        "/?token=%C3%A9",
        f"/api/inbox?token={console.token}",
    ):
        assert console.request(path, Authorization=None)[0] == 401
    for path, body in (("/api/inbox", None), ("/api/act", answer(system))):
        for status, headers in (
            (401, {"Authorization": None, "Cookie": cookie}),
            (401, {"Authorization": "Bearer wrong"}),
            (403, {"Host": f"example.invalid:{console.port}"}),
            (403, {"Origin": "http://example.invalid"}),
            (403, {"Origin": f"http://127.0.0.1:{console.port + 1}"}),
            (403, {"Origin": "null"}),
        ):
            found, text = console.request(path, body, **headers)
            assert (found, "secret" in text) == (status, False)
    assert run.state() == "waiting"
    assert console.request("/api/inbox", Host=f"localhost:{console.port}")[0] == 200
    assert console.process.interrupt() == 130
    assert console.process.stderr == ""


def test_bad_requests_are_named_and_change_nothing(system, console):
    started(system, "asking", id="r")
    position = system.log.position
    # No byte of the body is sent, so a server that waited for it would never answer.
    assert console.request("/api/act", b"", Content_Length=str(MAX_BODY_BYTES + 1))[0] == 413
    assert console.request("/api/act", iter([b" " * MAX_BODY_BYTES, b" "]))[0] == 413
    for path, body, status, named in (
        ("act", b"{", 400, "makes no sense"),
        ("act", b'{"verb": "\xff"}', 400, "makes no sense"),
        ("act", answer(system, verb="prune"), 409, "'prune'"),
        ("act", answer(system, by=" "), 409, "who does this"),
        ("act", answer(system, value="{"), 409, "is not JSON"),
        ("act", answer(system, graph="typo"), 409, "no graph 'typo'"),
        ("act", answer(system, verb="budget", name="by"), 409, "amount"),
        ("act", answer(system, seen=2**70), 400, "seen"),
        ("bulk", answer(system), 400, "'send'"),
        ("runs?state=asleep", None, 409, "'asleep'"),
        ("runs?since=soon", None, 409, "'soon'"),
        ("inbox?after=x", None, 400, "makes no sense"),
        ("run?id=typo", None, 409, "'typo'"),
        ("nothing", None, 404, "no such address"),
    ):
        found, text = console.request(f"/api/{path}", body)
        assert (found, named in text) == (status, True), text
    assert (system.log.position, console.process.stderr) == (position, "")


def test_a_decision_holds_only_for_what_its_page_showed(system, console, world):
    paying = started(system, "paying", id="p")
    confirm = answer(system, verb="confirm", graph="p", work="paying", name=None)
    assert console.request("/api/act", confirm)[0] == 200
    paying.graph.reconcile_and_wait(PATIENCE)  # Its outcome is unknown once more.
    status, text = console.request("/api/act", confirm | {"by": "bob"})
    assert (status, "ann was first" in text, world.effects) == (409, True, ["ship", "ship"])

    run = started(system, "asking", 40, id="r")
    for_forty = answer(system)
    run.graph.stop()
    run.graph.wake()
    assert console.request("/api/act", for_forty)[0] == 200
    run.result(PATIENCE)
    for_forty = answer(system)
    run.graph.redo("asking", args=400)
    run.graph.reconcile_and_wait(PATIENCE)
    assert console.request("/api/act", for_forty)[0] == 409
    assert [question.ask for question in run.questions()] == [400]


def test_the_inbox_pages_and_shows_no_erased_content(system, console):
    for number in range(25):
        started(system, "asking", f"secret {number}", id=f"r{number}", labels={"who": "carol"})
    first = console.view("inbox")
    rest = console.view(f"inbox?after={first['last']}")
    assert [card["run"] for card in first["cards"] + rest["cards"]] == [f"r{n}" for n in range(25)]
    assert (first["more"], rest["more"]) == (True, False)
    assert len(console.view(f"inbox?until={rest['last']}")["cards"]) == 25

    system.handle("r24").send("reply", "secret")
    system.handle("r24").result(PATIENCE)
    assert "secret" in json.dumps(console.view("run?id=r24"))
    assert console.view("runs")["rows"][0]["labels"] == {"who": "carol"}
    system.graph("r24").forget()
    shown = json.dumps([console.view("run?id=r24"), console.view("runs")["rows"][0]])
    assert "secret" not in shown and "carol" not in shown
    system.graph("g").schedule_update([Work("w", "asking", args=1)])
    assert console.view("run?id=g")["run"] is None


def test_streams_stay_apart_and_lose_what_was_retracted(open_system, start_console):
    in_turn, tries = threading.Barrier(2, timeout=PATIENCE), []

    def speak(run):
        if run.work_id == "a" and not tries:
            tries.append(run.emit("a false start", partial=True))
            raise ConnectionError
        for word in ("one ", "two"):
            run.emit(word, partial=True)
            in_turn.wait()

    agents = {"speaker": lambda run: run.step("speak", speak, run, retry=Retry(2, delay=0))}
    graph = open_system(agents, shared=True).graph("g")
    graph.schedule_update([Work("a", "speaker"), Work("b", "speaker")])
    graph.reconcile_and_wait(PATIENCE)
    said = start_console().view("run?id=g")["said"]
    assert sorted(text for _, _, text in said) == ["a\none two", "b\none two"]


def test_a_wrong_call_says_why(system, start_python, log_path, tmp_path):
    missing = start_python("-m", "graphfold.cli", "ui", tmp_path / "typo")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = start_python("-m", "graphfold.cli", "ui", log_path, "--port", taken.getsockname()[1])
        assert (busy.wait(), "another --port" in busy.stderr) == (2, True)
    assert (missing.wait(), (tmp_path / "typo").exists()) == (2, False)


def test_a_bulk_forget_spares_what_has_changed_since_its_preview(system, console, world):
    retried, relabelled, _ = (started(system, "flaky", id=id) for id in "abc")
    action = {"verb": "forget", "by": "ann", "seen": 0, "query": "state=failed"}
    plan = json.loads(console.request("/api/preview", action)[1])
    world.is_broken = False
    retried.graph.retry("flaky", by="bob")
    retried.result(PATIENCE)
    relabelled.graph.label(keep="yes")
    done = console.request("/api/bulk", action | {"seen": plan["seen"], "runs": plan["runs"]})[1]
    assert [run["id"] for run in json.loads(done)["runs"] if run["left_alone"]] == ["b", "a"]
    assert retried.result() == "shipped"
