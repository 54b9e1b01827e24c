"""Steps, questions, children, skips, redos and usage in the report."""

import random
from contextlib import suppress

import pytest
from support.audit import cli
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

from graphfold.actors import Stop, Work
from graphfold.cli.report import statuses
from graphfold.eventlog import GraphError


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


@pytest.mark.parametrize("seed", range(4))
def test_random_redos_stops_and_answers_agree_with_replay(open_system, log_path, seed):
    rng = random.Random(seed)
    agents = AGENTS | {
        "keys": lambda run: [
            run.emit(run.instruction * n, key=key) for n, key in enumerate(run.args)
        ],
        "fail": lambda run: 1 / len(run.instruction),
    }
    graph = open_system(agents, max_concurrency=3).graph("g")
    names = ["keys", "each", *(f"w{n}" for n in range(7))]
    works = [Work("keys", "keys", args=list("abc")), Work("each", "quote", each="keys")]
    for n, name in enumerate(names[2:], 2):
        agent = rng.choice(["quote", "quote", "echo", "crawl", "support", "skip", "fail"])
        join = rng.choice(["all_completed", "all_settled"])
        after = rng.sample(names[:n], rng.randrange(3))
        works.append(Work(name, agent, after=after, join=join, approval=rng.random() < 0.2))
    graph.schedule_update(works)
    moves = [
        lambda name: graph.redo(name, instruction=rng.choice("xy"), downstream=rng.random() < 0.8),
        lambda name: graph.redo(name),
        lambda name: graph.redo("keys", args=rng.sample("abcd", 3)),
        lambda name: [graph.send(each.work_id, each.name, 1) for each in graph.questions()],
        lambda name: graph.approve(name),
        lambda name: graph.retry(name),
        lambda name: graph.schedule_update(stop=[Stop(name)]),
        lambda name: graph.schedule_update([Work(f"new-{name}", "echo", replaces=name)]),
    ]
    for _ in range(12):
        graph.reconcile_and_wait()
        with suppress(GraphError):
            rng.choice(moves)(rng.choice([row.work_id for row in graph.view().readiness.work]))
    graph.reconcile_and_wait()
    assert_agrees_with_replay(log_path)
    for work_id, row in rows_at(data_of(page_of(log_path))).items():
        assert cli("why", log_path, "-g", "g", work_id).stdout.split("\n")[0].endswith(row.state)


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
