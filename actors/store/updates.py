"""Schedule updates: duplicates, cascades, and the events that an update becomes."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice

import msgspec

from ...eventlog import ids
from ...eventlog.errors import GraphError
from ...eventlog.events import (
    ContentAdded,
    Copied,
    Finished,
    ScheduleUpdated,
    Shared,
    Source,
    WorkAdded,
)
from ...eventlog.payloads import digest
from ...projections.schedule import ScheduleUpdate, update_row
from ...projections.state.checks.pending_schedule import PendingSchedule, changed_work
from ...projections.state.graph import GraphState, StoredUpdate, source_key
from ...projections.topology import refuse_cycles
from ..protocol import commands as c
from ..protocol.work import Stop, UpdateRequest, shared_key
from .cascade import expand_stops
from .permission import check_permission
from .transaction import Transaction
from .wakes import supersede_open_wakes
from .winding_up import stop_after_finish, wind_up_waiting_runs


class UpdatePlan(msgspec.Struct, frozen=True, gc=False):
    """`update` is the new update, the stored duplicate, or None if nothing was left to do."""

    revision: int
    created: bool
    update: StoredUpdate | None
    retuned: tuple[str, ...] = ()


def update(tx: Transaction, command: c.Update) -> c.Updated:
    request = command.request
    only_stops = not (request.added or request.finish)
    if tx.state.closed and only_stops:
        check_permission(PendingSchedule(tx.state), request)
        if stop_after_finish(tx, request.stops, request.by):
            return c.Updated(tx.state.revision, True)
    plan = commit_update(tx, request, tx.writer.agents)
    return c.Updated(plan.revision, plan.created, plan.retuned)


def update_for_any_agent(tx: Transaction, command: c.CommitUpdate) -> ScheduleUpdate:
    plan, graph_id = commit_update(tx, command.request, None), tx.state.graph_id
    if plan.update is None:
        return ScheduleUpdate(graph_id, plan.revision)
    row = update_row(graph_id, plan.update.event, plan.update.added, plan.update.stops)
    return msgspec.structs.replace(row, created=plan.created)


def commit_update(
    tx: Transaction, request: UpdateRequest, agents: Collection[str] | None
) -> UpdatePlan:
    """With `agents`, new work must name one of them."""
    plan = Planner(tx.state, agents).plan(request)
    if plan.created and plan.update is not None:
        added = plan.update.added
        for work in [
            _with_shared_content(tx, w, request) if w.has_format_2_fields else w for w in added
        ]:
            tx.append(work, request.payloads.get(work.work_id) if work.payload else None)
        for stop in plan.update.stops:
            tx.append(stop)
        tx.append(plan.update.event)
        if added and (run := request.caller) and tx.may_have_gone_on(run.graph_id, run.work_id):
            tx.append(Copied(tuple(work.work_id for work in added)))
        wind_up_waiting_runs(tx, plan.update.stops)
        if plan.update.event.finish is not None:
            supersede_open_wakes(tx, "the graph was finished")
    return plan


def shape_differences(stored: WorkAdded, work: WorkAdded) -> list[str]:
    return [field for field in _SHAPE if getattr(stored, field) != getattr(work, field)]


def _with_shared_content(tx: Transaction, work: WorkAdded, request: UpdateRequest) -> WorkAdded:
    """Stores the work's long parts, unless the graph has them."""
    if work.shared_instruction is None and work.shared_args is None:
        return work

    def stored(shared: Shared | None) -> Shared | None:
        if shared is None:
            return None
        contents = tx.state.contents
        if shared.digest not in contents or contents[shared.digest] in tx.state.erased:
            tx.append(ContentAdded(shared.digest), request.payloads[shared_key(shared.digest)])
        return Shared(contents[shared.digest], shared.digest)

    return msgspec.structs.replace(
        work,
        shared_instruction=stored(work.shared_instruction),
        shared_args=stored(work.shared_args),
    )


def _owner_of_operator(state: GraphState, name: str) -> str:
    """A follow-up may name an operator by its own id."""
    if name in state.nodes:
        return name
    known = state.owner_of_operator
    for event in islice(reversed(state.operators.values()), len(state.operators) - len(known)):
        known[event.operator_id] = event.work_id
    return known.get(name, name)


class Planner:
    """Judges updates in order, changing nothing. After a refusal it is of no further use."""

    def __init__(self, state: GraphState, agents: Collection[str] | None) -> None:
        self._state = state
        self._agents = agents
        self._pending = PendingSchedule(state)
        self._planned: dict[object, StoredUpdate] = {}

    def plan(self, request: UpdateRequest) -> UpdatePlan:
        pending, graph_id = self._pending, self._state.graph_id
        fingerprint = _fingerprint(graph_id, request)
        source = (
            request.source
            or request.fresh_source
            or Source("host", "call", "call", str(pending.revision + 1))
        )
        if request.caller is not None and source.session_id == "host":
            source = msgspec.structs.replace(source, turn_id=request.caller.as_turn_id())
        if request.traceparent is not None:
            turn_id = f"{source.turn_id} traceparent={request.traceparent}"
            source = msgspec.structs.replace(source, turn_id=turn_id)
        update_id = request.update_id or ids.update_id(graph_id, msgspec.structs.astuple(source))
        stored = self._stored(update_id, source)
        if stored is not None:
            if stored.event.fingerprint != fingerprint:
                raise GraphError(
                    "schedule_update_conflict",
                    f"revision {stored.event.revision} of graph {graph_id!r} already has the key "
                    f"{source.tool_call_id!r} or this id, with other content. Use a new key.",
                )
            return UpdatePlan(stored.event.revision, False, stored)
        added, stops, finish = self._with_operators(request.added), request.stops, request.finish
        retuned: tuple[str, ...] = ()
        if request.source is None and request.update_id is None:
            retuned = tuple(self._retuned(added))
            added = [work for work in added if self._is_new(work)]
            stops = [stop for stop in stops if self._stops_something(stop)]
            done = pending.finish
            if (
                done
                and finish
                and (done.result_ids, done.reason) == (tuple(finish.result_ids), finish.reason)
            ):
                finish = None
            if not (added or stops or finish):
                return UpdatePlan(pending.revision, False, None, retuned)
        check_permission(pending, request)
        stopped = expand_stops(pending, added, stops)
        finished = None
        if finish is not None and pending.finish is None:
            result_ids = tuple(finish.result_ids)
            finished = Finished(result_ids, pending.result_records(result_ids), finish.reason)
        pending.admit(added, stopped, finished)
        self._check_agents(added)
        event = ScheduleUpdated(
            pending.revision, update_id, fingerprint, source, finished, request.by, request.reason
        )
        update = StoredUpdate(event, tuple(added), tuple(stopped))
        self._planned[update_id] = self._planned[source_key(source)] = update
        return UpdatePlan(event.revision, True, update, retuned)

    def _stored(self, update_id: str, source: Source) -> StoredUpdate | None:
        key = source_key(source)
        return (
            self._state.updates.get(update_id)
            or self._state.update_of_source.get(key)
            or self._planned.get(update_id)
            or self._planned.get(key)
        )

    def _with_operators(self, added: Sequence[WorkAdded]) -> Sequence[WorkAdded]:
        """Name each follow-up's operator by its owner, and give it that operator's agent."""
        if all(work.operator is None for work in added):
            return added
        new = {work.work_id: work for work in added}
        named = {work.work_id: [work.operator] for work in added if work.operator is not None}
        refuse_cycles(named, lambda name: named.get(name, ()), "Leave `operator` off one of them.")

        def completed(work: WorkAdded) -> WorkAdded:
            owner, agent, seen = work.operator, work.agent, {work.work_id}
            while owner is not None and owner not in seen:
                seen.add(owner)
                owner = _owner_of_operator(self._state, owner)
                spec = self._pending.spec(owner) or new.get(owner)
                agent = agent or (spec.agent if spec else "")
                if spec is None or spec.operator is None:
                    break
                owner = spec.operator
            # Remembered, so that a long line of follow-ups is not walked again for each.
            new[work.work_id] = msgspec.structs.replace(work, operator=owner, agent=agent)
            return new[work.work_id]

        return [work if work.operator is None else completed(work) for work in added]

    def _is_new(self, work: WorkAdded) -> bool:
        stored = self._state.first_specs.get(work.work_id) or self._pending.spec(work.work_id)
        if stored is None:
            return True
        if stored != work:
            if stored.work_id != work.work_id:  # The id is that of an `each` item.
                raise changed_work(work.work_id)
            differences = shape_differences(stored, work)
            if _content_digest(stored) != _content_digest(work):
                differences.append("instruction or args")
            if differences:
                raise changed_work(work.work_id, differences)
        return False

    def _retuned(self, added: Sequence[WorkAdded]) -> Iterator[str]:
        nodes = self._state.nodes
        for work in added:
            if work.work_id in nodes:
                spec = nodes[work.work_id].spec
                first = self._state.first_specs.get(work.work_id, spec)
                if (work.retry, work.timeout) not in ((s.retry, s.timeout) for s in (spec, first)):
                    yield work.work_id

    def _stops_something(self, stop: Stop) -> bool:
        pending = self._pending
        if not pending.is_stopped(stop.target_id):
            return True
        # A person may stop work first, and decide on the cascade later.
        is_open = pending.finish is None
        return is_open and stop.cascade and len(expand_stops(pending, [], [stop])) > 1

    def _check_agents(self, added: Sequence[WorkAdded]) -> None:
        if self._agents is not None:
            for work in added:
                if work.agent not in self._agents:
                    known = ", ".join(map(repr, sorted(self._agents)[:20])) or "none"
                    raise GraphError(
                        "unknown_agent",
                        f"work {work.work_id!r} names the agent {work.agent!r}. "
                        f"Add it to agents=, or use one of those there: {known}.",
                    )


# A host may tune `retry`, `timeout`, `not_before` and `priority` between runs of one script.
_SHAPE = (
    "agent",
    "after",
    "join",
    "replay",
    "approval",
    "each",
    "operator",
    "replaces",
    "input_ids",
    "flatten",
)


def _content_digest(work: WorkAdded) -> bytes | None:
    return work.sorted_payload or work.payload


def _fingerprint(graph_id: str, request: UpdateRequest) -> str:
    """As release 1 computed it, so that its keyed updates are still duplicates."""
    stops = [msgspec.structs.astuple(stop) for stop in request.stops]
    finish = request.finish and msgspec.structs.astuple(request.finish)
    parts = (
        [
            w if not w.has_format_2_fields and not w.sorted_payload else _as_format_1(w)
            for w in request.added
        ],
        stops,
        finish,
    )
    flattened = [work.work_id for work in request.added if work.flatten]
    content = digest(msgspec.msgpack.encode((*parts, flattened) if flattened else parts))
    return ids.update_fingerprint(graph_id, content)


def _as_format_1(work: WorkAdded) -> WorkAdded:
    if work.has_format_2_fields:
        work = WorkAdded(*msgspec.structs.astuple(work)[: len(WorkAdded.__struct_fields__)])
    if work.sorted_payload:
        return msgspec.structs.replace(work, payload=work.sorted_payload, sorted_payload=None)
    return work
