"""What one benchmark run is asked to do."""

from pathlib import Path

import msgspec


class Sizes(msgspec.Struct, frozen=True, kw_only=True):
    """Pairs are the smaller and the larger size of a scaling measure."""

    repeats: int
    # For the measures whose runs take many seconds each.
    long_repeats: int
    fold_items: int
    short_chains: int
    chain_steps: int
    fan_out_width: int
    uneven_chains: int
    uneven_steps: int
    scaling_widths: tuple[int, int]
    scaling_chain_steps: tuple[int, int]
    idle_graphs: int
    idle_events: int
    shared_out_graphs: int
    shared_out_events: int
    # Multiplies the size that each shape names.
    shape_scale: float
    loaded_items: int
    # Each has `loaded_items` items.
    huge_graph_fan_outs: int
    small_graphs: int
    critical_seconds: float
    runs_at_once: int
    posts: int
    chat_turns: int


FULL = Sizes(
    repeats=5,
    long_repeats=3,
    fold_items=10_000,
    short_chains=2_000,
    chain_steps=1_000,
    fan_out_width=1_000,
    uneven_chains=20,
    uneven_steps=10,
    scaling_widths=(10_000, 100_000),
    scaling_chain_steps=(1_000, 10_000),
    idle_graphs=2_000,
    idle_events=1_000_000,
    shared_out_graphs=1_000,
    shared_out_events=500_000,
    shape_scale=1.0,
    loaded_items=10_000,
    huge_graph_fan_outs=100,
    small_graphs=10_000,
    critical_seconds=5.0,
    runs_at_once=500,
    posts=100,
    chat_turns=40,
)

# Shows that the harness works. Its figures mean nothing.
TINY = Sizes(
    repeats=1,
    long_repeats=1,
    fold_items=20,
    short_chains=2,
    chain_steps=20,
    fan_out_width=20,
    uneven_chains=3,
    uneven_steps=2,
    scaling_widths=(10, 30),
    scaling_chain_steps=(10, 30),
    idle_graphs=4,
    idle_events=100,
    shared_out_graphs=4,
    shared_out_events=100,
    shape_scale=0.0,
    loaded_items=20,
    huge_graph_fan_outs=2,
    small_graphs=20,
    critical_seconds=0.1,
    runs_at_once=3,
    posts=2,
    chat_turns=1,
)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    sizes: Sizes
    peers: frozenset[str]
    log: Path | None = None
    workflows: Path | None = None
    against: Path | None = None
