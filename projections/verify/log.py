"""Proving a log, and saying what could not be proved."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import msgspec

from ...eventlog.errors import CorruptLog, GraphError
from ...eventlog.limits import invalid
from ...eventlog.storage.owed import oldest_owed_removal
from ...eventlog.storage.reader import EventLog
from ...eventlog.storage.tables import despite_compactions, scanning, take_census
from ...eventlog.transfer.copying import OnProgress, no_progress
from .archives import ArchiveProof
from .scan import Findings, Scan, ScanShare

Archives = Sequence[str | os.PathLike[str]]
# Starts a scan of each share elsewhere, and gives their findings as they are asked for.
ScanElsewhere = Callable[[list[ScanShare]], AbstractContextManager[Iterable[Findings]]]


class Verified(msgspec.Struct, frozen=True):
    """What a sound log holds. `graphs` leaves out the pruned ones.

    The log had the head that was asked about at `noted_head_at`. That head vouches for all that the
    log holds from `noted_head_proves_from` to there. Unproved graphs were pruned, and are in none
    of the archives. `leftover_graphs` are pruned, and still have rows to be deleted. With
    `compaction_owed`, erased or pruned bytes may still be in the file.
    """

    position: int
    head: str
    graphs: int
    frames: int
    payloads: int
    noted_head_at: int | None
    noted_head_proves_from: int | None = None
    erased_payloads: int = 0
    pruned_graphs: int = 0
    pruned_events: int = 0
    unproved_graphs: int = 0
    unproved_events: int = 0
    leftover_graphs: int = 0
    compaction_owed: bool = False


def verify(
    log: EventLog,
    head: str | None = None,
    *,
    archives: Archives = (),
    on_progress: OnProgress = no_progress,
) -> Verified:
    """Check the log up to its end at the call, or raise for the first position that is wrong."""
    if not hasattr(log, "frame_pages"):  # Most often the log's path.
        raise invalid("log", log, "EventLog.open(path, readonly=True)")
    if isinstance(archives, str | os.PathLike):
        raise invalid("archives", archives, "a list of paths")
    return verify_in_shares(log, head, archives, on_progress, 1, lambda shares: nullcontext(()))[0]


def verify_in_shares(
    log: EventLog,
    head: str | None,
    archives: Archives,
    on_progress: OnProgress,
    count: int,
    scan_elsewhere: ScanElsewhere,
) -> tuple[Verified, set[int]]:
    """With the positions of the prunes that could not be proved."""
    if head is not None and not re.fullmatch("[0-9a-fA-F]{64}", str(head)):
        raise invalid("the head", head, "the 64 hex digits that verify printed")
    noted_head = None if head is None else bytes.fromhex(head)

    def prove() -> tuple[Verified, set[int]]:
        with scanning(log):
            census = take_census(log)
            own, *others = (ScanShare(census, True, number, count) for number in range(count))
            scan = Scan(log, own, noted_head, on_progress)
            with scan_elsewhere(others) as findings:
                scan.run()
                for each in findings:
                    scan.add(each)
            scan.check_for_stray_index_rows()
            if scan.damage is not None:
                raise scan.damage
            proof = ArchiveProof(log, scan.gaps, scan.position, noted_head)
            for path in archives:
                proof.add(path, on_progress)
            is_owed = oldest_owed_removal(log) is not None
        return _conclude(scan, proof, head, is_owed)

    return despite_compactions(prove)


def find_fault(log: EventLog, on_progress: OnProgress = no_progress) -> CorruptLog | None:
    """For a log that has no index yet: the first thing that is wrong with it."""
    scan = Scan(log, ScanShare(take_census(log), with_index=False), None, on_progress)
    scan.run()
    return scan.damage


def _conclude(
    scan: Scan, proof: ArchiveProof, head: str | None, is_owed: bool
) -> tuple[Verified, set[int]]:
    noted_at = proof.noted_head_at or scan.noted_head_at
    proves_from, pruned_events, unproved_events = 1, 0, 0
    unproved: set[int] = set()
    for gap in scan.gaps:
        pruned_events += gap.last - gap.first + 1
        if gap.pruned_at not in proof.proved:
            unproved.add(gap.pruned_at)
            unproved_events += gap.last - gap.first + 1
            # A head does not cover a later prune, which anyone who can write the log could forge.
            if gap.first <= (noted_at or 0) < gap.pruned_at:
                proves_from = gap.last + 1
    if head is not None and noted_at is None:
        raise GraphError(
            "head_not_found",
            f"no frame has the head {head}; the log ends at position {scan.position} with "
            f"{scan.head.hex()}. It was cut off or rewritten, or that is another log's head."
            + (" Or its frame was pruned: give the archive with --archive." if unproved else ""),
        )
    if not scan.with_index:
        raise GraphError(
            "index_outdated",
            f"the history is sound up to position {scan.position}, but its index is missing or "
            "outdated. `graphfold backup` makes a copy with a new one.",
        )
    found = Verified(
        scan.position,
        scan.head.hex(),
        len(scan.graphs),
        scan.census.rows["frames"],
        scan.census.rows["payloads"],
        noted_at,
        None if noted_at is None else proves_from,
        scan.erased_payloads,
        scan.pruned_graphs,
        pruned_events,
        len(unproved),
        unproved_events,
        len(scan.leftovers),
        is_owed,
    )
    return found, unproved
