"""Describes the installed graphfold as plain data, so that two releases can be compared.

`python recording.py NUMBER CHECKOUT`, run by a release's own interpreter, writes that release's
fixtures. Never record a release with later code.
"""

import contextlib
import importlib
import inspect
import json
import re
import shutil
import subprocess
import sys
import tempfile
import typing
from pathlib import Path

import msgspec
import typer
from typer.testing import CliRunner

from graphfold.actors import System, Work
from graphfold.cli import build_app

FIXTURES = Path(__file__).parents[1] / "fixtures"
PACKAGES = {1: ["graphfold.actors", "graphfold.eventlog", "graphfold.projections"]}
PACKAGES[2] = PACKAGES[1] + [
    f"graphfold.integrations.{name}"
    for name in ("mcp", "openai_agents", "opentelemetry", "pydantic_ai", "tools")
]
# Only graphfold makes these, so their constructors are no promise.
HANDLES = """
    Activation AsyncGraph AsyncSubscription AsyncTurn ControlStore EventLog Graph Run Subscription
    Turn AsyncClient Client
"""
PROTOCOL_METHODS = """
    __aenter__ __aexit__ __aiter__ __anext__ __enter__ __exit__ __iter__ __next__ __str__
"""
# They run in this order, in a folder where `log` is the fixture of the release's format.
CALLS = {}
CALLS[1] = [
    "status log --json",
    "replay log --graph finished --json",
    "replay log --graph decisions --json",
    "events log --json",
    "why log --graph finished join --json",
    "why log --graph finished flaky --json",
    "why log --graph decisions no --json",
    "verify log --json",
    "report log --graph finished --output page.html --json",
    "export log --output export.jsonl",
    "import export.jsonl imported --json",
    "backup log backup --json",
    "backup log backup --json",
    "status log --graph unknown --json",
    "import page.html broken --json",
]
CALLS[2] = [
    *CALLS[1],
    "inbox log --json",
    "output log --graph steps ticket --json",
    "output log --graph erased private --json",
    "status log --graph branches --json",
    "status log --graph retired --json",
    "replay log --graph branches --no-routes --json",
    "why log --graph steps ticket --json",
    "why log --graph asking essay --json",
    "why log --graph payment refund --json",
    "why log --graph branches first --json",
    "why log --graph branches parts --json",
    "why log --graph erased private --json",
    "submit log --graph new work.json --key once --json",
    "stop log --graph new a --cascade --json",
    "pause log --graph asking --json",
    "wake log --graph asking --json",
    "send log --graph asking essay review fine --text --json",
    "send log --graph asking essay review other --text --json",
    "budget log --graph steps usd=9 --json",
    "redo log --graph branches first --args 3 --json",
    "approve log --graph decisions undecided --json",
    "reject imported --graph decisions undecided --json",
    "retry log --graph steps ticket --json",
    "confirm log --graph decisions unknown --json",
    "resolve imported --graph decisions unknown 1 --json",
    "forget log --graph payment --json",
    "prune log --idle-for 1d --dry-run --json",
    "prune log --idle-for 1d --archive archive.jsonl --json",
    "compact log --json",
    "verify log --archive archive.jsonl --json",
]


def describe_exports(release):
    modules = {name: importlib.import_module(name) for name in PACKAGES[release]}
    return {
        f"{package}.{name}": describe(getattr(module, name), name)
        for package, module in modules.items()
        for name in module.__all__
    }


def describe(value, name):
    if inspect.isclass(value):
        return describe_class(value, name)
    if typing.get_origin(value) is typing.Literal:
        return {"choices": list(typing.get_args(value))}
    return describe_function(value) if inspect.isroutine(value) else {"value": value}


def describe_class(cls, name):
    found = {"bases": [base.__name__ for base in cls.__mro__[1:] if base.__module__ == "builtins"]}
    fields = ()
    if issubclass(cls, msgspec.Struct):
        fields = found["fields"] = list(cls.__struct_fields__)
        found["frozen"] = cls.__struct_config__.frozen
    if name not in HANDLES.split() and (fields or inspect.isfunction(cls.__init__)):
        found |= describe_function(cls)
    found["members"] = {
        member: describe_function(value) if callable(value) else {}
        for owner in cls.__mro__
        if owner.__module__.startswith("graphfold.")
        for member in vars(owner)
        if (not member.startswith("_") or member in PROTOCOL_METHODS.split())
        and member not in fields
        for value in [getattr(cls, member)]
    }
    return found


def describe_function(function):
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            (options,) = typing.get_args(parameter.annotation)
            parameters += [[name, "KEYWORD_ONLY", "..."] for name in options.__annotations__]
        elif inspect.isfunction(parameter.default):  # Its repr holds an address.
            parameters.append([parameter.name, parameter.kind.name, "..."])
        else:
            default = None if parameter.default is parameter.empty else repr(parameter.default)
            parameters.append([parameter.name, parameter.kind.name, default])
    return {"async": inspect.iscoroutinefunction(function), "parameters": parameters}


def describe_instances(folder):
    """The attributes of the objects that a running system hands out, which no class shows."""
    found = {}

    def note(instance):
        found[type(instance).__name__] = [name for name in dir(instance) if name[0] != "_"]

    class Runtime:
        def provision_operator(self, request):
            return request.session_id

        def run_claimed_intent(self, activation):
            found["Activation"] = [name for name in dir(activation) if name[0] != "_"]
            activation.complete(None)

        def stop_session(self, session_id, reason=None):
            pass

        def inspect(self, activation):
            return "unknown"

    hosts = {"local": {"agents": {"a": note}, "supervisor": note}, "own": {"executor": Runtime()}}
    for name, options in hosts.items():
        with System(folder / name, **options) as system:
            graph = system.graph("g")
            graph.schedule_update([Work("w", "a")])
            graph.reconcile_and_wait()
            for instance in (system, system.log, system.store, graph):
                note(instance)
    return found


def describe_commands():
    return {
        name: {
            "arguments": [
                {"required": each.required}
                for each in command.params
                if each.param_type_name == "argument"
            ],
            "options": {
                flag: {"required": each.required, "is_flag": each.is_flag}
                for each in command.params
                if each.param_type_name == "option"
                for flag in each.opts
            },
        }
        for name, command in typer.main.get_command(build_app()).commands.items()
    }


def run_command(call, folder):
    command = [sys.executable, "-P", "-m", "graphfold.cli", *call.split()]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def describe_outputs(release, folder):
    """For each of CALLS, its exit code and every place in its JSON with the types seen there."""
    shutil.copytree(FIXTURES / f"format{release}" / "log", folder / "log")
    (folder / "work.json").write_text('[{"work_id": "a", "agent": "echo"}]')
    found, app = [], build_app()
    for call in CALLS[release]:
        with contextlib.chdir(folder):
            done = CliRunner().invoke(app, call.split(), catch_exceptions=False)
        keys = {key for line in done.stdout.splitlines() for key in typed_keys(json.loads(line))}
        found.append({"call": call, "exit": done.exit_code, "keys": sorted(keys)})
    return found


def typed_keys(value, where=""):
    if value is not None:
        yield f"{where}: {type(value).__name__}"
    yield where
    if isinstance(value, dict):
        for name, child in value.items():
            yield from typed_keys(child, f"{where}.{name}")
    elif isinstance(value, list):
        for child in value:
            yield from typed_keys(child, f"{where}[]")


def write_json(file, value):
    """Indented, but with each short list of strings on one line."""
    text = json.dumps(value, indent=1)
    flat = re.sub(r'\[\n((?:\s+(?:".*"|null),?\n){1,3})\s*\]', lambda m: _one_line(m[0]), text)
    file.write_text(flat + "\n")


def _one_line(text):
    return json.dumps(json.loads(text))


def main(release, checkout):
    directory = FIXTURES / f"release{release}"
    directory.mkdir()
    # A method or an attribute is promised if the release's manual names it.
    manual = "".join(page.read_text() for page in checkout.glob("docs/**/*.md"))
    code = "\n".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))
    promised = {*re.findall(r"\w+", code), *PROTOCOL_METHODS.split()}
    exports = describe_exports(release)
    for export in exports.values():
        for name in export.get("members", {}).keys() - promised:
            del export["members"][name]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        instances = {
            cls: [name for name in names if name in promised]
            for cls, names in describe_instances(folder).items()
        }
        # An attribute that instances are held to need not stay on their class.
        for name, export in exports.items():
            for attribute in instances.get(name.rpartition(".")[2], ()):
                if export["members"].get(attribute) == {}:
                    del export["members"][attribute]
        write_json(directory / "exports.json", exports)
        write_json(directory / "instances.json", instances)
        write_json(directory / "commands.json", describe_commands())
        write_json(directory / "outputs.json", describe_outputs(release, folder))
        shutil.copy(folder / "export.jsonl", directory)
        (directory / "backup").mkdir()
        shutil.copy(folder / "backup" / "data.mdb", directory / "backup")


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
