"""What the commands that write share: their way to the log, and how they read and answer."""

import getpass
import json
import os
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import contextmanager
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any, Concatenate, TypeVar

from msgspec import UNSET
from typer import Option

from ..actors.backend import write
from ..actors.graph import Graph
from ..actors.protocol.commands import Command
from ..actors.remote.backend import RemoteBackend
from ..eventlog import EventLog, GraphError
from ..eventlog.values.parts import brief
from ..projections.explain.graphs import latest_graph
from ..projections.state.graph import GraphState
from . import terminal
from .exits import reporting_errors
from .options import AsJson, GraphId, Log

T = TypeVar("T")

By = Annotated[str | None, Option(metavar="WHO", help="Who does it. Default: your login.")]
Reason = Annotated[str, Option(metavar="TEXT", help="Why. It stays in the log.")]


@contextmanager
def connected(path: Path, as_json: bool, *, create: bool = False) -> Generator[RemoteBackend]:
    """The way to the log's leader or, with no host running, to the log itself."""
    with reporting_errors(as_json, is_write=True):
        if not create:
            EventLog.open(path, readonly=True).close()
        backend = RemoteBackend(path)
        try:
            yield backend
        finally:
            backend.close(0.0)


class GraphChange:
    """One command's write to a graph. `author` holds the `by` and `reason` to pass."""

    def __init__(
        self, backend: RemoteBackend, graph_id: str, by: str | None, reason: str, as_json: bool
    ) -> None:
        self.graph = Graph(backend, graph_id)
        self.author: dict[str, Any] = {"by": author_of(by), "reason": reason}
        self._backend = backend
        self._as_json = as_json

    def read(self, look_up: Callable[[GraphState], T]) -> T:
        return self._backend.read(self.graph.id, look_up)

    def write(self, command: Command[None]) -> None:
        """A run may have gone on to another graph meanwhile."""
        run = self.read(lambda state: state.run and state.run.run)
        write(self._backend, run or self.graph.id, command, by_run=True)

    def report(self, sentence: str, *, starts_work: bool = True, **facts: object) -> None:
        has_host = self._backend.has_met_a_leader
        if self._as_json:
            terminal.json_line(
                {"ok": True, "graph_id": self.graph.id, **facts, "host_running": has_host}
            )
            return
        terminal.line(sentence)
        if starts_work and not has_host:
            terminal.line(("No host is running. The work goes on at the next recover().", "dim"))


@contextmanager
def changing(
    path: Path, graph_id: str, by: str | None, reason: str, as_json: bool
) -> Generator[GraphChange]:
    """Neither the log nor the graph is created, since either may be mistyped."""
    with connected(path, as_json) as backend:
        yield GraphChange(backend, latest_graph(backend.log, graph_id), by, reason, as_json)


def changes_a_graph(decide: Callable[Concatenate[GraphChange, ...], None]) -> Callable[..., None]:
    """Makes a command, with the function's own parameters between those that all of them have."""

    def command(
        path: Log,
        graph: GraphId,
        by: By = None,
        reason: Reason = "",
        as_json: AsJson = False,
        **own: object,
    ) -> None:
        with changing(path, graph, by, reason, as_json) as change:
            decide(change, **own)

    path, graph, *options, _ = signature(command).parameters.values()
    _, *own = signature(decide).parameters.values()
    vars(command)["__signature__"] = Signature([path, graph, *own, *options])
    command.__doc__, command.__name__ = decide.__doc__, decide.__name__
    return command


def author_of(by: str | None) -> str:
    try:
        return getpass.getuser() if by is None else by
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"


def parse_json(text: str | bytearray, what: str, remedy: str) -> Any:
    """Bytes may be UTF-8, -16 or -32, with or without a byte order mark."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise GraphError("not_json", f"{what} is not JSON: {brief(str(error))}. {remedy}") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(fields := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        where = f"work {fields['work_id']!r}" if "work_id" in fields else "an object"
        raise ValueError(f"{where} has {name!r} twice")
    return fields


def value_of(value: str | None, as_text: bool) -> Any:
    if value is None:
        if as_text:
            raise GraphError("invalid_argument", "--text needs a VALUE.")
        return UNSET
    return value if as_text else parse_json(value, "VALUE", "For plain text, add --text.")
