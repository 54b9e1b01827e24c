"""Embedding graphfold: systems, graphs, work and agents."""

from ..eventlog.events import Source
from ..projections.content.work import Question, WorkState
from .async_graph import AsyncGraph
from .client import AsyncClient, Client, connect, connect_async
from .control_store import ControlStore
from .coordinator.messages import Inspection
from .coordinator.status import DriveResult
from .executors.activation import Activation
from .executors.agents import Agent
from .executors.command import command
from .executors.errors import Fatal, RetryAfter, Skip, StepFailed, Suspended
from .executors.protocol import Executor, OperatorRequest
from .executors.ray.executor import RayExecutor
from .executors.run import Run, current_run
from .graph import Graph, UpdateResult
from .store.requests import Finish, Permission, Retry, Stop, Work
from .store.rows import ClaimRow, ProvisionRow, RunEvent, RunEventRow, Transition, WakeRow
from .subscriptions import AsyncSubscription, Subscription
from .supervisor import AsyncTurn, Turn
from .system import AsyncSystem, System

__all__ = [
    "Activation",
    "Agent",
    "AsyncClient",
    "AsyncGraph",
    "AsyncSubscription",
    "AsyncSystem",
    "AsyncTurn",
    "ClaimRow",
    "Client",
    "ControlStore",
    "DriveResult",
    "Executor",
    "Fatal",
    "Finish",
    "Graph",
    "Inspection",
    "OperatorRequest",
    "Permission",
    "ProvisionRow",
    "Question",
    "RayExecutor",
    "Retry",
    "RetryAfter",
    "Run",
    "RunEvent",
    "RunEventRow",
    "Skip",
    "Source",
    "StepFailed",
    "Stop",
    "Subscription",
    "Suspended",
    "System",
    "Transition",
    "Turn",
    "UpdateResult",
    "WakeRow",
    "Work",
    "WorkState",
    "command",
    "connect",
    "connect_async",
    "current_run",
]
