"""Safety: every committed event and every real run, judged by the model and by what truly ran."""

from collections import Counter
from dataclasses import dataclass, field

from graphfold.eventlog import events as ev
from graphfold.projections.content.values import prompt_of
from graphfold.projections.state.apply import apply_event
from graphfold.projections.state.graph import GraphState

from . import redos
from .history import HistoryChecks
from .model import GraphModel
from .steps import StepChecks
from .violations import require

_ROUNDING = 1e-6


@dataclass
class _Life:
    """What limits are counted over. They start afresh with the process."""

    # (run id, attempt) → agent, for all that this host dispatched and that may be running.
    dispatched: dict = field(default_factory=dict)
    last_start: dict = field(default_factory=dict)
    new_claims: Counter = field(default_factory=Counter)
    lent_slots: Counter = field(default_factory=Counter)
    in_turn: set = field(default_factory=set)


class Oracle:
    def __init__(self, world):
        # The real fold, one event at a time. The model takes only its doubts from there.
        self.folds = {graph_id: GraphState(graph_id) for graph_id in world.scenario.graph_ids}
        self.graphs = {
            graph_id: GraphModel(graph_id, redos.Doubts(fold))
            for graph_id, fold in self.folds.items()
        }
        self.steps = StepChecks(world, self.graphs)
        self.history = HistoryChecks(world, self.graphs)
        self._world = world
        self._life = _Life()
        self._intent_ids = set()
        # Of the event that is being judged.
        self._position = 0
        # Work whose reopening is judged, and is yet to come in this frame.
        self._reopening = set()
        # These two by run id.
        self._intents = {}
        self._runs = {}
        # Session → the attempt that was last launched or inspected in it.
        self._last_in_session = {}
        # (run id, attempt) → when it was first told to stop.
        self._told_to_stop = {}
        # Attempt id → the updates of a turn that returned.
        self._returned_turns = {}

    def on_restart(self):
        self._life = _Life()

    def on_drive_ended(self, graph_id):
        del self._life.new_claims[graph_id]

    def on_write_failed(self, graph_ids):
        world = self._world
        require(len(graph_ids) == 1, "a_failed_write_holds_up_one_graph", graph_ids)
        if not world.scenario.chances["commit_fails"]:
            is_at_fault = graph_ids == {world.scenario.graph_ids[-1]}
            require(is_at_fault, "a_failed_write_holds_up_one_graph", graph_ids)

    def on_slot_lent(self, agent):
        self._life.lent_slots[agent] += 1

    def on_stop_sent(self, session_id, decided_at):
        """Other checks excuse a run that was told to stop, so the stop itself needs a cause."""
        world = self._world
        graph, work, spec, intent, attempt = self._last_in_session[session_id]
        timeout = spec.timeout or float("inf")
        run = self._runs.get(intent.claimed.run_id, {}).get(attempt)
        is_adopted = run is None or run.is_adopted
        has_cause = (
            not work.is_wanted
            or intent.is_cancelled
            or intent.is_resolved
            or world.host.is_closing
            or graph.last_pause > intent.begun_position
            or (run and run.age(world.now) >= timeout - _ROUNDING)
            # The time of the agent's call is not in the log, so a later host counts from the begin.
            or (is_adopted and world.clock() >= intent.begun_time + timeout - _ROUNDING)
            or (is_adopted and spec.timeout and world.clock_has_stepped)
        )
        require(has_cause, "no_stop_without_cause", graph.graph_id, work.work_id)
        self._told_to_stop.setdefault((intent.claimed.run_id, attempt), decided_at)

    def on_taken_up(self, task):
        """The coordinator launches the attempt, or asks after it."""
        graph = self.graphs[task.graph_id]
        work, intent = graph.work[task.node.work_id], self._intents[task.claim.event.run_id]
        self._last_in_session[intent.claimed.session_id] = (
            graph,
            work,
            task.spec,
            intent,
            task.attempt,
        )

    def on_commit(self, frames):
        world = self._world
        for frame in frames:
            graph = self.graphs[frame.graph_id]
            require(frame.prior == graph.position, "log_order", "a wrong prior at", frame.position)
            require(frame.time >= graph.time, "time_goes_forward", "at", frame.position)
            graph.time = frame.time
            for position, event in enumerate(frame.events, frame.position):
                self._position = position
                world.note_event(graph.graph_id, position, event)
                self._take(graph, event, position)
        for graph in self.graphs.values():
            if graph.paused or graph.closed:
                require(not graph.open_wakes, "no_wake_after_pause_or_finish", graph.graph_id)

    def _take(self, graph, event, position):
        fold, kept_until = self.folds[graph.graph_id], 0
        if (check := _EVENT_CHECKS.get(type(event))) is not None:
            check(self, graph, event)
        self.steps.check(graph, event)
        self.history.check(graph, event)
        if isinstance(event, ev.ScheduleUpdated):
            graph.before_update()
        elif isinstance(event, ev.Redone):
            redos.check_redo(graph, event)
        elif isinstance(event, ev.Reopened):
            kept_until = redos.kept_until(fold, event)
            # One reopening may unsettle the inputs of another that was derived with it.
            for each in (event, *fold.derived):
                if isinstance(each, ev.Reopened) and each.work_id not in self._reopening:
                    self._reopening.add(each.work_id)
                    redos.check_reopening(graph, each, redos.kept_until(fold, each))
            self._reopening.remove(event.work_id)
        apply_event(fold, event, position, graph.time)
        graph.apply(event, position, kept_until)
        if isinstance(event, ev.IntentClaimed):
            self._intents[event.run_id] = graph.work[event.work_id].intent
        elif isinstance(event, ev.ScheduleUpdated):
            for work in graph.work.values():
                if work.changed_quietly_at == position:
                    redos.check_parts_are_stopped(graph, work)

    def on_dispatch(self, task, decided_at):
        """Limits are judged as the coordinator lets a run go, since threads may delay its start."""
        world, life, agent = self._world, self._life, task.node.spec.agent
        key = task.claim.event.run_id, task.attempt
        self.on_taken_up(task)
        life.dispatched = {
            other: name for other, name in life.dispatched.items() if self._holds_slot(*other)
        }
        life.dispatched[key] = agent
        slots = world.scenario.max_concurrency + life.lent_slots.total()
        require(len(life.dispatched) <= slots, "max_concurrency", life.dispatched)
        if (limit := world.scenario.limits.get(agent)) is not None:
            running = list(life.dispatched.values()).count(agent) - life.lent_slots[agent]
            require(running <= (limit.concurrency or running), "agent_concurrency", agent)
            gap = decided_at - life.last_start.get(agent, float("-inf"))
            interval = 60 / limit.per_minute if limit.per_minute else 0
            require(gap >= interval - _ROUNDING, "agent_rate", agent, "again after", gap)
            life.last_start[agent] = decided_at

    def on_run(self, run, task):
        """User code is about to start."""
        intent = self._intents.get(run.run_id)
        is_durable = intent is not None and intent.attempt >= run.attempt > 0
        require(is_durable, "claim_before_run", run)
        require(intent.claimed == task.claim.event, "claim_before_run", run, "has another claim")
        for other in self._world.executor.running:
            if other.session_id == run.session_id and not self._is_written_off(other):
                require(False, "no_overlap", run, "starts beside", other)
        runs = self._runs.setdefault(run.run_id, {})
        require(run.attempt not in runs, "one_run_per_attempt", run)
        if runs:
            self._check_rerun(run, runs[max(runs)], intent, task.node.spec)
        runs[run.attempt] = run
        self.history.on_run(run)
        # Raises unless the prompt that the run gets is the one that its claim fixed.
        prompt_of(task.node, task.claim, task.inputs, self._world.log.payload)

    def on_acknowledged(self, run):
        """The executor may now forget the outcome."""
        intent = self._intents[run.run_id]
        if (run.run_id, run.attempt) in self._told_to_stop or intent.is_cancelled:
            return  # Its outcome is refused in any case.
        has_ended = not intent.is_open or intent.attempt > run.attempt
        require(has_ended, "result_is_kept", run, "was acknowledged before its end was durable")
        is_wanted = self.graphs[run.graph_id].work[run.work_id].is_wanted
        if run.outcome and run.outcome.facet == "completed" and is_wanted:
            is_kept = intent.terminal is not None and intent.terminal.payload == run.outcome.digest
            require(is_kept or intent.is_resolved, "result_is_kept", run)

    def on_update_accepted(self, graph, request, known_before, sent_at, updated):
        since = sent_at if updated.created else 0
        if any(work.redone_at > since for work in graph.work.values()):
            return  # That may have undone a stop.
        is_the_last = graph.closed and updated.created and updated.revision == graph.revision
        if is_the_last and request.finish is None:  # It stopped runs that wait, and is no update.
            intents = [graph.work[stop.target_id].intent for stop in request.stops]
            is_ended = not any(each and each.awaited for each in intents)
            require(is_ended and not request.added, "acknowledged_is_durable", request)
            return
        is_stored = (
            all(work.work_id in graph.work for work in request.added)
            and all(graph.work[stop.target_id].is_stopped for stop in request.stops)
            and (graph.closed or request.finish is None)
        )
        require(is_stored, "acknowledged_is_durable", request)
        stopped = graph.stopped_by[updated.revision] if updated.created else []
        reached = [s.target_id for s in request.stops if s.cascade and s.target_id in stopped]
        # Whoever names replaced work depends on its replacement.
        reached = [name for name in reached if graph.work[name].replaced_by is None]
        for name in reached:
            for work in map(graph.work.get, known_before):
                depends = name in work.spec.after or name == work.spec.each
                is_replaced = work.replaced_by or graph.work[work.spec.work_id].replaced_by
                if depends and not is_replaced and work.work_id not in reached:
                    is_over = work.is_stopped or graph.state(work) in ("completed", "skipped")
                    require(is_over, "cascade", work.work_id, "depends on", name)
                    reached.append(work.work_id)

    def on_turn_begun(self, call):
        is_durable = call.attempt_id in self.graphs[call.graph_id].wake_attempts
        require(is_durable, "wake_before_turn", call)
        require(call.graph_id not in self._life.in_turn, "one_turn_at_a_time", call)
        self._life.in_turn.add(call.graph_id)

    def on_turn_ended(self, call, requests, error):
        self._life.in_turn.remove(call.graph_id)
        if error is None:
            self._returned_turns[call.attempt_id] = requests

    def _holds_slot(self, run_id, attempt):
        """A run that ignores a stop loses its slot once its grace is over."""
        run = self._runs.get(run_id, {}).get(attempt)
        told_at = self._told_to_stop.get((run_id, attempt), float("inf"))
        is_overdue = self._world.now >= told_at + self._world.scenario.stop_grace
        return not is_overdue and not (run and run.has_ended)

    def _is_written_off(self, run):
        """A run that outstayed its stop, or that a person declared over, holds nothing up."""
        intent = self._intents[run.run_id]
        is_overdue = not self._holds_slot(run.run_id, run.attempt)
        # Else the next attempt would start beside it with nobody having asked for that.
        is_given_up = intent.terminal or run.attempt in intent.left_to_people
        return intent.is_resolved or (is_overdue and is_given_up)

    def _check_rerun(self, run, earlier, intent, spec):
        if earlier.attempt in intent.suspended:
            return
        rearm = intent.rearms.get(earlier.attempt)
        require(rearm is not None, "no_rerun_of_finished_work", run, "follows", earlier)
        if spec.replay == "confirm" and not _is_known_to_have_failed(earlier):
            require(intent.confirmed_attempt >= earlier.attempt, "confirm_before_rerun", run)
        if self._world.scenario.executor == "surviving" and earlier.outcome is not None:
            was_told = (earlier.run_id, earlier.attempt) in self._told_to_stop
            is_finished = earlier.outcome.facet == "completed" and not was_told
            require(not is_finished, "no_rerun_of_finished_work", run, "follows", earlier)

    def _check_new_work(self, graph, event):
        require(event.work_id not in graph.work, "work_is_added_once", event)

    def _check_update(self, graph, event):
        require(not graph.closed, "finish_is_final", event)
        require(event.revision == graph.revision + 1, "log_order", event)
        if event.source.session_id != "host":
            outcome = graph.wake_attempts.get(event.source.turn_id)
            require(outcome == "delivered", "only_delivered_turns_commit", event)

    def _check_claim(self, graph, event):
        work = graph.work[event.work_id]
        is_new = event.intent_id not in self._intent_ids and event.run_id not in self._intents
        require(is_new and work.intent is None, "one_run_id_per_intent", event)
        self._intent_ids.add(event.intent_id)
        state = graph.state(work)
        require(state == "runnable", _RULE_OF_STATE.get(state, "only_wanted_work"), state, event)
        redos.check_claim(graph, work, event)
        self._life.new_claims[graph.graph_id] += 1
        limit = self._world.scenario.max_new_activations
        is_within = limit is None or self._life.new_claims[graph.graph_id] <= limit
        require(is_within, "max_new_activations", event)

    def _check_begin(self, graph, event):
        work = graph.work[event.work_id]
        intent, state = work.intent, graph.state(work)
        require(intent is not None, "claim_before_run", event)
        may_begin = state in ("runnable", "path_changed")
        require(may_begin, _RULE_OF_STATE.get(state, "only_wanted_work"), state, event)
        require(not graph.paused, "nothing_begins_in_a_pause", event)
        require(event.attempt == intent.attempt + 1, "one_run_per_attempt", event)
        rearm = intent.rearms.get(intent.attempt)
        if rearm and rearm.due is not None and not self._world.clock_has_stepped:
            require(self._world.clock() >= rearm.due - _ROUNDING, "retry_delay", event)

    def _check_rearm(self, graph, event):
        work = graph.work[event.work_id]
        intent = work.intent
        require(intent.is_open and intent.attempt == event.attempt, "current_attempt_only", event)
        if event.cause == "timeout":
            self._check_timeout(work, event)
        if event.cause in ("failed", "outcome_unknown"):
            run = self._runs[intent.claimed.run_id][event.attempt]
            is_unknown = _is_unknown(work, run)
            require(is_unknown == (event.cause != "failed"), "confirm_before_rerun", event)
            is_for_people = is_unknown or work.open_steps or work.unknown_failures
            require(is_for_people or _may_retry(work, run), "retry_budget", event)

    def _check_runtime_event(self, graph, event):
        work = graph.work[event.work_id]
        intent = work.intent
        require(intent.terminal is None, "one_terminal", event)
        require(event.attempt == intent.attempt, "current_attempt_only", event)
        require(event.record_id not in graph.records, "records_are_unique", event)
        run = self._runs.get(intent.claimed.run_id, {}).get(event.attempt)
        was_told = (intent.claimed.run_id, event.attempt) in self._told_to_stop
        if event.facet == "cancelled":
            # After a finish, the stop of a run that waits is no update.
            is_stopped = not work.is_wanted or (graph.closed and intent.attempt in intent.suspended)
            require(is_stopped, "result_is_kept", "wanted work was cancelled:", event)
            is_unaware = run in self._world.executor.running and not was_told
            require(not is_unaware, "stop_reaches_the_run", run)
        elif event.facet in ev.TERMINALS and not intent.is_resolved:
            is_its_own = run and run.outcome and run.outcome.digest == event.payload
            if event.facet != "failed":
                require(is_its_own, "result_is_real", event)
            elif is_its_own:
                require(not _may_retry(work, run), "retry_budget", "no retry after", event)
                is_for_people = _is_unknown(work, run) or work.open_steps or work.unknown_failures
                require(not is_for_people, "unknown_outcome_goes_to_people", event)
            else:
                require(was_told, "result_is_real", event)
                if b'"TimeoutError"' in self._world.log.payload(self._position, event.payload):
                    self._check_timeout(work, event)

    def _check_timeout(self, work, event):
        """The time that an attempt or its result spends in our own queues does not count."""
        run = self._runs[work.intent.claimed.run_id][event.attempt]
        # The notice of a lost worker does not say how long it had run.
        if not (run.is_adopted or run.is_lost):
            took = run.age(run.ended_at or self._world.now)
            require(took >= run.spec.timeout - _ROUNDING, "timeout_is_real", run, "took", took)

    def _check_retry(self, graph, event):
        state = graph.state(graph.work[event.work_id])
        require(state == "failed", "no_rerun_of_finished_work", state, event)
        redos.check_retry(graph, event)

    def _check_wake(self, graph, event):
        require(not graph.open_wakes, "one_turn_at_a_time", event)
        require(graph.last_fact > graph.covered, "no_turn_without_news", event)
        has_turns = graph.turns < self._world.scenario.max_supervisor_turns
        require(has_turns and not graph.is_exhausted, "max_supervisor_turns", event)

    def _check_turn_end(self, graph, event):
        if event.outcome == "delivered":
            require(event.attempt_id in self._returned_turns, "only_delivered_turns_commit", event)


def _may_retry(work, run):
    attempts = work.spec.retry.attempts if work.spec.retry else 1
    return not run.outcome.fatal and work.intent.failures + 1 < attempts


def _is_known_to_have_failed(run):
    """Any other error may have come after the effect."""
    end = run.outcome
    if end is None or end.facet != "failed":
        return False
    return end.fatal or end.retry_after is not None or run.activation is None


def _is_unknown(work, run):
    return work.spec.replay == "confirm" and not _is_known_to_have_failed(run)


# Which promise is broken by starting work in each state.
_RULE_OF_STATE = {
    "waiting": "inputs_first",
    "blocked": "inputs_first",
    "doomed": "inputs_first",
    "skipped": "skipped_work_does_not_run",
    "dropped": "dropped_items_do_not_run",
    "asking": "a_wait_holds",
    "sleeping": "a_wait_holds",
    "calling": "a_wait_holds",
    "needs_approval": "approval_first",
    "needs_confirm": "confirm_before_rerun",
    "running": "no_overlap",
    "completed": "no_rerun_of_finished_work",
    "failed": "no_rerun_of_finished_work",
    "closed": "finish_is_final",
}
_EVENT_CHECKS = {
    ev.WorkAdded: Oracle._check_new_work,
    ev.WorkAdded2: Oracle._check_new_work,
    ev.ItemAdded: Oracle._check_new_work,
    ev.ScheduleUpdated: Oracle._check_update,
    ev.IntentClaimed: Oracle._check_claim,
    ev.AttemptBegun: Oracle._check_begin,
    ev.AttemptRearmed: Oracle._check_rearm,
    ev.RuntimeEvent: Oracle._check_runtime_event,
    ev.Retried: Oracle._check_retry,
    ev.WakeClaimed: Oracle._check_wake,
    ev.WakeAttemptCompleted: Oracle._check_turn_end,
}
