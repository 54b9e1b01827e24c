"""Using the report in headless Chromium as an auditor would: by link, keyboard and touch."""

import re

from support.browser import click_work, go_to, node, panel
from support.report import AGENTS, run_graph, wide_work

from graphfold.actors import Work
from graphfold.cli.report import page as report
from graphfold.cli.terminal import visible

TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} UTC"
FOCUSED = "() => document.activeElement.textContent"
TEXT_EDGES = """(element) => {
    const range = document.createRange();
    range.selectNodeContents(element);
    const [text, box] = [range.getBoundingClientRect(), element.getBoundingClientRect()];
    return [text.left - box.left, box.right - text.right];
}"""


def test_the_first_screen_lists_decisions_and_past_failures_with_times(show, rich_log):
    page = show(rich_log)
    assert page.inner_text("#legend .failures") == "past failures 5"
    for part, words in [(".decisions", "draft Retried by operator"), (".failures", "Failed")]:
        row = page.locator(f"#panel section{part} li", has_text=words).first.locator("div").first
        assert re.search(TIME, row.inner_text())
        assert row.bounding_box()["y"] < page.locator("footer").bounding_box()["y"]
    assert re.search(TIME, page.inner_text("#caption"))
    assert "had-failure" in node(page, "fetch").get_attribute("class")
    page.click("#legend .failures")
    assert page.locator("#panel li").count() == 5


def test_search_finds_people_reasons_and_errors(show, rich_log):
    page = show(rich_log)
    for query, found in [
        ("Operator", ["draft"]),
        ("no paper", ["print"]),
        ("line dropped", ["fetch", "ask-again"]),
    ]:
        page.fill("#search", query)
        assert page.locator("#panel .works bdi").all_text_contents() == found
        assert page.locator("#panel .events li").count() == len(found)


def test_a_link_names_an_item_at_a_position_and_back_returns(show, rich_log):
    page = show(rich_log)
    end = page.input_value("#position")
    click_work(page, "fetch")
    page.locator(".history li", has_text="Attempt 1 failed").locator("button").click()
    then, link = page.input_value("#position"), page.get_attribute("#panel h2 a", "href")
    assert page.url.endswith(link) and link == f"#work=fetch&at={then}"
    for _ in range(5):
        page.press("#slider", "ArrowLeft")
    for position, heading in [(then, "fetch"), (end, "fetch"), (end, f"At position {end}")]:
        page.go_back()
        page.wait_for_selector(f"#panel h2:has-text('{heading}')")
        assert page.input_value("#position") == position
    assert panel(show(rich_log, address=link), ".state") == "○ pending 1 attempt"
    assert "no such work" in panel(show(rich_log, address="#work=%E0&at=x&only=y"))


def test_the_panel_shows_the_prompt_and_what_was_read(show, rich_log):
    page = show(rich_log, address="#work=redraft")
    assert '"work_id":"fetch"' in panel(page, ".prompt pre")
    page.click("#panel .read summary")
    assert '"answer": 42' in page.inner_text("#panel .read pre")
    click_work(page, "publish")
    assert "None yet" in panel(page, ".prompt")


def test_left_out_work_is_counted_and_can_be_found(show, log_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_WORK", 20)
    keys = [f"k{n}" for n in range(30)]
    each = [Work("list", "emit_keys", args=keys), Work("group", "echo", each="list")]
    run_graph(log_path, [*wide_work(43), *each])
    page = show(log_path)
    titles = [title.split(",")[0] for title in page.locator("#frames .note").all_text_contents()]
    assert titles == ["40 × echo", "30 × echo"]
    assert page.inner_text("#legend .completed") == "✓ completed 74"
    page.fill("#search", "leaf-39")
    assert "left out of this page · 1" in panel(page, ".left-out")
    page.click("#panel .left-out button")
    assert "At the end of the log it is completed" in panel(page)


def test_three_failed_items_count_as_three(show, open_system, log_path):
    graph = open_system(AGENTS | {"fail": lambda run: 1 / 0}).graph("g")
    graph.schedule_update([Work("a", "emit_keys", args=list("xyz")), Work("b", "fail", each="a")])
    graph.reconcile_and_wait()
    page = show(log_path)
    assert page.inner_text("#legend .failed") == "✕ failed 3"
    assert panel(page, ".urgent h3").endswith("· 3")


def test_controls_are_escaped_and_hebrew_runs_right_to_left(show, log_path):
    text = "pay \u202e0001\u202c EUR \x00 \x1b[31m \t\r\x85\u2066"
    works = [Work("a\u202eb", "echo", text), Work("hebrew", "echo", "שלום עולם.")]
    run_graph(log_path, [*works, Work("long", "echo", "x" * 20_000)])
    page = show(log_path)
    click_work(page, "a\u202eb")
    assert panel(page, ".instruction pre") == visible(text)
    assert page.locator("#panel .instruction .escape").count() == 8
    assert "\u202e" not in page.locator("main").text_content() + page.text_content("footer")
    click_work(page, "hebrew")
    left, right = page.locator("#panel .instruction pre").evaluate(TEXT_EDGES)
    assert right < 12 < left
    click_work(page, "long")
    notice, box = (page.locator(f"#panel .instruction {part}") for part in (".cut", "pre"))
    assert notice.inner_text().endswith("graphfold why LOG --graph g long --all")
    assert notice.bounding_box()["y"] < box.bounding_box()["y"]


def test_the_keyboard_keeps_its_place_in_the_panel(show, rich_log):
    page = show(rich_log)
    page.locator("#panel .urgent button", has_text="publish").press("Enter")
    assert page.evaluate(FOCUSED).startswith("publish")
    page.locator("#panel .close").press("Enter")
    assert page.evaluate(FOCUSED) == "?publish"
    click_work(page, "fetch")
    page.click("#panel .history summary")
    jump = page.locator(".history li", has_text="Attempt 2 began").locator("button")
    jump.press("Enter")
    assert page.evaluate(FOCUSED) == f"#{page.input_value('#position')}"
    assert page.locator("#panel .history details[open]").count() == 1


def test_a_slow_click_during_play_is_not_lost(show, rich_log):
    page = show(rich_log)
    page.clock.install(time=0)
    page.clock.pause_at(60)
    page.fill("#search", "announce")
    go_to(page, 20)
    page.click("#play")
    page.locator("#panel .works button").hover()
    page.clock.run_for(300)
    page.mouse.down()
    page.clock.run_for(500)
    page.mouse.up()
    assert panel(page, "h2 bdi") == "announce"
    before = int(page.input_value("#position"))
    page.clock.run_for(300)
    assert 20 < before < int(page.input_value("#position"))


def test_a_phone_has_labels_pinch_zoom_taps_and_a_wide_slider(show, rich_log):
    page = show(rich_log, phone=True)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.locator("#slider").bounding_box()["width"] > 340
    assert node(page, "list").locator(".name").bounding_box()["height"] > 9
    node(page, "list").tap()
    assert panel(page, "h2 bdi") == "list"

    stage, before = page.locator("#stage").bounding_box(), node(page, "list").bounding_box()
    touch, y = page.context.new_cdp_session(page), stage["y"] + 60
    for kind, apart in [("touchStart", 40), ("touchMove", 60), ("touchMove", 80), ("touchEnd", 0)]:
        points = [{"id": n, "x": 195 + side * apart, "y": y} for n, side in enumerate((-1, 1))]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points * bool(apart)})
    assert 1.9 < node(page, "list").bounding_box()["width"] / before["width"] < 2.1
    assert panel(page, "h2 bdi") == "list"
