"""What a commit writes beside its frames: the format, and receipts."""

import shutil
import time
from pathlib import Path

import pytest
from faults.processes import Child, await_parent, say
from support import refused
from support.audit import cli, table
from support.storage import add_event

from graphfold.actors import System
from graphfold.eventlog import EventLog
from graphfold.eventlog.storage.writer import LogWriter

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture
def log(log_path):
    with EventLog.open(log_path) as log:
        yield log


def receipt_key(age, name=b"a"):
    return int(time.time() - age).to_bytes(8) + name


@pytest.mark.parametrize("old", [1, 2])
def test_an_old_log_keeps_its_format_until_the_first_commit(log_path, tmp_path, old):
    shutil.copytree(FIXTURES / f"format{old}" / "log", log_path)
    System(log_path).close()
    cli("compact", log_path)
    cli("backup", log_path, tmp_path / "backup")
    cli("export", log_path, "-o", tmp_path / "export")
    cli("import", tmp_path / "export", tmp_path / "imported")
    for path in (log_path, tmp_path / "backup", tmp_path / "imported"):
        with System(path) as system:
            assert system.log.format == old
            system.graph("new").stop()
            assert system.log.format == 3


def test_a_later_format_is_refused(log):
    log.close()
    with table(log.path, "meta") as rows:
        rows[b"graphfold_format"] = b"4"
    for readonly in (True, False):
        with refused("log_format_unsupported", "format 4", "formats 1 to 3"):
            EventLog.open(log.path, readonly)


def test_a_receipt_commits_with_its_events_or_not_at_all(log):
    writer, outrun = LogWriter(log), LogWriter(log)
    kept, lost, alone = (receipt_key(0, name) for name in (b"kept", b"lost", b"alone"))
    assert log.receipt(kept) is None
    add_event(writer, receipts=[(kept, b"done")])
    with refused("log_write_failed"):
        add_event(outrun, receipts=[(lost, b"done")])
    assert writer.append([], [(alone, b"")]) == []
    assert [log.receipt(key) for key in (kept, lost, alone)] == [b"done", None, b""]


def test_receipts_older_than_a_day_are_dropped(log):
    writer = LogWriter(log)
    old, recent = receipt_key(86_500), receipt_key(86_300)
    writer.append([], [(old, b"old"), (recent, b"recent")])
    writer.append([], [(receipt_key(0), b"new")])
    assert (log.receipt(old), log.receipt(recent)) == (None, b"recent")


def read_a_receipt_twice(path, key):
    with EventLog.open(path, readonly=True) as log:
        say(log.receipt(bytes.fromhex(key)))
        await_parent()
        say(log.receipt(bytes.fromhex(key)).decode())


def test_another_process_finds_a_table_that_was_made_after_it_opened(log):
    key = receipt_key(0)
    with Child(read_a_receipt_twice, log.path, key.hex()) as reader:
        assert reader.hear() == [None]
        LogWriter(log).append([], [(key, b"done")])
        assert reader.finish() == [["done"]]
