"""The report in headless Chromium, with real clicks, keys and drags."""

from collections import Counter

import pytest
from support.browser import DRAWN, click_work, go_to, node, panel
from support.report import (
    HOSTILE_IDS,
    HOSTILE_TEXT,
    run_graph,
    run_hostile_graph,
    wide_work,
)

from graphfold.actors import Finish, Work
from graphfold.cli.terminal import visible
from graphfold.eventlog import EventLog
from graphfold.projections import replay

REPEATED = ("failed", "running")


def assert_shows_replay(page, path):
    """Returns the position that the page is at."""
    position = int(page.input_value("#position"))
    with EventLog.open(path, readonly=True) as log:
        rows = replay(log, "g", at=position).readiness.work
    expected = {
        row.work_id: "decision"
        if row.deferred and row.deferred.reason == "approval_required"
        else row.state
        for row in rows
    }
    assert dict(page.evaluate(DRAWN)) == expected, position
    legend = page.eval_on_selector_all(
        "#legend button:not(.none, .failures, .decisions)",
        "(all) => all.map((button) => [button.classList[1], button.lastChild.textContent])",
    )
    counted = Counter(expected.values())
    # Those of `each` work repeat the states of its items.
    counted -= Counter(row.state for row in rows if not row.intent_id and row.state in REPEATED)
    assert dict(legend) == {look: f"{n:,}" for look, n in counted.items()}
    return position


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=3)
    page.mouse.up()


def drag_slider_to_the_middle(page):
    box = page.locator("#slider").bounding_box()
    y = box["y"] + box["height"] / 2
    drag(page, (box["x"] + box["width"] - 8, y), (box["x"] + box["width"] / 2, y))


def test_each_step_of_the_slider_shows_what_replay_gives(show, rich_log):
    page = show(rich_log)
    with EventLog.open(rich_log, readonly=True) as log:
        frames = list(log.frames("g"))
    page.press("#slider", "Home")
    for position in (p for f in frames for p in range(f.position, f.last_position + 1)):
        assert assert_shows_replay(page, rich_log) == position
        page.keyboard.press("ArrowRight")
    drag_slider_to_the_middle(page)
    middle = assert_shows_replay(page, rich_log)
    assert 10 < middle < position - 10
    page.click("#back")
    assert assert_shows_replay(page, rich_log) < middle


def test_each_state_has_the_colour_of_its_legend(show, rich_log):
    page = show(rich_log)
    colours = set()
    for work_id, look in dict(page.evaluate(DRAWN)).items():
        fill = node(page, work_id).locator("rect").evaluate("(e) => getComputedStyle(e).fill")
        key = page.locator(f"#legend .{look}")
        assert fill == key.evaluate("(e) => getComputedStyle(e).backgroundColor")
        colours.add(fill)
    assert len(colours) == 6


def test_a_click_shows_the_details_as_they_stood(show, rich_log):
    page = show(rich_log)
    click_work(page, "fetch")
    assert panel(page, ".state") == "✓ completed 2 attempts"
    assert "planner" in panel(page, "dl") and "the weekly issue" in panel(page, "dl")
    assert panel(page, ".instruction pre") == "get the figures"
    assert '"answer": 42' in panel(page, ".output")

    page.locator(".history li", has_text="Attempt 1 failed").locator("button").click()
    assert panel(page, ".state") == "○ pending 1 attempt"
    assert panel(page, ".error pre").startswith("ConnectionError: the line dropped\n\nTraceback")
    assert page.locator("#panel .output").count() == 0

    click_work(page, "edit")
    assert "waits for draft, sum" in panel(page, ".why")
    page.press("#slider", "End")
    assert page.locator(".inputs bdi").all_text_contents() == ["redraft", "sum"]
    page.locator(".inputs button", has_text="redraft").click()
    assert "editor" in panel(page, "dl") and "replaces draft" in panel(page, "dl")
    go_to(page, 12)
    assert "Not in the graph yet" in panel(page)


def test_groups_stops_and_approvals_are_explained(show, rich_log):
    page = show(rich_log)
    for work_id, part, text in [
        ("read", ".items", "read/bad"),
        ("read/bad", ".error", "cannot be done"),
        ("read/one", ".item", "value of one"),
        ("publish", ".why", "approval_required"),
        ("print", ".history", "no paper"),
        ("draft", ".history", "Retried by operator"),
        ("ask-again", "dl", "follow-up on the operator of fetch"),
    ]:
        click_work(page, work_id)
        assert text in panel(page, part)


def test_the_legend_picks_out_a_state(show, rich_log):
    page = show(rich_log)
    page.click("#legend .failed")
    assert page.locator("#panel bdi").all_text_contents() == ["read/bad"]
    assert page.locator(".work:not(.faded)").count() == 1


def test_the_timeline_squeezes_a_long_pause_and_takes_clicks(show, log_path):
    for work_id, start in (("monday", 1e9), ("thursday", 1e9 + 3 * 86_400)):
        ticks = iter(range(10**6))
        clock = lambda ticks=ticks, start=start: start + next(ticks) / 100  # noqa: E731
        run_graph(log_path, [Work(work_id, "echo")], clock=clock)
    page = show(log_path)
    assert page.locator("#timeline text.gap").all_text_contents() == ["3 d gap"]
    page.locator(".bar", has_text="monday").click()
    assert panel(page, "h2 bdi") == "monday"
    gap = page.locator("#timeline rect.gap").bounding_box()
    page.mouse.click(gap["x"] + gap["width"] / 2, gap["y"] + 2)
    assert page.evaluate(DRAWN) == [["monday", "completed"]]


def test_agents_text_stays_text(show, log_path):
    graph_id = run_hostile_graph(log_path)
    page = show(log_path, graph_id)
    assert page.text_content("#title") == graph_id
    for work_id in HOSTILE_IDS:
        click_work(page, work_id)
        assert panel(page, "h2 bdi") == visible(work_id)
        assert panel(page, ".output pre") == visible(f"did {HOSTILE_TEXT}")
    click_work(page, "items/__proto__")
    assert panel(page, ".item pre") == "value of __proto__"
    click_work(page, "error")
    assert visible(HOSTILE_TEXT) in panel(page, ".error pre")
    click_work(page, "long")
    assert panel(page, ".instruction .cut").startswith("40,010 characters left out")
    assert panel(page, ".instruction pre").endswith("x end")
    assert page.evaluate("[window.owned, document.scripts.length, document.images.length]") == [
        None,
        2,
        0,
    ]


def test_the_policy_stops_a_script_that_is_not_ours(show, rich_log, tmp_path):
    page = show(rich_log)
    with (tmp_path / "report.html").open("a") as file:
        file.write("<script>window.owned = 1</script>")
    page.reload()
    assert page.evaluate("window.owned") is None
    assert "Content Security Policy" in show.problems.pop()


def test_a_graph_with_no_work(show, open_system, log_path):
    open_system().graph("g").schedule_update(finish=Finish())
    page = show(log_path)
    assert page.text_content("#standing") == "finished"
    assert "0 items" in panel(page)


def test_two_thousand_items_and_beyond(show, log_path):
    run_graph(log_path, wide_work(2_000))
    page = show(log_path)
    assert page.is_hidden("#left-out")
    drag_slider_to_the_middle(page)
    assert_shows_replay(page, log_path)

    page.fill("#search", "LEAF-1234")
    assert panel(page, "h2") == "Found 1 item"
    page.press("#search", "Enter")
    near = node(page, "leaf-1234").bounding_box()
    assert near["height"] > 20
    assert 0 < near["x"] < 1000 and 50 < near["y"] < 550
    drag(page, (300, 200), (350, 230))
    moved = node(page, "leaf-1234").bounding_box()
    assert (moved["x"], moved["y"]) == pytest.approx((near["x"] + 50, near["y"] + 30), abs=1)
    assert panel(page, "h2 bdi") == "leaf-1234"
    click_work(page, "leaf-1235")
    assert panel(page, "h2 bdi") == "leaf-1235"
    page.mouse.wheel(0, 2_000)
    page.wait_for_selector("#graph.far")
    page.click("#zoom-fit")
    node(page, "join").click()
    assert "Inputs · 1,997" in panel(page) and "and 1,947 more" in panel(page)

    run_graph(log_path, [Work(f"extra-{n}", "picky") for n in range(25)])
    page = show(log_path)
    assert "2,000 of 2,025 work items" in page.inner_text("#left-out")
    assert "leaves out 25 completed" in page.inner_text("#left-out")
    assert page.locator(".work.failed").count() == 26
