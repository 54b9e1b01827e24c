"""Who asked for a schedule update."""

import msgspec

from ...eventlog import events as ev
from ..content.timeline import named_fields
from ..state.graph import GraphState
from ..state.links import calling_run


class RequestingRun(msgspec.Struct, frozen=True):
    """The run that made an update. `call` is the name that it gave, if it used `run.call`."""

    graph_id: str
    work_id: str
    run_id: str
    call: str | None = None


class Request(msgspec.Struct, frozen=True):
    """A schedule update. `origin` says in words where it came from, and `by` whom it names."""

    revision: int
    position: int
    time: float
    origin: str
    by: str | None
    reason: str
    source: dict[str, str]
    caller: RequestingRun | None

    @property
    def asker(self) -> str:
        if self.by is None or self.origin.startswith(f"the {self.by} "):
            return self.origin
        return f"{self.by}, through {self.origin}"


def request_of(
    state: GraphState,
    update: ev.ScheduleUpdated,
    position: int,
    time: float,
    added: ev.WorkAdded | None = None,
) -> Request:
    """`added` is work that the update has just added, if any."""
    caller = _caller(state, update.source, added)
    origin, source = _origin(state, update.source, caller), named_fields(update.source)
    by, reason = update.by, update.reason
    return Request(update.revision, position, time, origin, by, reason, source, caller)


def _caller(
    state: GraphState, source: ev.Source, added: ev.WorkAdded | None
) -> RequestingRun | None:
    if added is not None and added.parent is not None:
        claim = state.claimed(added.parent)[1]
        return RequestingRun(state.graph_id, added.parent, claim.event.run_id, added.call)
    run = calling_run(source)
    return run and RequestingRun(run.graph_id, run.work_id, run.run_id)


def _origin(state: GraphState, source: ev.Source, caller: RequestingRun | None) -> str:
    if caller is not None:
        graph = "" if caller.graph_id == state.graph_id else f" of graph {caller.graph_id}"
        call = "" if caller.call is None else f", call {caller.call}"
        return f"work {caller.work_id}{graph} (run {caller.run_id}{call})"
    if (wake := state.wakes.by_id.get(source.run_id)) is not None:
        return f"the supervisor (woken: {wake.claimed.reason})"
    if source.session_id != "host":
        return f"session {source.session_id}, run {source.run_id}, tool call {source.tool_call_id}"
    return f"the host (key {source.tool_call_id})" if source.run_id == "key" else "the host"
