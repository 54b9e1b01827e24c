"""The `graphfold` command: arguments and printing only."""

import io
import sys
from typing import cast

import typer

from .events import events
from .files import backup, export, import_, report
from .guard import continue_in_child, exit_on_signals
from .inbox import inbox
from .output import output
from .replay import replay
from .status import status
from .verify import verify
from .why import why

__all__ = ["main"]


def main() -> None:
    cast("io.TextIOWrapper", sys.stdout).reconfigure(errors="backslashreplace")
    exit_on_signals()
    continue_in_child()
    build_app()(prog_name="graphfold")


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Read, prove and copy graphfold logs. "
        "Exits with 0 on success, 1 when the log is bad, and 2 on a wrong call.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for command in (
        status,
        inbox,
        output,
        replay,
        events,
        why,
        verify,
        export,
        import_,
        backup,
        report,
    ):
        app.command(command.__name__.rstrip("_"))(command)
    return app
