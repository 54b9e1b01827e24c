"""The heap that loaded work takes, and what finished graphs leave behind."""

from ..results import Row, Section, Target, judged
from ..runner import Runner, Trial
from ..settings import Settings

PER_ITEM = Target("at most", 2000)
# Flat means less than it would take to keep each graph's id, since a short string takes this much.
PER_FINISHED_GRAPH = Target("under", 50)


def measure(runner: Runner, settings: Settings) -> Section:
    items, graphs = settings.sizes.loaded_items, settings.sizes.small_graphs
    in_turn = runner.once(Trial.of("bench.probes.memory:graphs_in_turn", graphs=graphs))
    per_graph = Row("growth per small graph", in_turn.median("bytes_per_graph"), "bytes")
    return Section(
        "Python heap",
        [
            *_per_item(runner, 1, items),
            Row(f"after {graphs // 2:,} small graphs", in_turn.median("halfway") / 1000, "KB"),
            Row(f"after {graphs:,} small graphs", in_turn.median("end") / 1000, "KB"),
            judged(per_graph, PER_FINISHED_GRAPH),
        ],
    )


def million(runner: Runner, settings: Settings) -> Section:
    rows = _per_item(runner, settings.sizes.huge_graph_fan_outs, settings.sizes.loaded_items)
    return Section("Python heap of one very large graph", rows)


def _per_item(runner: Runner, count: int, items: int) -> list[Row]:
    loaded = runner.once(Trial.of("bench.probes.memory:loaded_graph", count=count, items=items))
    labels = {
        "unviewed": f"per loaded item, of {count * items:,}",
        "bytes_per_item": "after view()",
    }
    return [
        judged(Row(label, loaded.median(figure), "bytes"), PER_ITEM)
        for figure, label in labels.items()
    ]
