"""Worlds with no chance faults, for tests that set their own scene."""

from collections import defaultdict

from .agents import Part
from .world import World


def quiet_world(seed, world_class=World, **fixed):
    plain = {
        "graph_ids": ["g"],
        "max_concurrency": 32,
        "limits": {},
        "max_new_activations": None,
        "has_supervisor": False,
        "adds_format_1": False,
        "chances": defaultdict(float),
    }
    return world_class(seed, replays_every_commit=True, **plain | fixed)


def part(kind, name, confirm=False, seconds=None):
    return Part(kind, name, confirm=confirm, seconds=seconds)
