"""Pure functions over a log or over plain data. Nothing here starts a thread or writes."""

from ..eventlog.events import Finished
from .content.failures import Failure
from .content.handoff import (
    HANDOFF_PROTOCOL,
    Handoff,
    HandoffSource,
    hydrate_input_handoffs,
    render_scheduled_work_prompt,
)
from .content.timeline import GraphEvent
from .policies import (
    AllSettledPolicy,
    MapPolicy,
    PolicyReadiness,
    SettledInput,
    build_readiness_snapshot,
)
from .readiness import Readiness
from .records import OperatorEvent, Record, RecordProjection, read_committed_projection
from .replay import GraphView, replay
from .results import read_output, read_record
from .routes import Operator, Route, Trace, build_trace_snapshot
from .schedule import Schedule, ScheduledWork, ScheduleUpdate, StoppedWork, project_schedule
from .state.deferrals import Deferred, WorkProgress
from .summary import GraphSummary, WorkPage
from .topology import Edge, validate_trace_topology
from .verify.log import Verified, verify

__all__ = [
    "HANDOFF_PROTOCOL",
    "AllSettledPolicy",
    "Deferred",
    "Edge",
    "Failure",
    "Finished",
    "GraphEvent",
    "GraphSummary",
    "GraphView",
    "Handoff",
    "HandoffSource",
    "MapPolicy",
    "Operator",
    "OperatorEvent",
    "PolicyReadiness",
    "Readiness",
    "Record",
    "RecordProjection",
    "Route",
    "Schedule",
    "ScheduleUpdate",
    "ScheduledWork",
    "SettledInput",
    "StoppedWork",
    "Trace",
    "Verified",
    "WorkPage",
    "WorkProgress",
    "build_readiness_snapshot",
    "build_trace_snapshot",
    "hydrate_input_handoffs",
    "project_schedule",
    "read_committed_projection",
    "read_output",
    "read_record",
    "render_scheduled_work_prompt",
    "replay",
    "validate_trace_topology",
    "verify",
]
