"""`graphfold ui`."""

import socket
from contextlib import ExitStack
from typing import Annotated

from typer import Option

from ..actors.client import Client
from ..eventlog import GraphError
from .exits import reading
from .options import Log
from .writing import connected

Port = Annotated[int, Option(metavar="N", ge=0, le=65535, help="Default: any that is free.")]
ReadOnly = Annotated[bool, Option("--read-only", help="Refuse every change.")]


def ui(path: Log, port: Port = 0, read_only: ReadOnly = False) -> None:
    """Serve a live console on this machine's loopback address, and print its secret link."""
    with reading(path) as log, ExitStack() as stack:
        try:
            from .console.server import serve

            listener = stack.enter_context(socket.create_server(("127.0.0.1", port)))
        except ImportError as error:
            message = f"the console needs {error.name}. Install graphfold with its extra `ui`."
            raise GraphError("invalid_argument", message) from None
        except OSError as error:
            message = f"cannot listen on port {port}: {error.strerror}. Give another --port."
            raise GraphError("invalid_argument", message) from None
        backend = None if read_only else stack.enter_context(connected(path, False))
        if backend is not None:
            Client(backend).stats()  # Makes a log of an earlier release searchable.
        serve(listener, log, backend)
