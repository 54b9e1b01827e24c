"""The commands by which a person steers work: each is one method of `Graph`."""

from functools import partial
from typing import Annotated

import msgspec
from msgspec import UNSET
from typer import Argument, Option

from ..actors.protocol.commands import Append
from ..actors.protocol.work import Retry, Stop, check_author
from ..eventlog import GraphError
from ..eventlog.events import CancelRequested
from ..eventlog.limits import invalid
from ..projections.content.work import open_questions
from ..projections.explain.answers import held_answers
from ..projections.explain.graphs import own_work
from ..projections.explain.path_changes import if_accepted, last_change
from ..projections.explain.wording import some_names
from ..projections.state.checks.erasure import is_unfinished
from ..projections.state.graph import GraphState, find_work
from ..projections.state.nodes import Journal
from ..projections.state.phases import MEANINGS
from .options import AsText, OwnWork, Value, WorkId
from .runs import or_in_bulk
from .writing import GraphChange, changes_a_graph, parse_json, value_of

WorkIds = Annotated[list[str], Argument(metavar="WORK...", help="The ids of the work.")]
Name = Annotated[str, Argument(metavar="NAME", help="The name that the run waits for.")]
Early = Annotated[bool, Option("--early", help="Send it though the run has not asked for it yet.")]
Error = Annotated[str | None, Option(metavar="TEXT", help="It failed, with this error.")]
Step = Annotated[str | None, Option(metavar="NAME", help="This step, and not the whole run.")]
Cascade = Annotated[bool, Option("--cascade", help="Also stop all that depends on it.")]
Limits = Annotated[
    list[str], Argument(metavar="NAME=LIMIT...", help="Such as usd=5, or usd=none to lift it.")
]
Instruction = Annotated[str | None, Option(metavar="TEXT", help="A new instruction.")]
Args = Annotated[str | None, Option(metavar="JSON", help="New args.")]
NewRetry = Annotated[
    str | None, Option(metavar="JSON", help='Such as {"attempts": 3}, or null for no retries.')
]
Timeout = Annotated[str | None, Option(metavar="SECONDS", help="A new timeout, or none.")]
FromStep = Annotated[str | None, Option(metavar="NAME", help="Keep the steps before this one.")]
Downstream = Annotated[bool, Option(help="Whether what read its result runs again too.")]


@changes_a_graph
def approve(change: GraphChange, work: WorkId) -> None:
    """Let work that waits for approval run."""
    change.graph.approve(work, **change.author)
    change.report(f"Approved {work}.", work_id=work)


@changes_a_graph
def reject(change: GraphChange, work: WorkId) -> None:
    """Refuse approval, which stops the work."""
    change.graph.reject(work, **change.author)
    change.report(f"Rejected {work}.", starts_work=False, work_id=work)


@changes_a_graph
def send(
    change: GraphChange,
    work: WorkId,
    name: Name,
    value: Value = None,
    as_text: AsText = False,
    early: Early = False,
) -> None:
    """Answer a run's open question. With no VALUE, the answer is null."""
    answer = value_of(value, as_text)
    if not early:
        change.read(partial(_require_question, work, name))
    change.graph.send(work, name, None if answer is UNSET else answer, **change.author)
    change.report(f"Sent {name} to {work}.", work_id=work, name=name)


@or_in_bulk
@changes_a_graph
def retry(change: GraphChange, work: OwnWork = None) -> None:
    """Run failed work again. Its finished steps are kept."""
    work = work or change.read(own_work)
    change.graph.retry(work, **change.author)
    change.report(f"{work} will be tried again.", work_id=work)


@changes_a_graph
def redo(
    change: GraphChange,
    work: WorkId,
    instruction: Instruction = None,
    args: Args = None,
    retry: NewRetry = None,
    timeout: Timeout = None,
    from_step: FromStep = None,
    downstream: Downstream = True,
) -> None:
    """Run work again that has ended, or whose path changed. What is not given is kept."""
    answers = partial(held_answers, work_id=work)
    before = change.read(answers)
    change.graph.redo(
        work,
        instruction=UNSET if instruction is None else instruction,
        args=UNSET if args is None else parse_json(args, "--args", "Quote it for the shell."),
        retry=UNSET if retry is None else _retry_of(retry),
        timeout=UNSET if timeout is None else _number_or_none(timeout, "--timeout"),
        from_step=from_step,
        downstream=downstream,
        **change.author,
    )
    after = change.read(answers)
    dropped = [name for position, name in before.items() if position not in after]
    start = "from the start" if from_step is None else f"from {from_step}"
    lost = f" That drops what was answered to {some_names(dropped)}." if dropped else ""
    change.report(f"{work} will run again {start}.{lost}", work_id=work, dropped_answers=dropped)


@or_in_bulk
@changes_a_graph
def confirm(change: GraphChange, work: OwnWork = None) -> None:
    """Let a run or step with an unknown outcome go again, or accept a changed path."""
    work = work or change.read(own_work)
    changed = change.read(lambda state: last_change(state, find_work(state, work)))
    change.graph.confirm_replay(work, **change.author)
    change.report(
        f"Confirmed that {work} may go again."
        if changed is None
        else f"Accepted the new path of {work}: {if_accepted(changed[0])}.",
        work_id=work,
        path_accepted=changed is not None,
    )


@changes_a_graph
def resolve(
    change: GraphChange,
    work: WorkId,
    value: Value = None,
    as_text: AsText = False,
    error: Error = None,
    step: Step = None,
) -> None:
    """Record how an interrupted run or step really ended: with a VALUE, or with --error."""
    if (value is None) == (error is None):
        raise GraphError("invalid_argument", "give either its result as VALUE, or --error.")
    change.graph.resolve(work, value_of(value, as_text), error, step=step, **change.author)
    what = work if step is None else f"step {step} of {work}"
    change.report(f"Resolved {what}.", work_id=work, step=step)


@or_in_bulk
@changes_a_graph
def cancel(change: GraphChange, work: OwnWork = None) -> None:
    """Cancel a run, which may then clean up. To end it at once, use stop."""
    work = work or change.read(own_work)
    has_ended = not change.read(lambda state: is_unfinished(state, find_work(state, work)))
    change.write(Append(CancelRequested(work, *check_author(**change.author))))
    sentence = f"{work} has already ended." if has_ended else f"Asked {work} to cancel."
    change.report(sentence, starts_work=not has_ended, work_id=work, had_ended=has_ended)


@changes_a_graph
def stop(change: GraphChange, works: WorkIds, cascade: Cascade = False) -> None:
    """Stop work for good. To hold a whole graph for a while, use pause."""
    stops = [Stop(work, change.author["reason"], cascade) for work in works]
    update = change.graph.schedule_update(stop=stops, **change.author)
    change.report(
        f"Stopped {', '.join(works)}. Work that had completed keeps its result."
        if update.created
        else f"Already stopped: {', '.join(works)}.",
        starts_work=False,
        work_ids=works,
        revision=update.revision,
        created=update.created,
    )


@changes_a_graph
def pause(change: GraphChange) -> None:
    """Pause a graph, and interrupt what runs. Only wake lifts this."""
    change.graph.stop(**change.author)
    change.report(f"Paused graph {change.graph.id}.", starts_work=False)


@changes_a_graph
def wake(change: GraphChange) -> None:
    """Lift a pause and start a drive. A supervisor that is out of turns gets more."""
    change.graph.wake(**change.author)
    change.report(f"Woke graph {change.graph.id}.")


@changes_a_graph
def budget(change: GraphChange, limits: Limits) -> None:
    """Set or lift limits on a graph's spending. Those that are not named stay."""
    amounts: dict[str, float | None] = {}
    for pair in limits:
        name, _, limit = pair.rpartition("=")
        if not name or name in amounts or name in ("self", *change.author):
            raise invalid("a limit", pair, "each amount once, as in usd=5 or usd=none")
        amounts[name] = _number_or_none(limit, f"the limit of {name!r}")
    change.graph.set_budget(**amounts, **change.author)
    change.report(
        f"Set the budget of graph {change.graph.id}: {', '.join(limits)}.", limits=amounts
    )


def _require_question(work_id: str, name: str, state: GraphState) -> None:
    """A mistyped name would be kept as an early answer. The store judges all other cases."""
    node, journal = find_work(state, work_id), state.journals.get(work_id) or Journal()
    names = [wait.name for wait in open_questions(state, node)]
    known = names, journal.entries, journal.early_answers, journal.given_up
    has_ended = MEANINGS[node.phase].moved_by == "nothing"
    if not (node.is_group or has_ended or any(name in table for table in known)):
        raise GraphError(
            "question_not_open",
            f"work {work_id!r} has no open question {name!r}. "
            + (f"Open: {', '.join(map(repr, names))}. " if names else "None is open. ")
            + "To answer before it is asked, add --early.",
        )


def _retry_of(text: str) -> Retry | None:
    try:
        return msgspec.json.decode(text, type=Retry | None)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise invalid("--retry", text, f'JSON such as {{"attempts": 3}} ({error})') from None


def _number_or_none(text: str, what: str) -> float | None:
    if text.lower() in ("none", "null"):
        return None
    try:
        return float(text)
    except ValueError:
        raise invalid(what, text, "a number such as 2.5, or none") from None
