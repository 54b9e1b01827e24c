import os
import threading
from collections import Counter
from collections.abc import Mapping

import pytest
from support import PATIENCE, refused, wait_for
from support.hosting import drive, events_of, reasons, until_cancelled

from graphfold.actors import Retry, Stop, Work
from graphfold.projections import replay

ITEMS = int(os.environ.get("GRAPHFOLD_TEST_ITEMS", "1000"))

CRAWL = Work("crawl", "crawl")
READ = Work("read", "read", each="crawl")
JOIN = Work("sum", "join", after=["read"])


def crawl(run):
    for key in "cab":
        run.emit(f"page {key}", key=key)
    run.emit("no key, so no item")


def read(run):
    return run.item.upper()


def read_all_but_a(run):
    if run.key == "a":
        raise ValueError("unreadable")
    return read(run)


def join(run):
    (items,) = run.inputs.values()
    assert isinstance(items, Mapping)
    return list(items.items())


AGENTS = {"crawl": crawl, "read": read, "join": join}
ALL_PAGES = [["c", "PAGE C"], ["a", "PAGE A"], ["b", "PAGE B"]]


def test_items_start_as_they_commit_and_a_rerun_adds_no_duplicates(start_host, open_system):
    host = start_host("""
        def crawl(run):
            run.emit("page c", key="c")
            run.emit("a second value", key="c")
            time.sleep(600)

        graph = System(LOG, {"crawl": crawl, "read": lambda run: run.item.upper()}).graph("g")
        graph.schedule_update(add_work=[Work("crawl", "crawl"), Work("read", "read", each="crawl")])
        print(next(event.work_id for event in graph.subscribe() if event.kind == "completed"))
        time.sleep(600)
    """)
    assert host.line() == "read/c"
    host.kill()

    def crawl_again(run):
        for key in "acb":
            run.emit("changed" if key == "c" else f"page {key}", key=key)

    graph = open_system({**AGENTS, "crawl": crawl_again}).graph("g")
    assert drive(graph, CRAWL, READ, JOIN).status == "reconciled"
    assert graph.output("sum") == ALL_PAGES
    items = [graph.work(f"read/{key}") for key in "abc"]
    assert [item.attempts for item in items] == [1, 1, 1]
    assert len({item.run_id for item in items}) == 3
    operators = {operator.work_id: operator.operator_id for operator in graph.view().operators}
    assert len({operators[item.work_id] for item in items}) == 3


def test_a_join_is_in_emit_order_whichever_item_ends_first(open_system):
    def read_c_last(run):
        return until_cancelled(run) if run.key == "c" else read(run)

    graph = open_system({**AGENTS, "read": read_c_last}).graph("g")
    graph.schedule_update(add_work=[CRAWL, READ, JOIN])
    for work_id in ("crawl", "read/a", "read/b"):
        wait_for(graph, "completed", work_id)
    assert graph.work("sum").deferred.waiting_for == ("read",)

    graph = open_system(AGENTS).graph("g")
    drive(graph)
    assert graph.output("sum") == ALL_PAGES
    assert graph.output("read") == dict(ALL_PAGES)


def test_results_stream_into_a_second_stage_before_the_first_has_ended(open_system):
    def read_c_last(run):
        return until_cancelled(run) if run.key == "c" else read(run)

    agents = {**AGENTS, "rank": lambda run: f"{run.key}: {run.item}"}
    plan = [CRAWL, READ, Work("rank", "rank", each="read"), Work("sum", "join", after=["rank"])]
    graph = open_system({**agents, "read": read_c_last}).graph("g")
    graph.schedule_update(add_work=plan)
    assert wait_for(graph, "completed", "rank/a").value == "a: PAGE A"
    assert graph.work("read").state == "running"

    graph = open_system(agents).graph("g")
    assert drive(graph, *plan).status == "reconciled"
    assert graph.output("sum") == [[key, f"{key}: {page}"] for key, page in ALL_PAGES]
    assert graph.work("rank/a").attempts == 1


@pytest.mark.parametrize("retried", ["read/a", "read"])
def test_a_failed_item_spares_its_siblings_and_can_be_retried(open_system, retried):
    plan = [CRAWL, Work("read", "read", each="crawl", retry=Retry(2, delay=0)), JOIN]
    graph = open_system({**AGENTS, "read": read_all_but_a}).graph("g")
    result = drive(graph, *plan)
    assert (result.status, list(result.failures)) == ("failed", ["read/a"])
    assert reasons(result) == {"sum": "upstream_failed"}
    assert [graph.work(f"read/{key}").attempts for key in "abc"] == [2, 1, 1]
    assert graph.output("read/b") == "PAGE B"

    graph = open_system(AGENTS).graph("g")
    graph.retry(retried)
    assert drive(graph).status == "reconciled"
    assert graph.output("sum") == ALL_PAGES
    assert len(events_of(graph, "attempt_begun", "read/b")) == 1


def test_an_all_settled_join_takes_in_failed_items(open_system):
    def tally(run):
        return list(run.inputs["read"]), {name: e.message for name, e in run.failures.items()}

    graph = open_system({**AGENTS, "read": read_all_but_a}).graph("g")
    assert drive(graph, CRAWL, READ).status == "failed"

    graph = open_system({**AGENTS, "tally": tally}).graph("g")
    result = drive(graph, Work("sum", "tally", after=["read"], join="all_settled"))
    assert result.status == "reconciled"
    assert graph.output("sum") == [["c", "b"], {"read/a": "unreadable"}]


def test_a_failed_source_holds_the_join_until_it_is_retried(open_system):
    def crawl_and_fail(run):
        run.emit("page c", key="c")
        raise ConnectionError

    graph = open_system({**AGENTS, "crawl": crawl_and_fail}).graph("g")
    result = drive(graph, CRAWL, READ, JOIN)
    assert (graph.output("read/c"), reasons(result)["sum"]) == ("PAGE C", "upstream_failed")

    graph = open_system(AGENTS).graph("g")
    graph.retry("crawl")
    assert drive(graph).status == "reconciled"
    assert graph.output("sum") == ALL_PAGES
    assert len(events_of(graph, "attempt_begun", "read/c")) == 1


def test_each_work_added_later_gets_the_earlier_records_and_shares_its_inputs(open_system):
    drive(open_system(AGENTS).graph("g"), CRAWL)

    def describe(run):
        return [run.instruction, run.args, run.item, dict(run.inputs), run.item in run.prompt]

    graph = open_system({**AGENTS, "read": describe, "style": lambda run: "terse"}).graph("g")
    each = Work("read", "read", "summarize", {"words": 9}, each="crawl", after=["style"])
    drive(graph, Work("style", "style"), each)
    assert graph.output("read/a") == ["summarize", {"words": 9}, "page a", {"style": "terse"}, True]
    assert list(graph.output("read")) == ["c", "a", "b"]


def test_a_source_with_no_items_gives_an_empty_join(open_system):
    graph = open_system({**AGENTS, "crawl": lambda run: None}).graph("g")
    assert drive(graph, CRAWL, READ, JOIN).status == "reconciled"
    assert graph.output("sum") == []


def test_each_item_is_approved_on_its_own(open_system):
    plan = [CRAWL, Work("read", "read", each="crawl", approval=True)]
    waiting = reasons(drive(open_system(AGENTS).graph("g"), *plan))
    assert [waiting[f"read/{key}"] for key in "abc"] == ["approval_required"] * 3

    graph = open_system(AGENTS).graph("g")
    graph.approve("read/a")
    graph.reject("read/b")
    drive(graph)
    assert [graph.work(f"read/{k}").state for k in "abc"] == ["completed", "stopped", "pending"]


def test_stopping_each_work_stops_its_items_and_adds_no_more(open_system):
    go_on = threading.Event()

    def crawl_slowly(run):
        run.emit("page a", key="a")
        go_on.wait(PATIENCE)
        run.emit("page b", key="b")

    agents = {"crawl": crawl_slowly, "read": until_cancelled}
    graph = open_system(agents).graph("g")
    graph.schedule_update(add_work=[CRAWL, READ])
    wait_for(graph, "noted", "read/a")
    graph.schedule_update(stop=[Stop("read", "enough")])
    go_on.set()
    drive(graph)

    graph = open_system(agents).graph("g")
    assert drive(graph, CRAWL, READ).status == "reconciled"
    states = {row.work_id: row.state for row in graph.view().readiness.work}
    assert states == {"crawl": "completed", "read": "stopped", "read/a": "stopped"}


def test_keys_of_any_shape_stay_apart(open_system):
    keys = ["https://example.org/a?b=c", "a/b", "a", "潮", "k" * 256]

    def emit_keys(run):
        for key in keys:
            run.emit(None, key=key)

    graph = open_system({**AGENTS, "crawl": emit_keys, "read": lambda run: run.key}).graph("g")
    drive(graph, CRAWL, READ, JOIN)
    assert graph.output("sum") == [[key, key] for key in keys]
    assert [graph.output(f"read/{key}") for key in keys] == keys


def test_each_of_nothing_is_refused(open_system):
    graph = open_system(AGENTS).graph("g")
    with refused("unknown_work", "crawl"):
        graph.schedule_update(add_work=[READ])


@pytest.mark.timeout(max(180, ITEMS // 50))
def test_many_items_in_two_stages_with_a_restart_in_the_middle(open_system):
    calls, halfway = Counter(), threading.Event()

    def numbers(run):
        for n in range(ITEMS):
            run.emit(n, key=str(n))

    def double(run):
        calls[run.work_id] += 1
        if run.item == ITEMS // 2 and run.attempt == 1 and run.work_id.startswith("read"):
            halfway.set()
            run.cancelled.wait()
        return 2 * run.item

    def check(run):
        return list(run.inputs["again"].items()) == [(str(n), 4 * n) for n in range(ITEMS)]

    agents = {"crawl": numbers, "read": double, "check": check}
    plan = [CRAWL, READ, Work("again", "read", each="read"), Work("ok", "check", after=["again"])]
    open_system(agents).graph("g").schedule_update(add_work=plan)
    assert halfway.wait(PATIENCE + ITEMS / 100)

    system = open_system(agents)
    graph = system.graph("g")
    done = [row.work_id for row in graph.view().readiness.work if row.state == "completed"]
    before = calls.copy()
    assert graph.reconcile_and_wait().status == "reconciled"
    assert graph.output("ok") is True
    assert done
    assert all(calls[work_id] == before[work_id] for work_id in done)
    view = graph.view()
    assert len(view.schedule.work) == 2 * ITEMS + len(plan)
    assert view == replay(system.log, "g")
