"""Spelling out every stop that an update implies, so that folds need not derive them."""

from collections.abc import Iterator, Sequence

from ...eventlog.events import WorkAdded, WorkStopped
from ...projections.state.checks.pending_schedule import PendingSchedule
from ...projections.state.links import dependents_of, parts_of, record_owners
from ...projections.state.phases import COMPLETED, SKIPPED
from ..protocol.work import Stop


def expand_stops(
    pending: PendingSchedule, added: Sequence[WorkAdded], stops: Sequence[Stop]
) -> list[WorkStopped]:
    """Dependents come first. Stopped or replaced work takes its unfinished parts along."""
    stopped: dict[str, WorkStopped] = {}

    def stop_parts(work_id: str, reason: str) -> None:
        wholes = [work_id]
        for whole_id in wholes:
            for part in map(pending.state.latest, parts_of(pending.state, whole_id)):
                has_ended = part.phase in (COMPLETED, SKIPPED)
                if not (has_ended or pending.is_stopped(part.work_id) or part.work_id in stopped):
                    stopped[part.work_id] = WorkStopped(part.work_id, reason, whole_id)
                    wholes.append(part.work_id)

    dependents = _Dependents(pending, added) if any(stop.cascade for stop in stops) else None
    for stop in stops:
        if dependents is not None and stop.cascade:
            for work_id in dependents.of(stop.target_id):
                stop_parts(work_id, stop.reason)  # Even of stopped work: one may have been redone.
                if not pending.is_stopped(work_id):
                    stopped.setdefault(work_id, WorkStopped(work_id, stop.reason, stop.target_id))
        stop_parts(stop.target_id, stop.reason)
        stopped[stop.target_id] = WorkStopped(stop.target_id, stop.reason)
    for work in added:
        if work.replaces is not None:
            stop_parts(work.replaces, f"replaced by {work.work_id}")
    return list(stopped.values())


class _Dependents:
    def __init__(self, pending: PendingSchedule, added: Sequence[WorkAdded]) -> None:
        self._state = pending.state
        self._pending = {**pending.added, **{work.work_id: work for work in added}}
        self._replaced = {work.replaces for work in self._pending.values()}
        self._new_dependents: dict[str, list[str]] = {}
        for work in self._pending.values():
            owners = record_owners(self._state, work)
            for name in (*work.after, *owners, *([work.each] if work.each else ())):
                self._new_dependents.setdefault(name, []).append(work.work_id)
        self._seen: set[str] = set()

    def of(self, target_id: str) -> Iterator[str]:
        """All that depends on the target and is not yet listed, each after its own dependents."""
        path = [(target_id, self._direct(target_id, is_target=True))]
        while path:
            following = next(path[-1][1], None)
            if following is None:
                work_id = path.pop()[0]
                if path:
                    yield work_id
            elif following not in self._seen and not self._is_replaced(following):
                self._seen.add(following)
                path.append((following, self._direct(following)))

    def _direct(self, work_id: str, is_target: bool = False) -> Iterator[str]:
        name: str | None = work_id
        names: set[str] = set()
        # Whoever names replaced work depends on its replacement.
        while name is not None and name not in names:
            names.add(name)
            node = self._state.nodes.get(name)
            yield from self._new_dependents.get(name, ())
            if node is None:
                name = self._pending[name].replaces if name in self._pending else None
            elif node.item is None:
                yield from dependents_of(self._state, node)
                # Its items stop with it, so whatever names one of them depends on it too.
                for item_id in parts_of(self._state, name) if node.is_group else ():
                    readers = self._direct(self._state.latest(item_id).work_id)
                    yield from (other for other in readers if other != name)
                name = node.spec.replaces
            else:
                # Stopping one item spares its siblings, but not what joins them all.
                group_id = node.spec.work_id
                yield from (
                    other for other in dependents_of(self._state, node) if other != group_id
                )
                if is_target:
                    yield from self._joins_of(group_id)
                else:
                    yield group_id
                name = None

    def _joins_of(self, group_id: str) -> Iterator[str]:
        groups, seen = [group_id], {group_id}
        for name in groups:
            for dependent_id in self._direct(name):
                dependent = self._state.nodes.get(dependent_id)
                spec = dependent.spec if dependent else self._pending[dependent_id]
                if spec.each is None or spec.work_id != dependent_id:
                    yield dependent_id
                # The update is not yet admitted, so its links may form a cycle.
                elif dependent_id not in seen and not self._is_replaced(dependent_id):
                    seen.add(dependent_id)
                    groups.append(dependent_id)

    def _is_replaced(self, work_id: str) -> bool:
        return work_id in self._state.replaced_by or work_id in self._replaced
