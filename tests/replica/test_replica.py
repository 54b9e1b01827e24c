"""A log goes on from its replica, on a folder and on an S3 server."""

import re
import shutil
import threading
import time
from pathlib import Path

import obstore.store
import pytest
from replicas import after_losing, objects_of, objects_with
from support import PATIENCE, refused, wait_for
from support.audit import cli, cli_json, verified
from support.erasure import AGENTS, EVER, files_with, head_of, run_graph

from graphfold.actors import ControlStore, Run, System, Work, agent, connect
from graphfold.eventlog import EventLog
from graphfold.eventlog.replica import protocol, restoring, shipping
from graphfold.eventlog.replica.buckets import open_bucket
from graphfold.projections import read_output
from graphfold.projections.reindex import index_segments

ROOT = Path(__file__).parents[2]
SECRET = "the topic of secret"
GATE = Work("gate", "echo", approval=True)


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(shipping, "OBJECTS_PER_SNAPSHOT", 5)
    monkeypatch.setattr(protocol, "PART_BYTES", 3_000)


def add_graphs(path, url, *names):
    with System(path, AGENTS, replica=url) as system:
        for name in names:
            run_graph(system, name)
        return system.log.head


def test_an_empty_directory_goes_on_where_the_lost_one_was(log_path, url):
    head = add_graphs(log_path, url, "a")
    with after_losing(log_path, url) as system:
        assert (system.log.head, system.log.copied_at) == (head, 0)
        assert system.graph("a").output("w") == "notes on the topic of a"
        run_graph(system, "b")
    with after_losing(log_path, url) as system:
        assert system.graph_ids() == ["a", "b"]


@pytest.mark.parametrize("old", ["format1", "format2"])
def test_an_existing_log_gains_a_replica_and_drops_it(log_path, folder, old, small):
    shutil.copytree(ROOT / "tests" / "fixtures" / old / "log", log_path)
    head = head_of(log_path)
    assert add_graphs(log_path, folder.as_uri()) == head
    after_losing(log_path, folder.as_uri()).close()
    assert head_of(log_path) == head
    for open_ in (System, ControlStore.open, lambda path: System(path, shared=True)):
        with refused("replica_required", folder.as_uri(), "graphfold detach"):
            open_(log_path)
    before = objects_of(folder.as_uri())
    assert [cli_json("detach", log_path)["detached"] for _ in range(2)] == [True, False]
    add_graphs(log_path, None, "alone")
    assert objects_of(folder.as_uri()) == before
    with refused("replica_mismatch", "histories differ"):
        System(log_path, replica=folder.as_uri())


@pytest.mark.parametrize("behind", ["some commits", "a snapshot", "a prune", "as a backup"])
def test_an_outdated_directory_catches_up(log_path, tmp_path, url, behind):
    with System(log_path, AGENTS, replica=url) as system:
        run_graph(system, "old")
        run_graph(system, "open", GATE)
    if behind == "as a backup":
        cli("backup", log_path, tmp_path / "backup")
        log_path = tmp_path / "backup"
    with System(tmp_path / "other", AGENTS, replica=url) as other:
        other.graph("open").approve("gate")
        run_graph(other, "open", Work("more", operator="gate", instruction="more"))
        if behind == "a snapshot":
            cli("compact", other.log.path)
        elif behind == "a prune":
            assert other.prune(EVER) == ["old", "open"]
        run_graph(other, "new")
        head = other.log.head
    with (log_path / "data.mdb").open() as file, System(log_path, replica=url) as system:
        assert (verified(log_path).head, system.log.copied_at) == (head, 0)
        is_in_place = (log_path / "data.mdb").samefile(f"/dev/fd/{file.fileno()}")
        assert is_in_place == (behind == "some commits")


@agent
def chat(run: Run) -> list[str]:
    run.step("pay", lambda: run.spend(usd=1))
    return [run.wait("reply")]


@pytest.mark.parametrize("directory", ["outdated", "empty"])
def test_labels_messages_and_spending_are_derived_by_a_catch_up(
    log_path, tmp_path, folder, directory
):
    url, acme = folder.as_uri(), {"tenant": "acme"}
    with System(log_path, [chat], replica=url) as system:
        system.start(chat, id="one", labels=acme).post("a")
        system.handle("one").graph.reconcile_and_wait()
    with System(tmp_path / "other", [chat], replica=url) as other:
        other.handle("one").send("reply", "b")
        assert other.handle("one").result(PATIENCE) == ["b"]
        other.start(chat, id="two", labels=acme).graph.reconcile_and_wait()
    if directory == "empty":
        shutil.rmtree(log_path)
    with System(log_path, [chat], replica=url) as system:
        found = [(each.id, each.state) for each in system.find(acme).items]
        assert (found, system.usage(acme)) == (
            [("two", "waiting"), ("one", "completed")],
            {"usd": 2},
        )
        verified(log_path)


def test_a_directory_with_another_history_is_refused_and_left_alone(log_path, tmp_path, url):
    add_graphs(tmp_path / "first", url, "a")
    head = add_graphs(log_path, None, "b")
    with refused("replica_mismatch", "histories differ"):
        System(log_path, replica=url)
    assert add_graphs(log_path, None) == add_graphs(log_path, f"{url}-own") == head
    with refused("replica_mismatch", "another log"):
        System(log_path, replica=url)
    with refused("replica_mismatch", "empty"):
        System(log_path, replica=f"{url}-mistyped")
    with after_losing(tmp_path / "first", url) as system:
        assert system.graph_ids() == ["a"]


def test_partial_emits_ride_with_the_next_commit(log_path, tmp_path, folder):
    url, go_on = folder.as_uri(), threading.Event()

    def talk(run):
        run.emit("a word", partial=True)
        go_on.wait(PATIENCE)

    with System(log_path, {"talk": talk}, replica=url, replica_lease=600) as system:
        graph = system.graph("g")
        graph.schedule_update([Work("w", "talk")])
        wait_for(graph, "partial")
        assert not objects_with(url, "a word")
        # As the machine and the bucket would be after a crash at this moment.
        shutil.copytree(log_path, tmp_path / "crashed")
        for name in ("resumed", "taken over"):
            shutil.copytree(folder, tmp_path / name)
        go_on.set()
        graph.reconcile_and_wait()
        assert len(objects_with(url, "a word")) == 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "sleep", lambda seconds: None)  # The lease is over.
        crashed = shutil.copytree(tmp_path / "crashed", tmp_path / "crashed too")
        add_graphs(crashed, url := (tmp_path / "resumed").as_uri())
        assert objects_with(url, "a word")
        head = add_graphs(tmp_path / "other", url := (tmp_path / "taken over").as_uri(), "new")
        assert add_graphs(tmp_path / "crashed", url) == head


def test_snapshots_bound_the_objects_even_of_short_lived_writers(log_path, url, small):
    add_graphs(log_path, url, *"abc")
    for number in range(6):
        cli("budget", log_path, "--graph", "a", f"usd={number + 1}")
    names = list(objects_of(url))
    assert sum(name.startswith("log-") for name in names) <= 6
    assert 1 < sum(name.startswith("part-") for name in names) <= 4
    head = head_of(log_path)
    with after_losing(log_path, url) as system:
        assert system.log.head == head


@pytest.mark.parametrize("by", ["a host", "a shared host", "a client"])
@pytest.mark.parametrize("removal", ["forget", "prune"])
def test_after_an_erasure_no_object_holds_the_text(log_path, url, small, removal, by):
    add_graphs(log_path, url, "secret")
    assert objects_with(url, SECRET)
    with (
        connect(log_path)
        if by == "a client"
        else System(log_path, replica=url, shared=by == "a shared host")
    ) as it:
        assert it.graph("secret").forget() if removal == "forget" else it.prune(EVER)
        assert bool(objects_with(url, SECRET)) == (by != "a client")
        head = it.log.head
    assert not objects_with(url, SECRET)
    after_losing(log_path, url).close()
    found = verified(log_path)
    assert (found.head, found.compaction_owed, files_with(log_path, SECRET)) == (head, False, [])


@pytest.mark.parametrize("removal", ["forget", "prune"])
def test_an_erasure_that_a_lost_machine_owed_is_done_by_the_next(
    log_path, tmp_path, folder, small, removal
):
    add_graphs(log_path, folder.as_uri(), "secret")
    cli("compact", log_path)
    with System(log_path, AGENTS, replica=folder.as_uri(), replica_lease=0.2) as system:
        run_graph(system, "secret", Work("more", "echo", SECRET))
        assert system.graph("secret").forget() if removal == "forget" else system.prune(EVER)
        run_graph(system, "kept")
        replica = system._backend.store.replica
        replica.take_snapshot(whole=False)
        with replica._snapshotting, replica._putting:
            url = shutil.copytree(folder, tmp_path / "left behind").as_uri()
    assert objects_with(url, SECRET)
    cli("restore", url, tmp_path / "copy")
    assert (verified(tmp_path / "copy").graphs, files_with(tmp_path / "copy", SECRET)) == (
        1 + (removal == "forget"),
        [],
    )
    after_losing(log_path, url).close()
    assert objects_with(url, SECRET) == files_with(log_path, SECRET) == []


def test_restore_makes_a_copy_and_disturbs_no_writer(log_path, tmp_path, url):
    with System(log_path, AGENTS, replica=url, replica_lease=600) as system:
        run_graph(system, "a")
        before = objects_of(url)
        assert cli_json("restore", url, tmp_path / "copy")["head"] == system.log.head
        assert objects_of(url) == before
        run_graph(system, "b")
    with System(tmp_path / "copy") as copy:
        assert (copy.graph_ids(), copy.log.copied_at) == (["a"], verified(copy.log.path).position)
    # A replica of a copy still knows that it is one.
    add_graphs(tmp_path / "copy", f"{url}-2")
    with after_losing(tmp_path / "copy", f"{url}-2") as copy:
        assert copy.log.copied_at == copy.log.position


def test_restore_goes_on_when_the_writer_deletes_what_it_was_to_read(
    log_path, tmp_path, folder, small
):
    add_graphs(log_path, url := folder.as_uri(), "secret", *"abcde")

    def meddle(done, total):
        if objects_with(url, SECRET):
            cli("forget", log_path, "--graph", "secret")

    tip = restoring.restore(open_bucket(url), tmp_path / "copy", index_segments, meddle)
    assert verified(tmp_path / "copy").head == tip.head == head_of(log_path)
    assert not files_with(tmp_path / "copy", SECRET)


def test_a_receipt_outlives_the_directory(log_path, folder):
    with System(log_path, AGENTS, replica=folder.as_uri(), shared=True), connect(log_path) as it:
        it.graph("g").schedule_update([GATE])
        with it.log.environment._connection.env.begin() as txn:
            (key, result), *_ = txn.cursor(it.log.environment.table(txn, b"receipts"))
    for _ in ("from a commit", "from a snapshot"):
        with after_losing(log_path, folder.as_uri()) as system:
            assert system.log.receipt(key) in (result, b"\xc1")
            cli("compact", log_path)


@pytest.mark.parametrize("kind", ["memory", "local"])
def test_a_store_object_serves_a_host_and_is_not_bypassed_without_one(log_path, tmp_path, kind):
    store = obstore.store.MemoryStore() if kind == "memory" else obstore.store.LocalStore(tmp_path)
    add_graphs(log_path, store, "a")
    if kind == "memory":
        assert cli_json("pause", log_path, "-g", "a", code=2)["reason"] == "replica_required"
    with after_losing(log_path, store), EventLog.open(log_path, readonly=True) as log:
        assert read_output(log, "a", "w")


def test_the_script_of_the_guide_prints_what_it_says(start_python):
    guide = (ROOT / "docs" / "replica.md").read_text()
    code, printed = re.search(r"```python\n(.*?)```\n\n```text\n(.*?)```", guide, re.S).groups()
    host = start_python("-c", code)
    assert (host.output(), host.stderr) == (printed, "")


def test_the_demo_finishes_in_an_empty_directory(start_python, tmp_path):
    demo = start_python(ROOT / "examples" / "demo_replica.py", env={"TMPDIR": str(tmp_path)})
    printed = demo.output()
    assert re.findall(r"charged (\d)", printed) == list("123456")
    assert printed.index("charged 3") < printed.index("deleted") < printed.index("charged 4")
    assert (demo.stderr, "6 charges" in printed) == ("", True)


def test_attached_readers_let_go_of_partial_emits_that_were_lost(log_path, tmp_path, folder):
    go_on = threading.Event()

    @agent
    def talk(run: Run) -> str:
        for word in ["kept"] if go_on.is_set() else ["lost"] * 20:
            run.emit(word, partial=True)
        go_on.wait(PATIENCE)
        return "done"

    crashed, url = tmp_path / "crashed", (tmp_path / "taken over").as_uri()
    with System(log_path, [talk], replica=folder.as_uri(), replica_lease=600) as system:
        with system.start(talk, id="r").stream() as stream:
            lost = [stream.get(PATIENCE).position for _ in range(20)]
        shutil.copytree(log_path, crashed)
        shutil.copytree(folder, tmp_path / "taken over")
        go_on.set()
    with connect(crashed) as client, pytest.MonkeyPatch.context() as patch:
        graph, stream = client.graph("r"), client.handle("r").stream()
        assert len(graph.streamed("talk")) == 20
        assert [stream.get(PATIENCE).position for _ in lost] == lost
        patch.setattr(time, "sleep", lambda seconds: None)  # The lease is over.
        with System(tmp_path / "other", [talk], replica=url) as other:
            patch.undo()
            other.recover()
            other.handle("r").result(PATIENCE)
        System(crashed, [talk], replica=url).close()
        assert graph.output("talk") == "done"
        assert [stream.get(PATIENCE).value for _ in range(2)] == [{"positions": lost}, "kept"]
        assert stream.get(PATIENCE) is None
