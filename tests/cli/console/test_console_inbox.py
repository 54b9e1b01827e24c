"""The inbox, in a browser."""

import pytest
from support import PATIENCE, wait_for
from support.console import Address, Decision, confirm, press, started

from graphfold.actors import Work

expect = pytest.importorskip("playwright.sync_api").expect


def card(page, text):
    return page.locator(".card", has_text=text)


def test_a_form_made_from_the_schema_gives_a_typed_answer(system, console, visit):
    run = started(system, "deciding", id="r")
    page = visit(console, "/inbox")
    expect(page.locator(".shows")).to_contain_text(str(2**63 + 1))
    press(page, "Answer")
    expect(page.locator("#dialog")).to_be_hidden()  # What is required is blank.
    page.get_by_label("Yes").check()
    page.get_by_label("Order").fill(str(2**53 - 1))
    page.get_by_label("voucher").check()
    page.get_by_label("City").fill("Zürich")
    page.get_by_label("Tags").fill("a\nb")
    page.get_by_label("Extra").fill('{"n": 1}')
    press(page, "Answer")
    expect(page.locator("#dialog")).to_contain_text("r goes on with this answer")
    confirm(page, by="ann", reason="regular customer")
    expected = Decision(
        True, 2**53 - 1, "voucher", Address("Zürich"), 0.5, None, ["a", "b"], {"n": 1}
    )
    assert run.result(PATIENCE) == expected
    answered = wait_for(run.graph, "answered").value
    assert (answered["by"], answered["reason"]) == ("ann", "regular customer")
    expect(page.locator(".empty")).to_contain_text("Nothing waits")


def test_updates_move_nothing_and_the_second_to_answer_is_told(system, console, visit):
    markup = "<img src=x onerror=alert(1)> \u202e"
    runs = [started(system, "asking", f"{markup} {n}.", id=f"r{n}") for n in range(8)]
    page = visit(console, "/inbox")
    box = card(page, " 6.").get_by_role("textbox")
    box.fill("half an ans")
    place, scroll = box.bounding_box(), page.evaluate("scrollY")
    assert scroll > 0 and page.locator("img").count() == 0
    expect(card(page, " 6.")).to_contain_text("<img src=x onerror=alert(1)> \\u202e")

    runs[0].send("reply", 1)
    started(system, "asking", "the newest", id="r8")
    expect(card(page, "the newest")).to_be_attached()
    expect(card(page, " 0.")).to_contain_text("no longer waits")
    assert (box.bounding_box(), page.evaluate("scrollY")) == (place, scroll)
    page.keyboard.type("wer")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#dialog .value")).to_have_text('"half an answer"')

    runs[6].send("reply", "half an answer", by="bob")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("bob was first")
    page.keyboard.press("Escape")
    expect(box).to_have_value("half an answer")


def test_each_other_decision(system, console, visit, world):
    world.is_edited = False
    edited = started(system, "edited", id="edited")
    world.is_edited = True
    edited.send("reply", "ok")
    repeated, recorded = (started(system, "paying", id=id) for id in ("repeated", "recorded"))
    world.is_broken = False
    spending = started(system, "spending", id="thrifty")
    spending.graph.set_budget(usd=1)
    spending.send("go")
    graph = system.graph("g")
    graph.schedule_update([Work(id, "flaky", f"Send {id}.", approval=True) for id in ("a", "b")])
    page = visit(console, "/inbox")

    expect(card(page, "edited")).to_contain_text("wants email, where the run recorded draft")
    press(card(page, "edited"), "Accept the new path")
    confirm(page)
    assert edited.result(PATIENCE) == "ok"

    expect(card(page, "repeated")).to_contain_text("the carrier is down")
    press(card(page, "repeated"), "Run it again")
    confirm(page)
    press(card(page, "recorded"), "Record its outcome")
    page.get_by_label("Result or error").fill("paid by hand")
    confirm(page)
    assert (repeated.result(PATIENCE), recorded.result(PATIENCE)) == ("shipped", "paid by hand")

    press(card(page, "used 2 of 1 usd"), "Raise usd")
    page.get_by_label("New limit").fill("2.5")
    confirm(page)
    assert spending.result(PATIENCE) == "done"

    press(card(page, "Send a."), "Approve")
    confirm(page)
    press(card(page, "Send b."), "Reject")
    confirm(page)
    graph.reconcile_and_wait(PATIENCE)
    assert (graph.work("a").state, graph.work("b").state) == ("completed", "stopped")


def test_read_only_is_enforced_by_the_server(system, start_console, visit):
    run = started(system, "asking", "May I?", id="r")
    console = start_console("--read-only")
    page = visit(console, "/run?id=r")
    expect(card(page, "May I?")).to_be_visible()
    assert page.locator(".run-head button, .card button, .card textarea").count() == 0
    action = {"verb": "pause", "graph": "r", "by": "ann", "seen": 0}
    for route in ("act", "bulk"):
        assert console.request(f"/api/{route}", action) == (403, "This console is read-only.")
    assert not run.graph.summary().paused


HOST = """
@agent
def asking(run, ask):
    return run.wait("reply", ask=ask)

with System(LOG, [asking], shared=sys.argv[2] == "shared") as system:
    system.recover()
    system.start(asking, "Still there?", id="r").graph.reconcile_and_wait()
    print("ready")
    print(system.handle("r").result())
    sys.stdin.read()
"""


def test_it_outlives_its_host_and_itself(start_host, start_console, visit):
    host = start_host(HOST, "alone")
    assert host.line() == "ready"
    console = start_console()
    page = visit(console, "/inbox")
    expect(page.locator("#notice")).to_contain_text("without shared=True")
    host.kill()
    host = start_host(HOST, "shared")
    expect(page.locator("#connection")).to_have_text("Live")
    page.get_by_role("textbox").fill("yes")
    host.kill()
    expect(page.locator("#notice")).to_contain_text("No host is running")

    console.process.interrupt()
    expect(page.locator("#connection")).to_have_text("Reconnecting")
    console = start_console("--port", console.port)
    expect(page.locator("#notice")).to_contain_text("Open the link")
    page.evaluate("(link) => { open(link) }", console.link)
    expect(page.locator("#connection")).to_have_text("No host")
    page.bring_to_front()
    press(page, "Answer")
    confirm(page)
    host = start_host(HOST, "shared")
    assert (host.line(), host.line()) == ("ready", "yes")
    expect(page.locator("#connection")).to_have_text("Live")
