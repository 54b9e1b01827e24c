"""The overview, the list of runs and one run, in a browser."""

import pytest
from support import PATIENCE, wait_for
from support.console import ConsoleProcess, confirm, press, started
from support.hosting import REPOSITORY

expect = pytest.importorskip("playwright.sync_api").expect


def test_the_overview_is_live_and_each_screen_fits_a_phone(system, console, visit):
    page = visit(console, viewport={"width": 360, "height": 700})
    expect(page.locator(".tile.failed b")).to_have_text("0")
    assert "token" not in page.url
    long = "../a b/?#&" + "x" * 200
    started(system, "flaky", id=long, labels={"tenant": "y" * 200})
    started(system, "deciding", id="d")
    started(system, "spending", id="s", labels={"tenant": "acme"}).send("go")
    expect(page.locator(".tile b")).to_have_text(["0", "1", "1", "1", "0"])
    expect(page.locator(".totals b")).to_have_text(["2", "2", "2"])
    expect(page.get_by_role("link", name="tenant=acme")).to_contain_text("2")
    expect(page).to_have_title("(1) Overview · graphfold")
    for link, shown in (
        ("a.line.urgent", ".card"),
        ("nav a[href='/runs']", "td.id"),
        ("td.id a:has-text('xxx')", "#panel .steps"),
    ):
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        page.click(link)
        expect(page.locator(shown).first).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.reload()
    expect(page.locator(".run-head h1")).to_have_text(long)
    page.go_back()
    expect(page.locator("td.id")).to_have_count(3)


def test_a_bulk_action_reaches_only_the_runs_of_its_preview(system, console, visit, world):
    acme = {"tenant": "acme"}
    runs = [started(system, "flaky", id=f"r{n}", labels=acme) for n in range(3)]
    other, unknown = (
        started(system, "flaky", id="other"),
        started(system, "paying", id="p", labels=acme),
    )
    page = visit(console, "/runs")
    page.get_by_label("State").select_option("failed")
    expect(page.locator("td.id")).to_have_text(["other", "r2", "r1", "r0"])
    page.get_by_label("Label").fill("tenant=acme")
    page.keyboard.press("Enter")
    expect(page.locator("td.id")).to_have_text(["r2", "r1", "r0"])
    assert page.url.endswith("/runs?state=failed&label=tenant%3Dacme")

    press(page, "Retry")
    expect(page.locator(".preview").first.locator("li")).to_have_text(["r2", "r1", "r0"])
    expect(page.locator("#dialog details")).to_contain_text("its outcome is unknown")
    late = started(system, "flaky", id="late", labels=acme)
    expect(page.locator(".newer")).to_be_attached()
    runs[0].graph.retry("flaky", by="bob")
    runs[0].graph.reconcile_and_wait(PATIENCE)
    world.is_broken = False
    page.click("#dialog .primary")
    expect(page.locator("#dialog")).to_contain_text("r0bob was first")
    assert [run.result(PATIENCE) for run in runs[1:]] == ["shipped"] * 2
    assert [run.state() for run in (runs[0], late, other, unknown)] == ["failed"] * 3 + ["waiting"]

    page.goto(console.address("/runs?agent=paying"))
    press(page, "Confirm")
    confirm(page)
    assert unknown.result(PATIENCE) == "shipped"
    press(page, "Forget")
    confirm(page)
    assert unknown.graph.work("paying").erased
    waiting = started(system, "asking", id="q")
    page.goto(console.address("/runs?waiting=answer_required"))
    press(page, "Cancel")
    confirm(page)
    waiting.graph.reconcile_and_wait(PATIENCE)
    assert waiting.state() == "cancelled"


def test_retry_redo_and_fork(system, console, visit, world):
    run = started(system, "flaky", id="r", labels={"tenant": "acme"})
    page = visit(console, "/run?id=r")
    expect(page.locator("#panel .steps")).to_contain_text('called with { "order": "A7" }')
    world.is_broken = False
    press(page, "Retry")
    confirm(page)
    expect(page.locator(".run-head .pill")).to_have_text("Completed")
    expect(page.locator(".said pre")).to_have_text(["shipped"])
    press(page, "Redo")
    page.get_by_label("From step").select_option("ship")
    confirm(page, reason="lost in the post")
    expect(page.locator("#panel .history")).to_contain_text("lost in the post")
    assert (run.result(PATIENCE), world.effects) == ("shipped", ["look_up", *["ship"] * 3])
    # A dialog offers the steps that the page had when it opened.
    expect(page.locator(".run-head .pill")).to_have_text("Completed")

    press(page, "Fork")
    page.get_by_label("From step").select_option("ship")
    page.get_by_label("Id of the new run").fill("copy")
    confirm(page, by="ann")
    expect(page.locator("#origin")).to_contain_text("tenant=acmeA fork of r")
    expect(page.locator("#panel")).to_contain_text("by ann")
    assert (system.handle("copy").result(PATIENCE), world.effects.count("look_up")) == (
        "shipped",
        1,
    )
    page.get_by_role("link", name="r", exact=True).click()
    expect(page.locator(".run-head h1")).to_have_text("r")


def test_a_conversation_streams_and_is_paused_and_cancelled(system, console, visit, world):
    run = started(system, "talking", id="chat")
    page = visit(console, "/run?id=chat")
    press(page, "Post")
    page.locator("#dialog").get_by_label("Message").fill("<b>hello</b>")
    confirm(page, by="ann")
    assert wait_for(system.graph("chat"), "posted").value["by"] == "ann"
    expect(page.locator(".said pre")).to_have_text(["<b>hello</b>", "You said"])
    page.focus("#slider")
    world.may_go_on.set()
    expect(page.locator(".said pre")).to_have_text(["<b>hello</b>", "You said <b>hello</b>"])
    expect(page.locator("#origin")).to_contain_text("Goes on in chat~2")
    expect(page.locator("#slider")).to_be_focused()
    press(page, "Show the latest turn")
    expect(page.locator("#origin")).to_contain_text("Turn 2 of run chat")
    page.click("#origin a")
    expect(page.locator("#panel .steps")).to_contain_text("<b>hello</b>")
    page.get_by_role("link", name="Go to the latest turn").click()
    expect(page.locator("#origin")).to_contain_text("Turn 2 of run chat")

    press(page, "Pause")
    confirm(page)
    assert run.graph.summary().paused
    press(page, "Resume")
    confirm(page)
    press(page, "Cancel")
    confirm(page, by="ann", reason="spam")
    expect(page.locator(".run-head .pill")).to_have_text("Cancelled")
    expect(page.locator("#panel")).to_contain_text("spam")
    assert run.state() == "cancelled"


def test_the_demo_shows_a_conversation_and_ends_with_its_console(start_python, visit):
    demo = start_python(REPOSITORY / "examples" / "console_demo.py", 6)
    try:
        page = visit(ConsoleProcess(demo), "/runs?agent=chat")
        page.locator("td.id a").first.click()
        expect(page.locator(".said .message").first).to_be_visible()
    finally:
        code = demo.interrupt()
    assert (code, demo.stderr) == (0, "")
    expect(page.locator("#connection")).to_have_text("Reconnecting")
