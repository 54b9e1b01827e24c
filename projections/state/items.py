"""Keeping the items of `each` work in line with the keyed records of its source.

An item whose key the source takes back is dropped. If the key comes again, the item is restored and
rechecked, so that it keeps its result if the value is the same. Nodes whose phase may have changed
go into `reached`.
"""

from collections.abc import Container, Iterator

from ...eventlog.events import ItemAdded
from .graph import GraphState
from .links import children_of
from .nodes import Item, Node, Ref
from .phases import BAD, DOOMED, GOOD, OPEN, SKIP, WAITING

# The order of a flattened item is its source item's, then its own position below this bit.
_POSITION_BITS = 48

_Keyed = tuple[str, Ref, int]


def count_input(node: Node, outcome: int, sign: int = 1) -> None:
    """Add an input with that outcome to the node's counts or, with a sign of -1, take it out."""
    if outcome == OPEN:
        node.missing += sign
    elif outcome == BAD:
        node.bad += sign
    elif outcome == DOOMED:
        node.missing += sign
        node.doomed += sign
    elif outcome == SKIP:
        node.skipped += sign


def catch_up(state: GraphState, group: Node, reached: list[Node]) -> None:
    """Give a group an item for each key that its source gives now, and no other."""
    source, items = state.latest(group.spec.each or ""), state.groups[group.work_id]
    if items and group.spec.follows_replacements:
        positions = {ref.position for _, ref, _ in _keyed_records_for(state, group, source)}
        for key in [key for key, item in items.items() if item.source.position not in positions]:
            _drop(state, group, key, reached)
    for record in _keyed_records_for(state, group, source):
        _take(state, group, *record, reached)


def on_keyed_emit(state: GraphState, node: Node, key: str, ref: Ref, reached: list[Node]) -> None:
    """The first value of a key stands, until a redo."""
    keyed = state.keyed_records.setdefault(node.work_id, {})
    if key not in keyed:
        keyed[key] = (ref, ref.position)
        for group_id in state.followers.get(node.work_id, ()):
            _take(state, state.nodes[group_id], key, ref, ref.position, reached)
        for group, item in _flattening(state, node):
            _take(state, group, *_flattened(state, group, item, key, ref), reached)


def on_item_outcome(state: GraphState, node: Node, item: Item, reached: list[Node]) -> None:
    """An item's result is a keyed record of its group, for as long as it stands."""
    source_id = node.spec.work_id
    terminal = state.latest(node.work_id).terminal if node.outcome == GOOD else None
    if terminal is not None and not node.spec.follows_replacements:
        state.keyed_records.setdefault(source_id, {}).setdefault(item.key, (terminal, item.order))
    for group in map(state.nodes.__getitem__, state.followers.get(source_id, ())):
        if group.spec.flatten:
            continue
        if terminal is not None:
            _take(state, group, item.key, terminal, item.order, reached)
        elif _follows_changes(state, group):
            _drop(state, group, item.key, reached)


def take_back_emits(
    state: GraphState, node: Node, heir_id: str, reached: list[Node], kept: Container[object] = ()
) -> None:
    """Drop the items that were made from the work's records, but for those keys."""
    for group_id in state.followers.get(heir_id, ()):
        group = state.nodes[group_id]
        if _follows_changes(state, group):
            for key, item in list(state.groups[group_id].items()):
                if item.source.event.key not in kept:
                    _drop(state, group, key, reached)
    _drop_flattened(state, node, reached, kept)


def forget_emits(state: GraphState, node: Node, reached: list[Node]) -> None:
    """The work runs anew, so the keys that it gave may take new values."""
    entries = state.journals[node.work_id].entries if node.work_id in state.journals else {}
    # Steps that are kept will not emit theirs again.
    kept = {key for entry in entries.values() for key in entry.keys}
    take_back_emits(state, node, node.work_id, reached, kept)
    if keyed := state.keyed_records.get(node.work_id):
        state.keyed_records[node.work_id] = {
            key: record for key, record in keyed.items() if key in kept
        }


def _follows_changes(state: GraphState, group: Node) -> bool:
    """Format 1's `each` work keeps the first value of a key, whatever replaces its source."""
    return group.spec.follows_replacements or state.is_redoing


def _keyed_records_for(state: GraphState, group: Node, source: Node) -> Iterator[_Keyed]:
    if not source.is_group or not group.spec.follows_replacements:
        for key, (ref, order) in state.keyed_records.get(source.work_id, {}).items():
            yield key, ref, order
        return
    for item in state.groups.get(source.work_id, {}).values():
        if item.work_id in state.nodes:
            member = state.latest(item.work_id)
            if group.spec.flatten:
                for key, (ref, _) in state.keyed_records.get(member.work_id, {}).items():
                    yield _flattened(state, group, item, key, ref)
            elif member.outcome == GOOD and member.terminal is not None:
                yield item.key, member.terminal, item.order


def _flattening(state: GraphState, node: Node) -> Iterator[tuple[Node, Item]]:
    """The groups that make items of this work's emits, if it is an item or replaces one."""
    if not state.has_flatten:
        return
    while node.item is None and node.work_id in state.stands_in_for:
        node = state.nodes[state.stands_in_for[node.work_id]]
    if node.item is not None and node.staleness != "dropped":
        for group_id in state.followers.get(node.spec.work_id, ()):
            if state.nodes[group_id].spec.flatten:
                yield state.nodes[group_id], node.item


def _flattened(state: GraphState, group: Node, item: Item, key: str, ref: Ref) -> _Keyed:
    """A key that is taken, as by "a" with "b/c" and "a/b" with "c", gets a "~" appended."""
    items, dropped = state.groups[group.work_id], state.dropped_items.get(group.work_id, {})
    key, free = f"{item.key}/{key}", None
    while (holder := items.get(key) or dropped.get(key)) and holder.source is not ref:
        if key not in items:
            free = free or key
        key += "~"
    return key if holder else free or key, ref, (item.order << _POSITION_BITS) + ref.position


def _drop_flattened(
    state: GraphState, node: Node, reached: list[Node], kept: Container[object] = ()
) -> None:
    for group, item in _flattening(state, node):
        for key, (ref, _) in state.keyed_records.get(node.work_id, {}).items():
            if key not in kept:
                _drop(state, group, _flattened(state, group, item, key, ref)[0], reached)


def _is_live(group: Node) -> bool:
    return group.status == "requested" and group.staleness != "dropped"


def _take(
    state: GraphState, group: Node, key: str, ref: Ref, order: int, reached: list[Node]
) -> None:
    items = state.groups[group.work_id]
    if key in items or not _is_live(group) or ref.event.record_id is None:
        return
    dropped = state.dropped_items.get(group.work_id, {}).pop(key, None)
    if dropped is None:
        work_id = f"{group.work_id}/{key}"
        while work_id in state.nodes:  # The child of another item has it.
            work_id += "~"
        items[key] = Item(work_id, key, ref, order)
        group.missing += 1
        # An item of a stopped source was redone or replaced. Format 1's work stays complete.
        if group.phase != WAITING and group.spec.follows_replacements:
            reached.append(group)
        state.derived.append(ItemAdded(work_id, group.work_id, key, ref.event.record_id))
        return
    node = state.nodes[dropped.work_id]
    node.item = items[key] = Item(node.work_id, key, ref, order)
    node.staleness = None if node.claim is None else "recheck"
    node.dependents = [group.work_id, *node.dependents]
    if dropped.source.event.payload != ref.event.payload:
        state.approvals.pop(node.work_id, None)
    count_input(group, node.outcome)
    reached += (group, node)
    for part in _unfinished_parts(state, node):
        if part.staleness == "dropped":
            part.staleness = None if part.claim is None else "recheck"
            reached.append(part)
            if part.is_group:
                catch_up(state, part, reached)
    member = state.latest(node.work_id)
    for follower, item in _flattening(state, member):
        for emitted_key, (emitted, _) in state.keyed_records.get(member.work_id, {}).items():
            _take(
                state, follower, *_flattened(state, follower, item, emitted_key, emitted), reached
            )
    on_item_outcome(state, node, node.item, reached)


def _drop(state: GraphState, group: Node, key: str, reached: list[Node]) -> None:
    items = state.groups[group.work_id]
    if key not in items or not _is_live(group):
        return
    item = items.pop(key)
    node = state.nodes.get(item.work_id)
    reached.append(group)
    if node is None:
        record_id = item.source.event.record_id or ""
        state.derived.remove(ItemAdded(item.work_id, group.work_id, key, record_id))
        group.missing -= 1
        return
    _drop_flattened(state, state.latest(node.work_id), reached)
    for follower in map(state.nodes.__getitem__, state.followers.get(group.work_id, ())):
        if not follower.spec.flatten:
            _drop(state, follower, key, reached)
    state.dropped_items.setdefault(group.work_id, {})[key] = item
    count_input(group, node.outcome, -1)
    node.staleness, node.dependents = "dropped", list(node.dependents[1:])
    reached.append(node)
    for part in _unfinished_parts(state, node):
        part.staleness = "dropped"
        reached.append(part)


def _unfinished_parts(state: GraphState, item: Node) -> list[Node]:
    """Its children and their parts, which are dropped and restored with it."""
    found = [item]
    for whole in found:
        if whole.is_group:
            names = [each.work_id for each in state.groups[whole.work_id].values()]
        else:
            names = children_of(state, whole.work_id)
        parts = (state.nodes[name] for name in names if name in state.nodes)
        # A replacement may have given dropped work its outcome.
        found += (p for p in parts if p.outcome not in (GOOD, SKIP) or p.staleness == "dropped")
    return found[1:]
