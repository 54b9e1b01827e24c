"""Embedding graphfold: systems, graphs, work and agents."""

from ..eventlog.events import Source
from ..projections.admission.requests import Finish, Retry, Stop, Work
from ..projections.admission.rows import (
    ClaimRow,
    ProvisionRow,
    RunEvent,
    RunEventRow,
    Transition,
    WakeRow,
)
from ..projections.drive.messages import Inspection
from ..projections.drive.status import DriveResult
from ..projections.work_state import WorkState
from .async_graph import AsyncGraph
from .control_store import ControlStore
from .executors.activation import Activation
from .executors.agents import Agent, Fatal, RetryAfter
from .executors.command import command
from .executors.protocol import Executor, OperatorRequest
from .executors.ray import RayExecutor
from .executors.run import Run
from .graph import Graph, UpdateResult
from .subscriptions import AsyncSubscription, Subscription
from .supervisor import AsyncTurn, Turn
from .system import AsyncSystem, System

__all__ = [
    "Activation",
    "Agent",
    "AsyncGraph",
    "AsyncSubscription",
    "AsyncSystem",
    "AsyncTurn",
    "ClaimRow",
    "ControlStore",
    "DriveResult",
    "Executor",
    "Fatal",
    "Finish",
    "Graph",
    "Inspection",
    "OperatorRequest",
    "ProvisionRow",
    "RayExecutor",
    "Retry",
    "RetryAfter",
    "Run",
    "RunEvent",
    "RunEventRow",
    "Source",
    "Stop",
    "Subscription",
    "System",
    "Transition",
    "Turn",
    "UpdateResult",
    "WakeRow",
    "Work",
    "WorkState",
    "command",
]
