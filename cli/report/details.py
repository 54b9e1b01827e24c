"""What the report's side panel says of one item, and the texts behind it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import msgspec

from ...eventlog import events as ev
from ...eventlog.payloads import decode_value
from ...projections.content.failures import ReadPayload, decode_failure
from ...projections.state.nodes import Node

# The page's texts share this many characters, each getting an equal part within the bounds.
TEXT_BUDGET = 8_000_000
MIN_TEXT, MAX_TEXT = 200, 10_000
# Of each kind of event an item shows this many, and then only the latest.
MAX_ENTRIES = 20

_CAUSES: dict[ev.RearmCause, str] = {
    "failed": "in an error",
    "timeout": "in a timeout",
    "lost": "with its process",
    "interrupted": "in an interruption",
    "undispatched": "before it reached the executor",
}

TextKind = Literal["instruction", "args", "value", "error"]


class Text(NamedTuple):
    """`cut` counts the characters that are left out between `start` and `end`."""

    start: str
    cut: int = 0
    end: str = ""


class Texts:
    """Texts by number. They are read last, once it is known how many share the page."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[TextKind, int, bytes], int] = {}

    def number(self, kind: TextKind, position: int, payload: bytes | None) -> int | None:
        if payload is None:
            return None
        return self._numbers.setdefault((kind, position, payload), len(self._numbers))

    def load(self, read: ReadPayload) -> list[Text]:
        limit = min(MAX_TEXT, max(MIN_TEXT, TEXT_BUDGET // max(1, len(self._numbers))))
        return [
            _cut(_text(kind, read(position, payload) or b"null"), limit)
            for kind, position, payload in self._numbers
        ]


class Entry(NamedTuple):
    """`attempt` is 0 for an event that belongs to none."""

    position: int
    kind: str
    remark: str
    attempt: int = 0
    payload: bytes | None = None


class Asked(NamedTuple):
    by: str
    revision: int
    reason: str


class Diary:
    """The events of each shown item, in words, and who asked for it."""

    def __init__(self, shown: Collection[str]) -> None:
        self.asked: dict[str, Asked] = {}
        self.entries: dict[str, dict[tuple[str, int], Entry]] = defaultdict(dict)
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._shown = shown
        self._staged: list[ev.WorkAdded | ev.WorkStopped] = []
        self._turns: set[str] = set()

    def apply(self, event: ev.Event, position: int) -> None:
        if isinstance(event, ev.WakeAttemptBegun):
            self._turns.add(event.attempt_id)
        elif isinstance(event, ev.WorkAdded | ev.WorkStopped):
            self._staged.append(event)
        elif isinstance(event, ev.ScheduleUpdated):
            self._updated(event, position)
        elif not isinstance(event, ev.OperatorProvisioned | ev.ItemAdded):
            payload = None if isinstance(event, ev.IntentClaimed) else ev.payload_digest(event)
            attempt: int = getattr(event, "attempt", 0)
            entry = Entry(position, kind_of(event), _remark(event), attempt, payload)
            self._add(getattr(event, "work_id", ""), entry)

    def _updated(self, event: ev.ScheduleUpdated, position: int) -> None:
        source = event.source
        if source.turn_id in self._turns:
            by = "the supervisor"
        elif source.session_id == "host":
            by = "the host"
        else:
            by = f"session {source.session_id}, run {source.run_id}"
        if event.by and by != f"the {event.by}":
            by = f"{event.by}, through {by}"
        staged, self._staged = self._staged, []
        for part in staged:
            if isinstance(part, ev.WorkStopped):
                cause = part.cause and f"along with {part.cause}"
                remark = _joined(f"by {by}", cause, part.reason)
                self._add(part.work_id, Entry(position, "work_stopped", remark))
                continue
            self.asked[part.work_id] = Asked(by, event.revision, event.reason)
            if part.replaces is not None:
                self._add(part.replaces, Entry(position, "replaced", f"by {part.work_id}"))

    def _add(self, work_id: str, entry: Entry) -> None:
        if work_id in self._shown:
            counts = self.counts[work_id]
            self.entries[work_id][entry.kind, min(counts[entry.kind], MAX_ENTRIES)] = entry
            counts[entry.kind] += 1


def kind_of(event: ev.Event) -> str:
    return event.facet if isinstance(event, ev.RuntimeEvent) else ev.tag_of(event)


def work_details(
    node: Node, rows: Sequence[object], diary: Diary, texts: Texts
) -> dict[str, object]:
    spec, item = node.spec, node.item
    entries = sorted(diary.entries[node.work_id].values(), key=lambda entry: entry.position)
    return {
        "id": node.work_id,
        "agent": spec.agent,
        "each": spec.each,
        "group": item and spec.work_id,
        "key": item and item.key,
        "asked": diary.asked[spec.work_id],
        "options": _options(spec),
        "instruction": texts.number("instruction", node.spec_position, spec.payload),
        "args": texts.number("args", node.spec_position, spec.payload),
        "item": item and texts.number("value", item.source.position, item.source.event.payload),
        "rows": rows,
        "entries": [
            (*entry[:-1], texts.number(_text_kind(entry.kind), entry.position, entry.payload))
            for entry in entries
        ],
        "moreEntries": diary.counts[node.work_id] - Counter(entry.kind for entry in entries),
    }


def _options(spec: ev.WorkAdded) -> str:
    return _joined(
        spec.replaces and f"replaces {spec.replaces}",
        spec.operator and f"follow-up on the operator of {spec.operator}",
        spec.join == "all_settled" and "runs even if inputs fail",
        spec.approval and "needs approval",
        spec.retry and f"up to {spec.retry.attempts} attempts",
        spec.timeout is not None and f"timeout {spec.timeout:g} s",
        spec.replay == "confirm" and "a replay must be confirmed",
    )


def _remark(event: ev.Event) -> str:
    match event:
        case ev.Decision():
            return _joined(event.by and f"by {event.by}", event.reason)
        case ev.IntentClaimed():
            return f"run {event.run_id}"
        case ev.AttemptBegun():
            return _joined(event.version and f"host version {event.version}")
        case ev.AttemptRearmed():
            delay = event.delay > 0 and f"retry after {event.delay:.3g} s"
            return _joined(_CAUSES[event.cause], delay)
        case ev.RuntimeEvent():
            return _joined(event.key and f"key {event.key}")
        case ev.ClaimCancelled():
            return event.reason
        case _:
            return ""


def _joined(*parts: str | Literal[False] | None) -> str:
    return " · ".join(part for part in parts if part)


def _text_kind(event_kind: str) -> TextKind:
    return "value" if event_kind in ("emitted", "partial", "noted", "completed") else "error"


def _text(kind: TextKind, payload: bytes) -> str:
    if kind == "error":
        failure = decode_failure(payload)
        return f"{failure}\n\n{failure.traceback}".rstrip()
    value = decode_value(payload)
    if kind != "value":
        value = value[0] if kind == "instruction" else value[1]
    if isinstance(value, str):
        return value
    return "" if value is None else msgspec.json.format(msgspec.json.encode(value)).decode()


def _cut(text: str, limit: int) -> Text:
    if len(text) <= limit:
        return Text(text)
    # The end of a traceback or of an answer often matters most.
    end = limit // 4
    return Text(text[: limit - end], len(text) - limit, text[-end:])
