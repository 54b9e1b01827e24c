"""The `graphfold` command: arguments and printing only. It imports just the command that runs."""

import io
import sys
from collections.abc import Callable, Container
from importlib import import_module
from typing import Annotated, cast

import typer

from .guard import continue_in_child, exit_on_signals

__all__ = ["main"]

# Each command's module, and its line in the help.
_COMMANDS = {
    "status": ("status", "Show where graphs stand, and why work waits."),
    "list": ("runs", "Find runs by label, state, agent or error."),
    "inbox": ("inbox", "List everything that waits for a person."),
    "output": ("output", "Print a work item's result."),
    "why": ("why", "Show who asked for an item, what it read, and how it went."),
    "events": ("events", "List events, or follow them."),
    "replay": ("replay", "Show a graph as it stood at a position."),
    "report": ("files", "Write a graph's history as one HTML page."),
    "ui": ("ui", "Serve a live console for a browser."),
    "submit": ("submit", "Add work from a JSON file."),
    "approve": ("decisions", "Let work that waits for approval run."),
    "reject": ("decisions", "Refuse approval, which stops the work."),
    "send": ("decisions", "Answer a run's question."),
    "post": ("runs", "Post a message to a run or a topic."),
    "fork": ("runs", "Start a new run from a step of another."),
    "retry": ("decisions", "Run failed work again."),
    "redo": ("decisions", "Run ended work again, with changes."),
    "confirm": ("decisions", "Let an interrupted run or step go again."),
    "resolve": ("decisions", "Record how an interrupted run or step really ended."),
    "cancel": ("decisions", "Cancel a run, which may then clean up."),
    "stop": ("decisions", "Stop work for good."),
    "pause": ("decisions", "Pause a graph, and interrupt what runs."),
    "wake": ("decisions", "Lift a pause, and start a drive."),
    "budget": ("decisions", "Set or lift a graph's limits on spending."),
    "verify": ("verify", "Prove that the log is whole and follows the rules."),
    "backup": ("files", "Copy the log, even while a host writes."),
    "restore": ("files", "Make a copy of a log from its replica."),
    "export": ("files", "Write the log, or one graph, as JSON lines."),
    "import": ("files", "Make a new log from an export."),
    "forget": ("erase", "Erase the content of an item or a graph."),
    "prune": ("erase", "Remove graphs that have ended and are idle."),
    "compact": ("erase", "Rewrite the log's file without what was removed."),
    "detach": ("erase", "Go on without the log's replica."),
    "mcp": ("mcp", "Serve the tools of a supervising model."),
}


def main() -> None:
    cast("io.TextIOWrapper", sys.stdout).reconfigure(errors="backslashreplace")
    exit_on_signals()
    continue_in_child()
    named = [word for word in sys.argv[1:] if not word.startswith("-")]
    build_app(named[:1])(prog_name="graphfold")


def build_app(to_run: Container[str] = _COMMANDS) -> typer.Typer:
    """The commands that are not `to_run` are only listed."""
    app = typer.Typer(
        help="Read, operate, prove and copy graphfold logs. "
        "Exits with 0 on success, 1 when the log is bad, and 2 on a wrong or refused call.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for name, (module, summary) in _COMMANDS.items():
        command = _load(module, name) if name in to_run else lambda: None
        app.command(name, short_help=summary)(command)
    return app


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print("graphfold", import_module("importlib.metadata").version("graphfold"))
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _load(module: str, name: str) -> Callable[..., None]:
    return getattr(import_module(f".{module}", __name__), name + "_" * (name in ("import", "list")))
