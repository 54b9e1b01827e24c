"""A schedule as it would stand after some updates, and the rules that each of them must meet.

It never touches the graph's state, so several updates can be judged before any is applied.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

from ....eventlog.errors import GraphError
from ....eventlog.events import Finished, ScheduleUpdated, WorkAdded, WorkStopped
from ...topology import refuse_cycles
from ..graph import GraphState, prefixes_of, source_key
from ..links import dependents_of, named_inputs, parts_of, whole_of
from ..phases import SKIPPED
from .refusals import inconsistent, schedule_closed


class PendingSchedule:
    def __init__(self, state: GraphState) -> None:
        self.state = state
        self.revision = state.revision
        self.finish = state.finish
        self.added: dict[str, WorkAdded] = {}
        self._stopped: set[str] = set()
        self._replaced_by: dict[str, str] = {}
        self._prefixes: set[str] = set()

    def spec(self, work_id: str) -> WorkAdded | None:
        """An item of `each` work has its group's spec."""
        node = self.state.nodes.get(work_id)
        return self.added.get(work_id) if node is None else node.spec

    def is_group(self, work_id: str) -> bool:
        spec = self.spec(work_id)
        return spec is not None and spec.each is not None and spec.work_id == work_id

    def is_stopped(self, work_id: str) -> bool:
        node = self.state.nodes.get(work_id)
        return work_id in self._stopped or (node is not None and node.status == "stopped")

    def replacement(self, work_id: str) -> str | None:
        return self._replaced_by.get(work_id) or self.state.replaced_by.get(work_id)

    def result_records(self, result_ids: Sequence[str]) -> tuple[str, ...]:
        return tuple(record for name in result_ids for record in self._records_of(name))

    def admit(
        self, added: Sequence[WorkAdded], stops: Sequence[WorkStopped], finish: Finished | None
    ) -> None:
        """Take in one update, or refuse it. After a refusal it is of no further use."""
        if self.finish is not None:
            raise schedule_closed(self.state.graph_id)
        check_shape(len(added), len(stops), finish is not None)
        refuse_repeats(added)
        may_cycle = False
        for work in added:
            if work.work_id in self.state.nodes or work.work_id in self.added:
                raise changed_work(work.work_id)
            # Work that only names what came before it cannot close a cycle.
            if not may_cycle and (work.after or work.each or work.operator or work.replaces):
                may_cycle = work.replaces is not None or not self._knows_inputs(work)
            self.added[work.work_id] = work
            if "/" in work.work_id and work.parent is None:
                self._prefixes.update(prefixes_of(work.work_id))
        for work in added:
            if may_cycle:
                self._check_names(work)
            self._check_work(work)
        if may_cycle:
            refuse_cycles(
                [work.work_id for work in added],
                self._successors(),
                "Each waits for the next. Remove one of those links from after, each or replaces.",
            )
        for stop in stops:
            if self.spec(stop.work_id) is None:
                raise unknown_work("a stop", stop.work_id)
            self._stopped.add(stop.work_id)
        if finish is not None and finish.record_ids != self.result_records(finish.result_ids):
            raise inconsistent("the finish lists other records than its results stand for")
        self.revision += 1
        self.finish = finish

    def check_owners_return(self, work_ids: Sequence[str]) -> None:
        """Follow-ups wait again for an owner that is redone, so it must not wait for them."""
        state = self.state
        refuse_cycles(
            [name for name in work_ids if name in state.follow_ups and name not in state.operators],
            self._waits_on,
            "A follow-up waits for its operator's owner. Replace the owner instead of redoing it.",
        )

    def _knows_inputs(self, work: WorkAdded) -> bool:
        nodes, added = self.state.nodes, self.added
        return not [name for name in named_inputs(work) if name not in added and name not in nodes]

    def _check_names(self, work: WorkAdded) -> None:
        for field, names in (
            ("after", work.after),
            ("each", (work.each,)),
            ("operator", (work.operator,)),
            ("replaces", (work.replaces,)),
        ):
            for name in names:
                if name is not None and self.spec(name) is None:
                    raise unknown_work(f"`{field}` of work {work.work_id!r}", name)

    def _check_work(self, work: WorkAdded) -> None:
        work_id = work.work_id
        for record_id in work.input_ids:
            if record_id not in self.state.records:
                raise GraphError(
                    "record_not_found",
                    f"`input_ids` of work {work_id!r} names {record_id!r}, which is no committed "
                    "record. Take ids from view.records, or use `after` for work ids.",
                )
        if work.each is not None and (work_id in self._prefixes or work_id in self.state.prefixes):
            raise _reserved(work_id, work_id)
        if work.has_format_2_fields:
            self._check_new_fields(work)
        if "/" in work_id and work.parent is None:
            for prefix in prefixes_of(work_id):
                if self.is_group(prefix):
                    raise _reserved(work_id, prefix)
        if work.operator is not None:
            if work.each is not None or self.is_group(work.operator):
                raise _invalid(work_id, "`each` work has an operator per item. Name one item.")
            owner = self.spec(work.operator)
            if owner is not None and owner.operator is not None and owner is not work:
                raise inconsistent(f"the operator of {work_id!r} is not named by its owner")
        if work.replaces is not None:
            self._check_replacement(work, work.replaces)

    def _check_new_fields(self, work: WorkAdded) -> None:
        if work.flatten and not (work.each and self.is_group(work.each)):
            raise _invalid(work.work_id, "`flatten` needs `each` to name other `each` work.")
        if work.parent is not None and (work.parent not in self.state.nodes or work.replaces):
            raise _invalid(work.work_id, "a child has a parent, and cannot replace work.")

    def _check_replacement(self, work: WorkAdded, target_id: str) -> None:
        earlier = self.replacement(target_id)
        if earlier is not None:
            raise GraphError(
                "already_replaced",
                f"work {work.work_id!r} replaces {target_id!r}, which {earlier!r} already "
                f"replaces. Replace {earlier!r} instead.",
            )
        if work.each is not None:
            replaced: str | None = target_id
            seen: set[str] = set()
            while replaced is not None and replaced not in seen:
                seen.add(replaced)
                spec = self.spec(replaced)
                if spec is not None and spec.work_id != replaced:
                    raise _invalid(work.work_id, "`each` work cannot replace an item. Drop `each`.")
                replaced = spec.replaces if spec else None
        self._replaced_by[target_id] = work.work_id

    def _successors(self) -> Callable[[str], Iterator[str]]:
        """Stored work leads back to new work only through work that is now replaced."""
        downstream = cache(self._downstream_of_replaced)
        return lambda work_id: (
            name
            for name in self._waits_on(work_id)
            if name in self.added or name in self._replaced_by or name in downstream()
        )

    def _downstream_of_replaced(self) -> set[str]:
        state = self.state
        reached = [name for name in self._replaced_by if name in state.nodes]
        sources = list(reached)
        for source_id in sources:  # Their items are dropped, and wait for their keys to come again.
            for group in map(state.nodes.__getitem__, state.followers.get(source_id, ())):
                if group.spec.follows_replacements and group.status == "requested":
                    sources.append(group.work_id)
                    reached += parts_of(state, group.work_id)
        found = set(reached)
        for work_id in reached:
            node = state.nodes[work_id]
            # Also a skipped owner, which new inputs would bring back.
            may_gate = node.status == "requested" and work_id not in state.operators
            for name in (
                *dependents_of(state, node),
                *(state.follow_ups.get(work_id, ()) if may_gate else ()),
                node.spec.replaces,
                whole_of(node),
            ):
                if name is not None and name not in found:
                    found.add(name)
                    reached.append(name)
        return found

    def _waits_on(self, work_id: str) -> Iterator[str]:
        replacement = self.replacement(work_id)
        spec = self.spec(work_id)
        if replacement is not None:
            yield replacement
        elif spec is not None:
            yield from spec.after
            # Also dropped items and the children of ended calls, which a redo can bring back.
            yield from parts_of(self.state, work_id)
            if spec.each is not None and (spec.work_id == work_id or spec.follows_replacements):
                yield spec.each
            # A follow-up waits only for its operator to exist, and not once the owner is replaced.
            owner = spec.operator
            if owner and owner not in self.state.operators and not self.replacement(owner):
                yield owner

    def _is_reopened(self, name: str) -> bool:
        """Whether an update that is not yet applied replaces the work, or its source."""
        node = self.state.latest(name)
        while node.work_id not in self._replaced_by:
            if not node.is_group:
                return False
            node = self.state.latest(node.spec.each or "")
        return True

    def _records_of(self, name: str) -> list[str]:
        state = self.state
        if name in state.records:
            return [name]
        if name in state.nodes and not self._is_reopened(name):
            node = state.latest(name)
            if node.is_group and not node.missing:
                items = state.items_in_order(node.work_id)
                return [record for item in items for record in self._records_of(item.work_id)]
            if node.terminal and node.terminal.event.record_id and node.staleness is None:
                return [node.terminal.event.record_id]
            if node.phase == SKIPPED:
                return []
        raise GraphError(
            "result_not_committed",
            f"the finish names {name!r}, which is neither a committed record nor work that has "
            "ended. Wait for it, or leave it out.",
        )


def check_update(state: GraphState, event: ScheduleUpdated) -> None:
    if event.revision != state.revision + 1:
        raise inconsistent(f"revision {event.revision} follows revision {state.revision}")
    if event.update_id in state.updates or source_key(event.source) in state.update_of_source:
        raise inconsistent(f"revision {event.revision} repeats an update id or a source")
    added = [node.spec for node in state.staged_work]
    for work in added:
        for shared in (work.shared_instruction, work.shared_args):
            if shared is not None and state.contents.get(shared.digest) != shared.position:
                raise inconsistent(f"work {work.work_id!r} shares content that the graph lacks")
    PendingSchedule(state).admit(added, state.staged_stops, event.finish)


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


def changed_work(work_id: str, differences: Sequence[str] = ()) -> GraphError:
    detail = f" with a different {', '.join(differences)}" if differences else ""
    return GraphError(
        "duplicate_work_id",
        f"work {work_id!r} is already in the graph{detail}. "
        f"Give the new work a new id and replaces={work_id!r}, or use a new graph.",
    )


def unknown_work(who: str, name: str) -> GraphError:
    return GraphError(
        "unknown_work",
        f"{who} names {name!r}, which is not in the graph. Correct the id, or add that work.",
    )


def _reserved(work_id: str, group_id: str) -> GraphError:
    return _invalid(
        work_id, f"ids that start with {group_id + '/'!r} belong to `each` items. Rename one side."
    )


def _invalid(work_id: str, problem: str) -> GraphError:
    return GraphError("invalid_work", f"work {work_id!r}: {problem}")
