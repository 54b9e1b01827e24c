"""`graphfold status`."""

from itertools import islice

import msgspec

from ..eventlog import EventLog
from ..eventlog.jsonlines import json_text
from ..projections.content.erased import erased_note
from ..projections.explain.entries import HistoryEntry
from ..projections.explain.status import (
    GraphStatus,
    Listed,
    graph_label,
    graph_status,
    graphs_by_urgency,
)
from ..projections.explain.wording import amounts, joined, utc
from ..projections.explain.work_status import WorkStatus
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
        graphs = graphs_by_urgency(log) if graph is None else [Listed(graph)]
        position, head = log.tip()
        if as_json:
            # Encoded one by one, so that one graph's rows are in memory at a time.
            encoded = [msgspec.Raw(msgspec.json.encode(graph_status(log, g))) for g, *_ in graphs]
            facts = {"position": position, "head": head.hex(), "graphs": encoded}
            terminal.json_line(facts | {"pruned": [] if graph else _pruned(log)})
            return
        terminal.line(("Log ", "bold"), f"{log.path} at position {position}")
        pruned = 0 if graph else log.pruned_count()
        if not graphs:
            terminal.line("It has no graphs left." if pruned else "It has no graphs yet.")
        elif everything or len(graphs) == 1:
            for graph_id, *_ in graphs:
                found = graph_status(log, graph_id, None if everything else WORK_SHOWN)
                _print_graph(found, everything)
        else:
            _print_overview(log, graphs)
        if pruned:
            _print_pruned(log, pruned, everything)


def print_facts(graph: GraphStatus, everything: bool) -> None:
    """What holds for the whole graph: who paused or finished it, its spending, its erasures."""
    chars = None if everything else DETAIL_CHARS
    if graph.decision is not None:
        _print_entry(graph.decision, chars)
    if graph.usage or graph.budget:
        terminal.line(f"  usage: {amounts(graph.usage, graph.budget)}")
    if graph.supervisor is not None:
        terminal.line(f"  supervisor: {terminal.clip(graph.supervisor, chars)}")
    shown = graph.erasures if everything else graph.erasures[:WORK_SHOWN_PER_GRAPH]
    for erasure in shown:
        _print_entry(erasure, chars)
    if more := len(graph.erasures) - len(shown):
        terminal.left_out(f"{terminal.plural(more, 'more erasure')} (--all lists them)")


def print_questions_and_commands(work: WorkStatus, chars: int | None, indent: str = "  ") -> None:
    def quote(label: str, value: object) -> None:
        if value is not None:
            if label:
                terminal.line(f"{indent}{label}")
            text = value if isinstance(value, str) else json_text(value)
            terminal.quote(terminal.clip(text, chars), indent)

    for question in work.questions:
        until = "" if question.deadline is None else f", open until {utc(question.deadline)}"
        erased = "" if question.erased is None else f", {erased_note(question.erased)}"
        terminal.line(f"{indent}{question.name}, asked {utc(question.since)}{until}{erased}")
        quote("", question.ask)
        quote("The answer must fit this JSON Schema:", question.schema)
        quote("The last answer was set aside, since it does not fit:", question.rejected)
    if (change := work.path_change) is not None and change.change == "other_question":
        for label, ask in (("The answer was to:", change.asked), ("It now asks:", change.asks)):
            quote(label, "null" if ask is None else ask)
    said = None
    for command in work.commands:
        when = work.advice.get(command)
        if when is not None and when != said:
            terminal.line(f"{indent}{(said := when)}:")
        terminal.line(indent, "  " if when else "", command)


def print_notes(work: WorkStatus, indent: str = "  ") -> None:
    for note in work.notes:
        terminal.line(f"{indent}Note: {note}.")


def print_work(graph: GraphStatus, everything: bool, more: str = "--all lists them") -> None:
    chars = None if everything else DETAIL_CHARS
    terminal.table(
        ("work", "agent", "state", "detail"),
        [
            (
                work.work_id,
                work.agent,
                terminal.state(work.state),
                joined(
                    terminal.clip(work.detail, chars),
                    terminal.clip(joined(*work.notes), chars),
                    bool(work.usage) and f"spent {amounts(work.usage)}",
                ),
            )
            for work in graph.work
        ],
    )
    if graph.omitted:
        terminal.left_out(f"{', '.join(f'{n:,} {k}' for k, n in graph.omitted.items())} ({more})")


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
    print_facts(graph, everything)
    print_work(graph, everything, more)
    # All work that is over the budget has the same command.
    waiting = {tuple(work.commands): work for work in reversed(graph.work) if work.commands}
    shown = list(reversed(waiting.values()))[: None if everything else WORK_SHOWN_PER_GRAPH]
    for work in shown:
        purpose = "go on with" if work.state == "failed" or work.path_change else "answer"
        terminal.line((f"  To {purpose} ", "dim"), (work.work_id, "bold"))
        print_questions_and_commands(work, None if everything else DETAIL_CHARS, "    ")
    if len(shown) < len(waiting):
        terminal.left_out("more that waits for a person (--all or graphfold inbox lists it)")


def _print_entry(entry: HistoryEntry, chars: int | None) -> None:
    subject = "" if entry.work_id is None else f"{entry.work_id}: "
    note = terminal.clip(entry.note, chars)
    terminal.line(f"  {subject}{entry.title.lower()} at {utc(entry.time)} {note}")


def _pruned(log: EventLog) -> list[dict[str, object]]:
    return [{"graph_id": each, **msgspec.structs.asdict(by)} for each, by in log.pruned_graphs()]


def _print_pruned(log: EventLog, count: int, everything: bool) -> None:
    terminal.heading(terminal.plural(count, "pruned graph"))
    shown = list(islice(log.pruned_graphs(), None if everything else WORK_SHOWN_PER_GRAPH))
    terminal.table(("graph", "pruned"), [(each, by.describe()) for each, by in shown])
    if count > len(shown):
        terminal.left_out(f"{count - len(shown):,} more (--all lists them)")


def _print_overview(log: EventLog, graphs: list[Listed]) -> None:
    shown = [graph_status(log, g, WORK_SHOWN_PER_GRAPH) for g, *_ in graphs[:GRAPHS_SHOWN]]
    terminal.heading(terminal.plural(len(graphs), "graph"))
    terminal.table(
        ("graph", "state", "last event", "work"),
        [(g.graph_id, label(g), utc(g.time), tally(g)) for g in shown],
    )
    if rest := graphs[GRAPHS_SHOWN:]:
        unsettled = sum(each.is_unsettled for each in rest)
        failed = sum(each.has_failed_work for each in rest)
        terminal.left_out(
            f"{len(rest):,} more, {unsettled:,} of them with work that runs or waits "
            + (f"and {failed:,} with failed work " if failed else "")
            + "(--all lists them)"
        )
    for graph in shown:
        if (
            graph.supervisor
            or graph.erasures
            or graph.counts.keys() & {"failed", "running", "pending"}
        ):
            _print_graph(graph, False, "--graph lists more")
