"""`graphfold why`."""

from collections.abc import Sequence

from ..eventlog.events import RunStarted
from ..eventlog.jsonlines import json_text
from ..projections.content.erased import erased_note
from ..projections.explain.graphs import latest_graph, own_work, require_graph
from ..projections.explain.redos import RedoSummary
from ..projections.explain.steps import Step
from ..projections.explain.why import (
    AttemptSummary,
    Explanation,
    RunSummary,
    explain_work,
    input_name,
)
from ..projections.explain.wording import amounts, joined, kind_of_value, utc
from ..projections.state.graph import GraphState
from ..projections.state.load import load_graph
from . import terminal
from .events import print_event
from .exits import reading
from .options import AsJson, Everything, GraphId, Log, OwnWork
from .status import print_notes, print_questions_and_commands

ROWS_SHOWN = 30
TEXT_CHARS = 2000
STEP_CHARS = 200
_UNTAKEN = {"yet": "not taken yet", "ever": "never taken"}


def why(
    path: Log,
    graph: GraphId,
    work: OwnWork = None,
    everything: Everything = False,
    as_json: AsJson = False,
) -> None:
    """Who asked for an item, what it read and was told, and how it went."""
    with reading(path, None, as_json) as log:
        # With WORK, a run's id means its first graph, which has no other name.
        graph = graph if work else latest_graph(log, graph)
        require_graph(log, graph)
        is_run = RunStarted in map(type, next(log.frames(graph)).events)
        state = load_graph(log, graph) if is_run else GraphState(graph)
        found = explain_work(log, graph, work or own_work(state))
        if as_json:
            terminal.json_line(found)
            return
        _Printer(everything, has_prompt=state.run is None).print(found)
        if state.next_graph is not None:
            terminal.heading("It ended with run.again", f", and went on as {state.next_graph}.")


class _Printer:
    def __init__(self, everything: bool, has_prompt: bool) -> None:
        self._everything = everything
        self._has_prompt = has_prompt
        self._rows = None if everything else ROWS_SHOWN
        self._chars = None if everything else TEXT_CHARS

    def print(self, found: Explanation) -> None:
        status, request = found.status, found.request
        terminal.line(
            (f"Work {found.work_id}", "bold"),
            f" of graph {found.graph_id}, agent {status.agent}: ",
            terminal.state(status.state),
        )
        if status.detail:
            terminal.line("  ", terminal.clip(status.detail, self._chars))
        print_notes(status)
        print_questions_and_commands(status, self._chars)
        if status.usage:
            terminal.line(f"  usage: {amounts(status.usage)}")
        terminal.heading("Asked for", f" by {request.asker}")
        terminal.line(
            f"  in revision {request.revision}, at position {request.position}, {utc(request.time)}"
        )
        self._text("reason", request.reason)
        if found.redos:
            terminal.heading("As last redone")
        if found.terms:
            terminal.line(f"  terms: {found.terms}")
        if gone := [part for part in ("instruction", "args") if part in found.erased]:
            terminal.line(f"  {' and '.join(gone)}: {erased_note(found.erased[gone[0]])}")
            if len(gone) == 1:
                terminal.line("  The other is still stored, since other work shares it.")
        self._text("instruction", found.instruction)
        self._text("args", "" if found.args is None else json_text(found.args))
        if found.causes:
            terminal.heading("Causes", ", nearest first")
            self._table(
                ("steps back", "cause", "state", "asked for by"),
                [
                    (
                        str(cause.depth),
                        f"{cause.work_id} {cause.relation} {cause.leads_to}",
                        terminal.state(cause.state),
                        f"{cause.request.asker}, revision {cause.request.revision}",
                    )
                    for cause in found.causes
                ],
            )
        if found.decisions:
            terminal.heading("Decisions")
            self._table(
                ("position", "time", "decision"),
                [
                    (
                        str(e.position),
                        utc(e.time),
                        terminal.clip(
                            f"{e.title} {e.note}" if e.by else joined(e.title, e.note), self._chars
                        ),
                    )
                    for e in found.decisions
                ],
            )
        for redo in found.redos:
            self._redo(redo)
        for run in found.runs:
            self._run(run)
        if found.steps:
            self._steps(found.steps)
        if "output" in found.erased:
            terminal.heading("Output", f": {erased_note(found.erased['output'])}")
        elif status.state == "completed" or found.output is not None:
            terminal.heading("Output", f": {kind_of_value(found.output)}")
            output = found.output if isinstance(found.output, str) else json_text(found.output)
            terminal.quote(terminal.clip(output, self._chars))
        self._events(found)

    def _run(self, run: RunSummary) -> None:
        terminal.heading(f"Run {run.run_id}", f", claimed at position {run.position}")
        self._table(
            ("input", "role", "from", "position", "record"),
            [
                (
                    input_name(read.name, read.key),
                    read.role,
                    read.work_id or "",
                    str(read.position or ""),
                    read.record_id or "",
                )
                for read in run.inputs
            ],
        )
        source = "as the host rendered it" if run.prompt_is_hosts else "rendered again"
        if not (self._has_prompt or self._everything):
            pass  # A function is given its argument, and no prompt.
        elif run.erased is None:
            terminal.line(f"  prompt ({source}; it matches the claim's digest):")
            terminal.quote(run.prompt)
        else:
            terminal.line(f"  prompt: it, or what it quotes, was {erased_note(run.erased)}")
        self._table(
            ("attempt", "began", "took", "version", "outcome"),
            [self._attempt(attempt) for attempt in run.attempts],
        )
        for attempt in run.attempts if self._everything else run.attempts[-1:]:
            traceback = (attempt.traceback or "").rstrip("\n")
            self._text(f"traceback of attempt {attempt.attempt}", traceback)

    def _redo(self, redo: RedoSummary) -> None:
        by = "" if redo.by is None else f" by {redo.by}"
        terminal.heading("Redone", f"{by} at position {redo.position}: {redo.summary}")
        for change in redo.changes:
            for label, value in (("was", change.old), ("became", change.new)):
                self._text(f"{change.field} {label}", json_text(value))

    def _steps(self, steps: list[Step]) -> None:
        """The latest are those that tell where the run stands."""
        shown = steps if self._everything else steps[-ROWS_SHOWN:]
        earlier = len(steps) - len(shown)
        terminal.heading("Steps", f", after {earlier:,} more (--all lists them)" if earlier else "")
        terminal.table(
            ("name", "kind", "outcome", "position", "began", "took", "tries", "detail"),
            [
                (
                    step.name,
                    step.kind,
                    _outcome(step),
                    str(step.position),
                    "-" if step.started is None else utc(step.started),
                    "-" if step.took is None else f"{step.took:.3f} s",
                    str(step.tries or "-"),
                    self._step_detail(step),
                )
                for step in shown
            ],
        )

    def _step_detail(self, step: Step) -> str:
        def clipped(text: str) -> str:
            return terminal.clip(text, None if self._everything else STEP_CHARS)

        has_value = step.outcome in ("done", "set_aside") and step.kind in (
            "step",
            "answer",
            "message",
        )
        is_late = step.given_up and (has_value or step.outcome == "failed")
        return joined(
            step.ask is not None and f"asked {clipped(json_text(step.ask))}",
            step.schema is not None and f"schema {clipped(json_text(step.schema))}",
            is_late and f"its {'result' if has_value else 'error'} is kept, but not used",
            has_value and not step.erased and clipped(json_text(step.value)),
            step.error and clipped(step.error),
            step.erased and erased_note(step.erased),
            step.by and f"by {step.by}",
            clipped(step.reason),
            step.rejected and f"does not fit: {clipped(step.rejected)}",
            step.next_try is not None and f"next try at {utc(step.next_try)}",
            step.from_call is not None and f"true from its call {step.from_call} on",
            step.deadline is not None and f"due {utc(step.deadline)}",
            clipped(", ".join(step.children)),
            bool(step.spent) and f"spent {amounts(step.spent)}",
            step.started is None and f"logged {utc(step.time)}",
        )

    def _attempt(self, attempt: AttemptSummary) -> Sequence[terminal.Part]:
        took = "" if attempt.ended is None else f"{attempt.ended - attempt.began:.3f} s"
        outcome = attempt.outcome + (f": {attempt.error}" if attempt.error else "")
        return (
            str(attempt.attempt),
            utc(attempt.began),
            took,
            attempt.version or "-",
            terminal.clip(outcome, self._chars),
        )

    def _events(self, found: Explanation) -> None:
        terminal.heading("Events")
        events, half = found.events, ROWS_SHOWN // 2
        skipped = 0 if self._everything else max(0, len(events) - ROWS_SHOWN)
        for event in events[:half]:
            print_event(event, self._everything)
        if skipped:
            terminal.left_out(f"{skipped:,} more (--all lists them)")
        for event in events[half + skipped :]:
            print_event(event, self._everything)

    def _text(self, label: str, text: str) -> None:
        if text:
            terminal.line(f"  {label}:")
            terminal.quote(terminal.clip(text, self._chars))

    def _table(self, header: Sequence[str], rows: Sequence[Sequence[terminal.Part]]) -> None:
        shown = rows[: self._rows]
        terminal.table(header, shown)
        if len(shown) < len(rows):
            terminal.left_out(f"{len(rows) - len(shown):,} more (--all lists them)")


def _outcome(step: Step) -> str:
    if step.outcome == "set_aside":
        return "set aside"
    is_between_tries = step.outcome == "open" and step.tries > 0
    words = [
        "given up" if step.given_up else "between tries" if is_between_tries else step.outcome,
        step.outcome_unknown and "effect unknown",
        step.stands and "stands",
        step.untaken and not step.given_up and _UNTAKEN[step.untaken],
        not step.kept and "since dropped",
    ]
    return ", ".join(word for word in words if isinstance(word, str))
