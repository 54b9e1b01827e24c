"""The report keeps the reader's place, and can be read on any screen, in light and dark."""

import pytest
from support.browser import click_work, go_to, panel
from support.report import data_of, page_of, run_graph, wide_work
from support.steps_graph import AGENTS

from graphfold.actors import Work

SCROLLED = "document.getElementById('panel').scrollTop"
# The least contrast of the elements' texts, as WCAG defines it.
CONTRAST = """(elements) => {
    const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((n) => n / 255)
        .map((n) => (n <= 0.04045 ? n / 12.92 : ((n + 0.055) / 1.055) ** 2.4))
        .reduce((sum, n, i) => sum + n * [0.2126, 0.7152, 0.0722][i], 0.05);
    return Math.min(...elements.map((element) => {
        const { color, backgroundColor, opacity } = getComputedStyle(element);
        const [text, back] = [light(color), light(backgroundColor)];
        return opacity * Math.max(text / back, back / text);
    }));
}"""


def test_more_rows_leave_the_reader_in_place(show, log_path):
    run_graph(log_path, wide_work(80))
    page = show(log_path, address="#work=join")
    page.focus(".inputs .more")
    last = page.locator(".inputs [data-select]").nth(49)
    before = last.bounding_box()["y"]
    page.keyboard.press("Enter")
    assert page.evaluate(SCROLLED) > 0 and last.bounding_box()["y"] == pytest.approx(before, abs=1)
    assert page.locator(".inputs :focus bdi").text_content() == "leaf-50"


def test_a_newly_chosen_item_opens_at_its_top_and_the_slider_is_near(show, steps):
    page = show(steps, address="#work=chat")
    presses = next(
        n for n in range(1, 200) if not page.keyboard.press("Tab") and is_on_slider(page)
    )
    assert presses <= 20
    page.locator("#panel .prompt").scroll_into_view_if_needed()
    assert page.evaluate(SCROLLED) > 500
    click_work(page, "trip")
    assert page.evaluate(SCROLLED) == 0


def is_on_slider(page):
    return page.evaluate("document.activeElement.id") == "slider"


def test_a_phone_on_its_side_gives_the_graph_its_height(show, steps):
    page = show(steps, phone=True, viewport={"width": 844, "height": 390})
    assert page.locator("#graph").bounding_box()["height"] >= 280
    slider = page.locator("#slider").bounding_box()
    assert slider["y"] + slider["height"] <= 390
    assert page.evaluate("document.documentElement.scrollWidth") == 844


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_count_can_be_read_also_at_zero(show, rich_log, scheme):
    page = show(rich_log, color_scheme=scheme)
    assert page.locator("#legend .none:visible").count() > 0
    assert page.eval_on_selector_all("#legend button", CONTRAST) >= 4.5
    is_white = page.evaluate("getComputedStyle(document.body).backgroundColor").count("255") == 3
    assert is_white == (scheme == "light")


def test_newer_data_keeps_scroll_focus_selection_and_zoom(show, open_system, log_path):
    def chat(run):
        for n in range(70):
            run.step(f"turn-{n}", int) if n != 60 else run.wait("go-on")

    graph = open_system(AGENTS | {"chat": chat}).graph("g")
    graph.schedule_update([Work("chat", "chat")])
    graph.reconcile_and_wait()
    page = show(log_path, address="#work=chat")
    page.click("#zoom-in")
    row = page.locator(".steps li", has_text="turn-12")
    row.locator("summary").press("Enter")
    row.locator("b").evaluate("(e) => e.scrollIntoView()")
    row.locator("b").evaluate("(e) => getSelection().selectAllChildren(e)")
    place, camera = row.locator("b").bounding_box(), page.get_attribute("#world", "transform")
    assert page.evaluate(SCROLLED) > 0

    def update(*works):
        graph.schedule_update(works)
        graph.reconcile_and_wait()
        page.evaluate("(data) => report.update(data)", data_of(page_of(log_path)))

    graph.send("chat", "go-on", None)
    update(Work("next", "echo", after=["chat"]))
    assert panel(page, ".state").startswith("✓ completed") and "turn-69" in panel(page, ".steps")
    assert row.locator("b").bounding_box()["y"] == pytest.approx(place["y"], abs=1)
    assert row.locator("details[open] summary:focus").count() == 1
    assert page.evaluate("getSelection().toString()") == "Step turn-12"
    assert page.get_attribute("#world", "transform") == camera
    assert page.locator("#graph .work").count() == 2

    go_to(page, 9)
    update(Work("third", "echo"))
    assert page.input_value("#position") == "9"
    assert page.inner_text("#last") == f"of {graph.view().position}"
