"""The log's files: who may read them, and what happens when they are damaged."""

import os
import resource
import stat
import sys
from pathlib import Path

import lmdb
import pytest
from faults.processes import run_child
from support import refused
from support.storage import add_event

from graphfold.actors import ControlStore, System, Work
from graphfold.eventlog import EventLog
from graphfold.eventlog.storage.writer import LogWriter


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def shared_files(path):
    files = [path, *path.iterdir()]
    assert len(files) > 1
    return [file.name for file in files if stat.S_IMODE(file.stat().st_mode) & 0o077]


@pytest.mark.parametrize("opener", [System, ControlStore.open, EventLog.open])
def test_log_files_are_private_whatever_the_umask(log_path, open_umask, opener):
    with opener(log_path):
        assert shared_files(log_path) == []


def test_a_lock_file_that_a_reader_makes_is_private_too(log_path, open_umask):
    System(log_path).close()
    (log_path / "lock.mdb").unlink()
    with EventLog.open(log_path, readonly=True):
        assert shared_files(log_path) == []


def test_modes_that_the_owner_widened_stay(log_path):
    System(log_path).close()
    log_path.chmod(0o750)
    (log_path / "data.mdb").chmod(0o640)
    System(log_path).close()
    assert shared_files(log_path) == ["log", "data.mdb"]


def test_commits_are_flushed_to_the_disk(log_path, monkeypatch):
    """No kill can show this, since the page cache outlives a process."""
    flags, open_environment = [], lmdb.open

    def spy(*args, **options):
        environment = open_environment(*args, **options)
        flags.append(environment.flags())
        return environment

    monkeypatch.setattr(lmdb, "open", spy)
    System(log_path).close()
    used = {(each["sync"], each["metasync"], each["writemap"]) for each in flags}
    assert used == {(True, True, False)}


def open_under_an_address_limit(path):
    resource.setrlimit(resource.RLIMIT_AS, (8 << 30, resource.getrlimit(resource.RLIMIT_AS)[1]))
    with ControlStore.open(path) as store:
        assert store.commit_schedule_update("g", [Work("a", "step")]).created


@pytest.mark.skipif(sys.platform != "linux", reason="others do not apply this limit")
def test_a_log_opens_with_little_address_space(log_path):
    run_child(open_under_an_address_limit, log_path)


def leave_address_space(room):
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit = pages * resource.getpagesize() + room
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))


def fill_a_scarce_address_space(path):
    leave_address_space(80 << 20)
    with EventLog.open(path) as log:
        writer = LogWriter(log)
        with refused("log_write_failed", "address space", "ulimit -v"):
            while writer.position < 200:
                add_event(writer, b"1" * (1 << 20))
        assert 30 < writer.position == log.position
    leave_address_space(8 << 20)
    with refused("log_unavailable", "address space", "ulimit -v"):
        EventLog.open(path, readonly=True)
    leave_address_space(200 << 20)
    with EventLog.open(path) as log:
        add_event(LogWriter(log), b"1" * (1 << 20))
        assert log.position == writer.position + 1


@pytest.mark.skipif(sys.platform != "linux", reason="others do not apply this limit")
def test_a_map_that_cannot_be_had_is_smaller_or_a_clear_error(log_path):
    run_child(fill_a_scarce_address_space, log_path)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    with System("~/state") as system:
        assert system.log.path == tmp_path / "home" / "state"
    assert os.listdir(tmp_path) == ["home"]


@pytest.fixture
def data_file(log_path):
    with System(log_path, {"step": lambda run: f"the answer of {run.graph_id}"}) as system:
        for graph in map(system.graph, ["damaged-graph", "sound"]):
            graph.schedule_update(add_work=[Work(f"work of {graph.id}", agent="step")])
            graph.reconcile_and_wait()
    return log_path / "data.mdb"


@pytest.mark.parametrize(
    ("kept", "reason"), [(0, "not_a_log"), (0.001, "not_a_log"), (0.6, "log_corrupt")]
)
def test_a_truncated_log_is_refused_and_left_as_it_is(log_path, data_file, kept, reason):
    os.truncate(data_file, int(data_file.stat().st_size * kept))
    before = data_file.read_bytes()
    for opener in (System, lambda path: EventLog.open(path, readonly=True)):
        with refused(reason, str(log_path), "backup"):
            opener(log_path)
    assert data_file.read_bytes() == before


def alter(data_file, text):
    data = data_file.read_bytes()
    assert text in data
    data_file.write_bytes(data.replace(text, text.upper()))


def test_an_altered_frame_stops_its_own_graph_alone(data_file, open_system):
    alter(data_file, b"work of damaged-graph")
    system = open_system({"step": lambda run: None})
    damaged = system.graph("damaged-graph")
    for call in (damaged.view, damaged.reconcile_and_wait, damaged.wake):
        with refused("log_corrupt", "position"):
            call()
    assert system.graph("sound").output("work of sound") == "the answer of sound"


def test_an_altered_output_is_never_handed_on(data_file, open_system):
    alter(data_file, b"the answer of damaged-graph")
    system = open_system({"step": lambda run: dict(run.inputs)})
    damaged = system.graph("damaged-graph")
    with refused("log_corrupt", "position"):
        damaged.output("work of damaged-graph")
    damaged.schedule_update(add_work=[Work("next", "step", after=["work of damaged-graph"])])
    assert "damaged at position" in damaged.reconcile_and_wait().failures["next"]
    assert system.graph("sound").output("work of sound") == "the answer of sound"
