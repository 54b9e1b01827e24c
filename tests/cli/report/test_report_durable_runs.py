"""Steps, questions, children, skips, redos and usage in the report."""

import pytest
from support.browser import click_work, panel
from support.durable_graph import AGENTS, run_durable_graph
from support.report import (
    assert_agrees_with_replay,
    data_of,
    graph_row_at,
    notable_in,
    page_of,
    rows_at,
)

from graphfold.actors import Work
from graphfold.cli.report import statuses


@pytest.fixture(scope="module")
def durable(tmp_path_factory):
    path = tmp_path_factory.mktemp("durable") / "log"
    run_durable_graph(path)
    return path


def test_every_position_agrees_with_replay_and_status(durable):
    assert assert_agrees_with_replay(durable) >= {"answer_required", "not_due"}


def test_answers_budgets_and_redos_are_decisions(durable):
    data = data_of(page_of(durable))
    assert notable_in(data, "decisions") == [
        (None, "Budget set", "by finance · usd 5"),
        ("ticket", "Answered approve-0", "by reviewer · half is fair"),
        ("draft", "Redone", "by editor · changed instruction, timeout · typo"),
    ]
    assert {title for _, title, _ in notable_in(data, "failures")} == {"Step lookup failed"}
    assert graph_row_at(data).usage == "usd 0.5 of 5, tokens 1,800"


def test_a_spent_budget_changes_the_reasons_of_untouched_work(open_system, log_path):
    graph = open_system({"pay": lambda run: run.spend(usd=1)}, max_concurrency=1).graph("g")
    graph.set_budget(usd=1)
    graph.schedule_update([Work(f"w{n}", "pay") for n in range(4)])
    graph.reconcile_and_wait()
    assert rows_at(data_of(page_of(log_path)))["w3"].look == "decision"
    graph.set_budget(usd=None)
    graph.reconcile_and_wait()
    assert "budget_exhausted" in assert_agrees_with_replay(log_path)


def test_a_parent_of_many_children_agrees_with_replay(open_system, log_path, monkeypatch):
    monkeypatch.setattr(statuses, "INPUT_BUDGET", 100)
    children = [Work(f"c{n}", "echo") for n in range(18)]
    agents = AGENTS | {"parent": lambda run: run.call("all", children)}
    graph = open_system(agents, max_concurrency=1).graph("g")
    graph.schedule_update([Work("p", "parent")])
    graph.reconcile_and_wait()
    unnamed = "children_running: waits for its children"
    assert "children_running" in assert_agrees_with_replay(log_path, unnamed)


def test_the_panel_shows_them(show, durable):
    page = show(durable)
    for work_id, part, text in [
        ("ticket", ".steps", "Answered approve-0 by reviewer · half is fair"),
        ("ticket", ".steps", "refunded 50"),
        ("ticket", "dl", "usd 0.25, tokens 900"),
        ("open", ".question", '"refund": 80'),
        ("open", ".why", "graphfold send LOG --graph g open approve-0 VALUE"),
        ("site", ".children", "site/pages/about"),
        ("site/pages/home", "dl", "call pages"),
        ("translate", ".state", "skipped"),
        ("translate", ".why", "nothing to translate"),
        ("later", "dl", "not before 2100-01-01T00:00:00.000Z · priority 3"),
        ("digest", ".history", "Reopened"),
        ("draft", ".instruction", "better words"),
    ]:
        click_work(page, work_id)
        assert text in panel(page, part)
    page.locator(".history li", has_text="Completed").first.locator("button").click()
    assert panel(page, ".instruction pre") == "first words"
    assert panel(page, ".prompt pre").startswith("first words")
    assert page.locator("#graph .edge.child").count() == 2
