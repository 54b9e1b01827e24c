import re

import pytest
from support.hosting import REPOSITORY

GUIDES = {
    name: (REPOSITORY / "docs" / f"{name}.md").read_text(encoding="utf-8")
    for name in ("concepts", "embedding", "erasure", "functions", "graphs")
}
SCRIPTS = [(name, n) for name, text in GUIDES.items() for n in range(text.count("```python"))]


@pytest.mark.parametrize(("name", "number"), SCRIPTS)
def test_a_script_prints_what_its_guide_says_and_can_run_again(start_python, name, number):
    scripts = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", GUIDES[name], re.S)
    code, printed = scripts[number]
    first = start_python("-c", code)
    assert (first.output(), first.stderr) == (printed, "")
    again = start_python("-c", code)
    assert (again.output().splitlines()[-1], again.stderr) == (printed.splitlines()[-1], "")
