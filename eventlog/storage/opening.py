"""Finding a log's directory, and becoming its writer."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import cast

from ..errors import GraphError
from ..limits import invalid
from .connection import create_data_file, make_directory
from .environment import Environment
from .locks import DATA_FILE, take_writer_lock


def path_text(path: object, what: str, wanted: str) -> str:
    text = os.fspath(cast("os.PathLike[str]", path)) if isinstance(path, os.PathLike) else path
    # An empty path is usually an unset variable, and not a wish for the current directory.
    if not isinstance(text, str) or not text or "\0" in text:
        raise invalid(what, text, f"the path of {wanted}")
    return text


def log_directory(path: object) -> Path:
    """The absolute path that a user means, with `~` expanded."""
    return Path(os.path.expanduser(path_text(path, "the log's path", "a directory"))).absolute()


def require_log(directory: Path) -> None:
    if not (directory / DATA_FILE).exists():
        raise GraphError(
            "log_not_found",
            f"there is no log at {directory}. Give the directory that holds {DATA_FILE}.",
        )


def open_as_writer(directory: Path, held: ExitStack) -> Environment:
    if not (directory / DATA_FILE).exists():
        make_directory(directory)
    if not take_writer_lock(directory, held):
        raise GraphError(
            "log_locked",
            f"another writer has the log at {directory}. "
            "Close that one first, or open the log with readonly=True.",
        )
    if not (directory / DATA_FILE).exists():
        create_data_file(directory)
    return Environment.acquire(directory, writable=True)
