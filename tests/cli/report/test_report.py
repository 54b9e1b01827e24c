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
    data_of,
    page_of,
    run_graph,
    run_hostile_graph,
    run_rich_graph,
    wide_work,
)

from graphfold.actors import Finish, Stop, System, Work
from graphfold.cli.report import details as report_details
from graphfold.cli.report import history as report_history
from graphfold.cli.report import page as report
from graphfold.cli.report.history import Row
from graphfold.cli.report.layout import lay_out
from graphfold.eventlog import EventLog
from graphfold.projections import replay


def work_of(data, work_id):
    return next(work for work in data["work"] if work["id"] == work_id)


def links_of(data, work_id, position=float("inf")):
    links = data["drawing"]["links"][data["work"].index(work_of(data, work_id))]
    return {
        (data["work"][source]["id"], kind)
        for source, kind, since, until in links
        if since <= position and (until is None or position < until)
    }


def assert_agrees_with_replay(path):
    """At every step of the slider. Returns the deferred reasons that it met."""
    data = data_of(page_of(path))
    reasons = set()
    with EventLog.open(path, readonly=True) as log:
        assert data["steps"][-1][0] == replay(log, "g").position
        for position, *_ in data["steps"]:
            _, closed, limited, _ = [s for s in data["standings"] if s[0] <= position][-1]
            rows = {w["id"]: Row(*r) for w in data["work"] for r in w["rows"] if r[0] <= position}
            expected = replay(log, "g", at=position).readiness.work
            if not data["leftOut"]["work"]:
                assert rows.keys() == {work.work_id for work in expected}, position
            for work in (work for work in expected if work.work_id in rows):
                row, place = rows[work.work_id], (position, work.work_id)
                reason = data["reasons"][closed][limited][row.phase]
                reason = reason if row.state == "pending" else None
                assert (row.state, row.attempts) == (work.state, work.attempts), place
                assert reason == (work.deferred and work.deferred.reason), place
                reasons.add(reason)
                if reason == "input_not_committed" and not row.waiting_for:
                    # Between an emit and its item's own event, only the count knows of the item.
                    assert row.missing - len(work.deferred.waiting_for) in (0, 1), place
                elif reason in ("input_not_committed", "upstream_failed") and row.waiting_for:
                    assert tuple(row.waiting_for) == work.deferred.waiting_for, place
    return reasons - {None}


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
    assert work_of(data, "first")["asked"] == ["the host", 1, ""]
    assert work_of(data, "second")["asked"] == ["the supervisor", 2, "more is needed"]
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
    assert data["work"] == [] and data["standings"][-1][1] is True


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
        assert data["texts"][work_of(data, work_id)["instruction"]] == [HOSTILE_TEXT, 0, ""]


def test_long_texts_share_a_budget(log_path, monkeypatch):
    monkeypatch.setattr(report_details, "TEXT_BUDGET", 9_000)
    run_graph(log_path, [Work(f"w{n}", "echo", "a" + "é" * 5_000 + "z") for n in range(10)])
    data = data_of(page_of(log_path))
    assert sum(len(start + end) for start, _, end in data["texts"]) <= 9_000
    start, cut, end = data["texts"][data["work"][0]["instruction"]]
    assert (start[0], len(start) + cut + len(end), end[-1]) == ("a", 5_002, "z")


def test_a_talkative_run_keeps_its_first_and_last_events(log_path, monkeypatch):
    monkeypatch.setattr(report_history, "MAX_STEPS", 30)
    run_graph(log_path, [Work("a", "emit_keys", args=[str(n) for n in range(100)])])
    data = data_of(page_of(log_path))
    remarks = [remark for _, kind, remark, *_ in data["work"][0]["entries"] if kind == "emitted"]
    assert (remarks[0], remarks[-1]) == ("key 0", "key 99")
    assert data["work"][0]["moreEntries"] == {"emitted": 100 - len(remarks)}
    assert len(data["steps"]) == 31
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
    assert data["leftOut"]["work"] == {"completed": 43}
    assert_agrees_with_replay(log_path)
