import json
import os

import pytest
from support.audit import (
    AGENTS,
    AWKWARD,
    appended,
    cli,
    cli_json,
    read_segments,
    run_cli,
    table,
    verified,
    write_segments,
)

from graphfold.actors import ControlStore, System, Work
from graphfold.eventlog import EventLog
from graphfold.eventlog import events as ev
from graphfold.eventlog.transfer.backup import back_up
from graphfold.eventlog.transfer.importing import BadExport, import_log
from graphfold.projections.reindex import index_segments
from graphfold.projections.verify.log import find_fault


@pytest.fixture
def lines(sample):
    return cli("export", sample).stdout_bytes.splitlines(keepends=True)


def load(lines, destination):
    return import_log(lines, destination, find_fault, index_segments)


def refusal(lines, tmp_path):
    before = set(tmp_path.iterdir())
    with pytest.raises(BadExport) as caught:
        load(lines, tmp_path / "deep" / "new")
    assert set(tmp_path.iterdir()) == before
    return caught.value


def tables_of(path):
    found = {}
    for name in ("meta", "frames", "payloads", "index", "holds"):
        with table(path, name) as rows:
            found[name] = dict(rows)
    return found


def test_import_rebuilds_every_table_and_a_system_goes_on_from_it(copy, tmp_path):
    cli("export", copy, "-o", tmp_path / "log.jsonl")
    tip = cli_json("import", tmp_path / "log.jsonl", tmp_path / "new")
    assert tip["head"] == verified(copy).head == verified(tmp_path / "new").head
    expected, end = tables_of(copy), b"%d" % tip["position"]
    expected["meta"] |= {b"copied_at": end, b"clean_until": end, b"lookups_built_at": end}
    assert tables_of(tmp_path / "new") == expected
    with System(tmp_path / "new", agents=AGENTS) as system:
        assert system.graph("report").output("b") == AWKWARD
        system.graph("stuck").wake()
        system.graph("stuck").reconcile_and_wait()
        assert system.graph("stuck").work("new").state == "completed"


def test_an_export_is_readable_and_splits_only_at_its_newlines(sample, lines):
    objects = [json.loads(line) for line in b"".join(lines).decode().splitlines()]
    found = verified(sample)
    assert len(objects) == 2 + found.frames + found.position
    assert objects[-1] == {"type": "end", "position": found.position, "head": found.head}
    assert AWKWARD in [entry.get("content") for entry in objects]


def test_an_empty_log_makes_the_round_trip(log_path, tmp_path):
    EventLog.open(log_path).close()
    exported = cli("export", log_path).stdout_bytes
    assert run_cli("import", "-", tmp_path / "new", input=exported).returncode == 0
    assert verified(tmp_path / "new").position == 0


def test_stored_and_omitted_defaults_both_make_the_round_trip(log_path, tmp_path):
    with ControlStore.open(log_path, clock=lambda: 5) as store:
        store.commit_schedule_update("g", add_work=[Work("w", agent="x", timeout=3)])
        store.provision_operator("g", "w", 1)
        intent_id = store.claim_intent_at_schedule_revision("g", "w", 1).intent_id
        store.begin_intent_execution("g", intent_id, 1)
        store.rearm_intent("g", intent_id, 1)
    segments = appended(
        read_segments(log_path),
        "g",
        ev.AttemptBegun("w", 2, "x"),
        ev.AttemptRearmed("w", 2, "undispatched", None, float("0")),
    )
    source = write_segments(tmp_path / "source", segments)
    lines = cli("export", source).stdout_bytes.splitlines()
    assert load(lines, tmp_path / "new").head == verified(source).head


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda lines: [b"\xef\xbb\xbf", *(line[:-1] + b"\r\n\r\n" for line in lines), b" \n"],
        lambda lines: [*lines[:-1], lines[-1].rstrip()],
        lambda lines: [json.dumps(json.loads(line)).encode() + b"\n" for line in lines],
    ],
    ids=["windows", "no last newline", "another JSON library"],
)
def test_harmless_rewrites_import_the_same(sample, lines, tmp_path, rewrite):
    (tmp_path / "file").write_bytes(b"".join(rewrite(lines)))
    assert cli_json("import", tmp_path / "file", tmp_path / "new")["head"] == verified(sample).head


def edits(value):
    if isinstance(value, str):
        return [value[:-1] + ("1" if value.endswith("0") else "0"), 7]
    if isinstance(value, int | float):
        return [not value if isinstance(value, bool) else value + 1, "7", 10**400]
    return [[*value, "x"] if isinstance(value, list) else {**value, "x": 1}, 7]


def test_an_edit_to_any_field_is_refused_with_its_line(lines, tmp_path):
    tried = set()
    for number, line in enumerate(lines, 1):
        fields = json.loads(line)
        for name, value in [*fields.items(), ("extra", "x")]:
            if (fields["type"], name) in tried or (fields["type"], name) == ("frame", "events"):
                continue
            tried.add((fields["type"], name))
            for edited in edits(value):
                edited_line = json.dumps(fields | {name: edited}).encode()
                error = refusal([*lines[: number - 1], edited_line, *lines[number:]], tmp_path)
                assert error.line == number, (name, edited, error)
    assert len(tried) > 100


def test_lost_repeated_and_swapped_lines_are_refused(lines, tmp_path):
    for at in (0, 1, 3, len(lines) // 2, len(lines) - 2):
        assert refusal(lines[:at] + lines[at + 1 :], tmp_path).line == at + 1
        assert refusal(lines[: at + 1] + lines[at:], tmp_path).line == at + 2
        swapped = [*lines[:at], lines[at + 1], lines[at], *lines[at + 2 :]]
        assert refusal(swapped, tmp_path).line == at + 1
    assert "goes on" in str(refusal(lines + lines, tmp_path))


def test_a_cut_off_file_is_refused(lines, tmp_path):
    for kept in (0, 1, 4, len(lines) - 1):
        error = refusal(lines[:kept], tmp_path)
        assert (error.line, "cut off" in error.message) == (kept + 1, True)
    assert refusal([*lines[:4], lines[4][:30]], tmp_path).line == 5
    last_frame = max(at for at, line in enumerate(lines) if b'"type":"frame"' in line)
    assert "closing line does not match" in str(refusal([*lines[:last_frame], lines[-1]], tmp_path))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"type":"graphfold_export","format":4}', "format 4"),
        (b'{"name":"other"}', "not the header"),
        ('{"type":"graphfold_export"}'.encode("utf-16"), "UTF-8"),
        (b'{"a":' + b"[" * 100_000, "JSON object"),
        (b"[]", "JSON object"),
    ],
    ids=["newer", "foreign", "utf-16", "deep", "list"],
)
def test_other_files_are_refused(tmp_path, data, cause):
    (tmp_path / "file").write_bytes(data)
    error = cli_json("import", tmp_path / "file", tmp_path / "new", code=1)
    assert (error["line"], cause in error["message"]) == (1, True)
    assert os.listdir(tmp_path) == ["file"]


def test_an_impossible_story_is_refused_with_its_line(sample, tmp_path):
    segments = appended(read_segments(sample), "stuck", ev.Approved("later"))
    forged = write_segments(tmp_path / "forged", segments)
    lines = cli("export", forged).stdout_bytes.splitlines()
    error = refusal(lines, tmp_path)
    assert (error.line, "could not have happened" in error.message) == (len(lines) - 1, True)


def test_a_damaged_log_gives_no_whole_export_and_no_backup(copy, tmp_path):
    with table(copy, "frames") as rows:
        del rows[sorted(rows)[4]]
    assert b'"type":"end"' not in cli("export", copy, code=1).stdout_bytes
    assert "is missing" in cli("backup", copy, tmp_path / "backup", code=1).stderr
    assert os.listdir(tmp_path) == ["copy"]


def test_no_command_overwrites_a_log(sample, copy, tmp_path):
    cli("export", sample, "-o", tmp_path / "file")
    before = (copy / "data.mdb").read_bytes()
    cli("import", tmp_path / "file", copy, code=2)
    cli("import", tmp_path / "file", tmp_path / "file", code=2)
    cli("backup", sample, copy, code=2)
    cli("export", copy, "-o", copy / "data.mdb", code=2)
    cli("report", copy, "-g", "report", "-o", copy / "data.mdb", code=2)
    assert (copy / "data.mdb").read_bytes() == before


def test_an_empty_directory_will_do(sample, tmp_path):
    cli("backup", sample, tmp_path)
    assert os.listdir(tmp_path) == ["data.mdb"]
    assert verified(tmp_path) == verified(sample)


def test_a_backup_is_the_log_as_it_was_at_the_start(open_system, tmp_path):
    system = open_system(AGENTS)
    graph = system.graph("g")
    graph.schedule_update([Work("a", agent="echo", instruction="x")])
    graph.reconcile_and_wait()
    head = system.log.head

    def write_more(done, total):
        graph.schedule_update([Work("b", operator="a", instruction="y")])
        graph.reconcile_and_wait()

    tip = back_up(system.log, tmp_path / "backup", index_segments, write_more)
    assert tip.head == verified(tmp_path / "backup").head == head != system.log.head
