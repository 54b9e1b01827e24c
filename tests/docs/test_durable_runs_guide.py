import re

import pytest
from support.hosting import REPOSITORY

GUIDE = (REPOSITORY / "docs" / "durable-runs.md").read_text(encoding="utf-8")
SCRIPTS = re.findall(
    r"^## ([^\n]+)\n.*?```python\n(.*?)```\n\n```text\n(.*?)```", GUIDE, re.S | re.M
)


def test_no_code_block_is_left_out():
    assert len(SCRIPTS) == GUIDE.count("```python") > 0


@pytest.mark.parametrize(("title", "code", "printed"), SCRIPTS, ids=[s[0] for s in SCRIPTS])
def test_a_script_prints_what_the_guide_says_and_can_run_again(start_python, title, code, printed):
    first = start_python("-c", code)
    assert (first.output(), first.stderr) == (printed, "")
    again = start_python("-c", code)
    again.output()
    assert again.stderr == ""
