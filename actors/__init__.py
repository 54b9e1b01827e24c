"""Embedding graphfold: systems, graphs, work and agents."""

from ..eventlog.events import Source
from ..projections.content.work import Question, WorkState
from ..projections.search import Found, FoundPage, Stats
from .async_graph import AsyncGraph
from .client import AsyncClient, Client, connect, connect_async
from .control.store import ControlStore
from .coordinator.status import DriveResult
from .executors.command import command
from .executors.executor import Executor, OperatorRequest
from .executors.ray.executor import RayExecutor
from .graph import Graph, UpdateResult
from .handle import AsyncHandle, Handle
from .protocol.limits import Limit
from .protocol.messages import Inspection
from .protocol.rows import ClaimRow, ProvisionRow, RunEvent, RunEventRow, Transition, WakeRow
from .protocol.work import Finish, Permission, Retry, Stop, Work
from .run.activation import Activation
from .run.agents import Agent, TypedAgent, agent
from .run.errors import Cancelled, Fatal, RetryAfter, Skip, StepFailed, Suspended
from .run.run import Run, current_run
from .run.step_decorator import step
from .runtime.fake_clock import FakeClock
from .subscriptions import AsyncSubscription, Subscription
from .supervisor import AsyncTurn, Turn
from .system import AsyncSystem, System

__all__ = [
    "Activation",
    "Agent",
    "AsyncClient",
    "AsyncGraph",
    "AsyncHandle",
    "AsyncSubscription",
    "AsyncSystem",
    "AsyncTurn",
    "Cancelled",
    "ClaimRow",
    "Client",
    "ControlStore",
    "DriveResult",
    "Executor",
    "FakeClock",
    "Fatal",
    "Finish",
    "Found",
    "FoundPage",
    "Graph",
    "Handle",
    "Inspection",
    "Limit",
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
    "Stats",
    "StepFailed",
    "Stop",
    "Subscription",
    "Suspended",
    "System",
    "Transition",
    "Turn",
    "TypedAgent",
    "UpdateResult",
    "WakeRow",
    "Work",
    "WorkState",
    "agent",
    "command",
    "connect",
    "connect_async",
    "current_run",
    "step",
]
