"""What the report says, checked against replay, and how it is laid out."""

import itertools
import random
import re
import threading

import pytest
from support import refused, wait_for
from support.report import (
    AGENTS,
    HOSTILE_IDS,
    HOSTILE_TEXT,
    assert_agrees_with_replay,
    data_of,
    graph_row_at,
    page_of,
    run_graph,
    run_hostile_graph,
    run_rich_graph,
    table,
    wide_work,
    work_of,
)

from graphfold.actors import Finish, Stop, System, Work
from graphfold.cli.report import page as report
from graphfold.cli.report import slider, statuses, texts
from graphfold.cli.report.layout import lay_out


def links_of(data, work_id, position=float("inf")):
    links = data["drawing"]["links"][data["work"].index(work_of(data, work_id))]
    return {
        (data["work"][source]["id"], kind)
        for source, kind, since, until in links
        if since <= position and (until is None or position < until)
    }


def instruction_of(data, work_id):
    (version,) = table(data, "Version", work_of(data, work_id)["versions"])
    return data["texts"][version.instruction]


def assert_apart(boxes):
    for (ax, ay, aw, ah), (bx, by, bw, bh) in itertools.combinations(boxes, 2):
        assert ax + aw <= bx or bx + bw <= ax or ay + ah <= by or by + bh <= ay


def test_every_position_agrees_with_replay(log_path):
    run_rich_graph(log_path)
    reasons = assert_agrees_with_replay(log_path)
    assert reasons == {"input_not_committed", "upstream_failed", "approval_required"}


def test_wide_joins_and_chained_groups_agree_with_replay(log_path):
    keys = [f"key-{n}" for n in range(20)]
    works = [
        *wide_work(24),
        Work("list", "emit_keys", args=[*keys, "bad"]),
        Work("first", "picky", each="list"),
        Work("second", "echo", each="first"),
        Work("last", "echo", after=["second", "join"]),
    ]
    run_graph(log_path, works, max_concurrency=2)
    run_graph(log_path, [Work("fix", "echo", replaces="first/bad")])
    assert "upstream_failed" in assert_agrees_with_replay(log_path)


def test_past_its_budget_a_wide_join_still_names_a_failed_input(log_path, monkeypatch):
    monkeypatch.setattr(statuses, "INPUT_BUDGET", 0)
    inputs = [Work(f"i{n}", "picky" if n == 7 else "echo") for n in range(20)]
    join = Work("join", "echo", after=[work.work_id for work in inputs])
    run_graph(log_path, [*inputs, join], max_concurrency=1)
    assert_agrees_with_replay(log_path, unnamed="input_not_committed: waits for an input")
    data = data_of(page_of(log_path))
    details = {data["phrases"][r.detail] for r in table(data, "Row", data["work"][-1]["rows"][0])}
    assert "input_not_committed: waits for an input" in details
    assert "upstream_failed: i7 failed or was stopped; retry or replace that" in details


def test_a_limit_and_a_finish_change_the_reasons_of_untouched_work(open_system, log_path):
    graph = open_system(AGENTS, max_new_activations=1).graph("g")
    graph.schedule_update(add_work=[Work(f"w{n}", "echo") for n in range(9)])
    graph.reconcile_and_wait()
    graph.schedule_update(finish=Finish())
    graph.reconcile_and_wait()
    assert assert_agrees_with_replay(log_path) == {"activation_limit", "graph_closed"}


@pytest.mark.parametrize("seed", range(5))
def test_random_histories_agree_with_replay(open_system, log_path, seed):
    rng = random.Random(seed)
    graph = open_system(AGENTS, max_concurrency=3).graph("g")
    names = [f"w{n}" for n in range(14)]
    works = [
        Work(
            name,
            rng.choice(["echo", "echo", "echo", "picky"]),
            after=rng.sample(names[:n], min(n, rng.randrange(4))),
            join=rng.choice(["all_completed", "all_settled"]),
            approval=rng.random() < 0.2,
        )
        for n, name in enumerate(names)
    ]
    graph.schedule_update(add_work=works)
    graph.reconcile_and_wait()
    stopped, *replaced = rng.sample(names, 4)
    graph.schedule_update(
        add_work=[Work(f"new-{name}", "echo", replaces=name) for name in replaced],
        stop=[Stop(stopped, cascade=seed % 2 == 0)],
    )
    graph.reconcile_and_wait()
    assert assert_agrees_with_replay(log_path)


def test_edges_follow_a_replacement_unless_the_old_work_was_read(log_path):
    run_graph(
        log_path,
        [
            Work("old", "echo"),
            Work("early", "echo", after=["old"]),
            Work("late", "echo", after=["old"], approval=True),
            Work("again", operator="early"),
        ],
    )
    before = data_of(page_of(log_path))["log"]["position"]
    run_graph(log_path, [Work("new", "echo", replaces="old")])
    data = data_of(page_of(log_path))
    assert links_of(data, "late", before) == {("old", "after")}
    assert links_of(data, "late") == {("new", "after")}
    assert links_of(data, "early") == {("old", "after")}
    assert links_of(data, "new") == {("old", "replaces")}
    assert links_of(data, "again") == {("early", "operator")}


def test_items_lie_inside_their_group_and_a_wide_join_has_one_edge(log_path):
    keys = [f"key-{n}" for n in range(30)]
    each = [Work("list", "emit_keys", args=keys), Work("group", "echo", each="list")]
    run_graph(log_path, [*wide_work(60), *each])
    data = data_of(page_of(log_path))
    boxes = dict(zip((work["id"] for work in data["work"]), data["drawing"]["boxes"], strict=True))
    left, top, width, height = boxes.pop("group")
    for x, y, w, h in (boxes[f"group/{key}"] for key in keys):
        assert left < x < x + w < left + width and top < y < y + h < top + height
    assert_apart(boxes.values())
    assert len(data["drawing"]["edges"]) == 3
    assert len(links_of(data, "join")) == 57


@pytest.mark.parametrize(("count", "reach"), [(1, 1), (40, 40), (300, 300), (300, 2)])
def test_boxes_never_overlap_and_stay_on_the_page(count, reach):
    rng = random.Random(count + reach)
    sizes = [(rng.randrange(80, 260), rng.choice([44, 44, 44, 300])) for _ in range(count)]
    edges = [(rng.randrange(max(0, n - reach), n), n) for n in range(1, count)]
    layout = lay_out(sizes, edges)
    boxes = [(*corner, *size) for corner, size in zip(layout.corners, sizes, strict=True)]
    assert_apart(boxes)
    for x, y, width, height in boxes:
        assert 0 <= x <= layout.size[0] - width and -1 <= y <= layout.size[1] - height + 1
    if reach > 2:  # The other graph is so long that it wraps.
        assert all(boxes[a][0] + boxes[a][2] < boxes[b][0] for a, b in edges)


def test_replacements_that_close_a_cycle_are_drawn(log_path):
    run_graph(log_path, [Work("a", "picky"), Work("b", "echo", after=["a"])])
    run_graph(log_path, [Work("b2", "echo", replaces="b")])
    run_graph(log_path, [Work("a2", "echo", replaces="a", after=["b2"])])
    drawing = data_of(page_of(log_path))["drawing"]
    assert len(drawing["edges"]) == 5
    assert_apart(drawing["boxes"])


def test_the_supervisor_is_named_and_its_turns_are_on_the_timeline(log_path):
    def supervisor(turn):
        turn.schedule_update(add_work=[Work("second", "echo")], reason="more is needed")

    run_graph(log_path, [Work("first", "echo")], supervisor=supervisor)
    data = data_of(page_of(log_path))
    asked = [(work["askedBy"], work["revision"], work["reason"]) for work in data["work"]]
    assert asked == [("the host", 1, ""), ("the supervisor (woken: idle)", 2, "more is needed")]
    assert {outcome for work, *_, outcome in data["attempts"] if work is None} == {"delivered"}


def test_a_live_run_has_no_end(log_path):
    release = threading.Event()
    with System(log_path, agents={"hold": lambda run: release.wait()}) as system:
        system.graph("g").schedule_update(add_work=[Work("a", "hold")])
        begun = wait_for(system.graph("g"), "attempt_begun")
        data = data_of(page_of(log_path))
        release.set()
    assert data["attempts"] == [[0, 1, begun.position, None, "running"]]


def test_a_graph_with_no_work_has_a_page(open_system, log_path):
    open_system().graph("g").schedule_update(finish=Finish())
    data = data_of(page_of(log_path))
    assert data["work"] == [] and graph_row_at(data).label == "finished"


def test_an_unknown_graph_is_refused(log_path):
    run_graph(log_path, [Work("a", "echo")])
    with refused("graph_not_found", "'nope'"):
        page_of(log_path, "nope")


def test_text_cannot_leave_its_element_and_the_page_names_no_other_file(log_path):
    page = page_of(log_path, run_hostile_graph(log_path))
    assert (page.count("<script"), page.count("</script"), page.count("<!--")) == (2, 2, 0)
    assert not re.search(r"https?:|@import|url\((?!#)|<link|<img", page)
    assert str(log_path) not in page
    data = data_of(page)
    for work_id in HOSTILE_IDS:
        assert instruction_of(data, work_id)[:3] == [HOSTILE_TEXT, 0, ""]


def test_long_texts_share_a_budget(log_path, monkeypatch):
    monkeypatch.setattr(texts, "TEXT_BUDGET", 9_000)
    run_graph(log_path, [Work(f"w{n}", "echo", "a" + "é" * 5_000 + "z") for n in range(10)])
    data = data_of(page_of(log_path))
    assert sum(len(start + end) for start, _, end, *_ in data["texts"]) <= 9_000
    start, cut, end, *_ = instruction_of(data, "w0")
    assert (start[0], len(start) + cut + len(end), end[-1]) == ("a", 5_002, "z")


def test_a_talkative_run_keeps_its_first_and_last_events(log_path, monkeypatch):
    monkeypatch.setattr(slider, "MAX_STOPS", 30)
    run_graph(log_path, [Work("a", "emit_keys", args=[str(n) for n in range(100)])])
    data = data_of(page_of(log_path))
    remarks = [
        x.remark for x in table(data, "Line", data["work"][0]["lines"]) if x.kind == "emitted"
    ]
    assert (remarks[0], remarks[-1]) == ("key 0", "key 99")
    assert data["work"][0]["moreLines"] == {"emitted": 100 - len(remarks)}
    assert len(data["stops"]) == 31
    assert data["leftOut"]["events"] == data["log"]["position"] - 31
    assert_agrees_with_replay(log_path)


def test_past_the_limit_trouble_stays_and_the_rest_is_counted(log_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_WORK", 10)
    keys = [*(f"key-{n}" for n in range(20)), "bad"]
    each = [Work("list", "emit_keys", args=keys), Work("group", "picky", each="list")]
    run_graph(log_path, [*wide_work(30), *each])
    data = data_of(page_of(log_path))
    shown = {work["id"] for work in data["work"]}
    assert len(shown) == 10 and shown >= {"broken", "group", "group/bad", "list", "join"}
    assert data["leftOut"]["states"] == {"completed": 43}
    assert_agrees_with_replay(log_path)
