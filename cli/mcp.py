"""`graphfold mcp`."""

import signal
from typing import Annotated

from typer import Option

from . import terminal
from .exits import WRONG_CALL, reporting_errors
from .options import Log

Graphs = Annotated[
    list[str],
    Option("--graph", "-g", metavar="PATTERN", help="Graphs that the model may see, as 'job-*'."),
]
Agents = Annotated[
    list[str] | None,
    Option(
        "--agent",
        metavar="NAME",
        help="An agent whose work it may add, stop and replace. With none, it only reads.",
    ),
]
Create = Annotated[bool, Option("--create", help="Let it begin graphs, which have no budget.")]
By = Annotated[str, Option(metavar="WHO", help="The author of its updates, in the log.")]


def mcp(
    path: Log, graphs: Graphs, agents: Agents = None, create: Create = False, by: By = "model"
) -> None:
    """Let a model supervise graphs: an MCP server on standard input and output."""
    try:
        from ..integrations.mcp import serve
    except ImportError as error:
        terminal.error(str(error))
        raise SystemExit(WRONG_CALL) from None
    # An orderly exit would wait for the thread that reads the input, and nothing needs undoing.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    with reporting_errors():
        serve(path, graphs=graphs, agents=agents or (), create=create, by=by)
