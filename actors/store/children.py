"""Adding the work of a `run.call` to its graph."""

import itertools

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.events import Copied, Redone, WorkAdded
from ...eventlog.payloads import digest_of
from ...projections.state.checks.decisions import can_redo
from ...projections.state.checks.pending_schedule import refuse_repeats
from ...projections.state.graph import GraphState
from ...projections.state.links import CallingRun
from ...projections.state.nodes import Wait
from ...projections.state.phases import OPEN
from ..protocol.commands import OpenWait
from ..protocol.work import AnyWorkAdded, Stop, UpdateRequest, as_format_2, shared_key
from .transaction import Transaction
from .updates import commit_update, shape_differences


def add_children(tx: Transaction, call: OpenWait) -> tuple[str, ...]:
    """Returns their ids.

    After a redo of the parent, children that are planned again are redone under their ids. If the
    plan has changed their shape, it goes under `<name>~2` instead, and so on.
    """
    state = tx.state
    refuse_repeats(call.children)
    siblings = {work.work_id for work in call.children}
    names = itertools.chain(
        [call.event.name], (f"{call.event.name}~{n}" for n in itertools.count(2))
    )
    plans = (
        [_as_child(state, call, siblings, name, work) for work in call.children] for name in names
    )
    plan = next(plan for plan in plans if all(_fits(state, child) for child in plan))
    payloads = dict(call.payloads)
    new: list[AnyWorkAdded] = []
    for work, child in zip(call.children, plan, strict=True):
        payload = call.payloads.get(work.work_id)
        if child.work_id in state.nodes:
            payload = _whole_content(child, payload, call.payloads)
            redone = Redone(child.work_id, digest_of(payload), child.retry, child.timeout)
            tx.append(msgspec.structs.replace(redone, reason="its parent called it again"), payload)
            if tx.may_have_gone_on(state.graph_id, call.event.work_id):
                tx.append(Copied((child.work_id,)))
        else:
            new.append(child)
            if payload is not None:
                payloads[child.work_id] = payload
    if new:
        run = _run_of(state, call.event.work_id)
        commit_update(tx, UpdateRequest(new, payloads, [], None, caller=run), tx.writer.agents)
    return tuple(child.work_id for child in plan)


def stop_children(tx: Transaction, call: Wait) -> None:
    """Of a call that was given up, since they would go on beside what stands in for them."""
    state, reason = tx.state, f"its parent gave up the call {call.name!r}"
    children = map(state.latest, call.children)
    stops = [Stop(each.work_id, reason) for each in children if each.outcome == OPEN]
    if stops and not state.closed:
        request = UpdateRequest([], {}, stops, None, caller=_run_of(state, call.work_id))
        commit_update(tx, request, None)


def _run_of(state: GraphState, work_id: str) -> CallingRun:
    return CallingRun(state.graph_id, work_id, state.claimed(work_id)[1].event.run_id)


def _as_child(
    state: GraphState, call: OpenWait, siblings: set[str], name: str, work: WorkAdded
) -> AnyWorkAdded:
    prefix = f"{call.event.work_id}/{name}/"

    def in_graph(work_id: str) -> str:
        if work_id in siblings:
            return prefix + work_id
        # Work that has not ended could be waiting for the parent.
        if work_id in state.nodes and state.latest(work_id).outcome != OPEN:
            return work_id
        raise GraphError(
            "unknown_work",
            f"child {work.work_id!r} names {work_id!r}. "
            "Name another child of the same call, or work that has ended.",
        )

    operator = work.operator
    return msgspec.structs.replace(
        as_format_2(work),
        work_id=prefix + work.work_id,
        after=tuple(map(in_graph, work.after)),
        each=work.each and in_graph(work.each),
        operator=operator if operator in (None, call.event.work_id) else in_graph(operator or ""),
        parent=call.event.work_id,
        call=name,
    )


def _fits(state: GraphState, child: WorkAdded) -> bool:
    node = state.nodes.get(child.work_id)
    return node is None or (
        (node.spec.parent, node.spec.call) == (child.parent, child.call)
        and not (node.item or node.is_group or shape_differences(node.spec, child))
        and node.work_id not in state.replaced_by
        and can_redo(state, node)
    )


def _whole_content(child: WorkAdded, payload: bytes | None, payloads: dict[str, bytes]) -> bytes:
    own = msgspec.json.decode(payload or b'["",null]', type=tuple[msgspec.Raw, msgspec.Raw])
    instruction, args = (
        bytes(part) if shared is None else payloads[shared_key(shared.digest)]
        for part, shared in zip(own, (child.shared_instruction, child.shared_args), strict=True)
    )
    return b"[%b,%b]" % (instruction, args)
