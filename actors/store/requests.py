"""What a host asks of a schedule, and its checked, encoded form.

The checks here need no ledger, so they run on the caller's thread.
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, cast, get_args

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.events import Join, ReplayPolicy, RetryPolicy, Source, WorkAdded
from ...eventlog.limits import (
    MAX_INPUTS,
    MAX_WORK_PER_UPDATE,
    check_choice,
    check_count,
    check_id,
    check_number,
    check_optional_id,
    check_reason,
    check_work_ref,
    invalid,
)
from ...eventlog.payloads import digest, digest_of, encode_value

T = TypeVar("T")
_JOINS, _REPLAY_POLICIES = get_args(Join), get_args(ReplayPolicy)


class Retry(msgspec.Struct, frozen=True):
    """Up to `attempts` in all. The nth retry waits `delay * factor ** (n - 1)` seconds.

    No wait is longer than `max_delay`, which by default is a minute, or `delay` if that is longer.
    """

    attempts: int
    delay: float = 1.0
    factor: float = 2.0
    max_delay: float | None = None


class Work(msgspec.Struct, frozen=True):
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
    timeout: float | None = None
    approval: bool = False
    replay: ReplayPolicy = "safe"


class Stop(msgspec.Struct, frozen=True):
    """Stop work for good. With `cascade`, also all that depends on it."""

    target_id: str
    reason: str = ""
    cascade: bool = False


class Finish(msgspec.Struct, frozen=True):
    """Close the graph. Each result is a record id, or a work id for its terminal record."""

    result_ids: Sequence[str] = ()
    reason: str = ""


class UpdateRequest(msgspec.Struct, frozen=True, gc=False):
    """Without a `source`, what was already submitted is dropped. A follow-up's agent may be ""."""

    added: list[WorkAdded]
    payloads: dict[str, bytes]
    stops: list[Stop]
    finish: Finish | None
    source: Source | None = None
    update_id: str | None = None
    by: str | None = None
    reason: str = ""
    # Recorded in place of a missing `source`. It is never one that the graph has seen.
    fresh_source: Source | None = None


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
) -> UpdateRequest:
    works, stops = many(add_work, Work, "add_work"), many(stop, Stop, "stop")
    if max(len(works), len(stops)) > MAX_WORK_PER_UPDATE:
        raise GraphError(
            "update_too_large",
            f"the update has {max(len(works), len(stops)):,} items, over the limit of "
            f"{MAX_WORK_PER_UPDATE:,}. Split it into several updates.",
        )
    check_shape(len(works), len(stops), finish is not None)
    payloads: dict[str, bytes] = {}
    added = [_encode_work(work, payloads) for work in works]
    refuse_repeats(added)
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
    )


def check_author(by: object, reason: object) -> tuple[str | None, str]:
    return check_optional_id(by, "by"), "" if reason is None else check_reason(reason)


def check_shape(added: int, stops: int, finishes: bool) -> None:
    if not (added or stops or finishes):
        raise GraphError("empty_update", "the update is empty. Pass add_work, stop or finish.")
    if added and finishes:
        raise GraphError(
            "finish_with_work", "an update cannot both add work and finish. Finish in a later one."
        )


def refuse_repeats(added: Sequence[WorkAdded]) -> None:
    seen: set[str] = set()
    for work in added:
        if work.work_id in seen:
            raise GraphError(
                "duplicate_work_id", f"the update adds {work.work_id!r} twice. Rename or drop one."
            )
        seen.add(work.work_id)


def many(values: object, kind: type[T], what: str) -> list[T]:
    """A list of `kind`. One alone counts as a list of one, so "ab" is never read as "a", "b"."""
    if isinstance(values, kind):
        return [values]
    if values is None:
        return []
    if isinstance(values, Iterable):
        listed = list(cast("Iterable[object]", values))
        if all(isinstance(value, kind) for value in listed):
            return cast("list[T]", listed)
    raise invalid(what, cast("object", values), f"a list of {kind.__name__}")


def _encode_work(work: Work, payloads: dict[str, bytes]) -> WorkAdded:
    work_id = check_id(work.work_id, "the work id")
    try:
        return _encode_named_work(work_id, work, payloads)
    except GraphError as error:
        raise GraphError(error.reason, f"work {work_id!r}: {error}") from None


def _encode_named_work(work_id: str, work: Work, payloads: dict[str, bytes]) -> WorkAdded:
    after, input_ids = _ids(work.after, "after"), _ids(work.input_ids, "input_ids")
    if len(after) + len(input_ids) > MAX_INPUTS:
        raise GraphError(
            "too_many_inputs",
            f"it has {len(after) + len(input_ids):,} inputs, over the limit of {MAX_INPUTS:,}. "
            "Join them in stages.",
        )
    if work.agent is None and work.operator is None:
        raise invalid("agent", None, "the name of an agent, or operator= for a follow-up")
    if type(work.approval) is not bool:
        raise invalid("approval", work.approval, "True or False")
    payload = sorted_payload = None
    if work.instruction != "" or work.args is not None:
        content = payloads[work_id] = _encode_content(work.instruction, work.args)
        payload = digest(content)
        if isinstance(work.args, Iterable):
            # The same args must count as the same work, in whichever order a dict was filled.
            in_order = msgspec.json.encode(msgspec.json.decode(content), order="sorted")
            sorted_payload = digest_of(None if in_order == content else in_order)
    return WorkAdded(
        work_id,
        check_optional_id(work.agent, "the agent") or "",
        after,
        payload,
        sorted_payload,
        None if work.retry is None else _check_retry(work.retry),
        None if work.timeout is None else check_number(work.timeout, "timeout", positive=True),
        cast("Join", check_choice(work.join, "join", _JOINS)),
        cast("ReplayPolicy", check_choice(work.replay, "replay", _REPLAY_POLICIES)),
        work.approval,
        None if work.each is None else check_work_ref(work.each, "each"),
        None if work.operator is None else check_work_ref(work.operator, "operator"),
        None if work.replaces is None else check_work_ref(work.replaces, "replaces"),
        input_ids,
    )


def _encode_content(instruction: object, args: object) -> bytes:
    if not isinstance(instruction, str):
        raise invalid("instruction", instruction, "a string, and other data as args")
    parts = encode_value(instruction, "its instruction"), encode_value(args, "its args") or b"null"
    return b"[%b,%b]" % parts


def _ids(values: object, what: str) -> tuple[str, ...]:
    if values == ():
        return ()
    if isinstance(values, set | frozenset):  # A set's order would differ in the next process.
        values = sorted(many(cast("object", values), str, what))
    names = many(values, str, what)
    return tuple(dict.fromkeys([check_work_ref(name, f"an id in {what}") for name in names]))


def _check_retry(retry: object) -> RetryPolicy:
    if not isinstance(retry, Retry):
        raise invalid("retry", retry, "Retry(attempts)")
    delay = check_number(retry.delay, "Retry.delay")
    max_delay = max(delay, 60.0) if retry.max_delay is None else retry.max_delay
    return RetryPolicy(
        check_count(retry.attempts, "Retry.attempts"),
        delay,
        check_number(retry.factor, "Retry.factor", positive=True),
        check_number(max_delay, "Retry.max_delay"),
    )


def _check_stop(stop: Stop) -> Stop:
    target_id = check_work_ref(stop.target_id, "the id to stop")
    reason = check_reason(stop.reason, f"the reason to stop {target_id!r}")
    return Stop(target_id, reason, bool(stop.cascade))


def _check_finish(finish: object) -> Finish:
    if not isinstance(finish, Finish):
        raise invalid("finish", finish, "Finish(result_ids, reason)")
    return Finish(_ids(finish.result_ids, "result_ids"), check_reason(finish.reason))


def _check_source(source: object) -> Source:
    if not isinstance(source, Source):
        raise invalid("source", source, "Source(session_id, run_id, turn_id, tool_call_id)")
    return Source(
        *[check_id(part, "the key or source id") for part in msgspec.structs.astuple(source)]
    )
