"""Runs that `start` began: their first graph, the next after `again`, a fork, and their labels."""

import itertools
from collections.abc import Iterator

import msgspec

from ...eventlog import events as ev
from ...eventlog.errors import GraphError
from ...eventlog.limits import MAX_ID_CHARS
from ...eventlog.lookups import RUN, label_digests, numbers_of, prefix
from ...eventlog.payloads import decode_value, digest, digest_of, in_key_order
from ...projections.content.journal import read_journal
from ...projections.content.values import content_parts
from ...projections.state.graph import GraphState
from ...projections.state.journal import first_order
from ...projections.state.links import CallingRun
from ...projections.state.nodes import Journal
from ..protocol import commands as c
from ..protocol.work import UpdateRequest
from .budgets import release
from .transaction import Transaction
from .updates import commit_update


def graphs_of(tx: Transaction, run: str) -> Iterator[GraphState]:
    """Those that are not pruned, latest first."""
    keys = tx.lookups.keys(prefix(RUN, run), backwards=True)
    return (tx.graph_at(numbers_of(key)[0]) for key in keys)


def start(tx: Transaction, command: c.StartRun) -> bool:
    """The command comes to the run's latest graph, if there is a run."""
    agent, payload = command.work.agent, _content(command.arg)
    fingerprint = digest(msgspec.msgpack.encode((agent, in_key_order(command.arg))))
    if _exists(tx.state, command.run, fingerprint):
        return False
    started = ev.RunStarted(agent, tx.state.graph_id, fingerprint)
    _begin(tx, started, command.work, payload, command.caller, command.traceparent)
    label(tx, c.Label(dict(command.labels)))
    if command.may_have_run:
        tx.append(ev.Copied((command.work.work_id,)))
    return True


def again(tx: Transaction, command: c.StartAgain) -> None:
    old = tx.state
    tx.append(command.event)
    run, labels = _run_of(old), _labels(tx)
    spent = tuple(ev.Amount(name, float(amount)) for name, amount in old.usage.items())
    started = ev.RunStarted(run.work_id, run.run, run.fingerprint, run.turns + 1, spent)
    names = (f"{run.run[: MAX_ID_CHARS - 20]}~{n}" for n in itertools.count(started.turns + 1))
    graph_id = next(name for name in names if not (tx.is_pruned(name) or tx.graph(name).position))
    tx.append(ev.RunContinued(run.work_id, graph_id))
    caller = CallingRun(old.graph_id, run.work_id, old.claimed(run.work_id)[1].event.run_id)
    _begin_like(tx, old, graph_id, started, _content(command.arg), labels, caller)
    if old.paused:  # Just as the attempt ended.
        tx.append(ev.GraphPaused(None, "the run was paused"))


def fork(tx: Transaction, command: c.Fork) -> None:
    old = tx.state
    run, labels, name = _run_of(old), _labels(tx), command.from_step
    journal = old.journals.get(run.work_id) or Journal()
    if not journal.has(name):
        raise GraphError(
            "step_not_found",
            f"run {run.run!r} has no step {name!r}. "
            f"handle.graph.work({run.work_id!r}).steps lists them.",
        )
    fingerprint = digest(msgspec.msgpack.encode((old.graph_id, name)))
    known = next(graphs_of(tx, command.run), None) or tx.graph(command.run)
    if _exists(known, command.run, fingerprint):
        return
    content = b"[%b,%b]" % content_parts(old.nodes[run.work_id], tx.read)
    history = sorted(_history(tx, run.work_id, journal, name), key=lambda row: row[0].order)
    origin = old.graph_id, command.by, command.reason
    started = ev.RunStarted(run.work_id, command.run, fingerprint, 0, (), *origin)
    _begin_like(tx, old, command.run, started, content, labels, None)
    for event, payload in history:
        tx.append(event, payload)


def label(tx: Transaction, command: c.Label) -> None:
    go_to_latest_graph(tx)
    known = _labels(tx)
    labels = {name: text for name, text in (known | command.labels).items() if text is not None}
    if labels != known:
        payload = msgspec.json.encode(labels)
        tx.append(ev.Labelled(label_digests(labels), digest(payload)), payload)
        release(tx, ev.BudgetReleased())


def go_to_latest_graph(tx: Transaction) -> None:
    """For what carries over `again`, and would have no effect on a graph that the run has left."""
    if (run := tx.state.run) is not None and tx.state.next_graph is not None:
        tx.state = next(graphs_of(tx, run.run))
        tx.woken[tx.state.graph_id] = None


def _exists(state: GraphState, run: str, fingerprint: bytes) -> bool:
    known = state.run if state.run and state.run.run == run else None
    if state.position and (known is None or known.fingerprint != fingerprint):
        taken_by = "a run with another agent or argument" if known else "a graph"
        raise GraphError("run_conflict", f"the id {run!r} is that of {taken_by}. Use another id.")
    return bool(state.position)


def _begin(
    tx: Transaction,
    started: ev.RunStarted,
    work: ev.WorkAdded,
    content: bytes,
    caller: CallingRun | None,
    traceparent: str | None = None,
) -> None:
    work = msgspec.structs.replace(work, payload=digest(content))
    payloads = {work.work_id: content}
    request = UpdateRequest([work], payloads, [], None, caller=caller, traceparent=traceparent)
    commit_update(tx, request, tx.writer.agents)
    tx.append(started)
    tx.woken[tx.state.graph_id] = None


def _begin_like(
    tx: Transaction,
    old: GraphState,
    graph_id: str,
    started: ev.RunStarted,
    content: bytes,
    labels: dict[str, str | None],
    caller: CallingRun | None,
) -> None:
    """With the options, the labels and the budget of the old graph."""
    spec = old.nodes[started.work_id].spec
    work = ev.WorkAdded(spec.work_id, spec.agent, (), None, None, spec.retry, spec.timeout)
    tx.state = tx.graph(graph_id)
    _begin(tx, started, msgspec.structs.replace(work, replay=spec.replay), content, caller)
    label(tx, c.Label(labels))
    if old.budget:
        tx.append(ev.BudgetSet(tuple(ev.Amount(name, float(n)) for name, n in old.budget.items())))


def _history(
    tx: Transaction, work_id: str, journal: Journal, before: str
) -> Iterator[tuple[ev.Inherited, bytes | None]]:
    first = first_order(journal, before)
    for name, entry in (*journal.entries.items(), *journal.retriable.items()):
        if entry.order < first and name not in journal.given_up:
            payload = read_journal(entry, tx.read).payload
            outcome = entry.kind, entry.outcome, entry.origin, digest_of(payload)
            topic = entry.wait and entry.wait.topic
            yield ev.Inherited(work_id, name, entry.order, *outcome, topic=topic), payload
    for name, (order, gave_up) in journal.given_up.items():
        if order < first:
            details = gave_up.origin, None, gave_up.seen
            yield ev.Inherited(work_id, name, order, "given_up", "done", *details), None
    for name, (order, from_call) in journal.patches.items():
        if order < first:
            yield ev.Inherited(work_id, name, order, "patch", number=from_call), None


def _run_of(state: GraphState) -> ev.RunStarted:
    if state.run is None:
        raise GraphError(
            "run_not_found", f"graph {state.graph_id!r} is no run that system.start began."
        )
    return state.run


def _labels(tx: Transaction) -> dict[str, str | None]:
    return decode_value(tx.read(*tx.state.labels_at)) if tx.state.labels else {}


def _content(arg: bytes | None) -> bytes:
    return b'["",%b]' % (arg or b"null")
