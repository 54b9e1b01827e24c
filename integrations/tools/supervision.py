"""What each tool does to a graph.

Each is written once, as a coroutine. It suspends only if the graph is an async one.
"""

import inspect
import json
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar, cast

from ...actors import AsyncGraph, AsyncTurn, Finish, Graph, Permission, Stop, Turn, Work, WorkState
from ...eventlog import GraphError
from .arguments import NewWork, ReadOutput, UpdateGraph, View, Yield
from .replies import PAGE_ENTRIES, UNTRUSTED, Reply, clip, largest_page, refusal

T = TypeVar("T")
Target = Graph | AsyncGraph | Turn | AsyncTurn

_OUTPUT_CHARS = 24_000
_ID_CHARS = 1000
_IDS_SHOWN = 4
_UPSTREAM_CHECKED = 256
# Work that waits for one of these reasons goes on only if other work does, or never.
_CANNOT_END_BY_ITSELF = (
    "children_running",
    "graph_closed",
    "input_not_committed",
    "operator_provision_unavailable",
    "upstream_failed",
)


class Supervision:
    def __init__(
        self,
        target: Target,
        permission: Permission | None,
        prepare: Callable[[Work], Work] | None,
        by: str,
    ) -> None:
        self._target = target
        self._graph = target.graph if isinstance(target, Turn | AsyncTurn) else target
        self._permission = permission
        self._prepare = prepare
        self._by = by
        # What a turn has asked for. The graph shows none of it until the turn returns.
        self._held_back: dict[str, Work] = {}
        self._is_finish_held_back = False

    async def view(self, call: View) -> Reply:
        summary = await _result(self._graph.summary())
        total = summary.counts.get(call.state, 0) if call.state else sum(summary.counts.values())
        rows: dict[str, Reply] = {}
        whole: dict[str, object] = {
            "revision": summary.revision,
            "finished": summary.closed,
            "paused": summary.paused,
            "counts": summary.counts,
            "waiting": summary.waiting,
            "usage": {clip(name, 64): n for name, n in list(summary.usage.items())[:16]},
            "notice": UNTRUSTED,
        }
        if self._held_back:
            whole["starts_after_this_turn"] = len(self._held_back)

        async def page(limit: int) -> Reply:
            cursor = cast("Any", call.cursor)
            listed = await _result(self._graph.list_work(call.state, cursor=cursor, limit=limit))
            for row in listed.work:
                if row.work_id not in rows:
                    rows[row.work_id] = _describe(await self._work(row.work_id))
            return whole | {
                "work": [rows[row.work_id] for row in listed.work],
                "work_left_out": max(0, total - len(listed.work)),
                "next_cursor": listed.next_cursor,
            }

        return await largest_page(PAGE_ENTRIES, page)

    async def read(self, call: ReadOutput) -> Reply:
        try:
            output = await _result(self._graph.output(call.work_id))
        except GraphError as error:
            if error.reason != "no_output":
                raise
            # Its message would quote the agent's error, and advise what only a host can do.
            row = _describe(await self._work(call.work_id))
            message = f"the work is {row['state']}, and only completed work has an output."
            return {**refusal(error.reason, message), **row, "notice": UNTRUSTED}
        text = output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
        if call.offset > len(text):
            raise GraphError("invalid_argument", f"the output ends at offset {len(text)}.")

        async def page(chars: int) -> Reply:
            end = call.offset + chars
            return {
                "format": "text" if isinstance(output, str) else "json",
                "characters": len(text),
                "next_offset": end if end < len(text) else None,
                "notice": UNTRUSTED,
                "untrusted": text[call.offset : end],
            }

        return await largest_page(_OUTPUT_CHARS, page)

    async def update(self, call: UpdateGraph) -> Reply:
        added: dict[str, Work] = {}
        works: list[Work] = []
        for new in call.add_work:
            works.append(await self._to_work(new, self._held_back | added))
            added[new.work_id] = works[-1]
        result = await _result(
            self._target.schedule_update(
                works,
                [Stop(stop.work_id, stop.reason, stop.cascade) for stop in call.stop],
                call.finish and Finish(call.finish.result_ids, call.finish.reason),
                by=self._by,
                reason=call.reason,
                permission=self._permission,
            )
        )
        if self._target is not self._graph and result.created:
            self._held_back |= added
            self._is_finish_held_back |= call.finish is not None
        return {
            "revision": result.revision,
            "changed": result.created,
            "finished": call.finish is not None,
            "needs_approval": [clip(work.work_id, 64) for work in works if work.approval],
        }

    async def yield_(self, call: Yield) -> Reply:
        summary = await _result(self._graph.summary())
        if summary.closed or self._is_finish_held_back:
            raise GraphError("graph_closed", "the graph is finished. Call no more tools.")
        unfinished = sum(summary.counts.get(state, 0) for state in ("running", "pending"))
        stuck = sum(summary.waiting.get(reason, 0) for reason in _CANNOT_END_BY_ITSELF)
        if unfinished <= stuck and not self._held_back:
            raise GraphError(
                "nothing_to_wait_for",
                "no work runs or can start, so nothing would wake you. View the graph, then add "
                "work, replace what failed, or finish with update_agent_graph.",
            )
        return {"yielded": True}

    async def _work(self, work_id: str) -> WorkState:
        return await _result(self._graph.work(work_id))

    async def _to_work(self, new: NewWork, uncommitted: dict[str, Work]) -> Work:
        if self._permission is not None and new.agent not in self._permission.agents:
            raise GraphError(
                "unknown_agent",
                f"work {new.work_id!r} names agent {new.agent!r}. "
                f"Use one of: {', '.join(self._permission.agents)}.",
            )
        needs_approval = new.replaces is not None and await self._is_guarded(
            new.replaces, uncommitted
        )
        work = Work(
            new.work_id,
            new.agent,
            new.instruction,
            new.args,
            after=new.after,
            replaces=new.replaces,
            join=new.join,
            approval=needs_approval,
        )
        return work if self._prepare is None else self._prepare(work)

    async def _is_guarded(self, work_id: str, uncommitted: dict[str, Work]) -> bool:
        """Whether a person has a say in that work, or in unfinished work that it waits for.

        It asks nothing that a stop or a replacement changes, since a model can make those.
        """
        names, seen = [work_id], {work_id}
        for name in names:
            work = uncommitted.get(name) or await self._work(name)
            stored = work if isinstance(work, WorkState) else None
            if stored and stored.replaced_by:
                inputs = {stored.replaced_by}
            elif stored and stored.state in ("completed", "skipped") and name != work_id:
                continue
            elif work.approval or work.replay == "confirm" or (stored and _asks_a_person(stored)):
                return True
            else:
                inputs = {*work.after, *filter(None, [work.each, work.operator])}
                inputs.update(stored.unfinished_parts if stored else ())
            names += inputs - seen
            seen |= inputs
            if len(names) > _UPSTREAM_CHECKED:
                return True
        return False


async def _result(answer: Coroutine[Any, Any, T] | Awaitable[T] | T) -> T:
    return cast("T", await answer if inspect.isawaitable(answer) else answer)


def _asks_a_person(work: WorkState) -> bool:
    is_held = work.deferred is not None and work.deferred.reason == "replay_confirm_required"
    return is_held or bool(work.unanswered or work.interrupted_steps)


def _describe(work: WorkState) -> Reply:
    row: dict[str, object] = {
        "work_id": clip(work.work_id, _ID_CHARS),
        "agent": work.agent,
        "state": work.state,
    }
    if work.attempts > 1:
        row["attempts"] = work.attempts
    if work.deferred is not None:
        row["waiting"] = work.deferred.reason
        if names := work.deferred.waiting_for:
            row["waiting_for"] = [clip(name, 256) for name in names[:_IDS_SHOWN]]
        if len(names) > _IDS_SHOWN:
            row["waiting_for_left_out"] = len(names) - _IDS_SHOWN
    texts = {"instruction": clip(work.instruction, 160), "error": clip(str(work.error or ""), 400)}
    if untrusted := {name: text for name, text in texts.items() if text}:
        row["untrusted"] = untrusted
    return row
