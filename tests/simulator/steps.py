"""The promises of steps, waits and spending, judged by the model and by what agents really did."""

import itertools

from graphfold.eventlog import events as ev
from graphfold.eventlog.payloads import digest_of, encode_value

from .violations import require

# Which promise is broken by calling a step whose name is taken.
_RULE_OF_OUTCOME = {
    "done": "finished_step_runs_once",
    "failed": "failure_is_replayed",
    None: "step_delay",
}


class StepChecks:
    def __init__(self, world, graphs):
        self._world = world
        self._graphs = graphs
        self._bills = itertools.count(1)
        # The positions of the begins of confirm steps whose function has been called.
        self._used_begins = set()
        # Steps that a person resolved after their begin, and before the run got to call them.
        self._resolved_early = set()
        self._answers = set()

    def new_bill(self):
        """Each has an amount of its own, so that a second count of it shows."""
        return {"usd": 1.0, f"bill {next(self._bills)}": 1.0}

    def on_step_called(self, run, part, over_budget_since):
        """`over_budget_since` is as it was when the agent reached the step."""
        self._world.note("step called", run, part.name)
        graph, work = current(self._graphs, run)
        if work is None:
            return
        if (key := (run.run_id, run.attempt, part.name)) in self._resolved_early:
            self._resolved_early.remove(key)
            return
        known = work.named.get(part.name)
        if known is not None:
            require(False, _RULE_OF_OUTCOME[known.outcome], run, part.name)
        if part.confirm and work.intent.confirmed_attempt != run.attempt:
            begun_at = work.open_steps.get(part.name)
            is_new = begun_at is not None and begun_at not in self._used_begins
            require(is_new, "confirm_step_begins_first", run, part.name)
            self._used_begins.add(begun_at)
        is_over = over_budget_since is not None and over_budget_since == graph.over_budget_since
        require(not is_over, "nothing_starts_over_budget", run, part.name)

    def on_step_returned(self, run, name, outcome, value, bill):
        graph, work = current(self._graphs, run)
        if work is None:
            return
        self._world.note(f"step returned: {outcome}")
        known = work.named.get(name) or work.retriable.get(name)
        require(known and known.outcome == outcome, "step_is_durable", run, name, known)
        if outcome == "done":
            require(known.value == _digest(value), "step_is_durable", run, name, "gave", value)
        require(all(graph.usage[each] for each in bill), "spending_is_durable", run, name)

    def on_wait_returned(self, run, part, outcome, value):
        graph, work = current(self._graphs, run)
        if work is None:
            return
        self._world.note(f"{part.kind} returned: {outcome}")
        if part.kind == "call" and graph.doubts.holds(run.work_id):
            return
        known = work.named.get(part.name)
        value = (
            _child_values(value) if part.kind == "call" and outcome == "done" else _digest(value)
        )
        is_same = known and (known.outcome, known.value) == (outcome, value)
        require(is_same, f"{part.kind}_gives_its_own_end", run, part.name, outcome, value, known)

    def on_answer_accepted(self, graph, event):
        require((graph.graph_id, event) in self._answers, "acknowledged_is_durable", event)

    def check(self, graph, event):
        """Before the model takes the event."""
        work = graph.work.get(getattr(event, "work_id", None))
        match event:
            case ev.StepBegun() if event.confirm:
                require(event.name not in work.open_steps, "confirm_step_runs_once", event)
                require(not graph.over_budget_since, "nothing_starts_over_budget", event)
                _check_name(work, event)
            case ev.StepEnded():
                _check_name(work, event)
                _check_amounts(graph, event.spent)
            case ev.StepResolved() if work.open_steps[event.name] not in {None, *self._used_begins}:
                intent = work.intent
                self._resolved_early.add((intent.claimed.run_id, intent.attempt, event.name))
            case ev.Spent():
                _check_amounts(graph, event.amounts)
            case ev.WaitOpened():
                _check_name(work, event)
            case ev.AttemptBegun():
                require(not work.open_steps, "confirm_step_runs_once", event)
                require(not graph.over_budget_since, "nothing_starts_over_budget", event)
            case ev.Answered():
                known = work.named.get(event.name) or work.early_answers.get(event.name)
                require(not (known and known.outcome), "answer_is_taken_once", event)
                is_late = known and known.deadline is not None and known.deadline <= graph.time
                require(not is_late, "no_answer_after_the_deadline", event)
                require(not work.terminal, "no_answer_to_ended_work", event)
                self._answers.add((graph.graph_id, event))
                self._world.note("answer" if known else "early answer")
            case ev.BecameDue() if event.name is not None:
                wait = work.named[event.name]
                require(wait.outcome is None, "answer_is_taken_once", event)
                require(wait.deadline <= graph.time, "nothing_is_due_early", event)
            case ev.IntentClaimed():
                require((work.spec.not_before or 0) <= graph.time, "nothing_is_due_early", event)


def current(graphs, run):
    """Its graph, and its work. A run whose attempt the log has ended is held to nothing."""
    graph = graphs[run.graph_id]
    intent = graph.work[run.work_id].intent
    is_open = intent and intent.is_open
    is_current = is_open and (intent.claimed.run_id, intent.attempt) == (run.run_id, run.attempt)
    return graph, graph.work[run.work_id] if is_current else None


def _check_name(work, event):
    require(event.name not in work.named, "finished_step_runs_once", event)
    require(work.intent.is_open and work.intent.attempt == event.attempt, "current_attempt_only")


def _check_amounts(graph, amounts):
    for amount in amounts:
        require(amount.name == "usd" or not graph.usage[amount.name], "spent_once", amount)


def _digest(value):
    return digest_of(encode_value(value, "a value"))


def _child_values(outputs):
    def of(output):
        if isinstance(output, dict):
            return [(key, _digest(each)) for key, each in output.items()]
        return _digest(output)

    return {name: of(output) for name, output in outputs.items()}
