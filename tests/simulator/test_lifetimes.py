"""A host that ends with messages in its mailboxes can be collected."""

import gc
import weakref

from simulator.world import World


def test_no_world_outlives_its_seed():
    worlds = [weakref.ref(World(seed, replays_every_commit=False).run()) for seed in range(30)]
    # A suspended agent's cleanup runs in the first pass, and can put off the rest to the next.
    gc.collect()
    gc.collect()
    assert [seed for seed, world in enumerate(worlds) if world() is not None] == []
