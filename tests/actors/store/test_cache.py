"""Graphs load on first use, through indexes that can be thrown away, and leave when idle."""

import gc
import time

import lmdb
import pytest
from support import PATIENCE, refused, wait_for

from graphfold.actors import Finish, System, Work
from graphfold.actors.store import cache as residents
from graphfold.eventlog import EventLog
from graphfold.eventlog.storage import graph_pages
from graphfold.eventlog.storage import reader as log
from graphfold.projections import replay
from graphfold.projections.state.graph import GraphState

AGENTS = {"step": lambda run: run.graph_id}


def run_graphs(system, names):
    for graph in map(system.graph, names):
        graph.schedule_update(add_work=[Work("a", "step"), Work("b", "step", after=["a"])])
        assert graph.reconcile_and_wait().status == "reconciled"


def in_memory(prefix):
    gc.collect()
    folds = [each for each in gc.get_objects() if type(each) is GraphState]
    return {fold.graph_id for fold in folds if fold.graph_id.startswith(prefix)}


def await_unloading(prefix, leaving):
    deadline = time.monotonic() + PATIENCE / 2
    while len(left := in_memory(prefix)) > leaving:
        assert time.monotonic() < deadline, f"{sorted(left)} are still in memory"
        time.sleep(0.02)


def test_only_so_many_idle_graphs_stay_in_memory(open_system, monkeypatch):
    monkeypatch.setattr(residents, "MAX_IDLE_GRAPHS", 4)
    monkeypatch.setattr(residents, "MAX_IDLE_SECONDS", 3600)
    system = open_system(AGENTS)
    run_graphs(system, [f"many-{n}" for n in range(30)])
    system.graph("many-29").view()
    await_unloading("many-", leaving=4)
    assert "many-29" in in_memory("many-")
    assert system.graph("many-0").output("b") == "many-0"


def test_an_idle_graph_leaves_memory_and_comes_back_the_same(open_system, monkeypatch):
    monkeypatch.setattr(residents, "MAX_IDLE_SECONDS", 0.05)
    system = open_system(AGENTS)
    graph = system.graph("idle-1")
    run_graphs(system, [graph.id])
    view = graph.view()
    await_unloading("idle-", leaving=0)
    assert graph.view() == view
    graph.schedule_update(add_work=[Work("c", "step", after=["b"])])
    assert graph.reconcile_and_wait().status == "reconciled"


def test_work_goes_on_when_graphs_leave_at_every_chance(open_system, monkeypatch):
    monkeypatch.setattr(residents, "MAX_IDLE_GRAPHS", 0)
    runs = []
    system = open_system({"step": lambda run: runs.append((run.graph_id, run.work_id))})
    graphs = [system.graph(f"g{n}") for n in range(4)]
    for step in range(25):
        for graph in graphs:
            after = [f"w{step - 1}"] if step else []
            graph.schedule_update(add_work=[Work(f"w{step}", "step", after=after)])
    for graph in graphs:
        wait_for(graph, "completed", "w24")
        assert replay(system.log, graph.id) == graph.view()
    assert len(runs) == len(set(runs)) == 100


def test_opening_listing_and_recovering_read_no_idle_graph(open_system, monkeypatch):
    run_graphs(open_system(AGENTS), [f"g{n}" for n in range(10)] + ["last"])
    read, unpack = set(), log.unpack_frame

    def spy(*stored):
        frame = unpack(*stored)
        read.add(frame.graph_id)
        return frame

    monkeypatch.setattr(log, "unpack_frame", spy)
    monkeypatch.setattr(graph_pages, "unpack_frame", spy)
    system = open_system(AGENTS)
    assert len(system.graph_ids(closed=False)) == 11
    assert system.recover() == []
    assert read <= {"last"}, "only the log's last frame is needed, for its head"
    assert system.graph("g3").output("a") == "g3"
    assert read - {"last"} == {"g3"}


def drop_tables(txn, tables):
    txn.drop(tables["index"])
    txn.drop(tables["holds"])


def empty_tables(txn, tables):
    txn.drop(tables["index"], delete=False)
    txn.drop(tables["holds"], delete=False)


def lose_a_few_rows(txn, tables):
    cursor = txn.cursor(tables["index"])
    for key in list(cursor.iternext(values=False))[1::2]:
        txn.delete(key, db=tables["index"])


def use_another_version(txn, tables):
    txn.put(b"index_version", b"0", db=tables["meta"])
    txn.put(b"a row of that version", b"?", db=tables["index"])


def cut_a_rebuild_short(txn, tables):
    txn.delete(b"index_version", db=tables["meta"])


def with_tables(path, action):
    with lmdb.open(str(path), max_dbs=8) as env, env.begin(write=True) as txn:
        names = ("meta", "index", "holds", "lookups")
        return action(txn, {name: env.open_db(name.encode(), txn=txn) for name in names})


def all_rows(txn, tables):
    rows = {name: dict(txn.cursor(table)) for name, table in tables.items()}
    del rows["meta"][b"lookups_built_at"]
    return rows


@pytest.mark.parametrize(
    "damage", [drop_tables, empty_tables, lose_a_few_rows, use_another_version, cut_a_rebuild_short]
)
def test_a_writable_open_rebuilds_missing_or_outdated_indexes(log_path, damage):
    with System(log_path, AGENTS) as system:
        run_graphs(system, ["closed", "idle"])
        system.graph("closed").schedule_update(finish=Finish(["b"]))
        system.graph("asking").schedule_update(add_work=[Work("a", "step", approval=True)])
        system.graph("asking").reconcile_and_wait()
        system.store.commit_schedule_update("unfinished", [Work("a", "step")])
        system.store.provision_operator("unfinished", "a", 1, session_id="the host's own")
        system.store.claim_intent_at_schedule_revision("unfinished", "a", 1)
        head = system.log.head
    rows = with_tables(log_path, all_rows)
    with_tables(log_path, damage)

    with EventLog.open(log_path, readonly=True) as reader, refused("index_outdated"):
        reader.graph_ids()
    with System(log_path, AGENTS) as system:
        assert system.log.head == head
        assert system.graph_ids(closed=True) == ["closed"]
        assert system.graph_ids(waiting="approval_required") == ["asking"]
    assert with_tables(log_path, all_rows) == rows
    with System(log_path, AGENTS) as system:
        assert system.recover() == ["asking", "unfinished"]
        assert wait_for(system.graph("unfinished"), "completed").value == "unfinished"
