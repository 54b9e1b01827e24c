"""What a client does by itself while no host runs: the store's core, without its actor."""

import time

from ...eventlog.errors import GraphError
from ...eventlog.frames import Frame
from ...eventlog.storage import index
from ...eventlog.storage.pruning import Prune
from ...eventlog.storage.reader import EventLog
from ...projections.state.explain import summarize
from ...projections.state.graph import GraphState
from ..coordinator import messages as m
from ..store.client import writer_of
from ..store.core import StoreCore, Write
from . import protocol as p
from .link import OpenCall
from .reading import LocalStates


class _Answers:
    """A store's audience of callers alone."""

    def __init__(self) -> None:
        self.by_call: dict[OpenCall, object] = {}

    def answer(self, reply: OpenCall, value: object) -> None:
        self.by_call[reply] = value

    def tell_coordinator(self, message: m.Message) -> None: ...

    def announce(self, change: m.Loaded | m.Unloaded) -> None: ...

    def publish(self, frames: list[Frame]) -> None: ...

    def report_failure(self, error: GraphError) -> None: ...


def commit(log: EventLog, states: LocalStates, calls: list[OpenCall]) -> dict[OpenCall, object]:
    """What a leader would answer to the writes among `calls`. `log` is open for writing."""
    answers, writer = _Answers(), writer_of(log)
    core = StoreCore(log, writer, answers)
    graph_ids: list[str] = []
    for call in calls:
        if isinstance(write := call.request, p.Write):
            graph_ids += write.graph_ids
            core.waiting.append(Write(write.graph_ids, write.command, call, False, write.receipt))
    with states.current(graph_ids) as core.cache:
        core.commit(time.time())
    for call in calls:
        if isinstance(call.request, Prune):
            try:
                answers.answer(
                    call, p.encode_value(writer.prune(call.request, time.time()).outcome)
                )
            except GraphError as error:
                answers.answer(call, error)
    return answers.by_call


def needs_a_host(state: GraphState) -> bool:
    """Whether a host that joined the graph's drive would run something, or wait for a time."""
    summary = summarize(state)
    due = index.due_of(summary)
    is_due = due is not None and due <= time.time()
    return is_due or bool(summary & (index.NEEDS_DRIVE | index.WAITING["not_due"]))
