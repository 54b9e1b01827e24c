"""What a run's trace must show. It knows nothing of the log or of the engine.

A *path* holds the facts that led an agent to a point: each outcome, each race's winner, each
timeout that ran out. Once something has been done on a path, its facts are *firm*, and no attempt
may see another value for any of them.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

# Facts with these prefixes: that the agent cancelled all within a node, and a `run.patched`.
CLOSED, PATCHED = "closed ", "patched "


class Record(NamedTuple):
    """One line of a trace. `Oracle` has a method for each kind."""

    attempt: int
    kind: str
    name: str = ""
    value: Any = None
    path: Any = None


def faults_in(trace):
    oracle = Oracle({record.attempt for record in trace if record.kind == "killed"})
    for record in trace:
        if fault := getattr(oracle, record.kind)(record):
            return [f"{fault}: {record}"]
    return []


@dataclass
class Attempt:
    """What the oracle keeps of one. All are sets of names, or values by name."""

    number: int = 0
    pending: set = field(default_factory=set)
    own: dict = field(default_factory=dict)
    began: set = field(default_factory=set)
    cancelled: set = field(default_factory=set)
    # Failures that the agent got; that a task caught for good; and that its own task went on from.
    failures: set = field(default_factory=set)
    failed_in_order: list = field(default_factory=list)
    swallowed: dict = field(default_factory=dict)
    followed: set = field(default_factory=set)
    # The failures that the agent raised, and those that had been swallowed by then.
    escaped: set = field(default_factory=set)
    outlived: dict = field(default_factory=dict)
    has_waited: bool = False


class Oracle:
    """A method that finds a fault returns it."""

    def __init__(self, killed):
        self._killed = killed
        self._now = Attempt()
        self._firm = {}
        self._finished, self._given_up, self._running = set(), set(), set()
        # Confirm steps that may have had their effect.
        self._unconfirmed = set()
        # Failures that the agent may have gone on from.
        self._in_doubt = set()
        self._may_wait, self._has_got_cancelled = set(), False
        # Messages by topic, and all that the agent has got.
        self._posted, self._handed = {}, set()

    def called(self, record):
        last, self._now = self._now, Attempt(record.attempt)
        if last.number in self._killed or last.has_waited:
            return None
        self._firm = last.outlived | self._firm
        if last.escaped and last.escaped <= last.followed:
            return "a failure that stands escaped, and the work was tried again"
        return None

    def killed(self, record):
        self._running.clear()

    def asked(self, record):
        """Its value names the agent, or the step around it, if the own task of that asked."""
        now = self._now
        now.pending.add(record.name)
        if record.value:
            self._in_doubt |= now.failures
            own = now.own.setdefault(record.value, set())
            now.followed |= now.failures.intersection(record.path, own)
            own.add(record.name)

    def began(self, record):
        """A step's function was called. Its value says whether that is a confirm step."""
        name = record.name
        if name in self._finished or name in self._firm:
            return "a finished step ran again"
        if name in self._given_up:
            return "a step that was given up ran again"
        if name in self._unconfirmed:
            return "a confirm step ran again, and nobody had confirmed that"
        if name in self._running:
            return "two tries overlap"
        self._running.add(name)
        self._now.began.add(name)
        if record.value:
            self._unconfirmed.add(name)
        # A kill may lose all trace of any other step.
        if record.value or record.attempt not in self._killed:
            self._make_firm(record.path, is_recorded=False)
        return None

    def named(self, record):
        """Its value has the step's name in the log, and whether it may wait."""
        if record.value[1]:
            self._may_wait.add(record.name)

    def inherited(self, record):
        """A fork begins with that outcome. A failure then stands."""
        self._firm[record.name] = record.value
        self._in_doubt.add(record.name)

    def receiving(self, record):
        pass

    def posted(self, record):
        self._posted.setdefault(record.name, []).append(record.value)

    def drained(self, record):
        """Its value has what was left on each topic after `again`, and its path is the last."""
        for topic, posted in self._posted.items():
            left = record.value[topic]
            taken = [each for each in posted if each not in left]
            if posted != taken + left or not self._handed.issuperset(taken):
                return f"of {posted}, a message was lost or came out of turn"
            if set(left).intersection(map(str, record.path.values())):
                return "a message was taken twice"
        return None

    def got_cancelled(self, record):
        self._now.pending.discard(record.name)
        self._has_got_cancelled = True
        return self.saw(record)

    def stopped(self, record):
        """Its value says whether the run had been called when it was cancelled."""
        if record.value and not self._has_got_cancelled:
            return "it ended as cancelled, and nothing raised that"
        return None

    def ended(self, record):
        """Its function returned a value, or else says how it ended."""
        self._running.discard(record.name)
        if record.value == "refused":
            self._unconfirmed.discard(record.name)
        elif record.value not in ("raised", "cancelled") and record.attempt not in self._killed:
            self._finished.add(record.name)

    def got(self, record):
        if record.name in self._given_up:
            return "what was given up returned a value"
        if "#" in str(record.value) and not record.value.startswith(f"{record.name}#"):
            return "a step returned the value of another"
        self._now.pending.discard(record.name)
        self._handed.add(record.value)
        fault = self.saw(record)
        self._make_firm({**record.path, record.name: record.value}, is_recorded=True)
        return fault

    def got_failure(self, record):
        self._now.pending.discard(record.name)
        self._now.failures.add(record.name)
        self._now.failed_in_order.append(record.name)
        fault = self.saw(record)
        self._make_firm(record.path, is_recorded=False)
        return fault

    def saw(self, record):
        if (first := self._firm.get(record.name, record.value)) != record.value:
            return f"it first saw {first!r}, and acted on that"
        return None

    def handled(self, record):
        """A retry must hand that one back in its order, and so those before it too."""
        got = self._now.failed_in_order
        self._in_doubt.update(
            [record.name, *got[: got.index(record.name) if record.name in got else 0]]
        )

    def crowded(self, record):
        """A job had to wait for a slot, so it may have begun only because a failure freed one."""
        self._in_doubt |= self._now.failures

    def cancelled(self, record):
        self._now.pending.discard(record.name)
        self._now.cancelled.add(record.name)

    def suspended(self, record):
        """Its value says whether it is a wait."""
        now = self._now
        now.has_waited = True
        if now.cancelled:  # What a failure had cancelled is given up for good once the run waits.
            self._in_doubt |= now.failures
        return (
            record.value
            and now.pending & (self._running - self._may_wait)
            and "it waits with a step in flight"
        )

    def swallowed(self, record):
        if record.name in self._now.began:
            self._now.swallowed[record.name] = record.value

    def raised(self, record):
        """The agent, or the step of that name, raised the failures that its value names."""
        inside = {name for name in self._now.failures if name.startswith(record.name)}
        self._in_doubt |= inside.difference(record.value)
        if not record.name:
            self._now.escaped, self._now.outlived = set(record.value), self._now.swallowed.copy()
        elif self._in_doubt.intersection(record.value):
            self._in_doubt.add(record.name.removesuffix("."))

    def shown(self, record):
        """A person saw that question."""
        if record.name in self._given_up:
            return "a question that was given up is still in the inbox"
        return None

    def looked_into(self, record):
        """A person was asked about an unknown outcome."""
        self._now.has_waited = True

    def confirmed(self, record):
        self._unconfirmed.discard(record.name)

    def completed(self, record):
        changed = [key for key, value in record.path.items() if self._firm.get(key, value) != value]
        return changed and f"its output has other values for {changed}"

    def failed_for_good(self, record):
        """Its value names the failures that escaped last, and those behind them."""
        if not self._in_doubt.intersection(record.value):
            return "a failure that escaped at once was not run again"
        return None

    def _make_firm(self, path, is_recorded):
        for key, value in path.items():
            # Old code never called `patched`, so only what it recorded shows where it had been.
            if is_recorded or not key.startswith(PATCHED):
                self._firm.setdefault(key, value)
            if key.startswith(CLOSED):
                within = f"{key.removeprefix(CLOSED)}."
                self._given_up |= {
                    name for name in self._now.cancelled if f"{name}.".startswith(within)
                }
