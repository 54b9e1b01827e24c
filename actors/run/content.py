"""What an attempt is and what it may read: from the log, or from a copy."""

from collections.abc import Mapping
from typing import Any, Protocol, Self

import msgspec

from ...projections.content.failures import Failure, ReadPayload
from ...projections.content.journal import Recorded, read_journal
from ...projections.content.values import (
    args_of,
    failures_of,
    instruction_of,
    outputs_of,
    prompt_of,
    value_of,
)
from ...projections.state.nodes import Entry, Journal, Wait
from ..protocol.messages import Task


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
    )


class Content(Protocol):
    @property
    def instruction(self) -> str: ...
    @property
    def args(self) -> Any: ...
    @property
    def key(self) -> str | None: ...
    @property
    def item(self) -> Any: ...
    @property
    def inputs(self) -> Mapping[str, Any]: ...
    @property
    def failures(self) -> dict[str, Failure]: ...
    @property
    def prompt(self) -> str: ...

    @property
    def journal(self) -> Journal | None:
        """What the work had done when the attempt began."""
        ...

    def recorded(self, entry: Entry) -> Recorded:
        """How a step or wait in the journal ended, with its content."""
        ...

    def asked(self, wait: Wait) -> bytes | None:
        """What people were asked by a wait in the journal."""
        ...

    def may_have_budget(self) -> bool: ...


class LoggedContent(msgspec.Struct, frozen=True):
    """Reads each part from the log when it is asked for."""

    task: Task
    read: ReadPayload

    @property
    def instruction(self) -> str:
        return instruction_of(self.task.node, self.read)

    @property
    def args(self) -> Any:
        return args_of(self.task.node, self.read)

    @property
    def key(self) -> str | None:
        item = self.task.node.item
        return None if item is None else item.key

    @property
    def item(self) -> Any:
        item = self.task.node.item
        return None if item is None else value_of(item.source, self.read)

    @property
    def inputs(self) -> Mapping[str, Any]:
        inputs = self.task.inputs
        if prefix := self._sibling_prefix:
            inputs = [
                (msgspec.structs.replace(entry, name=entry.name.removeprefix(prefix)), ref)
                for entry, ref in inputs
            ]
        return outputs_of(inputs, self.read)

    @property
    def failures(self) -> dict[str, Failure]:
        found = failures_of(self.task.inputs, self.read, self.task.stop_reasons)
        return {name.removeprefix(self._sibling_prefix): error for name, error in found.items()}

    @property
    def _sibling_prefix(self) -> str:
        """A child knows its siblings by the ids that their parent gave them."""
        spec = self.task.spec
        return "" if spec.parent is None else f"{spec.parent}/{spec.call}/"

    @property
    def prompt(self) -> str:
        task = self.task
        return prompt_of(task.node, task.claim, task.inputs, self.read, task.heads)

    @property
    def journal(self) -> Journal | None:
        return self.task.journal

    def recorded(self, entry: Entry) -> Recorded:
        return read_journal(entry, self.read)

    def asked(self, wait: Wait) -> bytes | None:
        return self.read(wait.position, wait.digest)

    def may_have_budget(self) -> bool:
        return self.task.has_budget()


class CopiedContent(msgspec.Struct, frozen=True):
    """For a run that has no log at hand."""

    instruction: str
    args: Any
    key: str | None
    item: Any
    inputs: dict[str, Any]
    failures: dict[str, Failure]
    prompt: str
    journal: Journal | None = None
    # Both by order.
    outcomes: dict[int, Recorded] = {}
    questions: dict[int, bytes | None] = {}

    @classmethod
    def of(cls, content: Content) -> Self:
        journal = content.journal or Journal()
        entries = [*journal.entries.values(), *journal.retriable.values()]
        waits = [*journal.open_waits.values(), *(entry.wait for entry in entries if entry.wait)]
        return cls(
            content.instruction,
            content.args,
            content.key,
            content.item,
            dict(content.inputs),
            content.failures,
            content.prompt,
            content.journal,
            {entry.order: content.recorded(entry) for entry in entries},
            {wait.order: content.asked(wait) for wait in waits},
        )

    def recorded(self, entry: Entry) -> Recorded:
        return self.outcomes[entry.order]

    def asked(self, wait: Wait) -> bytes | None:
        return self.questions[wait.order]

    def may_have_budget(self) -> bool:
        return True  # One may be set after the copy was made.
