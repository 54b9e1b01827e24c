"""Proving pruned history from archives, one graph at a time."""

import os
from collections.abc import Iterator
from typing import BinaryIO

import msgspec

from ...eventlog.errors import CorruptLog, Erased, GraphError, Removal, corrupt
from ...eventlog.events import Event
from ...eventlog.frames import HASH_BYTES, Frame
from ...eventlog.storage.erasure import erased_at, tombstone_of
from ...eventlog.storage.gaps import Gaps
from ...eventlog.storage.pruning import Fingerprint
from ...eventlog.storage.reader import EventLog
from ...eventlog.transfer.copying import OnProgress
from ...eventlog.transfer.parsing import BadExport, ExportReader, content_of_line, read_lines
from ..state.checks.erasure import may_be_pruned
from .judge import Judge
from .payloads import payload_problem
from .scan import NOWHERE

_NO_LINK = "the archived history does not link to the log there, so one of the two was rewritten"


class _Archived(msgspec.Struct, gc=False):
    """One event of an archive: where its line starts, and what was found out about its content."""

    position: int
    offset: int
    erased_at: int | None
    problem: str | None


class _ArchivedGraph:
    """A graph's frames as they are read. What is wrong counts only if the log vouches for them."""

    def __init__(self, graph_id: str, file: BinaryIO) -> None:
        self.graph_id = graph_id
        self.fingerprint = Fingerprint()
        # For each span, the hash of its last frame.
        self.heads: list[bytes] = []
        self.position = self.noted_head_at = 0
        self.damage: CorruptLog | None = None
        self._file = file
        self._offsets: dict[int, int] = {}
        self._marks: dict[int, int] = {}
        self._judge = Judge(graph_id, self._read, self._marks.get)

    def add(self, frame: Frame, stored: bytes, events: list[_Archived]) -> None:
        try:
            if self.damage is None:
                self._check(frame, events)
        except CorruptLog as damage:
            self.damage = damage
        self.fingerprint.add(frame, stored)
        self.heads[len(self.fingerprint.spans) - 1 :] = [stored[:HASH_BYTES]]
        self.position = frame.last_position

    def finish(self, pruned_at: int) -> None:
        if self.damage is not None:
            raise self.damage
        self._judge.finish()
        if not may_be_pruned(self._judge.state):
            raise corrupt(pruned_at, f"graph {self.graph_id!r} was pruned with unfinished work")

    def unlogged_erasure(self) -> int | None:
        return min(self._marks.keys() - self._judge.state.erased, default=None)

    def _check(self, frame: Frame, events: list[_Archived]) -> None:
        if frame.prior != self.position or not frame.time >= self._judge.state.time:
            raise corrupt(frame.position, "the frame does not follow its graph's last")
        if self.heads and frame.position == self.position + 1:
            _require_link(frame.position, frame.previous_hash, self.heads[-1])
        for event in events:
            if event.problem is not None:
                raise corrupt(event.position, event.problem)
            if event.erased_at is not None:
                self._marks[event.position] = event.erased_at
            elif event.offset:
                self._offsets[event.position] = event.offset
        self._judge.add(frame, NOWHERE)

    def _read(self, position: int, expected: bytes | None) -> bytes | None:
        if expected is None:
            return None
        if position in self._marks:
            raise Erased(position, Removal(self._marks[position], 0.0, None, ""))
        self._file.seek(self._offsets[position])
        return content_of_line(self._file.readline())


class ArchiveProof:
    """`proved` has the positions of the tombstones whose history was found, and holds."""

    def __init__(self, log: EventLog, gaps: Gaps, end: int, noted_head: bytes | None) -> None:
        self.proved: set[int] = set()
        self.noted_head_at: int | None = None
        self._log = log
        self._gaps = gaps
        self._end = end
        self._noted_head = noted_head
        # Where two gaps meet: the hash that the first of the two to be read has for that link.
        self._open_links: dict[int, bytes] = {}

    def add(self, path: str | os.PathLike[str], on_progress: OnProgress) -> None:
        seen = matched = 0
        with open(path, "rb") as file, open(path, "rb") as again:
            try:
                for graph in self._graphs(file, again, on_progress):
                    seen += 1
                    matched += self._prove(graph, path) or self._went_on(graph)
            except BadExport as error:
                raise _invalid(path, f"line {error.line}: {error.problem}") from None
        if seen and not matched:
            raise _invalid(path, "it holds no graph that was pruned from this log, or is in it")

    def _graphs(
        self, file: BinaryIO, again: BinaryIO, on_progress: OnProgress
    ) -> Iterator[_ArchivedGraph]:
        offset, size = 0, os.fstat(file.fileno()).st_size
        events: list[_Archived] = []

        def lines() -> Iterator[bytes]:
            nonlocal offset
            for line in read_lines(file):
                yield line
                offset += len(line)

        def add_event(position: int, event: Event, payload: bytes | None) -> None:
            mark = erased_at(payload or b"")
            problem = None if mark else payload_problem(event, payload)
            events.append(_Archived(position, offset if payload else 0, mark, problem))

        graph = None
        for frame, stored in ExportReader(lines()).frames(add_event):
            if graph is None or graph.graph_id != frame.graph_id:
                if graph is not None:
                    yield graph
                graph = _ArchivedGraph(frame.graph_id, again)
            graph.add(frame, stored, events)
            events.clear()
            if stored[:HASH_BYTES] == self._noted_head:
                graph.noted_head_at = frame.last_position
            on_progress(offset, size)
        if graph is not None:
            yield graph

    def _prove(self, graph: _ArchivedGraph, path: object) -> bool:
        """False for a graph that was used again after it was archived, and so not pruned then."""
        pruned_at = self._log.pruned_at(graph.graph_id)
        frame = self._log.frame_at(pruned_at) if 0 < pruned_at <= self._end else None
        tombstone = frame and tombstone_of(frame)
        if not frame or not tombstone or frame.prior != graph.position:
            return False
        if tombstone.digest != graph.fingerprint.digest:
            raise _invalid(path, f"its graph {graph.graph_id!r} is not the one that was pruned")
        if graph.damage is None and (position := graph.unlogged_erasure()):
            problem = f"the content at position {position} is gone, and no erasure of it is logged"
            raise _invalid(path, problem)
        graph.finish(pruned_at)
        spans = graph.fingerprint.spans
        if [(s.position, s.count) for s in spans] != [
            (s.position, s.count) for s in tombstone.spans
        ]:
            raise corrupt(pruned_at, "the prune lists other positions than its graph had")
        if pruned_at not in self.proved:
            for found, logged, head in zip(spans, tombstone.spans, graph.heads, strict=True):
                if logged.previous_hash is not None:
                    _require_link(found.position, found.previous_hash, logged.previous_hash)
                if self._gaps.at(found.position - 1):
                    self._meet(found.position, found.previous_hash or b"")
                self._check_next(found.position + found.count, head, pruned_at)
        self.proved.add(pruned_at)
        self.noted_head_at = graph.noted_head_at or self.noted_head_at
        return True

    def _went_on(self, graph: _ArchivedGraph) -> bool:
        """Whether it is of this log, but was not pruned as it was archived. That proves nothing."""
        log, first = self._log, graph.fingerprint.spans[0].position
        if not (pruned_at := log.pruned_at(graph.graph_id)):
            return log.hash_before(graph.position + 1) == graph.heads[-1]
        frame = log.frame_at(pruned_at)
        tombstone = tombstone_of(frame)
        is_later = frame.prior > graph.position or pruned_at > self._end
        return tombstone is not None and is_later and tombstone.spans[0].position == first

    def _check_next(self, position: int, head: bytes, pruned_at: int) -> None:
        gap = self._gaps.at(position)
        if gap is None:
            return _require_link(position, self._log.frame_at(position).previous_hash, head)
        # A prune may leave the hash out only if the frame before was already pruned.
        if gap.previous_hash is not None or gap.pruned_at < pruned_at:
            _require_link(position, gap.previous_hash, head)
        return self._meet(position, head)

    def _meet(self, position: int, link: bytes) -> None:
        if position in self._open_links:
            _require_link(position, self._open_links.pop(position), link)
        else:
            self._open_links[position] = link


def _require_link(position: int, previous_hash: bytes | None, head: bytes) -> None:
    if previous_hash != head:
        raise corrupt(position, _NO_LINK)


def _invalid(path: object, problem: str) -> GraphError:
    return GraphError(
        "archive_invalid",
        f"{path} is not a sound archive of this log: {problem}. "
        "Give the file that `graphfold prune --archive` wrote for it.",
    )
