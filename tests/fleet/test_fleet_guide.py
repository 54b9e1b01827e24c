"""The scripts and commands of docs/fleet.md."""

import re
import shlex

import pytest
from support.audit import cli
from support.hosting import REPOSITORY

from graphfold.actors import FakeClock, System, connect

GUIDE = (REPOSITORY / "docs" / "fleet.md").read_text(encoding="utf-8")
SCRIPTS = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", GUIDE, re.S)


@pytest.mark.parametrize("number", range(GUIDE.count("```python")))
def test_a_script_prints_what_the_guide_says(start_python, number):
    code, printed = SCRIPTS[number]
    script = start_python("-c", code)
    assert (script.output(), script.stderr) == (printed, "")


def test_the_commands_cancel_and_forget_one_tenant(start_python, tmp_path, monkeypatch):
    start_python("-c", SCRIPTS[0][0]).output()
    monkeypatch.chdir(tmp_path)
    listing, *others = re.findall(r"^graphfold (.*)", GUIDE, re.M)
    assert re.findall(r"\b[AB]\d\b", cli(*shlex.split(listing)).stdout) == ["A2", "A1"]
    refund = {"refund": lambda run: run.wait("approve", ask=run.args)}
    with System("refunds", refund, shared=True, clock=(clock := FakeClock())):
        for command in others:
            cli(*shlex.split(command))
            clock.advance(0)
    with connect("refunds") as client:
        found = [(each.id, each.state, each.labels) for each in client.find(limit=2).items]
    assert found == [("B1", "cancelled", {}), ("A2", "waiting", {"tenant": "acme"})]
