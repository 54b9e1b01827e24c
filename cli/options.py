"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Log = Annotated[Path, Argument(metavar="LOG", help="The log's directory.", readable=False)]
GraphId = Annotated[str, Option("--graph", "-g", metavar="G", help="The graph's id.")]
WorkId = Annotated[str, Argument(metavar="WORK", help="The work's id.")]
OnlyGraph = Annotated[str | None, Option("--graph", "-g", metavar="G", help="Only this graph.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, with nothing left out.")]
Everything = Annotated[bool, Option("--all", help="Leave out no rows and cut no text.")]
Value = Annotated[
    str | None, Argument(metavar="[VALUE]", help="JSON. Put -- before one that starts with -.")
]
AsText = Annotated[bool, Option("--text", help="VALUE is plain text, not JSON.")]
OwnWork = Annotated[str | None, Argument(metavar="[WORK]", help="Default: that of the run.")]
