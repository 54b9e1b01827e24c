"""docs/architecture.md draws the lifecycle table, and names files that exist."""

import re
from pathlib import Path

from graphfold.projections.state.lifecycle import TRANSITIONS

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")


def diagram():
    lines = ["stateDiagram-v2", "    [*] --> claimed"]
    for stage, moves in TRANSITIONS.items():
        for target in dict.fromkeys(moves.values()):
            if target != stage:
                triggers = ", ".join(trigger for trigger in moves if moves[trigger] == target)
                lines.append(f"    {stage} --> {target}: {triggers}")
    return "\n".join(lines)


def test_the_diagram_is_the_lifecycle_table():
    drawn = re.search(r"```mermaid\n(.*?)\n```", PAGE, re.DOTALL)[1]
    assert drawn == diagram(), f"paste this into docs/architecture.md:\n{diagram()}"


def test_every_stage_can_be_reached():
    reached = ["claimed"]
    for stage in reached:
        reached += set(TRANSITIONS[stage].values()) - set(reached)
    assert sorted(reached) == sorted(TRANSITIONS)


def test_the_files_that_it_names_exist():
    named = re.findall(r"`((?:actors|cli|eventlog|integrations|projections|tests)/[\w/.]*)`", PAGE)
    assert len(named) > 20
    assert [name for name in named if not (ROOT / name).exists()] == []
