"""Which work the report shows, how it is linked, and which of it is drawn as one block."""

import math
import unicodedata
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import Literal, NamedTuple

from ...projections.explain.history import GraphHistory
from ...projections.state.graph import GraphState
from ...projections.state.links import record_owners
from ...projections.state.nodes import Node
from ...projections.state.phases import (
    APPROVAL,
    ASKING,
    CLAIMED_UNAVAILABLE,
    CONFIRM,
    FAILED,
    RUNNING,
    STOPPING,
    UNAVAILABLE,
)
from ..terminal import visible
from .layout import Size, lay_out, layers_of

MAX_LINKS = 100_000
MAX_EDGES = 6_000
# This many items of one agent that feed the same work are drawn as a block, with shared edges.
MIN_BLOCK = 5

_HEIGHT, _CELL_HEIGHT, _HEADER, _PADDING, _GAP = 44, 26, 28, 8, 6
_CHAR_WIDTH, _MAX_CHARS = 7.3, 30
_NEEDS_A_LOOK = (
    FAILED,
    APPROVAL,
    ASKING,
    CONFIRM,
    RUNNING,
    STOPPING,
    UNAVAILABLE,
    CLAIMED_UNAVAILABLE,
)

LinkKind = Literal["after", "each", "record", "operator", "replaces", "child"]


class Dependency(NamedTuple):
    """It holds from one position, and until another if its source was replaced before use."""

    source: str
    kind: LinkKind
    since: int
    until: int | None = None


class Unit(NamedTuple):
    """What the layout places: one item, `each` work around its items, or a block of like items."""

    owner: str | None
    cells: list[str]
    left_out: Sequence[str] = ()

    def within(self, shown: Container[str]) -> "Unit | None":
        """The part of it that the page draws, if any."""
        cells = [cell for cell in self.cells if cell in shown]
        left_out = [cell for cell in self.cells if cell not in shown]
        is_drawn = bool(cells) if self.owner is None else self.owner in shown
        return Unit(self.owner, cells, left_out) if is_drawn else None


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int


class NotDrawn(NamedTuple):
    """How many members a frame has, from `position` on, that the page leaves out."""

    position: int
    total: int


class PlacedUnit(NamedTuple):
    """A unit in its place. `owner` and `cells` are numbers of work on the page."""

    x: int
    y: int
    width: int
    height: int
    owner: int | None
    cells: list[int]
    not_drawn: list[NotDrawn]


class DrawnEdge(NamedTuple):
    """All links of one kind between two frames. It lasts as long as any of them."""

    source: int
    target: int
    kind: LinkKind
    since: int
    until: int | None
    path: str


def choose_work(state: GraphState, troubled: Container[str], limit: int) -> dict[str, int]:
    """Ids → numbers on the page.

    First comes what needs a look now, then what had a failure or a decision, and then each sort of
    work in turn.
    """
    seen: Counter[tuple[str, bool, int, int, int]] = Counter()
    ranks: dict[str, tuple[int, int]] = {}
    for node in state.nodes.values():
        rank = 0 if node.phase in _NEEDS_A_LOOK else 1 if node.work_id in troubled else 2
        sort = node.spec.agent, node.is_group, node.phase, len(node.spec.after).bit_length(), rank
        seen[sort] += 1
        # The first of each sort is drawn too, so that much trouble does not hide the graph's shape.
        ranks[node.work_id] = min(rank, 1) if seen[sort] == 1 else rank, seen[sort]
    chosen: set[str] = set()
    for work_id in sorted(ranks, key=ranks.__getitem__):
        # An item brings its group along.
        wanted = {work_id, state.nodes[work_id].spec.work_id} - chosen
        if len(chosen) + len(wanted) <= limit:
            chosen |= wanted
    in_order = (work_id for work_id in state.nodes if work_id in chosen)
    return {work_id: number for number, work_id in enumerate(in_order)}


def draw(history: GraphHistory, shown: dict[str, int], stops: Sequence[int]) -> dict[str, object]:
    """`stops` are the positions that the slider can reach."""
    state, added_at = history.state, history.added_at
    all_links = {each: list(_links(history, node)) for each, node in state.nodes.items()}
    links = _kept_links(all_links, shown)
    units = [unit for whole in _units(state, all_links) if (unit := whole.within(shown))]
    unit_of = {
        work_id: number
        for number, unit in enumerate(units)
        for work_id in (unit.owner, *unit.cells, *unit.left_out)
        if work_id is not None
    }
    edges: dict[tuple[int, int, LinkKind], list[Dependency]] = defaultdict(list)
    for work_id, target in unit_of.items():
        for link in all_links[work_id]:
            if unit_of.get(link.source, target) != target:
                edges[unit_of[link.source], target, link.kind].append(link)
    drawn = list(edges)[:MAX_EDGES]
    labels = _labels(state, shown)
    grids = [_Grid(state, unit, labels) for unit in units]
    layout = lay_out([grid.size for grid in grids], list(dict.fromkeys(e[:2] for e in edges)))

    boxes: dict[str, Box] = {}
    frames: list[PlacedUnit] = []
    for unit, grid, (x, y) in zip(units, grids, layout.corners, strict=True):
        box = Box(x, y, *grid.size)
        if unit.owner is not None:
            boxes[unit.owner] = box
        boxes.update(zip(unit.cells, grid.cells(x, y), strict=True))
        not_drawn = _totals([added_at[each] for each in unit.left_out], stops)
        cells = [shown[cell] for cell in unit.cells]
        frames.append(PlacedUnit(*box, shown.get(unit.owner or ""), cells, not_drawn))
    return {
        "size": layout.size,
        "units": frames,
        "boxes": [boxes[work_id] for work_id in shown],
        "labels": [labels[work_id] for work_id in shown],
        "links": [[(shown[link.source], *link[1:]) for link in links[each]] for each in shown],
        "moreLinks": [len(all_links[each]) - len(links[each]) for each in shown],
        "edges": [
            DrawnEdge(*edge, *_lifetime(edges[edge]), layout.path(*edge[:2])) for edge in drawn
        ],
        "moreEdges": len(edges) - len(drawn),
    }


def _totals(positions: list[int], stops: Sequence[int]) -> list[NotDrawn]:
    """How many of the positions each stop has reached, wherever that changes."""
    reached = {stops[bisect_left(stops, at)]: n for n, at in enumerate(sorted(positions), 1)}
    return [NotDrawn(*pair) for pair in reached.items()]


def _kept_links(
    links: dict[str, list[Dependency]], shown: dict[str, int]
) -> dict[str, list[Dependency]]:
    """Each shown item's links from shown work, as far as the page has room."""
    kept: dict[str, list[Dependency]] = {}
    spare = MAX_LINKS
    for work_id in shown:
        kept[work_id] = [link for link in links[work_id] if link.source in shown][: max(spare, 10)]
        spare -= len(kept[work_id])
    return kept


def _links(history: GraphHistory, node: Node) -> Iterator[Dependency]:
    """What the work depends on, and for how long: a link moves on to each replacement."""
    state, added_at = history.state, history.added_at
    spec, since = node.spec, added_at[node.work_id]
    fixed_at = node.claim.position if node.claim else math.inf

    def through_replacements(name: str, kind: LinkKind) -> Iterator[Dependency]:
        start = since
        while (successor := state.replaced_by.get(name)) and added_at[successor] < fixed_at:
            if added_at[successor] > start:
                yield Dependency(name, kind, start, added_at[successor])
            name, start = successor, max(start, added_at[successor])
        yield Dependency(name, kind, start)
        if kind == "after" and name in state.groups:  # Its replaced items lie outside it.
            for old in state.replaced_by:
                if old != name and state.nodes[old].spec.work_id == name:
                    yield from (
                        link for link in through_replacements(old, kind) if link.source != old
                    )

    if node.item is not None:
        yield Dependency(node.item.source.event.work_id, "each", since)
    else:
        if spec.each is not None:
            yield from through_replacements(spec.each, "each")
        if spec.replaces is not None:
            yield Dependency(spec.replaces, "replaces", since)
    for name in spec.after:
        yield from through_replacements(name, "after")
    yield from (Dependency(owner, "record", since) for owner in record_owners(state, spec))
    if node.item is None and (adder := history.adder_of(node)) is not None:
        yield Dependency(adder, "child", since)
    if spec.operator is not None:
        yield Dependency(spec.operator, "operator", since)


def _lifetime(links: list[Dependency]) -> tuple[int, int | None]:
    ends = [link.until for link in links if link.until is not None]
    return min(link.since for link in links), max(ends) if len(ends) == len(links) else None


def _units(state: GraphState, links: dict[str, list[Dependency]]) -> list[Unit]:
    items: dict[str, list[str]] = {}
    for work_id in links:
        members = items.setdefault(state.nodes[work_id].spec.work_id, [])
        if state.nodes[work_id].item is not None:
            members.append(work_id)
    owners = list(items)
    numbers = {owner: number for number, owner in enumerate(owners)}
    feeds: list[set[int]] = [set() for _ in owners]
    for work_id, incoming in links.items():
        target = numbers[state.nodes[work_id].spec.work_id]
        for link in incoming:
            feeds[numbers[state.nodes[link.source].spec.work_id]].add(target)
    pairs = [(source, target) for source, targets in enumerate(feeds) for target in targets]
    layers: dict[int, list[int]] = defaultdict(list)
    for number, layer in enumerate(layers_of(len(owners), pairs)):
        layers[layer].append(number)

    # From the last layer back, so that items which feed one block can be a block themselves.
    leaders = list(range(len(owners)))
    for layer in sorted(layers, reverse=True):
        alike: dict[tuple[str, frozenset[int]], list[int]] = defaultdict(list)
        for number in layers[layer]:
            node = state.nodes[owners[number]]
            if not node.is_group:
                fed = frozenset(leaders[target] for target in feeds[number])
                alike[node.spec.agent, fed].append(number)
        for block in alike.values():
            if len(block) >= MIN_BLOCK:
                for number in block:
                    leaders[number] = block[0]
    blocks: dict[int, list[str]] = defaultdict(list)
    for owner, leader in zip(owners, leaders, strict=True):
        blocks[leader].append(owner)
    return [
        Unit(None, block) if len(block) > 1 else Unit(block[0], items[block[0]])
        for block in blocks.values()
    ]


def _labels(state: GraphState, shown: dict[str, int]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for work_id in shown:
        item, parent = state.nodes[work_id].item, state.nodes[work_id].spec.parent
        prefix = "" if parent is None else f"{parent}/"
        label = visible(work_id.removeprefix(prefix) if item is None else item.key)
        # Long ids tend to differ at the end.
        fits = _columns(label) <= _MAX_CHARS
        keep = _MAX_CHARS - 1
        while not fits and _columns(label[-keep:]) >= _MAX_CHARS:
            keep -= 1
        labels[work_id] = label if fits else f"…{label[-keep:]}"
    return labels


def _columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def _width(text: str) -> int:
    return round(_columns(text) * _CHAR_WIDTH) + 38


class _Grid:
    """A unit's size, and the places of its cells: a little wider than high, filled by column."""

    def __init__(self, state: GraphState, unit: Unit, labels: dict[str, str]) -> None:
        self._count = len(unit.cells)
        spec = state.nodes[unit.owner or unit.cells[0]].spec
        name, agent = labels.get(unit.owner or "", ""), visible(spec.agent)[:_MAX_CHARS]
        if not unit.cells and spec.each is None:
            self.size: Size = max(_width(name), _width(agent), 84), _HEIGHT
            return
        drawn = ", 0,000 drawn" if unit.left_out else ""
        least = _width(f"{name} 0000 × {agent}{drawn}") - 2 * _PADDING
        width = max((_width(labels[cell]) for cell in unit.cells), default=least)
        columns = max(1, round(math.sqrt(self._count * _CELL_HEIGHT / width * 1.4)))
        self._rows = max(1, math.ceil(self._count / columns))
        self._width = max(width, math.ceil((least + _GAP) / columns) - _GAP)
        self.size = (
            columns * (self._width + _GAP) - _GAP + 2 * _PADDING,
            _HEADER + self._rows * (_CELL_HEIGHT + _GAP) - _GAP + _PADDING,
        )

    def cells(self, x: int, y: int) -> Iterator[Box]:
        for number in range(self._count):
            column, row = divmod(number, self._rows)
            left = x + _PADDING + column * (self._width + _GAP)
            yield Box(left, y + _HEADER + row * (_CELL_HEIGHT + _GAP), self._width, _CELL_HEIGHT)
