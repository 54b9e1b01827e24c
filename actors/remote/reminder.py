"""Telling a shared host that never calls `recover()` of the work which that leaves undone."""

import contextlib
import threading
import warnings

from ...eventlog.errors import GraphError
from ...eventlog.storage.reader import EventLog
from ..coordinator.recovery import recovery
from ..coordinator.state import Settings
from ..protocol.messages import WakeAt
from ..runtime.logs import logger
from ..runtime.threads import spawn_thread

PATIENCE_SECONDS = 3.0


class Reminder:
    """Make it as the log is opened. It speaks once, of graphs that nothing has touched since."""

    def __init__(self, log: EventLog, settings: Settings) -> None:
        self._log = log
        self._settings = settings
        self._opened_at = log.position
        self._cancelled = threading.Event()

    def start(self) -> None:
        if self._opened_at:
            spawn_thread(self._watch, "reminder")

    def cancel(self) -> None:
        self._cancelled.set()

    def _watch(self) -> None:
        pause = 0.0
        with contextlib.suppress(GraphError):  # The system has closed.
            while not self._cancelled.wait(min(pause + PATIENCE_SECONDS, threading.TIMEOUT_MAX)):
                if not (waits := self._seconds_until_due()):
                    return
                if due := [graph_id for graph_id, seconds in waits.items() if seconds <= 0]:
                    self._tell(due)
                    return
                pause = min(waits.values())

    def _seconds_until_due(self) -> dict[str, float]:
        log, settings = self._log, self._settings
        return {
            wake.graph_id: wake.due - settings.clock() if isinstance(wake, WakeAt) else 0.0
            for wake in recovery(log.summaries(), settings.has_supervisor)[1]
            if log.last_frame_position(wake.graph_id) <= self._opened_at
        }

    def _tell(self, due: list[str]) -> None:
        others = f" and {len(due) - 1:,} more" if due[1:] else ""
        message = (
            f"work is due in graph {due[0]!r}{others} of the log at {self._log.path}, and nothing "
            "will start it. Call system.recover() once the system is open."
        )
        logger.warning("%s", message)
        warnings.warn(message, RuntimeWarning, stacklevel=1)  # Shown with no logging set up too.
