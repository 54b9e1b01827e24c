"""Schedule updates: duplicates, cascades, and the events that an update becomes."""

from collections.abc import Collection, Sequence

import msgspec

from ....actors.store.cascade import expand_stops
from ....actors.store.requests import Stop, UpdateRequest
from ....eventlog import ids
from ....eventlog.errors import GraphError
from ....eventlog.events import Finished, ScheduleUpdated, Source, WorkAdded
from ....eventlog.payloads import digest
from ...topology import refuse_cycles
from ..ledger import Ledger, StoredUpdate, source_key
from .draft import Draft, inconsistent
from .pending_schedule import PendingSchedule, changed_work
from .wakes import supersede_open_wakes


class UpdatePlan(msgspec.Struct, frozen=True, gc=False):
    """`update` is the new update, the stored duplicate, or None if nothing was left to do."""

    revision: int
    created: bool
    update: StoredUpdate | None
    payloads: dict[str, bytes]


def commit_update(
    draft: Draft, request: UpdateRequest, agents: Collection[str] | None
) -> UpdatePlan:
    (plan,) = plan_updates(draft.ledger, [request], agents)
    append_update(draft, plan)
    return plan


def plan_updates(
    ledger: Ledger, requests: Sequence[UpdateRequest], agents: Collection[str] | None
) -> list[UpdatePlan]:
    """With `agents`, new work must name one of them."""
    planner = Planner(ledger, agents)
    return [planner.plan(request) for request in requests]


def append_update(draft: Draft, plan: UpdatePlan) -> None:
    if plan.created and plan.update is not None:
        for work in plan.update.added:
            draft.append(work, plan.payloads.get(work.work_id))
        for stop in plan.update.stops:
            draft.append(stop)
        draft.append(plan.update.event)
        if plan.update.event.finish is not None:
            supersede_open_wakes(draft, "the graph was finished")


def check_update(ledger: Ledger, event: ScheduleUpdated) -> None:
    if event.revision != ledger.revision + 1:
        raise inconsistent(f"revision {event.revision} follows revision {ledger.revision}")
    if event.update_id in ledger.updates or source_key(event.source) in ledger.update_of_source:
        raise inconsistent(f"revision {event.revision} repeats an update id or a source")
    added = [node.spec for node in ledger.staged_work]
    PendingSchedule(ledger).admit(added, ledger.staged_stops, event.finish)


class Planner:
    """Judges updates in order, changing nothing. After a refusal it is of no further use."""

    def __init__(self, ledger: Ledger, agents: Collection[str] | None) -> None:
        self._ledger = ledger
        self._agents = agents
        self._outline = PendingSchedule(ledger)
        self._planned: dict[object, StoredUpdate] = {}

    def plan(self, request: UpdateRequest) -> UpdatePlan:
        outline, graph_id = self._outline, self._ledger.graph_id
        fingerprint = _fingerprint(graph_id, request)
        source = (
            request.source
            or request.fresh_source
            or Source("host", "call", "call", str(outline.revision + 1))
        )
        update_id = request.update_id or ids.derived_id(
            "update", graphId=graph_id, source=msgspec.structs.astuple(source)
        )
        stored = self._stored(update_id, source)
        if stored is not None:
            if stored.event.fingerprint != fingerprint:
                raise GraphError(
                    "schedule_update_conflict",
                    f"revision {stored.event.revision} of graph {graph_id!r} already has the key "
                    f"{source.tool_call_id!r} or this id, with other content. Use a new key.",
                )
            return UpdatePlan(stored.event.revision, False, stored, {})
        added, stops, finish = self._with_operators(request.added), request.stops, request.finish
        if request.source is None and request.update_id is None:
            added = [work for work in added if self._is_new(work)]
            stops = [stop for stop in stops if self._stops_something(stop)]
            done = outline.finish
            if (
                done
                and finish
                and (done.result_ids, done.reason) == (finish.result_ids, finish.reason)
            ):
                finish = None
            if not (added or stops or finish):
                return UpdatePlan(outline.revision, False, None, {})
        stopped = expand_stops(outline, added, stops)
        finished = None
        if finish is not None and outline.finish is None:
            result_ids = tuple(finish.result_ids)
            finished = Finished(result_ids, outline.result_records(result_ids), finish.reason)
        outline.admit(added, stopped, finished)
        self._check_agents(added)
        event = ScheduleUpdated(
            outline.revision, update_id, fingerprint, source, finished, request.by, request.reason
        )
        update = StoredUpdate(event, tuple(added), tuple(stopped))
        self._planned[update_id] = self._planned[source_key(source)] = update
        return UpdatePlan(event.revision, True, update, request.payloads)

    def _stored(self, update_id: str, source: Source) -> StoredUpdate | None:
        key = source_key(source)
        return (
            self._ledger.updates.get(update_id)
            or self._ledger.update_of_source.get(key)
            or self._planned.get(update_id)
            or self._planned.get(key)
        )

    def _with_operators(self, added: list[WorkAdded]) -> list[WorkAdded]:
        """Name each follow-up's operator by its owner, and give it that operator's agent."""
        if all(work.operator is None for work in added):
            return added
        new = {work.work_id: work for work in added}
        operators = self._ledger.first_use
        named = {work.work_id: [work.operator] for work in added if work.operator is not None}
        refuse_cycles(named, lambda name: named.get(name, ()), "Leave `operator` off one of them.")

        def completed(work: WorkAdded) -> WorkAdded:
            owner, agent, seen = work.operator, work.agent, {work.work_id}
            while owner is not None and owner not in seen:
                seen.add(owner)
                if owner in operators:
                    owner = operators[owner].work_id
                spec = self._outline.spec(owner) or new.get(owner)
                agent = agent or (spec.agent if spec else "")
                if spec is None or spec.operator is None:
                    break
                owner = spec.operator
            # Remembered, so that a long line of follow-ups is not walked again for each.
            new[work.work_id] = msgspec.structs.replace(work, operator=owner, agent=agent)
            return new[work.work_id]

        return [work if work.operator is None else completed(work) for work in added]

    def _is_new(self, work: WorkAdded) -> bool:
        stored = self._outline.spec(work.work_id)
        if stored is None:
            return True
        if stored != work:
            if stored.work_id != work.work_id:  # The id is that of an `each` item.
                raise changed_work(work.work_id)
            differences = [f for f in _COMPARED if getattr(stored, f) != getattr(work, f)]
            if _content_digest(stored) != _content_digest(work):
                differences.append("instruction or args")
            if differences:
                raise changed_work(work.work_id, differences)
        return False

    def _stops_something(self, stop: Stop) -> bool:
        outline = self._outline
        if not outline.is_stopped(stop.target_id):
            return True
        # A person may stop work first, and decide on the cascade later.
        is_open = outline.finish is None
        return is_open and stop.cascade and len(expand_stops(outline, [], [stop])) > 1

    def _check_agents(self, added: list[WorkAdded]) -> None:
        if self._agents is not None:
            for work in added:
                if work.agent not in self._agents:
                    known = ", ".join(map(repr, sorted(self._agents)[:20])) or "none"
                    raise GraphError(
                        "unknown_agent",
                        f"work {work.work_id!r} names the agent {work.agent!r}. "
                        f"Add it to agents=, or use one of those there: {known}.",
                    )


# A host may tune `retry` and `timeout` between runs of one script, so they are left out.
_COMPARED = [
    field
    for field in WorkAdded.__struct_fields__
    if field not in ("retry", "timeout", "payload", "sorted_payload")
]


def _content_digest(work: WorkAdded) -> bytes | None:
    return work.sorted_payload or work.payload


def _fingerprint(graph_id: str, request: UpdateRequest) -> str:
    added = [
        msgspec.structs.replace(work, payload=work.sorted_payload, sorted_payload=None)
        if work.sorted_payload
        else work
        for work in request.added
    ]
    stops = [msgspec.structs.astuple(stop) for stop in request.stops]
    finish = request.finish and msgspec.structs.astuple(request.finish)
    content = digest(msgspec.msgpack.encode((added, stops, finish)))
    return ids.fingerprint(graphId=graph_id, content=content.hex())
