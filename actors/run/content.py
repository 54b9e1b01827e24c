"""What an attempt is and what it may read: from the log, or from a copy."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, TypeVar, cast

import msgspec

from ...projections.content import values
from ...projections.content.failures import Failure, ReadPayload
from ...projections.content.journal import read_journal
from ...projections.state.nodes import Journal
from ..protocol.messages import Task

T = TypeVar("T")


class Identity(msgspec.Struct, frozen=True, gc=False):
    graph_id: str
    work_id: str
    agent: str
    operator_id: str
    session_id: str
    intent_id: str
    turn_id: str
    run_id: str
    attempt: int
    timeout: float | None
    # What its idempotency keys are made from.
    key_seed: tuple[object, ...] = ()
    may_start_again: bool = True


def identity_of(task: Task) -> Identity:
    claimed = task.claim.event
    return Identity(
        task.graph_id,
        claimed.work_id,
        task.spec.agent,
        claimed.operator_id,
        claimed.session_id,
        claimed.intent_id,
        claimed.turn_id,
        claimed.run_id,
        task.attempt,
        task.timeout,
        task.key_seed,
        task.may_start_again,
    )


class ContentSource(msgspec.Struct, frozen=True):
    """The task, or for a run that has no log at hand its parts by name."""

    parts: Task | dict[str, Any]
    read: ReadPayload
    # What the work had done when the attempt began.
    journal: Journal | None = None

    def copy(self) -> "ContentSource":
        """One that can be pickled."""
        payloads: dict[int, bytes | None] = {}

        def keep(position: int, digest: bytes | None) -> bytes | None:
            return payloads.setdefault(position, self.read(position, digest))

        journal, content = self.journal or Journal(), Content(self)
        entries = [*journal.entries.values(), *journal.retriable.values()]
        for entry in entries:
            read_journal(entry, keep)
        for wait in (*journal.open_waits.values(), *(each.wait for each in entries if each.wait)):
            keep(wait.position, wait.digest)
        names = [name for name, each in vars(Content).items() if isinstance(each, _Part)]
        parts = {name: getattr(content, name) for name in names} | {"inputs": {**content.inputs}}
        return ContentSource(parts, partial(_read_copied, payloads), self.journal)


def _read_copied(payloads: dict[int, bytes | None], position: int, _: bytes | None) -> bytes | None:
    return payloads.get(position)


class _Part(Generic[T]):
    """Read on first use. Python 3.11's `cached_property` would make all runs wait on one lock."""

    def __init__(self, load: Callable[[Task, ReadPayload], T]) -> None:
        self._load = load

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, content: "Content | None", owner: type) -> T:
        if content is None:  # Tools such as `mock.create_autospec` look at the class.
            return cast("T", self)
        parts, read = (source := vars(content)["_source"]).parts, source.read
        value = self._load(parts, read) if isinstance(parts, Task) else parts[self._name]
        return vars(content).setdefault(self._name, value)


def _inputs(task: Task, read: ReadPayload) -> Mapping[str, Any]:
    inputs = task.inputs
    if prefix := _sibling_prefix(task):
        inputs = [
            (msgspec.structs.replace(entry, name=entry.name.removeprefix(prefix)), ref)
            for entry, ref in inputs
        ]
    return values.outputs_of(inputs, read)


def _failures(task: Task, read: ReadPayload) -> dict[str, Failure]:
    found = values.failures_of(task.inputs, read, task.stop_reasons)
    return {name.removeprefix(_sibling_prefix(task)): error for name, error in found.items()}


def _sibling_prefix(task: Task) -> str:
    """A child knows its siblings by the ids that their parent gave them."""
    return "" if task.spec.parent is None else f"{task.spec.parent}/{task.spec.call}/"


class Content:
    """What `Run` and `Activation` give of their work."""

    instruction = _Part(lambda task, read: values.instruction_of(task.node, read))
    args = _Part[Any](lambda task, read: values.args_of(task.node, read))
    # Name in `after` → whole output, for inputs that completed, in order.
    inputs = _Part(_inputs)
    # Name → error, for the inputs of an all_settled join that did not.
    failures = _Part(_failures)
    prompt = _Part(lambda t, read: values.prompt_of(t.node, t.claim, t.inputs, read, t.heads))
    # The value and the key of an item of `each` work.
    item = _Part[Any](lambda t, read: t.node.item and values.value_of(t.node.item.source, read))
    key = _Part(lambda task, _: None if task.node.item is None else task.node.item.key)

    def __init__(self, source: ContentSource) -> None:
        self._source = source
