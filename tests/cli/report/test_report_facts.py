"""What an auditor looks for in the report: prompts, people, failures, and what is left out."""

import pytest
from support.audit import cli, cli_json
from support.report import (
    AGENTS,
    assert_agrees_with_replay,
    data_of,
    graph_row_at,
    notable_in,
    page_of,
    rows_at,
    run_graph,
    table,
    text_of,
    work_of,
)

from graphfold.actors import Finish, Retry, Work
from graphfold.cli.report import details, page, slider, texts


@pytest.mark.parametrize("renderer", [None, lambda instruction, _: f"Host's words. {instruction}"])
def test_the_prompt_and_the_inputs_are_those_that_why_gives(log_path, renderer):
    works = [Work("a", "echo", "count"), Work("b", "echo", "sum up", after=["a"])]
    run_graph(log_path, works, renderer=renderer)
    run_graph(log_path, [Work("a2", "echo", "count again", replaces="a")])
    data = data_of(page_of(log_path))
    (run,) = table(data, "RunTexts", work_of(data, "b")["runs"])
    prompt = text_of(data, run.prompt)
    assert prompt.start == cli_json("why", log_path, "-g", "g", "b")["runs"][0]["prompt"]
    assert ("the host rendered it" in prompt.about) == (renderer is not None)
    assert [(name, text_of(data, text).start) for name, text in run.inputs] == [("a", "did count")]


def test_who_paused_woke_and_finished_the_graph(open_system, log_path):
    graph = open_system(AGENTS).graph("g")
    graph.schedule_update([Work("a", "echo"), Work("b", "echo", after=["a"], approval=True)])
    graph.reconcile_and_wait()
    graph.stop(by="on-call", reason="incident 42")
    paused_at = graph.view().position
    graph.wake(by="team lead", reason="all clear")
    graph.schedule_update(finish=Finish(["a"], reason="budget cut"), by="manager")
    data = data_of(page_of(log_path))
    assert notable_in(data, "decisions") == [
        (None, "Graph paused", "by on-call · incident 42"),
        (None, "Graph woken", "by team lead · all clear"),
        (None, "Graph finished", "by manager, through the host · budget cut · 1 result"),
    ]
    assert graph_row_at(data, paused_at).decision == "Graph paused by on-call · incident 42"
    assert_agrees_with_replay(log_path)


def test_a_supervisors_turns_and_errors(log_path):
    def supervisor(turn):
        raise RuntimeError("model quota exceeded")

    run_graph(log_path, [Work("a", "echo")], supervisor=supervisor)
    data = data_of(page_of(log_path))
    assert notable_in(data, "turns")[0] == (None, "Supervisor's turn 1 began", "woken: idle")
    failed = next(x for x in table(data, "Line", data["notable"]) if x.category == "failures")
    assert failed.title == "Supervisor's turn 1 failed"
    assert text_of(data, failed.text).start.startswith("RuntimeError: model quota exceeded")
    assert graph_row_at(data).supervisor == cli_json("status", log_path)["graphs"][0]["supervisor"]


def test_a_voided_approval_is_told_and_a_used_one_is_not(open_system, log_path):
    graph = open_system(AGENTS).graph("g")
    gated = [Work(name, "echo", after=["draft"], approval=True) for name in ("sent", "send")]
    graph.schedule_update([Work("draft", "echo"), *gated])
    graph.reconcile_and_wait()
    graph.approve("sent")
    graph.reconcile_and_wait()
    graph.stop()
    graph.approve("send", by="counsel")
    graph.schedule_update([Work("redraft", "echo", replaces="draft")])
    decisions = notable_in(data_of(page_of(log_path)), "decisions")
    remark = "it was given by counsel for inputs that have changed"
    assert [d for d in decisions if "voided" in d[1]] == [("send", "Approval voided", remark)]
    assert f"Approval voided · {remark}" in cli("why", log_path, "-g", "g", "send").stdout


def test_the_last_error_is_right_after_any_number_of_attempts(open_system, log_path, monkeypatch):
    monkeypatch.setattr(details, "MAX_LINES", 20)

    def failing(run):
        raise OSError(f"error of attempt {run.attempt}")

    graph = open_system({"failing": failing}).graph("g")
    graph.schedule_update([Work("a", "failing", retry=Retry(25, delay=0))])
    graph.reconcile_and_wait()
    data = data_of(page_of(log_path))
    assert work_of(data, "a")["moreLines"]["attempt_rearmed"] == 3
    pending = [r for r in table(data, "Row", data["work"][0]["rows"][0]) if r.state == "pending"]
    errors = [text_of(data, row.error).start.split("\n")[0] for row in pending if row.attempts]
    assert errors == [f"OSError: error of attempt {n}" for n in range(1, 25)]


def test_work_that_could_not_be_dispatched_says_so(log_path):
    run_graph(log_path, [Work("a", "echo")], renderer=lambda *_: {}["template"])
    data = data_of(page_of(log_path))
    assert "could not be dispatched" in data["phrases"][rows_at(data)["a"].detail]
    assert text_of(data, rows_at(data)["a"].error).start.startswith("KeyError: 'template'")


def test_values_that_print_alike_are_told_apart(open_system, log_path):
    values = [None, "", "\n", 123, "123", [], {}]
    graph = open_system({"give": lambda run: run.args}).graph("g")
    graph.schedule_update([Work(f"w{n}", "give", args=value) for n, value in enumerate(values)])
    graph.reconcile_and_wait()
    data = data_of(page_of(log_path))
    assert [text_of(data, row.output).about for row in rows_at(data).values()] == [
        "None, no value",
        "empty text",
        "text of 1 character, all white space",
        "a number",
        "text of 3 characters",
        "a list of 0 values",
        "an object of 0 keys",
    ]


def test_streamed_tokens_take_no_room_from_an_error(open_system, log_path, monkeypatch):
    monkeypatch.setattr(texts, "TEXT_BUDGET", 10_000)

    def stream(run):
        for _ in range(20):
            run.emit("token " * 100, partial=True)
        if run.work_id == "w3":
            raise ValueError("long " * 400 + "the cause")

    graph = open_system({"stream": stream}).graph("g")
    graph.schedule_update([Work(f"w{n}", "stream") for n in range(5)])
    graph.reconcile_and_wait()
    data = data_of(page_of(log_path))
    assert text_of(data, rows_at(data)["w3"].error).cut == 0
    token = next(x for x in table(data, "Line", data["work"][0]["lines"]) if x.kind == "partial")
    assert text_of(data, token.text).cut == 400
    assert (
        data["commands"][text_of(data, token.text).rest] == "graphfold why LOG --graph g w0 --all"
    )


def test_work_that_failed_and_was_retried_is_drawn_first(open_system, log_path, monkeypatch):
    monkeypatch.setattr(page, "MAX_WORK", 8)
    broken = {"k25", "k28"}
    graph = open_system(AGENTS | {"read": lambda run: 1 / (run.key not in broken)}).graph("g")
    keys = [f"k{n}" for n in range(30)]
    graph.schedule_update([Work("list", "emit_keys", args=keys), Work("r", "read", each="list")])
    graph.reconcile_and_wait()
    broken.clear()
    graph.retry("r", by="operator")
    graph.reconcile_and_wait()
    data = data_of(page_of(log_path))
    assert rows_at(data).keys() >= {"r/k25", "r/k28", "list", "r"}
    assert data["leftOut"]["troubled"] == 0
    assert graph_row_at(data).leftOut == {"completed": 24}
    assert_agrees_with_replay(log_path)


def test_failures_past_the_limits_are_still_counted(log_path, monkeypatch):
    monkeypatch.setattr(page, "MAX_WORK", 4)
    monkeypatch.setattr(page, "ID_BUDGET", 8)
    monkeypatch.setattr(slider, "MAX_NOTABLE", 3)
    run_graph(log_path, [Work(f"w{n}", "picky") for n in range(10)])
    data = data_of(page_of(log_path))
    assert (graph_row_at(data).counts, len(data["notable"])) == ({"failures": 10}, 3)
    assert (data["leftOut"]["troubled"], data["leftOut"]["unnamed"]) == (6, 2)
