"""What work reads, and what a redo or a new source makes it read again."""

from .violations import require

_ENDED = ("completed", "failed", "skipped", "withdrawn")
_FAILURES = ("bad", "doomed")


class Doubts:
    """All that the model takes from the real fold."""

    def __init__(self, fold):
        self._fold = fold

    def holds(self, work_id):
        """Whether a redo may change what the work has read."""
        if self._fold.nodes[work_id].staleness in ("recheck", "outdated"):
            return True
        journal = self._fold.journals.get(work_id)
        return journal is not None and any(call.needs_recheck for call in journal.calls.values())

    def holds_call(self, work_id, name):
        call = self._fold.journals[work_id].calls.get(name)
        return call is not None and call.needs_recheck

    def decides_call(self, work_id, name):
        return self.holds_call(work_id, name) or bool(self._fold.journals[work_id].valid_until)

    def is_dropped(self, child_id):
        return self._fold.nodes[child_id].staleness == "dropped"


def check_claim(graph, work, event):
    fixed = {each.record_id for each in event.inputs if each.role in ("result", "member")}
    due = {each.record_id for each in graph.inputs(work) if graph.outcome(each.work_id) == "good"}
    require(fixed == due, "inputs_are_current", event)
    if _has_old_rules(graph):
        return
    require(_read(graph, event) == _to_read(graph, work), "inputs_are_current", event)
    failures = {each.name: each for each in event.inputs if each.role == "failure"}
    for name in work.spec.after:
        if graph.outcome(name) in _FAILURES and graph.latest(name).items is None:
            require(name in failures, "failures_name_their_cause", event, "lacks", name)
            cause = graph.latest(failures[name].key or name)
            is_cause = graph.outcome(cause.work_id) == "bad" and cause in _upstream(graph, work)
            # Work that was stopped while in doubt has a terminal that no longer counts.
            is_stale = graph.doubts.holds(cause.work_id) or graph.is_dropped(cause)
            terminal = None if is_stale else cause.terminal
            is_its_own = failures[name].record_id == (terminal and terminal.record_id)
            require(is_cause and is_its_own, "failures_name_their_cause", event, name)


def check_redo(graph, event):
    work = graph.work[event.work_id]
    is_group = work.items is not None
    has_ended = graph.outcome(event.work_id) if is_group else graph.standing(work) in _ENDED
    is_called_again = work.spec.parent is not None and graph.is_dropped(work)
    is_stuck = graph.standing(work) == "path_changed"
    require(
        has_ended or work.terminal or is_called_again or is_stuck,
        "only_ended_work_is_redone",
        event,
    )
    require(not graph.closed, "finish_is_final", event)
    for each in (work, *map(graph.work.get, (work.items or {}).values())):
        require(not (each.intent and each.intent.is_open), "redo_cuts_no_attempt", event)


def kept_until(fold, event):
    """The position up to which the reopened work's steps are to stand."""
    journal = fold.journals.get(event.work_id)
    return (journal and journal.valid_until) or 0


def check_reopening(graph, event, kept_until):
    work = graph.work[event.work_id]
    claimed = work.intent.claimed
    require(not work.intent.is_open, "redo_cuts_no_attempt", event)
    outcomes = [graph.outcome(name) for name in work.spec.after]
    require(None not in outcomes, "reopened_once_inputs_settle", event)
    if _read(graph, claimed) != _to_read(graph, work):
        require(kept_until == 0, "new_inputs_drop_all_steps", event)
        return
    # The model does not tell one failure from another.
    has_failures = any(each.role == "failure" for each in claimed.inputs)
    may_differ = [0] if has_failures or set(outcomes) & set(_FAILURES) else []
    for call in work.calls:
        now = graph.end_of_call(call)
        is_changed = call.has_changed or now != (call.outcome, call.value)
        if call.outcome and (call.outcome == "failed" or is_changed):
            may_differ.append(call.ended_at)
    require(may_differ, "same_inputs_keep_their_result", event)
    require(kept_until in may_differ, "steps_before_a_changed_call_stand", event, kept_until)


def check_retry(graph, event):
    for call in graph.work[event.work_id].calls:
        for child in map(graph.latest, () if call.stands else call.children):
            require(graph.standing(child) != "failed", "retry_reaches_children", child.work_id)


def check_parts_are_stopped(graph, work):
    """Just after the update that stopped or replaced it."""
    children = [child for call in work.calls for child in call.children]
    for part in map(graph.work.get, [*children, *(work.items or {}).values()]):
        is_over = not part.is_wanted or part.terminal
        has_ended = is_over or part.work_id in graph.ended_before_update
        require(has_ended, "parts_stop_with_their_whole", graph.graph_id, part.work_id)


def check_work(graph, work):
    """Between commits."""
    if graph.doubts.holds(work.work_id) and graph.state(work) == "waiting":
        names = [*work.spec.after, *(child for call in work.calls for child in call.children)]
        has_reason = graph.is_gated(work) or None in map(graph.outcome, names)
        require(has_reason, "doubt_ends_once_inputs_settle", graph.graph_id, work.work_id)
    if work.spec.parent is not None and work.key is None:
        _check_child_is_called_for(graph, work)
    if work.terminal and graph.state(work) == "completed" and not _has_old_rules(graph):
        _check_result_is_current(graph, work)


def _check_child_is_called_for(graph, child):
    parent = graph.work[child.spec.parent]
    if not any(child.work_id in call.children for call in parent.calls):
        require(graph.is_dropped(child), "only_called_children_run", child.work_id)
    elif not graph.is_dropped(parent):
        require(not graph.is_dropped(child), "called_children_run", child.work_id)


def _check_result_is_current(graph, work):
    read, current = _read(graph, work.intent.claimed), _to_read(graph, work)
    require(read[0] == current[0], "an_item_has_its_latest_value", work.work_id)
    calls = [(call.outcome, call.value) != graph.end_of_call(call) for call in work.calls]
    if read[1:] != current[1:] or any(calls):
        # Only a redo with `downstream` is meant to reach work that has ended.
        since = min([work.intent.position, *(call.ended_at for call in work.calls)])
        is_excused = any(
            # Stopped `each` work stays as it is, whatever becomes of its items.
            each.changed_quietly_at > since or (each.items and each.is_stopped)
            for each in _upstream(graph, work)
        )
        require(is_excused, "a_redo_reaches_its_readers", graph.graph_id, work.work_id)


def _has_old_rules(graph):
    specs = (work.spec for work in graph.work.values())
    return any(
        not spec.has_format_2_fields and (spec.each or spec.join == "all_settled") for spec in specs
    )


def _read(graph, claimed):
    """The digests of the item and of the outputs that a claim fixed."""
    item, outputs = None, []
    for each in claimed.inputs:
        if each.role == "item":
            item = graph.records[each.record_id].payload
        elif each.role in ("result", "member"):
            outputs.append((each.name, each.key, graph.records[each.record_id].payload))
        elif each.role == "join":
            outputs.append(each.name)
    return item, *outputs


def _to_read(graph, work):
    outputs = []
    for name in work.spec.after:
        if graph.latest(name).items is not None and graph.outcome(name) != "skip":
            outputs += [name, *((name, key, value) for key, value in graph.value(name))]
        elif graph.outcome(name) == "good":
            outputs.append((name, None, graph.value(name)))
    return graph.item_value(work), *outputs


def _upstream(graph, work):
    found = [work]
    for each in found:
        names = [*each.spec.after, each.spec.each, each.replaced_by, *(each.items or {}).values()]
        names += [child for call in each.calls for child in call.children]
        found += [graph.work[name] for name in names if name and graph.work[name] not in found]
    return found[1:]
