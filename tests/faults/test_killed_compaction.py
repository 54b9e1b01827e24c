"""A busy host is killed at a line of its compaction. GRAPHFOLD_COMPACTION_KILLS=all tries each."""

import itertools
import os
import random
import shutil
import signal
import threading

import pytest
from faults.processes import Child, run_child, say
from support.audit import verified
from support.data_files import faults_in
from support.erasure import AGENTS, EVER, files_with, run_graph

from graphfold.actors import System, Work
from graphfold.actors.remote.hostless import compact_log
from graphfold.eventlog import EventLog
from graphfold.projections import read_output

SECRET = "the card ends in 4242"
SWAP = ("replace_data_file", "replace_reader_table")


def compact_while_busy(path, fatal):
    """Says each graph that has ended and, if it survives, the lines that its compaction passed."""
    lines = {}

    def trace(frame, event, argument):
        code = frame.f_code
        if code.co_filename.endswith("compacting.py") or code.co_name in SWAP:
            if event == "line" and code.co_name not in ("has_draft", "is_under_way"):
                lines[code.co_name, frame.f_lineno] = None
                if [code.co_name, frame.f_lineno] == fatal:
                    os.kill(os.getpid(), signal.SIGKILL)
            return trace
        return None

    threading.settrace(trace)
    with System(path, AGENTS) as system:
        system.graph("forgotten").forget()
        assert system.prune(EVER) == ["forgotten", "pruned"]
        asking = threading.Thread(target=compact_log, args=(path,))
        asking.start()
        for number in itertools.count():
            say("ended", run_graph(system, f"busy-{number}").id)
            if not asking.is_alive():
                break
    say("lines", list(lines))


@pytest.mark.timeout(900)
def test_nothing_is_lost_and_the_next_host_leaves_no_erased_text(tmp_path):
    with System(original := tmp_path / "original", AGENTS) as system:
        run_graph(system, "forgotten", Work("w", "echo", SECRET * 300))
        run_graph(system, "pruned", Work("w", "echo", SECRET))
        run_graph(system, "kept", Work("w", "echo", "kept"), Work("gate", "echo", approval=True))
    _, lines = run_child(compact_while_busy, shutil.copytree(original, tmp_path / "whole"), None)[
        -1
    ]
    if os.environ.get("GRAPHFOLD_COMPACTION_KILLS") != "all":
        swap = [line for line in lines if line[0] in SWAP]
        lines = swap[4::2] + random.Random(25).sample(lines, 4)
    owed = set()
    for line in lines:
        path = shutil.copytree(original, tmp_path / "killed")
        with (
            EventLog.open(path, readonly=True) as reader,
            Child(compact_while_busy, path, line) as host,
        ):
            ended = [graph_id for _, graph_id in host]
            assert host.process.wait() == -signal.SIGKILL, line
            for graph_id in ["kept", *ended]:
                assert read_output(reader, graph_id, "w").endswith(graph_id), line
        assert faults_in(path) == [], line
        before = verified(path)
        assert before.compaction_owed or not files_with(path, SECRET), line
        owed.add(before.compaction_owed)
        System(path).close()
        after = verified(path)
        assert (after.head, after.compaction_owed, files_with(path, SECRET)) == (
            before.head,
            False,
            [],
        )
        assert not (path / "compacting").exists(), line
        shutil.rmtree(path)
    print(f"{len(lines)} kills")
    assert owed == {False, True}
