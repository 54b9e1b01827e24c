"""Stores that fail, refuse or lose things."""

import shutil
import sys
import threading
import time
import traceback

import pytest
from replicas import after_losing, objects_of
from support import PATIENCE, refused, wait_for
from support.audit import cli, cli_json, verified
from support.erasure import AGENTS, files_with, head_of, run_graph
from support.s3 import KEY_ID, SECRET_KEY, TOKEN, error

from graphfold.actors import System, Work
from graphfold.eventlog import GraphError


@pytest.mark.parametrize(
    "url",
    [
        *(
            "",
            "bucket/prefix",
            "s3://",
            "s3:///x",
            "ftp://host/x",
            "file://relative/x",
            "s3://[",
            5,
        ),
        *("s3://key:hunter2@bucket/x", "az://container/x?sig=hunter2"),
    ],
)
def test_a_wrong_url_is_refused_and_not_repeated(log_path, url):
    with pytest.raises(GraphError, match="s3://bucket/prefix") as caught:
        System(log_path, replica=url)
    assert (caught.value.reason, "hunter2" in str(caught.value)) == ("invalid_argument", False)
    assert not log_path.exists()


@pytest.mark.parametrize("lease", [0, -1, "10", 1e9])
def test_a_wrong_lease_is_refused(log_path, folder, lease):
    with refused("invalid_argument", "replica_lease"):
        System(log_path, replica=folder.as_uri(), replica_lease=lease)


def test_a_missing_extra_is_named(log_path, s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with refused("replica_unavailable", "graphfold[replica]"):
        System(log_path, replica=s3.url)


@pytest.mark.parametrize("shared", [False, True])
def test_a_missing_bucket_or_folder_is_named(log_path, tmp_path, s3, shared):
    places = {"s3://absent/x": "NoSuchBucket", (tmp_path / "a" / "b").as_uri(): "No such file"}
    for url, cause in places.items():
        with refused("replica_unavailable", url, cause):
            System(log_path, replica=url, shared=shared)
        assert cause in cli("restore", url, tmp_path / "copy", code=1).stderr
    assert cli_json("restore", s3.url, tmp_path / "copy", code=2)["reason"] == "log_not_found"
    assert not (tmp_path / "copy").exists()
    System(log_path).close()


def test_credentials_reach_neither_a_message_nor_the_log(log_path, s3):
    with System(log_path, AGENTS, replica=s3.url) as system:
        run_graph(system, "a")
    # S3 quotes the request whose signature it refuses.
    s3.fault = lambda request, _: error(403, "SignatureDoesNotMatch", str(request.headers))
    with pytest.raises(GraphError, match="403 Forbidden, SignatureDoesNotMatch") as caught:
        System(log_path, replica=s3.url)
    s3.fault, shown = None, "".join(traceback.format_exception(caught.value))
    for secret in (KEY_ID, SECRET_KEY, TOKEN):
        assert secret not in shown + str(objects_of(s3.url))
        assert not files_with(log_path, secret)


def test_a_store_that_ignores_put_if_absent_is_refused(log_path, s3):
    def ignore(request, serve):
        request.environ.pop("HTTP_IF_NONE_MATCH", None)
        return serve()

    s3.fault = ignore
    for _ in range(2):
        with refused("replica_unavailable", "put-if-absent"):
            System(log_path, replica=s3.url)
    assert list(objects_of(s3.url)) == ["probe"]


@pytest.mark.parametrize("status", [500, 400], ids=["retried by obstore", "not retried"])
def test_a_put_whose_reply_is_lost_is_read_back(log_path, s3, status):
    seen = set()

    def lose_the_first_reply(request, serve):
        answer, is_first = serve(), request.method == "PUT" and request.path not in seen
        seen.add(request.path)
        return error(status, "Lost") if is_first else answer

    with System(log_path, AGENTS, replica=s3.url) as system:
        s3.fault = lose_the_first_reply
        assert run_graph(system, "a").output("w")
        s3.fault, head = None, system.log.head
    with after_losing(log_path, s3.url) as system:
        assert system.log.head == head


@pytest.mark.parametrize("puts_land", [False, True])
def test_an_outage_acts_as_a_full_disk_and_heals_by_itself(log_path, s3, puts_land):
    started, go_on, calls = threading.Event(), threading.Event(), []

    def slow(run):
        calls.append(started.set())
        return go_on.wait(PATIENCE)

    def fail(request, serve):
        if puts_land:
            serve()
        return error(400, "Outage")

    with System(log_path, AGENTS | {"slow": slow}, replica=s3.url) as system:
        graph = system.graph("g")
        graph.schedule_update([Work("w", "slow")])
        started.wait(PATIENCE)
        s3.fault = fail
        with refused("log_write_failed", s3.url, "Outage"):
            system.graph("refused").schedule_update([Work("w", "echo")])
        go_on.set()
        with refused("log_write_failed"):
            graph.reconcile_and_wait()
        assert graph.work("w").state == "running"
        s3.fault = None
        wait_for(graph, "completed")
        head = system.log.head
    with after_losing(log_path, s3.url) as system:
        assert (system.log.head, system.graph_ids(), len(calls)) == (head, ["g"], 1)


def test_an_erasure_stays_owed_until_it_has_reached_the_replica(log_path, s3):
    with System(log_path, AGENTS, replica=s3.url) as system:
        run_graph(system, "secret").forget()
        s3.fault = lambda request, serve: error(403, "No") if request.method == "POST" else serve()
        assert cli_json("compact", log_path, code=1)["reason"] == "replica_unavailable"
        assert verified(log_path).compaction_owed
        s3.fault = None
    assert not verified(log_path).compaction_owed
    assert "the topic of secret" not in str(objects_of(s3.url))


DAMAGES = {
    "missing": lambda file: file.unlink(),
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "emptied": lambda file: file.write_bytes(b""),
    "altered": lambda file: file.write_bytes(b"%b!%b" % ((it := file.read_bytes())[:99], it[100:])),
    "another's": lambda file: shutil.copy(file.parent.with_name("twin") / file.name, file),
}


def write_with_a_snapshot(path, folder):
    with System(path, AGENTS, replica=folder.as_uri(), replica_lease=600) as system:
        run_graph(system, "a")
        cli("compact", path)
        run_graph(system, "b")
    return sorted(file.name for file in folder.iterdir() if file.name != "probe")


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_replica_never_opens_as_a_shorter_log(log_path, tmp_path, folder, damage):
    names = write_with_a_snapshot(log_path, folder)
    twins = write_with_a_snapshot(tmp_path / "twin's log", tmp_path / "twin")
    if damage == "missing":  # The last one only hands the lease back.
        names.remove(max(name for name in names if name.startswith("log")))
    elif damage == "another's":
        names = sorted(set(names) & set(twins))
    assert len(names) > 3
    for number, name in enumerate(names):
        damaged = shutil.copytree(folder, tmp_path / f"damaged-{number}")
        DAMAGES[damage](damaged / name)
        with refused("replica_corrupt", *[name] * (damage != "another's")):
            System(tmp_path / f"empty-{number}", replica=damaged.as_uri())
        refusal = cli_json("restore", damaged.as_uri(), tmp_path / "copy", code=1)
        assert (refusal["reason"], (tmp_path / "copy").exists()) == ("replica_corrupt", False)


def test_a_directory_knows_that_the_last_objects_are_missing(log_path, folder):
    names = write_with_a_snapshot(log_path, folder)
    head = head_of(log_path)
    for name in [name for name in names if name.startswith("log")][-2:]:
        (folder / name).unlink()
    with refused("replica_corrupt", "ends at position"):
        System(log_path, replica=folder.as_uri())
    assert head_of(log_path) == head


def test_a_whole_directory_mends_a_replica_that_lacks_objects(log_path, folder, caplog):
    part = write_with_a_snapshot(log_path, folder)[-1]
    (folder / part).unlink()
    System(log_path, replica=folder.as_uri()).close()
    assert f"{part} is missing" in caplog.text
    with after_losing(log_path, folder.as_uri()) as system:
        assert system.graph_ids() == ["a", "b"]


@pytest.mark.parametrize("which", [-3, -1], ids=["a commit", "a part"])
def test_a_whole_directory_mends_an_altered_object(log_path, folder, which):
    altered = folder / write_with_a_snapshot(log_path, folder)[which]
    altered.write_bytes(altered.read_bytes()[:-1] + b"?")
    with System(log_path, replica=folder.as_uri()):
        deadline = time.monotonic() + PATIENCE
        while altered.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
    with after_losing(log_path, folder.as_uri()) as system:
        assert system.graph_ids() == ["a", "b"]


def test_a_first_copy_that_was_cut_short_is_no_empty_log(log_path, tmp_path, s3):
    with System(log_path, AGENTS) as system:
        run_graph(system, "a")
    s3.fault = lambda request, serve: error(400, "No") if "part-" in request.path else serve()
    with refused("replica_unavailable"):
        System(log_path, replica=s3.url)
    s3.fault = None
    with refused("replica_corrupt", "before it had copied"):
        System(tmp_path / "empty", replica=s3.url)
    System(log_path, replica=s3.url).close()
    with after_losing(log_path, s3.url) as system:
        assert system.graph_ids() == ["a"]
