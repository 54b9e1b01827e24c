"""Where each piece of a graph's work stands, as data. `apply` changes it, and `checks` guard it."""

from collections import deque
from decimal import Decimal
from typing import Any

import msgspec

from ...eventlog import events as ev
from ...eventlog.errors import GraphError
from .nodes import Claim, Item, Journal, Mail, Node, Place, Ref, StopOutcome, Stream, Wait
from .phases import PHASES
from .wakes import Wakes

# Events that follow from others, in the same transaction as their cause.
Derived = ev.ItemAdded | ev.ApprovalRequested | ev.Reopened


class StoredUpdate(msgspec.Struct, frozen=True, gc=False):
    event: ev.ScheduleUpdated
    added: tuple[ev.WorkAdded, ...]
    stops: tuple[ev.WorkStopped, ...]


class GraphState(msgspec.Struct, eq=False):
    graph_id: str
    position: int = 0
    # That of its first update, which places it in searches.
    first_position: int = 0
    time: float = 0.0
    # The time of its first update, which tells it from a graph with its id in another log.
    created: float = 0.0
    derived: deque[Derived] = msgspec.field(default_factory=deque[Derived])
    # When set, collects the ids of the work that each event touched.
    changed: dict[str, None] | None = None

    # The schedule.
    revision: int = 0
    finish: ev.Finished | None = None
    closed: bool = False
    paused: bool = False
    # A drive left runnable work for the next wake-up.
    limited: bool = False
    # By update id, and by the session, run and tool call of its source.
    updates: dict[str, StoredUpdate] = {}
    update_of_source: dict[tuple[str, str, str], StoredUpdate] = {}
    # The parts of an update, until its closing event.
    staged_work: list[Node] = []
    staged_stops: list[ev.WorkStopped] = []
    # Digest → position, of content that work shares.
    contents: dict[bytes, int] = {}
    # The positions whose content was erased.
    erased: set[int] = set()
    # Work id → the spec that it was added with, if a redo has changed that.
    first_specs: dict[str, ev.WorkAdded] = {}
    # Every "a" and "a/b" of a work id "a/b/c", which no `each` work may take as its id.
    prefixes: set[str] = set()

    # The work.
    nodes: dict[str, Node] = {}
    # All but completed, skipped and superseded work, so that those cost a drive nothing.
    incomplete: dict[str, Node] = {}
    # By phase.
    counts: list[int] = msgspec.field(default_factory=lambda: [0] * len(PHASES))
    # The ids of stopped and replaced work, with the reason of its first stop.
    withdrawn: dict[str, str] = {}
    # What that did to each, kept so that a drive's result need not work it out for all of them.
    stops: dict[str, StopOutcome] = {}
    replaced_by: dict[str, str] = {}
    # Replaced work → a later replacement, which shortens the way to the last.
    later_replacement: dict[str, str] = {}
    # A replacement → the nearest work that it stands in for, and that something depends on.
    stands_in_for: dict[str, str] = {}
    # Work id → dependents that do not count it as an input: by `input_ids`, by `after` of a group,
    # or because they count its replacement.
    readers: dict[str, list[str]] = {}
    # A claim's position and an input of it that was doomed later, unknown to that claim.
    doomed_unread: set[tuple[int, str]] = set()
    unavailable: set[str] = set()
    # Work id → whether its request for approval was granted.
    approvals: dict[str, bool] = {}
    dispatch_errors: dict[str, Place] = {}
    last_failure: int = -1
    last_error: Place | None = None
    agents: set[str] = set()
    # While a redo spreads, whatever has read the work that it reaches gets a recheck.
    is_redoing: bool = False
    # A heap of times, work ids and wait names. Some are outdated: use `deadlines.next_deadline`.
    deadlines: list[tuple[float, str, str]] = []
    # Work that waits for a sleep among other things. Some no longer does: use `has_sleeping_work`.
    sleepers: dict[str, None] = {}
    # Work that may have an open question while it runs. `summarize` drops those that do not.
    askers: dict[str, None] = {}

    # `each` work. The first two go from a group's id to its items by key.
    groups: dict[str, dict[str, Item]] = {}
    dropped_items: dict[str, dict[str, Item]] = {}
    # A source's id → its keyed records with their order, and the groups that follow it.
    keyed_records: dict[str, dict[str, tuple[Ref, int]]] = {}
    followers: dict[str, list[str]] = {}
    has_flatten: bool = False
    # A group's id → the position at which it last completed, and its results by that position.
    completed_at: dict[str, int] = {}
    members: dict[tuple[str, int], dict[str, Ref]] = {}

    # Operators and runs.
    records: dict[str, Ref] = {}
    # Work id of the owner → its operator.
    operators: dict[str, ev.OperatorProvisioned] = {}
    # Work id of an owner → its follow-ups, and those of them that wait for its operator.
    follow_ups: dict[str, list[str]] = {}
    gated: dict[str, list[str]] = {}
    # Work id of an owner that has follow-ups → the first claim that one of those made.
    followed: dict[str, Claim | None] = {}
    # Operator id → the work whose attempt is open on it.
    busy: dict[str, str] = {}
    # Oldest first.
    claims: list[Claim] = []
    # Work id → the claims of its earlier generations.
    past_claims: dict[str, list[Claim]] = {}
    # Work id → how often it has run anew, and how many of its claims came before the last time.
    redos: dict[str, tuple[int, int]] = {}
    # Intent id → the ids of its events that are not records.
    event_ids: dict[str, set[str]] = {}
    # Intent id → why its claim was cancelled.
    cancel_reasons: dict[str, str] = {}
    notes: dict[str, list[Place]] = {}
    journals: dict[str, Journal] = {}
    streams: dict[str, Stream] = {}
    # Work id → the positions of partial events that no longer count, until `retracted` says so.
    retractions: dict[str, list[int]] = {}
    # A child's id → the call that waits, or waited, for it.
    call_of: dict[str, Wait] = {}

    # Spending, in decimals so that ten times 0.1 reaches a limit of 1.
    usage: dict[str, Decimal] = {}
    usage_of_work: dict[str, dict[str, Decimal]] = {}
    budget: dict[str, Decimal] = {}
    over_budget: bool = False
    # While a budget that it shares with other graphs is spent.
    held: ev.BudgetHeld | None = None
    # Of a graph that only sets such a budget.
    shared_budget: tuple[ev.SharedBudgetSet, int] | None = None

    # Of a graph that `start`, `again` or `fork` began.
    run: ev.RunStarted | None = None
    run_position: int = 0
    next_graph: str | None = None

    # Their digests, until they are erased.
    labels: tuple[bytes, ...] = ()
    labels_at: Place = (0, None)
    mail: Mail | None = None
    # What its events have added to the lookups table. The store takes these as it writes them.
    counted: dict[bytes, int] = {}

    # In a copy of a log. Work id → whether it may have gone further in the original, and the same
    # for the supervisor. Use `copies.may_have_gone_on`.
    copied_work: dict[str, bool] = {}
    is_supervisor_copied: bool = False

    wakes: Wakes = msgspec.field(default_factory=Wakes)

    # Look-ups that only the store needs, filled when it asks.
    written: Any = None
    claim_of_intent: dict[str, Claim] = {}
    owner_of_operator: dict[str, str] = {}

    def latest(self, work_id: str) -> Node:
        """The work, or the last of its replacements."""
        later = self.later_replacement
        while work_id in later:
            following = later[work_id]
            later[work_id] = work_id = later.get(following, following)
        return self.nodes[work_id]

    def items_in_order(self, group_id: str) -> list[Item]:
        return sorted(self.groups[group_id].values(), key=lambda item: item.order)

    def generation(self, work_id: str) -> int:
        return len(self.past_claims.get(work_id, ()))

    def claimed(self, work_id: str) -> tuple[Node, Claim]:
        """For the fold, where work with no claim means an impossible history."""
        node = self.nodes[work_id]
        if node.claim is None:
            raise KeyError(f"{work_id} has no claim")
        return node, node.claim

    def journal(self, work_id: str) -> Journal:
        return self.journals.get(work_id) or self.journals.setdefault(work_id, Journal())

    @property
    def has_uncovered_facts(self) -> bool:
        return self.wakes.last_fact(self.position) > self.wakes.covered


def find_work(state: GraphState, work_id: str) -> Node:
    node = state.nodes.get(work_id)
    if node is None:
        raise GraphError(
            "work_not_found",
            f"graph {state.graph_id!r} has no work {work_id!r}. "
            "Check the id, or add the work first.",
        )
    return node


def source_key(source: ev.Source) -> tuple[str, str, str]:
    return source.session_id, source.run_id, source.tool_call_id


def prefixes_of(work_id: str) -> list[str]:
    parts = work_id.split("/")
    return ["/".join(parts[:count]) for count in range(1, len(parts))]
