"""docs/log-format.md must match the schema, and its script must work."""

import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

from support import PATIENCE
from support.audit import verified

from graphfold.eventlog.events import Event

PAGE = (Path(__file__).parents[2] / "docs" / "log-format.md").read_text(encoding="utf-8")


def test_the_page_lists_every_event_with_its_fields_in_order():
    for kind in get_args(Event):
        fields = re.search(rf"^\| `{kind.__struct_config__.tag}` \| (.*?) \|", PAGE, re.M)[1]
        assert tuple(re.findall(r"`(\w+)[^`]*`", fields)) == kind.__struct_fields__


def test_the_pages_script_finds_the_head(copy):
    state = copy.rename(copy.with_name("state"))
    script = re.search(r"```python\n(.*?)```", PAGE, re.S)[1]
    command = [sys.executable, "-c", script]
    printed = subprocess.check_output(command, cwd=state.parent, text=True, timeout=PATIENCE)
    assert printed.strip() == verified(state).head
