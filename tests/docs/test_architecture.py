"""docs/architecture.md names files that exist, and a lifecycle with no idle stage."""

import re
from pathlib import Path

from graphfold.projections.state.lifecycle import TRANSITIONS

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")


def test_every_stage_can_be_reached():
    reached = ["claimed"]
    for stage in reached:
        reached += set(TRANSITIONS[stage].values()) - set(reached)
    assert sorted(reached) == sorted(TRANSITIONS)


def test_the_files_that_it_names_exist():
    named = re.findall(r"`((?:actors|cli|eventlog|integrations|projections|tests)/[\w/.]*)`", PAGE)
    assert len(named) > 20
    assert [name for name in named if not (ROOT / name).exists()] == []
