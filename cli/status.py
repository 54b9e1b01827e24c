"""`graphfold status`."""

import msgspec

from ..eventlog import EventLog
from ..projections.audit.status import GraphStatus, graph_label, graph_status, graphs_by_urgency
from ..projections.audit.wording import utc
from . import terminal
from .exits import reading
from .options import AsJson, Everything, Log, OnlyGraph

GRAPHS_SHOWN = 20
WORK_SHOWN = 40
WORK_SHOWN_PER_GRAPH = 5
DETAIL_CHARS = 240


def status(
    path: Log, graph: OnlyGraph = None, everything: Everything = False, as_json: AsJson = False
) -> None:
    """Graphs and their work, and why each waiting item waits."""
    with reading(path, graph, as_json) as log:
        graphs = graphs_by_urgency(log) if graph is None else [(graph, False)]
        position, head = log.tip()
        if as_json:
            # Encoded one by one, so that one graph's rows are in memory at a time.
            encoded = [msgspec.Raw(msgspec.json.encode(graph_status(log, g))) for g, _ in graphs]
            terminal.json_line({"position": position, "head": head.hex(), "graphs": encoded})
            return
        terminal.line(("Log ", "bold"), f"{log.path} at position {position}")
        if not graphs:
            terminal.line("It has no graphs yet.")
        elif everything or len(graphs) == 1:
            for graph_id, _ in graphs:
                found = graph_status(log, graph_id, None if everything else WORK_SHOWN)
                _print_graph(found, everything)
        else:
            _print_overview(log, graphs)


def print_work(graph: GraphStatus, everything: bool, more: str = "--all lists them") -> None:
    chars = None if everything else DETAIL_CHARS
    terminal.table(
        ("work", "agent", "state", "detail"),
        [
            (
                work.work_id,
                work.agent,
                terminal.state(work.state),
                terminal.clip(work.detail, chars),
            )
            for work in graph.work
        ],
    )
    if graph.omitted:
        terminal.left_out(f"{terminal.tally(graph.omitted)} ({more})")


def label(graph: GraphStatus) -> str:
    return graph_label(graph.closed, graph.paused)


def tally(graph: GraphStatus) -> str:
    """Counts by state. Three failed items are three, whatever groups fail along with them."""
    parts: list[str] = []
    for state, count in graph.counts.items():
        groups = graph.group_counts.get(state, 0)
        beside = f" (and {terminal.plural(groups, 'group')} with them)" if groups else ""
        parts.append(f"{count - groups:,} {state}{beside}")
    return ", ".join(parts) or "no work"


def _print_graph(graph: GraphStatus, everything: bool, more: str = "--all lists them") -> None:
    terminal.heading(
        f"Graph {graph.graph_id}",
        f": {label(graph)}, revision {graph.revision}, last event {utc(graph.time)}",
    )
    terminal.line("  ", tally(graph))
    if (decision := graph.decision) is not None:
        note = terminal.clip(decision.note, None if everything else DETAIL_CHARS)
        terminal.line(f"  {decision.title.lower()} at {utc(decision.time)} {note}")
    if graph.supervisor is not None:
        supervisor = terminal.clip(graph.supervisor, None if everything else DETAIL_CHARS)
        terminal.line(f"  supervisor: {supervisor}")
    print_work(graph, everything, more)


def _print_overview(log: EventLog, graphs: list[tuple[str, bool]]) -> None:
    shown = [graph_status(log, g, WORK_SHOWN_PER_GRAPH) for g, _ in graphs[:GRAPHS_SHOWN]]
    terminal.heading(terminal.plural(len(graphs), "graph"))
    terminal.table(
        ("graph", "state", "last event", "work"),
        [(g.graph_id, label(g), utc(g.time), tally(g)) for g in shown],
    )
    if rest := graphs[GRAPHS_SHOWN:]:
        unsettled = sum(is_unsettled for _, is_unsettled in rest)
        terminal.left_out(
            f"{len(rest):,} more, {unsettled:,} of them with work that runs or waits "
            "(--all lists them, and any failures in them)"
        )
    for graph in shown:
        if graph.supervisor or graph.counts.keys() & {"failed", "running", "pending"}:
            _print_graph(graph, False, "--graph lists more")
