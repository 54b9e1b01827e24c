"""What release 2 left waiting for an approval goes on from there."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import waiting_conversations as recorded
from support.agent_libraries import answer_all
from support.hosting import REPOSITORY

FIXTURE = REPOSITORY / "tests" / "fixtures" / "conversations2"


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    log = tmp_path_factory.mktemp("conversations") / "log"
    command = Path(sys.executable).with_name("graphfold")
    subprocess.run([command, "import", FIXTURE / "export.jsonl", log], check=True)
    return log


@pytest.mark.parametrize("name", recorded.AGENTS)
def test_it_repeats_no_model_call_and_no_tool(name, imported, log_path, open_system, chat):
    shutil.copytree(imported, log_path)
    chat.reply = recorded.reply
    recorded.ran.clear()
    recorded.session_items[:] = json.loads((FIXTURE / "session.json").read_text())

    async def agent(run):
        output = await recorded.AGENTS[name](run)
        await run.aio.wait("again")  # So that a history of both releases is retraced as well.
        return output

    graph = open_system({name: agent}).graph(name)
    for _ in range(2):
        answer_all(graph, True, name)
    assert graph.output(name) == "done"
    is_by_primary = name.endswith("fallback")
    assert [tool for _, tool in recorded.ran] == ["pay"] + ["primary"] * is_by_primary
    last_turns = [recorded.reply(request) for request in chat.requests]
    assert last_turns == ["done"] * (2 if name.endswith("-sub_agent") else 1 - is_by_primary)
    if name.endswith("callbacks"):
        kinds = [item.get("role") or item["type"] for item in recorded.session_items]
        assert kinds == ["user", *["function_call", "function_call_output"] * 3, "assistant"]
