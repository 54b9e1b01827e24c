"""People's decisions as commands, checked and encoded on the caller's thread."""

from msgspec import UNSET

from ...eventlog import events as ev
from ...eventlog.limits import check_amounts, check_id, check_seconds, check_work_ref, invalid
from ...eventlog.payloads import digest_of, encode_value
from ...projections.content.reports import TERMINAL_EVENT_ID, encode_report
from . import commands as c
from .work import check_author, check_flag, check_retry, encode_args, encode_instruction


def encode_resolve(
    work_id: str, output: object, error: object, step: str | None, by: str | None, reason: str
) -> c.Resolve:
    event = ev.Resolved(check_work_ref(work_id), *check_author(by, reason))
    if (output is UNSET) == (error is None):
        raise invalid(f"the outcome of {work_id!r}", error, "either output= or error=")
    if error is None:
        what = f"the output of {work_id!r}"
        report = encode_report(TERMINAL_EVENT_ID, "completed", output, what=what)
    else:
        report = encode_report(TERMINAL_EVENT_ID, "failed", error)
    return c.Resolve(event, report, _step_name(step, "the step's name"))


def encode_send(work_id: str, name: str, value: object, by: str | None, reason: str) -> c.Append:
    work_id, name = check_work_ref(work_id), check_id(name, "the wait's name")
    payload = encode_value(value, f"the answer to {name!r}")
    return c.Append(
        ev.Answered(work_id, name, digest_of(payload), *check_author(by, reason)), payload
    )


def encode_budget(limits: dict[str, float | None], by: str | None, reason: str) -> c.SetBudget:
    if not limits:
        raise invalid("the budget", limits, "a limit such as usd=5, or usd=None to lift it")
    checked = check_amounts({name: 0 if n is None else n for name, n in limits.items()})
    return c.SetBudget(
        {name: None if limits[name] is None else limit for name, limit in checked.items()},
        *check_author(by, reason),
    )


def encode_redo(
    work_id: str,
    instruction: object,
    args: object,
    retry: object,
    timeout: object,
    from_step: str | None,
    downstream: bool,
    by: str | None,
    reason: str,
) -> c.Redo:
    """What is UNSET stays as it is. A `retry` or `timeout` of None removes it."""
    return c.Redo(
        check_work_ref(work_id),
        UNSET if instruction is UNSET else encode_instruction(instruction),
        UNSET if args is UNSET else encode_args(args),
        UNSET if retry is UNSET else None if retry is None else check_retry(retry),
        UNSET
        if timeout is UNSET
        else None
        if timeout is None
        else check_seconds(timeout, "timeout", positive=True),
        _step_name(from_step, "from_step"),
        check_flag(downstream, "downstream"),
        *check_author(by, reason),
    )


def _step_name(name: str | None, what: str) -> str | None:
    """That of an inner step holds those of the steps around it."""
    return None if name is None else check_work_ref(name, what)
