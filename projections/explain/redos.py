"""What a redo changed."""

from collections.abc import Callable
from typing import Any

import msgspec

from ...eventlog import events as ev
from ...eventlog.errors import Removal
from ..content.erased import unless_erased
from ..content.failures import ReadPayload
from ..content.timeline import named_fields
from ..content.values import instruction_and_args
from ..state.nodes import Node
from .wording import joined


class FieldChange(msgspec.Struct, frozen=True):
    field: str
    old: Any
    new: Any


class RedoSummary(msgspec.Struct, frozen=True):
    """With `erased`, the instruction or the args changed too, but can no longer be compared."""

    position: int
    time: float
    by: str | None
    reason: str
    from_step: str | None
    downstream: bool
    changes: list[FieldChange]
    erased: Removal | None

    @property
    def summary(self) -> str:
        fields = [change.field for change in self.changes]
        if self.erased is not None:
            fields.insert(0, "instruction or args")
        return joined(
            f"changed {', '.join(fields) or 'nothing'}",
            self.from_step and f"from step {self.from_step}",
            not self.downstream and "leaving downstream work as it is",
        )


def redo_of(
    event: ev.Redone, position: int, time: float, old: Node, new: Node, read: ReadPayload
) -> RedoSummary:
    def changes(fields: tuple[str, ...], values: Callable[[Node], Any]) -> list[FieldChange]:
        compared = map(FieldChange, fields, values(old), values(new))
        # As JSON, since 1 equals True.
        return [c for c in compared if msgspec.json.encode(c.old) != msgspec.json.encode(c.new)]

    content, erased = None, None
    if event.payload is not None:
        content, erased = unless_erased(
            lambda: changes(("instruction", "args"), lambda n: instruction_and_args(n, read))
        )
    terms = changes(("retry", "timeout"), lambda n: (named_fields(n.spec.retry), n.spec.timeout))
    found = [*(content or ()), *terms]
    by, reason = event.by, event.reason
    return RedoSummary(position, time, by, reason, event.from_step, event.downstream, found, erased)
