"""Pruning in a live host, and copying and compacting what is left."""

import json
import os
import shutil
import time
from datetime import UTC, datetime

import pytest
from faults.processes import Child, await_parent, say
from support import refused
from support.audit import cli, cli_json, table, verified
from support.erasure import AGENTS, EVER, files_with, head_of, prune, run_graph, write_interleaved

from graphfold.actors import ControlStore, Work, retention
from graphfold.eventlog import EventLog
from graphfold.eventlog.storage import pruning
from graphfold.eventlog.storage.connection import NO_RESULT
from graphfold.eventlog.storage.writer import LogWriter
from graphfold.eventlog.transfer.backup import back_up
from graphfold.eventlog.transfer.export import export_lines
from graphfold.projections import replay, verify
from graphfold.projections.reindex import index_segments


def test_only_graphs_that_are_idle_and_have_ended_are_pruned(open_system):
    now = [100.0]
    agents = {"fail": lambda run: 1 / 0, "ask": lambda run: run.wait("it"), **AGENTS}
    system = open_system(agents, clock=lambda: now[0])
    run_graph(system, "done")
    run_graph(system, "failed", Work("a", "fail"), Work("b", "echo", after=["a"]))
    run_graph(system, "approval", Work("a", "echo", approval=True))
    run_graph(system, "question", Work("a", "ask"))
    system.graph("paused").stop()
    system.graph("paused").schedule_update([Work("a", "echo")])
    now[0] = 200.0
    run_graph(system, "recent")
    assert system.prune(100) == []
    assert system.prune(datetime.fromtimestamp(200, UTC)) == ["done", "failed"]
    assert system.graph_ids() == ["approval", "paused", "question", "recent"]
    assert system.prune(200.001) == ["recent"]
    assert verify(system.log).pruned_graphs == 3


def test_a_pruned_id_never_runs_again_and_others_keep_their_positions(open_system):
    system = open_system(AGENTS)
    old = run_graph(system, "old")
    kept = run_graph(system, "kept", Work("w", "echo", approval=True)).view()
    position = system.log.position
    assert system.prune(EVER, by="ops", reason="retention") == ["old"]
    assert system.log.position == position + 1
    for restart in (False, True):
        if restart:
            system = open_system(AGENTS)
            old = system.graph("old")
        for call in (
            old.view,
            old.reconcile_and_wait,
            old.forget,
            lambda: old.output("w"),  # noqa: B023
            lambda: old.schedule_update([Work("w", "echo")]),  # noqa: B023
            lambda: replay(system.log, "old"),  # noqa: B023
        ):
            with refused("graph_pruned", "by ops", "retention"):
                call()
        assert system.graph("kept").view() == kept
        assert "old" not in system.recover()


def test_a_subscriber_hears_that_its_graph_was_pruned(open_system):
    system = open_system(AGENTS)
    graph = run_graph(system, "g")
    with refused("graph_pruned"):
        for event in graph.subscribe():
            if event.kind == "completed":
                system.prune(EVER)


def test_a_live_host_reuses_the_space(open_system, log_path):
    system, sizes = open_system(AGENTS), []
    for wave in range(4):
        for number in range(10):
            run_graph(system, f"g{wave}-{number}", Work("w", "echo", "x" * 50_000))
        assert len(system.prune(EVER)) == 10
        sizes.append((log_path / "data.mdb").stat().st_size)
    assert sizes[0] > 1_000_000 and sizes[-1] < 1.5 * sizes[0]


def test_a_graph_that_is_used_while_it_is_archived_stays(open_system, tmp_path, monkeypatch):
    system = open_system(AGENTS)
    for graph_id in ("before its plan", "before its commit", "idle"):
        run_graph(system, graph_id)
    plan = retention.plan_pruning

    def plan_while_it_is_used(log, graph_id):
        if graph_id == "before its plan":
            run_graph(system, graph_id, Work("more", "echo"))
        planned = plan(log, graph_id)
        if graph_id == "before its commit":
            run_graph(system, graph_id, Work("more", "echo"))
        return planned

    with monkeypatch.context() as patch:
        patch.setattr(retention, "plan_pruning", plan_while_it_is_used)
        assert system.prune(EVER, archive=tmp_path / "first") == ["idle"]
    assert len(system.prune(EVER, archive=tmp_path / "second")) == 2
    assert verify(system.log, archives=[tmp_path / "first"]).unproved_graphs == 2
    both = [tmp_path / "first", tmp_path / "second"]
    assert verify(system.log, archives=both).unproved_graphs == 0


def test_an_archive_leaves_out_what_another_prune_takes_first(open_system, tmp_path, monkeypatch):
    system = open_system(AGENTS)
    run_graph(system, "older")
    between = time.time()
    run_graph(system, "newer")
    archives = [tmp_path / "quick", tmp_path / "slow"]

    def write_after_another_prune(*arguments):
        monkeypatch.undo()
        assert system.prune(between, archive=archives[0]) == ["older"]
        retention.write_archive(*arguments)

    monkeypatch.setattr(retention, "write_archive", write_after_another_prune)
    assert system.prune(EVER, archive=archives[1]) == ["newer"]
    assert verify(system.log, archives=archives).unproved_graphs == 0


def test_a_graph_that_another_prune_takes_as_it_is_chosen_is_no_damage(open_system, monkeypatch):
    system = open_system(AGENTS)
    run_graph(system, "g")

    def read_after_another_prune(position):
        monkeypatch.undo()
        assert system.prune(EVER) == ["g"]
        return system.log.frame_at(position)

    monkeypatch.setattr(system.log, "frame_at", read_after_another_prune)
    assert system.prune(EVER) == []


def test_nothing_is_pruned_unless_the_archive_is_written(open_system, tmp_path):
    system = open_system(AGENTS)
    run_graph(system, "g")
    (tmp_path / "taken").write_text("an earlier archive")
    with refused("destination_exists"):
        system.prune(EVER, archive=tmp_path / "taken")
    with refused("file_unavailable", "Nothing was pruned"):
        system.prune(EVER, archive=tmp_path / "no folder" / "file")
    for moment in ("90d", None, datetime.now()):
        with refused("invalid_argument", "idle_before"):
            system.prune(moment)
    assert system.graph_ids() == ["g"]
    assert (tmp_path / "taken").read_text() == "an earlier archive"
    system.prune(EVER, archive=tmp_path / "new")
    assert (tmp_path / "new").stat().st_mode & 0o077 == 0


def test_the_holds_of_a_pruned_graph_go_with_it(open_system):
    system = open_system(AGENTS)
    run_graph(system, "g", Work("a", "echo"), Work("follow-up", operator="a"))
    system.close()
    with table(system.log.path, "holds") as rows:
        assert rows
    assert prune(system.log.path) == ["g"]
    for name, left in {"holds": 0, "index": 0, "payloads": 0, "frames": 1}.items():
        with table(system.log.path, name) as rows:
            assert len(rows) == left
    with ControlStore.open(system.log.path) as store:
        assert verify(store.log).graphs == 0


@pytest.mark.parametrize("job", ["verify", "export", "backup"])
def test_a_reader_of_the_whole_log_survives_a_prune_and_a_forget(
    open_system, log_path, tmp_path, monkeypatch, job
):
    monkeypatch.setattr(retention, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr("graphfold.eventlog.storage.pages.PAGE_ROWS", 2)
    write_interleaved(log_path)
    system = open_system(AGENTS)
    head = system.log.head

    def meddle(done, total):
        if not system.log.pruned_count():
            assert system.prune(EVER) == ["a", "b"]
            system.graph("kept").forget("w2")

    if job == "verify":
        assert verify(system.log, on_progress=meddle).head == head
    elif job == "backup":
        back_up(system.log, tmp_path / "copy", index_segments, meddle)
    else:
        (tmp_path / "file").write_bytes(b"".join(export_lines(system.log, meddle)))
        cli("import", tmp_path / "file", tmp_path / "copy")
    if job != "verify":
        copied = verified(tmp_path / "copy")
        assert (copied.head, copied.erased_payloads) == (system.log.head, 2)
        assert (copied.pruned_graphs, copied.leftover_graphs) == (2, 0)
    assert (system.graph_ids(), verify(system.log).leftover_graphs) == (["kept"], 2)
    assert system.prune(0) == []
    assert verify(system.log).leftover_graphs == 0


def test_a_removal_that_was_cut_short_is_sound_and_is_finished_later(log_path, monkeypatch):
    monkeypatch.setattr(pruning, "EVENTS_REMOVED_AT_ONCE", 4)
    write_interleaved(log_path)
    with EventLog.open(log_path) as log:
        writer = LogWriter(log)
        writer.prune(pruning.Prune((pruning.plan_pruning(log, "a"),)), time.time())
        assert writer.prune(pruning.Prune(leftovers=("a", "b")), 0).outcome.leftovers == ("a",)
        writer.rebuild_index(index_segments(log))
        assert (verify(log).leftover_graphs, log.graph_ids()) == (1, ["b", "kept"])
        assert [frame.graph_id for frame in log.frames()].count("a") == 1
    compacted = shutil.copytree(log_path, log_path.with_name("compacted"))
    cli("compact", compacted)
    assert (verified(compacted).leftover_graphs, files_with(compacted, "topic of a")) == (0, [])
    assert prune(log_path) == ["b"]
    assert verified(log_path).leftover_graphs == 0


@pytest.fixture
def pruned(log_path, tmp_path):
    write_interleaved(log_path)
    cli("forget", log_path, "-g", "kept", "w0")
    assert prune(log_path, tmp_path / "archive") == ["a", "b"]
    return log_path


def test_exports_backups_and_compaction_keep_the_proof(pruned, tmp_path):
    before = verified(pruned)
    cli("export", pruned, "-o", tmp_path / "file")
    cli("import", tmp_path / "file", tmp_path / "imported")
    cli("backup", pruned, tmp_path / "backup")
    assert cli_json("compact", pruned)["head"] == before.head
    for path in (tmp_path / "imported", tmp_path / "backup", pruned):
        assert verified(path) == before
        assert not files_with(path, "the topic of a")
        assert cli_json("verify", path, "--archive", tmp_path / "archive")["unproved"] == []
        with EventLog.open(path, readonly=True) as log, refused("graph_pruned"):
            assert log.format == 3
            replay(log, "a")


def test_an_export_of_one_graph_has_nothing_of_the_others(log_path, tmp_path):
    write_interleaved(log_path)
    exported = cli("export", log_path, "--graph", "a").stdout
    lines = [json.loads(line) for line in exported.splitlines()]
    assert {line["graph_id"] for line in lines if line["type"] == "frame"} == {"a"}
    assert exported.count("notes on the topic of a") == 3 == exported.count("notes on")
    (tmp_path / "file").write_text(exported)
    assert "only some graphs" in cli("import", tmp_path / "file", tmp_path / "new", code=1).stderr
    cli("export", log_path, "--graph", "typo", code=2)


def read_twice(path):
    with EventLog.open(path, readonly=True) as log:
        frames = log.frames()
        say(next(frames).position)
        await_parent()
        say(len(list(frames)) > 0, log.graph_ids(), log.head)


def test_readers_move_on_with_a_compaction(pruned, open_system):
    (pruned / "data.mdb").chmod(0o640)
    with Child(read_twice, pruned) as reader, EventLog.open(pruned, readonly=True) as own:
        reader.hear()
        sizes = cli_json("compact", pruned)
        assert sizes["bytes_after"] == (pruned / "data.mdb").stat().st_size
        run_graph(open_system(AGENTS), "new")
        assert reader.finish() == [[True, ["kept", "new"], head_of(pruned)]]
        assert own.graph_ids() == ["kept", "new"]
    assert (pruned / "data.mdb").stat().st_mode & 0o777 == 0o640
    assert not os.path.exists(pruned / "compacting")


def test_compact_leaves_a_damaged_log_as_it_is_and_keeps_only_the_keys_of_receipts(pruned):
    key = int(time.time()).to_bytes(8)
    with EventLog.open(pruned) as log:
        LogWriter(log).append([], [(key, b"a pruned graph's reason")])
    cli("compact", pruned)
    with EventLog.open(pruned, readonly=True) as log:
        assert log.receipt(key) == NO_RESULT
    assert b"a pruned graph's reason" not in (pruned / "data.mdb").read_bytes()
    with table(pruned, "payloads") as rows:
        del rows[max(rows)]
    before = (pruned / "data.mdb").read_bytes()
    assert "is missing" in cli("compact", pruned, code=1).stderr
    assert (pruned / "data.mdb").read_bytes() == before
    cli("compact", pruned.with_name("typo"), code=2)
    assert not pruned.with_name("typo").exists()
