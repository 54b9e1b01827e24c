"""A real run is recorded, and each disk that a power cut could have left of it is opened.

GRAPHFOLD_POWER_CUTS sets the number of images. `make soak` has 1,000, and a kill after every
single write, sync and rename.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

import lmdb
import pytest
from faults.disk_images import Disk, all_of_it, power_cut, read_trace
from faults.processes import Child, run_child, say
from support.erasure import files_with

from graphfold.actors import System, Work
from graphfold.actors.remote.hostless import compact_log
from graphfold.actors.store import compactor
from graphfold.eventlog import EventLog
from graphfold.eventlog.storage import pruning
from graphfold.eventlog.transfer.compacting import compact
from graphfold.projections import verify

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
)

SOAK = int(os.environ.get("GRAPHFOLD_POWER_CUTS", "0"))
LOG = Path("new", "log")
# Each is forgotten in the first of these stages, and has left the disk by the end of the second.
SECRETS = {"the card ends in 4242": ("forget", "compact"), "born in 1815": ("meanwhile", "close")}
AGENTS = {"echo": lambda run: run.instruction * 300}
PRUNED = ["old-0", "old-1", "old-2"]


def run_graph(system, graph_id, instruction):
    graph = system.graph(graph_id)
    graph.schedule_update([Work("a", "echo", instruction), Work("b", "echo", "b", after=["a"])])
    assert graph.reconcile_and_wait().status == "reconciled"


def recorded_run(root, without):
    """After each stage, writes a line to `acknowledged`, where the trace shows it in its place."""
    if without == "lmdb's syncs":
        lmdb.open = partial(lmdb.open, sync=False)
    elif without == "our syncs":
        os.fsync = lambda descriptor: None
    pruning.EVENTS_REMOVED_AT_ONCE = 10  # So that cuts fall inside the removal of a graph.
    root = Path(root)
    path, lines = root / LOG, (root.parent / "acknowledged").open("wb", buffering=0)

    def acknowledge(stage):
        with EventLog.open(path, readonly=True) as log:
            lines.write(json.dumps([stage, log.head]).encode())

    with System(path, AGENTS) as system:
        acknowledge("create")
        system.graph("paused").stop()
        acknowledge("commit")
        for graph_id in PRUNED:
            run_graph(system, graph_id, graph_id)
            acknowledge("commit")
        idle_before = time.time()
        system.graph("paused").schedule_update([Work("waits", "echo")])
        for graph_id, secret in zip(("customer", "other"), SECRETS, strict=True):
            run_graph(system, graph_id, secret)
        acknowledge("commit")
        system.graph("customer").forget("a")
        acknowledge("forget")
        assert system.prune(idle_before, archive=root / "archive") == PRUNED
        acknowledge("prune")

        def meanwhile(done, total):
            if not system.graph("other").work("a").erased:
                system.graph("other").forget()
                acknowledge("meanwhile")

        compactor.compact = partial(compact, on_progress=meanwhile)
        compact_log(path)
        acknowledge("compact")
        run_graph(system, "later", "later")
        acknowledge("commit")
        compactor.compact = compact
    acknowledge("close")


def check_image(image, stages, head):
    """It holds all that was acknowledged, and what was cut short can be done again."""
    path, archive = image / LOG, image / "archive"
    if stages:
        with EventLog.open(path, readonly=True) as log:
            archives = [archive] if log.pruned_count() else []
            found = verify(log, head if int(head, 16) else None, archives=archives)
            assert found.unproved_graphs == 0
            assert found.noted_head_proves_from in (None, 1)
    if "prune" in stages:
        assert (found.pruned_graphs, found.leftover_graphs) == (len(PRUNED), 0)
    if archive.exists():
        assert json.loads(archive.read_bytes().splitlines()[-1])["type"] == "end"
    for secret, (forgotten, compacted) in SECRETS.items():
        if compacted in stages or (forgotten in stages and not found.compaction_owed):
            assert not files_with(image, secret)
    with System(path, AGENTS) as system:
        system.graph("after the cut").stop()
        system.prune(0)
        assert verify(system.log).leftover_graphs == 0
    for secret, (forgotten, _) in SECRETS.items():
        assert forgotten not in stages or not files_with(image, secret)


def check_images(folder, cuts, kills):
    """In a child, since LMDB may crash on a bad image. Says each one's stage first."""
    folder, seeded = Path(folder), random.Random(17)
    records, marker = read_trace(folder / "trace"), (folder / "acknowledged").stat().st_ino
    ends = [at for at, each in enumerate(records) if (each.kind, each.inode) == ("w", marker)]
    stages = [json.loads(records[at].data) for at in ends]
    places = {}
    for (stage, _), start, end in zip(stages, [0, *ends], ends, strict=False):
        places.setdefault(stage, []).extend(range(start, end + 1))
    # As many in each kind of stage, and one right after each acknowledgement.
    kinds = list(places.values())
    cut_at = Counter(ends + [seeded.choice(kinds[n % len(kinds)]) for n in range(cuts - len(ends))])
    kill_at = set(seeded.sample(range(ends[-1]), min(kills, ends[-1])))
    disk, done, head = Disk((folder / "disk").stat().st_ino), [], None
    for at, record in enumerate(records):
        disk.apply(record)
        if at in ends:
            done, head = [*done, stages[len(done)][0]], stages[len(done)][1]
        for survivors in [power_cut(seeded)] * cut_at[at] + [all_of_it] * (at in kill_at):
            kind = "kill" if survivors is all_of_it else "cut"
            say(kind, stages[min(len(done), len(stages) - 1)][0])
            disk.write_image(folder / "image", survivors)
            check_image(folder / "image", done, head)
            shutil.rmtree(folder / "image")


@pytest.fixture(scope="module")
def recorder(tmp_path_factory):
    library = tmp_path_factory.mktemp("recorder") / "disk_recorder.so"
    source = Path(__file__).with_name("disk_recorder.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


def record(recorder, folder, without=None):
    (folder / "disk").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_PRELOAD", str(recorder))
        patch.setenv("DISK_TRACE", str(folder / "trace"))
        run_child(recorded_run, folder / "disk", without)


def contents(root):
    """LMDB changes lock.mdb through its map, which no shim sees."""
    files = (file for file in root.rglob("*") if file.is_file() and file.name != "lock.mdb")
    return {file.relative_to(root): file.read_bytes() for file in files}


@pytest.mark.timeout(120 + SOAK)
def test_every_image_opens_with_all_that_was_acknowledged(recorder, tmp_path):
    record(recorder, tmp_path)
    disk = Disk((tmp_path / "disk").stat().st_ino)
    for each in read_trace(tmp_path / "trace"):
        disk.apply(each)
    disk.write_image(tmp_path / "whole", all_of_it)
    assert contents(tmp_path / "whole") == contents(tmp_path / "disk"), "the trace misses writes"

    cuts, kills = (SOAK, sys.maxsize) if SOAK else (40, 15)
    opened = Counter(map(tuple, run_child(check_images, tmp_path, cuts, kills)))
    print(dict(opened))
    by_stage = {stage: count for (kind, stage), count in opened.items() if kind == "cut"}
    assert by_stage.keys() == {"create", "commit", "prune"}.union(*SECRETS.values())
    assert sum(by_stage.values()) == cuts


@pytest.mark.parametrize("without", ["lmdb's syncs", "our syncs"])
def test_the_check_fails_with_syncing_switched_off(recorder, tmp_path, capfd, without):
    record(recorder, tmp_path, without)
    with Child(check_images, tmp_path, 40, 0) as checker:
        assert list(checker)
        status = checker.process.wait()
    assert status < 0 or (status == 1 and "in check_image\n" in capfd.readouterr().err)
