"""A data.mdb that ends before its last page is sound if all that it lacks is free."""

import json
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import lmdb
import pytest
from faults.processes import Child, await_parent, run_child, say
from support import refused
from support.audit import cli_json, damage_in, verified
from support.data_files import faults_in, header_of, is_short
from support.hosting import drive

from graphfold.actors import System, Work, connect
from graphfold.eventlog import EventLog, GraphError
from graphfold.eventlog.storage import connection
from graphfold.projections import read_output, verify

FIXTURE = Path(__file__).parents[1] / "fixtures" / "short_file"
TIP = json.loads((FIXTURE / "tip.json").read_text())
AGENTS = {
    "echo": lambda run: run.instruction,
    "asking": lambda run: [run.step("draft", str, "again"), run.wait("title")],
}
NOBODY = 65534
# After every position, so that no event owns it.
SCRATCH_KEY = b"\xff" * 8


@pytest.fixture
def short_log(log_path):
    shutil.copytree(FIXTURE / "log", log_path)
    assert is_short(log_path)
    return log_path


def check_whole(path):
    with EventLog.open(path, readonly=True) as log:
        found = verify(log, TIP["head"])
        assert (found.noted_head_at, found.pruned_graphs) == (TIP["position"], TIP["pruned"])
        assert read_output(log, "ended", "w") == "kept " * 2000


def test_a_reader_finds_it_whole_and_changes_nothing(short_log):
    check_whole(short_log)
    assert (short_log / "data.mdb").read_bytes() == (FIXTURE / "log" / "data.mdb").read_bytes()


def read_without_permission_to_write(own_copy, locked):
    check_whole(own_copy)  # First, since `nobody` may be unable to import what this takes.
    if os.geteuid() == 0:
        os.setuid(NOBODY)
    assert not os.access(locked, os.W_OK)
    check_whole(locked)


def test_a_reader_needs_no_permission_to_write(short_log):
    with tempfile.TemporaryDirectory() as locked:
        os.chmod(shutil.copy(short_log / "data.mdb", locked), 0o444)
        os.chmod(locked, 0o555)
        run_child(read_without_permission_to_write, short_log, locked)
        assert os.listdir(locked) == ["data.mdb"]


@pytest.mark.parametrize("shared", [False, True])
def test_a_host_resumes_it(short_log, open_system, shared):
    graph = open_system(AGENTS, shared=shared).graph("waiting")
    graph.send("w", "title", "Tides")
    drive(graph)
    assert graph.output("w") == ["by release 2", "Tides"]
    check_whole(short_log)


def test_a_client_writes_to_it(short_log):
    with connect(short_log) as client:
        assert client.graph_ids() == ["ended", "waiting"]
        client.graph("waiting").send("w", "title", "Tides")
        assert client.graph("waiting").questions() == []
    check_whole(short_log)


def test_the_commands_verify_copy_and_compact_it(short_log, tmp_path):
    assert cli_json("verify", short_log)["head"] == TIP["head"]
    assert cli_json("backup", short_log, tmp_path / "backup")["head"] == TIP["head"]
    assert cli_json("compact", short_log)["head"] == TIP["head"]
    for path in (short_log, tmp_path / "backup"):
        assert faults_in(path) == []
        check_whole(path)


def open_raw(path):
    return lmdb.open(str(path), max_dbs=8, map_size=1 << 28, sync=False)


def free_many_pages(path):
    """Leaves 300 free pages at the end, in an overflow row of a table that has a branch page."""
    page_size = header_of(path).page_size
    with open_raw(path) as environment:
        payloads = environment.open_db(b"payloads")

        def commit(name, size):
            with environment.begin(payloads, write=True) as txn:
                if size:
                    txn.put(SCRATCH_KEY + name, bytes(size))
                else:
                    txn.delete(SCRATCH_KEY + name)

        commit(b"room", 600 * page_size)
        commit(b"end", 300 * page_size)
        commit(b"room", 0)
        for size in (1, 0):
            commit(b"small", size)
        with environment.begin():  # While a reader lingers, each commit adds a row.
            for size in (1, 0) * 50:
                commit(b"small", size)
            commit(b"end", 0)
    header = header_of(path)
    assert header.free_table_depth > 1 and header.free_table_overflow_pages > 0


def has_lost_content(path):
    """LMDB's verifier looks only at the first page of a long value, so try zeros for the rest."""
    header = header_of(path)
    with tempfile.TemporaryDirectory() as padded:
        data_file = shutil.copy(path / "data.mdb", padded)
        os.truncate(data_file, os.path.getsize(data_file) // header.page_size * header.page_size)
        os.truncate(data_file, (header.last_page + 1) * header.page_size)
        return damage_in(padded).reason == "log_corrupt"


def opens(path, readonly):
    try:
        EventLog.open(path, readonly).close()
    except GraphError as error:
        assert error.reason == "not_a_log" or "cut off" in error.message
        return False
    return True


def open_each_cut(path, cuts_per_page):
    """In a child, whose SIGBUS fails the test."""
    path = Path(path)
    data_file, page_size = path / "data.mdb", header_of(path).page_size
    for size in range(data_file.stat().st_size, -1, -page_size // cuts_per_page):
        os.truncate(data_file, size)
        is_open = opens(path, readonly=True)
        assert opens(path, readonly=False) == is_open
        if is_open:
            assert faults_in(path) == []
            check_whole(path)
        else:
            assert faults_in(path) or has_lost_content(path)
        assert data_file.stat().st_size == size
        say("whole" if is_open else "refused")


def outcomes_of_cuts(path, cuts_per_page):
    return Counter(outcome for (outcome,) in run_child(open_each_cut, path, cuts_per_page))


def test_each_cut_is_refused_or_whole(short_log):
    assert outcomes_of_cuts(short_log, 2).keys() == {"whole", "refused"}


def test_each_cut_is_refused_or_whole_when_the_table_of_free_pages_is_large(short_log):
    free_many_pages(short_log)
    outcomes = outcomes_of_cuts(short_log, 1)
    assert outcomes["whole"] > 300 and outcomes["refused"] > 0


def leave_many_pages_unwritten(path):
    with open_raw(path) as environment:
        payloads = environment.open_db(b"payloads")
        with environment.begin(payloads, write=True) as txn:
            txn.put(SCRATCH_KEY, bytes(20 << 20))
            txn.delete(SCRATCH_KEY)
    assert (path / "data.mdb").stat().st_size < 1 << 20


def test_a_host_fills_a_file_that_lacks_most_of_its_pages(short_log, open_system):
    leave_many_pages_unwritten(short_log)
    check_whole(short_log)
    graph = open_system(AGENTS).graph("large")
    drive(graph, Work("w", "echo", "x" * (4 << 20)))
    assert graph.output("w") == "x" * (4 << 20)
    assert verified(short_log).graphs == 3
    assert faults_in(short_log) == []


def commit_when_told(path):
    with System(path, AGENTS) as system:
        say("open")
        await_parent()
        for number in range(20):
            drive(system.graph(f"later-{number}"), Work("w", "echo", "x" * 5000))
        say("committed")


def test_pages_that_a_host_reuses_during_the_check_are_no_cut(short_log, monkeypatch):
    def misled_by_a_host(*arguments):
        host.proceed()
        assert host.hear() == ["committed"]
        return True

    leave_many_pages_unwritten(short_log)
    monkeypatch.setattr(connection, "lacks_used_pages", misled_by_a_host)
    with Child(commit_when_told, short_log) as host:
        assert host.hear() == ["open"]
        assert verified(short_log).graphs == 22


def test_a_cut_file_of_lmdbs_other_engine_is_refused(short_log, tmp_path):
    other = tmp_path / "other"
    with open_raw(short_log) as source, lmdb.open(str(other), max_dbs=8, lib_version=1) as target:
        for name in (b"meta", b"frames", b"payloads"):
            with (
                source.begin(source.open_db(name)) as reading,
                target.begin(target.open_db(name), write=True) as writing,
            ):
                writing.cursor().putmulti(list(reading.cursor()))
        page_size = target.stat()["psize"]
    os.truncate(other / "data.mdb", (other / "data.mdb").stat().st_size - page_size)
    assert faults_in(other)
    run_child(expect_a_cut, other)


def expect_a_cut(path):
    with refused("log_corrupt", "cut off"):
        EventLog.open(path, readonly=True)
