"""Reading users' content back: instructions, outputs, errors and prompts."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import msgspec

from ...eventlog.errors import Erased, corrupt
from ...eventlog.events import HOST_PROMPT, Facet
from ...eventlog.payloads import decode_value, digest, without_notes
from ..state.inputs import MAX_LISTED_MEMBERS, GroupInput, ResolvedInput
from ..state.nodes import Claim, Node, Ref
from .failures import STOPPED, Failure, ReadPayload, decode_failure
from .handoff import (
    MAX_RECORD_BYTES,
    Handoff,
    HandoffSource,
    hydrate_input_handoffs,
    render_scheduled_work_prompt,
)

_KEPT_OUTPUTS = 16
_KEPT_HEADS = 256
_decode_parts = msgspec.json.Decoder(tuple[msgspec.Raw, msgspec.Raw]).decode


# A long payload's digest → as much of its text as a handoff can hold.
Heads = dict[bytes | None, str]


class Outputs(Mapping[str, Any]):
    """Names → stored outputs, each read from the log when it is asked for."""

    def __init__(self, entries: "Mapping[str, Ref | Outputs]", read: ReadPayload) -> None:
        self._entries = entries
        self._read = read
        self._loaded: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        entry, loaded = self._entries[name], self._loaded
        if isinstance(entry, Outputs):
            return entry
        if name not in loaded:
            if len(loaded) >= _KEPT_OUTPUTS:  # A wide join must not end up all in memory.
                loaded = self._loaded = {}
            loaded[name] = value_of(entry, self._read)
        return loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[type, tuple[list[tuple[str, Any]]]]:
        return dict, (list(self.items()),)  # A copy has no log to read from.


def value_of(ref: Ref, read: ReadPayload) -> Any:
    return decode_value(read(ref.position, ref.event.payload))


def content_parts(node: Node, read: ReadPayload) -> tuple[bytes, bytes]:
    """The work's instruction and args, as JSON."""
    return bytes(_part(node, 0, read)), bytes(_part(node, 1, read))


def instruction_and_args(node: Node, read: ReadPayload) -> tuple[str, Any]:
    return instruction_of(node, read), args_of(node, read)


def args_of(node: Node, read: ReadPayload) -> Any:
    return decode_value(bytes(_part(node, 1, read)))


def instruction_of(node: Node, read: ReadPayload) -> str:
    """Leaves the args, which can be large, undecoded."""
    return "" if node.spec.payload is None else msgspec.json.decode(_part(node, 0, read))


def _part(node: Node, index: int, read: ReadPayload) -> bytes | msgspec.Raw:
    spec = node.spec
    shared = spec.shared_args if index else spec.shared_instruction
    if shared is not None:
        return read(shared.position, shared.digest) or b"null"
    payload = read(node.spec_position, spec.payload)
    return (b'""', b"null")[index] if payload is None else _decode_parts(payload)[index]


def outputs_of(inputs: list[ResolvedInput], read: ReadPayload) -> Outputs:
    entries: dict[str, Ref | Outputs] = {}
    members: dict[str, Ref] = {}
    for entry, ref in inputs:
        if isinstance(entry, GroupInput):
            entries[entry.name] = Outputs(entry.members, read)
        elif entry.role == "join":
            members = {}
            entries[entry.name] = Outputs(members, read)
        elif ref is not None and entry.role == "member":
            members[entry.key or ""] = ref
        elif ref is not None and entry.role in ("result", "record") and not _is_failure(ref):
            entries[entry.name] = ref
    return Outputs(entries, read)


def failures_of(
    inputs: list[ResolvedInput], read: ReadPayload, stop_reasons: Mapping[str, str] | None = None
) -> dict[str, Failure]:
    return {
        entry.name: failure_behind(ref, (stop_reasons or {}).get(entry.name, ""), read)
        for entry, ref in inputs
        if entry.role == "failure" or (ref is not None and _is_failure(ref))
    }


def read_failure(read: ReadPayload, position: int, digest: bytes | None) -> Failure:
    """A stored error to describe work with. If it was erased, one that says by whom and when."""
    try:
        return decode_failure(read(position, digest))
    except Erased as erased:
        return Failure("Erased", f"the error was erased {erased.removal.describe()}")


def failure_behind(terminal: Ref | None, stop_reason: str, read: ReadPayload) -> Failure:
    """The error of work that failed, or the reason why it was stopped."""
    if terminal is not None and terminal.event.facet == "failed":
        return decode_failure(read(terminal.position, terminal.event.payload))
    return Failure(STOPPED.type, f"{STOPPED.message}: {stop_reason}") if stop_reason else STOPPED


def handoff_text(facet: Facet, payload: bytes | None) -> str:
    """A string is handed over as it is, an error as its last line, and other values as JSON."""
    if facet in ("failed", "cancelled"):
        return f"The work did not complete. {decode_failure(payload)}"
    if payload is None:
        return ""
    return decode_value(payload) if payload.startswith(b'"') else without_notes(payload).decode()


def handoffs_of(
    inputs: list[ResolvedInput], read: ReadPayload, heads: Heads | None = None
) -> list[Handoff]:
    """With `heads`, a long output is read once for all of its dependents."""
    refs: dict[str, Ref] = {}
    for entry, ref in inputs:
        if ref is not None:
            refs[entry.record_id or ""] = ref
        elif isinstance(entry, GroupInput):
            for member in islice(entry.members.values(), MAX_LISTED_MEMBERS):
                refs[member.event.record_id or ""] = member
    sources = [
        HandoffSource(record_id, ref.claimed.operator_id, ref.event.work_id, ref.event.size)
        for record_id, ref in refs.items()
    ]

    def read_text(record_id: str) -> str:
        ref = refs[record_id]
        event = ref.event
        if heads is None or event.size <= MAX_RECORD_BYTES or event.facet == "failed":
            return handoff_text(event.facet, read(ref.position, event.payload))
        head = heads.get(event.payload)
        if head is None:
            if len(heads) >= _KEPT_HEADS:
                heads.clear()
            text = handoff_text(event.facet, read(ref.position, event.payload))
            head = heads[event.payload] = text[: MAX_RECORD_BYTES + 1]
        return head

    return hydrate_input_handoffs(sources, read_text)


def default_prompt(
    node: Node, inputs: list[ResolvedInput], read: ReadPayload, heads: Heads | None = None
) -> str:
    handoffs = handoffs_of(inputs, read, heads) if inputs else ()
    return render_scheduled_work_prompt(instruction_of(node, read), handoffs)


def prompt_of(
    node: Node,
    claim: Claim,
    inputs: list[ResolvedInput],
    read: ReadPayload,
    heads: Heads | None = None,
) -> str:
    """The exact prompt that a claim fixed: a host's is stored, and ours is rendered again.

    `node` is the work as it was at that claim.
    """
    claimed = claim.event
    if claimed.prompt_version == HOST_PROMPT:
        prompt = str(decode_value(read(claim.position, claimed.payload)))
    else:
        prompt = default_prompt(node, inputs, read, heads)
    if digest(prompt.encode()) != claimed.prompt_digest:
        raise corrupt(claim.position, f"the prompt of {node.work_id!r} does not match its digest")
    return prompt


def _is_failure(ref: Ref) -> bool:
    return ref.event.facet in ("failed", "cancelled")
