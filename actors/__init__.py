"""Embedding graphfold: systems, graphs, work and agents."""

from ..eventlog.events import Source
from ..projections.admission.requests import Finish, Retry, Stop, Work
from ..projections.admission.rows import RunEvent
from ..projections.drive.status import DriveResult
from ..projections.work_state import WorkState
from .async_graph import AsyncGraph
from .control_store import ControlStore
from .executors.activation import Activation
from .executors.agents import Agent, Fatal, RetryAfter
from .executors.command import command
from .executors.protocol import Executor, OperatorRequest
from .executors.run import Run
from .graph import Graph
from .supervisor import AsyncTurn, Turn
from .system import AsyncSystem, System

__all__ = [
    "Activation",
    "Agent",
    "AsyncGraph",
    "AsyncSystem",
    "AsyncTurn",
    "ControlStore",
    "DriveResult",
    "Executor",
    "Fatal",
    "Finish",
    "Graph",
    "OperatorRequest",
    "Retry",
    "RetryAfter",
    "Run",
    "RunEvent",
    "Source",
    "Stop",
    "System",
    "Turn",
    "Work",
    "WorkState",
    "command",
]
