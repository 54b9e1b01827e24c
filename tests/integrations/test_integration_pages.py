"""The code on each page under docs/integrations prints what the page says."""

import os
import re
import sys
from pathlib import Path

import pytest
from support.hosting import REPOSITORY

FOLDER = REPOSITORY / "docs" / "integrations"
PAGES = [page for page in sorted(FOLDER.glob("*.md")) if "```python" in page.read_text("utf-8")]
REFUND = [[("refund", {"amount": 50})], "Your 50 dollars are on their way."]
DRAFT = {"work_id": "draft", "agent": "write", "instruction": "tides"}
MODEL_REPLIES = {
    "openai-agents": REFUND,
    "pydantic-ai": REFUND,
    "tools": [
        [("update_agent_graph", {"add_work": [DRAFT]})],
        [("yield_agent_graph", {})],
        [("update_agent_graph", {"finish": {"result_ids": ["draft"]}})],
    ],
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_code_prints_what_the_page_says(page, chat, start_python):
    text = page.read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    (output,) = re.findall(r"```text\n(.*?)```", text, re.DOTALL)
    replies = list(MODEL_REPLIES.get(page.stem, ()))
    chat.reply = lambda request: replies.pop(0)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    host = start_python("-c", code, env={"PATH": path})
    assert (host.output(), host.stderr, replies) == (output, "", [])
