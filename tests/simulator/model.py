"""A second, naive reading of a graph's events. It imports none of the rules that it is to check.

It keeps only what the events say, and works out the rest from scratch whenever it is asked. Two
things it is told, as `Doubts`. redos.py judges those by where they lead.
"""

import copy
import functools
from collections import Counter

from graphfold.eventlog import events as ev

from .facts import WorkFacts

# How work in each state looks to its dependents. In any other, it has not ended.
_OUTCOMES = {
    "completed": "good",
    "failed": "bad",
    "withdrawn": "bad",
    "skipped": "skip",
    "blocked": "doomed",
    "doomed": "doomed",
}


def _until_the_next_event(method):
    @functools.wraps(method)
    def remembered(graph, argument):
        key = method, argument
        if key not in graph.remembered:
            graph.remembered[key] = method(graph, argument)
        return graph.remembered[key]

    return remembered


class GraphModel:
    def __init__(self, graph_id, doubts):
        self.graph_id = graph_id
        self.doubts = doubts
        self.position = self.last_fact = self.last_pause = self.revision = 0
        self.time = float("-inf")
        self.work = {}
        self.records = {}
        self.provisioned = set()
        self.paused = self.closed = self.limited = False
        self.usage = Counter()
        self.budget = {}
        # The position since which it has been over budget.
        self.over_budget_since = None
        self.covered = -1
        self.turns = 0
        # Revision → the ids of the work that it stopped.
        self.stopped_by = {}
        self.is_exhausted = False
        self.open_wakes = set()
        # Attempt id → outcome, or None while it is open.
        self.wake_attempts = {}
        self.ended_before_update = ()
        self.remembered = {}
        self._staged = []
        self._prior = 0

    def latest(self, name):
        work = self.work[name]
        while work.replaced_by is not None:
            work = self.work[work.replaced_by]
        return work

    def feeds_each(self, work):
        """Whether items would be made of its emits."""
        names = (work.work_id, work.spec.work_id)
        return any(
            other.items is not None and self.latest(other.spec.each).work_id in names
            for other in self.work.values()
        )

    @_until_the_next_event
    def offers(self, group):
        """Key → the record behind it, for each key that the group's source gives now."""
        if group.last_offers is not None:
            return group.last_offers
        if self.is_dropped(group):
            return group.called_offers
        source = self.latest(group.spec.each)
        if source.items is None:
            return {key: event for key, (_, event) in source.emits.items()}
        if not group.spec.flatten:
            return self.results(source)
        return {
            f"{key}/{inner}": event
            for key, item in self.items(source).items()
            for inner, (_, event) in self.latest(item).emits.items()
        }

    @_until_the_next_event
    def items(self, group):
        """Key → work id. Format 1's `each` work keeps every item that it ever had."""
        if not group.spec.has_format_2_fields:
            return group.items
        return {key: group.items[key] for key in self.offers(group) if key in group.items}

    def results(self, group):
        items = self.items(group).items()
        return {k: self.latest(item).terminal for k, item in items if self.outcome(item) == "good"}

    def is_dropped(self, work):
        if work.spec.parent is not None and self.doubts.is_dropped(work.work_id):
            return True
        return work.key is not None and work.key not in self.items(self.work[work.spec.work_id])

    @_until_the_next_event
    def outcome(self, name):
        """How work looks to its dependents, or None while it has not ended."""
        work = self.latest(name)
        state = self.standing(work)
        return self._outcome_of_group(work) if state == "each" else _OUTCOMES.get(state)

    def _outcome_of_group(self, group):
        spec = group.spec
        source = self.outcome(spec.each)
        items = [self.outcome(item) for item in self.items(group).values()]
        if source == "doomed" and _takes_in_doom(spec):
            source = "bad"
        if None in (source, *items) or (
            spec.has_format_2_fields and len(items) < len(self.offers(group))
        ):
            return None
        if "doomed" in (source, *items):
            return "doomed"
        if "bad" in items or (source == "bad" and spec.join == "all_completed"):
            return "bad"
        return "skip" if source == "skip" and not items else "good"

    def inputs(self, work):
        """The terminal behind each name in `after`. `each` work stands for its items."""
        names = []
        for source in map(self.latest, work.spec.after):
            names += [source.work_id] if source.items is None else self.items(source).values()
        ended = [self.latest(name) for name in names if self.outcome(name) in ("good", "bad")]
        return [source.terminal for source in ended if source.terminal]

    def item_value(self, work):
        """The digest of what an item is made of now."""
        if work.key is None or not work.spec.has_format_2_fields:
            return None
        offer = self.offers(self.work[work.spec.work_id]).get(work.key)
        return offer and offer.payload

    def value(self, name):
        """The digest of its output or, for `each` work, those of its items by key."""
        work = self.latest(name)
        if work.items is None:
            return work.terminal.payload
        return [(key, terminal.payload) for key, terminal in self.results(work).items()]

    def end_of_call(self, call):
        """Its outcome and value, as its children stand now."""
        outcomes = {child: self.outcome(child) for child in call.children}
        if None in outcomes.values():
            return None, None
        if {"bad", "doomed"} & set(outcomes.values()):
            return "failed", None
        completed = [child for child, outcome in outcomes.items() if outcome == "good"]
        return "done", {child.rpartition("/")[2]: self.value(child) for child in completed}

    def state(self, work):
        state = self.standing(work)
        is_held = state in ("blocked", "doomed", "waiting")
        is_new = work.intent is None and state in ("needs_approval", "runnable")
        return "closed" if self.closed and (is_held or is_new) else state

    @_until_the_next_event
    def standing(self, work):
        """Its state, had the graph not been finished."""
        intent, terminal = work.intent, work.terminal
        is_stale = self.is_dropped(work) or (intent and self.doubts.holds(work.work_id))
        if not work.is_wanted:
            if intent and not terminal and (intent.attempt or not intent.is_cancelled):
                return "stopping"
            if terminal and not (is_stale or work.replaced_by):
                return terminal.facet if terminal.facet in ("completed", "skipped") else "withdrawn"
            return "each" if work.outlasts_stop and not is_stale else "withdrawn"
        if work.items is not None and not self.is_dropped(work):
            return "each"
        if intent and intent.is_open:
            return "running"
        if intent and intent.needs_confirm and not terminal:
            return "needs_confirm"
        if terminal and terminal.facet == "cancelled":
            return "withdrawn"
        if self.is_dropped(work):
            return "dropped"
        if intent is None:
            return self._held_by_inputs(work) or self._unclaimed_state(work)
        if is_stale:
            return self._held_by_inputs(work) or "waiting"
        if terminal:
            return terminal.facet
        if intent.path_has_changed:
            return "path_changed"
        kinds = {work.named[name].kind for name in intent.awaited}
        states = (("answer", "asking"), ("call", "calling"), ("sleep", "sleeping"))
        return next((state for kind, state in states if kind in kinds), "runnable")

    def is_gated(self, work):
        """Whether it is a follow-up whose operator is yet to come."""
        owner = self.work.get(work.spec.operator)
        if owner is None or owner.work_id in self.provisioned:
            return False
        return owner.is_wanted and self.standing(owner) != "skipped"

    def _held_by_inputs(self, work):
        spec = work.spec
        outcomes = [self.outcome(name) for name in spec.after]
        if "bad" in outcomes and spec.join == "all_completed":
            return "blocked"
        if "doomed" in outcomes and not _takes_in_doom(spec):
            return "doomed"
        is_held = None in outcomes or self.is_gated(work) or self.doubts.holds(work.work_id)
        return "waiting" if is_held else None

    def _unclaimed_state(self, work):
        spec = work.spec
        has_other_inputs = spec.input_ids or work.key is not None
        if {self.outcome(name) for name in spec.after} == {"skip"} and not has_other_inputs:
            return "skipped"
        if spec.approval and work.approved_inputs != self._to_approve(work):
            return "needs_approval"
        return "runnable"

    def _to_approve(self, work):
        return [self.item_value(work), *self.inputs(work)]

    def apply(self, event, position, kept_until):
        """`kept_until` is for a reopening: the position up to which the work's steps stand."""
        self._prior, self.position = self.position, position
        if isinstance(event, ev.WakeEvent):
            self._apply_to_wakes(event)
            return
        self.last_fact = position
        work = self.work.get(getattr(event, "work_id", None))
        if work is None or isinstance(event, ev.WorkStopped):
            self._apply_to_graph(event)
        else:
            self._apply_to_work(event, work, kept_until)
        if not self._staged:
            self._note_what_has_ended()

    def before_update(self):
        """What the update that comes next stops or replaces is kept as it stands now."""
        self.ended_before_update = ()
        if any(isinstance(part, ev.WorkStopped) or part.replaces for part in self._staged):
            ended = [name for name in self.work if self.outcome(name) in ("good", "skip")]
            self.ended_before_update = ended
        for part in self._staged:
            is_stop = isinstance(part, ev.WorkStopped)
            work = self.work.get(part.work_id if is_stop else part.replaces)
            if work is not None and work.items is not None:
                work.outlasts_stop = self.outcome(work.work_id) == "good"
                work.last_offers = self.offers(work)

    def _note_what_has_ended(self):
        """These stay as they are once they have happened, whatever comes later."""
        self.remembered.clear()
        is_changed = False
        for work in self.work.values():
            if work.outlasts_stop and (work.replaced_by or self.outcome(work.work_id) != "good"):
                # Sources first: a stopped one goes bad at once, and does not reopen what it feeds.
                source = self.latest(work.spec.each)
                if work.replaced_by or not source.outlasts_stop or self._is_good(source):
                    work.outlasts_stop, is_changed = False, True
            if work.named:
                is_changed |= self._follow_calls(work)
            if is_changed:
                self._note_what_has_ended()
                return
        for work in self.work.values():
            if work.items is not None and work.spec.parent is not None:
                work.called_offers = self.offers(work)

    def _follow_calls(self, work):
        """Returns whether one has come to an end, or to another."""
        for name, call in work.named.items():
            if call.kind != "call":
                continue
            if call.is_retried:
                call.is_retried = False
                is_redone = self.doubts.decides_call(work.work_id, name)
                if not is_redone and self.end_of_call(call)[0] != "failed":
                    call.outcome, call.order = None, call.opened.order
            if call.outcome is None:
                call.outcome, call.value = self.end_of_call(call)
                if call.outcome is not None:
                    call.ended_at = max(call.position, self._prior)
                    call.opened = call.opened or copy.copy(call)
                    work.end(name, call)
                    if work.intent and name in work.intent.awaited:
                        work.intent.awaited = ()
                    return True
            elif self.doubts.holds_call(work.work_id, name):
                call.was_in_doubt = True
            elif call.was_in_doubt or call.new_end:
                now = self.end_of_call(call) if call.was_in_doubt else call.new_end
                is_changed = now[0] is not None and now != (call.outcome, call.value)
                call.has_changed |= is_changed
                call.stands &= not is_changed
                call.was_in_doubt = False
                is_stale = self.doubts.holds(work.work_id) or self.doubts.is_dropped(work.work_id)
                is_pending = work.intent and is_stale
                call.new_end = now if is_pending else None
                if work.intent is None and is_changed:
                    call.outcome, call.value = now
                    work.keep_until(call.ended_at)
                    return True
        return False

    def _is_good(self, work):
        return self.outcome(work.work_id) == "good"

    def _apply_to_graph(self, event):
        match event:
            case ev.WorkAdded() | ev.WorkStopped():
                self._staged.append(event)
            case ev.ScheduleUpdated():
                self._apply_update(event)
            case ev.ItemAdded():
                group = self.work[event.group_id]
                group.items[event.key] = event.work_id
                self.work[event.work_id] = WorkFacts(event.work_id, group.spec, key=event.key)
            case ev.LimitReached():
                self.limited = True
            case ev.GraphPaused():
                self.paused, self.last_pause = True, self.position
            case ev.GraphWoken():
                self.paused, self.is_exhausted, self.turns = False, False, 0
            case ev.BudgetSet():
                self.budget = {limit.name: limit.value for limit in event.limits}
                self._judge_budget()

    def _apply_update(self, event):
        staged, self._staged = self._staged, []
        added = [part for part in staged if isinstance(part, ev.WorkAdded)]
        stopped = [part.work_id for part in staged if isinstance(part, ev.WorkStopped)]
        for spec in added:
            self.work[spec.work_id] = WorkFacts(spec.work_id, spec, {} if spec.each else None)
        for spec in added:
            if spec.replaces is not None:
                self.work[spec.replaces].replaced_by = spec.work_id
                self.work[spec.replaces].changed_quietly_at = self.position
        for work in map(self.work.get, stopped):
            work.is_stopped, work.changed_quietly_at = True, self.position
        for work in self.work.values():
            if work.items is not None and not work.is_wanted and work.last_offers is None:
                work.last_offers = {}
            if work.outlasts_stop and self._has_new_source(work, added):
                work.outlasts_stop = False
        self.stopped_by[event.revision] = stopped
        self.revision, self.closed = event.revision, event.finish is not None

    def _has_new_source(self, group, added):
        """New work reopens the `each` work above it, even if it ends at once."""
        if group.replaced_by is not None:
            return True
        source = self.latest(group.spec.each)
        if source.key is None and source.spec in added:
            return True
        is_live = source.items is not None and not source.is_stopped
        return is_live and self._has_new_source(source, added)

    def _apply_to_work(self, event, work, kept_until):
        match event:
            case ev.RuntimeEvent() if event.record_id is not None:
                self.records[event.record_id] = event
            case ev.OperatorProvisioned():
                self.provisioned.add(work.work_id)
            case ev.IntentClaimed():
                self.limited = False
            case ev.Approved():
                work.approval_is_asked, work.approved_inputs = False, self._to_approve(work)
            case ev.StepEnded():
                self._spend(work, event.spent)
            case ev.Spent():
                self._spend(work, event.amounts)
            case ev.Redone():
                for each in (work, *map(self.work.get, (work.items or {}).values())):
                    if each.replaced_by is None:
                        each.redo(event, self.position)
            case ev.Reopened():
                work.intent = work.approved_inputs = None
                work.keep_until(kept_until)
        work.apply(event, self.position, self.time)

    def _spend(self, work, amounts):
        amounts = {amount.name: amount.value for amount in amounts}
        self.usage.update(amounts)
        while work is not None:
            work.usage.update(amounts)
            work = self.work.get(work.spec.parent if work.key is None else work.spec.work_id)
        self._judge_budget()

    def _judge_budget(self):
        is_over = any(self.usage[name] >= limit for name, limit in self.budget.items())
        self.over_budget_since = (self.over_budget_since or self.position) if is_over else None

    def _apply_to_wakes(self, event):
        match event:
            case ev.WakeClaimed():
                self.open_wakes.add(event.wake_id)
            case ev.WakeAttemptBegun():
                self.wake_attempts[event.attempt_id] = None
            case ev.WakeAttemptCompleted():
                self.wake_attempts[event.attempt_id] = event.outcome
                if event.outcome == "delivered":
                    self.open_wakes.remove(event.wake_id)
                    self.covered, self.turns = event.covers, self.turns + 1
            case ev.WakeExhausted():
                self.open_wakes.remove(event.wake_id)
                self.is_exhausted = True
            case ev.WakeSuperseded():
                self.open_wakes.remove(event.wake_id)


def _takes_in_doom(spec):
    return spec.join == "all_settled" and spec.has_format_2_fields
