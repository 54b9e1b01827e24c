"""Prints each dependency in pyproject.toml, pinned to the lowest version that it allows."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    name, lowest = requirement.split(",")[0].split(">=")
    print(f"{name}=={lowest}", end=" ")
