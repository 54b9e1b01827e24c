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
    # In a row, with no step finished between them.
    failures: int = 0
    path_has_changed: bool = False
    rearms: dict[int, ev.AttemptRearmed] = field(default_factory=dict)
    # The attempts that ended to wait or on a changed path, and those left for a person to judge.
    suspended: set[int] = field(default_factory=set)
    left_to_people: set[int] = field(default_factory=set)
    # The waits that it is suspended for.
    awaited: tuple[str, ...] = ()
    terminal: ev.RuntimeEvent | None = None


@dataclass(slots=True)
class Named:
    """A step, a wait, a sleep or a call. Its outcome is None while it is open.

    The delay before a step's next try is a sleep under that step's name.
    """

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
    # Its place in the history: that of its end or, while it is open, of its begin.
    order: int = 0
    # Of a failure.
    stands: bool = False
    is_unknown: bool = False
    # Of a wait that has ended: how it was while open.
    opened: "Named | None" = None
    ask: bytes | None = None


@dataclass(slots=True)
class Begun:
    """A step with no outcome, that has begun with `confirm` or is to have another try."""

    order: int
    tries: int = 0
    next_try: float | None = None


@dataclass(slots=True)
class Partial:
    step: str | None
    # Of one within a step: whether its try is "current", has "finished", or is "void".
    state: str = "current"
    is_retracted: bool = False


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
    begun: dict[str, Begun] = field(default_factory=dict)
    # Failed steps that a retry may run again.
    retriable: dict[str, Named] = field(default_factory=dict)
    last_order: int = 0
    accepted_until: int = 0
    # By position.
    partials: dict[int, Partial] = field(default_factory=dict)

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

    @property
    def unknown_failures(self):
        return [name for name, n in self.named.items() if n.is_unknown and not n.stands]

    @property
    def last_recorded(self):
        """The name that an attempt must reach, unless a person has accepted another path."""
        rows = [(each.order, name) for name, each in (*self.named.items(), *self.begun.items())]
        order, name = max(rows, default=(0, None))
        return name if order > self.accepted_until else None

    def open(self, kind):
        return [name for name, n in self.named.items() if n.kind == kind and n.outcome is None]

    def apply(self, event, position, time):
        """The events of its runs and its decisions that concern no other work."""
        intent = self.intent
        match event:
            case ev.RuntimeEvent():
                if event.facet == "partial":
                    self.partials[position] = Partial(event.key)
                elif event.key is not None:
                    self.emits.setdefault(event.key, (position, event))
                if event.facet in ev.TERMINALS:
                    intent.terminal, intent.is_open, intent.awaited = event, False, ()
            case ev.IntentClaimed():
                self.intent = Intent(event, position)
            case ev.AttemptBegun():
                intent.attempt, intent.is_open, self.is_set_aside = event.attempt, True, False
                intent.begun_position, intent.begun_time = position, time
                intent.path_has_changed = False
            case ev.AttemptRearmed():
                self._rearm(intent, event)
            case ev.AttemptSuspended():
                intent.is_open, intent.awaited = False, event.names
                intent.suspended.add(event.attempt)
            case ev.PathChanged():
                intent.is_open, intent.path_has_changed = False, True
                intent.suspended.add(event.attempt)
            case ev.Retracted():
                for each in event.positions:
                    self.partials[each].is_retracted = True
            case ev.ClaimCancelled():
                intent.is_cancelled = True
            case ev.ProvisionDeferred() | ev.DispatchFailed():
                self.is_set_aside = True
            case ev.ApprovalRequested():
                self.approval_is_asked, self.approved_inputs = True, None
            case ev.ReplayConfirmed():
                self.open_steps.clear()
                intent.needs_confirm, intent.confirmed_attempt = False, intent.attempt
                if intent.path_has_changed:
                    intent.path_has_changed, self.accepted_until = False, self.last_order
            case ev.Resolved():
                self.open_steps.clear()
                intent.is_resolved = True
            case ev.Retried():
                self.intent, self.changed_quietly_at = None, position
                self._forget_failures()
            case _:
                self._apply_to_named(event, position, time)
        if isinstance(event, ev.AttemptRearmed | ev.AttemptSuspended | ev.PathChanged | ev.Retried):
            self._end_tries("void")
        intent = self.intent
        if intent and any(
            name not in self.named or self.named[name].outcome for name in intent.awaited
        ):
            intent.awaited = ()

    def _keep(self, kept):
        """After a redo, of it or of what it read. What has ended under these names stands."""
        for name in self.begun:
            self.named.pop(name, None)
        self.early_answers, self.open_steps, self.begun, self.retriable = {}, {}, {}, {}
        for partial in self.partials.values():
            if partial.state == "current" or partial.step not in kept:
                partial.state = "void"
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
        ended = [*self.ended, event.from_step]  # One that is unfinished comes last.
        self._keep(ended[: ended.index(event.from_step)] if event.from_step else [])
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
        named.order = self.next_order()

    def next_order(self):
        self.last_order += 1
        return self.last_order

    def _apply_to_named(self, event, position, time):
        match event:
            case ev.StepBegun() if event.confirm:
                self.open_steps[event.name] = position
                self._begin(event.name).order = self.next_order()
            case ev.StepBegun():
                self._begin(event.name)
            case ev.StepEnded():
                self._end_try(event, position, time)
            case ev.StepResolved():
                self._end_step(event, position)
                if not self.open_steps:
                    self.intent.needs_confirm = False
                    self.intent.confirmed_attempt = self.intent.attempt
            case ev.FailureStands():
                if event.name in self.retriable:  # It is back in its place.
                    rows = [*self.named.items(), (event.name, self.retriable.pop(event.name))]
                    self.named = dict(sorted(rows, key=lambda row: row[1].order))
                self.named[event.name].stands = True
                self.open_steps.pop(event.name, None)
            case ev.WaitOpened():
                opened = Named(event.kind, position, None, None, event.deadline, event.children)
                self.end(event.name, opened)
                opened.ask = event.payload
                if event.kind == "answer" and event.name in self.early_answers:
                    self._answer(event.name, self.early_answers.pop(event.name))
            case ev.Answered():
                answer = Named("answer", position, "done", event.payload)
                if event.name in self.named:
                    self._answer(event.name, answer)
                else:
                    self.early_answers[event.name] = answer
            case ev.AnswerSetAside():
                self.named[event.name] = self.named[event.name].opened
            case ev.BecameDue() if event.name in self.begun:
                del self.named[event.name]
            case ev.BecameDue() if event.name is not None:
                wait = self.named[event.name]
                outcome = "done" if wait.kind == "sleep" else "timed_out"
                self.end(event.name, Named(wait.kind, position, outcome, opened=wait))

    def _answer(self, name, answer):
        answer.opened = self.named[name]
        self.end(name, answer)

    def _begin(self, name):
        self.retriable.pop(name, None)
        return self.begun.setdefault(name, Begun(0))

    def _end_try(self, event, position, time):
        name = event.name
        self._end_tries("void" if event.failed else "finished", name)
        self.intent.losses = 0
        if not event.failed:
            self.intent.failures = 0
        if event.next_try is None:
            step = self._end_step(event, position)
            step.keys, step.is_unknown = event.keys, event.outcome_unknown
            return
        self.open_steps.pop(name, None)
        begun = self._begin(name)
        begun.order, begun.tries, begun.next_try = (
            self.next_order(),
            begun.tries + 1,
            event.next_try,
        )
        if event.next_try > time:
            self.named[name] = Named("sleep", position, deadline=event.next_try)

    def _end_step(self, event, position):
        for table in (self.open_steps, self.begun, self.retriable):
            table.pop(event.name, None)
        step = Named("step", position, "failed" if event.failed else "done", event.payload)
        self.end(event.name, step)
        return step

    def _end_tries(self, state, step=None):
        for partial in self.partials.values():
            if partial.state == "current" and step in (None, partial.step):
                partial.state = state

    def _rearm(self, intent, event):
        intent.rearms[event.attempt], intent.is_open = event, False
        intent.losses += event.cause == "lost"
        is_risky = self.spec.replay == "confirm"
        if event.cause in ("failed", "timeout", "outcome_unknown"):
            intent.failures += 1
            self.open_steps |= dict.fromkeys(self.unknown_failures)
            self._forget_failures()
        if event.cause == "lost":
            is_risky = is_risky or intent.losses >= MAX_LOSSES
            intent.needs_confirm = is_risky and intent.confirmed_attempt != event.attempt
        else:
            intent.needs_confirm = is_risky and event.cause not in ("failed", "undispatched")
        intent.needs_confirm |= bool(self.open_steps)
        if intent.needs_confirm:
            intent.left_to_people.add(event.attempt)

    def _forget_failures(self):
        for name, named in list(self.named.items()):
            if named.outcome != "failed" or named.stands:
                continue
            if named.kind == "call":
                named.is_retried = True
            else:
                self.retriable[name] = self.named.pop(name)
