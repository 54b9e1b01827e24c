"""Who asked for a schedule update."""

import msgspec

from ...eventlog import events as ev
from ..content.timeline import named_fields
from ..state.apply import Progress


class Request(msgspec.Struct, frozen=True):
    """A schedule update. `origin` says in words where it came from, and `by` whom it names."""

    revision: int
    position: int
    time: float
    origin: str
    by: str | None
    reason: str
    source: dict[str, str]

    @property
    def asker(self) -> str:
        if self.by is None or self.origin.startswith(f"the {self.by} "):
            return self.origin
        return f"{self.by}, through {self.origin}"


def request_of(state: Progress, update: ev.ScheduleUpdated, position: int, time: float) -> Request:
    origin, source = _origin(state, update.source), named_fields(update.source)
    return Request(update.revision, position, time, origin, update.by, update.reason, source)


def _origin(state: Progress, source: ev.Source) -> str:
    if (wake := state.wakes.by_id.get(source.run_id)) is not None:
        return f"the supervisor (woken: {wake.claimed.reason})"
    if source.session_id != "host":
        return f"session {source.session_id}, run {source.run_id}, tool call {source.tool_call_id}"
    return f"the host (key {source.tool_call_id})" if source.run_id == "key" else "the host"
