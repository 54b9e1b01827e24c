"""A sample log, ways to run the command, and ways to tamper with a log."""

import contextlib
import json
import subprocess
import sys
from contextlib import contextmanager

import lmdb
import pytest
from support import PATIENCE
from typer.testing import CliRunner

from graphfold.actors import Finish, Retry, Stop, System, Work
from graphfold.cli import build_app
from graphfold.eventlog import EventLog
from graphfold.eventlog.errors import CorruptLog
from graphfold.eventlog.events import payload_digest
from graphfold.eventlog.storage.writer import LogWriter, Segment
from graphfold.projections.reindex import index_segments
from graphfold.projections.verify.log import verify

COMMAND = [sys.executable, "-P", "-m", "graphfold.cli"]
AWKWARD = {
    "text": 'é😀\u2028\u2029\x85\r\n\x7f\u202e\ufeff\\u2028"',
    "numbers": [1e16, -0.0, 1.0, 0.1, 10**30, 5e-324],
    "b": {"z": None, "a": []},
}


def _flaky(run):
    run.note({"cost": 1.5})
    if run.attempt == 1:
        raise OSError("flake")
    return AWKWARD


def _fan(run):
    run.emit("half", partial=True)
    for key in "xy":
        run.emit(key * 2, key=key)


def _fail(run):
    raise ValueError("no luck")


AGENTS = {
    "echo": lambda run: f"notes on {run.instruction}",
    "flaky": _flaky,
    "fan": _fan,
    "fail": _fail,
}


def write_sample(path):
    """`report` runs to a finish, and `stuck` ends paused with several kinds of waits."""
    with System(path, agents=AGENTS, version="v7") as system:
        report, stuck = system.graph("report"), system.graph("stuck")
        report.schedule_update(
            [
                Work("a", agent="echo", instruction="tides", args={"z": 1, "a": 2}),
                Work("b", agent="flaky", retry=Retry(2, delay=0)),
                Work("c", agent="echo", instruction="write", after=["a", "b"]),
            ],
            by="planner",
            reason="weekly",
        )
        report.reconcile_and_wait()
        stuck.schedule_update(
            [
                Work("broken", agent="fail"),
                Work("behind", agent="echo", after=["broken"]),
                Work("gated", agent="echo", approval=True),
                Work("later", agent="echo", after=["gated"]),
                Work("unwanted", agent="echo", approval=True),
                Work("old", agent="echo", approval=True),
            ]
        )
        stuck.reconcile_and_wait()
        report.schedule_update(
            [
                Work("fan", agent="fan", after=["c"]),
                Work("each", agent="echo", each="fan"),
                Work("join", agent="echo", after=["each"], join="all_settled"),
                Work("again", operator="a", instruction="more"),
            ],
            key="second",
        )
        report.reconcile_and_wait()
        stuck.retry("broken", by="on-call")
        stuck.reconcile_and_wait()
        stuck.stop()
        stuck.schedule_update(
            [Work("new", agent="echo", replaces="old")],
            [Stop("unwanted", "out of scope")],
            by="editor",
        )
        report.schedule_update(finish=Finish(["join"], "done"))


def cli(*args, code=0):
    """Runs the command in this process."""
    result = CliRunner().invoke(build_app(), [str(arg) for arg in args], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def cli_json(*args, code=0):
    return json.loads(cli(*args, "--json", code=code).stdout)


def run_cli(*args, **options):
    command = [*COMMAND, *map(str, args)]
    return subprocess.run(command, capture_output=True, timeout=PATIENCE, **options)


def verified(path, head=None):
    with EventLog.open(path, readonly=True) as log:
        return verify(log, head)


def damage_in(path):
    with pytest.raises(CorruptLog) as caught:
        verified(path)
    return caught.value


def key(position):
    return position.to_bytes(8)


@contextmanager
def table(path, name):
    """One LMDB table as a dict. What is changed in it is written back."""
    with lmdb.open(str(path), max_dbs=8, sync=False, map_size=1 << 28) as env:
        db = env.open_db(name.encode())
        with env.begin(db=db, write=True) as txn:
            before = dict(txn.cursor())
            rows = dict(before)
            yield rows
            for name in before.keys() - rows.keys():
                txn.delete(name)
            for name, value in rows.items() - before.items():
                txn.put(name, value)


def read_segments(path):
    """The log's frames as a writer takes them, with their payloads, summaries and holds."""
    with EventLog.open(path, readonly=True) as log:
        of_frames = (each for each in index_segments(log) if each.counts is None)
        segments = sorted(of_frames, key=lambda segment: segment.position)
        for segment, frame in zip(segments, log.frames(), strict=True):
            segment.events = list(frame.events)
            segment.payloads = [
                (position, log.payload(position, payload_digest(event)))
                for position, event in enumerate(frame.events, frame.position)
                if payload_digest(event)
            ]
    return segments


def write_segments(path, segments):
    """Writes a sound chain over any story at all."""
    with EventLog.open(path) as log:
        (writer := LogWriter(log)).append(segments)
        with contextlib.suppress(Exception):  # A story that no fold can follow has no lookups.
            counts = [each for each in index_segments(log) if each.counts]
            writer.rebuild_index([*segments, *counts])
    return path


def appended(segments, graph_id, *events):
    """The segments with one more frame."""
    ends = {s.graph_id: s.position + len(s.events) - 1 for s in segments}
    position, time = max(ends.values()) + 1, segments[-1].time + 1
    summary = next((s.summary for s in reversed(segments) if s.graph_id == graph_id), 0)
    frame = Segment(graph_id, position, ends.get(graph_id, 0), time, list(events), [], [], summary)
    return [*segments, frame]


def find(segments, kind, work_id, graph_id="report"):
    """The segment, the offset in it and the position of the first such event."""
    return next(
        (segment, offset, segment.position + offset)
        for segment in segments
        for offset, event in enumerate(segment.events)
        if segment.graph_id == graph_id and type(event) is kind and event.work_id == work_id
    )
