"""Steps, calls and redos in the report's page, and work that it leaves out."""

import itertools
import re
import shlex

import pytest
from support.audit import cli
from support.browser import click_work, go_to, panel
from support.report import data_of, notable_in, page_of, run_graph, table

from graphfold.actors import Work
from graphfold.cli.report import details, slider
from graphfold.cli.report import page as report


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def test_a_step_has_its_duration_its_try_and_a_bar(show, steps):
    page = show(steps)
    assert page.locator("#timeline .step").count() == 74
    click_work(page, "trip")
    figures = " | ".join(texts(page, ".steps .figures"))
    assert re.match(r"took \S+ m?s · try 1 \| took \S+ m?s · try 2 .*\| after \S+ m?s", figures)
    bars = page.locator("#timeline .step")
    looks = [bar.get_attribute("class").split()[1] for bar in bars.all()]
    assert looks == ["failed", "completed", "dropped", "completed"]
    attempt = page.locator("#timeline .bar.selected rect").first.bounding_box()
    step = bars.first.locator("rect").bounding_box()
    assert attempt["x"] - 1 <= step["x"] < step["x"] + step["width"]
    assert step["x"] + step["width"] <= attempt["x"] + attempt["width"] + 2


def test_a_redo_shows_what_it_changed_and_what_it_dropped(show, steps):
    page = show(steps, address="#work=trip")
    assert texts(page, ".steps .dropped b") == [
        "Step invoice",
        "Question sign-off",
        "Answered sign-off",
    ]
    assert texts(page, ".history .changes summary") == [
        'args was { "nights": 2 }',
        'args became { "nights": 3 }',
    ]
    assert (panel(page, ".instruction h3"), panel(page, ".args h3")) == (
        "Instruction",
        "Args, as redone",
    )
    go_to(page, int(panel(page, ".fate button")[1:]) - 1)
    assert texts(page, ".steps .dropped") == [] and "Answered sign-off" in panel(page, ".steps")


def test_a_long_run_shows_its_latest_steps_and_announces_those_left_out(show, steps, monkeypatch):
    monkeypatch.setattr(details, "MAX_LINES", 60)
    page = show(steps, address="#work=chat")
    assert texts(page, ".steps li b") == [f"Step turn-{n}" for n in range(20, 70)]
    assert panel(page, ".steps .cut").startswith("Earlier events left out: 10 step ended.")
    assert texts(page, ".history .cut") == []
    page.click(".steps .more")
    assert texts(page, ".steps li b") == [f"Step turn-{n}" for n in range(10, 70)]


def test_a_call_has_an_outcome_and_links_to_its_children(show, steps):
    page = show(steps, address="#work=gamble")
    assert panel(page, ".steps .figures").startswith("failed · took")
    click_work(page, "route")
    assert [text.split()[0] for text in texts(page, ".steps .figures")] == ["done", "done"]
    assert texts(page, ".steps .dropped .works bdi") == ["route/legs/out", "route/legs/back"]
    page.locator(".steps .works button", has_text="back").click()
    assert panel(page, ".why p") == "its parent no longer calls it"
    click_work(page, "route")
    page.locator(".steps .position").first.click()
    assert panel(page, ".steps .figures") == "waits for its children"


def test_only_peoples_redos_are_decisions(steps):
    data = data_of(page_of(steps))
    redone = [work for work, title, _ in notable_in(data, "decisions") if title == "Redone"]
    assert redone == ["trip", "route"]
    assert "its parent called it again" in cli("why", steps, "-g", "g", "route/legs/out").stdout


def test_a_rejection_and_a_small_cost_read_plainly(show, steps):
    page = show(steps, address="#work=upgrade")
    assert panel(page, ".why p") == "Rejected by finance · too dear"
    click_work(page, "trip")
    assert "usd 0.00003" in panel(page, "dl")
    assert "usage: usd 0.00003" in cli("status", steps).stdout


def test_search_finds_steps_and_questions_in_any_case(show, steps):
    page = show(steps, address="#find=ZANZIBAR")
    assert page.input_value("#search") == "ZANZIBAR"
    assert texts(page, "#panel .works button") == ["?tripQuestion sign-off"]
    page.fill("#search", "Turn-3")
    assert texts(page, "#panel .works bdi") == ["chat"]


@pytest.fixture
def crowded(log_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_WORK", 1)
    works = [Work(name, "echo") for name in ("first", "plain", "it's -odd", *"abcdef")]
    run_graph(log_path, works, max_concurrency=1)
    return log_path


def test_the_time_of_left_out_work_is_no_gap(show, open_system, log_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_WORK", 1)
    now, ticks = [1e9], itertools.count()
    agents = {"nap": lambda run: now.append(run.args)}
    graph = open_system(agents, clock=lambda: sum(now) + next(ticks) / 1e4).graph("g")
    for name, seconds in [("drawn", 1), ("left-out", 3_600), ("last", 1)]:
        now.append(86_400 * (name == "last"))
        graph.schedule_update([Work(name, "nap", args=seconds)])
        graph.reconcile_and_wait()
    page = show(log_path)
    assert texts(page, "#timeline text.gap") == ["1 d gap"]
    assert page.locator("#timeline .left-out").bounding_box()["width"] > 1_000


def test_a_link_to_an_event_of_left_out_work_lands_there_or_says_so(show, crowded, monkeypatch):
    data = data_of(page_of(crowded))
    stops = table(data, "SliderStop", data["stops"])
    at = [stop.position for stop in stops if stop.kind == "completed"][-2]
    page = show(crowded, address=f"#at={at}")
    assert page.input_value("#position") == str(at)
    assert page.inner_text("#legend .completed") == "✓ completed 8"
    monkeypatch.setattr(slider, "MAX_STOPS", 4)
    assert f"skips position {at}, so it shows" in panel(show(crowded, address=f"#at={at}"), ".cut")


@pytest.mark.parametrize("work_id", ["plain", "it's -odd"])
def test_the_command_for_left_out_work_names_it(show, crowded, work_id):
    page = show(crowded, address=f"#work={work_id}")
    words = ["graphfold", "why", "LOG", "--graph", "g", work_id, "--all"]
    assert shlex.split(panel(page, ".command")) == words
