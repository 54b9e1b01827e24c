"""How waits and calls end, and what a retry or a redo leaves of a journal.

Nodes whose phase may have changed go into `reached`.
"""

from itertools import takewhile

import msgspec

from . import cancelling, messages, streams
from .graph import GraphState
from .inputs import content_of, results_of_group
from .items import forget_emits
from .links import first_cause, parts_of
from .nodes import ChildFailure, ChildResult, Entry, Journal, Node, Ref, Wait
from .phases import ASKING, BAD, CALLING, DOOMED, OPEN, RECEIVING, SKIP, SLEEPING

_PHASES = ("answer", ASKING), ("call", CALLING), ("message", RECEIVING)


def suspended_phase(state: GraphState, work_id: str) -> int:
    journal = state.journals[work_id]
    kinds = {journal.open_waits[name].kind for name in journal.awaited}
    return next((phase for kind, phase in _PHASES if kind in kinds), SLEEPING)


def open_wait(state: GraphState, wait: Wait, reached: list[Node]) -> None:
    journal = state.journal(wait.work_id)
    journal.open_waits[wait.name] = wait
    journal.around_waits.update(wait.origin.within)
    if wait.kind == "call":
        journal.calls[wait.name] = wait
        state.call_of.update(dict.fromkeys(wait.children, wait))
        if state.nodes[wait.work_id].staleness == "dropped":  # While it ran.
            reached += drop_children(state, list(wait.children))
        wait.unsettled_children = sum(state.nodes[child].outcome == OPEN for child in wait.children)
        if not wait.unsettled_children:
            _end_call(state, wait, reached)
    elif wait.kind == "answer" and wait.name in journal.early_answers:
        end_wait(state, wait, journal.early_answers.pop(wait.name), reached)


def end_wait(state: GraphState, wait: Wait, entry: Entry, reached: list[Node]) -> None:
    journal, node = state.journals[wait.work_id], state.nodes[wait.work_id]
    del journal.open_waits[wait.name]
    if wait.name not in journal.begun:
        journal.entries[wait.name] = _ending(wait, entry, journal.next_order())
    if node.claim is not None and node.claim.allows("resume") and wait.name in journal.awaited:
        node.claim.advance("resume")
    reached.append(node)


def on_child_outcome(state: GraphState, call: Wait, change: int, reached: list[Node]) -> None:
    """`change` is 1 for a child that reopened, and -1 for one that settled."""
    call.unsettled_children += change
    parent, journal = state.nodes[call.work_id], state.journals[call.work_id]
    if call.name in journal.open_waits:
        if not call.unsettled_children:
            _end_call(state, call, reached)
    elif call.needs_recheck:
        if not call.unsettled_children:
            entry = _call_entry(state, call)
            if _content(entry) != _content(journal.entries[call.name]):
                journal.entries[call.name] = _ending(call, entry, journal.entries[call.name].order)
                journal.standing.discard(call.name)
                journal.valid_until = min(journal.valid_until or call.ended_at, call.ended_at)
            _end_recheck(parent, call)
            reached.append(parent)
            if parent.claim is None and journal.valid_until:  # It has no run to reopen.
                reached += drop_children(state, keep_valid(state, parent))
                forget_emits(state, parent, reached)
    elif change > 0 and state.is_redoing:
        call.needs_recheck = True
        parent.missing += 1
        if parent.claim is not None:
            parent.staleness = parent.staleness or "recheck"
        reached.append(parent)


def failures_to_retry(journal: Journal, within: str | None = None) -> list[str]:
    """The failed steps and calls that do not stand: all, or those within that step."""
    return [
        name
        for name, entry in journal.entries.items()
        if entry.outcome == "failed"
        and (within is None or within in entry.origin.within)
        and not journal.stands(name, entry.origin)
    ]


def unknown_failures(journal: Journal, within: str | None = None) -> list[str]:
    """The confirm steps whose error may have followed their effect, and was not caught."""
    names = failures_to_retry(journal, within)
    return [name for name in names if journal.entries[name].outcome_unknown]


def forget_failures(
    state: GraphState, node: Node, reached: list[Node], within: str | None = None
) -> None:
    """A retry runs failed steps again, and looks at failed children again."""
    journal = state.journals.get(node.work_id)
    if journal is None:
        return
    for name in failures_to_retry(journal, within):
        call = journal.calls.get(name)
        if call is None:
            journal.retriable[name] = journal.entries.pop(name)
        elif call.needs_recheck or journal.valid_until:
            continue  # A redo decides what stands.
        elif not call.unsettled_children and (now := _call_entry(state, call)).outcome == "failed":
            # In its place, since the later steps follow from it.
            journal.entries[name] = _ending(call, now, journal.entries[name].order)
        else:
            del journal.entries[name]
            open_wait(state, call, reached)


def keep_before(state: GraphState, node: Node, name: str | None) -> list[str]:
    """Keep what ended before that name, or with None nothing. Returns the children let go."""
    journal = state.journals.get(node.work_id)
    if journal is None:
        streams.truncate(state, node.work_id, (), 0)
        return []
    children = keep_valid(state, node) if journal.valid_until else []
    first = first_order(journal, name) if name else 0
    # By order and not by position, since an answer may lie long before the wait that took it.
    kept = dict(takewhile(lambda row: row[1].order < first, journal.entries.items()))
    position = max((entry.position for entry in kept.values()), default=0)
    return children + _truncate(state, node, kept, position, first)


def first_order(journal: Journal, name: str) -> int:
    """That of the step's end, or of the first step within it. An unfinished one comes last."""
    rows = journal.entries.items()
    orders = [entry.order for each, entry in rows if name in (each, *entry.origin.within)]
    if name in journal.given_up:
        orders.append(journal.given_up[name][0])
    return min(orders, default=journal.last_order + 1)


def keep_valid(state: GraphState, node: Node) -> list[str]:
    """Keep what did not follow from a result that has changed. Returns the children let go."""
    journal = state.journals.get(node.work_id)
    if journal is None or not journal.valid_until:
        return keep_before(state, node, None)
    position, rows = journal.valid_until, list(journal.entries.items())
    last = max(
        index
        for index, (name, _) in enumerate(rows)
        if name in journal.calls and journal.calls[name].ended_at <= position
    )
    beside = [row for row in rows[last:] if row[1].kind == "call" and row[1].position <= position]
    return _truncate(state, node, dict(rows[:last] + beside), position, rows[last][1].order)


def drop_children(state: GraphState, children: list[str]) -> list[Node]:
    """They and all their parts count as superseded, unless their parent calls them again."""
    dropped: list[Node] = []
    for work_id in children:
        node = state.nodes.get(work_id)  # An item may still be owed.
        if node is not None and node.staleness != "dropped":
            node.staleness = "dropped"
            dropped.append(node)
            children += parts_of(state, work_id)
    return dropped


def _truncate(
    state: GraphState, node: Node, kept: dict[str, Entry], position: int, order: int
) -> list[str]:
    """Waits that were open by that position stay open, and choices before that order stay made."""
    journal = state.journals[node.work_id]
    for name, entry in journal.entries.items() if state.mail else ():
        if name not in kept:
            messages.give_back(state, entry)
    journal.entries = kept
    journal.standing &= kept.keys()
    journal.given_up = {name: row for name, row in journal.given_up.items() if row[0] < order}
    journal.patches = {name: row for name, row in journal.patches.items() if row[0] < order}
    opened = [entry.wait.position for entry in kept.values() if entry.wait]  # Answers may be early.
    streams.truncate(state, node.work_id, kept, max([position, *opened]))
    # A stop took the children of an open call along, so that call is made again.
    journal.open_waits = {
        name: wait
        for name, wait in journal.open_waits.items()
        if wait.position <= position and wait.kind != "call" and name not in journal.begun
    }
    children: list[str] = []
    for name in [name for name in journal.calls if name not in kept]:
        call = journal.calls.pop(name)
        _end_recheck(node, call)
        children += call.children
    for child in children:
        del state.call_of[child]
    journal.early_answers, journal.open_steps, journal.valid_until = {}, {}, None
    journal.cancel, journal.cancelled = None, {}
    journal.begun, journal.retriable, journal.path_change = {}, {}, None
    return children


def _ending(wait: Wait, entry: Entry, order: int) -> Entry:
    return msgspec.structs.replace(entry, order=order, origin=wait.origin, wait=wait)


def _end_recheck(parent: Node, call: Wait) -> None:
    parent.missing -= call.needs_recheck
    call.needs_recheck = False


def _end_call(state: GraphState, call: Wait, reached: list[Node]) -> None:
    call.ended_at = max(state.position, call.position)
    entry, journal = _call_entry(state, call), state.journals[call.work_id]
    if entry.outcome == "failed" and journal.cancel and call.position < journal.cancel[1]:
        entry = cancelling.mark(journal, call.name, entry, call.ended_at)
    end_wait(state, call, entry, reached)


def _call_entry(state: GraphState, call: Wait) -> Entry:
    results: dict[str, ChildResult] = {}
    for child_id in call.children:
        child = state.latest(child_id)
        if child.outcome in (BAD, DOOMED):
            cause = first_cause(state, child)
            failure = ChildFailure(
                cause.work_id, cause.terminal, state.withdrawn.get(cause.work_id, "")
            )
            return Entry("call", "failed", call.position, children=failure)
        name = child_id.removeprefix(f"{call.work_id}/{state.nodes[child_id].spec.call}/")
        if child.outcome == SKIP:
            continue
        if child.is_group:
            results[name] = results_of_group(state, child.work_id)
        elif child.terminal is not None and child.terminal.event.facet == "completed":
            results[name] = child.terminal
    return Entry("call", "done", call.position, children=results)


def _content(entry: Entry) -> object:
    if isinstance(entry.children, ChildFailure):
        return entry.children.work_id, content_of(entry.children.terminal)
    return [
        (name, content_of(result))
        if isinstance(result, Ref)
        else (name, [(key, content_of(ref)) for key, ref in result.items()])
        for name, result in (entry.children or {}).items()
    ]
