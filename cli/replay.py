"""`graphfold replay`."""

from collections.abc import Callable, Sequence
from typing import Annotated, TypeVar

from typer import Option

from ..eventlog import EventLog, GraphError
from ..eventlog.limits import invalid
from ..projections import GraphView, ScheduledWork
from ..projections import replay as replay_view
from ..projections.explain.status import graph_status
from ..projections.explain.wording import utc
from . import terminal
from .exits import reading
from .options import AsJson, Everything, GraphId, Log
from .status import label, print_facts, print_work, tally

ROWS_SHOWN = 15

Row = TypeVar("Row")
At = Annotated[
    int | None,
    Option("--at", metavar="POSITION", ge=0, help="Stop after this event. Default: the last."),
]


NoRoutes = Annotated[
    bool, Option("--no-routes", help="Leave out the routes, which are records times edges.")
]


def replay(
    path: Log,
    graph: GraphId,
    at: At = None,
    no_routes: NoRoutes = False,
    everything: Everything = False,
    as_json: AsJson = False,
) -> None:
    """A graph's four views as they stood at a position."""
    with reading(path, graph, as_json) as log:
        if at is not None and at > (end := log.position):
            raise invalid("--at", at, f"a position from 0 to {end}, where the log ends")
        view = _view(log, graph, at, not no_routes)
        if as_json:
            terminal.json_line(view)
            return
        limit = None if everything else ROWS_SHOWN
        readiness = graph_status(log, graph, limit, view.position)
        terminal.line(
            (f"Graph {graph}", "bold"), f" at position {view.position if at is None else at}"
        )
        if not view.position:
            terminal.line("  It had no events yet.")
            return
        terminal.line(f"  {label(readiness)}, last event {view.position} at {utc(readiness.time)}")
        print_facts(readiness, everything)
        _print_views(view, limit, not no_routes)
        terminal.heading("Readiness", f": {tally(readiness)}")
        print_work(readiness, everything)


def _view(log: EventLog, graph_id: str, at: int | None, routes: bool) -> GraphView:
    try:
        return replay_view(log, graph_id, at, routes=routes)
    except GraphError as error:
        if error.reason != "view_too_large":
            raise
        problem = f"graph {graph_id!r} has too many routes to list. Add --no-routes."
        raise GraphError(error.reason, problem) from None


def _print_views(view: GraphView, limit: int | None, routes: bool) -> None:
    def rows(
        header: Sequence[str], items: Sequence[Row], cells: Callable[[Row], Sequence[str]]
    ) -> None:
        terminal.table(header, map(cells, items[:limit]))
        if limit is not None and len(items) > limit:
            terminal.left_out(f"{len(items) - limit:,} more (--all lists them)")

    schedule = view.schedule
    terminal.heading(
        "Schedule", f": revision {schedule.revision}, {terminal.plural(len(schedule.work), 'item')}"
    )
    rows(
        ("work", "agent", "revision", "status", "depends on"),
        schedule.work,
        lambda w: (w.work_id, w.agent, str(w.revision), w.status, _dependencies(w, limit)),
    )
    rows(("stopped", "reason"), schedule.stops, lambda stop: (stop.work_id, stop.reason))
    if schedule.finish is not None:
        results = terminal.clip(", ".join(schedule.finish.result_ids), limit and 200)
        terminal.line(f"  finished with [{results}] {schedule.finish.reason}")

    partials = f", and {view.omitted_partials:,} partial events" if view.omitted_partials else ""
    terminal.heading("Records", f": {len(view.records):,}{partials}")
    rows(
        ("position", "work", "kind", "record"),
        view.records,
        lambda r: (str(r.position), r.work_id or "", r.terminal or "emitted", r.record_id),
    )

    owner = {operator.operator_id: operator.work_id or "" for operator in view.operators}
    edges = terminal.plural(len(view.edges), "edge")
    count = f"{len(view.routes):,}" if routes else "left out,"
    terminal.heading("Routes", f": {count} over {edges}")
    rows(
        ("from", "to", "record"),
        view.routes,
        lambda r: (owner[r.from_operator_id], owner[r.to_operator_id], r.source_record_id),
    )


def _dependencies(work: ScheduledWork, limit: int | None) -> str:
    relations = {
        "after": ", ".join(work.after),
        "each of": work.each,
        "item of": work.group,
        "operator of": work.operator,
        "replaces": work.replaces,
        "records": ", ".join(work.input_ids),
    }
    text = "; ".join(f"{name} {ids}" for name, ids in relations.items() if ids)
    return terminal.clip(text, limit and 80)
