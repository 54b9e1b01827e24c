"""Erasing must not become a way to tamper. Each claim of docs/audit.md is put to the test."""

import json
import shutil
import time

import pytest
from msgspec.structs import replace
from support import refused
from support.audit import cli, cli_json, damage_in, key, read_segments, table, write_segments
from support.erasure import AGENTS, head_of, prune, run_graph, write_interleaved

from graphfold.actors import System, Work
from graphfold.actors.retention import plan_with_counts
from graphfold.eventlog import EventLog
from graphfold.eventlog import events as ev
from graphfold.eventlog.frames import pack_frame, unpack_frame
from graphfold.eventlog.storage.erasure import erased_at, erasure_mark
from graphfold.eventlog.storage.index import graph_key
from graphfold.eventlog.storage.pruning import Prune, plan_pruning, remove_rows
from graphfold.eventlog.storage.writer import LogWriter, Segment
from graphfold.projections import verify
from graphfold.projections.reindex import index_segments


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("original") / "log"
    write_interleaved(path)
    return path


@pytest.fixture
def path(original, log_path):
    return shutil.copytree(original, log_path)


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "archive"


def proved(path, head=None, *archives):
    with EventLog.open(path, readonly=True) as log:
        return verify(log, head, archives=archives)


def forget(path, graph_id, work_id=None):
    with System(path) as system:
        system.graph(graph_id).forget(work_id)


def frames_of(path, graph_id):
    with EventLog.open(path, readonly=True) as log:
        return list(log.frames(graph_id))


def content_of(path, graph_id, work_id):
    return tuple(
        position
        for frame in frames_of(path, graph_id)
        for position, event in enumerate(frame.events, frame.position)
        if ev.payload_digest(event) and event.work_id == work_id
    )


def append(path, graph_id, event):
    """With the rules passed by, and the index as they would leave it."""
    last = frames_of(path, graph_id)[-1]
    with EventLog.open(path) as log:
        summary = dict(log.summaries())[graph_id]
        at = log.position + 1
        segment = Segment(graph_id, at, last.last_position, last.time, [event], [], [], summary)
        LogWriter(log).append([segment])
    return at


def force_prune(path, graph_id, change=lambda plan: plan):
    with EventLog.open(path) as log:
        LogWriter(log).prune(Prune((change(plan_with_counts(log, graph_id)),)), time.time())
        remove_rows(log, [graph_id])


def remove_frames(path, frames):
    """With their payloads and index rows, so that only the chain can tell."""
    for frame in frames:
        with table(path, "frames") as rows:
            del rows[key(frame.position)]
        with table(path, "index") as rows:
            del rows[graph_key(frame.graph_id) + key(frame.position)]
        with table(path, "payloads") as rows:
            for position in range(frame.position, frame.last_position + 1):
                rows.pop(key(position), None)


def test_after_a_forget_every_earlier_head_proves_all_the_history(path):
    with table(path, "frames") as rows:
        heads = [stored[:32].hex() for stored in rows.values()]
    forget(path, "a")
    forget(path, "kept", "w1")
    for head in heads[::5]:
        found = proved(path, head)
        assert (found.noted_head_proves_from, found.erased_payloads) == (1, 8)


def test_content_that_is_gone_with_no_logged_erasure_is_damage(path):
    forget(path, "a", "w0")
    victim, end = content_of(path, "a", "w1")[1], proved(path).position
    for mark in (None, erasure_mark(end), erasure_mark(end - 1), erasure_mark(end + 1), b"null"):
        with table(path, "payloads") as rows:
            rows[key(victim)] = mark
            if mark is None:
                del rows[key(victim)]
        assert damage_in(path).position == victim
        with System(path) as system, refused("log_corrupt"):
            system.graph("a").output("w1")
        cli("backup", path, path.with_name("backup"), code=1)


def test_content_that_is_back_after_its_erasure_is_damage(path, original):
    forget(path, "a", "w0")
    with table(original, "payloads") as before, table(path, "payloads") as rows:
        row = next(row for row, value in rows.items() if erased_at(value))
        rows[row] = before[row]
    assert damage_in(path).position == int.from_bytes(row)


@pytest.mark.parametrize(
    ("graph_id", "work_id", "victim", "cause"),
    [
        ("a", "w0", ("a", "w1"), "not content of what was forgotten"),
        ("a", None, ("b", "w1"), "not content of what was forgotten"),
        ("kept", None, ("kept", "w1"), "content_needed"),
    ],
    ids=["other work", "another graph", "unfinished"],
)
def test_an_erasure_that_takes_more_than_it_may_is_damage(path, graph_id, work_id, victim, cause):
    at = append(path, graph_id, ev.ContentErased(work_id, content_of(path, *victim)))
    damage = damage_in(path)
    assert (damage.position, cause in damage.problem) == (at, True), damage


def test_an_export_cannot_pass_content_off_as_erased(path, tmp_path):
    forget(path, "a", "w0")
    lines = [json.loads(line) for line in cli("export", path).stdout.splitlines()]
    number, line = next((n, line) for n, line in enumerate(lines, 1) if "content" in line)
    del line["content"]
    line["erased"] = lines[-1]["position"]
    (tmp_path / "file").write_text("\n".join(map(json.dumps, lines)))
    assert cli_json("import", tmp_path / "file", tmp_path / "new", code=1)["line"] == number


def test_with_the_archive_every_earlier_head_proves_all_the_history(path, archive):
    forget(path, "a", "w0")
    with table(path, "frames") as rows:
        heads = [stored[:32].hex() for stored in rows.values()]
    prune(path, archive)
    for head in heads[::3]:
        found = proved(path, head, archive)
        assert (found.noted_head_proves_from, found.unproved_graphs) == (1, 0)
    assert "all proved from archives" in cli("verify", path, "--archive", archive).stdout


def test_without_it_verify_says_what_it_could_not_prove(path):
    head, gone = head_of(path), frames_of(path, "a") + frames_of(path, "b")
    events, last_gone = sum(len(f.events) for f in gone), max(f.last_position for f in gone)
    prune(path)
    found = cli_json("verify", path, "--head", head)
    assert (found["unproved_events"], found["noted_head_proves_from"]) == (events, last_gone + 1)
    assert [(each["graph_id"], each["by"]) for each in found["unproved"]] == [
        ("a", "ops"),
        ("b", "ops"),
    ]
    text = cli("verify", path, "--head", head).stdout
    assert f"{events} events of 2 pruned graphs" in text
    assert f"anything before position {last_gone + 1}" in text
    assert proved(path, head_of(path)).noted_head_proves_from == 1
    with refused("head_not_found", "--archive"):
        proved(path, pack_frame(gone[0])[:32].hex())


@pytest.mark.parametrize("after_a_prune", [False, True])
def test_a_gap_with_no_logged_prune_is_damage(path, after_a_prune):
    if after_a_prune:
        force_prune(path, "b")
    frames = frames_of(path, "a")
    remove_frames(path, frames)
    assert damage_in(path).position == frames[0].position
    cli("export", path, code=1)
    with EventLog.open(path, readonly=True) as log, refused("log_corrupt"):
        list(log.frames())


def test_a_graph_cannot_be_hidden_by_the_table_of_pruned_graphs(path):
    force_prune(path, "b")
    with table(path, "pruned") as rows:
        (tombstone,) = rows.values()
        rows[graph_key("a")] = tombstone
    assert "no prune is logged" in damage_in(path).problem
    with table(path, "pruned") as rows:
        rows.clear()
    assert "is missing" in damage_in(path).problem


def widened(victim):
    """A prune that also claims a frame of another graph."""
    span = ev.Span(victim.position, len(victim.events), victim.previous_hash)
    return lambda plan: replace(
        plan, spans=tuple(sorted((*plan.spans, span), key=lambda each: each.position))
    )


def test_a_forged_gap_inside_another_graph_is_damage(path):
    victim, following = frames_of(path, "kept")[2:4]
    force_prune(path, "a", widened(victim))
    assert "a frame of another graph" in damage_in(path).problem
    remove_frames(path, [victim])
    assert damage_in(path).position == following.position


def test_a_forged_gap_over_another_graphs_end_takes_the_archive_to_catch(path, archive):
    with System(path, AGENTS) as system:
        run_graph(system, "a", Work("last", "echo"))
    cli("export", path, "--graph", "a", "-o", archive)
    victim = frames_of(path, "b")[-1]
    force_prune(path, "a", widened(victim))
    remove_frames(path, [victim])
    with EventLog.open(path) as log:
        LogWriter(log).rebuild_index(index_segments(log))
    assert proved(path).unproved_graphs == 1
    with refused("log_corrupt", "other positions than its graph had"):
        proved(path, None, archive)


def test_a_prune_of_unfinished_work_takes_the_archive_to_catch(path, archive):
    cli("export", path, "--graph", "kept", "-o", archive)
    force_prune(path, "kept")
    assert proved(path).unproved_graphs == 1
    with refused("log_corrupt", "unfinished work"):
        proved(path, None, archive)


def test_another_archive_is_refused(path, archive, tmp_path):
    twin, stranger = tmp_path / "twin", tmp_path / "stranger"
    segments = read_segments(path)
    segments[0].time -= 1
    prune(write_segments(twin, segments), tmp_path / "of twin")
    with System(stranger, AGENTS) as system:
        run_graph(system, "other")
    prune(stranger, tmp_path / "of stranger")
    prune(path, archive)
    with refused("archive_invalid", "not the one that was pruned"):
        proved(path, None, tmp_path / "of twin")
    with refused("archive_invalid", "no graph that was pruned"):
        proved(path, None, archive, tmp_path / "of stranger")


def test_an_edited_or_cut_archive_is_refused(path, archive):
    prune(path, archive)
    text = archive.read_text()
    lines = [json.loads(line) for line in text.splitlines()]
    line = next(line for line in lines if "content" in line)
    del line["content"]
    line["erased"] = line["position"] + 1
    for edited, cause in [
        (text.replace("notes on", "jokes on", 1), "does not match its digest"),
        (text.replace('"w1"', '"w9"', 1), "was edited"),
        (text[: text.rindex('{"type":"end"')], "cut off"),
        ("\n".join(map(json.dumps, lines)), "no erasure of it is logged"),
    ]:
        archive.write_text(edited)
        error = cli_json("verify", path, "--archive", archive, code=1)
        assert (error["reason"], cause in error["message"]) == ("archive_invalid", True), error


def alter_the_first_frame(path):
    """It is of `kept`, and a gap follows it. Returns its new hash."""
    with table(path, "frames") as rows:
        frame = unpack_frame(1, rows[key(1)])
        rows[key(1)] = pack_frame(replace(frame, time=frame.time - 1))
        return rows[key(1)][:32]


def test_history_altered_before_a_gap_is_damage(path):
    prune(path)
    alter_the_first_frame(path)
    assert "did not link" in damage_in(path).problem


def test_history_altered_before_a_gap_with_the_prune_forged_to_match(path, archive):
    earlier, after_the_altered = head_of(path), frames_of(path, "b")[0].position
    cli("export", path, "--graph", "b", "-o", archive)
    force_prune(path, "b")
    later = head_of(path)
    forged_hash = alter_the_first_frame(path)
    with table(path, "frames") as rows:
        frame = unpack_frame(int.from_bytes(max(rows)), rows[max(rows)])
        first, *rest = frame.events[0].spans
        spans = (replace(first, previous_hash=forged_hash), *rest)
        rows[max(rows)] = pack_frame(
            replace(frame, events=(replace(frame.events[0], spans=spans),))
        )

    # An earlier head alone cannot tell, and verify says that it does not reach that far.
    assert proved(path, earlier).noted_head_proves_from > after_the_altered
    with refused("log_corrupt", f"position {after_the_altered}:", "does not link"):
        proved(path, earlier, archive)
    with refused("head_not_found"):
        proved(path, later)


def test_pruned_history_altered_with_its_archive_and_its_prune(path, archive, tmp_path):
    """The twin differs in one frame of `b`, and its `b` takes the true one's place."""
    segments = read_segments(path)
    next(segment for segment in segments if segment.graph_id == "b").time -= 0.0001
    twin = write_segments(tmp_path / "twin", segments)
    cli("export", twin, "--graph", "b", "-o", archive)
    with EventLog.open(twin, readonly=True) as log:
        forged = plan_pruning(log, "b").digest
    head = head_of(path)
    force_prune(path, "b", lambda plan: replace(plan, digest=forged))
    with refused("log_corrupt", "does not link"):
        proved(path, head, archive)


def test_verify_on_several_cores_finds_the_same(path, archive):
    forget(path, "kept", "w0")
    force_prune(path, "b")
    assert cli_json("verify", path, "--jobs", 3) == cli_json("verify", path)
    for graph_id in ("a", "kept"):
        append(path, graph_id, ev.Approved("nobody"))
    assert cli_json("verify", path, "--jobs", 2, code=1) == cli_json("verify", path, code=1)
