"""How much may run: the system's slots, and the shares of limits that attempts and steps use."""

from collections import Counter
from collections.abc import Callable, Mapping

from ...eventlog.lookups import add_counts
from ..protocol.limits import Share

Shares = tuple[Share, ...]
# Stands for the system's slots among the keys of shares.
SLOT = b""


class Slots:
    """`starts` has each share's last start and its interval. `keep_start` hears of new ones."""

    def __init__(
        self,
        total: int,
        starts: Mapping[bytes, tuple[float, float]],
        keep_start: Callable[[bytes, float], object],
    ) -> None:
        self.free = total
        self.running: dict[bytes, int] = {}
        # Those that may have got room since the last selection.
        self.freed: dict[bytes, None] = {}
        self.loans: Counter[object] = Counter()
        self._shares_lent: dict[object, Shares] = {}
        self._lent: dict[bytes, int] = {}
        # Shares with a rate, whose next start is selected but not yet launched.
        self._starting: set[bytes] = set()
        self._starts, self._keep_start, self._sweep_at = dict(starts), keep_start, 0

    def admits(self, share: Share, now: float, borrows: bool = False) -> bool:
        """What an agent has lent goes only to graphs that an agent waits for, so 1 is a lock."""
        key, concurrency, interval = share
        if interval and (key in self._starting or now < self.next_start(share)):
            return False
        running = self.running.get(key, 0) + (0 if borrows else self._lent.get(key, 0))
        return concurrency is None or running < concurrency

    def next_start(self, share: Share) -> float:
        last = self._starts.get(share.key)
        return 0.0 if last is None else last[0] + share.interval

    def take(self, shares: Shares, slots: int = 1) -> None:
        self.free -= slots
        for key, _, _ in shares:
            self.running[key] = self.running.get(key, 0) + 1

    def release(self, shares: Shares, slots: int = 1) -> None:
        self.free += slots
        self.freed[SLOT] = None
        for key, _, _ in shares:
            add_counts(self.running, [(key, -1)])
            self.freed[key] = None

    def lend(self, shares: Shares, loan: object) -> None:
        self.loans[loan] += 1
        if self.loans[loan] == 1:
            self._shares_lent[loan] = shares
            add_counts(self._lent, [(share.key, 1) for share in shares])
            self.release(shares)

    def take_back(self, loan: object) -> None:
        self.loans[loan] -= 1
        if not self.loans[loan]:
            del self.loans[loan]
            shares = self._shares_lent.pop(loan)
            add_counts(self._lent, [(share.key, -1) for share in shares])
            self.take(shares)

    def plan_start(self, shares: Shares) -> None:
        """Else starts that are slow to prepare or commit would pile up, and launch together."""
        self._starting.update([share.key for share in shares if share.interval])

    def unplan_start(self, shares: Shares) -> None:
        for key in [share.key for share in shares if share.interval]:
            self._starting.discard(key)
            self.freed[key] = self.freed[SLOT] = None

    def count_start(self, shares: Shares, now: float) -> None:
        for key, _, interval in shares:
            if interval:
                self._starts[key] = now, interval
                self._keep_start(key, interval)
        if len(self._starts) > self._sweep_at:
            self._starts = {key: row for key, row in self._starts.items() if sum(row) > now}
            self._sweep_at = 2 * len(self._starts) + 64
