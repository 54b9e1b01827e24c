"""Which work the report shows, how it is linked, and which of it is drawn as one block."""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ...projections.state.apply import Progress
from ...projections.state.nodes import Node
from ...projections.state.phases import (
    APPROVAL,
    CLAIMED_UNAVAILABLE,
    CONFIRM,
    FAILED,
    RUNNING,
    STOPPING,
    UNAVAILABLE,
)
from .layout import Size, lay_out, layers_of

MAX_LINKS = 100_000
MAX_EDGES = 6_000
# This many items of one agent that feed the same work are drawn as a block, with shared edges.
MIN_BLOCK = 5

_HEIGHT, _CELL_HEIGHT, _HEADER, _PADDING, _GAP = 44, 26, 28, 8, 6
_CHAR_WIDTH, _MAX_CHARS = 7.3, 30
_NEEDS_A_LOOK = (FAILED, APPROVAL, CONFIRM, RUNNING, STOPPING, UNAVAILABLE, CLAIMED_UNAVAILABLE)

LinkKind = Literal["after", "each", "record", "operator", "replaces"]


class Link(NamedTuple):
    """It holds from one position, and until another if its source was replaced before use."""

    source: str
    kind: LinkKind
    since: int
    until: int | None = None


class Unit(NamedTuple):
    """What the layout places: one item, `each` work around its items, or a block of like items."""

    owner: str | None
    cells: list[str]


def choose_work(progress: Progress, limit: int) -> dict[str, int]:
    """Ids → numbers on the page. Trouble comes first, then each sort of work in turn."""
    seen: Counter[tuple[str, bool, int, int]] = Counter()
    ranks: dict[str, tuple[bool, int]] = {}
    for node in progress.nodes.values():
        sort = node.spec.agent, node.is_group, node.phase, len(node.spec.after).bit_length()
        seen[sort] += 1
        is_urgent = node.phase in _NEEDS_A_LOOK and seen[sort] <= limit // 2
        ranks[node.work_id] = not is_urgent, seen[sort]
    chosen: set[str] = set()
    for work_id in sorted(ranks, key=ranks.__getitem__):
        # An item brings its group along.
        wanted = {work_id, progress.nodes[work_id].spec.work_id} - chosen
        if len(chosen) + len(wanted) <= limit:
            chosen |= wanted
    in_order = (work_id for work_id in progress.nodes if work_id in chosen)
    return {work_id: number for number, work_id in enumerate(in_order)}


def draw(progress: Progress, shown: dict[str, int], added_at: dict[str, int]) -> dict[str, object]:
    links, more_links = _kept_links(progress, shown, added_at)
    units = _units(progress, links)
    unit_of = {
        work_id: number
        for number, unit in enumerate(units)
        for work_id in (unit.owner, *unit.cells)
        if work_id is not None
    }
    # Links between the same two units share one edge, which lasts as long as any of them.
    edges: dict[tuple[int, int, LinkKind], list[Link]] = defaultdict(list)
    for work_id, incoming in links.items():
        for link in incoming:
            if unit_of[link.source] != unit_of[work_id]:
                edges[unit_of[link.source], unit_of[work_id], link.kind].append(link)
    drawn = list(edges)[:MAX_EDGES]
    labels = _labels(progress, shown)
    grids = [_Grid(progress, unit, labels) for unit in units]
    layout = lay_out([grid.size for grid in grids], list(dict.fromkeys(e[:2] for e in edges)))

    boxes: dict[str, tuple[int, int, int, int]] = {}
    for unit, grid, (x, y) in zip(units, grids, layout.corners, strict=True):
        if unit.owner is not None:
            boxes[unit.owner] = x, y, *grid.size
        boxes.update(zip(unit.cells, grid.cells(x, y), strict=True))
    return {
        "size": layout.size,
        "units": [
            (*corner, *grid.size, shown.get(unit.owner or ""), [shown[cell] for cell in unit.cells])
            for unit, grid, corner in zip(units, grids, layout.corners, strict=True)
        ],
        "boxes": [boxes[work_id] for work_id in shown],
        "labels": [labels[work_id] for work_id in shown],
        "links": [[(shown[link.source], *link[1:]) for link in links[each]] for each in shown],
        "moreLinks": more_links,
        "edges": [(*edge, *_lifetime(edges[edge]), layout.path(*edge[:2])) for edge in drawn],
        "moreEdges": len(edges) - len(drawn),
    }


def _kept_links(
    progress: Progress, shown: dict[str, int], added_at: dict[str, int]
) -> tuple[dict[str, list[Link]], list[int]]:
    """Each item's links from shown work, and how many others it has."""
    links: dict[str, list[Link]] = {}
    left_out: list[int] = []
    spare = MAX_LINKS
    for work_id in shown:
        found = list(_links(progress, progress.nodes[work_id], added_at))
        kept = links[work_id] = [link for link in found if link.source in shown][: max(spare, 10)]
        spare -= len(kept)
        left_out.append(len(found) - len(kept))
    return links, left_out


def _links(progress: Progress, node: Node, added_at: dict[str, int]) -> Iterator[Link]:
    spec, since = node.spec, added_at[node.work_id]
    fixed_at = node.claim.position if node.claim else math.inf

    def through_replacements(name: str, kind: LinkKind) -> Iterator[Link]:
        start = since
        while (successor := progress.replaced_by.get(name)) and added_at[successor] < fixed_at:
            if added_at[successor] > start:
                yield Link(name, kind, start, added_at[successor])
            name, start = successor, max(start, added_at[successor])
        yield Link(name, kind, start)
        if kind == "after" and name in progress.groups:  # Its replaced items lie outside it.
            for old in progress.replaced_by:
                if old != name and progress.nodes[old].spec.work_id == name:
                    yield from (
                        link for link in through_replacements(old, kind) if link.source != old
                    )

    if node.item is not None:
        yield Link(node.item.source.event.work_id, "each", since)
    else:
        if spec.each is not None:
            yield from through_replacements(spec.each, "each")
        if spec.replaces is not None:
            yield Link(spec.replaces, "replaces", since)
    for name in spec.after:
        yield from through_replacements(name, "after")
    for record_id in spec.input_ids:
        if record_id in progress.records:
            yield Link(progress.records[record_id].event.work_id, "record", since)
    if spec.operator is not None:
        yield Link(spec.operator, "operator", since)


def _lifetime(links: list[Link]) -> tuple[int, int | None]:
    ends = [link.until for link in links if link.until is not None]
    return min(link.since for link in links), max(ends) if len(ends) == len(links) else None


def _units(progress: Progress, links: dict[str, list[Link]]) -> list[Unit]:
    items: dict[str, list[str]] = {}
    for work_id in links:
        members = items.setdefault(progress.nodes[work_id].spec.work_id, [])
        if progress.nodes[work_id].item is not None:
            members.append(work_id)
    owners = list(items)
    numbers = {owner: number for number, owner in enumerate(owners)}
    feeds: list[set[int]] = [set() for _ in owners]
    for work_id, incoming in links.items():
        target = numbers[progress.nodes[work_id].spec.work_id]
        for link in incoming:
            feeds[numbers[progress.nodes[link.source].spec.work_id]].add(target)
    pairs = [(source, target) for source, targets in enumerate(feeds) for target in targets]
    layers: dict[int, list[int]] = defaultdict(list)
    for number, layer in enumerate(layers_of(len(owners), pairs)):
        layers[layer].append(number)

    # From the last layer back, so that items which feed one block can be a block themselves.
    leaders = list(range(len(owners)))
    for layer in sorted(layers, reverse=True):
        alike: dict[tuple[str, frozenset[int]], list[int]] = defaultdict(list)
        for number in layers[layer]:
            node = progress.nodes[owners[number]]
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


def _labels(progress: Progress, shown: dict[str, int]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for work_id in shown:
        item = progress.nodes[work_id].item
        label = work_id if item is None else item.key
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

    def __init__(self, progress: Progress, unit: Unit, labels: dict[str, str]) -> None:
        self._count = len(unit.cells)
        spec = progress.nodes[unit.owner or unit.cells[0]].spec
        name, agent = labels.get(unit.owner or "", ""), spec.agent[:_MAX_CHARS]
        if not unit.cells and spec.each is None:
            self.size: Size = max(_width(name), _width(agent), 84), _HEIGHT
            return
        least = _width(f"{name} 0000 × {agent}") - 2 * _PADDING
        width = max((_width(labels[cell]) for cell in unit.cells), default=least)
        columns = max(1, round(math.sqrt(self._count * _CELL_HEIGHT / width * 1.4)))
        self._rows = max(1, math.ceil(self._count / columns))
        self._width = max(width, math.ceil((least + _GAP) / columns) - _GAP)
        self.size = (
            columns * (self._width + _GAP) - _GAP + 2 * _PADDING,
            _HEADER + self._rows * (_CELL_HEIGHT + _GAP) - _GAP + _PADDING,
        )

    def cells(self, x: int, y: int) -> Iterator[tuple[int, int, int, int]]:
        for number in range(self._count):
            column, row = divmod(number, self._rows)
            left = x + _PADDING + column * (self._width + _GAP)
            yield left, y + _HEADER + row * (_CELL_HEIGHT + _GAP), self._width, _CELL_HEIGHT
