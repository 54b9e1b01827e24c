"""Writing an archive: the graphs that are about to be pruned, as a partial export."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from ..errors import GraphError
from ..storage.connection import sync_directory
from ..storage.opening import path_text
from ..storage.reader import EventLog
from .export import graph_lines
from .parsing import ExportReader

_HEADER_BYTES = 1024


def new_archive_path(path: object) -> Path:
    """An archive may be the only copy of its graphs, so none is ever written over."""
    target = Path(os.path.expanduser(path_text(path, "the archive", "a new file"))).absolute()
    if os.path.lexists(target):
        raise GraphError(
            "destination_exists", f"{target} already exists. Give each prune a new archive."
        )
    return target


def is_archive(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        try:
            return ExportReader([file.readline(_HEADER_BYTES)]).header.archive
        except GraphError:
            return False


def write_archive(log: EventLog, graph_ids: Iterable[str], target: Path) -> None:
    """The file appears only once it is whole and on the disk."""
    draft = target.with_name(f"{target.name}.partial")
    try:
        try:
            draft.unlink(missing_ok=True)
            # It holds what the log holds, so it is as private.
            with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
                file.writelines(graph_lines(log, graph_ids, archive=True))
                file.flush()
                os.fsync(file.fileno())
            draft.rename(new_archive_path(target))
            sync_directory(target.parent)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise GraphError(
            "file_unavailable",
            f"the archive {target} cannot be written: {error.strerror}. Nothing was pruned.",
        ) from None
