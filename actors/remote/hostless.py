"""What a client does by itself while no host runs: the store's core, without its actor."""

import time
from pathlib import Path

from ...eventlog.errors import GraphError
from ...eventlog.frames import Frame
from ...eventlog.replica.attaching import noted_replica
from ...eventlog.storage import index
from ...eventlog.storage.opening import log_directory, require_log
from ...eventlog.storage.pruning import Prune
from ...eventlog.storage.reader import EventLog
from ...eventlog.transfer.compacting import Compacted, compact, is_under_way
from ...eventlog.transfer.copying import OnProgress, no_progress
from ...projections.state.deferrals import summarize
from ...projections.state.graph import GraphState
from ..protocol import messages as m
from ..protocol import wire as p
from ..store.client import writer_of
from ..store.compactor import ask_the_host, compact_if_owed
from ..store.core import StoreCore, Write
from ..store.opening import explained, opening_lock
from .link import PendingCall
from .reading import LocalStates

# For a host to take a request, unless it is busy with an earlier compaction.
HOST_PATIENCE_SECONDS = 10.0


class _Answers:
    """A store's listeners of callers alone."""

    def __init__(self) -> None:
        self.by_call: dict[PendingCall, object] = {}

    def answer(self, reply: PendingCall, value: object) -> None:
        self.by_call[reply] = value

    def tell_coordinator(self, message: m.Message) -> None: ...

    def announce(self, change: m.Loaded | m.Unloaded) -> None: ...

    def publish(self, frames: list[Frame]) -> None: ...

    def report_failure(self, error: GraphError) -> None: ...


def commit(
    log: EventLog, states: LocalStates, calls: list[PendingCall]
) -> dict[PendingCall, object]:
    """What a leader would answer to the writes among `calls`. `log` is open for writing."""
    answers, writer = _Answers(), writer_of(log, noted_replica(log))
    core = StoreCore(log, writer, answers, log.copied_at)
    for call in calls:
        if isinstance(write := call.request, p.Submit):
            core.waiting.append(
                Write(write.graph_ids, write.command, call, False, write.receipt, write.by_run)
            )
    with states.current() as core.cache:
        core.commit(time.time())
    for call in calls:
        if isinstance(call.request, Prune):
            try:
                answers.answer(
                    call, p.encode_value(writer.prune(call.request, time.time()).outcome)
                )
            except GraphError as error:
                answers.answer(call, error)
    if not all(isinstance(call.request, Prune) and not call.request.is_last for call in calls):
        compact_if_owed(writer)
    return answers.by_call


def compact_log(path: object, on_progress: OnProgress = no_progress) -> Compacted:
    """As the log's writer, for which a host that starts meanwhile waits, or through its host."""
    directory = log_directory(path)
    require_log(directory)
    deadline = time.monotonic() + HOST_PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with explained(directory):
            if done := _compact_alone(directory, on_progress) or ask_the_host(directory):
                return done
        if is_under_way(directory, HOST_PATIENCE_SECONDS):
            deadline = time.monotonic() + HOST_PATIENCE_SECONDS
    raise GraphError(
        "log_locked",
        f"the writer of the log at {directory} does not answer: it is frozen, or of an earlier "
        "release. Stop it, and then compact.",
    )


def _compact_alone(directory: Path, on_progress: OnProgress) -> Compacted | None:
    with opening_lock(directory):
        try:
            log = EventLog.open(directory)
        except GraphError as error:
            if error.reason == "log_locked":
                return None
            raise
        with log:
            return compact(writer_of(log, noted_replica(log)), on_progress)


def needs_a_host(state: GraphState) -> bool:
    """Whether a host that joined the graph's drive would run something, or wait for a time."""
    summary = summarize(state)
    due = index.due_of(summary)
    is_due = due is not None and due <= time.time()
    return is_due or bool(summary & (index.NEEDS_DRIVE | index.WAITING["not_due"]))
