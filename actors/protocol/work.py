"""What a host asks of a schedule, and its checked, encoded form.

The checks here need no graph, so they run on the caller's thread.
"""

from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from hashlib import sha256
from itertools import repeat
from typing import Any, TypeVar, cast, get_args

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.events import (
    Join,
    ReplayPolicy,
    RetryPolicy,
    Shared,
    Source,
    WorkAdded,
    WorkAdded2,
)
from ...eventlog.limits import (
    MAX_INPUTS,
    MAX_SAFE_INTEGER,
    MAX_WORK_PER_UPDATE,
    MAX_WORK_REF_CHARS,
    Duration,
    check_choice,
    check_count,
    check_id,
    check_number,
    check_optional_id,
    check_reason,
    check_seconds,
    check_time,
    check_work_ref,
    invalid,
    message_too_large,
)
from ...eventlog.payloads import digest, encode_value, in_key_order
from ...projections.content.work import DEFAULT_MAX_DELAY, Retry
from ...projections.state.checks.pending_schedule import check_shape, refuse_repeats
from ...projections.state.links import CallingRun

T = TypeVar("T")
_JOINS: tuple[Join, ...] = get_args(Join)
_REPLAY_POLICIES: tuple[ReplayPolicy, ...] = get_args(ReplayPolicy)
# An instruction or args this long is stored once per graph.
SHARED_CONTENT_BYTES = 1024

AnyWorkAdded = WorkAdded | WorkAdded2


class Work(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One item of work. A follow-up (`operator=`) may leave out `agent` to keep the operator's."""

    work_id: str
    agent: str | None = None
    instruction: str = ""
    args: Any = None
    after: Sequence[str] = ()
    operator: str | None = None
    input_ids: Sequence[str] = ()
    replaces: str | None = None
    join: Join = "all_completed"
    each: str | None = None
    retry: Retry | None = None
    timeout: Duration | None = None
    approval: bool = False
    replay: ReplayPolicy = "safe"
    not_before: float | datetime | None = None
    priority: int = 0
    flatten: bool = False


class Stop(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Stop work for good. With `cascade`, also all that depends on it."""

    target_id: str
    reason: str = ""
    cascade: bool = False


class Finish(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Close the graph. Each result is a record id, or a work id for its terminal record."""

    result_ids: Sequence[str] = ()
    reason: str = ""


class Permission(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Holds an update to stopping and replacing the work of these agents.

    It may finish a graph that has no other work or, with `shares_graph`, none that is unfinished.
    """

    agents: Collection[str]
    shares_graph: bool = False


class UpdateRequest(msgspec.Struct, frozen=True, gc=False):
    """Without a `source`, what was already submitted is dropped. A follow-up's agent may be ""."""

    added: list[AnyWorkAdded]
    # By work id, and by `shared_key`.
    payloads: dict[str, bytes]
    stops: list[Stop]
    finish: Finish | None
    source: Source | None = None
    update_id: str | None = None
    by: str | None = None
    reason: str = ""
    # Recorded in place of a missing `source`. It is never one that the graph has seen.
    fresh_source: Source | None = None
    caller: CallingRun | None = None
    permission: Permission | None = None
    traceparent: str | None = None


def encode_update(
    add_work: Iterable[Work] = (),
    stop: Iterable[Stop] = (),
    finish: Finish | None = None,
    *,
    key: str | None = None,
    source: Source | None = None,
    update_id: str | None = None,
    by: str | None = None,
    reason: str = "",
    caller: CallingRun | None = None,
    permission: Permission | None = None,
    traceparent: str | None = None,
    max_bytes: int | None = None,
) -> UpdateRequest:
    """`max_bytes` is for content that goes to another process. Encoding stops once it is passed."""
    works, stops = many(add_work, Work, "add_work"), many(stop, Stop, "stop")
    check_update_size(len(stops))
    check_shape(len(works), len(stops), finish is not None)
    added, payloads = encode_work_list(works, max_bytes)
    if key is not None:
        if source is not None:
            raise invalid("key", key, "a key or a source, not both")
        source = Source("host", "key", "key", key)
    return UpdateRequest(
        added,
        payloads,
        [_check_stop(entry) for entry in stops],
        None if finish is None else _check_finish(finish),
        None if source is None else _check_source(source),
        check_optional_id(update_id, "the update id"),
        *check_author(by, reason),
        caller=caller,
        permission=None if permission is None else _check_permission(permission),
        traceparent=traceparent,
    )


def encode_work_list(
    works: Sequence[Work], max_bytes: int | None = None
) -> tuple[list[AnyWorkAdded], dict[str, bytes]]:
    check_update_size(len(works))
    contents = _Contents()
    added: list[AnyWorkAdded] = []
    for work in works:
        added.append(_encode_work(work, contents))
        if max_bytes is not None and contents.size > max_bytes:
            raise message_too_large("the update", max_bytes)
    refuse_repeats(added)
    return added, contents.payloads


def shared_key(content_digest: bytes) -> str:
    """No work id can be the same."""
    return "\0" + content_digest.hex()


def as_format_2(work: WorkAdded) -> WorkAdded2:
    return work if isinstance(work, WorkAdded2) else WorkAdded2(*msgspec.structs.astuple(work))


def encode_instruction(instruction: object) -> bytes:
    if not isinstance(instruction, str):
        raise invalid("instruction", instruction, "a string, and other data as args")
    return encode_value(instruction, "its instruction") or b'""'


def encode_args(args: object) -> bytes:
    return encode_value(args, "its args") or b"null"


def check_author(by: object, reason: object) -> tuple[str | None, str]:
    return check_optional_id(by, "by"), "" if reason is None else check_reason(reason)


def many(values: object, kind: type[T], what: str) -> list[T]:
    """A list of `kind`. One alone counts as a list of one, so "ab" is never read as "a", "b"."""
    if isinstance(values, kind):
        return [values]
    if values is None:
        return []
    if isinstance(values, (list, tuple, Iterable)):  # The last is slow to test.
        listed = list(cast("Iterable[object]", values))
        if all(map(isinstance, listed, repeat(kind))):
            return cast("list[T]", listed)
    raise invalid(what, cast("object", values), f"a list of {kind.__name__}")


class _ContentPart(msgspec.Struct, gc=False):
    """An encoded instruction or args. `in_order` is the same with its keys sorted."""

    value: object
    data: bytes
    in_order: bytes
    shared: Shared | None


class _Contents:
    """Encodes the content of a list of work, and each long part only once."""

    def __init__(self) -> None:
        self.payloads: dict[str, bytes] = {}
        self.size = 0
        # By the identity of the value, which the part keeps alive.
        self._long_parts: dict[tuple[int, bool], _ContentPart] = {}
        # The digest of a long instruction → the hash of a content up to its args.
        self._hashed: dict[bytes, Any] = {}

    def add(
        self, work_id: str, work: Work
    ) -> tuple[bytes, bytes | None, Shared | None, Shared | None]:
        """The payload's digest, that of the whole content if it differs, and the shared parts."""
        instruction, args = self._part(work.instruction, True), self._part(work.args, False)
        own = (
            b'""' if instruction.shared else instruction.data,
            b"null" if args.shared else args.data,
        )
        payload = self.payloads[work_id] = b"[%b,%b]" % own
        self.size += len(payload)
        own_digest = digest(payload)
        if not (instruction.shared or args.shared) and args.in_order == args.data:
            return own_digest, None, None, None
        key = instruction.shared.digest if instruction.shared else instruction.data
        if key not in self._hashed:
            self._hashed[key] = sha256(b"[%b," % instruction.data)
        whole = self._hashed[key].copy()
        whole.update(args.in_order)
        whole.update(b"]")
        return own_digest, whole.digest(), instruction.shared, args.shared

    def _part(self, value: object, is_instruction: bool) -> _ContentPart:
        if known := self._long_parts.get((id(value), is_instruction)):
            return known
        data = in_order = encode_instruction(value) if is_instruction else encode_args(value)
        if data[0] in b"[{":
            # The same args must count as the same work, in whichever order a dict was filled.
            in_order = in_key_order(data)
        if len(data) < SHARED_CONTENT_BYTES:
            return _ContentPart(value, data, in_order, None)
        shared = Shared(0, digest(data))  # The store fills in the position.
        stored = self.payloads.setdefault(shared_key(shared.digest), data)
        self.size += len(data) if stored is data else 0
        part = _ContentPart(value, stored, stored if in_order == data else in_order, shared)
        return self._long_parts.setdefault((id(value), is_instruction), part)


def check_update_size(items: int) -> None:
    if items > MAX_WORK_PER_UPDATE:
        raise GraphError(
            "update_too_large",
            f"the update has {items:,} items, over the limit of "
            f"{MAX_WORK_PER_UPDATE:,}. Split it into several updates.",
        )


def _encode_work(work: Work, contents: _Contents) -> AnyWorkAdded:
    work_id = check_id(work.work_id, "the work id")
    try:
        return _encode_named_work(work_id, work, contents)
    except GraphError as error:
        raise GraphError(error.reason, f"work {work_id!r}: {error}") from None


def _encode_named_work(work_id: str, work: Work, contents: _Contents) -> AnyWorkAdded:
    after, input_ids = _ids(work.after, "after"), _ids(work.input_ids, "input_ids")
    if len(after) + len(input_ids) > MAX_INPUTS:
        raise GraphError(
            "too_many_inputs",
            f"it has {len(after) + len(input_ids):,} inputs, over the limit of {MAX_INPUTS:,}. "
            "Join them in stages.",
        )
    if work.agent is None and work.operator is None:
        raise invalid("agent", None, "the name of an agent, or operator= for a follow-up")
    payload = sorted_payload = shared_instruction = shared_args = None
    if work.instruction != "" or work.args is not None:
        payload, sorted_payload, shared_instruction, shared_args = contents.add(work_id, work)
    added = WorkAdded(
        work_id,
        "" if work.agent is None else check_id(work.agent, "the agent"),
        after,
        payload,
        sorted_payload,
        None if work.retry is None else check_retry(work.retry),
        None if work.timeout is None else check_seconds(work.timeout, "timeout", positive=True),
        check_choice(work.join, "join", _JOINS),
        check_choice(work.replay, "replay", _REPLAY_POLICIES),
        check_flag(work.approval, "approval"),
        None if work.each is None else check_work_ref(work.each, "each"),
        None if work.operator is None else check_work_ref(work.operator, "operator"),
        None if work.replaces is None else check_work_ref(work.replaces, "replaces"),
        input_ids,
    )
    new_fields = (
        None if work.not_before is None else check_time(work.not_before, "not_before"),
        check_count(work.priority, "priority", least=-MAX_SAFE_INTEGER),
        check_flag(work.flatten, "flatten"),
        None,
        None,
        shared_instruction,
        shared_args,
    )
    # The shorter event serves work that format 2 changes nothing for.
    if any(new_fields) or added.each or added.replaces or added.join == "all_settled":
        fields: tuple[Any, ...] = (*msgspec.structs.astuple(added), *new_fields)
        return WorkAdded2(*fields)
    return added


def check_flag(value: object, what: str) -> bool:
    if type(value) is not bool:
        raise invalid(what, value, "True or False")
    return value


def _ids(values: object, what: str) -> tuple[str, ...]:
    if values == ():
        return ()
    names, label = many(values, str, what), f"an id in {what}"
    if isinstance(values, (set, frozenset)):  # A set's order would differ in the next process.
        names.sort()
    return tuple(dict.fromkeys([check_id(name, label, MAX_WORK_REF_CHARS) for name in names]))


def check_retry(retry: object) -> RetryPolicy:
    if not isinstance(retry, Retry):
        raise invalid("retry", retry, "Retry(attempts)")
    delay = check_seconds(retry.delay, "Retry.delay")
    max_delay = max(delay, DEFAULT_MAX_DELAY) if retry.max_delay is None else retry.max_delay
    return RetryPolicy(
        check_count(retry.attempts, "Retry.attempts"),
        delay,
        check_number(retry.factor, "Retry.factor", positive=True),
        check_seconds(max_delay, "Retry.max_delay"),
    )


def _check_stop(stop: Stop) -> Stop:
    target_id = check_work_ref(stop.target_id, "the id to stop")
    reason = check_reason(stop.reason, f"the reason to stop {target_id!r}")
    return Stop(target_id, reason, bool(stop.cascade))


def _check_finish(finish: object) -> Finish:
    if not isinstance(finish, Finish):
        raise invalid("finish", finish, "Finish(result_ids, reason)")
    return Finish(_ids(finish.result_ids, "result_ids"), check_reason(finish.reason))


def _check_permission(permission: object) -> Permission:
    if not isinstance(permission, Permission):
        raise invalid("permission", permission, "Permission(agents)")
    agents = [check_id(name, "the agent") for name in many(permission.agents, str, "agents")]
    return Permission(agents, check_flag(permission.shares_graph, "shares_graph"))


def _check_source(source: object) -> Source:
    if not isinstance(source, Source):
        raise invalid("source", source, "Source(session_id, run_id, turn_id, tool_call_id)")
    return Source(
        *[check_id(part, "the key or source id") for part in msgspec.structs.astuple(source)]
    )
