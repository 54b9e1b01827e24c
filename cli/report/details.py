"""What the side panel says of each item: its status at each position, its runs and its events."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from copy import copy
from functools import partial
from typing import Any, NamedTuple, cast

import msgspec

from ...eventlog import events as ev
from ...eventlog.events import HOST_PROMPT
from ...eventlog.payloads import decode_value, digest
from ...projections.content.erased import unless_erased
from ...projections.content.failures import ReadPayload, encode_failure
from ...projections.content.timeline import holds_error, kind_of
from ...projections.content.values import args_of, instruction_of, prompt_of, read_failure
from ...projections.content.work import look_up_error
from ...projections.explain.commands import shell_command
from ...projections.explain.entries import HistoryEntry
from ...projections.explain.history import GraphHistory
from ...projections.explain.path_changes import places_of_asks
from ...projections.explain.steps import is_remembered
from ...projections.explain.why import input_name, result_of, terms_of, with_members
from ...projections.explain.wording import amounts, utc
from ...projections.explain.work_status import WorkStatus, needs_a_person, work_status
from ...projections.state.deferrals import WorkProgress
from ...projections.state.inputs import claimed_inputs
from ...projections.state.nodes import Claim, Journal, Node, Ref
from ...projections.state.phases import State
from ..terminal import clip
from .texts import FullText, Priority, StringNumbers, Texts, error_content, value_content

# The page names no path, since it is passed around.
LOG = "LOG"
# Of each kind of event, an item shows its share of these within the bounds, and then the latest.
# Of steps it shows only the latest.
LINE_BUDGET = 100_000
MIN_LINES, MAX_LINES = 20, 1_000
MAX_INPUTS = 50
MAX_REMARK = 2_000

# An entry, and the event whose content belongs to it.
_EntryWithEvent = tuple[HistoryEntry, ev.Event | None]

_JOINS = ("join", "group")
PROGRESS_KINDS = ("emitted", "partial", "noted")
# What people are asked, and why their answer did not fit. An event may have none.
_ASKING_KINDS = ("wait_opened", "path_changed", "answer_set_aside")
# The events whose content is a value.
_VALUE_KINDS = {
    **dict.fromkeys(("completed", "skipped", "answered", *_ASKING_KINDS), Priority.RESULT),
    **dict.fromkeys(("posted", "received"), Priority.RESULT),
    **dict.fromkeys(("step_ended", "step_resolved", "inherited"), Priority.PROMPT),
    **dict.fromkeys(PROGRESS_KINDS, Priority.PROGRESS),
}


class TitledText(NamedTuple):
    """A question, or a text that goes with one."""

    title: str
    text: int | None


class CommandLine(NamedTuple):
    when: str
    line: str


class Row(NamedTuple):
    """An item from `position` on.

    `detail` and `notes` number phrases, `run` a run, and the others texts.
    """

    position: int
    look: str
    state: State
    attempts: int
    detail: int
    error: int | None
    output: int | None
    run: int | None
    usage: str
    questions: tuple[TitledText, ...]
    commands: tuple[CommandLine, ...]
    notes: tuple[int, ...]


class Version(NamedTuple):
    """What the item was asked to do, from `position` on."""

    position: int
    terms: str
    instruction: int | None
    args: int | None
    item: int | None


class InputText(NamedTuple):
    name: str
    text: int | None


class RunTexts(NamedTuple):
    prompt: int
    inputs: list[InputText]
    more_inputs: int


class StepFacts(NamedTuple):
    """`children` numbers those of a call that the page draws, out of `called`.

    `args` is the text of its arguments, where `log_args` stored them.
    """

    name: str
    took: float | None
    tries: int | None
    children: list[int]
    called: int
    args: int | None


class Line(NamedTuple):
    """An entry of the history, with the number of its text.

    `changes` has each field that a redo changed, with the texts of its old and its new value.
    """

    position: int
    time: float
    kind: str
    work_id: str | None
    title: str
    remark: str
    category: str
    text: int | None
    step: StepFacts | None
    changes: list[tuple[str, int, int]]


def look_of(row: WorkProgress) -> str:
    """The state, with pending work that waits for a person set apart."""
    return "decision" if needs_a_person(row) else row.state


class Details:
    """Collects the panel's facts about the `shown` work while `history` replays the graph."""

    def __init__(self, history: GraphHistory, shown: dict[str, int], read: ReadPayload) -> None:
        self.texts = Texts()
        self.phrases = StringNumbers()
        self._history = history
        self._state = history.state
        self._read = read
        self._shown = shown
        # Work id → a step's line → what became of it, from each position on.
        self._fates: dict[str, dict[int, list[tuple[int, str]]]] = defaultdict(dict)
        self._versions: dict[str, list[Version]] = defaultdict(list)
        self._latest_versions: dict[str, Node] = {}
        self._runs: dict[str, list[RunTexts]] = defaultdict(list)
        self._lines: dict[str, dict[tuple[str, int], _EntryWithEvent]] = defaultdict(dict)
        self._line_counts: dict[str, Counter[str]] = defaultdict(Counter)
        # The note with a step's arguments: by work and name, and then by the position of its end.
        self._args: dict[tuple[str, str] | int, tuple[int, bytes | None]] = {}
        self._max_lines = min(MAX_LINES, max(MIN_LINES, LINE_BUDGET // max(1, len(shown))))

    def note_version(self, node: Node) -> None:
        """Keeps what the item is asked to do, if that is new."""
        known = self._latest_versions.get(node.work_id)
        if known is not None and known.spec is node.spec and known.item is node.item:
            return
        then = self._latest_versions[node.work_id] = copy(node)
        read, spec = self._read, node.spec
        readers = (partial(instruction_of, then, read), partial(args_of, then, read))
        found = (words, words_erased), (data, data_erased) = [*map(unless_erased, readers)]

        def text(index: int, content: Callable[[Any], FullText]) -> int:
            key = index, digest(msgspec.json.encode(found[index]))  # A redo may leave it as it was.
            return self._text(key, Priority.RESULT, lambda: content(readers[index]()), node.work_id)

        instruction = text(0, FullText) if words or words_erased else None
        has_args = data is not None or (data_erased and not words_erased)
        args = text(1, value_content) if has_args else None
        item = node.item and self._record(node.item.source)
        version = Version(self._state.position, terms_of(spec), instruction, args, item)
        self._versions[node.work_id].append(version)

    def note_run(self, node: Node) -> None:
        then, claim, read = copy(node), cast("Claim", node.claim), self._read
        inputs = claimed_inputs(self._state, claim.event.inputs)
        is_hosts = claim.event.prompt_version == HOST_PROMPT
        source = "as the host rendered it" if is_hosts else "rendered again"

        def load() -> FullText:
            about = f"{source}; it matches the digest in the log"
            return FullText(prompt_of(then, claim, inputs, read), about)

        prompt = self._text(("prompt", claim.position), Priority.PROMPT, load, node.work_id)
        given = [(entry, ref) for entry, ref in with_members(inputs) if entry.role not in _JOINS]
        listed = [
            InputText(input_name(entry.name, entry.key), ref and self._record(ref))
            for entry, ref in given[:MAX_INPUTS]
        ]
        self._runs[node.work_id].append(RunTexts(prompt, listed, len(given) - len(listed)))

    def note_fates(self, node: Node, is_new_run: bool) -> None:
        """No event says that a call has ended, or that a redo has dropped a step."""
        journal, now = self._state.journals.get(node.work_id) or Journal(), dict[int, str]()
        for name, call in journal.calls.items():
            now[call.position] = (
                journal.entries[name].outcome if name in journal.entries else "open"
            )
        for entry, event in self._lines[node.work_id].values() if is_new_run else ():
            name: str | None = getattr(event, "name", None)
            if name and not (
                name in journal.patches if entry.kind == "patched" else is_remembered(journal, name)
            ):
                now[entry.position] = "dropped"
        for position, fate in now.items():
            fates = self._fates[node.work_id].setdefault(position, [])
            if not fates or fates[-1][1] != fate:
                fates.append((self._state.position, fate))

    def note_entry(self, entry: HistoryEntry, event: ev.Event | None) -> None:
        """`event` is the one whose content belongs to the entry, if any."""
        work_id = entry.work_id or ""
        counts = self._line_counts[work_id]
        limit = MIN_LINES if entry.kind in PROGRESS_KINDS else self._max_lines
        place = (
            counts[entry.kind] % limit if hasattr(event, "name") else min(counts[entry.kind], limit)
        )
        self._lines[work_id][entry.kind, place] = entry, event
        counts[entry.kind] += 1
        if isinstance(event, ev.StepEnded) and (note := self._args.get((work_id, event.name))):
            self._args[entry.position] = note
        elif isinstance(event, ev.RuntimeEvent) and event.facet == "noted":
            note = entry.position, event.payload
            match unless_erased(lambda: decode_value(self._read(*note)))[0]:
                case {"step": str(name), "args": _}:
                    self._args[work_id, name] = note
                case _:
                    pass

    def line(self, entry: HistoryEntry, event: ev.Event | None) -> Line:
        text = None if event is None else self._content(event, entry.position)
        remark = clip(entry.note, MAX_REMARK)
        position, time, kind, work_id = entry.position, entry.time, entry.kind, entry.work_id
        step, changes = None, list[tuple[str, int, int]]()
        if name := getattr(event, "name", None):
            took, tries = getattr(event, "took", None), getattr(event, "tries", None)
            children: tuple[str, ...] = getattr(event, "children", ())
            drawn = [self._shown[each] for each in children if each in self._shown]
            args = self._logged_args(position, work_id or "")
            step = StepFacts(name, took, tries, drawn, len(children), args)
        if isinstance(event, ev.Redone):
            for change in self._history.redos[position].changes:
                old, new = (
                    self._text(
                        (position, change.field, n),
                        Priority.RESULT,
                        partial(value_content, value),
                        event.work_id,
                    )
                    for n, value in enumerate((change.old, change.new))
                )
                changes.append((change.field, old, new))
        return Line(
            position, time, kind, work_id, entry.title, remark, entry.category, text, step, changes
        )

    def row(self, node: Node, progress: WorkProgress) -> Row:
        status = work_status(self._state, progress, self._read, LOG)
        detail = "" if status.state == "failed" else clip(status.detail, MAX_REMARK)
        result = result_of(node)
        return Row(
            self._state.position,
            look_of(progress),
            status.state,
            status.attempts,
            self.phrases[detail],
            self._error(node) if status.error else None,
            result and self._record(result),
            len(self._runs[node.work_id]) - 1 if node.claim else None,
            amounts(status.usage),
            tuple(self._questions(status)),
            tuple(CommandLine(status.advice.get(line, ""), line) for line in status.commands),
            tuple(self.phrases[note] for note in status.notes),
        )

    def of_work(self, node: Node) -> dict[str, object]:
        """What does not change with the position, or carries positions of its own."""
        work_id, spec, item = node.work_id, node.spec, node.item
        request = self._history.request_for(node)
        kept = sorted(self._lines[work_id].values(), key=lambda pair: pair[0].position)
        more = self._line_counts[work_id] - Counter(entry.kind for entry, _ in kept)
        return {
            "id": work_id,
            "agent": spec.agent,
            "isGroup": node.is_group,
            "each": spec.each if node.is_group else None,
            "group": item and spec.work_id,
            "parent": None if item else self._history.adder_of(node),
            "askedBy": request.asker,
            "revision": request.revision,
            "reason": clip(request.reason, MAX_REMARK),
            "versions": self._versions[work_id],
            "runs": self._runs[work_id],
            "lines": [self.line(*pair) for pair in kept],
            "moreLines": more,
            "fates": self._fates[work_id],
            "command": self.why_command(work_id) if more else None,
        }

    def why_command(self, work_id: str) -> str:
        return shell_command("why", LOG, self._state.graph_id, work_id, options={"--all": None})

    def events_command(self, after: int = 0) -> str:
        options = {"--after": str(after), "--json": None} if after else {"--all": None}
        return shell_command("events", LOG, self._state.graph_id, options=options)

    def _text(
        self, key: Hashable, priority: Priority, load: Callable[[], FullText], work_id: str
    ) -> int:
        return self.texts.add(key, priority, load, lambda: self.why_command(work_id))

    def _logged_args(self, position: int, work_id: str) -> int | None:
        note, read = self._args.get(position), self._read
        return note and self._text(
            ("args", note[0]),
            Priority.PROMPT,
            lambda: value_content(decode_value(read(*note))["args"]),
            work_id,
        )

    def _error(self, node: Node) -> int | None:
        load = look_up_error(self._state, node, self._read)
        failure = load()
        key = node.work_id, failure and digest(encode_failure(failure))
        return self._text(key, Priority.ERROR, lambda: error_content(load()), node.work_id)

    def _record(self, ref: Ref) -> int | None:
        return self._content(ref.event, ref.position)

    def _content(self, event: ev.Event, position: int) -> int | None:
        """The text of an event's value or error."""
        payload, read = ev.payload_digest(event), self._read
        work_id: str | None = getattr(event, "work_id", None)
        if holds_error(event):
            if payload is None:
                return None

            def load() -> FullText:
                return error_content(read_failure(read, position, payload))

            def command() -> str:
                return self.why_command(work_id) if work_id else self.events_command(position - 1)

            return self.texts.add((work_id, payload), Priority.ERROR, load, command)
        kind = kind_of(event)
        if work_id is None or kind not in _VALUE_KINDS or (kind in _ASKING_KINDS and not payload):
            return None
        return self._value(position, payload, kind, work_id)

    def _value(self, position: int, payload: bytes | None, kind: str, work_id: str) -> int:
        read = self._read
        return self.texts.add(
            position,
            _VALUE_KINDS[kind],
            lambda: value_content(decode_value(read(position, payload))),
            lambda: self.why_command(work_id),
            searched=kind in ("answered", "skipped", "posted", "received", *_ASKING_KINDS),
        )

    def _questions(self, status: WorkStatus) -> Iterator[TitledText]:
        work_id = status.work_id

        def text(position: int, payload: bytes | None) -> int | None:
            return self._value(position, payload, "wait_opened", work_id) if payload else None

        for question in status.questions:
            wait = self._state.journals[work_id].open_waits[question.name]
            title = f"{wait.name}, asked {utc(wait.since)}"
            yield TitledText(title, text(wait.position, wait.digest))
            if question.schema is not None:
                load = partial(value_content, question.schema)
                schema = self._text(("schema", wait.schema), Priority.RESULT, load, work_id)
                yield TitledText("The answer must fit this JSON Schema", schema)
            if wait.rejected is not None:
                yield TitledText("The last answer was set aside", text(*wait.rejected))
        if status.path_change is not None:
            places = places_of_asks(self._state.journals[work_id])
            for title, place in zip(("The answer was to", "It now asks"), places, strict=False):
                yield TitledText(title, text(*place))
