"""docs/audit.md: its scripts run, and its commands print what it shows."""

import re
from pathlib import Path

from support.audit import cli

GUIDE = (Path(__file__).parents[2] / "docs" / "audit.md").read_text(encoding="utf-8")
# Times, durations and hashes.
VARYING = re.compile(r"\d{4}-\S+Z|\d+\.\d{3} s +|[0-9a-f]{32,}|\d+ frames")


def test_each_command_prints_what_the_guide_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for script in re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL):
        exec(script, {})
    sessions = re.findall(r"```console\n\$ graphfold (.*?)\n(.*?)```", GUIDE, re.DOTALL)
    assert len(sessions) == GUIDE.count("```console") > 0
    for command, shown in sessions:
        printed = cli(*command.split()).stdout.replace(str(Path.cwd()), "/srv/app")
        pattern = ".*".join(map(re.escape, VARYING.sub("~", shown).split("…\n")))
        assert re.fullmatch(pattern, VARYING.sub("~", printed), re.DOTALL), printed
