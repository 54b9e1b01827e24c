"""What in a graph waits for a person, as one card for each decision."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, cast

from ...eventlog import EventLog
from ...projections.content.erased import unless_erased
from ...projections.content.values import instruction_and_args
from ...projections.content.work import as_numbers, open_questions, usage_of
from ...projections.explain.path_changes import if_accepted
from ...projections.explain.work_status import exhausted_limits, needs_a_person, work_status
from ...projections.state.apply_runs import open_steps
from ...projections.state.deferrals import describe
from ...projections.state.graph import GraphState
from ..report.page import labels_of
from ..report.texts import MAX_TEXT, value_content
from ..terminal import clip

# Of one graph. The next appear as these are settled.
MAX_CARDS = 20


def cards_of(log: EventLog, state: GraphState) -> list[dict[str, Any]]:
    run = state.run.run if state.run else state.graph_id
    common = {"graph": state.graph_id, "run": run, "labels": labels_of(log, state)}
    return [common | card for card in islice(_cards(log, state), MAX_CARDS)]


def text_of(value: object) -> str:
    """As text, since a browser would round a long number."""
    return clip(value_content(value).text, MAX_TEXT)


def fields_of(value: object) -> list[tuple[str, str]]:
    if isinstance(value, dict) and 0 < len(pairs := cast("dict[str, object]", value)) <= 20:
        return [
            (name, text_of(part) if part is not None else "null") for name, part in pairs.items()
        ]
    return [] if value in (None, "") else [("", text_of(cast("object", value)))]


def _cards(log: EventLog, state: GraphState) -> Iterator[dict[str, Any]]:
    has_budget_card = False
    for node in state.incomplete.values():
        if not (needs_a_person(row := describe(state, node)) or open_questions(state, node)):
            continue
        status = work_status(state, row, log.payload, "LOG")
        card: dict[str, Any] = {"work": node.work_id, "agent": status.agent, "since": state.time}
        for each in status.questions:
            yield card | {
                **{name: getattr(each, name) for name in ("name", "since", "deadline", "rejected")},
                "key": each.position,
                "reason": "answer_required",
                "shows": fields_of(each.ask),
                "schema": each.schema,
            }
        reason = row.deferred and row.deferred.reason
        card |= {"reason": reason, "key": f"{reason} {row.run_id} {row.attempts}", "shows": []}
        if reason == "approval_required":
            asked = unless_erased(lambda node=node: instruction_and_args(node, log.payload))[0]
            yield card | {"shows": [pair for part in asked or () for pair in fields_of(part)]}
        elif reason == "replay_confirm_required":
            steps, is_copy = (
                list(open_steps(state, node.work_id)),
                node.work_id in state.copied_work,
            )
            yield card | {"steps": steps, "error": text_of(status.error), "isCopy": is_copy}
        elif (change := status.path_change) is not None:
            sides = ("was answered for", change.asked), ("now asks", change.asks)
            shows = [(name, text_of(value)) for name, value in sides if value is not None]
            detail = status.detail.partition(": ")[2]
            yield card | {"shows": shows, "detail": detail, "accepted": if_accepted(change)}
        elif reason == "budget_exhausted" and not has_budget_card:
            has_budget_card, limits = True, as_numbers(state.budget)
            spent = {name: limits[name] for name in exhausted_limits(state)}
            yield card | {"limits": spent, "usage": usage_of(state)}
