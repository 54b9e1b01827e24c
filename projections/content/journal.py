"""What a work item has already done, as its next attempt gets it back."""

from collections.abc import Mapping
from typing import Literal

import msgspec

from ...eventlog.events import WaitKind
from ..state.nodes import ChildFailure, ChildResult, Entry, Journal, Ref
from .failures import Failure, ReadPayload, encode_failure
from .values import failure_behind

Kind = Literal["step", WaitKind]


class Recorded(msgspec.Struct, frozen=True, gc=False):
    """How a step, wait, sleep or call ended. `payload` is its JSON value, or its encoded error."""

    kind: Kind
    outcome: Literal["done", "failed", "timed_out"]
    payload: bytes | None = None
    # What a step's error says about being retried.
    fatal: bool = False
    retry_after: float | None = None
    outcome_unknown: bool = False
    # Its place in the run's history, and in the log.
    order: int = 0
    position: int = 0


def read_journal(entry: Entry, read: ReadPayload) -> Recorded:
    """A call's value is a dict of its children's outputs by id, with skipped ones left out."""
    children = entry.children
    if children is None:
        payload = read(entry.position, entry.digest)
    elif isinstance(children, ChildFailure):
        cause = failure_behind(children.terminal, children.stop_reason, read)
        message = f"child {children.work_id!r} did not complete: {cause}"
        payload = encode_failure(Failure("GraphError", message, cause.traceback))
    else:
        payload = _outputs(children, read)
    return Recorded(
        entry.kind,
        entry.outcome,
        payload,
        entry.fatal,
        entry.retry_after,
        entry.outcome_unknown,
        entry.order,
        entry.position,
    )


def copy_journal(journal: Journal) -> Journal:
    """One that an attempt can read on other threads, while the fold goes on."""
    tables = {
        name: table.copy()
        for name, table in msgspec.structs.asdict(journal).items()
        if hasattr(table, "copy")
    }
    return msgspec.structs.replace(journal, **tables)


def _outputs(results: Mapping[str, ChildResult], read: ReadPayload) -> bytes:
    def output(result: ChildResult) -> bytes:
        if isinstance(result, Ref):
            return read(result.position, result.event.payload) or b"null"
        return _outputs(result, read)

    return msgspec.json.encode({name: msgspec.Raw(output(each)) for name, each in results.items()})
