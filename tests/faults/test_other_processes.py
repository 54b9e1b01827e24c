"""Readers and rival writers in other processes."""

import fcntl
import os
import select
import sys
import threading
from collections import Counter
from contextlib import ExitStack

import pytest
from faults.history import completed, stored_work
from faults.processes import Child, await_parent, run_child, say
from support import refused

from graphfold.actors import System, Work
from graphfold.eventlog import EventLog, GraphError
from graphfold.eventlog.storage import environment
from graphfold.projections import replay

SMALL_MAP = 64 << 10


def chain(length, prefix="w"):
    return [
        Work(f"{prefix}{n}", agent="step", after=[f"{prefix}{n - 1}"] if n else [])
        for n in range(length)
    ]


def keep_reading(path, reopen):
    """Reads until the parent speaks, then reports the position that it can see."""
    held = None if reopen else EventLog.open(path, readonly=True)
    say("reading")
    position, is_last = 0, False
    while not is_last:
        is_last = bool(select.select([sys.stdin], [], [], 0)[0])
        log = held or EventLog.open(path, readonly=True)
        assert log.position >= position
        position = log.position if reopen else replay(log, "g").position
        if reopen:
            log.close()
    say(position)


def test_a_full_map_grows_while_others_read(log_path, open_system, monkeypatch):
    monkeypatch.setattr(environment, "INITIAL_MAP_BYTES", SMALL_MAP)
    system = open_system({"step": lambda run: run.work_id * 20_000})
    graph = system.graph("g")
    followed = []

    def follow():
        followed.extend(event.value for event in graph.subscribe() if event.kind == "completed")

    follower = threading.Thread(target=follow)
    follower.start()
    with ExitStack() as stack:
        readers = [stack.enter_context(Child(keep_reading, log_path, how)) for how in (False, True)]
        for reader in readers:
            assert reader.hear() == ["reading"]
        graph.schedule_update(add_work=chain(150))
        assert graph.reconcile_and_wait().status == "reconciled"
        for reader in readers:
            assert reader.finish() == [[system.log.position]]
    assert (log_path / "data.mdb").stat().st_size > 100 * SMALL_MAP
    assert replay(system.log, "g") == graph.view()
    system.close()
    follower.join()
    assert followed == [f"w{n}" * 20_000 for n in range(150)]


def test_a_log_larger_than_the_first_map_opens_and_grows(open_system, monkeypatch):
    monkeypatch.setattr(environment, "INITIAL_MAP_BYTES", SMALL_MAP)
    for name in "ab":
        graph = open_system({"step": lambda run: run.work_id * 3_000_000}).graph("g")
        graph.schedule_update(add_work=[Work(name, agent="step")])
        assert graph.reconcile_and_wait().status == "reconciled"
    assert [graph.output(name) for name in "ab"] == ["a" * 3_000_000, "b" * 3_000_000]


def stay_inside_a_read(path):
    EventLog.open(path, readonly=True).environment.read(lambda txn: (say("in"), await_parent()))


def test_a_killed_reader_neither_blocks_the_writer_nor_bloats_the_log(tmp_path):
    """While its snapshot counts as held, LMDB reuses no page, and each commit takes new ones."""

    def size_after_a_chain(path, with_reader):
        with System(path, {"step": lambda run: None}) as system:
            if with_reader:
                with Child(stay_inside_a_read, path) as reader:
                    assert reader.hear() == ["in"]
            system.graph("g").schedule_update(add_work=chain(600))
            assert system.graph("g").reconcile_and_wait().status == "reconciled"
        return (path / "data.mdb").stat().st_size

    usual = size_after_a_chain(tmp_path / "usual", with_reader=False)
    assert size_after_a_chain(tmp_path / "read", with_reader=True) < usual + (6 << 20)


def hang_in_every_run(path):
    def step(run):
        say(run.work_id)
        threading.Event().wait()

    graph = System(path, {"step": step}).graph("g")
    graph.schedule_update(add_work=[*chain(5, "a"), *chain(5, "b")])
    graph.reconcile_and_wait()


def race_to_recover(path):
    say("ready")
    await_parent()
    runs = []
    try:
        system = System(path, {"step": lambda run: runs.append([run.work_id, run.run_id])})
    except GraphError as error:
        say(error.reason, runs)
        return
    with system:
        for graph_id in system.recover():
            system.graph(graph_id).reconcile_and_wait()
        say("opened", runs)
        await_parent()


def race(path):
    with ExitStack() as stack:
        rivals = [stack.enter_context(Child(race_to_recover, path)) for _ in range(3)]
        for rival in rivals:
            rival.hear()
        for rival in rivals:
            rival.proceed()
        outcomes = [rival.hear() for rival in rivals]
        for rival in rivals:
            rival.finish()
    assert Counter(outcome for outcome, _ in outcomes) == {"opened": 1, "log_locked": 2}
    return [run for _, runs in outcomes for run in runs]


def test_of_processes_that_race_to_recover_one_does(log_path):
    with Child(hang_in_every_run, log_path) as crashed:
        crashed.hear(), crashed.hear()
    before = stored_work(log_path)
    runs = race(log_path)
    assert sorted(name for name, _ in runs) == sorted(before) == sorted(completed(log_path))
    for name in ("a0", "b0"):
        assert dict(runs)[name] == before[name].run_id


def test_of_processes_that_race_to_create_a_log_one_does(log_path):
    assert race(log_path) == []
    with EventLog.open(log_path, readonly=True) as log:
        assert log.position == 0


def test_the_lock_ends_with_its_process_and_readers_never_need_it(log_path, open_system):
    with Child(hang_in_every_run, log_path) as writer:
        writer.hear(), writer.hear()
        with refused("log_locked", str(log_path), "readonly=True"):
            open_system()
        reader = EventLog.open(log_path, readonly=True)
    with reader:
        graph = open_system({"step": lambda run: None}).graph("g")
        assert graph.reconcile_and_wait().status == "reconciled"
        assert replay(reader, "g") == graph.view()


def try_to_write(path):
    with refused("log_locked"):
        System(path)


@pytest.mark.parametrize("names", [["writer.lock"], ["writer.lock", "lock.mdb"]])
def test_deleting_the_lock_file_cannot_fork_the_history(log_path, open_system, names):
    system = open_system({"step": lambda run: None})
    for name in names:
        (log_path / name).unlink()
    run_child(try_to_write, log_path)
    system.graph("g").schedule_update(add_work=chain(2))
    system.graph("g").reconcile_and_wait()
    assert completed(log_path) == set(stored_work(log_path)) == {"w0", "w1"}


def lock_as(release, path):
    """Takes what a writer of that release takes, and says whether it got in."""
    names = {1: ["writer.lock"], 2: [".", "writer.lock"]}[release]
    try:
        for name in names:
            fcntl.flock(os.open(f"{path}/{name}", os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return say("refused")
    say("in")
    return await_parent()


@pytest.mark.parametrize("release", [1, 2])
def test_a_writer_of_an_older_release_and_one_of_ours_exclude_each_other(log_path, release):
    with EventLog.open(log_path):
        assert run_child(lock_as, release, log_path) == [["refused"]]
    with Child(lock_as, release, log_path) as older:
        assert older.hear() == ["in"]
        try_to_write(log_path)
    EventLog.open(log_path).close()


def fork_and_linger(path):
    with EventLog.open(path):
        if not os.fork():
            say("forked")
            await_parent()
            os._exit(0)
        threading.Event().wait()


def test_a_forked_child_keeps_no_lock(log_path):
    with Child(fork_and_linger, log_path) as host:
        assert host.hear() == ["forked"]
        try_to_write(log_path)
        host.kill()
        with open(log_path / "lock.mdb", "r+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        EventLog.open(log_path).close()
