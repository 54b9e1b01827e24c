"""Whether an event of `start`, `again`, `fork`, labels or a shared budget may come next."""

from ....eventlog import events as ev
from ....eventlog.errors import GraphError
from ....eventlog.limits import MAX_LABELS
from ..graph import GraphState, find_work
from ..nodes import Journal
from ..phases import COMPLETED
from .refusals import inconsistent


def check_started(state: GraphState, event: ev.RunStarted) -> None:
    if state.run is not None or state.claims or list(state.nodes) != [event.work_id]:
        raise inconsistent(f"run {event.run!r} starts in a graph that has other work")


def check_continued(state: GraphState, event: ev.RunContinued) -> None:
    _require_run(state, event.work_id)
    if state.next_graph is not None or state.nodes[event.work_id].phase != COMPLETED:
        raise inconsistent(f"{event.work_id!r} goes on twice, or before it has completed")


def check_configured(state: GraphState, event: ev.Configured) -> None:
    if find_work(state, event.work_id).claim is not None:
        raise inconsistent(f"{event.work_id!r} gets its options after it was claimed")


def check_inherited(state: GraphState, event: ev.Inherited) -> None:
    started = _require_run(state, event.work_id)
    journal = state.journals.get(event.work_id) or Journal()
    if started.forked_from is None or state.claims or event.order <= journal.last_order:
        raise inconsistent(f"{event.work_id!r} inherits {event.name!r} out of turn")


def check_labelled(state: GraphState, event: ev.Labelled) -> None:
    if not state.revision:
        raise GraphError(
            "graph_not_found", f"graph {state.graph_id!r} has no work. Add some, then label it."
        )
    if len(event.digests) > MAX_LABELS:
        raise GraphError(
            "too_many_labels",
            f"graph {state.graph_id!r} would have {len(event.digests)} labels, over the limit of "
            f"{MAX_LABELS}. Keep other facts in its argument.",
        )


def check_released(state: GraphState, event: ev.BudgetReleased) -> None:
    if state.held is None:
        raise inconsistent("a graph that no shared budget holds is released")


def _require_run(state: GraphState, work_id: str) -> ev.RunStarted:
    if state.run is None or find_work(state, work_id).work_id != state.run.work_id:
        raise inconsistent(f"{work_id!r} is not the work of a run that `start` began")
    return state.run
