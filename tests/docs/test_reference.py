"""The reference names all that the source has, and the examples in the docs do what they say."""

import ast
import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path
from typing import get_args
from unittest import mock

import msgspec
import pytest
from support import PATIENCE, wait_for
from support.contract import drive, job

from graphfold import actors, eventlog, projections
from graphfold.actors import Retry, Stop
from graphfold.actors.coordinator.status import Status, StopOutcome
from graphfold.eventlog import events
from graphfold.projections.state.phases import PHASES, deferred_reason

ROOT = Path(__file__).parents[2]
PUBLIC = {
    name: getattr(package, name)
    for package in (actors, eventlog, projections)
    for name in package.__all__
}
# What the reference calls an instance of each class that has methods.
INSTANCES = {
    "Activation": "activation",
    "AsyncClient": "system",
    "AsyncGraph": "graph",
    "AsyncHandle": "handle",
    "AsyncSubscription": "subscription",
    "AsyncSystem": "system",
    "AsyncTurn": "turn",
    "Client": "system",
    "ControlStore": "store",
    "Executor": "executor",
    "Graph": "graph",
    "Handle": "handle",
    "Run": "run",
    "Subscription": "subscription",
    "System": "system",
    "Turn": "turn",
}


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


REFERENCE = page("reference.md")


def listed_under(heading):
    """The names in the first column of that section's tables."""
    level = heading.split()[0]
    section = re.split(rf"\n#{{1,{len(level)}}} ", REFERENCE.split(f"\n{heading}\n")[1])[0]
    first_cells = " ".join(re.findall(r"^\| ([^|]*)\|", section, re.MULTILINE))
    return set(re.findall(r"`(\w+)`", first_cells))


def documented_parameters(call):
    found = re.findall(rf"[`. ]{re.escape(call)}\(([^`]*)\)`", REFERENCE)
    return [[part.split("=")[0].strip("* ") for part in text.split(",")] for text in found]


def assert_documented(function, *calls):
    parameters = [name for name in inspect.signature(function).parameters if name != "self"]
    signatures = [list(filter(None, names)) for c in calls for names in documented_parameters(c)]
    assert parameters in signatures, f"docs/reference.md lacks {calls[0]}({', '.join(parameters)})"


@pytest.mark.parametrize("name", PUBLIC)
def test_the_reference_has_each_public_name_with_its_arguments(name):
    assert re.search(rf"`{name}\b", REFERENCE)
    value = PUBLIC[name]
    is_data = isinstance(value, type) and issubclass(value, msgspec.Struct)
    if is_data or inspect.isfunction(value) or name in ("System", "AsyncSystem", "RayExecutor"):
        assert_documented(value, name)


@pytest.mark.parametrize("name", INSTANCES)
def test_the_reference_has_each_operation_with_its_arguments(name):
    for member in vars(PUBLIC[name]):
        if not member.startswith("_"):
            value = inspect.getattr_static(PUBLIC[name], member)
            if inspect.isfunction(value) or isinstance(value, classmethod):
                calls = f"{INSTANCES[name]}.{member}", f"{name}.{member}"
                assert_documented(getattr(PUBLIC[name], member), *calls)
            else:
                assert re.search(rf"`({INSTANCES[name]}\.)?{member}`", REFERENCE), member


def error_reasons():
    """Each snake_case literal passed to GraphError, to a subclass's base, or to a refusal."""
    for package in ("actors", "cli", "eventlog", "projections"):
        for path in (ROOT / package).rglob("*.py"):
            for call in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(call, ast.Call) and ast.unparse(call.func).endswith(
                    ("GraphError", "super().__init__", "_refusal", "wrong_state")
                ):
                    literals = [arg.value for arg in call.args if isinstance(arg, ast.Constant)]
                    yield from (text for text in literals if re.fullmatch("[a-z_]+", str(text)))


def test_the_reference_lists_exactly_the_error_reasons_of_the_source():
    assert listed_under("## Errors") == set(error_reasons())


def test_the_reference_lists_exactly_the_statuses_reasons_and_event_kinds():
    assert listed_under("### Drive statuses") == set(get_args(Status))
    assert listed_under("### Stop outcomes") == set(get_args(StopOutcome))
    reasons = {
        deferred_reason(phase, closed, limited, over_budget)
        for phase in PHASES
        for closed in (False, True)
        for limited in (False, True)
        for over_budget in (False, True)
    }
    assert listed_under("### Deferred reasons") == reasons - {None}
    assert listed_under("## Event kinds") == set(get_args(events.Facet))


def examples(name):
    """Each Python block, with the block of output that follows it."""
    text = page(name)
    found = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", text, re.DOTALL)
    assert len(found) == text.count("```python") > 0
    return found


@pytest.mark.parametrize("name", ["own-runtime.md"])
def test_each_example_prints_what_its_page_says_also_when_rerun(tmp_path, name):
    for code, output in examples(name):
        for _ in range(2):
            done = subprocess.run(
                [sys.executable, "-c", code],
                cwd=tmp_path,
                capture_output=True,
                text=True,
                timeout=PATIENCE,
            )
            assert (done.stdout, done.stderr) == (output, "")


def test_the_example_executor_is_retried_and_stopped(tmp_path, monkeypatch, open_system):
    def runtime(instruction, inputs):
        if instruction == "fail":
            raise ConnectionError("the stream broke")
        while True:
            yield "e1", "token", "again"

    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text(examples("own-runtime.md")[0][0], encoding="utf-8")
    executor = runpy.run_path("example.py")["StreamingExecutor"]()
    executor.read_stream.__globals__["runtime"] = runtime
    graph = open_system(executor=executor, stop_grace=PATIENCE).graph("g")
    graph.schedule_update([job("a", instruction="fail", retry=Retry(2, delay=0)), job("b")])
    wait_for(graph, "partial", "b")
    graph.schedule_update(stop=[Stop("b")])
    result = drive(graph)
    assert (result.failures, result.stops) == (
        {"a": "ConnectionError: the stream broke"},
        {"b": "stopped"},
    )
    assert (graph.work("a").attempts, graph.view().omitted_partials) == (2, 1)
    assert executor.running == {}


@pytest.mark.parametrize("name", INSTANCES)
def test_a_host_can_mock_each_public_class(name):
    assert mock.create_autospec(PUBLIC[name], instance=True).__class__ is PUBLIC[name]
