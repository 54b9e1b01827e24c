"""The heap that loaded work takes, and what finished graphs leave behind."""

from ..results import Row, Section, Target, judged
from ..runner import Runner, Trial
from ..settings import Settings

PER_ITEM = Target("under", 3000)
# Flat means less than it would take to keep each graph's id, since a short string takes this much.
PER_FINISHED_GRAPH = Target("under", 50)


def measure(runner: Runner, settings: Settings) -> Section:
    items, graphs = settings.sizes.loaded_items, settings.sizes.small_graphs
    loaded = runner.once(Trial.of("bench.probes.memory:loaded_graph", items=items))
    in_turn = runner.once(Trial.of("bench.probes.memory:graphs_in_turn", graphs=graphs))
    per_item = Row(f"per loaded item, of {items:,}", loaded.median("bytes_per_item"), "bytes")
    per_graph = Row("growth per small graph", in_turn.median("bytes_per_graph"), "bytes")
    return Section(
        "Python heap",
        [
            judged(per_item, PER_ITEM),
            Row(f"after {graphs // 2:,} small graphs", in_turn.median("halfway") / 1000, "KB"),
            Row(f"after {graphs:,} small graphs", in_turn.median("end") / 1000, "KB"),
            judged(per_graph, PER_FINISHED_GRAPH),
        ],
    )
