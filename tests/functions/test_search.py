"""Labels, `find`, `stats`, and spending by label."""

import shutil
import time
from datetime import UTC, datetime
from pathlib import Path

import lmdb
import pytest
from support import PATIENCE, refused, wait_for

from graphfold.actors import Run, Work, agent, connect
from graphfold.eventlog import EventLog
from graphfold.projections import verify

ACME = {"tenant": "acme"}


@agent
def job(run: Run, how: str) -> str:
    run.step("pay", lambda: run.spend(usd=0.1))
    if how == "fail":
        raise ConnectionError("down")
    if how == "ask":
        run.wait("question")
    run.step("pay more", lambda: run.spend(usd=0.1))
    return how


def rested(system, how, id, **labels):
    handle = system.start(job, how, id=id, labels=labels)
    handle.graph.reconcile_and_wait(PATIENCE)
    return handle


def ids(system, *labels, **filters):
    return [each.id for each in system.find(*labels, **filters).items]


@pytest.fixture
def system(open_system):
    system = open_system({"job": job, "plain": lambda run: 1})
    rested(system, "end", "a1", tenant="acme", plan="pro")
    rested(system, "fail", "a2", tenant="acme", plan="free")
    rested(system, "ask", "b1", tenant="beta", plan="pro")
    rested(system, "fail", "b2", tenant="beta", plan="pro")
    system.graph("g").schedule_update([Work("w", "plain")])
    system.graph("g").reconcile_and_wait(PATIENCE)
    return system


def test_find_gives_what_matches_every_filter_newest_first(system):
    assert ids(system) == ["g", "b2", "b1", "a2", "a1"]
    assert ids(system, ACME) == ["a2", "a1"]
    assert ids(system, {"tenant": "beta", "plan": "pro"}, state="failed") == ["b2"]
    assert ids(system, error="ConnectionError") == ["b2", "a2"]
    assert ids(system, waiting="answer_required", agent=job) == ["b1"]
    assert ids(system, agent="plain") == ["g"]
    assert ids(system, ACME, state="waiting") == ids(system, {"tenant": "nobody"}) == []
    (found,) = system.find(ACME, state="completed").items
    assert (found.labels, found.state) == ({"tenant": "acme", "plan": "pro"}, "completed")
    assert found.updated == list(system.log.frames("a1"))[-1].time


def test_pages_follow_each_other_while_runs_start(system):
    first = system.find(limit=2)
    rested(system, "end", "new")
    second = system.find(limit=2, cursor=first.next_cursor)
    last = system.find(limit=2, cursor=second.next_cursor)
    pages = [[each.id for each in page.items] for page in (first, second, last)]
    assert (pages, last.next_cursor) == ([["g", "b2"], ["b1", "a2"], ["a1"]], None)


def test_since_keeps_what_was_updated_from_then_on(system):
    since = datetime.now(UTC)
    assert ids(system, since=since) == []
    system.handle("b1").send("question")
    system.handle("b1").result(PATIENCE)
    assert ids(system, since=since) == ["b1"]
    rested(system, "end", "new")
    system.graph("a2").label(plan="max")
    assert ids(system, since=since) == ["new", "b1", "a2"]
    assert ids(system, ACME, since=since) == ["a2"]
    cursor = system.find(since=since, limit=2).next_cursor
    assert ids(system, since=since, cursor=cursor) == ["a2"]


def test_labels_change_and_go(system):
    system.graph("g").label(tenant="acme", team="ops")
    system.graph("a1").label(tenant=None, plan="max")
    assert ids(system, ACME) == ["g", "a2"]
    assert system.find({"plan": "max"}).items[0].labels == {"plan": "max"}
    with refused("graph_not_found"):
        system.graph("nothing").label(a="b")
    verify(system.log)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"labels": ["tenant"]}, "labels"),
        ({"state": "done"}, "state"),
        ({"waiting": "lunch"}, "waiting"),
        ({"cursor": "next"}, "cursor"),
        ({"limit": 0}, "limit"),
        ({"since": datetime(2030, 1, 1)}, "since"),
    ],
)
def test_a_bad_filter_is_named(open_system, arguments, named):
    with refused("invalid_argument", named):
        open_system().find(**arguments)


def test_stats_count_the_whole_log(system, log_path, open_system):
    stats = system.stats()
    assert stats.counts == {"completed": 2, "failed": 2, "waiting": 1}
    assert (stats.waiting, stats.oldest_due) == ({"answer_required": 1}, 0)
    assert stats.log_bytes == (log_path / "data.mdb").stat().st_size
    system.close()
    with connect(log_path) as client:
        client.start("job", "end")
    later = open_system([job], clock=lambda: time.time() + 100).stats()
    assert later.counts["running"] == 1
    assert 100 <= later.oldest_due < 100 + PATIENCE


def test_erasing_and_pruning_refund_nothing(system, log_path):
    system.graph("a2").forget()
    assert ids(system, ACME) == ["a1"]
    assert ids(system, error="ConnectionError") == ["b2"]
    system.prune(time.time() + 1)
    assert (ids(system), system.stats().counts) == (["b1"], {"waiting": 1})
    assert system.usage(ACME) == system.usage(ACME, per="day") == {"usd": 0.3}
    assert system.usage({"tenant": "beta", "plan": "pro"}) == {"usd": 0.2}
    with refused("graph_pruned"):
        system.handle("a1")
    verify(system.log)
    system.close()
    assert b"acme" not in (log_path / "data.mdb").read_bytes()


@pytest.mark.parametrize("change", ["drop", "add", "alter"])
def test_verify_finds_an_error_in_the_lookups_table(system, log_path, change):
    system.close()
    with lmdb.open(str(log_path), max_dbs=9) as env, env.begin(write=True) as txn:
        table = env.open_db(b"lookups", txn=txn)
        key, _ = next(iter(txn.cursor(table)))
        if change == "drop":
            txn.delete(key, db=table)
        else:
            txn.put(key + b"x" * (change == "add"), b"2", db=table)
    with EventLog.open(log_path, readonly=True) as log, refused("log_corrupt", "lookups table"):
        verify(log)


@pytest.mark.parametrize("fixture", ["format1", "format2"])
def test_a_log_of_an_earlier_format_can_be_searched(log_path, fixture):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / fixture / "log", log_path)
    with connect(log_path) as client:
        head = client.log.head
        with_work = set(client.graph_ids()) - {"wakes"}
        assert sorted(ids(client)) == sorted(with_work)
        assert sum(client.stats().counts.values()) == len(with_work)
        assert verify(client.log).head == head


def test_a_shared_budget_holds_all_graphs_with_its_labels(system):
    system.set_budget(ACME, usd=0.4)
    cut, held = rested(system, "end", "a3", **ACME), rested(system, "end", "a4", **ACME)
    assert rested(system, "end", "b3", tenant="beta").state() == "completed"
    assert (cut.graph.work("job").steps, held.graph.work("job").attempts) == (["pay"], 0)
    assert ids(system, waiting="budget_exhausted") == ["a4", "a3"]
    assert system.usage(ACME) == {"usd": 0.4}
    system.prune(time.time() + 1)
    assert rested(system, "end", "a5", **ACME).state() == "waiting"
    system.set_budget(ACME, usd=None)
    assert [each.result(PATIENCE) for each in (cut, held)] == ["end", "end"]
    verify(system.log)


def test_a_run_that_gets_other_labels_is_no_longer_held(system):
    system.set_budget(ACME, usd=0)
    held = rested(system, "end", "r", **ACME)
    held.graph.label(tenant="beta")
    assert held.result(PATIENCE) == "end"


def test_a_daily_budget_lets_go_at_midnight_also_after_a_restart(open_system):
    now = [datetime(2030, 1, 31, 23, 59, tzinfo=UTC).timestamp()]
    system = open_system([job], clock=lambda: now[0])
    system.set_budget(ACME, per="day", usd=0.1)
    assert rested(system, "end", "r", **ACME).state() == "waiting"
    now[0] += 61
    system = open_system([job], clock=lambda: now[0])
    system.recover()
    wait_for(system.graph("r"), "completed")
    assert system.usage(ACME, per="month") == {"usd": 0.1}
    assert system.usage(ACME) == {"usd": 0.2}


def test_a_bad_budget_writes_nothing(open_system):
    system = open_system()
    with refused("invalid_argument", "per"):
        system.set_budget(ACME, per="week", usd=1)
    with refused("invalid_argument", "one label or two"):
        system.set_budget({}, usd=1)
    assert system.log.position == 0
