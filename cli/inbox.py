"""`graphfold inbox`."""

import msgspec

from ..projections.explain.status import Inbox, graphs_with_inbox, inbox_of
from ..projections.explain.wording import amounts
from ..projections.explain.work_status import WorkStatus
from . import terminal
from .exits import reading
from .options import AsJson, Everything, Log, OnlyGraph
from .status import print_notes, print_questions_and_commands

ASK_CHARS = 2000


def inbox(
    path: Log, graph: OnlyGraph = None, everything: Everything = False, as_json: AsJson = False
) -> None:
    """Everything that waits for a person, with the command that answers it."""
    with reading(path, graph, as_json) as log:
        graph_ids = graphs_with_inbox(log) if graph is None else [graph]
        # One graph is in memory at a time.
        inboxes = (found for each in graph_ids if (found := inbox_of(log, each)).work)
        if as_json:
            encoded = [msgspec.Raw(msgspec.json.encode(found)) for found in inboxes]
            terminal.json_line({"graphs": encoded})
            return
        count = sum(_print(found, None if everything else ASK_CHARS) for found in inboxes)
        waiting = f"{count:,} {'thing waits' if count == 1 else 'things wait'}"
        terminal.line(f"{waiting if count else 'Nothing waits'} for a person.")


def _print(found: Inbox, chars: int | None) -> int:
    """Returns how many things it listed. A spent budget is one, whatever it holds up."""
    paused = " (paused: nothing starts until it is woken)" if found.paused else ""
    terminal.line((f"Graph {found.graph_id}", "bold"), paused)
    own = [work for work in found.work if work.questions or not _is_over_budget(work)]
    for work in own:
        terminal.line("  ", (work.work_id, "bold"), f", agent {work.agent}: {work.detail}")
        print_notes(work, "    ")
        print_questions_and_commands(work, chars, "    ")
    held = list(filter(_is_over_budget, found.work))
    if held and not held[0].commands:  # A budget on its labels, which no command sets.
        terminal.line(f"  {held[0].detail}; it holds {terminal.plural(len(held), 'item')}")
    elif held:
        usage = amounts(found.usage, found.budget)
        terminal.line(f"  budget_exhausted: {usage}; it holds {terminal.plural(len(held), 'item')}")
        terminal.line("    ", held[0].commands[-1])
    terminal.line()
    return len(own) + bool(held)


def _is_over_budget(work: WorkStatus) -> bool:
    return work.deferred is not None and work.deferred.reason == "budget_exhausted"
