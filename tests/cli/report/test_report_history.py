"""Standing failures, give-ups, changed paths, tries and lost answers in the report."""

import re

import pytest
from support.browser import click_work, go_to, panel
from support.history_graph import run_history_graph
from support.report import assert_agrees_with_replay, data_of, notable_in, page_of, rows_at


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    path = tmp_path_factory.mktemp("history") / "log"
    run_history_graph(path)
    return path


def test_every_position_agrees_with_replay_and_status(history):
    reasons = assert_agrees_with_replay(history)
    assert reasons >= {"path_changed", "not_due", "replay_confirm_required"}


def test_changed_paths_need_a_person_and_lost_answers_are_listed(history):
    data = data_of(page_of(history))
    assert rows_at(data)["new_step"].look == "decision"
    decisions = {row[:2] for row in notable_in(data, "decisions")}
    assert decisions > {
        ("redone", "Answer to ok dropped"),
        ("unasked", "Answer to aprove never taken"),
    }
    failures = {row[:2] for row in notable_in(data, "failures")}
    assert failures > {
        ("new_step", "Path changed in attempt 2"),
        ("typed", "Answer to amount set aside"),
    }


def test_the_panel_shows_them(show, history):
    page = show(history)
    for work_id, part, pattern in [
        ("checkout", ".steps", "The failure of card stands the agent went on from it"),
        ("undo", ".why", "start over, and run every step again:graphfold redo LOG --graph g undo"),
        ("fall_back", ".why", "primary was given up, and its late result is kept but not used"),
        ("ask_two", ".steps", "Gave up ann"),
        ("stream", ".steps", r"Step model spent tokens 10took [\d.]+ m?s · try 3"),
        ("stream", ".history", "Retracted 1 partial emit"),
        ("poll", ".why", "step fetch has failed 1 time, and is tried again at"),
        ("charge", ".why", "its error may have followed its effect.*--step charge"),
        ("typed", ".why", '"type": "integer".*was set aside.*Expected `int`, got `str`'),
        ("patch", ".steps", "Patch v2 run.patched is true from its call 1 on"),
        ("new_step", ".why", "wants audit, where the run recorded quote.*wake.*confirm.*redo"),
        ("other_question", ".why", r'was to.*"refund": 40\b.*It now asks.*"refund": 400'),
    ]:
        click_work(page, work_id)
        assert re.search(pattern, panel(page, part), re.DOTALL), (work_id, panel(page, part))
    stops = data_of(page_of(history))["stops"]
    go_to(page, next(stop[0] for stop in stops if stop[2] == "path_changed") - 1)
    assert "It now asks" not in panel(page)
