"""The control store's rules in their plainest form. It imports nothing of graphfold.

Everything is worked out again from the lists on each question. The rules put no order on a
request's faults, so a refusal lists them all, and the store may name any one.
"""

from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

TERMINALS = ("completed", "failed", "cancelled", "skipped")
FINAL = ("delivered", "superseded", "exhausted")


class Refusal(Exception):
    def __init__(self, reasons):
        self.reasons = reasons


def refuse(**faults):
    if reasons := {reason for reason, applies in faults.items() if applies}:
        raise Refusal(reasons)


@dataclass(frozen=True)
class Item:
    name: str
    after: tuple = ()
    replaces: str | None = None
    operator: str | None = None
    join: str = "all_completed"


@dataclass
class Claim:
    turn_id: str
    run_id: str
    prompt: str
    inputs: list
    state: str = "claimed"
    attempt: int = 0
    is_open: bool = False
    terminal: str | None = None
    events: dict = field(default_factory=dict)


@dataclass
class Wake:
    root: str
    status: str = "pending"
    attempts: dict = field(default_factory=dict)


class GraphModel:
    def __init__(self, held):
        self.held = held  # Shared by all graphs.
        self.revision = 0
        self.closed = False
        self.updates = {}
        self.work = {}
        self.stopped = set()
        self.sessions = {}
        self.edges = set()
        self.claims = {}
        self.wakes = {}

    def update(self, key, added, stops, results):
        """`stops` holds (name, cascade), and `results` is None without a finish."""
        names = [item.name for item in added]
        content = added, stops, results
        malformed = {
            "empty_update": not added and not stops and results is None,
            "finish_with_work": added and results is not None,
            "duplicate_work_id": len(set(names)) < len(names),
        }
        if key in self.updates:
            revision, stored = self.updates[key]
            refuse(**malformed, schedule_update_conflict=stored != content)
            return revision, False
        work = {**{item.name: item for item in added}, **self.work}
        named = [name for name, _ in stops]
        for item in added:
            named += filter(None, (*item.after, item.replaces, item.operator))
        replaced = [item.replaces for item in (*self.work.values(), *added) if item.replaces]
        malformed["duplicate_work_id"] |= any(name in self.work for name in names)
        refuse(
            **malformed,
            schedule_closed=self.closed,
            unknown_work=any(name not in work for name in named),
            already_replaced=len(set(replaced)) < len(replaced),
            cycle=has_cycle(work) or any(item.operator == item.name for item in added),
            result_not_committed=any(
                name not in self.work
                or not (self.terminal(last := latest(self.work, name)) or self.is_skipped(last))
                for name in results or ()
            ),
        )
        self.work = {**self.work, **work}
        for name, cascade in stops:
            self.stopped |= {name} | (self.dependents(name) if cascade else set())
        self.revision += 1
        self.updates[key] = self.revision, content
        if results is not None:
            self.closed = True
            self.supersede({wake.root for wake in self.wakes.values()})
        return self.revision, True

    def dependents(self, name):
        """Whoever names replaced work depends on its replacement. Replaced work needs nothing."""
        found = set()
        for item in self.work.values():
            inputs = [step for source in item.after for step in lineage(self.work, source)]
            if name in inputs and latest(self.work, item.name) == item.name:
                found |= {item.name} | self.dependents(item.name)
        return found

    def status(self, name):
        if name in self.stopped:
            return "stopped"
        return "requested" if latest(self.work, name) == name else "superseded"

    def terminal(self, name):
        return self.claims[name].terminal if name in self.claims else None

    def has_ended(self, name):
        if claim := self.claims.get(name):
            return bool(claim.terminal) or (claim.state == "cancelled" and not claim.attempt)
        return name in self.stopped or self.is_skipped(name)

    def is_skipped(self, name):
        if name in self.claims or self.status(name) != "requested":
            return self.terminal(name) == "skipped"
        return bool(self.sources(name)) and all(map(self.is_skipped, self.sources(name)))

    def has_failed(self, name):
        return self.has_ended(name) and not (
            self.terminal(name) == "completed" or self.is_skipped(name)
        )

    def is_doomed(self, name):
        """It has not ended, but lies behind a failure or a stop."""
        return (
            name not in self.claims
            and self.status(name) == "requested"
            and self.work[name].join == "all_completed"
            and any(self.has_failed(s) or self.is_doomed(s) for s in self.sources(name))
        )

    def first_cause(self, name):
        if not self.is_doomed(name):
            return name
        causes = [s for s in self.sources(name) if self.has_failed(s) or self.is_doomed(s)]
        return self.first_cause(causes[0])

    def sources(self, name):
        return [latest(self.work, source) for source in self.work[name].after]

    def deferred(self, name):
        if name in self.claims or self.status(name) != "requested" or self.is_skipped(name):
            return None
        if self.closed:
            return "graph_closed"
        settles = self.work[name].join == "all_settled"
        if not settles and any(map(self.has_failed, self.sources(name))):
            return "upstream_failed"
        settled = [self.has_ended(s) or (settles and self.is_doomed(s)) for s in self.sources(name)]
        return None if all(settled) else "input_not_committed"

    def is_claimable(self, name):
        return (
            name not in self.claims
            and self.status(name) == "requested"
            and not (self.deferred(name) or self.is_skipped(name))
        )

    def inputs(self, name):
        causes = map(self.first_cause, self.sources(name))
        return [source for source in causes if self.terminal(source) not in (None, "skipped")]

    def owner(self, name):
        return self.work[name].operator or name

    def provision(self, name, revision, session):
        stale = revision != self.revision
        if name not in self.work:
            refuse(schedule_revision_conflict=stale, work_not_found=True)
        if self.owner(name) in self.sessions:
            differs = self.sessions[self.owner(name)] != session
            refuse(schedule_revision_conflict=stale, provision_conflict=differs)
            return session, False
        refuse(
            schedule_revision_conflict=stale,
            schedule_closed=self.closed,
            work_not_runnable=not self.is_claimable(name),
        )
        self.sessions[name] = session
        self.edges |= {(self.owner(source), name) for source in self.inputs(name)}
        return session, True

    def claim(self, name, revision, turn_id, run_id, prompt):
        stale = revision != self.revision
        if name not in self.work:
            refuse(schedule_revision_conflict=stale, work_not_found=True)
        if claim := self.claims.get(name):
            refuse(schedule_revision_conflict=stale, intent_claim_conflict=claim.prompt != prompt)
            return claim.turn_id, claim.run_id, False
        session = self.sessions.get(self.owner(name))
        holds = {(session, "turn", turn_id), (session, "run", run_id)}
        refuse(
            schedule_revision_conflict=stale,
            schedule_closed=self.closed,
            work_not_runnable=not self.is_claimable(name),
            operator_not_provisioned=session is None,
            intent_claim_conflict=holds & self.held,
        )
        self.held |= holds
        self.claims[name] = Claim(turn_id, run_id, prompt, self.inputs(name))
        return turn_id, run_id, True

    def transition(self, step, name, revision):
        claim = self.claims.get(name)
        refuse(schedule_revision_conflict=revision != self.revision, intent_not_found=not claim)
        previous = claim.state
        if step == "begin" and previous == "claimed":
            refuse(
                work_not_runnable=self.status(name) != "requested",
                operator_busy=any(self.owner(n) == self.owner(name) for n in self.running()),
            )
            claim.state, claim.attempt = "executing", claim.attempt + 1
        elif step == "cancel" and not claim.terminal:
            claim.state = "cancelled"
        elif step == "rearm" and previous == "executing" and not claim.terminal:
            claim.state = "claimed"
            # Its partial events are retracted, so their ids are free again.
            claim.events = {
                (key, claim.attempt) if kind == "partial" else key: kind
                for key, kind in claim.events.items()
            }
        if claim.state != previous and claim.state != "cancelled":
            claim.is_open = claim.state == "executing"
        return claim.state, previous, claim.state != previous, claim.attempt

    def running(self):
        """A cancelled attempt holds its operator until its terminal."""
        return [name for name, c in self.claims.items() if c.is_open and not c.terminal]

    def report(self, name, attempt, events):
        claim = self.claims.get(name)
        refuse(intent_not_found=not claim)
        known, terminal, created = dict(claim.events), claim.terminal, []
        for event_id, kind in events:
            created.append(event_id not in known)
            if created[-1]:
                refuse(
                    run_ended=terminal or (claim.state == "cancelled" and kind != "cancelled"),
                    stale_attempt=attempt != claim.attempt or claim.state == "claimed",
                )
                known[event_id] = kind
                terminal = kind if kind in TERMINALS else None
        claim.events, claim.terminal = known, terminal
        return created

    def events(self):
        return [(name, *event) for name, c in self.claims.items() for event in c.events.items()]

    def claim_wake(self, wake_id, root):
        created = wake_id not in self.wakes
        wake = self.wakes.setdefault(wake_id, Wake(root))
        refuse(wake_conflict=wake.root != root)
        return wake.status, created

    def begin_wake(self, wake_id, attempt_id, max_attempts):
        wake = self._wake(wake_id)
        acquires = (
            wake.status in ("pending", "retryable_failed")
            and attempt_id not in wake.attempts
            and len(wake.attempts) < (max_attempts or float("inf"))
        )
        if acquires:
            wake.status = wake.attempts[attempt_id] = "running"
        return wake.status, acquires

    def complete_wake(self, wake_id, attempt_id, outcome):
        wake = self._wake(wake_id)
        if wake.attempts.get(attempt_id) == outcome:
            return wake.status, False
        refuse(wake_conflict=wake.attempts.get(attempt_id) not in ("running", "waiting_permission"))
        wake.status = wake.attempts[attempt_id] = outcome
        return wake.status, True

    def exhaust_wake(self, wake_id):
        wake = self._wake(wake_id)
        refuse(wake_conflict=wake.status not in ("retryable_failed", "exhausted"))
        changed, wake.status = wake.status != "exhausted", "exhausted"
        return wake.status, changed

    def supersede(self, roots):
        wakes = [w for w in self.wakes.values() if w.root in roots and w.status not in FINAL]
        for wake in wakes:
            wake.status = "superseded"
            for attempt_id, status in wake.attempts.items():
                if status in ("running", "waiting_permission"):
                    wake.attempts[attempt_id] = "superseded"
        return len(wakes)

    def _wake(self, wake_id):
        refuse(wake_not_found=wake_id not in self.wakes)
        return self.wakes[wake_id]


def lineage(work, name):
    """The work and its replacements, oldest first."""
    replacement = next((item.name for item in work.values() if item.replaces == name), None)
    return [name, *(lineage(work, replacement) if replacement else ())]


def latest(work, name):
    return lineage(work, name)[-1]


def has_cycle(work):
    needs = {item.name: item.after for item in work.values()}
    needs |= {item.replaces: [item.name] for item in work.values() if item.replaces}
    try:
        TopologicalSorter(needs).prepare()
    except CycleError:
        return True
    return False
