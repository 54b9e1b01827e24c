"""Erased bytes leave the file by themselves, whatever else uses the log meanwhile."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from faults.processes import Child, await_parent, say
from support import PATIENCE, refused
from support.audit import cli, cli_json, run_cli, table, verified
from support.data_files import faults_in
from support.erasure import AGENTS, EVER, files_with, head_of, run_graph
from support.hosting import Clock, drive

from graphfold.actors import ControlStore, System, Work, connect, retention
from graphfold.actors.remote import hostless
from graphfold.actors.store import compactor
from graphfold.eventlog import EventLog
from graphfold.eventlog.storage import environment
from graphfold.eventlog.storage import writer as writing
from graphfold.eventlog.storage.writer import LogWriter
from graphfold.eventlog.transfer import compacting
from graphfold.eventlog.transfer.backup import back_up
from graphfold.projections import read_output, verify
from graphfold.projections.reindex import index_segments

SECRET = "the topic of secret"
FORMAT_2 = Path(__file__).parents[1] / "fixtures" / "format2" / "log"
REMOVALS = {
    "forget": lambda client: client.graph("secret").forget(),
    "prune": lambda client: client.prune(EVER),
}


@pytest.fixture
def path(log_path):
    with System(log_path, AGENTS) as system:
        run_graph(system, "secret", Work("w", "echo", SECRET * 300))
        run_graph(system, "kept", Work("w", "echo", "public"), Work("gate", "echo", approval=True))
    return log_path


class Compactions:
    """Counts the hosts' compactions, and calls `meanwhile` once the first has copied all rows."""

    def __init__(self, monkeypatch):
        self.ended, self.meanwhile = threading.Semaphore(0), None
        monkeypatch.setattr(compactor, "compact", self._compact)

    def await_one(self):
        assert self.ended.acquire(timeout=PATIENCE)

    def _compact(self, writer):
        try:
            return compacting.compact(writer, self._on_progress)
        finally:
            self.ended.release()

    def _on_progress(self, done, total):
        if done == total and self.meanwhile:
            action, self.meanwhile = self.meanwhile, None
            action()


@pytest.fixture
def compactions(monkeypatch):
    return Compactions(monkeypatch)


@pytest.mark.parametrize("removal", REMOVALS)
def test_with_no_host_they_leave_at_once(path, removal, compactions, monkeypatch):
    monkeypatch.setattr("graphfold.eventlog.storage.pruning.EVENTS_REMOVED_AT_ONCE", 2)
    with connect(path) as client:
        assert REMOVALS[removal](client)
        assert (files_with(path, SECRET), verify(client.log).compaction_owed) == ([], False)
        assert client.graph("kept").output("w") == "notes on public"
        client.graph("kept").approve("gate")
    compactions.await_one()
    assert not compactions.ended.acquire(blocking=False)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("removal", REMOVALS)
def test_with_a_host_they_leave_at_its_close(path, removal, shared):
    with System(path, AGENTS, shared=shared) as system:
        assert REMOVALS[removal](system)
        assert cli_json("verify", path)["compaction_owed"]
        assert "Compaction owed" in cli("verify", path).stdout
        head = system.log.head
    assert (files_with(path, SECRET), head_of(path)) == ([], head)
    assert "owed" not in cli("verify", path).stdout


@pytest.mark.parametrize("passes", ["on its clock", "though its clock stands still"])
def test_or_within_the_hour(path, compactions, monkeypatch, passes):
    now = time.time()
    clock = Clock() if passes == "on its clock" else lambda: now
    with System(path, AGENTS, clock=clock) as system:
        if passes == "on its clock":
            system.graph("secret").forget()
            clock.skipped = 3600
        else:
            monkeypatch.setattr(compactor, "DELAY_SECONDS", 0.01)
            system.graph("secret").forget()
        compactions.await_one()
        assert (files_with(path, SECRET), verify(system.log).compaction_owed) == ([], False)
        assert run_graph(system, "later").output("w") == "notes on the topic of later"
    assert not compactions.ended.acquire(blocking=False)


def forget_and_stay(path):
    System(path, AGENTS).graph("secret").forget()
    say("forgotten")
    await_parent()


@pytest.mark.parametrize("heir", ["host", "control store", "client"])
def test_what_a_killed_host_owed_is_done_by_the_next_writer(path, compactions, heir):
    with Child(forget_and_stay, path) as host:
        host.hear()
    assert verified(path).compaction_owed
    with {"host": System, "control store": ControlStore.open, "client": connect}[heir](path) as it:
        if heir == "client":
            it.graph("kept").approve("gate")
        compactions.await_one()
        assert (files_with(path, SECRET), verified(path).compaction_owed) == ([], False)


def test_a_log_of_release_2_with_erasures_owes_one(tmp_path):
    path = shutil.copytree(FORMAT_2, tmp_path / "log")
    before = verified(path)
    assert before.erased_payloads and before.compaction_owed
    System(path).close()
    after = verified(path)
    assert (after.head, after.compaction_owed) == (before.head, False)


def test_a_log_that_owes_nothing_is_not_rewritten_or_read_from_its_start(path, monkeypatch):
    monkeypatch.setattr(writing, "_EVENTS_PER_CLEAN_NOTE", 5)
    with (path / "data.mdb").open() as file, System(path, AGENTS) as system:
        run_graph(system, "content_erased")
        system.close()
        assert (path / "data.mdb").samefile(f"/dev/fd/{file.fileno()}")
    with table(path, "meta") as rows:
        clean_until = int(rows[b"clean_until"])
    assert 0 < verified(path).position - clean_until <= 10


@pytest.mark.parametrize("removal", REMOVALS)
def test_what_is_committed_meanwhile_stays_and_what_is_removed_meanwhile_is_owed(
    path, compactions, monkeypatch, removal
):
    monkeypatch.setattr("graphfold.actors.retention.PATIENCE_SECONDS", 0)
    with System(path, AGENTS, shared=True) as system, connect(path) as client:

        def meanwhile():
            REMOVALS[removal](client)
            follow_up = Work("more", operator="w", instruction="x")
            drive(client.graph("new"), Work("w", "echo", "new"), follow_up)

        compactions.meanwhile = meanwhile
        assert cli_json("compact", path)["head"] == system.log.head
        assert verify(system.log).compaction_owed
        assert client.graph("new").output("more") == "notes on x"
    assert (files_with(path, SECRET), faults_in(path)) == ([], [])
    found = verified(path)
    assert (found.compaction_owed, found.leftover_graphs) == (False, 0)


def test_receipts_outlast_it_unless_they_may_quote_what_went(path):
    keys = [int(time.time()).to_bytes(8) + name for name in (b"numbers", b"text", b"late")]
    results = [b"\x91\x81\xa8revision\x01", b"\x91\x81\xa6reason\xa6secret", b"\x91\xa4text"]
    with EventLog.open(path) as log:
        writer = LogWriter(log)
        writer.append([], list(zip(keys[:2], results, strict=False)))
        compacting.compact(writer, lambda done, total: writer.append([], [(keys[2], results[2])]))
        assert list(map(log.receipt, keys)) == [results[0], b"\xc1", results[2]]


def serve(path, shared):
    """Keeps writing, and reading what it wrote, until it is told to end."""
    with System(path, AGENTS, shared=shared) as system:
        system.graph("secret").forget()
        ending = threading.Thread(target=await_parent)
        ending.start()
        count = 0
        while ending.is_alive():
            name = f"busy-{count}"
            assert run_graph(system, name).output("w") == f"notes on the topic of {name}"
            if (count := count + 1) == 1:
                say("busy")
        say(count)


@pytest.mark.parametrize("shared", [False, True])
def test_compact_works_beside_a_busy_host_and_its_readers(path, shared):
    with Child(serve, path, shared) as host, EventLog.open(path, readonly=True) as reader:
        host.hear()
        for number in range(3):
            position = reader.position
            assert cli_json("compact", path)["position"] >= position
            assert not verify(reader).compaction_owed
            assert SECRET.encode() not in (path / "data.mdb").read_bytes()
            if shared:
                with System(path, AGENTS, shared=True) as follower:
                    assert run_graph(follower, f"follower-{number}").output("w")
        ((count,),) = host.finish()
        assert read_output(reader, f"busy-{count - 1}", "w")
    assert verified(path).graphs == 2 + count + 3 * shared
    assert not [file for file in path.iterdir() if "compact" in file.name]


def test_no_thread_reads_the_old_file_while_another_opens_the_new_one(path, monkeypatch):
    with connect(path) as client, ThreadPoolExecutor(1) as pool:
        run_cli("compact", path, check=True)
        run_cli("forget", path, "-g", "secret", check=True)
        reconnect, seen = environment.Environment._reconnect, []

        def read_first(*arguments):
            monkeypatch.setattr(environment.Environment, "_reconnect", reconnect)
            seen.append(pool.submit(client.graph("secret").work, "w").result(PATIENCE))
            return reconnect(*arguments)

        monkeypatch.setattr(environment, "SECONDS_TO_NOTICE", PATIENCE)
        monkeypatch.setattr(environment.Environment, "_reconnect", read_first)
        assert client.log.position
        assert [work.erased for work in seen] == [True]


def test_a_subscription_goes_on_across_it(path):
    with (
        System(path, AGENTS, shared=True) as system,
        connect(path) as client,
        client.graph("new").subscribe() as events,
    ):
        cli("compact", path)
        run_graph(system, "new")
        assert events.get(PATIENCE).kind == "work_added"


@pytest.mark.parametrize("job", ["verify", "backup"])
def test_a_read_of_the_whole_log_starts_over_if_it_loses_rows(path, tmp_path, monkeypatch, job):
    monkeypatch.setattr("graphfold.actors.retention.PATIENCE_SECONDS", 0)
    monkeypatch.setattr("graphfold.eventlog.storage.pages.PAGE_ROWS", 1)
    with EventLog.open(path, readonly=True) as log:

        def meddle(done, total):
            if not log.pruned_count():
                cli("prune", path, "--idle-for", "0s")
                assert not files_with(path, SECRET)

        if job == "verify":
            found = verify(log, on_progress=meddle)
        else:
            back_up(log, tmp_path / "copy", index_segments, meddle)
            found = verified(tmp_path / "copy")
        assert (found.head, found.pruned_graphs) == (log.head, 1)


def test_an_archive_starts_over_without_what_was_pruned_and_compacted(path, tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "PATIENCE_SECONDS", 0)
    stored_frames, archive = EventLog.stored_frames, tmp_path / "archive"
    between = time.time()
    with System(path, AGENTS) as system:
        run_graph(system, "newer")

    def read_after_another_prune(*arguments):
        monkeypatch.setattr(EventLog, "stored_frames", stored_frames)
        assert client.prune(between) == ["secret"]
        assert not files_with(path, SECRET)
        return stored_frames(*arguments)

    monkeypatch.setattr(EventLog, "stored_frames", read_after_another_prune)
    with connect(path) as client:
        assert client.prune(EVER, archive=archive) == ["newer"]
        assert verify(client.log, archives=[archive]).unproved_graphs == 1


def test_a_backup_has_nothing_that_was_erased_while_it_was_made(log_path, tmp_path, monkeypatch):
    monkeypatch.setattr("graphfold.eventlog.storage.pages.PAGE_ROWS", 1)
    monkeypatch.setattr("graphfold.eventlog.storage.batch._COMMIT_BYTES", 0)
    with System(log_path, AGENTS) as system:
        graph = run_graph(system, "secret", Work("w", "echo", SECRET * 3000))
        back_up(system.log, tmp_path / "copy", index_segments, lambda *_: graph.forget())
    assert files_with(tmp_path / "copy", SECRET) == []
    with EventLog.open(tmp_path / "copy", readonly=True) as copy:
        assert (verify(copy).compaction_owed, copy.copied_at) == (False, copy.position)


def test_with_no_room_the_host_goes_on_and_it_stays_owed(path, monkeypatch, caplog):
    with System(path, AGENTS) as system:
        system.graph("secret").forget()
        usage = shutil.disk_usage(path)._replace(free=100)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
        refusal = cli_json("compact", path, code=1)
        assert (refusal["reason"], "100 are free" in refusal["message"]) == (
            "log_write_failed",
            True,
        )
        assert run_graph(system, "later").output("w")
    assert "Erased bytes are still in its file" in caplog.text
    assert cli_json("forget", path, "-g", "later")["compaction_owed"]
    monkeypatch.undo()
    assert "have left the log's file" in cli("forget", path, "-g", "later").stdout
    assert not files_with(path, SECRET)


def test_a_log_that_took_the_place_of_a_moved_one_is_not_written_over(path, tmp_path):
    with System(path, AGENTS) as system:
        system.graph("secret").forget()
        path.rename(tmp_path / "moved")
        with System(path, AGENTS) as other:
            run_graph(other, "other")
            head = other.log.head
    assert (head_of(path), verified(tmp_path / "moved").compaction_owed) == (head, True)


def test_a_request_waits_for_a_compaction_that_is_under_way(path, compactions):
    answers = []
    second = threading.Thread(target=lambda: answers.append(hostless.compact_log(path)))
    with System(path, AGENTS) as system:

        def meanwhile():
            system.graph("secret").forget()
            second.start()

        compactions.meanwhile = meanwhile
        hostless.compact_log(path)
        second.join()
        assert (answers[0].head, files_with(path, SECRET)) == (system.log.head, [])


def test_a_writer_that_takes_no_request_is_named(path, monkeypatch):
    monkeypatch.setattr(hostless, "HOST_PATIENCE_SECONDS", 0.1)
    with EventLog.open(path), refused("log_locked", "does not answer"):
        hostless.compact_log(path)
    assert not list(path.glob("compact*"))


@pytest.mark.parametrize("then", ["kept", "pruned later"])
def test_an_archive_whose_graphs_all_went_on_is_sound_and_proves_nothing(path, tmp_path, then):
    archive = tmp_path / "archive"
    with System(path, AGENTS) as system:

        def use_it_again(command):
            if command.plans:
                run_graph(system, "secret", Work("more", "echo"))
            return system._backend.submit(command)

        assert retention.prune(system.log, use_it_again, EVER, archive).pruned == []
        if then == "pruned later":
            assert system.prune(EVER) == ["secret"]
        assert verify(system.log, archives=[archive]).unproved_graphs == (then == "pruned later")
