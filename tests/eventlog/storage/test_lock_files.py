"""Whatever a host does to lock.mdb, no commit is lost and no reader is misled.

These also pass on an LMDB that is built with -DMDB_USE_POSIX_SEM, as it is on macOS.
"""

import os
import select
import shutil
import sys
import time
from pathlib import Path

import lmdb
import pytest
from faults.processes import Child, await_parent, run_child, say
from support import refused
from support.storage import add_event

from graphfold.eventlog import EventLog
from graphfold.eventlog.storage import locks
from graphfold.eventlog.storage.writer import LogWriter


@pytest.fixture(params=[True, False], ids=["linux locks", "posix locks only"])
def lasting(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(locks, "_SET_LASTING_LOCK", None)
    return request.param


@pytest.fixture
def log(log_path, lasting):
    with EventLog.open(log_path) as log:
        yield log


def read_it(file):
    file.read_bytes()


def delete_it(file):
    file.unlink(missing_ok=True)


def replace_it(file):
    Path(shutil.copy(file, file.with_name("copy"))).replace(file)


def keep_reading(path, lasting, reopen):
    if not lasting:
        locks._SET_LASTING_LOCK = None
    held = None if reopen else EventLog.open(path, readonly=True)
    say("reading")
    position, is_last = 0, False
    while not is_last:
        is_last = bool(select.select([sys.stdin], [], [], 0)[0])
        log = held or EventLog.open(path, readonly=True)
        seen = sum(len(frame.events) for frame in log.frames("g", after=position))
        position += seen
        if reopen:
            log.close()
    say(position)


@pytest.mark.parametrize("meddle", [read_it, delete_it, replace_it])
def test_commits_and_readers_survive_a_host_that_meddles(log, lasting, meddle):
    writer = LogWriter(log)
    with (
        Child(keep_reading, log.path, lasting, True) as visitor,
        Child(keep_reading, log.path, lasting, False) as follower,
    ):
        assert visitor.hear() == follower.hear() == ["reading"]
        for number in range(300):
            if meddle is read_it or number % 100 == 50:
                meddle(log.path / "lock.mdb")
            add_event(writer, b"1" * 500)
        assert visitor.finish() == follower.finish() == [[300]]
    assert len(list(log.frames("g"))) == 300


def is_in_use(path):
    """Asks as LMDB does before it resets the table, in any release."""
    import fcntl

    with open(Path(path, "lock.mdb"), "r+b") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 0)
        except BlockingIOError:
            return say(True)
    return say(False)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has locks that last")
def test_copying_the_log_leaves_its_table_locked(log_path, tmp_path):
    with EventLog.open(log_path):
        shutil.copytree(log_path, tmp_path / "copy")
        assert run_child(is_in_use, log_path) == [[True]]
    assert run_child(is_in_use, log_path) == [[False]]


def copy_the_lock_file_inside_a_read(path):
    log = EventLog.open(path, readonly=True)
    environment = log.environment

    def read(txn):
        before = dict(txn.cursor(environment.frames))
        if not outcomes:  # A read on a replaced table is done again.
            read_it(Path(path, "lock.mdb"))
            say("in")
            await_parent()
        outcomes.append(before == dict(txn.cursor(environment.frames)))

    outcomes = []
    environment.read(read)
    say(outcomes[0], log.position)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has locks that last")
def test_a_reader_that_copies_the_lock_file_keeps_its_snapshot(log_path):
    with EventLog.open(log_path) as log:
        writer = LogWriter(log)
        add_event(writer)
        with Child(copy_the_lock_file_inside_a_read, log_path) as reader:
            assert reader.hear() == ["in"]
            for _ in range(100):
                add_event(writer)
            assert reader.finish() == [[True, 101]]


def test_a_writer_lets_reads_on_a_replaced_lock_file_end(log_path, monkeypatch):
    with EventLog.open(log_path) as log:
        writer = LogWriter(log)
        add_event(writer)
        with Child(copy_the_lock_file_inside_a_read, log_path) as reader:
            assert reader.hear() == ["in"]
            replace_it(log_path / "lock.mdb")
            heard = []
            monkeypatch.setattr(
                time, "sleep", lambda _: (reader.proceed(), heard.append(reader.hear()))
            )
            for _ in range(50):
                add_event(writer)
            assert heard == [[True, 2]]


@pytest.mark.parametrize(("commits", "read_first"), [(1, True), (1, False), (2, False)])
def test_an_old_copy_written_over_the_lock_file_undoes_nothing(log, commits, read_first):
    writer, lock_file = LogWriter(log), log.path / "lock.mdb"
    add_event(writer)
    old = lock_file.read_bytes()
    for _ in range(commits):
        add_event(writer)
    lock_file.write_bytes(old)
    if read_first:
        assert log.position == commits + 1
    add_event(writer)
    assert len(list(log.frames("g"))) == commits + 2


def hang_inside_a_write(path):
    log = EventLog.open(path)
    add_event(LogWriter(log))
    log.environment.write(lambda txn: (say("in"), await_parent()))


def append_one(path):
    with EventLog.open(path) as log:
        add_event(LogWriter(log))


def test_a_writer_restarts_after_a_kill_while_a_reader_is_attached(log_path):
    with Child(hang_inside_a_write, log_path) as writer:
        assert writer.hear() == ["in"]
        reader = EventLog.open(log_path, readonly=True)
    with reader:
        run_child(append_one, log_path)
        assert reader.position == 2


def test_a_reader_becomes_the_writer_after_a_kill(log_path):
    with Child(hang_inside_a_write, log_path) as writer:
        assert writer.hear() == ["in"]
        other = Child(keep_reading, log_path, True, False)
        other.hear()
        reader = EventLog.open(log_path, readonly=True)
    with other, reader:
        append_one(log_path)
        assert other.finish() == [[reader.position]] == [[2]]


def take_every_slot(path):
    environment = lmdb.open(path, readonly=True, max_dbs=8)
    held = []
    with pytest.raises(lmdb.ReadersFullError):
        while True:
            held.append(environment.begin())
    say("full")
    await_parent()


def test_a_full_table_of_readers_is_a_clear_error(log_path):
    EventLog.open(log_path).close()
    with Child(take_every_slot, log_path) as hog:
        assert hog.hear() == ["full"]
        with refused("log_unreadable", "1,024 processes"):
            EventLog.open(log_path, readonly=True)
    EventLog.open(log_path, readonly=True).close()


@pytest.mark.parametrize("meddle", [delete_it, replace_it])
def test_writes_stop_once_the_data_file_is_gone(log, meddle):
    writer = LogWriter(log)
    meddle(log.path / "data.mdb")
    for _ in range(2):
        with refused("log_write_failed", "data.mdb was moved, deleted or replaced"):
            add_event(writer)


def test_a_log_whose_directory_is_moved_goes_on(log, tmp_path):
    writer = LogWriter(log)
    os.rename(log.path, tmp_path / "moved")
    for _ in range(3):
        add_event(writer, receipts=[(b"\x7f" * 8, b"")])
    log.close()
    with EventLog.open(tmp_path / "moved", readonly=True) as moved:
        assert moved.position == 3
