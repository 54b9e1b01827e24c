"""A layered drawing of boxes and the edges between them, from left to right."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

Size = tuple[int, int]
Pair = tuple[int, int]

_LAYER_GAP, _BOX_GAP, _LANE_GAP, _BAND_GAP = 52, 16, 10, 70
_SWEEPS = 6
# Past this many lanes, long edges go straight, behind the boxes in their way.
_MAX_LANES = 6_000
# A taller layer folds into columns, and a longer row of layers wraps like text.
_TALL, _LONG = 2_400, 5_000


class Layout(NamedTuple):
    """`lanes` holds the straight stretches on which an edge passes a layer: left, right, y."""

    size: Size
    sizes: Sequence[Size]
    corners: list[Pair]
    lanes: dict[Pair, list[tuple[int, int, int]]]

    def path(self, source: int, target: int) -> str:
        """The edge as an SVG path."""
        (left, top), (width, height) = self.corners[source], self.sizes[source]
        x, y = left + width, top + height // 2
        end_x, end_y = self.corners[target]
        end = (end_x, end_x, end_y + self.sizes[target][1] // 2)
        parts = [f"M{x} {y}"]
        for left, right, level in (*self.lanes.get((source, target), ()), end):
            if left >= x:
                middle = (x + left) // 2
                parts.append(f"C{middle} {y} {middle} {level} {left} {level}")
            else:  # Back to the start of the next band.
                between = (y + level) // 2
                parts.append(f"C{x + 40} {y} {x + 40} {between} {x} {between}H{left}")
                parts.append(f"C{left - 40} {between} {left - 40} {level} {left} {level}")
            if right > left:
                parts.append(f"H{right}")
            x, y = right, level
        return "".join(parts)


def layers_of(count: int, edges: Sequence[Pair]) -> list[int]:
    """Each box's layer. Replacements can close a cycle, whose last edge then points back."""
    targets: list[list[int]] = [[] for _ in range(count)]
    waits = [0] * count
    for source, target in edges:
        if source != target:
            targets[source].append(target)
            waits[target] += 1
    sources = [box for box in range(count) if not waits[box]]
    layers, placed = [0] * count, [False] * count
    for start in (*sources, *range(count)):
        ready = [] if placed[start] else [start]
        for box in ready:
            placed[box] = True
            for target in targets[box]:
                if not placed[target]:
                    layers[target] = max(layers[target], layers[box] + 1)
                    waits[target] -= 1
                    if not waits[target]:
                        ready.append(target)
    for box in sources:  # Next to their first use.
        layers[box] = min((layers[target] for target in targets[box]), default=1) - 1
    return layers


def lay_out(sizes: Sequence[Size], edges: Sequence[Pair]) -> Layout:
    sketch = _Sketch(sizes, edges)
    sketch.order()
    sketch.align()
    return sketch.finish()


class _Sketch:
    """Places are the boxes, then the lanes. The long edges of one source share theirs."""

    def __init__(self, sizes: Sequence[Size], edges: Sequence[Pair]) -> None:
        self._sizes = sizes
        self._heights = [height for _, height in sizes]
        layer_of = layers_of(len(sizes), edges)
        self._layers: list[list[int]] = [[] for _ in range(max(layer_of, default=-1) + 1)]
        for box, layer in enumerate(layer_of):
            self._layers[layer].append(box)
        self._tall = max(_TALL, *self._heights, 0, round(70 * math.sqrt(len(sizes))))
        self._before: dict[int, set[int]] = defaultdict(set)
        self._after: dict[int, set[int]] = defaultdict(set)
        self._routes: dict[Pair, list[int]] = {}
        spans = sum(max(0, layer_of[target] - layer_of[source] - 1) for source, target in edges)
        lanes: dict[Pair, int] = {}
        for source, target in edges:
            route = self._routes[source, target] = []
            if spans <= _MAX_LANES:
                for layer in range(layer_of[source] + 1, layer_of[target]):
                    if (source, layer) not in lanes:
                        lanes[source, layer] = len(self._heights)
                        self._layers[layer].append(len(self._heights))
                        self._heights.append(0)
                    route.append(lanes[source, layer])
            for left, right in pairwise((source, *route, target)):
                self._after[left].add(right)
                self._before[right].add(left)
        self._centres = [0.0] * len(self._heights)

    def order(self) -> None:
        """Fewer crossings: each layer is sorted by where its neighbours are."""
        for layer in self._layers:
            self._stack(layer, [0.0] * len(layer))
        for _ in range(_SWEEPS):
            for layers, side in ((self._layers[::-1], self._after), (self._layers, self._before)):
                for layer in layers:
                    layer.sort(key=lambda place: self._pull(place, side[place]))
                    self._stack(layer, [0.0] * len(layer))

    def align(self) -> None:
        """Straighter edges: each place moves as near to its neighbours as its layer allows."""
        for _ in range(_SWEEPS):
            for layers, side in ((self._layers[::-1], self._after), (self._layers, self._before)):
                for layer in layers:
                    self._stack(layer, [self._pull(place, side[place]) for place in layer])

    def finish(self) -> Layout:
        columns = self._fold()
        widths = [max(map(self._width, layer), default=0) for layer in self._layers]
        spans = [
            len(folds) * (width + _BOX_GAP) - _BOX_GAP + self._gap_after(layer)
            for folds, width, layer in zip(columns, widths, self._layers, strict=True)
        ]
        top, bottom = self._extent(range(len(self._heights)))
        longest = max(_LONG, math.sqrt(2 * sum(spans) * (bottom - top + _BAND_GAP)))
        bands: list[list[tuple[int, int, int]]] = [[]]
        x = 0
        for folds, width, span in zip(columns, widths, spans, strict=True):
            if x > longest and sum(spans) > 2 * longest:
                bands.append([])
                x = 0
            for number, fold in enumerate(folds):
                bands[-1] += [(place, x + number * (width + _BOX_GAP), width) for place in fold]
            x += span

        spots: dict[int, tuple[int, int, int]] = {}
        y = 0.0
        for band in bands:
            top, bottom = self._extent([place for place, _, _ in band])
            for place, left, width in band:
                spots[place] = left, left + width, round(y + self._centres[place] - top)
            y += bottom - top + _BAND_GAP
        corners = [
            (spots[box][0], spots[box][2] - height // 2)
            for box, (_, height) in enumerate(self._sizes)
        ]
        lanes: dict[Pair, list[tuple[int, int, int]]] = {}
        for (source, target), route in self._routes.items():
            # A narrow box's edges first run to the end of its layer, clear of wider boxes.
            _, right, level = spots[source]
            lanes[source, target] = [(right, right, level), *(spots[place] for place in route)]
        right = max((right for _, right, _ in spots.values()), default=0)
        return Layout((right, round(y - _BAND_GAP)), self._sizes, corners, lanes)

    def _width(self, place: int) -> int:
        return self._sizes[place][0] if place < len(self._sizes) else 0

    def _gap_after(self, layer: list[int]) -> int:
        """Steep edges need more room to be told apart."""
        centres = self._centres
        drops = (abs(centres[a] - centres[b]) for a in layer for b in self._after[a])
        return _LAYER_GAP + min(200, round(max(drops, default=0) / 8))

    def _pull(self, place: int, neighbours: set[int]) -> float:
        return fmean([self._centres[other] for other in neighbours or (place,)])

    def _extent(self, places: Sequence[int]) -> tuple[float, float]:
        centres, heights = self._centres, self._heights
        return (
            min((centres[place] - heights[place] / 2 for place in places), default=0),
            max((centres[place] + heights[place] / 2 for place in places), default=0),
        )

    def _offsets(self, layer: list[int]) -> list[float]:
        """The centres of the places when they are packed, from 0."""
        offsets = [0.0] if layer else []
        for above, below in pairwise(self._heights[place] for place in layer):
            gap = _BOX_GAP if above and below else _LANE_GAP
            offsets.append(offsets[-1] + (above + below) / 2 + gap)
        return offsets

    def _stack(self, layer: list[int], wanted: list[float]) -> None:
        """The least-squares fit to `wanted` with no overlap, by pooling places that collide."""
        offsets = self._offsets(layer)
        pools: list[tuple[float, int]] = []
        for want, offset in zip(wanted, offsets, strict=True):
            total, count = want - offset, 1
            while pools and pools[-1][0] / pools[-1][1] > total / count:
                above = pools.pop()
                total, count = total + above[0], count + above[1]
            pools.append((total, count))
        shifts = [total / count for total, count in pools for _ in range(count)]
        for place, shift, offset in zip(layer, shifts, offsets, strict=True):
            self._centres[place] = shift + offset

    def _fold(self) -> list[list[list[int]]]:
        """Each layer's columns. Neighbours share a row, so all stay near their edges."""
        columns: list[list[list[int]]] = []
        for layer in self._layers:
            count = max(1, math.ceil(max(self._offsets(layer), default=0) / self._tall))
            columns.append([layer[start::count] for start in range(count)])
        most = max(map(len, columns), default=1)
        if most > 1:
            for folds in columns:
                for fold in folds:
                    self._stack(fold, [self._centres[place] / most for place in fold])
        return columns
