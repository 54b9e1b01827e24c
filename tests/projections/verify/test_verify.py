import random
import tracemalloc

import pytest
from msgspec.structs import replace
from support import refused
from support.audit import (
    AGENTS,
    appended,
    cli,
    cli_json,
    damage_in,
    find,
    key,
    read_segments,
    table,
    verified,
    write_segments,
)

from graphfold.actors import ControlStore, System, Work
from graphfold.eventlog import EventLog
from graphfold.eventlog import events as ev
from graphfold.eventlog.frames import pack_frame, unpack_frame
from graphfold.eventlog.payloads import digest
from graphfold.eventlog.storage.index import graph_key, hold_key
from graphfold.eventlog.transfer.export import export_lines
from graphfold.projections.state.load import load_graph
from graphfold.projections.verify.log import verify


def flipped(data, at, bit=1):
    return data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :]


def rows_of(path, name):
    with table(path, name) as rows:
        return dict(rows)


def test_a_sound_log_passes_and_gives_its_position_and_head(sample):
    with EventLog.open(sample, readonly=True) as log:
        position, head = log.position, log.head
    found = cli_json("verify", sample)
    assert (found["position"], found["head"], found["graphs"]) == (position, head, 2)
    assert f"position  {position}\nhead      {head}\n" in cli("verify", sample).stdout


def test_an_empty_log_passes(log_path):
    EventLog.open(log_path).close()
    assert cli_json("verify", log_path)["position"] == 0


@pytest.mark.parametrize("name", ["frames", "payloads"])
def test_every_byte_of_a_small_log_is_covered(open_system, log_path, name):
    system = open_system(AGENTS)
    system.graph("g").schedule_update([Work("a", agent="echo", instruction="x")])
    system.graph("g").reconcile_and_wait()
    system.close()
    with EventLog.open(log_path) as log:
        environment = log.environment

        def put(row, value):
            environment.write(lambda txn: txn.put(row, value, db=getattr(environment, name)))

        rows = environment.read(lambda txn: dict(txn.cursor(getattr(environment, name))))
        assert len(rows) >= 2
        for row, value in rows.items():
            for at in range(len(value)):
                put(row, flipped(value, at))
                with refused("log_corrupt", f"position {int.from_bytes(row)}:"):
                    verify(log)
            put(row, value)
        verify(log)


@pytest.mark.parametrize("name", ["frames", "payloads"])
def test_a_changed_or_removed_row_is_named(copy, name):
    seeded = random.Random(1)
    for row, value in rows_of(copy, name).items():
        with table(copy, name) as rows:
            rows[row] = flipped(value, seeded.randrange(len(value)), 1 << seeded.randrange(8))
        assert damage_in(copy).position == int.from_bytes(row)
        with table(copy, name) as rows:
            del rows[row]
        assert damage_in(copy).position == int.from_bytes(row)
        with table(copy, name) as rows:
            rows[row] = value
    verified(copy)


def test_swapped_frames_fail_at_the_first(copy):
    with table(copy, "frames") as rows:
        first, second = sorted(rows)[3], sorted(rows)[6]
        rows[first], rows[second] = rows[second], rows[first]
    assert damage_in(copy).position == int.from_bytes(first)
    assert cli_json("verify", copy, code=1)["position"] == int.from_bytes(first)


def test_a_frame_that_was_edited_and_hashed_again_breaks_the_next_link(copy):
    with table(copy, "frames") as rows:
        frame = unpack_frame(1, rows[key(1)])
        rows[key(1)] = pack_frame(replace(frame, time=frame.time - 1))
    damage = damage_in(copy)
    assert damage.position == frame.last_position + 1
    assert "does not link" in damage.problem


def test_a_stray_payload_fails(copy):
    with table(copy, "payloads") as rows:
        free = next(position for position in range(1, 99) if key(position) not in rows)
        rows[key(free)] = b'"smuggled"'
    assert damage_in(copy).position == free


def test_a_wrong_missing_or_stray_index_row_fails(copy):
    original = rows_of(copy, "index")
    row = sorted(original)[2]
    position = int.from_bytes(row[-8:])
    end = verified(copy).position
    for changed, expected in [
        (original | {row: flipped(original[row], 0)}, position),
        ({name: value for name, value in original.items() if name != row}, position),
        (original | {graph_key("report") + key(0): b"other"}, 1),
        (original | {graph_key("report") + key(2): b"\0\0"}, 2),
        (original | {graph_key("ghost") + key(0): b"ghost"}, end + 1),
    ]:
        with table(copy, "index") as rows:
            rows.clear()
            rows.update(changed)
        damage = damage_in(copy)
        assert (damage.position, "the index" in damage.problem) == (expected, True)


def test_a_missing_or_stray_hold_fails(copy):
    segment, offset, position = find(read_segments(copy), ev.IntentClaimed, "again")
    claim = segment.events[offset]
    with table(copy, "holds") as rows:
        rows[bytes(32)] = b""
    assert "no claim took" in damage_in(copy).problem
    with table(copy, "holds") as rows:
        del rows[hold_key(claim.session_id, "run", claim.run_id)]
    assert damage_in(copy).position == position


def test_an_outdated_index_fails_and_a_backup_has_a_new_one(copy, tmp_path):
    with table(copy, "meta") as rows:
        del rows[b"index_version"]
    assert "history is sound" in cli("verify", copy, code=1).stderr
    cli("backup", copy, tmp_path / "backup")
    assert verified(tmp_path / "backup").graphs == 2


def test_only_a_noted_head_catches_a_cut_off_or_rewritten_log(sample, tmp_path):
    head, segments = verified(sample).head, read_segments(sample)
    cut = write_segments(tmp_path / "cut", segments[:-1])
    earlier = verified(cut)
    assert verified(sample, earlier.head.upper()).noted_head_at == earlier.position
    segments[0].time -= 1
    rewritten = write_segments(tmp_path / "rewritten", segments)
    for forged in (cut, rewritten):
        cli("verify", forged)
        assert cli_json("verify", forged, "--head", head, code=1)["reason"] == "head_not_found"
    cli("verify", sample, "--head", "0" * 64, code=1)
    assert "64 hex digits" in cli("verify", sample, "--head", head[:8], code=2).stderr


def test_impossible_stories_fail_under_a_sound_chain(sample, tmp_path):
    segments = read_segments(sample)
    end = verified(sample).position
    segment, offset, _ = find(segments, ev.IntentClaimed, "broken", "stuck")
    stories = {
        "already claimed": segment.events[offset],
        "has no claim": ev.RuntimeEvent("later", 1, "end", "completed", "record"),
        "has no work": ev.Approved("nobody"),
        "waits for approval": ev.Approved("later"),
        "paused again": ev.GraphPaused(),
        "lacks its closing": ev.WorkAdded("dangling", "echo"),
    }
    for number, (cause, event) in enumerate(stories.items()):
        forged = write_segments(tmp_path / str(number), appended(segments, "stuck", event))
        damage = damage_in(forged)
        assert (damage.position, cause in damage.problem) == (end + 1, True), damage


@pytest.mark.parametrize(
    ("kind", "work_id", "change", "cause"),
    [
        (ev.IntentClaimed, "c", {"prompt_digest": bytes(32)}, "prompt of 'c'"),
        (ev.IntentClaimed, "c", {"inputs": ()}, "inputs have changed"),
        (ev.RuntimeEvent, "a", {"size": 3}, "3 bytes"),
        (ev.WorkAdded, "a", {"sorted_payload": bytes(32)}, "sorted digest"),
    ],
)
def test_a_forged_field_fails(sample, tmp_path, kind, work_id, change, cause):
    segments = read_segments(sample)
    segment, offset, position = find(segments, kind, work_id)
    segment.events[offset] = replace(segment.events[offset], **change)
    damage = damage_in(write_segments(tmp_path / "forged", segments))
    assert (damage.position, cause in damage.problem) == (position, True), damage


@pytest.mark.parametrize(
    ("output", "culprit"),
    [(b'"notes on moons"', (ev.IntentClaimed, "c")), (b"{not json", (ev.RuntimeEvent, "a"))],
)
def test_a_forged_output_fails(sample, tmp_path, output, culprit):
    segments = read_segments(sample)
    segment, offset, position = find(segments, ev.RuntimeEvent, "a")
    segment.events[offset] = replace(segment.events[offset], payload=digest(output))
    segment.payloads = sorted((dict(segment.payloads) | {position: output}).items())
    forged = write_segments(tmp_path / "forged", segments)
    assert damage_in(forged).position == find(segments, *culprit)[2]


@pytest.mark.parametrize(("field", "value"), [("time", 1.0), ("prior", 1)])
def test_a_frame_must_follow_its_graphs_last(sample, tmp_path, field, value):
    segments = read_segments(sample)
    setattr(segments[2], field, value)
    assert damage_in(write_segments(tmp_path / "forged", segments)).position == segments[2].position


def test_the_first_bad_position_wins_whichever_check_finds_it(sample, tmp_path):
    segments = read_segments(sample)
    # `stuck` is judged after `report`, and bytes are checked before either.
    positions = []
    for graph_id, work_id in (("stuck", "broken"), ("report", "join")):
        segment, offset, position = find(segments, ev.AttemptBegun, work_id, graph_id)
        segment.events[offset] = replace(segment.events[offset], attempt=5)
        positions.append(position)
    forged = write_segments(tmp_path / "forged", segments)
    with table(forged, "frames") as rows:
        rows[max(rows)] = flipped(rows[max(rows)], 40)
    assert damage_in(forged).position == positions[0] < positions[1]


@pytest.mark.parametrize("order", [("first", "second"), ("second", "first")])
def test_a_run_id_that_two_graphs_share_fails_at_the_later_claim(log_path, tmp_path, order):
    with ControlStore.open(log_path) as store:
        for graph_id in ("first", "second"):
            store.commit_schedule_update(graph_id, add_work=[Work("w", agent="x")])
        for graph_id in order:
            store.provision_operator(graph_id, "w", 1, session_id="shared")
            store.claim_intent_at_schedule_revision(graph_id, "w", 1, run_id=graph_id)
    verified(log_path)
    segments = read_segments(log_path)
    segment, offset, position = find(segments, ev.IntentClaimed, "w", order[1])
    segment.events[offset] = replace(segment.events[offset], run_id=order[0])
    damage = damage_in(write_segments(tmp_path / "forged", segments))
    assert (damage.position, "turn or run id" in damage.problem) == (position, True)


def test_a_log_may_grow_while_it_is_verified(open_system, log_path):
    system = open_system(AGENTS)
    system.graph("g").schedule_update([Work("a", agent="echo", instruction="x")])
    system.graph("g").reconcile_and_wait()
    tip = system.log.position, system.log.head

    def write_more(done, total):
        for graph in (system.graph("g"), system.graph(f"new{done}")):
            work = Work(f"w{done}", agent="echo", instruction="y")
            graph.schedule_update([work, Work(f"f{done}", operator=work.work_id)])
            graph.reconcile_and_wait()

    found = verify(system.log, on_progress=write_more)
    assert (found.position, found.head, found.graphs) == (*tip, 1)
    assert verify(system.log, tip[1]).position > tip[0]


def test_verify_and_export_hold_far_less_than_all_graphs(log_path):
    with System(log_path, agents=AGENTS) as system:
        graphs = [system.graph(f"g{number}") for number in range(60)]
        for wave in range(2):
            for graph in graphs:
                graph.schedule_update([Work(f"{wave}-{n}", agent="echo") for n in range(25)])
            for graph in graphs:
                graph.reconcile_and_wait()

    def peak(job):
        """The lesser of two, since one may meet the growth of a table of the interpreter's."""
        return min(peak_once(job), peak_once(job))

    def peak_once(job):
        tracemalloc.start()
        try:
            job()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with EventLog.open(log_path, readonly=True) as log:
        ledgers = peak(lambda: [load_graph(log, g) for g in log.graph_ids()])
        assert peak(lambda: verify(log)) < ledgers / 2
        assert peak(lambda: sum(map(len, export_lines(log)))) < ledgers / 2
