"""The simplest durable function: its length beside DBOS's, and what a type checker sees of it."""

import io
import json
import re
import subprocess
import sys
import tokenize

from support.hosting import REPOSITORY

OURS = """\
from graphfold.actors import System, agent, step

@step
def greet(name):
    return f"Hello, {name}"

@agent
def welcome(run, name):
    return greet(name)

with System("state", [welcome]) as system:
    print(system.start(welcome, "Ann").result())
"""
DBOS = """\
from dbos import DBOS

@DBOS.step()
def greet(name):
    return f"Hello, {name}"

@DBOS.workflow()
def welcome(name):
    return greet(name)

DBOS(config={"name": "state"})
DBOS.launch()
print(DBOS.start_workflow(welcome, "Ann").get_result())
"""
TYPED = """\
from dataclasses import dataclass
from typing import assert_type

from graphfold.actors import AsyncSystem, Retry, Run, System, agent, step

@dataclass
class Reply:
    text: str

@step
def ask(prompt: str) -> Reply: ...

@step(retry=Retry(3))
async def count(reply: Reply, *, limit: int = 0) -> int: ...

@agent
def support(run: Run, prompt: str) -> Reply:
    ask(7)  # rejected
    assert_type(run.receive(type=Reply), Reply)
    return assert_type(ask(prompt), Reply)

@agent(timeout=5)
async def tally(run: Run) -> int:
    await count(Reply(""), limit="few")  # rejected
    return assert_type(await count(Reply("")), int)

async def host(system: System, other: AsyncSystem) -> None:
    assert_type(system.start(support, "Hello").result(), Reply)
    assert_type(system.start(tally).fork("count#1").result(), int)
    assert_type(await (await other.start(support, "Hello")).result(), Reply)
    assert_type(system.start(support, "Hello").result(), str)  # rejected
    system.start(support, 7)  # rejected
    system.start(support)  # rejected
    system.start(tally, "Hello")  # rejected
    await other.start(support, 7)  # rejected
"""


def size(code):
    tokens = tokenize.generate_tokens(io.StringIO(code).readline)
    return len(code.splitlines()), sum(bool(each.string.strip()) for each in tokens)


def test_it_is_no_longer_than_its_twin_and_names_only_its_log(start_python):
    for code in (OURS, DBOS):
        assert start_python("-c", code).output() == "Hello, Ann\n"
    assert all(ours <= theirs for ours, theirs in zip(size(OURS), size(DBOS), strict=True))
    assert re.findall(r'(?<!f)"(\w+)"', OURS) == ["state", "Ann"]


def test_pyright_infers_results_and_rejects_wrong_arguments(tmp_path):
    # pyright cannot follow the import hook of an editable install.
    (tmp_path / "graphfold").symlink_to(REPOSITORY)
    (tmp_path / "typed.py").write_text(TYPED)
    (tmp_path / "pyrightconfig.json").write_text('{"include": ["typed.py"]}')
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    found = json.loads(done.stdout)["generalDiagnostics"]
    rejected = {n for n, line in enumerate(TYPED.splitlines()) if line.endswith("# rejected")}
    assert {each["range"]["start"]["line"] for each in found} == rejected, found
