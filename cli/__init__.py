"""The `graphfold` command: arguments and printing only."""

import io
import sys

import typer

from .replay import replay
from .status import status

__all__ = ["main"]


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app = typer.Typer(
        help="Read, prove and copy graphfold logs. "
        "Exits with 0 on success, 1 when the log is bad, and 2 on a wrong call.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for command in (status, replay):
        app.command()(command)
    app(prog_name="graphfold")
