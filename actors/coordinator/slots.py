"""How much may run: the system's limit, and each agent's limits on concurrency and rate."""

from collections import Counter
from collections.abc import Mapping

import msgspec


class AgentLimits(msgspec.Struct, frozen=True):
    """Starts are `interval` seconds apart. The first may come at `first_start`."""

    max_concurrency: int | None = None
    interval: float = 0.0
    first_start: float = 0.0


class Slots:
    def __init__(self, total: int, limits: Mapping[str, AgentLimits]) -> None:
        self.free = total
        self.limits = limits
        self._running: Counter[str] = Counter()
        self._loans: Counter[object] = Counter()
        self._lent: Counter[str] = Counter()
        # Agents with a rate, whose next start is selected but not yet launched.
        self._starting: set[str] = set()
        self.next_start = {agent: limit.first_start for agent, limit in limits.items()}

    def admits(self, agent: str, now: float, borrows: bool = False) -> bool:
        """An agent's lent slots go only to graphs that an agent waits for, so 1 works as a lock."""
        limit = self.limits.get(agent)
        if limit is None:
            return True
        running = self._running[agent] + (0 if borrows else self._lent[agent])
        return (
            now >= self.next_start[agent]
            and agent not in self._starting
            and (limit.max_concurrency is None or running < limit.max_concurrency)
        )

    def take(self, agent: str) -> None:
        self.free -= 1
        if agent in self.limits:
            self._running[agent] += 1

    def release(self, agent: str) -> None:
        self.free += 1
        if agent in self.limits:
            self._running[agent] -= 1

    def lend(self, agent: str, loan: object) -> None:
        self._loans[loan] += 1
        if self._loans[loan] == 1:
            self._lent[agent] += 1
            self.release(agent)

    def take_back(self, agent: str, loan: object) -> None:
        self._loans[loan] -= 1
        if not self._loans[loan]:
            del self._loans[loan]
            self._lent[agent] -= 1
            self.take(agent)

    def plan_start(self, agent: str) -> None:
        """Else starts that are slow to prepare or commit would pile up, and launch together."""
        limit = self.limits.get(agent)
        if limit is not None and limit.interval:
            self._starting.add(agent)

    def unplan_start(self, agent: str) -> None:
        self._starting.discard(agent)

    def count_start(self, agent: str, now: float) -> None:
        limit = self.limits.get(agent)
        if limit is not None and limit.interval:
            self.next_start[agent] = now + limit.interval
