"""The events that say what work there is."""

from typing import ClassVar, Literal

from .parts import RetryPolicy, Shared, Stored

Join = Literal["all_completed", "all_settled"]
ReplayPolicy = Literal["safe", "confirm"]


class Source(Stored, frozen=True):
    """Where a schedule update came from. Its session, run and tool call make it idempotent."""

    session_id: str
    run_id: str
    turn_id: str
    tool_call_id: str


class WorkAdded(Stored, frozen=True, tag="work_added"):
    """Takes effect with the `schedule_updated` that follows. The payload is [instruction, args]."""

    work_id: str
    agent: str
    after: tuple[str, ...] = ()
    payload: bytes | None = None
    # The digest that the payload would have with sorted keys, if that differs.
    sorted_payload: bytes | None = None
    retry: RetryPolicy | None = None
    timeout: float | None = None
    join: Join = "all_completed"
    replay: ReplayPolicy = "safe"
    approval: bool = False
    each: str | None = None
    # The work that owns the operator of a follow-up.
    operator: str | None = None
    replaces: str | None = None
    input_ids: tuple[str, ...] = ()

    # What format 2's fields are for work that lacks them.
    has_format_2_fields: ClassVar[bool] = False
    # As `each` work, or a replacement: items follow what their source gives now.
    follows_replacements: ClassVar[bool] = False
    # As an all_settled join: work that lies behind a failure counts as settled.
    settles_doomed: ClassVar[bool] = False
    not_before: ClassVar[float | None] = None
    priority: ClassVar[int] = 0
    flatten: ClassVar[bool] = False
    parent: ClassVar[str | None] = None
    call: ClassVar[str | None] = None
    shared_instruction: ClassVar[Shared | None] = None
    shared_args: ClassVar[Shared | None] = None


class WorkAdded2(WorkAdded, frozen=True, tag="work_added_2"):
    """Work with format 2's fields, and under its rules for `each`, `all_settled` and `replaces`.

    A shared part is empty in the payload. `sorted_payload` then covers the content as it was given.
    """

    has_format_2_fields: ClassVar[bool] = True
    follows_replacements: ClassVar[bool] = True
    settles_doomed: ClassVar[bool] = True
    not_before: float | None = None  # pyright: ignore
    priority: int = 0  # pyright: ignore
    flatten: bool = False  # pyright: ignore
    # The work that added it, and the name of that `run.call`.
    parent: str | None = None  # pyright: ignore
    call: str | None = None  # pyright: ignore
    shared_instruction: Shared | None = None  # pyright: ignore
    shared_args: Shared | None = None  # pyright: ignore


class ContentAdded(Stored, frozen=True, tag="content_added"):
    """A long instruction or args, stored once for all of the graph's work that has it."""

    payload: bytes


class WorkStopped(Stored, frozen=True, tag="work_stopped"):
    """Takes effect with the `schedule_updated` that follows."""

    work_id: str
    reason: str
    # The work whose stop or replacement spread to this one.
    cause: str | None = None


class Finished(Stored, frozen=True):
    result_ids: tuple[str, ...]
    record_ids: tuple[str, ...]
    reason: str


class ScheduleUpdated(Stored, frozen=True, tag="schedule_updated"):
    revision: int
    update_id: str
    fingerprint: str
    source: Source
    finish: Finished | None = None
    by: str | None = None
    reason: str = ""


class ItemAdded(Stored, frozen=True, tag="item_added"):
    """A keyed record became an item of `each` work."""

    work_id: str
    group_id: str
    key: str
    record_id: str


class Redone(Stored, frozen=True, tag="redone"):
    """Ended work runs again, with this retry and timeout.

    The payload is its new [instruction, args], if either changed.
    """

    work_id: str
    payload: bytes | None = None
    retry: RetryPolicy | None = None
    timeout: float | None = None
    from_step: str | None = None
    downstream: bool = True
    by: str | None = None
    reason: str = ""


class Reopened(Stored, frozen=True, tag="reopened"):
    """What the work read has changed, through a redo or a new source, so it runs again."""

    work_id: str
