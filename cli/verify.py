"""`graphfold verify`."""

from typing import Annotated

import msgspec
from typer import Option

from ..projections.audit.verify import verify as verify_log
from . import terminal
from .exits import reading
from .options import AsJson, Log

Head = Annotated[
    str | None,
    Option(metavar="HASH", help="A head noted earlier, which the log must still contain."),
]


def verify(path: Log, head: Head = None, as_json: AsJson = False) -> None:
    """Check the chain, the payloads, the rules and the indexes."""
    with reading(path, as_json=as_json) as log:
        with terminal.progress_bar("Verifying") as on_progress:
            found = verify_log(log, head, on_progress)
        if as_json:
            terminal.json_line({"ok": True, **msgspec.structs.asdict(found)})
            return
        counts = {
            "event": found.position,
            "frame": found.frames,
            "payload": found.payloads,
            "graph": found.graphs,
        }
        summary = ", ".join(terminal.plural(count, noun) for noun, count in counts.items())
        terminal.line(("ok", "bold green"), f"        {summary}")
        terminal.line(f"position  {found.position}")
        terminal.line(f"head      {found.head}")
        if found.noted_head_at is not None:
            terminal.line(f"The log had the given head at position {found.noted_head_at}.")
        else:
            advice = "Keep this head elsewhere: only --head shows a cut-off or rewritten log."
            terminal.line((advice, "dim"))
