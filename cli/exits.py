"""How a command ends: one line for an error, and an exit code that says whose fault it is."""

import os
import sys
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from ..eventlog import EventLog, GraphError
from ..eventlog.errors import CorruptLog
from ..eventlog.limits import out_of_memory
from ..eventlog.values.parts import brief
from ..projections.explain.graphs import require_graph
from . import terminal

BAD_LOG, WRONG_CALL = 1, 2

_WRONG_CALLS = (
    "content_erased",
    "content_needed",
    "destination_exists",
    "file_unavailable",
    "graph_not_found",
    "graph_pruned",
    "invalid_argument",
    "invalid_id",
    "log_locked",
    "log_not_found",
    "no_output",
    "not_a_directory",
    "view_too_large",
    "work_not_found",
)
_BAD_LOGS = (
    "index_outdated",
    "log_corrupt",
    "log_format_unsupported",
    "log_unreadable",
    "log_write_failed",
    "not_a_log",
    "replica_corrupt",
)


@contextmanager
def reporting_errors(as_json: bool = False, *, is_write: bool = False) -> Generator[None]:
    """A write has many refusals, so there every error that is not the log's own counts as one."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        _discard_output()
        raise SystemExit(0) from None
    except GraphError as error:
        is_refusal = error.reason in _WRONG_CALLS or (is_write and error.reason not in _BAD_LOGS)
        _fail(error, WRONG_CALL if is_refusal else BAD_LOG, as_json)
    except OSError as error:
        message = f"{error.filename or 'the output'}: {error.strerror}."
        _fail(GraphError("file_unavailable", message), WRONG_CALL, as_json)
    except MemoryError:
        _fail(out_of_memory("this process", "what it was given"), WRONG_CALL, as_json)
    except Exception as error:  # Only `verify` doubts a log whose hashes hold.
        message = (
            f"cannot make sense of the log ({type(error).__name__}: {brief(str(error))}). "
            "Run `graphfold verify` on it: if that passes, this is a bug in graphfold."
        )
        _fail(GraphError("log_unreadable", message), BAD_LOG, as_json)


@contextmanager
def reading(path: Path, graph_id: str | None = None, as_json: bool = False) -> Generator[EventLog]:
    with reporting_errors(as_json), EventLog.open(path, readonly=True) as log:
        if graph_id is not None:
            require_graph(log, graph_id)
        yield log


def _fail(error: GraphError, code: int, as_json: bool) -> NoReturn:
    with suppress(OSError):
        if as_json:
            facts = {"ok": False, "reason": error.reason, "message": terminal.visible(str(error))}
            terminal.json_line(facts | _place(error))
    _discard_output()
    terminal.error(error.message)
    raise SystemExit(code) from None


def _place(error: GraphError) -> dict[str, int]:
    from ..eventlog.transfer.importing import BadExport

    if isinstance(error, BadExport):
        return {"line": error.line}
    return {"position": error.position} if isinstance(error, CorruptLog) else {}


def _discard_output() -> None:
    """Python flushes once more on its way out, and would complain if that failed."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
