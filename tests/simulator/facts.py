"""What a graph's events say, and no more. model.py works out what follows from it."""

from collections import Counter
from dataclasses import dataclass, field

import msgspec

from graphfold.eventlog import events as ev

# A run that was lost this often in a row waits for a person, whatever its replay policy.
MAX_LOSSES = 10


@dataclass(slots=True)
class Intent:
    claimed: ev.IntentClaimed
    position: int
    attempt: int = 0
    begun_position: int = 0
    begun_time: float = 0.0
    is_open: bool = False
    is_cancelled: bool = False
    is_resolved: bool = False
    needs_confirm: bool = False
    confirmed_attempt: int = 0
    losses: int = 0
    rearms: dict[int, ev.AttemptRearmed] = field(default_factory=dict)
    # The attempts that ended to wait, and those that ended with a question for a person.
    suspended: set[int] = field(default_factory=set)
    left_to_people: set[int] = field(default_factory=set)
    # The waits that it is suspended for.
    awaited: tuple[str, ...] = ()
    terminal: ev.RuntimeEvent | None = None

    def count(self, *causes):
        return sum(rearm.cause in causes for rearm in self.rearms.values())


@dataclass(slots=True)
class Named:
    """A step, a wait, a sleep or a call. Its outcome is None while it is open."""

    kind: str
    # Where it ended or, for a call and for what is open, where it began.
    position: int
    outcome: str | None = None
    # A digest or, for a call, its children's.
    value: object = None
    deadline: float | None = None
    children: tuple[str, ...] = ()
    ended_at: int = 0
    was_in_doubt: bool = False
    # What it came to when the doubt ended. It counts once the parent is reopened.
    new_end: tuple | None = None
    # A run may have read the other result, even if a later redo brought the first one back.
    has_changed: bool = False
    is_retried: bool = False
    # Of a step: those that were emitted while it ran.
    keys: tuple[str, ...] = ()


@dataclass(slots=True, eq=False)
class WorkFacts:
    work_id: str
    spec: ev.WorkAdded
    # Key → work id, of every item that `each` work has ever had.
    items: dict[str, str] | None = None
    # What its source gave when it was stopped or replaced.
    last_offers: dict[str, ev.RuntimeEvent] | None = None
    # What it gave when this, as a child, was last called for.
    called_offers: dict[str, ev.RuntimeEvent] = field(default_factory=dict)
    # Of an item.
    key: str | None = None
    is_stopped: bool = False
    # Complete `each` work outlasts its stop, until something under it changes.
    outlasts_stop: bool = False
    replaced_by: str | None = None
    intent: Intent | None = None
    # Key → the position and the event that first gave it.
    emits: dict[str, tuple[int, ev.RuntimeEvent]] = field(default_factory=dict)
    approval_is_asked: bool = False
    approved_inputs: list | None = None
    is_set_aside: bool = False
    # When it last changed in a way that is not meant to reach the work that has read it.
    changed_quietly_at: int = 0
    redone_at: int = 0
    named: dict[str, Named] = field(default_factory=dict)
    early_answers: dict[str, Named] = field(default_factory=dict)
    # A confirm step whose outcome nobody knows → the position of its begin.
    open_steps: dict[str, int] = field(default_factory=dict)
    usage: Counter = field(default_factory=Counter)

    @property
    def is_wanted(self):
        return not self.is_stopped and self.replaced_by is None

    @property
    def terminal(self):
        return self.intent and self.intent.terminal

    @property
    def calls(self):
        return [each for each in self.named.values() if each.kind == "call"]

    @property
    def ended(self):
        """The names, in the order in which they ended."""
        return [name for name, named in self.named.items() if named.outcome]

    def open(self, kind):
        return [name for name, n in self.named.items() if n.kind == kind and n.outcome is None]

    def apply(self, event, position, time):
        """The events of its runs and its decisions that concern no other work."""
        intent = self.intent
        match event:
            case ev.RuntimeEvent():
                if event.key is not None:
                    self.emits.setdefault(event.key, (position, event))
                if event.facet in ev.TERMINALS:
                    intent.terminal, intent.is_open, intent.awaited = event, False, ()
            case ev.IntentClaimed():
                self.intent = Intent(event, position)
            case ev.AttemptBegun():
                intent.attempt, intent.is_open, self.is_set_aside = event.attempt, True, False
                intent.begun_position, intent.begun_time = position, time
            case ev.AttemptRearmed():
                self._rearm(intent, event)
            case ev.AttemptSuspended():
                intent.is_open, intent.awaited = False, event.names
                intent.suspended.add(event.attempt)
            case ev.ClaimCancelled():
                intent.is_cancelled = True
            case ev.ProvisionDeferred() | ev.DispatchFailed():
                self.is_set_aside = True
            case ev.ApprovalRequested():
                self.approval_is_asked, self.approved_inputs = True, None
            case ev.ReplayConfirmed():
                self.open_steps.clear()
                intent.needs_confirm, intent.confirmed_attempt = False, intent.attempt
            case ev.Resolved():
                self.open_steps.clear()
                intent.is_resolved = True
            case ev.Retried():
                self.intent, self.changed_quietly_at = None, position
                self._forget_failures()
            case _:
                self._apply_to_named(event, position)
        intent = self.intent
        if intent and any(
            name not in self.named or self.named[name].outcome for name in intent.awaited
        ):
            intent.awaited = ()

    def _keep(self, kept):
        """After a redo, of it or of what it read. What has ended under these names stands."""
        self.early_answers, self.open_steps = {}, {}
        until = max(
            (max(self.named[name].position, self.named[name].ended_at) for name in kept), default=0
        )
        self.named = {
            name: n
            for name, n in self.named.items()
            if name in kept or (n.outcome is None and n.kind != "call" and n.position <= until)
        }
        keys = [key for named in self.named.values() for key in named.keys]
        self.emits = {key: emit for key, emit in self.emits.items() if key in keys}

    def redo(self, event, position):
        self.spec = msgspec.structs.replace(self.spec, retry=event.retry, timeout=event.timeout)
        self.is_stopped, self.outlasts_stop, self.last_offers = False, False, None
        self.redone_at = position
        self.intent = self.approved_inputs = None
        self._keep(self.ended[: self.ended.index(event.from_step)] if event.from_step else [])
        if not event.downstream:
            self.changed_quietly_at = position

    def keep_until(self, kept_until):
        """It keeps all up to the call that ended at that position."""
        ends = [self.named[name].ended_at for name in self.ended]
        count = len(ends) - ends[::-1].index(kept_until) if kept_until else 0
        self._keep(self.ended[:count])

    def end(self, name, named):
        self.named.pop(name, None)
        self.named[name] = named

    def _apply_to_named(self, event, position):
        match event:
            case ev.StepBegun():
                self.open_steps[event.name] = position
            case ev.StepEnded() | ev.StepResolved():
                outcome = "failed" if event.failed else "done"
                self.named[event.name] = Named("step", position, outcome, event.payload)
                self.open_steps.pop(event.name, None)
                if isinstance(event, ev.StepEnded):
                    self.named[event.name].keys = event.keys
                    self.intent.losses = 0
                elif not self.open_steps:
                    self.intent.needs_confirm = False
                    self.intent.confirmed_attempt = self.intent.attempt
            case ev.WaitOpened():
                opened = Named(event.kind, position, None, None, event.deadline, event.children)
                early = event.kind == "answer" and self.early_answers.pop(event.name, None)
                self.named[event.name] = early or opened
            case ev.Answered():
                answer = Named("answer", position, "done", event.payload)
                if event.name in self.named:
                    self.end(event.name, answer)
                else:
                    self.early_answers[event.name] = answer
            case ev.BecameDue() if event.name is not None:
                kind = self.named[event.name].kind
                outcome = "done" if kind == "sleep" else "timed_out"
                self.end(event.name, Named(kind, position, outcome))

    def _rearm(self, intent, event):
        intent.rearms[event.attempt], intent.is_open = event, False
        intent.losses += event.cause == "lost"
        is_risky = self.spec.replay == "confirm"
        if event.cause == "lost":
            is_risky = is_risky or intent.losses >= MAX_LOSSES
            intent.needs_confirm = is_risky and intent.confirmed_attempt != event.attempt
        else:
            intent.needs_confirm = is_risky and event.cause in ("interrupted", "timeout")
        intent.needs_confirm |= bool(self.open_steps)
        if intent.needs_confirm:
            intent.left_to_people.add(event.attempt)
        if event.cause in ("failed", "timeout"):
            self._forget_failures()

    def _forget_failures(self):
        for name, named in list(self.named.items()):
            if named.outcome == "failed" and named.kind == "call":
                named.is_retried = True
            elif named.outcome == "failed":
                del self.named[name]
