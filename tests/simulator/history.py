"""The promises of a run's one history: tries, failures that stand, the guard, and its reports.

They are judged by the model, and by what each agent really asked for, caught and raised.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from graphfold.actors import Fatal, RetryAfter
from graphfold.eventlog import events as ev
from graphfold.eventlog.payloads import digest
from graphfold.projections.state import streams

from .steps import current
from .violations import require

# Questions ask for a string.
WRONG_ANSWER = b"7"
_ROUNDING = 1e-6


@dataclass
class _Attempt:
    run: object
    # What the work had recorded last when it began.
    must_reach: str | None
    caught: list = field(default_factory=list)
    # Whether the failure that it let escape was one that stands.
    raised_standing: bool = False
    # Step → the error of its latest try, or None, and the time at which that ended.
    tries: dict = field(default_factory=dict)


@dataclass
class _Work:
    was_edited: bool = False
    # Its reports outside steps, by kind: all that it has logged, and those since the last redo.
    reported: Counter = field(default_factory=Counter)
    since_redo: set = field(default_factory=set)


class HistoryChecks:
    def __init__(self, world, graphs):
        self._world = world
        self._graphs = graphs
        # Both by run id and attempt.
        self._attempts = {}
        self._must_reach = {}
        self._work = defaultdict(_Work)

    def on_edit(self, graph_id, work_id):
        self._work[graph_id, work_id].was_edited = True

    def on_run(self, run):
        key = run.run_id, run.attempt
        self._attempts[key] = _Attempt(run, self._must_reach[key])

    def on_step_called(self, run, part):
        _, work = current(self._graphs, run)
        if work is None:
            return
        _check_retraced(self._attempts[run.run_id, run.attempt], "calls", part.name)
        begun, world = work.begun.get(part.name), self._world
        if begun and begun.next_try is not None and not world.clock_has_stepped:
            require(world.clock() >= begun.next_try - _ROUNDING, "step_delay", run, part.name)

    def on_try_ended(self, run, part, error):
        self._attempts[run.run_id, run.attempt].tries[part.name] = error, self._world.clock()

    def on_failure(self, run, part):
        attempt, (_, work) = self._attempts[run.run_id, run.attempt], current(self._graphs, run)
        if part.catches:
            attempt.caught.append(part.name)
        elif work is not None and part.kind == "step":
            attempt.raised_standing = part.name in work.named and work.named[part.name].stands

    def on_answer_taken(self, run, part):
        _, work = current(self._graphs, run)
        if work is not None:
            require(not _is_for_another_question(work, part), "answer_fits_its_question", run)

    def check(self, graph, event):
        """Before the model takes the event."""
        work = graph.work.get(getattr(event, "work_id", None))
        if work is None:
            return
        facts, run_id = self._work[graph.graph_id, work.work_id], None
        if work.intent is not None:
            run_id = work.intent.claimed.run_id
        attempt = self._attempts.get((run_id, getattr(event, "attempt", None)))
        match event:
            case ev.AttemptBegun():
                self._must_reach[run_id, event.attempt] = work.last_recorded
            case ev.StepBegun() | ev.StepEnded() | ev.WaitOpened():
                _check_retraced(attempt, "logs", event)
                _check_caught_failures_stand(graph, work, attempt, event)
                if isinstance(event, ev.StepEnded):
                    self._check_try(work, attempt, event)
            case ev.FailureStands():
                failure = work.retriable.get(event.name)
                has_sequel = failure and any(
                    each.order > failure.order
                    for each in (*work.named.values(), *work.begun.values())
                )
                require(
                    event.name in attempt.caught or has_sequel, "escaped_failure_runs_again", event
                )
            case ev.AnswerSetAside():
                is_wrong = work.named[event.name].value == digest(WRONG_ANSWER)
                require(is_wrong, "fitting_answer_is_kept", event)
            case ev.PathChanged():
                self._world.note(f"path changed: {event.change}")
                _check_change(work, facts, attempt, event)
            case ev.ReplayConfirmed() | ev.Redone() if work.intent and work.intent.path_has_changed:
                self._world.note(f"changed path: {ev.tag_of(event)}")
            case ev.AttemptRearmed(cause="failed") if attempt.raised_standing:
                require(
                    work.open_steps or work.unknown_failures, "standing_failure_is_final", event
                )
            case ev.Spent() if len(event.amounts) == 1:  # A step's bill has a name of its own.
                _note_report(facts, "spend", event)
            case ev.RuntimeEvent(facet="noted" | "emitted", key=None):
                _note_report(facts, event.facet, event)
            case ev.RuntimeEvent(facet="completed" | "skipped") if not work.intent.is_resolved:
                # An executor that completes a stopped run is believed if the host dies just then.
                if not attempt.run.is_cancelled:
                    _check_retraced(attempt, "returns")
                if not facts.was_edited:
                    _check_all_is_reported(work, facts, attempt.run)
            case ev.Retracted():
                for position in event.positions:
                    require(not work.partials[position].is_retracted, "retracted_once", event)
        if isinstance(event, ev.Redone | ev.Reopened):
            for name in (work.work_id, *(work.items or {}).values()):
                self._work[graph.graph_id, name].since_redo.clear()

    def _check_try(self, work, attempt, event):
        part, (error, ended_at) = attempt.run.asked[event.name], attempt.tries[event.name]
        tries = 1 + (work.begun[event.name].tries if event.name in work.begun else 0)
        require((event.failed, event.tries) == (error is not None, tries), "tries_are_real", event)
        if work.is_wanted and not work.intent.is_cancelled:
            require(set(event.keys) <= work.emits.keys(), "no_report_is_lost", event)
        is_plain = error is not None and not isinstance(error, Fatal | RetryAfter)
        is_unknown = part.confirm and is_plain
        require(event.outcome_unknown == is_unknown, "confirm_step_runs_once", event)
        if is_unknown:
            self._world.note("unknown outcome of a step")
        is_final = error is None or is_unknown or isinstance(error, Fatal)
        has_next = not is_final and tries < (part.retry.attempts if part.retry else 1)
        require((event.next_try is not None) == has_next, "step_retry_budget", event)
        if has_next and not self._world.clock_has_stepped:
            self._world.note("another try")
            delay = part.retry.delay * part.retry.factor ** (tries - 1)
            since = event.next_try - (delay if is_plain else error.seconds)
            is_right = ended_at - _ROUNDING <= since <= self._world.clock() + _ROUNDING
            require(is_right, "step_delay", event)


def check_stream(work, fold):
    """Between commits."""
    for position, partial in work.partials.items():
        if partial.step is not None:
            is_right = partial.is_retracted == (partial.state == "void")
            require(is_right, "only_finished_tries_stream", work.work_id, position, partial)
    standing = [position for position, each in work.partials.items() if not each.is_retracted]
    counted = [each.position for each in streams.counted(fold, work.work_id)]
    require(counted == standing, "subscribers_hear_of_retractions", work.work_id, counted, standing)


def _check_retraced(attempt, *deed):
    is_retraced = attempt.must_reach is None or attempt.must_reach in attempt.run.asked
    require(is_retraced, "guard_comes_first", attempt.run, *deed, "before", attempt.must_reach)


def _check_caught_failures_stand(graph, work, attempt, event):
    asked = list(attempt.run.asked)
    for name in asked[: asked.index(event.name)]:
        if name in attempt.caught:
            failure = work.named.get(name)
            is_redone = failure and failure.kind == "call" and graph.doubts.holds(work.work_id)
            require(is_redone or (failure and failure.stands), "caught_failure_stands", name, event)


def _check_change(work, facts, attempt, event):
    require(facts.was_edited, "no_guard_on_unchanged_code", event)
    if event.change == "other_question":
        is_right = _is_for_another_question(work, attempt.run.asked[event.recorded])
    else:
        # A step that is held back has been asked for, and not yet reached.
        is_right = attempt.must_reach not in (None, *attempt.run.asked)
    require(is_right, "removed_and_reordered_steps_pass", event)


def _is_for_another_question(work, part):
    """Whether a person answered another question than the agent now asks, to no effect so far."""
    answer = work.named[part.name]
    question = answer.opened
    if question.ask == digest(part.ask) or answer.position < question.position:
        return False
    known = (*work.named.values(), *work.retriable.values())
    # A wait is the run's deed where it opened, and not where it ended.
    deeds = [(each.opened or each).order for each in known]
    deeds += [each.order for each in work.begun.values()]
    return answer.order > max([work.accepted_until, *deeds])


def _note_report(facts, kind, event):
    require(kind not in facts.since_redo, "reported_once", event)
    facts.since_redo.add(kind)
    facts.reported[kind] += 1


def _check_all_is_reported(work, facts, run):
    for part in run.script:
        if part.name == "partial":
            count = sum(
                each.step is None and not each.is_retracted for each in work.partials.values()
            )
            require(count == 1, "reported_once", run, "streams a value", count, "times")
        elif part.kind in ("report", "spend"):
            require(facts.reported[part.name], "no_report_is_lost", run, part.name)
