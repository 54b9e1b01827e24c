"""Agents: functions, and their limits."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import msgspec

from ...eventlog.limits import check_count, check_id, check_number, invalid

AgentFunction = Callable[[Any], object]


class Agent(msgspec.Struct, frozen=True):
    """A function with limits. `per_minute` spaces its starts evenly, retries included."""

    function: AgentFunction
    max_concurrency: int | None = None
    per_minute: float | None = None


def check_agents(agents: object) -> dict[str, Agent]:
    if not isinstance(agents, Mapping):
        raise invalid("agents", agents, "a dict of names and functions")
    checked: dict[str, Agent] = {}
    for name, entry in cast("Mapping[object, Any]", agents).items():
        agent = checked[check_id(name, "the agent name")] = (
            entry if isinstance(entry, Agent) else Agent(entry)
        )
        if not callable(agent.function):
            raise invalid(f"agent {name!r}", agent.function, "a function that takes a run")
        if agent.max_concurrency is not None:
            check_count(agent.max_concurrency, f"max_concurrency of agent {name!r}")
        if agent.per_minute is not None:
            check_number(agent.per_minute, f"per_minute of agent {name!r}", positive=True)
    return checked
