"""What worked since release 1 still works: later releases may add to an interface, not break it.

Each release's fixtures were recorded by that release itself, with recording.py.
"""

import importlib
import json
import shutil

import pytest
import recording

from graphfold.actors import Executor
from graphfold.eventlog import EventLog

RELEASES = (1, 2)
EXPORTS, INSTANCES, COMMANDS, OUTPUTS = (
    {n: json.loads((recording.FIXTURES / f"release{n}/{name}.json").read_text()) for n in RELEASES}
    for name in ("exports", "instances", "commands", "outputs")
)
# The breaks that CHANGELOG.md lists, with their upgrade steps.
ANNOUNCED = {
    "graphfold mcp now needs --graph",
    "graphfold mcp now needs -g",
    "graphfold.integrations.mcp.serve now needs graphs",
    "graphfold.integrations.mcp.serve has changed the default of agents",
}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")

each_release = pytest.mark.parametrize("release", RELEASES)


def each_name_in(recorded):
    pairs = [(release, name) for release, names in recorded.items() for name in names]
    return pytest.mark.parametrize(("release", "name"), pairs)


def broken_calls(old, new):
    """Yields each way in which a call that fits the old parameters fails or means another thing."""
    new_by_name = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in [each[1] for each in new]:
                yield f"no longer takes *{name}"
        elif name not in new_by_name:
            yield f"has lost {name}"
        else:
            new_place, new_kind, new_default = new_by_name[name]
            if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
                yield f"takes {name} as {new_kind}"
            elif kind in POSITIONAL and new_place != place:
                yield f"has moved {name}"
            # "..." is a default that the signature did not show.
            if default not in (None, new_default) and (default != "..." or new_default is None):
                yield f"has changed the default of {name}"
    known = {name for name, _, _ in old}
    for name, kind, default in new:
        if name not in known and default is None and not kind.startswith("VAR_"):
            yield f"now needs {name}"


def breaks(old, new, where):
    for aspect, was in old.items():
        now = new.get(aspect)
        if now is None:
            yield f"{where} has lost its {aspect}"
        elif aspect == "members":
            for name, member in was.items():
                if name not in now:
                    yield f"{where} has lost {name}"
                elif not name.startswith("__"):  # Python fixes how those are called.
                    yield from breaks(member, now[name], f"{where}.{name}")
        elif aspect == "parameters":
            yield from (f"{where} {how}" for how in broken_calls(was, now))
        elif aspect in ("bases", "choices"):
            yield from (f"{where} has lost {each}" for each in was if each not in now)
        elif was != (now[: len(was)] if aspect == "fields" else now):
            yield f"{where} has changed its {aspect}"


@each_name_in(EXPORTS)
def test_an_export_keeps_its_signatures_and_fields(release, name):
    package, _, short_name = name.rpartition(".")
    if package.startswith("graphfold.integrations."):  # The core tests run without extras.
        pytest.importorskip(package, exc_type=ImportError)
    module = importlib.import_module(package)
    assert short_name in module.__all__
    now = recording.describe(getattr(module, short_name), short_name)
    assert set(breaks(EXPORTS[release][name], now, name)) - ANNOUNCED == set()


@pytest.mark.parametrize(
    ("changed", "is_broken"),
    [
        (lambda a, b=1, *, c=2: None, False),
        (lambda a, b=1, d=3, c=2, *, e=4: None, False),
        (lambda a, d=3, b=1, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, b=0, *, c=2: None, True),
        (lambda a, b, *, c=2: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
        (lambda a, b=1: None, True),
        (lambda z, b=1, *, c=2: None, True),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(changed, is_broken):
    old, new = map(recording.describe_function, (lambda a, b=1, *, c=2: None, changed))
    assert any(breaks(old, new, "function")) == is_broken


@each_release
def test_an_executor_needs_no_new_method(release):
    name = "graphfold.actors.Executor"
    assert recording.describe(Executor, "Executor")["members"] == EXPORTS[release][name]["members"]


@each_release
def test_what_a_system_hands_out_keeps_its_attributes(release, tmp_path):
    was, now = INSTANCES[release], recording.describe_instances(tmp_path)
    lost = [f"{cls}.{n}" for cls, names in was.items() for n in names if n not in now[cls]]
    assert lost == []


@pytest.fixture(scope="module")
def commands():
    return recording.describe_commands()


@each_name_in(COMMANDS)
def test_a_command_keeps_its_arguments_and_flags(commands, release, name):
    was, now = COMMANDS[release][name], commands[name]
    assert len(now["arguments"]) >= len(was["arguments"])
    for place, argument in enumerate(now["arguments"]):
        if argument["required"]:
            assert was["arguments"][place : place + 1] == [argument]
    for flag, option in was["options"].items():
        assert now["options"][flag]["is_flag"] == option["is_flag"]
    for flag, option in now["options"].items():
        if option["required"] and f"graphfold {name} now needs {flag}" not in ANNOUNCED:
            assert was["options"].get(flag) == option


@each_release
def test_the_commands_keep_their_exit_codes_and_json_keys(release, tmp_path):
    outputs = recording.describe_outputs(release, tmp_path)
    for was, now in zip(OUTPUTS[release], outputs, strict=True):
        assert (now["call"], now["exit"]) == (was["call"], was["exit"])
        assert set(was["keys"]) - set(now["keys"]) == set(), was["call"]


def assert_is_the_log_of(release, folder, name):
    tip = json.loads((recording.FIXTURES / f"format{release}/tip.json").read_text())
    done = recording.run_command(f"verify {name} --json --head {tip['head']}", folder)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout).items() >= tip.items()
    with EventLog.open(folder / name, readonly=True) as log:
        assert log.graph_ids(waiting="approval_required") == ["decisions"]


@each_release
def test_its_export_is_imported(release, tmp_path):
    shutil.copy(recording.FIXTURES / f"release{release}/export.jsonl", tmp_path)
    done = recording.run_command("import export.jsonl log", tmp_path)
    assert done.returncode == 0, done.stderr
    assert_is_the_log_of(release, tmp_path, "log")


@each_release
def test_its_backup_verifies_and_resumes(release, log_path, open_system):
    shutil.copytree(recording.FIXTURES / f"release{release}/backup", log_path)
    assert_is_the_log_of(release, log_path.parent, log_path.name)
    graph = open_system({"agent": lambda run: dict(run.inputs)}).graph("crashed")
    assert graph.reconcile_and_wait().status == "reconciled"
    assert graph.output("begun") == {"done": "before the crash"}
