"""The commands that carry people's decisions."""

from itertools import islice

from msgspec import UNSET

from ...eventlog import events as ev
from ...eventlog.errors import GraphError
from ...eventlog.payloads import digest_of, in_key_order
from ...projections.content.reports import runtime_event
from ...projections.content.values import content_parts
from ...projections.content.work import is_erased
from ...projections.state.checks.claims import find_claim
from ...projections.state.checks.decisions import not_interrupted
from ...projections.state.checks.journal import answer_too_late
from ...projections.state.graph import GraphState, find_work
from ...projections.state.nodes import Journal, Node
from ...projections.state.phases import FAILED, STARTABLE
from ..protocol import commands as c
from ..protocol.work import Stop, UpdateRequest
from .budgets import release
from .functions import go_to_latest_graph, graphs_of
from .transaction import Transaction
from .updates import commit_update
from .wakes import supersede_open_wakes


def approve(tx: Transaction, event: ev.Approved, _: bytes | None) -> None:
    if not tx.state.approvals.get(event.work_id):
        tx.append(event)


def reject(tx: Transaction, event: ev.Rejected, _: bytes | None) -> None:
    tx.append(event)
    stop = Stop(event.work_id, event.reason or "rejected")
    commit_update(tx, UpdateRequest([], {}, [stop], None, by=event.by, reason=event.reason), None)


def confirm_replay(tx: Transaction, event: ev.ReplayConfirmed, _: bytes | None) -> None:
    _refuse_live_run(tx, event.work_id)
    tx.append(event)


def resolve(tx: Transaction, command: c.Resolve) -> None:
    event, report = command.event, command.report
    _refuse_live_run(tx, event.work_id)
    if command.step is None:
        tx.append(event)
        _, claim = find_claim(tx.state, event.work_id)
        outcome = runtime_event(tx.state.graph_id, claim.event, claim.attempt, report)
    else:
        failed = report.facet == "failed"
        outcome = ev.StepResolved(
            event.work_id, command.step, report.digest, failed, event.by, event.reason
        )
    tx.append(outcome, report.payload)


def retry(tx: Transaction, event: ev.Retried, _: bytes | None) -> None:
    """Also retries the failed items of `each` work, and the failed children of a parent."""
    state = tx.state
    node = find_work(state, event.work_id)
    if node.work_id in state.dispatch_errors and node.phase in STARTABLE:
        return  # It never ran, and the wake-up that follows tries it again.
    failed, level = list[Node](), [node]
    while level:
        failed[:0] = level  # Children first, so that their parent finds them open again.
        wholes = (whole for whole in level if whole.is_group or whole.phase == FAILED)
        level = [part for whole in wholes for part in _parts(state, whole) if part.phase == FAILED]
    runs = [each for each in failed if not each.is_group] or [node]
    for each in runs:
        if each.phase == FAILED:
            _require_content(tx, each)
    for each in runs:
        tx.append(ev.Retried(each.work_id, event.by, event.reason))


def redo(tx: Transaction, command: c.Redo) -> None:
    node, payload = find_work(tx.state, command.work_id), None
    if node.staleness == "dropped" and node.item is None:
        raise GraphError(
            "already_replaced",
            f"work {node.work_id!r} is a child that its parent no longer calls. "
            f"Redo {node.spec.parent!r}.",
        )
    if UNSET in (command.instruction, command.args):
        _require_content(tx, node)
    if command.instruction is not UNSET or command.args is not UNSET:
        instruction, args = command.instruction, command.args
        if instruction is UNSET or args is UNSET:
            kept = content_parts(node, tx.read)
            instruction, args = instruction or kept[0], args or kept[1]
        payload = b"[%b,%b]" % (instruction, args)
    event = ev.Redone(
        node.work_id,
        digest_of(payload),
        node.spec.retry if command.retry is UNSET else command.retry,
        node.spec.timeout if command.timeout is UNSET else command.timeout,
        command.from_step,
        command.downstream,
        command.by,
        command.reason,
    )
    tx.append(event, payload)


def send(tx: Transaction, event: ev.Answered, payload: bytes | None) -> None:
    journal = tx.state.journals.get(event.work_id)
    if journal is not None:
        _refuse_in_doubt(tx.state.nodes[event.work_id])
        known = journal.entries.get(event.name) or journal.early_answers.get(event.name)
        if known and (known.kind, known.outcome) == ("answer", "done"):
            if known.digest == event.payload:
                return
            if in_key_order(tx.read(known.position, known.digest)) == in_key_order(payload):
                return
        wait = journal.open_waits.get(event.name)
        # With no host running, nobody has logged that its time has come.
        if (
            wait
            and wait.kind == "answer"
            and wait.deadline is not None
            and wait.deadline <= tx.time
        ):
            raise answer_too_late(event)
    if journal is None or not (event.name in journal.open_waits or event.name in journal.entries):
        _refuse_repeat_of_last_turn(tx, event)
    tx.append(event, payload)


def _refuse_repeat_of_last_turn(tx: Transaction, event: ev.Answered) -> None:
    """After `run.again` the name is free, so a repeat would answer a question that nobody saw."""
    if (run := tx.state.run) is None or not run.turns:
        return
    for earlier in islice(graphs_of(tx, run.run), 1, 2):
        journal = earlier.journals.get(event.work_id)
        if earlier is not tx.state and journal is not None and event.name in journal.entries:
            raise GraphError(
                "answer_too_early",
                f"{event.name!r} of run {run.run!r} ended before its last run.again, and has not "
                "been asked since. Send a new answer once questions() lists its question.",
            )


def set_budget(tx: Transaction, command: c.SetBudget) -> None:
    go_to_latest_graph(tx)
    current = {name: float(limit) for name, limit in tx.state.budget.items()}
    limits = {name: n for name, n in (current | command.limits).items() if n is not None}
    if limits != current:
        amounts = tuple(ev.Amount(*limit) for limit in limits.items())
        tx.append(ev.BudgetSet(amounts, command.by, command.reason))


def pause(tx: Transaction, event: ev.GraphPaused, _: bytes | None) -> None:
    go_to_latest_graph(tx)
    if not tx.state.paused:
        tx.append(event)
    supersede_open_wakes(tx, "the graph was paused")


def unpause(tx: Transaction, event: ev.GraphWoken, _: bytes | None) -> None:
    """Writes only if there is something durable to lift."""
    go_to_latest_graph(tx)
    release(tx, ev.BudgetReleased())
    state, max_turns = tx.state, tx.writer.max_supervisor_turns or 1
    if state.paused or state.wakes.exhausted or state.wakes.turns >= max_turns:
        tx.append(event)


def _refuse_in_doubt(node: Node) -> None:
    """If it runs anew it starts with no answers, and this one would be lost."""
    if node.staleness == "recheck":
        raise GraphError(
            "answer_too_early",
            f"work {node.work_id!r} waits to see whether a redo changes what it read, and may then "
            "run anew. Send the answer once graph.questions() lists its question.",
        )


def _require_content(tx: Transaction, node: Node) -> None:
    """Else it would stay pending for good."""
    if is_erased(tx.state, node):
        raise GraphError(
            "content_erased",
            f"the instruction and args of work {node.work_id!r} were erased, so it cannot run "
            "again as it was. Redo it with both a new instruction and new args.",
        )


def _parts(state: GraphState, node: Node) -> list[Node]:
    if node.is_group:
        return [state.latest(item.work_id) for item in state.groups[node.work_id].values()]
    journal = state.journals.get(node.work_id) or Journal()
    calls = [call for call in journal.calls.values() if not _went_on_from(journal, call.name)]
    return [state.latest(child) for call in calls for child in call.children]


def _went_on_from(journal: Journal, name: str) -> bool:
    """Format 2 shows that only by what finished afterwards."""
    entry = journal.entries.get(name)
    if name in journal.standing or entry is None or entry.origin.asker != "unknown":
        return name in journal.standing
    later = (each for each in journal.entries.values() if each.order > entry.order)
    return any(each.outcome == "done" and each.kind != "call" for each in later)


def _refuse_live_run(tx: Transaction, work_id: str) -> None:
    """An open attempt counts as interrupted only if an earlier writer began it."""
    node = find_work(tx.state, work_id)
    if node.claim and node.claim.open and node.claim.begun_position > tx.writer.opened_at:
        raise not_interrupted(tx.state, node)
