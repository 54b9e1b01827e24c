import re

import pytest
from support.hosting import REPOSITORY

GUIDE = (REPOSITORY / "docs" / "graphs.md").read_text(encoding="utf-8")
SCRIPTS = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", GUIDE, re.S)


@pytest.mark.parametrize("number", range(GUIDE.count("```python")))
def test_a_script_prints_what_the_guide_says(start_python, number):
    code, printed = SCRIPTS[number]
    host = start_python("-c", code)
    assert (host.output(), host.stderr) == (printed, "")
